"""Says which operation made a value that is not finite, and where in whose code."""

import itertools
import linecache
import math
import os
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from jaxrl._compile.non_finite import Step

_FRAMEWORKS = "jax", "jaxlib", "flax", "optax", "chex", "distrax", "tensorflow_probability", "rlax"
_SHOWN = 4  # frames


def explanation(trail: Sequence[Step], is_made: bool = True) -> str:
    """Of the last step. Unless `is_made` there, the value was only first used there."""
    first = trail[-1]
    verb = "gave" if is_made else "first took"
    text = _sentence(first, verb)
    later = [step for step in trail if math.isnan(step.value)]
    if later and not math.isnan(first.value):
        text += f"\nFrom that, {_sentence(later[-1], 'gave')}"
    return text


def _sentence(step: Step, verb: str) -> str:
    name = _operation(step.stack)
    if any("jvp" in str(eqn.source_info.name_stack) for eqn in step.stack):
        name += ", in a loss or its gradient,"
    operands = " and ".join(f"{float(x):.4g}" for x in step.operands)
    given = f" from {operands}" if operands and verb == "gave" else ""
    return f"{name} {verb} {step.value}{given}:\n{_traceback(step.stack)}"


def _operation(stack: Sequence[Any]) -> str:
    """The function of JAX's that was called, such as `where`, or else the primitive."""
    name = stack[-1].primitive.name
    for eqn, inner in reversed(list(itertools.pairwise(stack))):
        if _frames([inner]):
            break
        name = str(eqn.params.get("name", name)).lstrip("_")
    return f"`{name}`"


def _frames(stack: Sequence[Any]) -> list[Any]:
    """From the innermost out, without those of frameworks. Each `jit` has its own traceback."""
    packages = Path(jax.__file__).parents[1]
    hidden = tuple(f"{packages / name}{os.sep}" for name in _FRAMEWORKS)
    library = sysconfig.get_path("stdlib")
    found = []
    for eqn in reversed(stack):
        for frame in eqn.source_info.traceback.frames if eqn.source_info.traceback else ():
            if frame.file_name == __file__:
                break
            is_standard = os.path.dirname(frame.file_name) == library
            if not (frame.file_name.startswith((*hidden, "<frozen")) or is_standard):
                found.append(frame)
    return found


def traced(function: Any, *arguments: Any) -> tuple[Any, Any]:
    """Its closed jaxpr, and the shapes of its results. The frames that are shown end here."""
    return jax.make_jaxpr(function, return_shape=True)(*arguments)


def _traceback(stack: Sequence[Any]) -> str:
    """The user's frames. If there are none, jaxrl's own, outside its private packages."""
    ours = f"{Path(__file__).parents[1]}{os.sep}"
    frames = _frames(stack)
    theirs = [frame for frame in frames if not frame.file_name.startswith(ours)]
    public = [x for x in frames if f"{os.sep}_" not in x.file_name[len(ours) - 1 :]]
    shown = theirs or (public or frames)[:_SHOWN]
    places = dict.fromkeys((x.file_name, x.line_num, x.function_name) for x in shown)
    chosen = list(places)
    chosen[_SHOWN // 2 : -_SHOWN // 2] = []
    lines = [
        f'  File "{file}", line {line}, in {name}\n    {linecache.getline(file, line).strip()}'
        for file, line, name in reversed(chosen)
    ]
    return "\n".join(lines)
