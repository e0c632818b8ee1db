"""A trained agent as a function from observations to actions."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._compile import methods
from jaxrl._core import (
    Agent,
    MultiDiscrete,
    Space,
    Spec,
    Struct,
    columns,
    field,
    is_space,
    map_spaces,
)
from jaxrl._core.columns import Column
from jaxrl._core.conventions import Conventions
from jaxrl._core.spaces import like, unprivileged
from jaxrl._core.spec import fits, to_env_action
from jaxrl._policy import export, policy_file
from jaxrl._utils.errors import ConfigError
from jaxrl._utils.files import PathLike, as_path


class Policy(Struct):
    """A pytree that maps raw observations, one or a batch, to actions in the env's units.

    >>> greedy, sampled = run.policy(obs), run.policy(obs, key)
    >>> greedy.shape
    (8,)
    """

    agent: Agent
    state: Any  # the agent's state, normalisers included
    action_space: Space
    spec: Spec = field(static=True)
    #: If its env stacks frames, the shape of one in each entry. An export keeps the stack itself.
    frame_shapes: tuple[tuple[int, ...], ...] | None = field(default=None, static=True)
    #: If it was trained on a table's columns, those. It takes a dict, a row or a frame by name.
    _columns: tuple[Column, ...] = field(default=(), static=True)

    @classmethod
    def of(cls, agent: Agent, state: Any, env: Any) -> "Policy":
        """The policy of `agent`, with the agent's `state`, in `env`."""
        spec = Spec.of(env)
        if isinstance(trained := getattr(state, "spec", None), Spec) and fits(trained, spec):
            spec = trained  # which knows how the agent has read the spaces
        return cls._of(agent, state, env, spec)

    @classmethod
    def _of(cls, agent: Agent, state: Any, env: Any, spec: Spec) -> "Policy":
        return cls(
            agent=agent,
            state=state,
            action_space=Conventions.of(spec).action_space(env.action_space, spec),
            spec=spec,
            frame_shapes=getattr(env, "_frame_shapes", None),
        )

    def __call__(self, obs: Any, key: jax.Array | None = None) -> jax.Array:
        return self.step(None, obs, key)[0]

    def init_memory(self, batch_size: int = 1) -> Any:
        """The memory at the start of an episode, for `step`."""
        return self.agent.init_memory(self.state, batch_size)

    def step(self, memory: Any, obs: Any, key: jax.Array | None = None) -> tuple[jax.Array, Any]:
        """Act with explicit memory. Returns `(action, memory)`."""
        spaces = self.spec.observation
        if _is_on_host(obs) and is_space(spaces):
            return _step(self, memory, _as_array(spaces, obs), key)
        if isinstance(obs, Mapping) and isinstance(spaces, dict):
            spaces = spaces if obs.keys() != unprivileged(spaces).keys() else unprivileged(spaces)
        try:
            if self._columns and is_space(spaces) and columns.is_labelled(obs):
                obs = columns.joined(self._columns, obs)
                obs = obs.reshape(*obs.shape[:-1], *spaces.shape)
            obs = map_spaces(_as_array, spaces, like(spaces, obs))
        except (TypeError, ValueError) as error:
            raise ConfigError(f"The observation does not fit {spaces!r}: {error}") from error
        return _step(self, memory, obs, key)

    def save(self, path: PathLike) -> None:
        """Write one small npz file, with only what acting uses. `load_policy` opens it."""
        policy_file.write(self, as_path("path", path))

    def export(self, path: PathLike | None = None) -> jax.export.Exported:
        """The greedy policy, with its normaliser and action mapping, to run without jaxrl.

        A path that ends in `.onnx` gets an ONNX model, one that ends in `.h` a C header, and one
        in `.jax` a JAX program. That program, for a batch of any size, is always returned.

        >>> exported = run.policy.export("policy.jax")  # which `jax.export.deserialize` reads
        >>> actions = exported.call(obs)
        >>> _ = run.policy.export("policy.onnx"), run.policy.export("policy.h")

        A recurrent policy's program is `actions, memory = call(memory, obs)`, with zeros as the
        first memory. So is that of one trained with `frame_stack`, which takes single frames. In
        place of a named tuple, a file takes a plain one. Each is checked against the policy first.
        """
        return export.export(self, None if path is None else as_path("path", path))

    # By identity, as for any function: `jax.jit(policy)` hashes it.
    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return f"Policy({type(self.agent).__name__}, {self.action_space})"


def _is_on_host(x: Any) -> bool:
    """Whether it is numbers in NumPy, which a program takes faster than `jnp.asarray` does."""
    return type(x) is np.ndarray and x.dtype.kind in "biuf"


def _as_array(space: Space, x: Any) -> Any:
    """Choices may come as a grid or as a vector, whichever the space has."""
    # A copy, as the caller may write to its array before the program has read it.
    x = x.astype(space.dtype) if _is_on_host(x) else jnp.asarray(x, space.dtype)
    if isinstance(space, MultiDiscrete) and x.shape[-len(space.shape) :] != space.shape:
        for batch in (x.shape[:axes] for axes in reversed(range(x.ndim))):
            if math.prod(x.shape[len(batch) :]) == math.prod(space.shape):
                return x.reshape(*batch, *space.shape)
    return x


@methods.jit
def _step(policy: Policy, memory: Any, obs: Any, key: jax.Array | None) -> tuple[jax.Array, Any]:
    spaces = policy.spec.observation
    given = {name: spaces[name] for name in obs} if isinstance(spaces, dict) else spaces
    batch = _batch_shape(given, obs)
    size = int(np.prod(batch))
    obs = map_spaces(lambda space, x: x.reshape(size, *space.shape), given, obs)
    if isinstance(spaces, dict):  # Privileged entries may be left out: no action depends on them.
        obs = policy.spec.zeros(size) | obs
    if memory is None:
        memory = policy.init_memory(size)
        if jax.tree.leaves(memory):
            raise ConfigError(
                "This policy is recurrent. Start with memory = policy.init_memory(), then call "
                "action, memory = policy.step(memory, obs)."
            )
    elif (shapes := _shapes(memory)) != _shapes(jax.eval_shape(lambda: policy.init_memory(size))):
        raise ConfigError(
            f"A memory of shape {shapes} does not fit {size} observation(s). Start with "
            f"policy.init_memory({size})."
        )
    action, memory, _ = policy.agent.act(policy.state, memory, obs, key)
    action = to_env_action(policy.action_space, action)
    return action.reshape(*batch, *action.shape[1:]), memory


def _batch_shape(spaces: Any, obs: Any) -> tuple[int, ...]:
    pairs = list(zip(jax.tree.leaves(spaces, is_space), jax.tree.leaves(obs), strict=True))
    space, leaf = pairs[0]
    batch = leaf.shape[: max(leaf.ndim - len(space.shape), 0)]
    if any(leaf.shape != batch + space.shape for space, leaf in pairs):
        raise ConfigError(
            f"The policy takes observations of shape {map_spaces(lambda s: s.shape, spaces)}, or "
            f"a batch of them, but got {_shapes(obs)}."
        )
    return batch


def _shapes(tree: Any) -> Any:
    return jax.tree.map(jnp.shape, tree)
