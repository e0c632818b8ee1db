"""The CPU's tuning gives JAX's own results, and jaxrl works without it."""

import ast
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import random_loops
from helpers import ROOT, assert_close, identical
from parts.test_parts import KEY, normal

import jaxrl
from jaxrl import _xla_cpu, agents, envs
from jaxrl._compile import platforms
from jaxrl._utils import resources
from jaxrl._xla_cpu import small_matmul
from jaxrl._xla_cpu.layers import fast_layers
from jaxrl.parts import networks


def built(traced, options=None):
    return _xla_cpu.build(traced, _xla_cpu.lower(traced), options)


@pytest.fixture(autouse=True)
def no_warning_yet(monkeypatch):
    monkeypatch.setattr(_xla_cpu, "_has_warned", False)


@pytest.mark.parametrize(
    ("layer", "shape", "rewritten"),
    [
        (nn.Dense(3), (5, 16), True),
        (nn.Dense(16), (5, 3), True),
        (nn.Dense(16), (5, 12), True),
        (nn.Dense(3), (2, 5, 16), False),
        (nn.Dense(3, precision="highest"), (5, 16), False),
        (nn.Conv(4, (3, 3), 1, "VALID"), (2, 6, 7, 3), True),
        (nn.Conv(4, (4, 3), 2), (2, 9, 12, 2), True),
        (nn.Conv(4, (3, 3), padding=[(0, 2), (1, 0)]), (6, 7, 3), True),
        (nn.Conv(4, (3, 3), kernel_dilation=2), (2, 6, 7, 3), False),
        (nn.Conv(4, (3, 3), feature_group_count=2), (2, 6, 7, 2), False),
        (nn.Conv(4, 3), (2, 6, 3), False),
    ],
)
def test_the_fast_layers_are_flaxs(layer, shape, rewritten):
    x, before = normal(*shape), repr(layer)
    params = layer.init(KEY, x)

    def with_gradients():
        function = jax.jit(jax.value_and_grad(lambda *a: jnp.sin(layer.apply(*a)).sum(), (0, 1)))
        return function(params, x), str(jax.make_jaxpr(lambda x: layer.apply(params, x))(x))

    usual, usual_program = with_gradients()
    with fast_layers():
        fast, fast_program = with_gradients()
    assert_close(fast, usual)
    assert (fast_program != usual_program) == rewritten
    assert repr(layer) == before


@pytest.mark.parametrize(
    ("network", "shape", "rewritten"),
    [
        (networks.CNN((4,), "tanh"), (32, 5, 6, 3), True),
        (networks.CNN((4,), layer_norm=True), (33, 18, 5, 2), True),  # with a stride
        (networks.CNN((4,), nn.softmax), (32, 5, 6, 3), False),
    ],
)
def test_a_cnn_is_the_same_with_its_batch_last(network, shape, rewritten):
    obs = {"image": normal(*shape), "vector": normal(shape[0], 2)}
    shapes = jax.eval_shape(network.init, KEY, obs)
    params = jax.tree.map(lambda x: normal(*x.shape) / 8, shapes)

    def with_gradients(platform):
        function = jax.jit(jax.value_and_grad(lambda *a: jnp.sin(network.apply(*a)).sum(), (0, 1)))
        with platforms.tracing_for(platform):
            assert jax.eval_shape(lambda: network.init(KEY, obs)) == shapes
            return function(params, obs), str(function.trace(params, obs).jaxpr)

    fast, program = with_gradients("cpu")
    assert_close(fast, with_gradients("gpu")[0], 1e-4, 1e-4)
    assert (f",16,{shape[0]}]" in program) == rewritten


