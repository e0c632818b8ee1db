"""Collects from an env that steps in Python, through a callback from the compiled loop."""

import collections
import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np

from jaxrl._core import Agent, HostEnv, Mean, Struct, info, map_spaces, sums
from jaxrl._core.env import last_reward
from jaxrl._core.host_env import REPORTED, HostStep, Simulators
from jaxrl._core.spec import to_env_action
from jaxrl._utils import leaves
from jaxrl._utils.errors import ConfigError
from jaxrl.parts import replicas
from jaxrl.sources._collecting import faults as _faults
from jaxrl.sources._rollout import Rollout, where_rows


class HostCollector(Struct):
    """What `Collector.start` gives for such an env. The simulators are no part of it.

    Not every step of a simulator is a transition: one that has just opened, as after a resume, or
    that spends a step on resetting, only gives an observation. So each env fills its column of the
    rollout at its own pace, and the steps of those that have filled theirs are dropped.
    """

    obs: Any
    memory: Any
    episode_return: jax.Array
    episode_length: jax.Array
    gap_before: jax.Array  # where the last rollout did not follow on from the one before
    gap_after: jax.Array  # where steps were dropped after it
    episode_info: Any = ()  # the sum so far of each scalar in the env's info
    return_error: Any = ()  # what `episode_return` has lost to rounding, where episodes are long

    @classmethod
    def start(cls, env: HostEnv, num_envs: int, memory: Any) -> "HostCollector":
        if env.width not in (None, num_envs):
            raise ConfigError(
                f"{env.name} runs {env.width} envs side by side, but the agent has "
                f"num_envs={num_envs}. Make them agree."
            )
        return cls(
            obs=map_spaces(
                lambda s: jnp.zeros((num_envs, *s.shape), s.dtype), env.observation_space
            ),
            memory=memory,
            episode_return=jnp.zeros(num_envs, jnp.float32),
            episode_length=jnp.zeros(num_envs, jnp.int32),
            gap_before=jnp.zeros(num_envs, bool),
            gap_after=jnp.zeros(num_envs, bool),
            episode_info=info.zeros(env, num_envs),
            return_error=sums.no_error(env.max_episode_steps, num_envs),
        )

    def collect(
        self, env: Any, agent: Agent, agent_state: Any, key: jax.Array, length: int
    ) -> tuple["HostCollector", Rollout, dict[str, Any]]:
        num_envs = len(self.episode_length)
        blank_memory = agent.init_memory(agent_state, num_envs)
        shapes = jax.eval_shape(lambda: HostStep.of_a_start(self.obs, env.info_keys))

        @jax.jit  # so that `eval_shape` and the loop share one trace
        def step(now: HostCollector, key: jax.Array) -> tuple[HostCollector, Rollout, Any, Any]:
            act_key, seed_key = jax.random.split(key)
            action, memory, extras = agent.act(agent_state, now.memory, now.obs, act_key)
            seed = jax.random.bits(seed_key, (), jnp.uint32)
            got = _simulate(
                _Step(env.identity), shapes, to_env_action(env.action_space, action), seed
            )
            transition = Rollout(
                obs=now.obs,
                action=action,
                reward=got.reward,
                next_obs=got.next_obs,
                terminated=got.terminated,
                truncated=got.truncated,
                extras=extras,
                info=got.info or (),
            )
            done = got.real & transition.done
            reward = last_reward(got.reward, got.next_obs, done)
            earned, error = sums.add(now.episode_return, now.return_error, reward)
            so_far = earned, now.episode_length + 1
            fresh = done | ~got.real
            totals = {name: now.episode_info[name] + x for name, x in got.info.items()}
            after = now.replace(
                obs=got.obs,
                memory=where_rows(fresh, blank_memory, memory),
                episode_return=jnp.where(fresh, 0, so_far[0]),
                episode_length=jnp.where(fresh, 0, so_far[1]),
                return_error=jax.tree.map(lambda x: jnp.where(fresh, 0, x), error),
                episode_info={name: jnp.where(fresh, 0, x) for name, x in totals.items()} or (),
            )
            metrics = {
                f"final_{name}": _mean(x, done & ~jnp.isnan(x))
                for name, x in zip(REPORTED, got.reported.T, strict=True)
            }
            values = {"episode_return": so_far[0], "episode_length": so_far[1]}
            values |= {f"final_{name}": x for name, x in got.info.items()}
            values |= {f"total_{name}": x for name, x in totals.items()}
            metrics |= {name: _mean(x, done) for name, x in values.items()}
            return after, transition, got.real, metrics

        def turn(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            count, turns, now, rollout, so_far = carry
            after, transition, real, more = step(now, jax.random.fold_in(key, turns))
            place = jnp.where(real, count, length), jnp.arange(num_envs)
            rollout = jax.tree.map(
                lambda x, y: x.at[place].set(y, mode="drop"), rollout, transition
            )
            after = after.replace(gap_before=now.gap_before | (~real & (count == 0)))
            return count + real, turns + 1, after, rollout, jax.tree.map(jnp.add, so_far, more)

        _, one, _, totals = step.eval_shape(self, key)
        empty = jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), one)
        begun = self.replace(gap_before=jnp.zeros(num_envs, bool))
        start = (
            jnp.zeros(num_envs, jnp.int32),
            jnp.int32(0),
            begun,
            empty,
            jax.tree.map(jnp.zeros_like, totals),
        )
        with jax.named_scope("rollout"):
            count, _, after, rollout, metrics = jax.lax.while_loop(
                lambda carry: _in_any_member(carry[0] < length), turn, start
            )
        # An env whose first step was none began an episode there.
        memory = where_rows(after.gap_before, blank_memory, self.memory)
        after = after.replace(
            gap_before=after.gap_before | self.gap_after, gap_after=count > length
        )
        rollout, faults = _faults.mended(rollout, env)
        return after, rollout.replace(memory=memory), metrics | faults


