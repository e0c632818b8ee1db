"""A policy as a program that runs without jaxrl: in JAX, in ONNX or in C."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._core import is_space, map_spaces
from jaxrl._core.spaces import unprivileged
from jaxrl._policy import export_c, export_onnx, export_trace, export_values, spot_checks
from jaxrl._policy.export_graph import Inexpressible
from jaxrl._utils import files
from jaxrl._utils.errors import ConfigError, warn

_SUFFIXES = ".onnx", ".h", ".jax"
_FRAMES_LIMIT = "jax_traceback_in_locations_limit"


def export(policy: Any, path: Path | None) -> jax.export.Exported:
    suffix = ".jax" if path is None else path.suffix.lower()
    if suffix not in _SUFFIXES:
        raise ConfigError(f"{path} must end in .onnx, .h or .jax. For an .npz, use `save`.")
    program = _Program(policy)
    result = _for_jax(program, program.inputs)
    if path is not None and suffix != ".jax":
        content = _translated(program, path)
    else:
        program.check(lambda inputs: result.call(*inputs.values()), "a JAX program")
        if path is None:
            return result
        inputs = program.inputs | {"obs": _unnamed(program.inputs["obs"])}
        is_plain = len(set(map(jax.tree.structure, (inputs, program.inputs)))) == 1
        content = (result if is_plain else _for_jax(program, inputs)).serialize()
    with files.replacing(path) as partial:
        partial.write_bytes(content)
    return result


class _Program:
    """The greedy policy for one observation, with a memory that starts as zeros.

    It holds the frames of a stack, too. Where zeros are not how an episode begins, it has the
    entry "started".
    """

    def __init__(self, policy: Any) -> None:
        self.policy = policy
        spaces, structure = jax.tree.flatten(policy.spec.observation, is_space)
        pairs = zip(policy.frame_shapes or [x.shape for x in spaces], spaces, strict=True)
        obs = unprivileged(jax.tree.unflatten(structure, [_like(a, b.dtype) for a, b in pairs]))
        self.spaces = unprivileged(policy.spec.observation)
        self.first = jax.tree.map(lambda x: x[0], policy.init_memory())
        memory = jax.eval_shape(lambda: self.first)
        stacks = map_spaces(lambda s: _like(s.shape, s.dtype), self.spaces)
        pairs = zip(*map(jax.tree.leaves, (stacks, obs)), strict=True)
        frames = [stack for stack, frame in pairs if stack.shape != frame.shape]
        self.has_start = bool(frames) or any(map(np.any, jax.tree.leaves(self.first)))
        if self.has_start:
            memory = {"agent": memory, "frames": _one_or_all(frames), "started": _like((), bool)}
            memory = {name: x for name, x in memory.items() if jax.tree.leaves(x)}
        self.inputs = {"memory": memory, "obs": obs} if jax.tree.leaves(memory) else {"obs": obs}

    def __call__(self, obs: Any, memory: Any = None) -> Any:
        """The action, and if there is a memory also the next."""
        if memory is None:
            return self.policy(obs)
        if not self.has_start:
            return self._step(memory, obs)
        started = memory["started"]
        older = jax.tree.leaves(memory.get("frames"))
        stacks: list[jax.Array] = []

        def pushed(space: Any, frame: jax.Array) -> jax.Array:
            if frame.shape == space.shape:
                return frame
            frame = jnp.atleast_1d(frame)
            later = jnp.concatenate([older[len(stacks)][..., frame.shape[-1] :], frame], axis=-1)
            first = jnp.tile(frame, space.shape[-1] // frame.shape[-1])
            stacks.append(jnp.where(started, later, first))
            return stacks[-1]

        spaces = jax.tree.leaves(self.spaces, is_space)
        obs = jax.tree.unflatten(jax.tree.structure(obs), map(pushed, spaces, jax.tree.leaves(obs)))
        agent_memory = memory.get("agent", self.first)
        action, agent_memory = self._step(
            jax.tree.map(lambda *x: jnp.where(started, *x), agent_memory, self.first), obs
        )
        after = {"agent": agent_memory, "frames": _one_or_all(stacks), "started": jnp.bool_(True)}
        return action, {name: after[name] for name in memory}

    def _step(self, memory: Any, obs: Any) -> Any:
        action, memory = self.policy.step(jax.tree.map(lambda x: x[None], memory), obs)
        return action, jax.tree.map(lambda x: x[0], memory)

    def check(self, run: Callable[[dict[str, Any]], Any], target: str) -> None:
        """Raise a `ConfigError` unless `run`, from batches of `inputs`, acts as the policy does."""
        count = spot_checks.COUNT
        inputs = jax.tree.map(lambda x: np.zeros((count, *x.shape), x.dtype), self.inputs)
        memory = self.policy.init_memory(count)
        expected = []
        got = []
        stack = None
        for step in range(spot_checks.STEPS + 1):
            drawn = spot_checks.observations(self.spaces, step)
            inputs["obs"] = jax.tree.map(_newest, drawn, self.inputs["obs"])
            stack = jax.tree.map(_stacked, drawn, inputs["obs"], *[stack] * (stack is not None))
            with jax.default_matmul_precision("highest"):
                action, memory = self.policy.step(memory, stack)
            ours = run(inputs)
            if "memory" in inputs:
                ours, inputs["memory"] = ours
            expected.append(np.asarray(action))
            got.append(np.asarray(ours))
        if not spot_checks.agree(self.policy, np.concatenate(expected), np.concatenate(got)):
            raise ConfigError(
                f"As {target}, this {type(self.policy.agent).__name__} policy would choose other "
                "actions than it does, so no file was written. Try another format, or `save` it."
            )


def _like(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype))


def _one_or_all(arrays: list[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def _newest(stack: np.ndarray, frame: Any) -> np.ndarray:
    if stack.shape[1:] == frame.shape:
        return stack
    return stack[..., -frame.shape[-1] :] if frame.shape else stack[..., -1]


def _stacked(like: np.ndarray, frame: np.ndarray, before: np.ndarray | None = None) -> np.ndarray:
    """As `envs.frame_stack` has it."""
    frame = frame[:, None] if frame.ndim < like.ndim else frame
    if before is None and frame.ndim > 1:
        return np.tile(frame, like.shape[-1] // frame.shape[-1])
    if before is None or frame.shape == like.shape:
        return frame
    return np.concatenate([before[..., frame.shape[-1] :], frame], axis=-1)


def _for_jax(program: _Program, inputs: dict[str, Any]) -> jax.export.Exported:
    def policy(*arguments: Any) -> Any:
        with jax.default_matmul_precision("highest"):  # so that it acts alike on every device
            return program(*arguments[::-1])

    (batch,) = jax.export.symbolic_shape("batch")
    batched = jax.tree.map(lambda x: jax.ShapeDtypeStruct((batch, *x.shape), x.dtype), inputs)
    # Networks may need a known batch size, so the program is mapped over one observation.
    exporter = jax.export.export(jax.jit(jax.vmap(policy)), platforms=("cpu", "cuda", "tpu"))
    try:
        with _without_source_lines():
            return exporter(*batched.values())
    except (NotImplementedError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"This {type(program.policy.agent).__name__} policy cannot be exported, as JAX says: "
            f"{reason} Save it as an .npz."
        ) from error


@contextlib.contextmanager
def _without_source_lines() -> Iterator[None]:
    """JAX would store the path of each file that was traced."""
    before = getattr(jax.config, _FRAMES_LIMIT)
    jax.config.update(_FRAMES_LIMIT, 0)
    try:
        yield
    finally:
        jax.config.update(_FRAMES_LIMIT, before)


def _translated(program: _Program, path: Path) -> Any:
    def act(obs: Any, memory: Any = None) -> dict[str, Any]:
        if memory is None:
            return {"action": program(obs)}
        return dict(zip(("action", "next_memory"), program(obs, memory), strict=True))

    def run(inputs: dict[str, Any]) -> Any:
        action, *memory = export_values.run(graph, jax.tree.leaves(inputs))
        if "memory" not in inputs:
            return action
        return action, jax.tree.unflatten(jax.tree.structure(inputs["memory"]), memory)

    is_c = path.suffix.lower() == ".h"
    target, advice = ("C", ".onnx or ") if is_c else ("ONNX", "")
    write = functools.partial(export_c.header, path=path) if is_c else export_onnx.serialized
    try:
        graph = export_trace.trace(act, program.inputs)
        content = write(graph)
    except Inexpressible as reason:
        raise ConfigError(
            f"This {type(program.policy.agent).__name__} policy uses {reason}, so it cannot be "
            f"exported to {target}. Try a file that ends in {advice}.jax."
        ) from None
    program.check(run, target)
    if other := sorted(graph.float_types - {"float32"}):
        warn(
            f"The policy uses {other[0]}, but {path.name} computes in float32, so rounding differs."
        )
    return content


def _unnamed(tree: Any) -> Any:
    """With plain tuples for named ones, whose classes the reader of a file lacks."""
    if isinstance(tree, dict):
        return {name: _unnamed(each) for name, each in tree.items()}
    return tuple(map(_unnamed, tree)) if isinstance(tree, tuple) else tree
