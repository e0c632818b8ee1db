"""Runs a Triton kernel from JAX, on a card or in Triton's interpreter, and asks what it takes."""

import re
import subprocess
import tempfile
import threading
from typing import Any, NamedTuple

import jax
import numpy as np

_SHARED_KB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}  # for a block. Other cards have 99.
_MOST_SPILLED = 64  # bytes of a thread
_interpreting = threading.Lock()  # The interpreter keeps its state in globals.


class Card(NamedTuple):
    capability: int  # as in sm_90
    is_present: bool = True  # A program can be compiled for one that is not.

    @property
    def shared_bytes(self) -> int:
        return 1024 * _SHARED_KB.get(self.capability, 99)


INTERPRETER = Card(0)


class Launch(NamedTuple):
    """A kernel's arguments are `reads`, `updates`, `writes` and `constants`, in that order."""

    kernel: Any
    programs: int
    warps: int
    constants: dict[str, Any]
    reads: tuple[Any, ...]  # arrays and ints, in nested tuples
    updates: tuple[Any, ...] = ()  # arrays that it changes in place, likewise
    writes: tuple[Any, ...] = ()  # each a `ShapeDtypeStruct`, or `()` if the kernel leaves it out

    @property
    def constexprs(self) -> dict[str, Any]:
        """Triton does not mark the numbers inside a constant tuple as constants itself."""
        import triton.language as tl

        return {
            name: jax.tree.map(tl.constexpr, value) if isinstance(value, tuple) else value
            for name, value in self.constants.items()
        }

    def options(self, card: Card) -> dict[str, Any]:
        # The oldest PTX that knows the card, since XLA's assembler may be older than Triton's.
        ptx = 87 if card.capability in (80, 86, 87, 89, 90, 100, 120) else 88
        return {
            "num_warps": self.warps,
            "ptx_version": ptx,
            "num_stages": 1,
            "enable_fp_fusion": True,
        }


class Usage(NamedTuple):
    registers: int  # of a thread
    spilled_bytes: int  # likewise
    shared_bytes: int

    def fits(self, card: Card) -> bool:
        return self.spilled_bytes <= _MOST_SPILLED and self.shared_bytes <= card.shared_bytes


def run(launch: Launch, card: Card) -> list[jax.Array]:
    """The arrays that it `updates`, and then those that it `writes`."""
    if card == INTERPRETER:
        return _interpreted(launch)
    import jax_triton

    refs = jax.tree.map(jax.new_ref, launch.updates)
    names = launch.kernel.arg_names[len(launch.reads + refs) :]
    written = jax_triton.triton_call(
        *launch.reads,
        *refs,
        **{name: () for name, each in zip(names, launch.writes, strict=False) if each == ()},
        kernel=launch.kernel,
        name=launch.kernel.__name__,
        out_type=jax.tree.leaves(launch.writes),
        grid=launch.programs,
        compute_capability=card.capability,
        backend_options=launch.options(card),
        **launch.constexprs,
    )
    return [*map(jax.freeze, jax.tree.leaves(refs)), *written]


def _interpreted(launch: Launch) -> list[jax.Array]:
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    def argument(array: np.ndarray) -> Any:  # The interpreter's own conversion needs PyTorch.
        if array.ndim == 0:
            return int(array)
        kind = tl.pointer_type(tl.float32)
        return tl.tensor(TensorHandle(np.array([array.ctypes.data], np.uint64), kind), kind)

    def on_the_host(*arrays: Any) -> Any:
        reads, updates = jax.tree.map(lambda x: np.array(x, order="C"), arrays)
        written = jax.tree.map(lambda x: np.full(x.shape, np.nan, x.dtype), writes)
        arguments = jax.tree.map(argument, reads + updates + written)
        with _interpreting, np.errstate(all="ignore"):
            kernel[(programs,)](*arguments, **constants)
        return jax.tree.leaves(updates + written)

    kernel, programs, _, constants, reads, updates, writes = launch
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in jax.tree.leaves(updates + writes)]
    return list(jax.pure_callback(on_the_host, shapes, reads, updates))


def usage(launch: Launch, card: Card) -> Usage:
    """What the assembler says. It needs no card, and Triton keeps the result on disk."""
    import triton
    from triton.backends.compiler import GPUTarget

    arguments = launch.reads + launch.updates + launch.writes
    types = jax.tree.map(lambda x: "i32" if isinstance(x, int) else "*fp32", arguments)
    aligned = {
        tuple(key.idx for key in path): [["tt.divisibility", 16]]
        for path, kind in jax.tree.leaves_with_path(types)
        if kind == "*fp32"
    }
    signature = dict(zip(launch.kernel.arg_names, types, strict=False))
    signature |= dict.fromkeys(launch.constants, "constexpr")
    source = triton.compiler.ASTSource(launch.kernel, signature, launch.constexprs, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", card.capability, 32), launch.options(card))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.check_output(command, text=True)
    ((registers, stack),) = re.findall(r"REG:(\d+) STACK:(\d+)", report)
    return Usage(int(registers), int(stack), compiled.metadata.shared)
