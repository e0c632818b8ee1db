"""What an env would have paid for a step, had its goal been another.

An env's reward is seldom `goal_reward` alone: it may add a cost of the action, and a wrapper may
scale it. So its own `step` runs again, with the new goal. The state is not stored, and whatever
comes from it counts as zero, for the new goal and the old alike. The difference between the two is
added to the true reward. `check` holds that against the env itself.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._compile import jaxprs, tracing
from jaxrl._core import Env, Spec
from jaxrl._core.env import reset_batch, step_batch
from jaxrl._core.spec import random_actions, to_env_action
from jaxrl._core.struct import with_attributes
from jaxrl._utils.errors import ConfigError

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_TRIALS = 32  # envs of the check
_STEPS = 4  # in each


def change(env: Env, action: jax.Array, achieved: Any, old: Any, new: Any) -> jax.Array:
    """How much more a step that ends at `achieved` earns for the `new` goal than for the `old`."""
    if env._agents:  # Its `step` takes the actions of all the agents, and a sample has one's.
        return jnp.float32(env.goal_reward(achieved, new)[0] - env.goal_reward(achieved, old)[0])

    def reward(goals: Any, key: jax.Array, state: Any, action: jax.Array) -> Any:
        return _with_goals(env, *goals).step(key, state, action)[2]

    key = jax.eval_shape(jax.random.key, 0)
    unknown = key, jax.eval_shape(lambda key: env.reset(key)[1], key)
    program = jax.make_jaxpr(reward)((achieved, old), *unknown, action)
    return _paid(program, (achieved, new), action) - _paid(program, (achieved, old), action)


def _paid(program: Any, goals: Any, action: jax.Array) -> jax.Array:
    """The program's reward. What follows from the state and not from the goals is not computed."""
    jaxpr = program.jaxpr
    given = jax.tree.leaves(goals)
    of_goals = set(jaxpr.invars[: len(given)])
    of_state = set(jaxpr.invars[len(given) : -1])
    values = dict(zip(jaxpr.invars, given, strict=False)) | {jaxpr.invars[-1]: action}
    values |= zip(jaxpr.constvars, program.consts, strict=True)

    def read(atom: Any) -> Any:
        if hasattr(atom, "val"):
            return atom.val
        return jnp.zeros(atom.aval.shape, atom.aval.dtype) if atom in of_state else values[atom]

    for eqn in jaxpr.eqns:
        inputs = {atom for atom in eqn.invars if not hasattr(atom, "val")}
        if inputs & of_goals:
            of_goals.update(eqn.outvars)
        elif inputs & of_state:
            of_state.update(eqn.outvars)
            continue
        values |= zip(eqn.outvars, jaxprs.bind(eqn, list(map(read, eqn.invars))), strict=True)
    return jnp.asarray(read(jaxpr.outvars[0]), jnp.float32)


def _with_goals(env: Any, achieved: Any, desired: Any) -> Any:
    """Its wrappers, around the env that defines `goal_reward` with that answer fixed."""
    if hasattr(env, "_passes_on") and env._passes_on("goal_reward"):
        return with_attributes(env, env=_with_goals(env.env, achieved, desired))
    return _AtGoals(env, achieved, desired)


class _AtGoals:
    """Stands for an env whose next step ends at `achieved`, with the goal `desired`."""

    def __init__(self, env: Env, achieved: Any, desired: Any) -> None:
        self._env = env
        self._goals = {ACHIEVED: achieved, DESIRED: desired}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def replace(self, **changes: Any) -> "_AtGoals":
        return _AtGoals(self._env.replace(**changes), *self._goals.values())

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, ...]:
        outcome = self._env.goal_reward(*self._goals.values())
        asked = []

        def goal_reward(*_: Any) -> Any:
            asked.append(True)
            return outcome

        env = with_attributes(self._env, goal_reward=goal_reward)
        obs, state, reward, terminated, truncated = env.step(key, state, action)
        if not asked:  # It works the same out in another way.
            reward, terminated = outcome
        return obs | self._goals, state, reward, terminated, truncated


def check(env: Env) -> None:
    """Raise a `ConfigError` if the env, with another goal put in its state, pays otherwise."""
    if env._agents or tracing.are_transformed(jax.tree.leaves(env)):
        return
    with jax.core.eval_context():
        true, ours, counts = map(np.asarray, _trial(env))
    scale = np.abs(true[counts]).max(initial=0)
    if (wrong := counts & ~np.isclose(ours, true, rtol=1e-3, atol=1e-4 * scale)).any():
        raise ConfigError(
            f"For another goal, {env.name} pays {true[wrong][0]:.4g} where hindsight would work "
            f"out {ours[wrong][0]:.4g} from goal_reward. The goal must reach a step's reward only "
            "through goal_reward, and whatever depends on the state must be added to that."
        )


@tracing.jit
def _trial(env: Env) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The true rewards and ours, and which steps have taken the new goal."""
    spec = Spec.of(env)

    def step(carry: Any, key: jax.Array) -> tuple[Any, Any]:
        obs, state, running = carry
        action = random_actions(spec.action, key, _TRIALS, spec.allowed(obs))
        action = to_env_action(env.action_space, action)
        play = functools.partial(step_batch, env, jax.random.split(key, _TRIALS))
        after, next_state, reward, *ends = play(state, action, jnp.int32(0))
        # Half of them reach their new goal, and the others get a neighbour's.
        rows = jnp.arange(_TRIALS) // 2 * 2
        goal = jax.tree.map(lambda x: x[rows], after[ACHIEVED])
        other, _, true, *_ = play(_replaced(state, obs[DESIRED], goal), action, jnp.int32(0))
        ours = reward + jax.vmap(functools.partial(change, env))(
            action, after[ACHIEVED], after[DESIRED], goal
        )
        counts = running & _equal(other[DESIRED], goal) & _equal(other[ACHIEVED], after[ACHIEVED])
        return (after, next_state, running & ~ends[0] & ~ends[1]), (true, ours, counts)

    keys = jax.random.split(jax.random.key(0), _TRIALS + _STEPS)
    start = *reset_batch(env, keys[:_TRIALS]), jnp.ones(_TRIALS, bool)
    true, ours, counts = jax.lax.scan(step, start, keys[_TRIALS:])[1]
    return true, ours, counts & jnp.isfinite(true)


def _replaced(state: Any, old: Any, new: Any) -> Any:
    """A batch of states with `new` wherever they hold `old`."""

    def leaf(x: jax.Array) -> jax.Array:
        for before, after in zip(*map(jax.tree.leaves, (old, new)), strict=True):
            if x.shape == before.shape and not jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
                x = jnp.where((x == before).all(), after.astype(x.dtype), x)
        return x

    return jax.tree.map(leaf, state)


def _equal(first: Any, second: Any) -> jax.Array:
    same = jax.tree.map(lambda x, y: (x == y).reshape(_TRIALS, -1).all(axis=1), first, second)
    return jnp.stack(jax.tree.leaves(same)).all(axis=0)
