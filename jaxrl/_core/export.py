"""A policy as a program that runs without jaxrl: in JAX, in ONNX or in C."""

import zipfile
from pathlib import Path
from typing import Any

import jax

from jaxrl._core import export_c, export_onnx, export_trace, files
from jaxrl._core.errors import ConfigError, warn
from jaxrl._core.export_graph import Inexpressible
from jaxrl._core.spaces import map_spaces, unprivileged


def export(policy: Any, path: Path | None) -> jax.export.Exported:
    if path is not None and path.suffix.lower() not in (".onnx", ".h", ".jax"):
        _doubt(path)
    obs = map_spaces(
        lambda s: jax.ShapeDtypeStruct(s.shape, s.dtype), unprivileged(policy.spec.observation)
    )
    memory = jax.eval_shape(lambda: jax.tree.map(lambda x: x[0], policy.init_memory()))
    inputs = {"memory": memory, "obs": obs} if jax.tree.leaves(memory) else {"obs": obs}
    result = _for_jax(policy, inputs)
    if path is None:
        return result
    if path.suffix.lower() in (".onnx", ".h"):
        content = _translated(policy, inputs, path)
    else:
        is_plain = len(set(map(jax.tree.structure, (obs, plain := _unnamed(obs))))) == 1
        content = (result if is_plain else _for_jax(policy, inputs | {"obs": plain})).serialize()
    with files.replacing(path) as partial:
        partial.write_bytes(content)
    return result


def _doubt(path: Path) -> None:
    """Any other name gets a JAX program, as released programs expect."""
    advice = "`export` takes a name that ends in .onnx, .h or .jax, and `save` writes an .npz."
    if zipfile.is_zipfile(path):
        raise ConfigError(f"{path} is an archive, such as a saved policy, so it is kept. {advice}")
    warn(f"{path.name} gets a program for `jax.export.deserialize`. {advice}")


def _step(policy: Any, memory: Any, obs: Any) -> Any:
    """For one observation."""
    action, memory = policy.step(jax.tree.map(lambda x: x[None], memory), obs)
    return action, jax.tree.map(lambda x: x[0], memory)


def _for_jax(policy: Any, inputs: dict[str, Any]) -> jax.export.Exported:
    def step(memory: Any, obs: Any) -> Any:
        return _step(policy, memory, obs)

    (batch,) = jax.export.symbolic_shape("batch")
    batched = jax.tree.map(lambda x: jax.ShapeDtypeStruct((batch, *x.shape), x.dtype), inputs)
    # Networks may need a known batch size, so the program is mapped over one observation.
    program = jax.jit(jax.vmap(step if "memory" in inputs else policy))
    return jax.export.export(program, platforms=("cpu", "cuda", "tpu"))(*batched.values())


def _translated(policy: Any, inputs: dict[str, Any], path: Path) -> Any:
    def act(obs: Any, memory: Any = None) -> dict[str, Any]:
        if memory is None:
            return {"action": policy(obs)}
        return dict(zip(("action", "next_memory"), _step(policy, memory, obs), strict=True))

    is_c = path.suffix.lower() == ".h"
    try:
        if is_c and "memory" in inputs:
            raise Inexpressible("a hidden state")
        graph = export_trace.trace(act, inputs)
        content = (
            export_c.header(graph, path.stem).encode() if is_c else export_onnx.serialized(graph)
        )
    except Inexpressible as reason:
        target, advice = ("C, which is for MLP policies", ".onnx or ") if is_c else ("ONNX", "")
        raise ConfigError(
            f"This {type(policy.agent).__name__} policy uses {reason}, so it cannot be exported to "
            f"{target}. Try a file that ends in {advice}.jax."
        ) from None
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
