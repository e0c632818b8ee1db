"""Steps a batch of envs: the one place that resets them and counts their episodes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl._compile import draws, platforms
from jaxrl._compile import rows as _rows
from jaxrl._core import Agent, Env, info, multi_agent, sums
from jaxrl._core.env import reset_batch, step_batch
from jaxrl._core.spec import to_env_action
from jaxrl.sources._collecting import resets
from jaxrl.sources._collecting.resets import Starts
from jaxrl.sources._rollout import Rollout, where_rows

Collector = Any
#: The collector after some steps, and of each the transition and the episodes' sums so far.
Stepped = tuple[Collector, tuple[Rollout, Any]]


class _Keys(NamedTuple):
    act: jax.Array
    reset: jax.Array
    step: jax.Array  # one for each env


class StandIn(Agent):
    """Acts in place of an agent, with that agent's state."""

    agent: Any

    def init_memory(self, state: Any, batch_size: int) -> Any:
        return self.agent.init_memory(state, batch_size)


class Planner(StandIn):
    """For an agent whose `plan` chooses its actions, with the simulator at hand."""

    def plan(self, env: Env, env_state: Any, state: Any, memory: Any, obs: Any, key: Any) -> Any:
        def step(key: jax.Array, env_state: Any, action: jax.Array, with_info: bool = False) -> Any:
            keys = jax.random.split(key, len(action))
            action = to_env_action(env.action_space, action)
            results = step_batch(env, keys, env_state, action, jnp.int32(0))
            if not with_info:
                return results
            return *results, info.public(info.of_batch(env, env_state, action, results[1]))

        action, extras = self.agent.plan(state, obs, env_state, step, key)
        return action, memory, extras


