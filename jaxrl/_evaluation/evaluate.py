"""Scores a policy by playing whole episodes."""

import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._compile import derivatives, platforms, tracing
from jaxrl._core import Env, HostEnv, Space, masks, multi_agent, sums
from jaxrl._core import info as infos
from jaxrl._core.checks import check_seed
from jaxrl._core.env import STEPS_WITHOUT_LIMIT, endless, last_reward, reset_batch, step_batch
from jaxrl._core.env_check import check_traced
from jaxrl._core.spec import cast_action, check_inside, is_outside
from jaxrl._describe.labels import RETURN
from jaxrl._evaluation import python_env
from jaxrl._policy.checks import as_seen_by, check_policy
from jaxrl._policy.policy import Policy
from jaxrl._utils.errors import ConfigError, no_value, whole

_BLOCK = 50  # steps between two looks at whether all episodes are over, on an accelerator
_ACTING = 2**30  # folded into the key of a step, for sampled actions
# Like an empty mask, these leave an episode no return.
_ENDLESS = "endless"
_OUTSIDE = "outside"


def evaluate(
    policy: Policy,
    env: Env,
    *,
    episodes: int = 32,
    seed: Any = 0,
    greedy: bool = True,
    info: bool = False,
) -> Any:
    """The undiscounted return of each of `episodes` episodes, summed over an env's agents.

    >>> jaxrl.evaluate(run.policy, env, episodes=100).shape
    (100,)
    >>> sorted(jaxrl.evaluate(run.policy, env, greedy=False, info=True))
    ['length', 'return']

    Args:
        policy: A `Policy`, or a JAX function from one observation to an action in the env's units,
            which is clipped to its bounds.
        env: Where it has no `max_episode_steps`, an episode must end within 100,000 steps.
        seed: A number or a key.
        greedy: If False, a `Policy` samples as it did in training, and a function that takes a key
            beside the observation gets one.
        info: Return a dict of such arrays: "return", "length", and of each scalar in the env's
            info "final_<name>" and "total_<name>".
    """
    tracing.afresh()
    return scored(policy, env, episodes=episodes, seed=seed, greedy=greedy, info=info)


def scored(
    policy: Any, env: Env, *, episodes: int, seed: Any = 0, greedy: bool = True, info: bool = False
) -> Any:
    """`evaluate`, by the traces of the call under way."""
    check_traced(env)
    episodes = whole("episodes", episodes)
    is_key = isinstance(seed, jax.Array) and (
        seed.ndim or not jnp.issubdtype(seed.dtype, jnp.integer)
    )
    if not is_key:
        seed = jax.random.key(seed if isinstance(seed, jax.core.Tracer) else check_seed(seed))
    env = as_seen_by(policy, env)
    policy = check_policy(policy, env)
    samples = not greedy and (isinstance(policy, Policy) or takes_a_key(policy))
    if greedy and not isinstance(policy, Policy) and takes_a_key(policy, required=True):
        raise ConfigError("This policy needs a key, so it is not greedy. Pass greedy=False.")
    if isinstance(env, HostEnv):
        played = python_env.run_episodes(policy, env._for_scoring(), seed, episodes, samples)
        found = {name: jnp.asarray(values) for name, values in played.items()}
    else:
        with platforms.tracing_where(policy, env, seed):
            found = _compiled_episodes(
                policy, env, seed, episodes=episodes, samples=samples, info=bool(info)
            )
    faults = {name: found.pop(name, False) for name in (masks.EMPTY, _OUTSIDE, _ENDLESS)}
    if not isinstance(found[RETURN], jax.core.Tracer):
        masks.check_none_empty(env, faults[masks.EMPTY])
        check_inside(env.action_space, faults[_OUTSIDE])
        if np.any(faults[_ENDLESS]):
            raise endless(env)
    return found if info else found[RETURN]


def takes_a_key(function: Any, required: bool = False) -> bool:
    try:
        # A wrapper may itself supply the key that the function within it requires.
        signature = inspect.signature(function, follow_wrapped=not required)
        parameters = list(signature.parameters.values())
    except (TypeError, ValueError):
        return False
    if len(parameters) < 2 or parameters[1].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
        return False
    is_required = parameters[1].default is inspect.Parameter.empty
    return is_required or (parameters[1].name == "key" and not required)


def first_memory(policy: Any, batch_size: int) -> Any:
    return policy.init_memory(batch_size) if isinstance(policy, Policy) else ()


def act(
    policy: Any, space: Space, agents: int | None, memory: Any, obs: Any, key: Any = None
) -> tuple[Any, Any]:
    """For a batch of envs, by a `Policy` or by a function of one agent's observation."""
    if isinstance(policy, Policy):
        return policy.step(memory, obs, key)

    def one(*arguments: Any) -> Any:
        return cast_action(space, jnp.asarray(policy(*arguments)))

    rows = multi_agent.fold(agents, obs)
    keys = () if key is None else (jax.random.split(key, len(jax.tree.leaves(rows)[0])),)
    return multi_agent.unfold(agents, jax.vmap(one)(rows, *keys)), ()


