"""JAX's random numbers, bit for bit, from one CPU kernel.

JAX's own CPU rule is a loop, which XLA runs as some sixty small operations for each draw. In a
step of SAC they outnumber all the others. Here the rounds are the body of one elementwise `map`,
which also keeps XLA from copying them into every consumer.
"""

from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo
from jax.extend.random import threefry2x32_p
from jax.interpreters import mlir

# Threefry-2x32 with 20 rounds (Salmon et al., 2011).
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def _rule(context: Any, *operands: Any) -> list[Any]:
    shape = context.avals_out[0].shape
    axes = range(context.avals_out[0].ndim)

    def broadcast(x: Any, bits: int) -> Any:
        last = axes[len(axes) - ir.RankedTensorType(x.type).rank :]
        return hlo.broadcast_in_dim(_words(bits, shape), x, mlir.dense_int_array(last))

    def widened(x: Any) -> Any:
        return hlo.convert(_words(64), x)

    # A map has one result, so the two words travel as one.
    inputs = [broadcast(x, 32) for x in operands]
    both = hlo.MapOp(_words(64, shape), inputs, mlir.dense_int_array(axes))
    body = both.computation.blocks.append(*[_words(32)] * 4)
    with ir.InsertionPoint(body):
        low, high = map(widened, _hash(*body.arguments))
        hlo.return_([hlo.or_(low, hlo.shift_left(high, widened(_word(32))))])
    high = hlo.shift_right_logical(both.result, broadcast(widened(_word(32)), 64))
    return [hlo.convert(_words(32, shape), x) for x in (both.result, high)]


def _hash(first_key: Any, second_key: Any, x: Any, y: Any) -> tuple[Any, Any]:
    keys = first_key, second_key, hlo.xor(hlo.xor(first_key, second_key), _word(_PARITY))
    x, y = hlo.add(x, keys[0]), hlo.add(y, keys[1])
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            x = hlo.add(x, y)
            wrapped = hlo.shift_right_logical(y, _word(32 - bits))
            y = hlo.xor(x, hlo.or_(hlo.shift_left(y, _word(bits)), wrapped))
        x = hlo.add(x, keys[group % 3])
        y = hlo.add(hlo.add(y, keys[(group + 1) % 3]), _word(group))
    return x, y


def _words(bits: int, shape: tuple[int, ...] = ()) -> Any:
    return ir.RankedTensorType.get(shape, ir.IntegerType.get_unsigned(bits))


def _word(value: int) -> Any:
    return mlir.ir_constant(np.uint32(value))


RULES = ((threefry2x32_p, _rule),)