def test_the_one_kernel_threefry_gives_jaxs_numbers():
    def draws(key):
        keys = jax.random.split(jax.random.fold_in(key, 2**32 - 1), (3, 2))
        many = jax.vmap(lambda key: jax.random.bits(key, (5, 1, 7), jnp.uint32))(keys[:, 1])
        return many, jax.random.bits(keys[0, 0], ()), jax.random.bits(keys[1, 0], (0, 2), "uint8")

    lowered = _xla_cpu.lower(jax.jit(draws).trace(KEY))
    assert "while" not in lowered.as_text()
    for key in map(jax.random.key, (0, 1, 2**31 - 1)):
        assert identical(lowered.compile()(key), jax.jit(draws)(key))


@pytest.mark.parametrize(
    ("formula", "shapes", "dtype", "written_out"),
    [
        ("bi,io->bo", [(5, 3), (3, 7)], "float32", True),
        ("bi,eio->ebo", [(5, 8), (2, 8, 7)], "float32", True),
        ("imbe,oeim->mebo", [(3, 2, 5, 4), (6, 4, 3, 2)], "float32", True),
        ("i,i->", [(2,), (2,)], "float32", True),
        ("bi,io->bo", [(5, 9), (9, 7)], "float32", False),
        ("bij,ijo->bo", [(5, 2, 2), (2, 2, 7)], "float32", False),
        ("bi,io->bo", [(5, 3), (3, 7)], "bfloat16", False),
        ("bi,io->bo", [(5, 3), (3, 7)], "int32", False),
    ],
)
def test_a_matmul_of_few_terms_is_written_out(formula, shapes, dtype, written_out):
    x, y = ((3 * normal(*shape, seed=i)).astype(dtype) for i, shape in enumerate(shapes))
    product = jax.jit(lambda x, y: jnp.einsum(formula, x, y).astype("f"))
    lowered = _xla_cpu.lower(product.trace(x, y))
    assert ("stablehlo.dot_general" not in lowered.as_text()) == written_out
    np.testing.assert_allclose(lowered.compile()(x, y), product(x, y), rtol=1e-5, atol=1e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("devices", "is_split"), [(1, True), (4, False)])
def test_large_kernels_go_to_other_threads_only_if_cores_are_free(monkeypatch, devices, is_split):
    """XLA ignores the name of a pass that it lacks, so this looks at what it compiled."""
    if resources.cores() < 2:
        pytest.skip("needs two cores")
    monkeypatch.setattr(resources, "cores", lambda: 4)
    traced = jax.jit(lambda x: jnp.sin(jnp.cos(x @ x))).trace(np.eye(1024, dtype="f"))
    options = _xla_cpu.compiler_options(traced, devices, 1)
    text = built(traced, options).as_text()
    assert bool(re.search(r'outer_dimension_partitions":\["\d', text)) == is_split


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("programs", [12, pytest.param(200, marks=pytest.mark.full)])
@pytest.mark.parametrize("width", [16, 1024])  # which get different options
def test_the_options_leave_the_results_of_loops_and_branches_alone(monkeypatch, width, programs):
    monkeypatch.setattr(resources, "cores", lambda: 4)
    matmul = jax.jit(lambda x: x @ x).trace(np.eye(width, dtype="f"))
    options = _xla_cpu.compiler_options(matmul, 1, 1)
    for seed in range(programs):
        program = random_loops.program(seed)
        tuned = built(jax.jit(program).trace(4), options)
        with jax.disable_jit():
            expected = [program(steps) for steps in (2, 5)]
        np.testing.assert_array_equal([tuned(2), tuned(5)], expected, f"program {seed}")


@pytest.mark.parametrize("options", [{"xla_gone": True}, {"xla_cpu_scheduler_type": "GONE"}])
def test_an_option_that_xla_does_not_know_is_left_out(options):
    with pytest.warns(UserWarning, match="CPU tuning"):
        assert built(jax.jit(lambda x: x + 1).trace(1), options)(1) == 2


def test_a_changed_private_function_gives_one_warning_and_jaxs_rules(monkeypatch):
    monkeypatch.setattr(small_matmul, "_dot_general_lower", lambda context, lhs, rhs: None)
    x = normal(9, 9)
    with pytest.warns(UserWarning, match="TypeError.*JAXRL_CPU_TUNING=0") as caught:
        lowered = [_xla_cpu.lower(jax.jit(lambda x: x @ x).trace(x)) for _ in range(2)]
    assert len(caught) == 1
    assert_close(lowered[1].compile()(x), x @ x)


