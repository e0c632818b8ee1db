"""Gradient clipping, Adam and the step of the weights as one Triton kernel, in place."""

import triton
import triton.language as tl


@triton.jit
def _places(ARRAYS, member, PIECES: tl.constexpr, i: tl.constexpr, BLOCK: tl.constexpr):
    """Three numbers place each piece: its array, that one's size for a member, and its start."""
    first = member * PIECES[3 * i + 1] + PIECES[3 * i + 2]
    return ARRAYS[PIECES[3 * i]] + first + tl.arange(0, BLOCK)


@triton.jit
def step(
    SCALARS,
    GRADS,
    PARAMS,
    MU,
    NU,
    IN_WEIGHTS: tl.constexpr,
    IN_MOMENTS: tl.constexpr,
    SIZES: tl.constexpr,
    BLOCKS: tl.constexpr,
    B1: tl.constexpr,
    B2: tl.constexpr,
    EPS: tl.constexpr,
    EPS_ROOT: tl.constexpr,
    CLIPS: tl.constexpr,
):
    """A program for each member. Its gradients wait in registers for their norm.

    `SCALARS` has its learning rate, its largest norm and its two bias corrections. The arrays are
    taken in pieces of these `SIZES`, which are padded to `BLOCKS`.
    """
    member = tl.program_id(0).to(tl.int64)
    scalars = SCALARS + 4 * member
    rate = tl.load(scalars)
    first = 1 / tl.load(scalars + 2)
    second = 1 / tl.load(scalars + 3)
    grads = ()
    for i in tl.static_range(len(SIZES)):
        inside = tl.arange(0, BLOCKS[i]) < SIZES[i]
        grads += (tl.load(_places(GRADS, member, IN_WEIGHTS, i, BLOCKS[i]), inside, 0.0),)
    scale = 1.0
    if CLIPS:
        squares = 0.0
        for i in tl.static_range(len(SIZES)):
            squares += tl.sum(grads[i] * grads[i], 0)
        norm = tl.sqrt(squares)
        largest = tl.load(scalars + 1)
        scale = tl.where(norm <= largest, 1.0, largest / norm)
    for i in tl.static_range(len(SIZES)):
        inside = tl.arange(0, BLOCKS[i]) < SIZES[i]
        at_params = _places(PARAMS, member, IN_WEIGHTS, i, BLOCKS[i])
        at_mu = _places(MU, member, IN_MOMENTS, i, BLOCKS[i])
        at_nu = _places(NU, member, IN_MOMENTS, i, BLOCKS[i])
        grad = scale * grads[i]
        mu = B1 * tl.load(at_mu, inside, 0.0) + (1 - B1) * grad
        nu = B2 * tl.load(at_nu, inside, 0.0) + (1 - B2) * grad * grad
        params = tl.load(at_params, inside, 0.0)
        tl.debug_barrier()  # Several threads read a small piece, and all must see its old values.
        change = mu * first / (tl.sqrt(nu * second + EPS_ROOT) + EPS)
        tl.store(at_params, params - rate * change, inside)
        tl.store(at_mu, mu, inside)
        tl.store(at_nu, nu, inside)
