"""Starts a run from the weights of an earlier one, or from a policy's."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl
from jaxrl._core import Agent
from jaxrl._core.conventions import Conventions
from jaxrl._loop.problem import Problem
from jaxrl._policy import policy_file
from jaxrl._policy.policy import Policy
from jaxrl._utils import leaves
from jaxrl._utils.errors import ConfigError, warn

Weights = dict[str, Any]  # leaves of an agent's state, by name
MEANINGS = "activation", "distribution", "v_min", "v_max"  # change what weights mean, but no shape
_PARTIAL = "@policy"  # an entry of weights that are only those of a policy
# A policy's file lacks the count of its normaliser, without which one batch would replace it.
_USUAL_COUNT = 100_000.0


class Earlier(NamedTuple):
    """What `init=` stands for. It needs none of the classes that it was trained with."""

    arrays: Weights
    meanings: dict[str, Any]
    extensions: tuple[str | None, ...]  # the names of their classes, as far as those are known
    conventions: Conventions
    is_policy: bool = False


def opened(init: Any, agent: Any = None, env: Any = None) -> Any:
    """A path, a sweep, a search or a policy as an `Earlier` or a `Run`. Anything else stays.

    `agent` and `env` are the new run's, and lend their classes if a stored sweep needs them.
    """
    if isinstance(init, str | os.PathLike):
        return jaxrl._read_weights(init, agent, env)
    if isinstance(init, Policy):
        arrays = leaves.named(init.state)
        used = policy_file._used_to_act(init)
        kept = {n: arrays[n] for n in [*sorted(used), *_counts(used, arrays).values()]}
        return Earlier(kept, _meanings(init.agent), (), Conventions.of(init.spec), is_policy=True)
    return init.best() if callable(getattr(init, "best", None)) else init


def warn_if_spoilt(failure: str | None, is_trained: bool) -> None:
    """Of a run that is given as `init`."""
    if not is_trained:
        cause = f"failed ({failure})" if failure else "stopped"
        warn(f"init's weights are untrained: its run {cause} with only the checkpoint of step 0.")
    elif failure:
        warn(f"init's run has failed ({failure}), so its weights may be of no use.")


def conventions_of(earlier: Any) -> Conventions:
    """Those that the weights of what was `opened`, or of nothing, are made for."""
    if isinstance(earlier, Earlier):
        return earlier.conventions
    return Conventions.of(getattr(getattr(earlier, "policy", None), "spec", None))


def weights_for(earlier: Any, problems: Sequence[Problem]) -> Weights | None:
    """What the agents of these problems take from what was `opened`."""
    weights = weights_of(earlier, *(problem.agent for problem in problems))
    for problem in problems if weights and _PARTIAL in weights else ():
        _check_acts_alike(problem, earlier.arrays)
    return weights


def weights_of(earlier: Any, *agents: Agent) -> Weights | None:
    """What these agents count as weights, from an `Earlier`, a `Run` or a `make_train`'s result."""
    if earlier is None:
        return None
    if not isinstance(earlier, Earlier):
        earlier = _of_a_run(earlier, agents)
    for agent in agents:
        _check_meanings(earlier.meanings, _meanings(agent))
    if earlier.is_policy:
        return {n: x for n, x in earlier.arrays.items() if jnp.size(x)} | {_PARTIAL: np.ones(1)}
    declared = leaves.under(earlier.arrays, [x for agent in agents for x in weight_fields(agent)])
    spent = leaves.under(earlier.arrays, ["opt_state", "extensions"])
    # An extension takes the weights of one in the same place only if that is of its kind.
    unlike = [
        f"extensions.{i}"
        for agent in agents
        for i, (old, new) in enumerate(zip(earlier.extensions, _kinds(agent), strict=False))
        if old not in (None, new)
    ]
    dropped = (spent.keys() - declared.keys()) | leaves.under(earlier.arrays, unlike).keys()
    return {name: x for name, x in earlier.arrays.items() if name not in dropped}


def weight_fields(agent: Agent) -> list[str]:
    """Its `weights`, and those of its extensions."""
    numbered = enumerate(agent.all_extensions)
    return [*agent.weights, *(f"extensions.{i}.{x}" for i, each in numbered for x in each.weights)]


def apply(agent: Agent, state: Any, weights: Weights) -> Any:
    """A fresh state of `agent` with `weights` put in."""
    if _PARTIAL in weights:
        return _with_policy(agent, state, weights)
    # What the earlier agent had no such field for starts afresh.
    fields = [x for x in _fields(agent, state) if x in agent.weights or leaves.under(weights, [x])]
    needed = _of(state, fields)
    given = leaves.under(weights, fields)
    if not needed:
        raise ConfigError(
            f"init has nothing to set: the state of {type(agent).__name__} has none of its "
            f"weights, {agent.weights}. Name its fields in the class attribute `weights`."
        )
    leaves.check_shapes(given, needed, "the earlier run")
    return leaves.with_leaves(state, given)


