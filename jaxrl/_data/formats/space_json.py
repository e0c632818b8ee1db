"""Spaces as JSON, in Minari's notation."""

import json
from typing import Any

import numpy as np

from jaxrl._core import Box, Discrete, MultiDiscrete
from jaxrl._core.spaces import outside_box, sizes_of


def to_json(spaces: Any) -> str:
    def describe(node: Any) -> dict[str, Any]:
        if isinstance(node, dict):
            return {"type": "Dict", "subspaces": {k: describe(v) for k, v in node.items()}}
        if isinstance(node, tuple | list):
            return {"type": "Tuple", "subspaces": [describe(each) for each in node]}
        if not isinstance(node, Box):
            return {
                "type": type(node).__name__,
                "dtype": "int64" if node.dtype == np.int32 else node.dtype.name,
                "start": np.broadcast_to(node.start, node.shape).tolist(),
                "n" if isinstance(node, Discrete) else "nvec": sizes_of(node).tolist(),
            }
        low, high = (np.broadcast_to(bound, node.shape) for bound in (node.low, node.high))
        if node.dtype.kind in "bui":  # Gymnasium takes no bounds that the type cannot hold
            limits = (0, 1) if node.dtype == bool else _limits(node.dtype)
            low, high = (np.clip(np.float64(b), *limits).astype(node.dtype) for b in (low, high))
        return {
            "type": "Box",
            "dtype": str(node.dtype),
            "shape": node.shape,
            "low": low.tolist(),
            "high": high.tolist(),
        }

    return json.dumps(describe(spaces))


def from_json(text: str, exact: bool = False) -> Any:
    """The spaces that `text` describes, or None for one that jaxrl lacks. Dicts leave those out."""

    def build(node: dict[str, Any]) -> Any:
        kind = node["type"]
        if kind == "Dict":
            built = {key: build(each) for key, each in node["subspaces"].items()}
            return {key: space for key, space in built.items() if space is not None} or None
        if kind == "Tuple":
            spaces = tuple(map(build, node["subspaces"]))
            return None if any(space is None for space in spaces) else spaces
        if kind == "Box":
            box = Box if exact else outside_box
            with np.errstate(over="ignore"):  # a bound beyond float32 is none
                return box(node["low"], node["high"], tuple(node["shape"]), node["dtype"])
        form = node.get("start", 0), node.get("dtype", "int32")
        if kind == "Discrete":
            return Discrete(node["n"], *form)
        if kind == "MultiDiscrete":
            return MultiDiscrete(node["nvec"], *form)
        if kind == "MultiBinary":
            return MultiDiscrete(np.full(node["n"], 2).tolist(), dtype=np.int8)
        return None

    return build(json.loads(text))


def left_out(text: str) -> list[str]:
    """The entries of a dict that `from_json` has no space for."""
    node = json.loads(text)
    lost = []
    for key, each in node["subspaces"].items() if node.get("type") == "Dict" else ():
        inner = json.dumps(each)
        lost += [key] if from_json(inner) is None else [f"{key}/{n}" for n in left_out(inner)]
    return lost


def _limits(dtype: Any) -> tuple[float, float]:
    """As floats that the type can hold, which the highest of 64 bits is not."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return low, high if float(high) == high else np.nextafter(float(high), 0)
