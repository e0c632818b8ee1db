"""Several tasks as one env."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._core import Discrete, Env, HostEnv, Mean, Space, Spec, field
from jaxrl._core import info as infos
from jaxrl._core.env_check import check_is_env
from jaxrl._core.struct import with_attributes
from jaxrl._utils.errors import ConfigError
from jaxrl.envs._wrappers.wrapper import Step
from jaxrl.envs._wrappers.wrappers import held

_RECENT = 8  # episodes


def multi_task(tasks: Sequence[Env] | Mapping[str, Env], *, observe_task: bool = True) -> Any:
    """An env in which each episode is one of `tasks`, which need the same spaces.

    Training gives the tasks equal shares of its steps, so it draws one with short episodes more
    often. Evaluation draws them uniformly.

    An observation gains the entry "task", unless `observe_task` is False, and one that was no dict
    becomes the entry "state". The metrics `episode_return/<name>` score each task in training, and
    `eval_env=env.by_task` evaluates each. A list's tasks are named by their numbers.

    >>> both = envs.multi_task({"short": env, "long": env.replace(length=1.0)})
    >>> list(both.by_task)
    ['all', 'short', 'long']
    """
    if not isinstance(tasks, Mapping | Sequence) or isinstance(tasks, str) or not tasks:
        raise ConfigError(f"multi_task needs a list or a dict of envs, but got {tasks!r}.")
    named = dict(tasks) if isinstance(tasks, Mapping) else dict(enumerate(tasks))
    names = tuple(map(str, named))
    return MultiTask(tasks=tuple(named.values()), names=names, observe_task=observe_task)


class _State(NamedTuple):
    task: jax.Array
    elapsed: jax.Array
    inner: tuple[Any, ...]  # a state for each kind of task


class MultiTask(Env):
    """Tasks that differ only in traced parameters are of one kind, and share one step's work."""

    tasks: tuple[Env, ...]
    names: tuple[str, ...] = field(static=True)
    observe_task: bool = field(default=True, static=True)
    weights: Any = None  # in proportion to which tasks are drawn, if not equally

    _has_info = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if "all" in self.names or len(set(self.names)) != len(self.tasks):
            raise ConfigError(f"Each task needs a name of its own, other than 'all': {self.names}.")
        for name, task in zip(self.names, self.tasks, strict=True):
            if fault := _fault(check_is_env(task), self.tasks[0]):
                raise ConfigError(f"multi_task cannot take task {name!r}, {task.name}: {fault}.")
        space = self.tasks[0].observation_space
        if self.observe_task and isinstance(space, dict) and "task" in space:
            raise ConfigError(f"multi_task adds the entry 'task', which {self.name} already has.")

    @property
    def by_task(self) -> dict[str, Env]:
        """For `eval_env`: this env as "all", and then each task alone, as the agent sees it."""
        alone = zip(self.names, np.eye(len(self.tasks), dtype=np.float32), strict=True)
        return {"all": self} | {name: self.replace(weights=x) for name, x in alone}

    @property
    def name(self) -> str:
        return "+".join(dict.fromkeys(task.name for task in self.tasks))

    @property  # type: ignore[misc]
    def max_episode_steps(self) -> int | None:
        limits: list[Any] = [task.max_episode_steps for task in self.tasks]
        return None if None in limits else int(max(limits))

    @property
    def costly_reset(self) -> bool | None:  # type: ignore[override]
        return any(task.costly_reset for task in self.tasks) or None

    @property
    def observation_space(self) -> Any:
        return self._beside(Spec.of(self.tasks[0]).observation, Discrete(len(self.tasks)))

    @property
    def action_space(self) -> Space:
        return self.tasks[0].action_space

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        keys = jax.random.split(key, len(self._kinds) + 1)
        bounds = jnp.cumsum(self._weights)
        task = jnp.int32(jnp.argmax(bounds > jax.random.uniform(keys[-1]) * bounds[-1]))
        starts = [self._env(kind, task).reset(keys[kind]) for kind in range(len(self._kinds))]
        obs = self._of_task(task, lambda kind, _: starts[kind][0])
        inner = tuple(state for _, state in starts)
        return self._beside(obs, task), _State(task, jnp.int32(0), held(False, inner, inner))

    def step(self, key: jax.Array, state: _State, action: jax.Array) -> Step:
        def step(kind: int, env: Env) -> Step:
            obs, new, reward, terminated, truncated = env.step(key, state.inner[kind], action)
            truncated |= state.elapsed + 1 >= (env.max_episode_steps or jnp.inf)
            inner = held(False, state.inner, (*state.inner[:kind], new, *state.inner[kind + 1 :]))
            return obs, inner, jnp.float32(reward), jnp.bool_(terminated), jnp.bool_(truncated)

        obs, inner, reward, terminated, truncated = self._of_task(state.task, step)
        after = _State(state.task, state.elapsed + 1, inner)
        return self._beside(obs, state.task), after, reward, terminated, truncated

    def info(self, state: _State, action: jax.Array, next_state: _State) -> dict[str, Any]:
        """The number of the task, and what all tasks report alike."""

        def told(kind: int, env: Env) -> dict[str, Any]:
            found = infos.of(env, state.inner[kind], action, next_state.inner[kind])
            return {name: found[name] for name in common}

        first, *others = (infos.shapes(self.tasks[members[0]]) for members in self._kinds)
        common = [name for name in first if all(x.get(name) == first[name] for x in others)]
        return dict(self._of_task(state.task, told)) | {"task": state.task}

    def init_carry(self, key: jax.Array) -> jax.Array:
        """The steps of each task's recent episodes, and how many those are."""
        return jnp.ones((2, len(self.tasks)), jnp.float32)

    def with_carry(self, carry: jax.Array) -> Env:
        return with_attributes(self, weights=self._weights * carry[1] / carry[0])  # type: ignore[no-any-return]

    def update_carry(
        self, carry: Any, rollout: Any, returns: jax.Array
    ) -> tuple[Any, dict[str, Any]]:
        steps = jax.nn.one_hot(rollout.info["task"], len(self.tasks), dtype=jnp.float32)
        ends = steps * rollout.done[:, :, None]
        carry += jnp.stack([steps, ends]).sum(axis=(1, 2))
        carry *= jnp.minimum(_RECENT / carry[1:], 1)
        totals = (ends * returns[:, :, None]).sum(axis=(0, 1))
        means = map(Mean, totals, ends.sum(axis=(0, 1)))
        return carry, {f"episode_return/{n}": x for n, x in zip(self.names, means, strict=True)}

    def render(self, obs: Any, state: _State) -> Any:
        task = self.tasks[int(state.task)]
        if self.observe_task:
            space = task.observation_space
            obs = {name: obs[name] for name in space} if isinstance(space, dict) else obs["state"]
        return task.render(obs, state.inner[self._kind_of[int(state.task)]])

    def _check_training(self) -> None:
        for members in self._kinds:
            self.tasks[members[0]]._check_training()

    @property
    def _weights(self) -> jax.Array:
        return jnp.ones(len(self.tasks), jnp.float32) if self.weights is None else self.weights

    @property
    def _kinds(self) -> list[list[int]]:
        """The numbers of the tasks of each."""
        forms = [(jax.tree.structure(x), [*map(jnp.shape, jax.tree.leaves(x))]) for x in self.tasks]
        firsts = [forms.index(form) for form in forms]
        return [[i for i, x in enumerate(firsts) if x == first] for first in sorted(set(firsts))]

    @property
    def _kind_of(self) -> list[int]:
        kinds = {task: kind for kind, members in enumerate(self._kinds) for task in members}
        return [kinds[task] for task in sorted(kinds)]

    def _env(self, kind: int, task: jax.Array) -> Env:
        """That task, or if it is of another kind, the first of this one."""
        members = self._kinds[kind]
        place = jnp.argmax(jnp.array(members) == task)
        envs = [self.tasks[i] for i in members]
        return envs[0] if len(envs) == 1 else jax.tree.map(lambda *x: jnp.stack(x)[place], *envs)

    def _of_task(self, task: jax.Array, function: Callable[[int, Env], Any]) -> Any:
        def branch(kind: int) -> Callable[[], Any]:
            return lambda: function(kind, self._env(kind, task))

        branches = [*map(branch, range(len(self._kinds)))]
        return jax.lax.switch(jnp.array(self._kind_of)[task], branches)

    def _beside(self, obs: Any, task: Any) -> Any:
        if not self.observe_task:
            return obs
        return (obs if isinstance(obs, dict) else {"state": obs}) | {"task": task}


def _fault(task: Env, first: Env) -> str | None:
    if isinstance(task, HostEnv):
        return "it is not written in JAX"
    if task._agents is not None:
        return "it has several agents"
    if task._outermost or task._outlasting:
        return "its training keeps state across episodes, or has another form"
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((task, first))):
        return None
    if jax.tree.leaves(jax.eval_shape(lambda: task.init_carry(jax.random.key(0)))):
        return "it has a carry. Put that wrapper around all the tasks"
    if Spec.of(task) != Spec.of(first):
        return f"it has {Spec.of(task)}, but the first has {Spec.of(first)}"
    if task.action_space != first.action_space:
        return f"it acts in {task.action_space}, but the first in {first.action_space}"
    return None