class Actor(NamedTuple):
    """An agent in an env. Its three loops differ only in where new episodes' starts come from."""

    env: Env
    agent: Agent
    agent_state: Any
    agents: int | None  # in each env, if it has that axis

    def run(self, start: Collector, key: jax.Array, length: int) -> Stepped:
        split = jax.random.split(key, (length, 2 + len(start.episode_length)))
        keys = _Keys(act=split[:, 0], reset=split[:, 1], step=split[:, 2:])
        loop: Callable[..., Stepped]
        accelerator: Callable[..., Stepped]
        if not resets.is_costly(self.env):
            loop = self._with_cheap_resets
            accelerator = functools.partial(loop, packs=True)
        elif length == 1 or self.env._has_guide:  # a guide's resets are dearer still
            return self._with_resets_on_demand(start, keys)
        else:
            loop = self._with_resets_on_demand
            accelerator = self._with_a_pool
        stepped: Stepped = platforms.choose(start, keys, cpu=loop, accelerator=accelerator)
        return stepped

    def _step(self, now: Collector, keys: _Keys, packs: bool = False) -> Stepped:
        obs = multi_agent.fold(self.agents, now.obs)
        act = self.agent.act
        if isinstance(self.agent, Planner):
            act = functools.partial(self.agent.plan, self.env, now.env_state)
        action, memory, extras = act(self.agent_state, now.memory, obs, keys.act)
        env_action = multi_agent.unfold(self.agents, to_env_action(self.env.action_space, action))
        with jax.named_scope("env_step"):
            results = step_batch(self.env, keys.step, now.env_state, env_action, now.episode_length)
        told = info.of_batch(self.env, now.env_state, env_action, results[1])
        reward = multi_agent.team_reward(self.agents, results[2])
        ends = results[3] | results[4]
        reward = jnp.where(ends & ~jnp.isfinite(reward), 0, reward)
        earned, error = sums.add(now.episode_return, now.return_error, reward)
        so_far = earned, now.episode_length + 1
        # Without a barrier XLA repeats the step in each kernel that reads a result, and copies the
        # old state for them. Packed, the results come from one kernel.
        outputs = action, extras, results, so_far, told
        if packs:
            packed, unpack = _rows.pack(outputs, len(keys.step))
            action, extras, results, so_far, told = unpack(jax.lax.optimization_barrier(packed))
        else:
            action, extras, results, so_far, told = jax.lax.optimization_barrier(outputs)
        next_obs, env_state, reward, terminated, truncated = results
        transition = Rollout(
            obs=now.obs,
            action=action,
            reward=reward,
            next_obs=next_obs,
            terminated=terminated,
            truncated=truncated,
            extras=extras,
            info=told,
        )
        after = now.replace(
            obs=next_obs,
            env_state=env_state,
            memory=memory,
            episode_return=so_far[0],
            episode_length=so_far[1],
            return_error=jax.tree.map(lambda x: jnp.where(terminated | truncated, 0, x), error),
        )
        return after, (transition, so_far)

    def _restart(self, now: Collector, done: jax.Array, fresh: Any) -> Collector:
        if (outlasting := self.env._outlasting) is not None:
            kept = set(map(id, outlasting(now.env_state)))
            state = jax.tree.map(lambda x, y: x if id(x) in kept else y, now.env_state, fresh[1])
            fresh = fresh[0], state
        obs, env_state = where_rows(done, fresh, (now.obs, now.env_state))
        earned, elapsed = self.env._head_start(env_state)
        forgets = multi_agent.for_each(self.agents, done)
        blank_memory = self.agent.init_memory(self.agent_state, len(forgets))
        return now.replace(
            obs=obs,
            env_state=env_state,
            memory=where_rows(forgets, blank_memory, now.memory),
            episode_return=jnp.where(done, earned, now.episode_return),
            episode_length=jnp.where(done, elapsed, now.episode_length),
        )

    def _with_cheap_resets(self, start: Collector, keys: _Keys, packs: bool = False) -> Stepped:
        """A start for every env at every step, whether it is needed or not."""

        def step(now: Collector, keys: _Keys) -> Stepped:
            now, row = self._step(now, keys, packs)
            fresh = reset_batch(self.env, jax.random.split(keys.reset, len(keys.step)))
            return self._restart(now, row[0].done, fresh), row

        if len(keys.act) == 1:
            return draws.scan(step, start, keys)  # which makes no loop of it
        return _packing_scan(step, start, keys) if packs else jax.lax.scan(step, start, keys)

    def _with_resets_on_demand(self, start: Collector, keys: _Keys) -> Stepped:
        """The fewest resets, but each step asks whether to draw some, and an accelerator waits."""

        def step(now: Collector, keys: _Keys) -> Stepped:
            now, row = self._step(now, keys)
            starts, fresh = now.starts.refilled(self.env, row[0].done, keys.reset).take(row[0].done)
            return self._restart(now.replace(starts=starts), row[0].done, fresh), row

        return jax.lax.scan(step, start, keys)

    def _with_a_pool(self, start: Collector, keys: _Keys) -> Stepped:
        """Runs in segments, and asks only between them whether to draw starts, one for each env.

        If the pool runs dry within one, the envs stand still from that step on, and the next takes
        up where they stood. So no start is used twice, however short the episodes are.
        """
        length = len(keys.act)

        def keys_at(time: jax.Array) -> _Keys:
            return jax.tree.map(lambda each: each[jnp.minimum(time, length - 1)], keys)

        @jax.jit  # so that `eval_shape` and the loop share one trace
        def attempt(now: Collector, starts: Starts, time: jax.Array) -> tuple[Any, ...]:
            after, row = self._step(now, keys_at(time))
            ends = row[0].done & (time < length)
            goes_on = (time < length) & starts.suffice(ends)
            starts, fresh = starts.take(ends)  # once overdrawn, they never suffice again
            after = self._restart(after, row[0].done, fresh)
            return jax.tree.map(lambda *x: jnp.where(goes_on, *x), after, now), starts, row, goes_on

        def step(_: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            now, starts, time, rows = carry
            now, starts, row, goes_on = attempt(now, starts, time)
            rows = jax.tree.map(lambda xs, x: xs.at[time].set(x, mode="drop"), rows, row)
            return now, starts, time + goes_on, rows

        def segment(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            now, starts, time, rows = jax.lax.fori_loop(0, resets.segment(length), step, carry)
            key = jax.random.fold_in(keys.reset[0], time)
            return now, starts.ready_for_more(self.env, carry[1], key), time, rows

        now = start.replace(starts=None)
        time = jnp.int32(0)
        row = attempt.eval_shape(now, start.starts, time)[2]
        rows = jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), row)
        carry = now, start.starts, time, rows
        # A further segment changes nothing for a member that has finished.
        carry = jax.lax.while_loop(lambda carry: _for_any(carry[2] < length), segment, carry)
        return carry[0].replace(starts=carry[1]), carry[3]


@jax.custom_batching.custom_vmap
def _for_any(condition: jax.Array) -> jax.Array:
    """Under `vmap`, of any member. A loop with a condition for each copies its state every turn."""
    return condition


_for_any.def_vmap(lambda _, __, conditions: (_for_any(conditions.any(axis=0)), False))


def _packing_scan(step: Callable[..., Stepped], start: Collector, keys: _Keys) -> Stepped:
    """Writes each step's small outputs as one row."""
    inverses = []

    def packing(now: Collector, keys: _Keys) -> tuple[Collector, _rows.Packed]:
        now, row = step(now, keys)
        packed, unpack = _rows.pack(row, len(keys.step))
        inverses.append(unpack)
        return now, packed

    after, rows = draws.scan(packing, start, keys)
    return after, inverses[-1](rows)
