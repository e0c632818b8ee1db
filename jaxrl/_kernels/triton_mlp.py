"""An MLP with its head as one Triton kernel forward and one backward, as in tiny-cuda-nn.

A program takes a tile of one member's rows through every layer, so no activation is written to
memory. The backward kernel computes them again.

`LAYERS` has (kernel, bias) for each layer, and also (scale, shift) if it has LayerNorm. Every array
has a leading axis of members. `WIDTHS` runs from the inputs to the outputs, and `BLOCKS` has the
powers of two that each is padded to with zeros. Inputs and outputs may take several blocks.
`SIZES` are given at run time, so one compiled kernel serves any number of rows and members.
"""

import triton
import triton.language as tl


@triton.jit
def _places(matrix, rows, columns, height, width):
    inside = (rows[:, None] < height) & (columns[None, :] < width)
    return matrix + rows[:, None] * width + columns[None, :], inside


@triton.jit
def _load(matrix, rows, columns, height, width):
    places, inside = _places(matrix, rows, columns, height, width)
    return tl.load(places, inside, 0.0)


@triton.jit
def _store(matrix, rows, columns, height, width, value):
    places, inside = _places(matrix, rows, columns, height, width)
    tl.store(places, value, inside)


@triton.jit
def _load_row(vectors, member, columns, width):
    return tl.load(vectors + member * width + columns, columns < width, 0.0)[None, :]


@triton.jit
def _load_kernel(kernels, member, rows, columns, height, width):
    return _load(kernels + member * (height * width), rows, columns, height, width)


@triton.jit
def _activate(z, ACTIVATION: tl.constexpr):
    """The activation and its slope. Both keep a NaN."""
    if ACTIVATION == "tanh":
        h = 2 * tl.sigmoid(2 * z) - 1
        slope = 1 - h * h
    elif ACTIVATION == "relu":
        h = tl.where(z < 0, 0.0, z)
        slope = tl.where(h > 0, 1.0, 0.0)
    elif ACTIVATION == "leaky_relu":
        h = tl.where(z < 0, 0.01 * z, z)
        slope = tl.where(h < 0, 0.01, 1.0)
    elif ACTIVATION == "elu":
        h = tl.where(z < 0, tl.exp(z) - 1, z)
        slope = tl.where(h < 0, h + 1, 1.0)
    elif ACTIVATION == "silu":
        gate = tl.sigmoid(z)
        h = z * gate
        slope = gate + h * (1 - gate)
    else:  # GELU's tanh approximation, as in JAX. The factor is sqrt(8 / pi).
        gate = tl.sigmoid(1.5957691216 * (z + 0.044715 * z * z * z))
        h = z * gate
        slope = gate + h * (1 - gate) * 1.5957691216 * (1 + 3 * 0.044715 * z * z)
    return h, slope


@triton.jit
def _hidden(z, LAYER, member, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr):
    """From a layer's matmul to its output, its slope, and LayerNorm's result and 1 / std."""
    columns = tl.arange(0, z.shape[1])
    z += _load_row(LAYER[1], member, columns, WIDTH)
    normalized = z
    inverse_std = z
    if len(LAYER) == 4:
        centred = tl.where(columns[None, :] < WIDTH, z - tl.sum(z, 1)[:, None] / WIDTH, 0.0)
        inverse_std = tl.rsqrt(tl.sum(centred * centred, 1)[:, None] / WIDTH + 1e-6)
        normalized = centred * inverse_std
        z = normalized * _load_row(LAYER[2], member, columns, WIDTH)
        z += _load_row(LAYER[3], member, columns, WIDTH)
    h, slope = _activate(z, ACTIVATION)
    return h, slope, normalized, inverse_std