class _Play(NamedTuple):
    elapsed: jax.Array
    running: jax.Array
    found: dict[str, jax.Array]  # of each episode so far
    errors: dict[str, Any]  # what each sum has lost to rounding
    obs: Any
    state: Any
    memory: Any


def run_episodes(
    policy: Any,
    env: Env,
    key: jax.Array,
    episodes: int,
    samples: bool = False,
    info: bool = False,
    cut_at: int | None = None,
    memory: Any = None,
) -> dict[str, jax.Array]:
    """Each env plays exactly one episode, so that short episodes count no more than long ones.

    One that meets an empty action mask or an action outside the space has a return of NaN. So has
    one that does not end, in an env with no limit, unless it is to be `cut_at` some length.
    """
    reset_key, step_key = jax.random.split(key)
    limit = env.max_episode_steps or cut_at or STEPS_WITHOUT_LIMIT
    agents = env._agents
    names = infos.scalars(infos.shapes(env), 0) if info else []
    has_mask = masks.fits(env.observation_space, env.action_space)
    faults = [masks.EMPTY] * has_mask + [_ENDLESS] * (not (env.max_episode_steps or cut_at))
    faults += [] if isinstance(policy, Policy) else [_OUTSIDE]

    @jax.jit  # so that all the loops below share one trace
    def step(now: _Play) -> _Play:
        key = jax.random.fold_in(step_key, now.elapsed)
        act_key = jax.random.fold_in(key, _ACTING) if samples else None
        action, memory = act(policy, env.action_space, agents, now.memory, now.obs, act_key)
        obs, state, reward, terminated, truncated = step_batch(
            env, jax.random.split(key, episodes), now.state, action, now.elapsed
        )
        done = terminated | truncated
        reward = multi_agent.team_reward(agents, reward)
        told = infos.of_batch(env, now.state, action, state) if names else {}
        added = {RETURN: last_reward(reward, obs, done), "length": 1}
        added |= {f"total_{name}": infos.addend(told, name) for name in names}
        if has_mask:
            rows = multi_agent.fold(agents, masks.entry(now.obs))
            added[masks.EMPTY] = masks.is_empty(env.action_space, rows).reshape(episodes, -1).any(1)
        if _OUTSIDE in faults:
            added[_OUTSIDE] = is_outside(env.action_space, action)
        added[_ENDLESS] = ~done & (now.elapsed + 1 == limit)
        new = {}
        errors = dict(now.errors)
        for name in filter(now.found.__contains__, added):
            new[name], errors[name] = sums.add(now.found[name], errors[name], added[name])
        new |= {f"final_{name}": told[name] for name in names}
        found = {n: jnp.where(now.running, new[n], x).astype(x.dtype) for n, x in now.found.items()}
        running = now.running & ~done & (now.elapsed + 1 < limit)
        return _Play(now.elapsed + 1, running, found, errors, obs, state, memory)

    kept = [RETURN, *(f"{kind}_{name}" for name in names for kind in ("final", "total"))]
    blank = dict.fromkeys(kept + faults, jnp.zeros(episodes, jnp.float32))
    blank |= {"length": jnp.zeros(episodes, jnp.int32)} if info else {}
    errors = dict.fromkeys(blank, ()) | dict.fromkeys(kept, sums.no_error(limit, episodes))
    obs, state = reset_batch(env, jax.random.split(reset_key, episodes))
    memory = first_memory(policy, episodes * (agents or 1)) if memory is None else memory
    start = _Play(jnp.int32(0), jnp.ones(episodes, bool), blank, errors, obs, state, memory)

    def block(now: _Play) -> Any:
        size = -(-limit // -(-limit // _BLOCK))  # equal blocks, which barely overrun the limit
        return jax.lax.fori_loop(0, size, lambda _, now: step(now), now)

    def until_over(turn: Any) -> Any:
        return jax.lax.while_loop(lambda now: now.running.any(), turn, start).found

    def to_the_limit() -> Any:
        def turn(_: Any, now: _Play) -> Any:
            return jax.lax.cond(now.running.any(), step, lambda now: now, now)

        return jax.lax.fori_loop(0, limit, turn, start).found

    found: dict[str, jax.Array] = platforms.choose(
        cpu=lambda: derivatives.through(lambda: until_over(step), to_the_limit),
        accelerator=lambda: derivatives.through(lambda: until_over(block), to_the_limit),
    )
    for name in faults:
        found[RETURN] = jnp.where(found[name] > 0, no_value(), found[RETURN])
    return found


_compiled_episodes = tracing.jit(run_episodes, static=["episodes", "samples", "info"])