def _of_a_run(run: Any, agents: Sequence[Agent]) -> Earlier:
    state = getattr(getattr(run, "state", None), "agent", None)
    if state is None:
        raise ConfigError(
            "init must be an earlier Run, a Sweep, a Policy, or the path of one, but got "
            f"{type(run).__name__}."
        )
    arrays = _of(state, [field for agent in agents for field in _fields(agent, state)])
    if not hasattr(run, "agent"):
        return Earlier(arrays, {}, (), conventions_of(run))
    warn_if_spoilt(run.failure, run.state.steps > 0)
    return Earlier(arrays, _meanings(run.agent), _kinds(run.agent), conventions_of(run))


def _kinds(agent: Agent) -> tuple[str, ...]:
    return tuple(type(each).__name__ for each in agent.all_extensions)


def _meanings(agent: Agent) -> dict[str, Any]:
    return {name: getattr(agent, name, None) for name in MEANINGS}


def _check_meanings(before: dict[str, Any], now: dict[str, Any]) -> None:
    for name, old in before.items():
        if all(isinstance(x, str | float) for x in (old, now[name])) and old != now[name]:
            raise ConfigError(
                f"init's weights were trained with {name}={old!r}, and would mean something "
                f"else with {now[name]!r}. Use the same, or train from scratch."
            )


def _check_acts_alike(problem: Problem, arrays: Weights) -> None:
    """A layer or a normaliser that only one of the two has would change the actions."""
    agent = problem.agent
    state = jax.eval_shape(lambda: agent.init(jax.random.key(0), problem.spec))
    used = policy_file._used_to_act(Policy._of(agent, state, problem.env, problem.spec))
    fresh = leaves.named(state)
    afresh = {*_schedules(agent, state), *_counts(used, fresh).values(), *_counts(arrays).values()}
    needed = {name: fresh[name] for name in used - afresh if fresh[name].size}
    given = {name: x for name, x in arrays.items() if name not in afresh and np.size(x)}
    leaves.check_shapes(given, needed, "the policy")


def _with_policy(agent: Agent, state: Any, weights: Weights) -> Any:
    fresh = leaves.named(state)
    kept = fresh.keys() - _schedules(agent, state)
    given = {name: jnp.asarray(x, fresh[name].dtype) for name, x in weights.items() if name in kept}
    for mean, count in _counts(given, fresh).items():
        is_lost = (given.get(count, 0) == 0) & jnp.any(given[mean] != 0)
        given[count] = jnp.where(is_lost, _USUAL_COUNT, given.get(count, fresh[count]))
    # A target network starts as a copy of the network that it follows, as it would from scratch.
    originals = {(id(fresh[name]), name.rpartition("/")[2]): name for name in given}
    copies = {}
    for name, leaf in fresh.items():
        original = originals.get((id(leaf), name.rpartition("/")[2])) if np.ndim(leaf) else None
        original = original or name.removeprefix("target_")
        if original in given and np.shape(leaf) == given[original].shape:
            copies[name] = given[original]
    return leaves.with_leaves(state, copies | given)


def _counts(names: Any, among: Any = None) -> dict[str, str]:
    """From each running mean in `names` to its count, if that is `among` those, or `names`."""
    counts = {n: n.removesuffix("mean") + "count" for n in names if n.endswith("/mean")}
    return {mean: count for mean, count in counts.items() if count in (among or names)}


def _schedules(agent: Agent, state: Any) -> set[str]:
    """The leaves of jaxrl's own fields that are no weights, such as DQN's place in its schedule."""
    arrays = leaves.named(state)
    weights = leaves.under(arrays, weight_fields(agent))
    return leaves.under(arrays, _built_in(state)).keys() - weights.keys()


def _built_in(state: Any) -> list[str]:
    ours = [kind for kind in type(state).__mro__ if kind.__module__.startswith("jaxrl.")]
    return [name for kind in ours for name in getattr(kind, "__dataclass_fields__", ())]


def _fields(agent: Agent, state: Any) -> list[str]:
    """Its `weights`. Unless its own class names those, also what the user has added to them."""
    is_declared = "weights" in vars(type(agent))
    return [*weight_fields(agent), *([] if is_declared else _left_out(state, agent.weights))]


def _left_out(state: Any, fields: Any) -> list[str]:
    """The user's own fields that may hold a network: arrays of floats, outside any optimiser."""
    arrays = leaves.named(leaves.without_optimizers(state))
    covered = leaves.under(arrays, [*fields, *_built_in(state)])
    names = [
        name.partition("/")[0]
        for name, x in arrays.items()
        if name not in covered and np.ndim(x) and jnp.issubdtype(x.dtype, jnp.floating)
    ]
    return list(dict.fromkeys(names))


def _of(state: Any, fields: Any) -> Weights:
    return {n: x for n, x in leaves.under(leaves.named(state), fields).items() if jnp.size(x)}
