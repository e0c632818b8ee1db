"""Compiles for an H100 on a machine that has none, and counts what the card would do.

It needs JAX's CUDA plugin. Without a card there is no autotuning, so a real program may choose
other matmul kernels. The counts are facts about the compiled program, and no timings.
"""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

_CARD = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98 l2_cache_size: 52428800
  memory_bandwidth: 3352320000000 device_memory_size: 84942979072
  cuda_compute_capability { major: 9 }
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""
_FREE = {"parameter", "get-tuple-element", "tuple", "bitcast", "constant", "after-all"}
_FREE |= {"opt-barrier", "add-dependency"}
_READ_PART = {"slice", "dynamic-slice", "gather"}
_WRITE_PART = {"dynamic-update-slice": 1, "scatter": -1}  # and which operand is written
_HEAD = re.compile(r"(ENTRY )?%([\w.\-]+) \(.*\{$")
_LINE = re.compile(r"\s+(?:ROOT )?%([\w.\-]+) = (\(.*?\)|\S+) ([a-z][\w\-]*)\((.*?)\)(?:,|$)")
_CALLED = re.compile(r"(?:branch_computations=\{.*?\}|true_computation=\S+ \S+|to_apply=\S+)")


def card() -> Any:
    found = topologies.get_topology_desc("h100", "cuda", target_config=_CARD, topology="1x1x1")
    return found.devices[0]


def compiled(function: Any, keys: jax.Array) -> Any:
    on_card = jax.sharding.SingleDeviceSharding(card())
    shape = jax.ShapeDtypeStruct(keys.shape, keys.dtype, sharding=on_card)
    return jax.jit(function).lower(shape).compile()


class Count(NamedTuple):
    """A loop of unknown length counts once, and a conditional by its longest branch."""

    kernels: float = 0  # launches and copies
    waits: float = 0  # times that the host stops to read a predicate
    moved: float = 0  # bytes that kernels read and write, fused ones too, as if there were no cache

    def plus(self, other: "Count", times: float = 1) -> "Count":
        return Count(*(a + times * b for a, b in zip(self, other, strict=True)))


class _Instruction(NamedTuple):
    size: int  # of its result, in bytes
    op: str
    operands: list[str]
    line: str


class Program:
    """From the text of a compiled program."""

    def __init__(self, text: str) -> None:
        self._bodies: dict[str, dict[str, _Instruction]] = {}
        for line in text.splitlines():
            if found := _HEAD.match(line):
                body = self._bodies["ENTRY" if found[1] else found[2]] = {}
            elif found := _LINE.match(line):
                operands = re.findall(r"%([\w.\-]+)", found[4])
                body[found[1]] = _Instruction(_bytes(found[2]), found[3], operands, line)

    def count(self, name: str = "ENTRY") -> Count:
        total, body = Count(), self._bodies[name]
        for each in body.values():
            if each.op == "while":
                turns = _turns(each)
                total = total.plus(self.count(_named(each, "body")), turns or 1)
                total = total.plus(Count(waits=turns is None))
            elif each.op in ("conditional", "call"):
                branches = re.findall(r"%([\w.\-]+)", _CALLED.search(each.line)[0])
                total = total.plus(max(map(self.count, branches)))
                total = total.plus(Count(waits=each.op == "conditional"))
            elif each.op not in _FREE and not each.op.endswith("-done"):
                total = total.plus(Count(1, 0, self._moved(each, body)))
        return total

    def turns_of_unknown_loops(self) -> Iterator[Count]:
        """One turn of each, with its own wait."""
        for body in self._bodies.values():
            for each in body.values():
                if each.op == "while" and _turns(each) is None:
                    yield self.count(_named(each, "body")).plus(Count(waits=1))

    def _moved(self, kernel: _Instruction, body: dict[str, _Instruction]) -> int:
        """Its operands and result, but of an array that it only slices, just the slices."""
        if not kernel.op.startswith("fusion"):
            return kernel.size + sum(body[name].size for name in kernel.operands)
        fused = self._bodies[_named(kernel, "calls")]

        def read(name: str) -> int:
            sizes = []
            for user, each in fused.items():
                if name not in each.operands:
                    continue
                is_first = each.operands[0] == name
                if each.op == "bitcast":
                    sizes.append(read(user))
                elif is_first and each.op in (*_READ_PART, *_WRITE_PART):
                    sizes.append(each.size if each.op in _READ_PART else 0)
                else:
                    sizes.append(fused[name].size)
            return min(sum(sizes), fused[name].size)

        def written(name: str) -> int:
            each = fused[name]
            if each.op in ("tuple", "bitcast"):
                return sum(map(written, each.operands))
            is_part = each.op in _WRITE_PART
            return fused[each.operands[_WRITE_PART[each.op]]].size if is_part else each.size

        root = next(name for name, each in fused.items() if "ROOT" in each.line[:8])
        return written(root) + sum(read(n) for n, each in fused.items() if each.op == "parameter")


def _turns(loop: _Instruction) -> int | None:
    known = re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.line)
    return int(known[1]) if known else None


def _named(instruction: _Instruction, role: str) -> str:
    return re.search(rf"\b{role}=%([\w.\-]+)", instruction.line)[1]


def _bytes(shape: str) -> int:
    arrays = re.findall(r"(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", shape)
    sizes = (math.prod(map(int, re.findall(r"\d+", n))) * int(bits or 8) for bits, n in arrays)
    return sum(sizes) // 8


def memory(program: Any) -> dict[str, float]:
    found = program.memory_analysis()
    held = found.argument_size_in_bytes + found.output_size_in_bytes - found.alias_size_in_bytes
    temporary = found.temp_size_in_bytes
    return {"temporary_mb": temporary / 1e6, "peak_mb": (held + temporary) / 1e6}


def per_iteration(count: Count, iterations: int) -> dict[str, float]:
    each = Count().plus(count, 1 / iterations)
    return {"kernels": each.kernels, "waits": each.waits, "moved_mb": each.moved / 1e6}