@triton.jit
def _torso(
    x,
    count,
    LAYERS,
    member,
    WIDTHS: tl.constexpr,
    BLOCKS: tl.constexpr,
    TILE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """What `_hidden` gives for each layer, on the first `count` rows at `x`."""
    z = tl.zeros((TILE, BLOCKS[1]), tl.float32)
    for first in range(0, WIDTHS[0], BLOCKS[0]):
        inputs = first + tl.arange(0, BLOCKS[0])
        units = tl.arange(0, BLOCKS[1])
        kernel = _load_kernel(LAYERS[0][0], member, inputs, units, WIDTHS[0], WIDTHS[1])
        z = tl.dot(_load(x, tl.arange(0, TILE), inputs, count, WIDTHS[0]), kernel, z, PRECISION)
    found = (_hidden(z, LAYERS[0], member, WIDTHS[1], ACTIVATION),)
    for i in tl.static_range(1, len(LAYERS) - 1):
        inputs = tl.arange(0, BLOCKS[i])
        units = tl.arange(0, BLOCKS[i + 1])
        kernel = _load_kernel(LAYERS[i][0], member, inputs, units, WIDTHS[i], WIDTHS[i + 1])
        z = tl.dot(found[i - 1][0], kernel, None, PRECISION)
        found += (_hidden(z, LAYERS[i], member, WIDTHS[i + 1], ACTIVATION),)
    return found


@triton.jit
def forward(
    X,
    LAYERS,
    SIZES,
    Y,
    WIDTHS: tl.constexpr,
    BLOCKS: tl.constexpr,
    TILE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """A program for each tile of each member."""
    HEAD: tl.constexpr = len(LAYERS) - 1
    OUTPUTS: tl.constexpr = WIDTHS[HEAD + 1]
    (rows,) = SIZES
    tiles = (rows + TILE - 1) // TILE
    member = (tl.program_id(0) // tiles).to(tl.int64)
    start = tl.program_id(0) % tiles * TILE
    row = member * rows + start
    count = rows - start
    x = X + row * WIDTHS[0]
    h = _torso(x, count, LAYERS, member, WIDTHS, BLOCKS, TILE, ACTIVATION, PRECISION)[HEAD - 1][0]
    for first in range(0, OUTPUTS, BLOCKS[HEAD + 1]):
        units = tl.arange(0, BLOCKS[HEAD])
        outputs = first + tl.arange(0, BLOCKS[HEAD + 1])
        kernel = _load_kernel(LAYERS[HEAD][0], member, units, outputs, WIDTHS[HEAD], OUTPUTS)
        y = tl.dot(h, kernel, None, PRECISION) + _load_row(
            LAYERS[HEAD][1], member, outputs, OUTPUTS
        )
        _store(Y + row * OUTPUTS, tl.arange(0, TILE), outputs, count, OUTPUTS, y)


@triton.jit
def _add_rows(sums, turn, columns, width, g):
    """`turn` is the program, and 1 if it has added a tile already or else 0."""
    places = sums + turn[0] * width + columns
    total = tl.load(places, columns < width * turn[1], 0.0) + tl.sum(g, 0)
    tl.store(places, total, columns < width)


@triton.jit
def _add_outer(SUMS, turn, rows, columns, height, width, x, g, PRECISION: tl.constexpr):
    """Adds a tile to the gradient of a kernel."""
    places, inside = _places(SUMS[0] + turn[0] * (height * width), rows, columns, height, width)
    so_far = tl.load(places, inside & (rows[:, None] < height * turn[1]), 0.0)
    tl.store(places, tl.dot(tl.trans(x), g, so_far, PRECISION), inside)


@triton.jit
def _through(g, hidden, LAYER, SUMS, member, turn, WIDTH: tl.constexpr, OF_WEIGHTS: tl.constexpr):
    """From the gradient of a hidden layer's output to that of its matmul."""
    _, slope, normalized, inverse_std = hidden
    columns = tl.arange(0, g.shape[1])
    g *= slope
    if len(LAYER) == 4:
        if OF_WEIGHTS:
            _add_rows(SUMS[2], turn, columns, WIDTH, g * normalized)
            _add_rows(SUMS[3], turn, columns, WIDTH, g)
        g *= _load_row(LAYER[2], member, columns, WIDTH)
        along = tl.sum(g, 1)[:, None] + normalized * tl.sum(g * normalized, 1)[:, None]
        g = (g - along / WIDTH) * inverse_std
    if OF_WEIGHTS:
        _add_rows(SUMS[1], turn, columns, WIDTH, g)
    return g


@triton.jit
def backward(
    X, LAYERS, G, SIZES,
    DX, K0, B0, S0, T0, K1, B1, S1, T1, K2, B2, S2, T2, K3, B3, S3, T3, K4, B4,
    WIDTHS: tl.constexpr,
    BLOCKS: tl.constexpr,
    TILE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PRECISION: tl.constexpr,
    OF_INPUTS: tl.constexpr,
    OF_WEIGHTS: tl.constexpr,
):  # fmt: skip
    """A program for each `share` of each member's rows, which it takes a tile at a time.

    `G` is the gradient of the outputs, and `DX` that of the inputs. The arrays after it get each
    program's gradients of `LAYERS`. They are spelled out, since jax-triton's results cannot nest.

    A program adds each tile to its sums in the cache, as they would not fit in registers. No two
    programs write to one place, so the order of every sum is fixed.
    """
    HEAD: tl.constexpr = len(LAYERS) - 1
    INPUTS: tl.constexpr = WIDTHS[0]
    OUTPUTS: tl.constexpr = WIDTHS[HEAD + 1]
    SUMS = (K0, B0, S0, T0), (K1, B1, S1, T1), (K2, B2, S2, T2), (K3, B3, S3, T3), (K4, B4)
    rows, share = SIZES
    shares = (rows + share - 1) // share
    program = tl.program_id(0).to(tl.int64)
    member = program // shares
    begin = tl.program_id(0) % shares * share
    tile = tl.arange(0, TILE)
    # Addresses that were hoisted out of this loop would fill the registers.
    for start in tl.range(begin, tl.minimum(begin + share, rows), TILE, disable_licm=True):
        turn = program, tl.minimum(start - begin, 1)
        row = member * rows + start
        count = rows - start
        x = X + row * INPUTS
        hidden = _torso(x, count, LAYERS, member, WIDTHS, BLOCKS, TILE, ACTIVATION, PRECISION)
        tl.debug_barrier()  # or the compiler keeps each kernel that it has loaded, for the way back

        g = tl.zeros((TILE, BLOCKS[HEAD]), tl.float32)
        units = tl.arange(0, BLOCKS[HEAD])
        for first in range(0, OUTPUTS, BLOCKS[HEAD + 1]):
            outputs = first + tl.arange(0, BLOCKS[HEAD + 1])
            dy = _load(G + row * OUTPUTS, tile, outputs, count, OUTPUTS)
            if OF_WEIGHTS:
                last = hidden[HEAD - 1][0]
                _add_outer(
                    SUMS[HEAD], turn, units, outputs, WIDTHS[HEAD], OUTPUTS, last, dy, PRECISION
                )
                _add_rows(SUMS[HEAD][1], turn, outputs, OUTPUTS, dy)
            head = _load_kernel(LAYERS[HEAD][0], member, units, outputs, WIDTHS[HEAD], OUTPUTS)
            g = tl.dot(dy, tl.trans(head), g, PRECISION)

        for i in tl.static_range(HEAD - 1, 0, -1):
            g = _through(g, hidden[i], LAYERS[i], SUMS[i], member, turn, WIDTHS[i + 1], OF_WEIGHTS)
            before = tl.arange(0, BLOCKS[i])
            units = tl.arange(0, BLOCKS[i + 1])
            if OF_WEIGHTS:
                h = hidden[i - 1][0]
                _add_outer(SUMS[i], turn, before, units, WIDTHS[i], WIDTHS[i + 1], h, g, PRECISION)
            kernel = _load_kernel(LAYERS[i][0], member, before, units, WIDTHS[i], WIDTHS[i + 1])
            g = tl.dot(g, tl.trans(kernel), None, PRECISION)

        g = _through(g, hidden[0], LAYERS[0], SUMS[0], member, turn, WIDTHS[1], OF_WEIGHTS)
        units = tl.arange(0, BLOCKS[1])
        for first in range(0, INPUTS, BLOCKS[0]):
            inputs = first + tl.arange(0, BLOCKS[0])
            if OF_WEIGHTS:
                part = _load(x, tile, inputs, count, INPUTS)
                _add_outer(SUMS[0], turn, inputs, units, INPUTS, WIDTHS[1], part, g, PRECISION)
            if OF_INPUTS:
                entry = _load_kernel(LAYERS[0][0], member, inputs, units, INPUTS, WIDTHS[1])
                dx = tl.dot(g, tl.trans(entry), None, PRECISION)
                _store(DX + row * INPUTS, tile, inputs, count, INPUTS, dx)
        tl.debug_barrier()  # Another thread may read these sums for the next tile.