def _mean(values: jax.Array, counts: jax.Array) -> Mean:
    return Mean(jnp.where(counts, values, 0).sum(dtype=jnp.float32), counts.sum(dtype=jnp.float32))


def _simulate(callback: "_Step", shapes: HostStep, action: jax.Array, seed: jax.Array) -> HostStep:
    """One callback for all the members on a device, where `vmap` would make one for each."""

    def call(action: jax.Array, seed: jax.Array, device: jax.Array) -> Any:
        results = jax.tree.map(lambda x: x.update(shape=seed.shape + x.shape), shapes)
        return jax.experimental.io_callback(callback, results, action, seed, device)

    def batched(size: int, is_batched: list[bool], *args: jax.Array) -> tuple[Any, Any]:
        pairs = zip(args[:2], is_batched, strict=False)
        per_member = (x if is_so else jax.lax.broadcast(x, [size]) for x, is_so in pairs)
        return call(*per_member, args[2]), jax.tree.map(lambda _: True, shapes)  # type: ignore[call-arg]

    try:
        device = jax.lax.axis_index(replicas._AXES[0])
    except NameError:
        device = jnp.int32(0)
    function = jax.custom_batching.custom_vmap(call)
    function.def_vmap(batched)
    with jax.named_scope("env_step"):
        step: HostStep = function(action, seed, device)
    return step


def _in_any_member(flags: jax.Array) -> Any:
    """One answer for the members on a device, which step their simulators together."""
    function = jax.custom_batching.custom_vmap(lambda flags: flags.any())
    function.def_vmap(lambda size, is_batched, flags: (flags.any(), False))
    return function(flags)


class Recording:
    """The recent steps of each device's simulators, which a replay gets in place of new ones."""

    def __init__(self) -> None:
        self._steps: dict[int, dict[int, HostStep]] = collections.defaultdict(dict)
        self._next: dict[int, int] = collections.defaultdict(int)

    def position(self) -> dict[int, int]:
        return dict(self._next)

    def go_to(self, position: dict[int, int]) -> None:
        self._next = collections.defaultdict(int, position)

    def forget_before(self, position: dict[int, int]) -> None:
        for device, first in position.items():
            self._steps[device] = {i: x for i, x in self._steps[device].items() if i >= first}

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        end = self.position()
        try:
            yield
        finally:
            self.go_to(end)

    def step(self, device: int, simulate: Callable[[], HostStep]) -> HostStep:
        number = self._next[device]
        if number not in self._steps[device]:
            self._steps[device][number] = jax.tree.map(np.array, simulate())
        self._next[device] += 1
        return self._steps[device][number]

    def of_member(self, position: dict[int, int], device: int, row: int) -> Iterator[list[Any]]:
        """The arrays of each of its steps from there on."""
        for number in itertools.count(position.get(device, 0)):
            step = self._steps[device][number]
            yield [x[row] if step.real.ndim > 1 else x for x in jax.tree.leaves(step)]


def culprit(env: Any, result: int) -> str:
    """The name of one of the arrays of a step."""
    obs = map_spaces(lambda space: np.zeros(1), env.observation_space)
    name = list(leaves.named(HostStep.of_a_start(obs, env.info_keys)))[result]
    return f"the {name.removeprefix('next_')} that {env.name} returned from Python"


@dataclasses.dataclass
class _Session:
    env: HostEnv
    recording: Recording | None
    pools: dict[int, Simulators] = dataclasses.field(default_factory=dict)  # by device
    error: BaseException | None = None


_sessions: dict[Hashable, _Session] = {}
_opening = threading.Lock()  # Each device calls from a thread of its own.


@contextlib.contextmanager
def serving(env: Any, recording: Recording | None = None) -> Iterator[None]:
    """Around one run. It closes the simulators, and raises an error of theirs as it was."""
    session = _Session(env, recording)
    if _sessions.setdefault(env.identity, session) is not session:
        raise ConfigError(f"{env.name} is being trained in already. Use another process.")
    try:
        yield
    except Exception:
        if session.error is not None:
            raise session.error from None
        raise
    finally:
        del _sessions[env.identity]
        for pool in session.pools.values():
            pool.close()


@dataclasses.dataclass(frozen=True)
class _Step:
    """The callback. It is equal for equal envs, so that they share a compiled program."""

    identity: Hashable

    def __call__(self, action: Any, seed: Any, device: Any) -> HostStep:
        if (session := _sessions.get(self.identity)) is None:
            raise ConfigError("An env that steps in Python trains only through jaxrl.train.")
        arguments = session, np.asarray(action), np.asarray(seed), int(device)
        if session.recording is None:
            return self._step(*arguments)
        return session.recording.step(int(device), lambda: self._step(*arguments))

    def _step(self, session: _Session, action: Any, seeds: Any, device: int) -> HostStep:
        env = session.env
        try:
            if (pool := session.pools.get(device)) is None:
                with _opening:
                    pool = env.open_for_training(action.shape[seeds.ndim], seeds.ravel().tolist())
                session.pools[device] = pool
                got = HostStep.of_a_start(pool.obs, env.info_keys)
            elif seeds.ndim:  # A member that has failed is not to stop the others' simulators.
                got = pool.step(np.nan_to_num(action).reshape(-1, *action.shape[2:]))
            else:
                got = pool.step(action)
        except BaseException as error:
            session.error = error
            raise
        return jax.tree.map(lambda x: x.reshape(*seeds.shape, -1, *x.shape[1:]), got)
