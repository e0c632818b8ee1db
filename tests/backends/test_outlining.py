"""Gathering small operations into functions changes no result, and copies no buffer."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends.test_xla_cpu import built
from helpers import assert_close
from jax.sharding import Mesh, PartitionSpec

from jaxrl import _xla_cpu
from jaxrl._xla_cpu import outlining

pytestmark = pytest.mark.filterwarnings("error")
TABLE = np.linspace(0, 1, 5000, dtype="f")


def on_two_devices(function):
    mesh = Mesh(np.array(jax.devices()[:2]), ("members",))
    spec = PartitionSpec("members")
    mapped = jax.vmap(function)
    return jax.shard_map(mapped, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)


def check(function, *args, is_sharded=False):
    """Against JAX's own compilation."""
    if is_sharded:
        function = on_two_devices(function)
        args = [np.stack([x, x + 1]) for x in args]
    program = built(jax.jit(function).trace(*args))
    assert_close(program(*args), jax.jit(function)(*args))
    return program


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (x * 0 + 1) * y,
        lambda x, y: jnp.where(jnp.arange(3) >= 0, x, y) + 1,
        lambda x, y: jnp.concatenate([x, y])[:3] * 2,
        lambda x, y: jax.lax.dynamic_update_slice(x, y + 1, [y[0]]),
        lambda x, y: (jnp.float32(x) * 0 + (x > y) * 0.0, (x & 0) | y),
        lambda x, y: jax.lax.fori_loop(0, y[0], lambda i, z: (z * 0 + i) * 3, x),
        lambda x, y: jnp.float32(x) * (jnp.maximum(y, 0) < 0) + 1,
        lambda x, y: jax.lax.fori_loop(0, 3, lambda i, z: z + jnp.asarray(TABLE)[x + i], 1.0 * y),
        lambda x, y: jnp.tan(TABLE)[x] + y,
        lambda x, y: x[:0].sum() + jnp.concatenate([x[:0], y]),
    ],
)
def test_an_input_that_xla_finds_it_does_not_need_is_harmless(function, is_sharded):
    check(function, np.arange(3, dtype="i"), np.arange(2, 5, dtype="i"), is_sharded=is_sharded)


def test_a_reduction_may_call_a_function():
    def farthest(x):
        return jax.lax.reduce(x, 0.0, lambda a, b: jnp.where(abs(a) > abs(b), a, b), [0]) + 1

    check(farthest, np.array([[1, -2], [-3, 1]], "f"))


OPERATIONS = [
    lambda x, y, i: jnp.tanh(x + y),
    lambda x, y, i: jnp.sin(y) * 2,
    lambda x, y, i: jnp.where(x > y + 0.123, x, 0.5),
    lambda x, y, i: jax.nn.softmax(x) - y.mean(),
    lambda x, y, i: jnp.cos(x @ y.T @ y / x.size),
    lambda x, y, i: x.at[i % len(x)].set(y[0]),
    lambda x, y, i: x.at[jnp.array([0, 1]), i % 2].add(y[:2, 0]),
    lambda x, y, i: jnp.roll(x, i, axis=1)[::-1],
    lambda x, y, i: jnp.sort(x, axis=0) / 2,
    lambda x, y, i: y[jnp.arange(len(x)) * i % len(x)],
    lambda x, y, i: jax.random.normal(jax.random.key(i), x.shape) / 3,
    lambda x, y, i: jnp.concatenate([x[:1], y[1:]]),
    lambda x, y, i: x,
]


def random_block(rng, depth):
    """Of three arrays. Those that no step changes are the same at each turn of a loop."""
    steps = [(rng.choice(OPERATIONS), *rng.choices(range(3), k=3)) for _ in range(3)]
    inner = random_block(rng, depth - 1) if depth else None
    is_branch = rng.random() < 0.3

    def run(i, arrays):
        arrays = list(arrays)
        for operation, target, first, second in steps:
            arrays[target] = operation(arrays[first], arrays[second], i)
        if inner is None:
            return arrays
        if is_branch:
            return jax.lax.cond(i % 2 == 0, inner, lambda _, arrays: arrays, i, arrays)
        return jax.lax.fori_loop(i, i + 2, inner, arrays)

    return run


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(n, marks=pytest.mark.full) for n in range(8, 80))]
)
def test_random_programs_give_jaxs_results(seed):
    rng = random.Random(seed)
    shape = rng.choice([(2, 2), (8, 9), (40, 30), (250, 250)])
    arrays = np.random.default_rng(seed).normal(size=(3, *shape)).astype("f")
    program = check(random_block(rng, 2), np.int32(1), arrays, is_sharded=seed % 4 == 3)
    assert "xla_cpu_small_call" in program.as_text()


def test_a_buffer_is_read_and_written_in_place():
    def step(i, carry):
        buffer, row = carry
        buffer = jax.lax.dynamic_update_index_in_dim(buffer, row, i, 0)
        buffer = jax.lax.dynamic_update_index_in_dim(buffer, 2 * row, i + 1, 0)
        return buffer, jnp.tanh(buffer[jnp.arange(5) * i].sum(axis=0))

    buffer = np.zeros((100_000, 4), "f")
    fill = jax.jit(lambda x: jax.lax.fori_loop(0, 10, step, (x, jnp.ones(4))), donate_argnums=0)
    assert built(fill.trace(buffer)).memory_analysis().temp_size_in_bytes < buffer.nbytes / 100


def test_what_is_the_same_at_each_turn_leaves_the_loop():
    def loop(x, scale):
        return jax.lax.fori_loop(0, 9, lambda _, x: jnp.sin(x) * jnp.exp(scale), x)

    module = _xla_cpu.lower(jax.jit(loop).trace(np.ones(3, "f"), np.float32(0))).compiler_ir()
    functions = [str(each) for each in module.body.operations]
    (sine,) = [text for text in functions if "stablehlo.sine" in text]
    assert "exponential" not in sine
    check(loop, np.ones(3, "f"), np.float32(0.5))


def test_a_function_that_xla_refuses_gives_one_warning_and_jaxs_program(monkeypatch):
    monkeypatch.setattr(_xla_cpu, "_has_warned", False)
    monkeypatch.setattr(outlining, "_LARGEST_SUM", 2**16)
    with pytest.warns(UserWarning, match="CPU tuning"):
        check(lambda x: (x + 1).sum(axis=0), np.ones((256, 64), "f"))
