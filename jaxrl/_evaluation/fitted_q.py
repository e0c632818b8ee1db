"""Scores a policy with no env, by fitted Q evaluation (Le et al., 2019, arXiv:1903.08738)."""

import functools
import itertools
import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxrl._compile import tracing
from jaxrl._core import NoEnv, Spec
from jaxrl._core.checks import check_seed
from jaxrl._core.spec import encode, is_outside, to_agent_action
from jaxrl._data import needs
from jaxrl._data.dataset import Dataset, in_spaces
from jaxrl._evaluation.evaluate import act, takes_a_key
from jaxrl._policy.checks import check_policy
from jaxrl._policy.policy import Policy
from jaxrl._utils.errors import ConfigError, whole
from jaxrl.parts import batches, critics, networks
from jaxrl.parts.normalizers import ObsNormalizer

_BATCH = 256
_RATE = 2e-3
_TAU = 0.1
_ROWS = 4096  # that a policy acts on at once, and the most starts that are averaged
_AT_ONCE = 2**30  # bytes of the actions of policies that are fitted together
_WIDEST = 128  # of such policies


def estimate_return(
    policy: Any,
    data: Dataset,
    *,
    gamma: float = 0.99,
    steps: int = 10_000,
    hidden_sizes: tuple[int, ...] = (64, 64),
    greedy: bool = True,
    seed: int = 0,
) -> float:
    """A policy's discounted return from the data's first states, by fitted Q evaluation (FQE).

    Time limits are no endings, so it is the return of an episode that has none. It ranks policies
    better than it predicts their returns, and overrates one that goes where the data never went.

    >>> estimate = jaxrl.estimate_return(lambda obs: -obs[2:], data, steps=100)

    Args:
        policy: A `Policy` with no memory, or a JAX function from one observation to an action.
        data: Whole episodes, with rewards.
        steps: Gradient updates of Q. It needs about 100 / (1 - gamma).
        hidden_sizes: Of Q.
        greedy: If False, the policy samples its actions, as in `evaluate`.
    """
    tracing.afresh()
    return next(estimate_returns([policy], data, gamma, steps, hidden_sizes, greedy, seed))


def estimate_returns(
    policies: Iterable[Any],
    data: Dataset,
    gamma: float = 0.99,
    steps: int = 10_000,
    hidden_sizes: tuple[int, ...] = (64, 64),
    greedy: bool = True,
    seed: int = 0,
) -> Iterator[float]:
    """Of each policy in turn. A fit is small, so an accelerator does many at once."""
    check_estimable(data)
    always_ends = np.all(data.terminated[data._last])
    if not isinstance(gamma, numbers.Real) or not (0 <= gamma < 1 or (gamma == 1 and always_ends)):
        raise ConfigError(f"gamma={gamma!r} must be in [0, 1), or 1 if every episode terminates.")
    sizes = tuple(whole("hidden_sizes", n) for n in hidden_sizes)
    steps = whole("steps", steps)
    keys = jax.random.split(jax.random.key(check_seed(seed)), 3)
    policies = iter(policies)
    most = 1 if jax.default_backend() == "cpu" else _AT_ONCE // data.action.nbytes + 1
    while some := list(itertools.islice(policies, min(most, _WIDEST))):
        found = [_prepared(policy, data, greedy, keys[:2]) for policy in some]
        fitted, first, _ = found[0]
        actions = jax.tree.map(lambda *x: np.stack(x), *(each[2] for each in found))
        rows = (fitted.obs, fitted.action), fitted.reward, fitted.next_obs, fitted.terminated
        given = rows, first, fitted.action_space, np.float32(gamma), keys[2]
        options = {"spec": Spec.of(fitted), "sizes": sizes, "steps": steps}
        yield from np.asarray(_fit_each(actions, *given, **options)).tolist()


