"""Gradient clipping, Adam and the step of the weights as one Triton kernel, in place."""

import triton
import triton.language as tl


@triton.jit
def _places(ARRAYS, member, PLACE: tl.constexpr, BLOCK: tl.constexpr):
    """`PLACE` is (which array, its numbers for each member, the first of the piece)."""
    return ARRAYS[PLACE[0]] + member * PLACE[1] + PLACE[2] + tl.arange(0, BLOCK)


@triton.jit
def step(
    SCALARS,
    GRADS,
    PARAMS,
    MU,
    NU,
    PIECES: tl.constexpr,
    B1: tl.constexpr,
    B2: tl.constexpr,
    EPS: tl.constexpr,
    EPS_ROOT: tl.constexpr,
    CLIPS: tl.constexpr,
):
    """A program for each member. Its gradients wait in registers for their norm.

    `SCALARS` has its learning rate, its largest norm and its two bias corrections. A piece is
    (its place in the weights, its place in the moments, its size, that as a power of two).
    """
    member = tl.program_id(0).to(tl.int64)
    scalars = SCALARS + 4 * member
    rate, first, second = tl.load(scalars), 1 / tl.load(scalars + 2), 1 / tl.load(scalars + 3)
    grads = ()
    for i in tl.static_range(len(PIECES)):
        inside = tl.arange(0, PIECES[i][3]) < PIECES[i][2]
        grads += (tl.load(_places(GRADS, member, PIECES[i][0], PIECES[i][3]), inside, 0.0),)
    scale = 1.0
    if CLIPS:
        squares = 0.0
        for i in tl.static_range(len(PIECES)):
            squares += tl.sum(grads[i] * grads[i], 0)
        norm, largest = tl.sqrt(squares), tl.load(scalars + 1)
        scale = tl.where(norm <= largest, 1.0, largest / norm)
    for i in tl.static_range(len(PIECES)):
        inside = tl.arange(0, PIECES[i][3]) < PIECES[i][2]
        at_params = _places(PARAMS, member, PIECES[i][0], PIECES[i][3])
        at_mu = _places(MU, member, PIECES[i][1], PIECES[i][3])
        at_nu = _places(NU, member, PIECES[i][1], PIECES[i][3])
        grad = scale * grads[i]
        mu = B1 * tl.load(at_mu, inside, 0.0) + (1 - B1) * grad
        nu = B2 * tl.load(at_nu, inside, 0.0) + (1 - B2) * grad * grad
        params = tl.load(at_params, inside, 0.0)
        tl.debug_barrier()  # Several threads read a small piece, and all must see its old values.
        change = mu * first / (tl.sqrt(nu * second + EPS_ROOT) + EPS)
        tl.store(at_params, params - rate * change, inside)
        tl.store(at_mu, mu, inside)
        tl.store(at_nu, nu, inside)
