"""Collects from an env that steps in Python, through a callback from the compiled loop."""

import contextlib
import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np

from jaxrl._core.agent import Agent, Mean
from jaxrl._core.env import last_reward
from jaxrl._core.errors import ConfigError
from jaxrl._core.host_env import HostEnv, HostStep, Simulators
from jaxrl._core.spec import Spec, to_env_action
from jaxrl._core.struct import Struct
from jaxrl.sources import _non_finite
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

    @classmethod
    def start(cls, env: HostEnv, num_envs: int, memory: Any) -> "HostCollector":
        if env.width not in (None, num_envs):
            raise ConfigError(
                f"{env.name} runs {env.width} envs side by side, but the agent has "
                f"num_envs={num_envs}. Make them agree."
            )
        return cls(
            obs=Spec.of(env).zeros(num_envs),
            memory=memory,
            episode_return=jnp.zeros(num_envs, jnp.float32),
            episode_length=jnp.zeros(num_envs, jnp.int32),
            gap_before=jnp.zeros(num_envs, bool),
            gap_after=jnp.zeros(num_envs, bool),
        )

    def collect(
        self, env: Any, agent: Agent, agent_state: Any, key: jax.Array, length: int
    ) -> tuple["HostCollector", Rollout, dict[str, Any]]:
        num_envs = len(self.episode_length)
        blank_memory = agent.init_memory(agent_state, num_envs)
        flag, spec = jax.ShapeDtypeStruct((num_envs,), bool), Spec.of(env)
        obs = jax.eval_shape(lambda: spec.zeros(num_envs))
        shapes = HostStep(flag, flag.update(dtype=jnp.float32), obs, flag, flag, obs)
        callback = _Step(env.identity)

        @jax.jit  # so that `eval_shape` and the loop share one trace
        def step(now: HostCollector, key: jax.Array) -> tuple[HostCollector, Rollout, Any, Any]:
            act_key, seed_key = jax.random.split(key)
            action, memory, extras = agent.act(agent_state, now.memory, now.obs, act_key)
            seed = jax.random.bits(seed_key, (), jnp.uint32)
            got = jax.experimental.io_callback(
                callback, shapes, to_env_action(env.action_space, action), seed
            )
            transition = Rollout(
                obs=now.obs,
                action=action,
                reward=got.reward,
                next_obs=got.next_obs,
                terminated=got.terminated,
                truncated=got.truncated,
                extras=extras,
            )
            done = got.real & transition.done
            reward = last_reward(got.reward, got.next_obs, done)
            so_far = now.episode_return + reward, now.episode_length + 1
            fresh = done | ~got.real
            after = now.replace(
                obs=got.obs,
                memory=where_rows(fresh, blank_memory, memory),
                episode_return=jnp.where(fresh, 0, so_far[0]),
                episode_length=jnp.where(fresh, 0, so_far[1]),
            )
            sums = [jnp.where(done, x, 0).sum(dtype=jnp.float32) for x in (*so_far, 1)]
            return after, transition, got.real, jnp.stack(sums)

        def turn(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            count, turns, now, rollout, sums = carry
            after, transition, real, more = step(now, jax.random.fold_in(key, turns))
            place = jnp.where(real, count, length), jnp.arange(num_envs)
            rollout = jax.tree.map(
                lambda x, y: x.at[place].set(y, mode="drop"), rollout, transition
            )
            after = after.replace(gap_before=now.gap_before | (~real & (count == 0)))
            return count + real, turns + 1, after, rollout, sums + more

        one = step.eval_shape(self, key)[1]
        empty = jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), one)
        begun = self.replace(gap_before=jnp.zeros(num_envs, bool))
        start = (
            jnp.zeros(num_envs, jnp.int32),
            jnp.int32(0),
            begun,
            empty,
            jnp.zeros(3, jnp.float32),
        )
        count, _, after, rollout, sums = jax.lax.while_loop(
            lambda carry: (carry[0] < length).any(), turn, start
        )
        # An env whose first step was none began an episode there.
        memory = where_rows(after.gap_before, blank_memory, self.memory)
        metrics = {"episode_return": Mean(sums[0], sums[2]), "episode_length": Mean(*sums[1:])}
        after = after.replace(
            gap_before=after.gap_before | self.gap_after, gap_after=count > length
        )
        rollout, faults = _non_finite.mended(rollout)
        return after, rollout.replace(memory=memory), metrics | faults


@dataclasses.dataclass
class _Session:
    env: HostEnv
    simulators: Simulators | None = None
    error: BaseException | None = None


_sessions: dict[Hashable, _Session] = {}


@contextlib.contextmanager
def serving(env: Any) -> Iterator[None]:
    """Around one run. It closes the simulators, and raises an error of theirs as it was."""
    session = _Session(env)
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
        if session.simulators is not None:
            session.simulators.close()


@dataclasses.dataclass(frozen=True)
class _Step:
    """The callback. It is equal for equal envs, so that they share a compiled program."""

    identity: Hashable

    def __call__(self, action: Any, seed: Any) -> HostStep:
        if (session := _sessions.get(self.identity)) is None:
            raise ConfigError("An env that steps in Python trains only through jaxrl.train.")
        try:
            if session.simulators is not None:
                return session.simulators.step(np.asarray(action))
            session.simulators = session.env.open(len(action), int(seed))
            return HostStep.of_a_start(session.simulators.obs)
        except BaseException as error:
            session.error = error
            raise