def _prepared(
    policy: Any, data: Dataset, greedy: bool, keys: jax.Array
) -> tuple[Dataset, Any, Any]:
    """The data in its spaces, the first observations, and its actions there and at each next."""
    if not isinstance(policy, Policy):
        policy = check_policy(policy, NoEnv.like(data))
    elif jax.tree.leaves(policy.init_memory()):
        raise ConfigError("estimate_return needs a policy with no memory, but this is recurrent.")
    elif policy._columns and data._origin.columns not in ((), policy._columns):
        raise ConfigError(
            f"The policy was trained on {policy._columns}, but the data has {data._origin.columns}."
        )
    else:
        other = None if data.action_space == policy.action_space else policy.action_space
        data = in_spaces(data, "the policy", policy.spec.observation, other)

    samples = not greedy and (isinstance(policy, Policy) or takes_a_key(policy))
    starts = needs.starts(data)
    first = jax.tree.map(lambda x: x[starts[:: len(starts) // _ROWS + 1]], data.obs)
    chosen = [
        _actions(policy, data.action_space, obs, key if samples else None)
        for obs, key in zip((first, data.next_obs), keys, strict=True)
    ]
    return data, first, chosen


def check_estimable(data: Any) -> None:
    needs.require_dataset(data)
    needs.require_episodes(data, "An estimated return needs whole episodes, for their first states")
    if needs.lacks_rewards(data):
        raise ConfigError("An estimated return needs rewards, but the data has none.")


def _actions(policy: Any, space: Any, obs: Any, key: jax.Array | None) -> np.ndarray:
    """The policy is fixed, so it acts once, and all policies share the program that fits Q."""
    pieces = []
    for start in range(0, len(jax.tree.leaves(obs)[0]), _ROWS):
        rows = jax.tree.map(lambda x, i=start: x[i : i + _ROWS], obs)
        rows_key = None if key is None else jax.random.fold_in(key, start)
        pieces.append(np.asarray(act(policy, space, None, (), rows, rows_key)[0]))
    action = np.concatenate(pieces)
    if action[0].size != np.prod(space.shape) or not np.isfinite(action).all():
        raise ConfigError(f"The policy must give a finite action of {space}, not {action[0]}.")
    action = action.reshape(-1, *space.shape).astype(space.dtype)
    if is_outside(space, action).any():
        raise ConfigError(f"The policy takes actions outside the data's, which are {space}.")
    return action


@functools.partial(tracing.jit, static=("spec", "sizes", "steps"))
def _fit_each(
    actions: Any, rows: Any, first: Any, *more: Any, spec: Spec, sizes: tuple[int, ...], steps: int
) -> jax.Array:
    def fit(chosen: Any) -> jax.Array:
        its_rows = *rows[:2], (rows[2], chosen[1]), rows[3]
        return _fit(its_rows, (first, chosen[0]), *more, spec=spec, sizes=sizes, steps=steps)

    return jax.vmap(fit)(actions)


def _fit(
    rows: Any,
    first: Any,
    action_space: Any,
    gamma: jax.Array,
    key: jax.Array,
    *,
    spec: Spec,
    sizes: tuple[int, ...],
    steps: int,
) -> jax.Array:
    (obs, action), reward, _, terminated = rows
    spaces = spec.observation, spec.action
    init_key, key = jax.random.split(key)
    normalizer = ObsNormalizer.init(spaces, epsilon=1e-3)
    normalizer = normalizer.update((obs, to_agent_action(action_space, action)))
    model = critics.StateValue(networks.torso("auto", spaces, sizes, "relu", layer_norm=True))

    def inputs(pair: Any) -> Any:
        return encode(spaces, normalizer((pair[0], to_agent_action(action_space, pair[1]))))

    # Q starts at the data's own mean value, which would take hundreds of backups to reach.
    horizon = 1 / (1 - gamma * (1 - terminated.mean()))
    centre = reward.mean() * horizon
    unit = jnp.sqrt(jnp.square(reward).mean() * horizon) + 1e-12
    extremes = jnp.stack([reward.min(), reward.max()])
    lasting = jnp.where(extremes == 0, 0, extremes / (1 - gamma))
    extremes = jnp.concatenate([lasting, jnp.where(terminated.any(), extremes, lasting)])

    def value(params: Any, pair: Any) -> jax.Array:
        return centre + unit * model.apply(params, inputs(pair))

    def bounded(params: Any, pair: Any) -> jax.Array:  # by what any policy could get
        return jnp.clip(value(params, pair), extremes.min(), extremes.max())

    def loss(params: Any, target: Any, batch: Any) -> jax.Array:
        now, reward, then, terminated = batch
        td_target = reward + jnp.where(terminated, 0, gamma * bounded(target, then))
        return jnp.square((value(params, now) - td_target) / unit).mean()

    def step(carry: Any, key: jax.Array) -> Any:
        params, target, opt_state = carry
        batch = batches.take(rows, jax.random.randint(key, (_BATCH,), 0, len(reward)))
        change, opt_state = optimizer.update(jax.grad(loss)(params, target, batch), opt_state)
        params = optax.apply_updates(params, change)
        return (params, optax.incremental_update(params, target, _TAU), opt_state), None

    optimizer = optax.adam(optax.linear_schedule(_RATE, 0, steps))
    params = model.init(init_key, inputs(first))
    start = params, params, optimizer.init(params)
    _, target, _ = jax.lax.scan(step, start, jax.random.split(key, steps))[0]
    return bounded(target, first).mean()
