"""Records a policy's episodes as a data set."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._compile import platforms, tracing
from jaxrl._core import Agent, Env, HostEnv, Space, Spec, checks, field, masks, spaces
from jaxrl._core.env import not_finite
from jaxrl._core.env_check import check_traced
from jaxrl._core.spec import cast_action, random_actions, to_agent_action, to_env_action
from jaxrl._data.dataset import Dataset
from jaxrl._data.rows import COLUMNS
from jaxrl._evaluation import python_env
from jaxrl._evaluation.evaluate import first_memory, takes_a_key
from jaxrl._policy.checks import as_seen_by, check_policy
from jaxrl._policy.policy import Policy
from jaxrl._utils.errors import ConfigError, whole
from jaxrl._utils.resources import free_on_host
from jaxrl.sources import Collector

_ROLES = *COLUMNS, "info"
_CHUNK = 256  # steps of each env per compiled call


def collect(
    policy: Any, env: Env, *, steps: int, seed: int = 0, greedy: bool = False, epsilon: float = 0.0
) -> Dataset:
    """`steps` transitions, in whole episodes but for the last, which is cut off.

    The env's info comes along. Of several agents, each gives episodes of its own.

    >>> data = jaxrl.data.collect(run.policy, env, steps=10_000)

    Args:
        policy: A `Policy`; "random"; or a function of one observation, and maybe a key, that
            returns an action in the env's units. It need not be written in JAX.
        greedy: Whether a `Policy` takes its best action, or samples as it did in training.
        epsilon: The fraction of actions that are uniformly random.
    """
    tracing.afresh()
    check_traced(env)
    steps = whole("steps", steps)
    key = jax.random.key(checks.check_seed(seed))
    if isinstance(policy, str) and policy == "random":
        policy = None
    else:
        env = as_seen_by(policy, env)
        policy = check_policy(policy, env)
    behaviour = _Behaviour(
        policy=policy, epsilon=epsilon, space=env.action_space, greedy=greedy, spec=Spec.of(env)
    )
    masks.check(env)
    _check_keys(env)
    _check_size(env, steps)
    env._check_training()
    # With no limit an episode may never end, and only the last may be cut off. So one env plays.
    lanes = int(np.clip(steps // (env.max_episode_steps or steps), 1, python_env.SIDE_BY_SIDE))
    if isinstance(env, HostEnv):
        parts = list(_on_host(behaviour, env, key, env.width or lanes, steps))
    else:
        with platforms.tracing_where(behaviour, env, key):
            parts = list(_compiled(behaviour, env, key, lanes, steps))
    columns = jax.tree.map(lambda *xs: np.concatenate(xs)[:steps], *parts)
    parts.clear()
    if behaviour.spec.has_mask:
        masks.check_none_empty(env, masks.is_empty(env.action_space, masks.entry(columns["obs"])))
    return Dataset.from_arrays(
        **columns, observation_space=env.observation_space, action_space=env.action_space
    )


def _check_keys(env: Env) -> None:
    for path, _ in jax.tree.leaves_with_path(env.observation_space, spaces.is_space):
        for key in (entry.key for entry in path if isinstance(entry, jax.tree_util.DictKey)):
            if not isinstance(key, str):
                raise ConfigError(f"A data set's keys are text, but {env.name} has {key!r}.")


def _check_size(env: Env, steps: int) -> None:
    size = steps * (6 + spaces.bytes_per_row([env.observation_space] * 2 + [env.action_space]))
    if 3 * size > (free := free_on_host()):
        raise ConfigError(
            f"steps={steps:_} needs {3 * size / 2**30:,.1f} GiB to collect, but "
            f"{free / 2**30:,.1f} GiB of memory is free. Collect fewer."
        )


class _Behaviour(Agent):
    """Any policy, as an agent that `Collector` can run."""

    policy: Any  # None acts at random
    epsilon: float = field(min=0, max=1)
    space: Space
    greedy: bool = field(static=True)
    spec: Spec = field(static=True)

    def init_memory(self, state: Any, batch_size: int) -> Any:
        return first_memory(self.policy, batch_size)

    def act(self, state: Any, memory: Any, obs: Any, key: Any) -> tuple[jax.Array, Any, Any]:
        size = len(jax.tree.leaves(obs)[0])
        policy_key, explore_key, random_key = jax.random.split(key, 3)
        at_random = random_actions(self.spec.action, random_key, size, self.spec.allowed(obs))
        if self.policy is None:
            return at_random, memory, ()
        if isinstance(self.policy, Policy):
            action, memory = self.policy.step(memory, obs, None if self.greedy else policy_key)
        else:
            action = jax.vmap(self._call)(obs, jax.random.split(policy_key, size))
        action = to_agent_action(self.space, action.reshape(size, *self.space.shape))
        explore = jax.random.uniform(explore_key, (size, *[1] * (action.ndim - 1))) < self.epsilon
        return jnp.where(explore, at_random, action), memory, ()

    def _call(self, obs: Any, key: jax.Array) -> jax.Array:
        arguments = (obs, key) if takes_a_key(self.policy) else (obs,)
        try:
            return cast_action(self.space, jnp.asarray(self.policy(*arguments)))
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            result = jax.ShapeDtypeStruct(self.space.shape, self.space.dtype)
            return jax.pure_callback(
                _in_python, result, self.policy, self.space, *arguments, vmap_method="sequential"
            )


def _in_python(policy: Any, space: Space, obs: Any, *key: jax.Array) -> Any:
    return cast_action(space, np.asarray(policy(jax.device_get(obs), *key)))


def _compiled(
    behaviour: _Behaviour, env: Env, key: jax.Array, lanes: int, steps: int
) -> Iterator[dict[str, Any]]:
    """Each env's steps up to the first ending past its share, which favours no short episodes."""
    columns = lanes * behaviour.spec.num_agents
    share = -(-steps // columns)
    ends = np.zeros(columns, int)
    chunks: list[dict[str, Any]] = []
    collector = _start(env, behaviour, jax.random.fold_in(key, 0), lanes=lanes)
    while not ends.all():
        taken = _CHUNK * len(chunks) + np.arange(1, _CHUNK + 1)[:, None]
        collector, chunk = _advance(
            collector, env, behaviour, jax.random.fold_in(key, 1 + len(chunks))
        )
        chunks.append(jax.device_get(chunk))
        enough = (chunks[-1]["terminated"] | chunks[-1]["truncated"]) & (taken >= share)
        enough |= (taken == steps) & (env.max_episode_steps is None)
        ends = np.where((ends == 0) & enough.any(axis=0), taken[enough.argmax(axis=0), 0], ends)
    for lane, end in enumerate(ends):
        yield jax.tree.map(
            lambda *xs, lane=lane, end=end: np.concatenate([x[:, lane] for x in xs])[:end], *chunks
        )


@functools.partial(tracing.jit, static=["lanes"])
def _start(env: Env, behaviour: _Behaviour, key: jax.Array, lanes: int) -> Any:
    return Collector._as_given(
        env, key, lanes, behaviour.init_memory((), lanes * behaviour.spec.num_agents)
    )


@tracing.jit
def _advance(collector: Collector, env: Env, behaviour: _Behaviour, key: jax.Array) -> Any:
    collector, rollout, _ = collector.collect(env, behaviour, (), key, _CHUNK)
    rollout = rollout.replace(action=to_env_action(env.action_space, rollout.action))
    return collector, {role: getattr(rollout, role) for role in _ROLES}


def _on_host(
    behaviour: _Behaviour, env: HostEnv, key: jax.Array, lanes: int, steps: int
) -> Iterator[dict[str, Any]]:
    """Whole episodes, until there are enough."""
    counter = itertools.count()

    def act(memory: Any, obs: Any) -> tuple[Any, Any]:
        return _act(behaviour, memory, obs, key, next(counter))

    while steps > 0:
        seed = python_env.seed_from(key, next(counter))
        memory = behaviour.init_memory((), lanes)
        played = python_env.steps(env, act, memory, lanes, seed, cut_at=int(steps))
        whole_run = jax.tree.map(lambda *xs: np.stack(xs, axis=1), *played)
        columns = {role: getattr(whole_run, role) for role in _ROLES}
        done = whole_run.terminated | whole_run.truncated
        blown = done & not_finite(whole_run.next_obs, done)
        for last, before in zip(
            *map(jax.tree.leaves, (whole_run.next_obs, whole_run.obs)), strict=True
        ):
            last[blown] = before[blown]  # as in training
        yield jax.tree.map(lambda x, running=whole_run.running: x[running], columns)
        steps -= whole_run.running.sum()


@tracing.jit
def _act(behaviour: _Behaviour, memory: Any, obs: Any, key: jax.Array, count: int) -> Any:
    action, memory, _ = behaviour.act((), memory, obs, jax.random.fold_in(key, count))
    return to_env_action(behaviour.space, action), memory