@pytest.mark.filterwarnings("error")
def test_a_fault_of_the_program_is_not_blamed_on_the_tuning():
    with pytest.raises(NotImplementedError, match="unheard_of"):
        _xla_cpu.lower(jax.jit(_unlowerable().bind).trace(1.0))


def _unlowerable():
    primitive = jax.extend.core.Primitive("unheard_of")
    primitive.def_abstract_eval(lambda x: x)
    return primitive


@pytest.mark.edits_code
@pytest.mark.filterwarnings("error")
def test_the_switch_changes_only_the_rounding(monkeypatch):
    agent = agents.PPO(num_envs=2, rollout_length=8, num_minibatches=1, hidden_sizes=(16,))
    tuned = jaxrl.train(agent, envs.make("CartPole-v1"), steps=32).state.agent
    monkeypatch.setenv("JAXRL_CPU_TUNING", "0")
    assert_close(jaxrl.train(agent, envs.make("CartPole-v1"), steps=32).state.agent, tuned)
    layer, x = jaxrl.parts.networks.dense(3), normal(5, 16)
    traced = jax.jit(
        lambda: jax.grad(lambda p: layer.apply(p, x).sum())(layer.init(KEY, x))
    ).trace()
    assert _xla_cpu.lower(traced).as_text() == traced.lower().as_text()
    assert "optimization_barrier" not in traced.lower().as_text()
    assert _xla_cpu.compiler_options(traced, 1, 1) is None


def test_jaxrl_imports_and_trains_without_the_private_names(python):
    code = """
import importlib, sys
import jax, jax.extend, flax.linen, optax, distrax
def without(*paths):
    gone = [(importlib.import_module(p.rpartition(".")[0]), p.rpartition(".")[2]) for p in paths]
    kept = [(module, name, vars(module).pop(name)) for module, name in gone]
    return lambda: [setattr(*each) for each in kept]
restore = without(
    "jax.extend.core.jaxpr_as_fun", "jax.extend.core.Literal", "jax.extend.core.Var",
    "jax.extend.core.jaxprs_in_params", "jax.interpreters.partial_eval.dce_jaxpr",
    "jax.experimental.xla_metadata.set_xla_metadata",
)
without(
    "jax._src.lax.lax._dot_general_lower", "jax.extend.random.threefry2x32_p",
    "jax.interpreters.mlir.LoweringParameters", "jax.extend.backend.register_backend_cache",
)
import jaxrl, jaxrl.agents
assert not any(f"jaxrl._xla_cpu.{name}" in sys.modules for name in ("threefry", "options"))
restore()
agent = jaxrl.agents.PPO(num_envs=2, rollout_length=2, num_minibatches=1, hidden_sizes=())
print(jaxrl.train(agent, jaxrl.envs.probes.Constant(), steps=8).finished)
"""
    done = python("-W", "always::UserWarning", "-c", code)
    assert done.stdout.split() == ["True"]
    assert done.stderr.count("CPU tuning") == 1


def test_no_other_module_needs_an_unstable_name_of_jaxs_to_be_imported():
    files = [file for top in ("jaxrl", "agents", "envs") for file in (ROOT / top).rglob("*.py")]
    found = {
        f"{node.module}.{alias.name}"
        for file in files
        if file.parent.name != "_xla_cpu" or file.stem in ("__init__", "layers")
        for node in ast.parse(file.read_text("utf-8")).body
        if isinstance(node, ast.ImportFrom) and re.match(r"jax\.(_|ext|int|exp)", node.module)
        for alias in node.names
    }
    modules = {f"jax.interpreters.{name}" for name in ("ad", "batching", "mlir", "partial_eval")}
    assert found == {"jax.extend.core", *modules}
