"""The fused kernels, run here in Triton's interpreter, against Flax and optax on XLA."""

import contextlib
import dataclasses
import importlib.util
import json
import warnings
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import arrays, assert_close, data_for, env_for, identical, matrix, small, stop_at
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxrl
from jaxrl import _cli, agents, envs
from jaxrl._kernels import choice, launch, mlp
from jaxrl._kernels.primitive import operations_in
from jaxrl._loop.fusing import fused_kernels
from jaxrl.parts import actors, critics, networks, optimizers

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
KEY = jax.random.key(0)
ACTIVATIONS = [name for name in networks._ACTIVATIONS if name != "mish"]  # which stays on XLA


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(choice, "failures", [])
    with choice.setting("fused"), warnings.catch_warnings():
        warnings.filterwarnings("error", "Despite kernels")
        yield


@pytest.fixture
def launches(monkeypatch):
    """The name and the programs of each kernel in a program, but those of the check."""
    found, run = [], launch.run

    def noting(each, card):
        found.append((each.kernel.__name__, each.programs))
        return run(each, card)

    monkeypatch.setattr(launch, "run", noting)
    monkeypatch.setattr(choice, "approved", lambda operation, card: operation)
    return found


class Net(nn.Module):
    torso: nn.Module
    outputs: int = 3

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.outputs)(self.torso(x))


def weights(model, *inputs, members=(), seed=0):
    rng, shapes = np.random.default_rng(seed), jax.eval_shape(model.init, KEY, *inputs)

    def draw(x):
        scale = x.shape[-2] ** -0.5 if x.ndim > 1 else 1
        return rng.normal(0, scale, members + x.shape).astype("f")

    return jax.tree.map(draw, shapes)


def normal(*shape, seed=1):
    return np.random.default_rng(seed).normal(size=shape).astype("f")


def fused(function):
    def inside(*args):
        with fused_kernels():
            return function(*args)

    return inside


def assert_agree(found, expected, tolerance=2e-5):
    for a, b in zip(arrays(found), arrays(expected), strict=True):
        assert a.shape == b.shape
        assert np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b) + 1e-7


def agrees(function, *args):
    assert_agree(jax.jit(fused(function))(*args), jax.jit(function)(*args))


def names(launches):
    return sorted(name for name, _ in launches)


@pytest.mark.parametrize("seed", matrix(range(42), range(0, 14, 2)))
def test_values_and_gradients_are_those_of_flax(seed, launches):
    rng = np.random.default_rng(seed)
    hidden = tuple(
        int(rng.choice([rng.integers(3, 129), 32, 64, 128])) for _ in range(1 + seed % 4)
    )
    inputs, outputs = (int(rng.integers(1, rng.choice([8, 200]))) for _ in range(2))
    rows = int(rng.choice([1, rng.integers(2, 17), rng.integers(17, 200)]))
    model = Net(networks.MLP(hidden, ACTIVATIONS[seed % 7], layer_norm=seed % 14 >= 7), outputs)
    x, g = normal(2, rows, inputs), normal(2, rows, outputs)

    def with_gradients(params, x, g):
        y, pull_back = jax.vjp(model.apply, params, x)
        return y, pull_back(g)

    agrees(jax.vmap(with_gradients), weights(model, x[0], members=(2,)), x, g)
    assert names(launches) == ["backward", "forward"]


MODEL = Net(networks.MLP((24, 16), "tanh", layer_norm=True))
X = normal(9, 5)
PARAMS = weights(MODEL, X)


def loss(params, x):
    return jnp.sin(MODEL.apply(params, x)).sum()


@pytest.mark.parametrize("wanted", [0, 1])
def test_only_the_gradient_that_is_asked_for_is_written(wanted, monkeypatch, launches):
    written, run = [], launch.run
    monkeypatch.setattr(launch, "run", lambda x, card: written.append(x.writes) or run(x, card))
    agrees(jax.grad(loss, wanted), PARAMS, X)
    assert len(jax.tree.leaves(written[-1])) == len(jax.tree.leaves((PARAMS, X)[wanted]))


def test_the_gradient_of_some_weights(launches):
    def of_head(head):
        return loss({"params": PARAMS["params"] | {"Dense_0": head}}, X)

    agrees(jax.grad(of_head), PARAMS["params"]["Dense_0"])


def test_a_large_batch_is_shared_among_programs_and_repeats_exactly(launches):
    x, gradient = normal(1100, 5), jax.jit(fused(jax.grad(loss)))
    assert_agree(gradient(PARAMS, x), jax.grad(loss)(PARAMS, x))
    assert dict(launches) == {"forward": 9, "backward": 4}
    assert identical(gradient(PARAMS, x), gradient(PARAMS, x))


@pytest.mark.parametrize("outer", [(0, 0), (None, 0), (0, None)])
@pytest.mark.parametrize("inner", [(0, 1), (None, 1), (0, None)])
def test_nested_vmap_inside_and_outside_the_gradient(inner, outer, launches):
    members = (2,) * (outer[0] == 0) + (3,) * (inner[0] == 0)
    x = normal(*(2,) * (outer[1] == 0), 9, *(3,) * (inner[1] == 1), 5)

    def total(params, x):
        return jax.vmap(loss, inner)(params, x) @ jnp.arange(1.0, 4.0)

    agrees(
        jax.vmap(jax.value_and_grad(total, (0, 1)), outer), weights(MODEL, X, members=members), x
    )
    assert dict(launches)["backward"] == (6 if inner[0] == 0 else 2)


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_with_replicated_weights(check_vma, launches):
    mesh, rows = Mesh(np.array(jax.devices()), ("rows",)), PartitionSpec("rows")
    specs = {"in_specs": (PartitionSpec(), rows), "out_specs": rows, "check_vma": check_vma}
    each = jax.shard_map(lambda *args: loss(*args)[None], mesh=mesh, **specs)
    agrees(jax.value_and_grad(lambda *args: each(*args).sum(), (0, 1)), PARAMS, normal(8, 5))
    assert names(launches) == ["backward", "forward"]


def test_a_program_that_xla_splits_or_that_is_exported_has_no_kernel(launches):
    split = NamedSharding(Mesh(np.array(jax.devices()), ("rows",)), PartitionSpec("rows"))
    agrees(jax.grad(loss), PARAMS, jax.device_put(normal(8, 5), split))
    exported = jax.export.export(jax.jit(fused(loss)), platforms=["cpu", "cuda", "tpu"])(PARAMS, X)
    assert_agree(exported.call(PARAMS, X), loss(PARAMS, X))
    assert not launches


def penalty(params, x):
    return jnp.square(jax.grad(loss, 1)(params, x)).sum()


@pytest.mark.parametrize(
    "function",
    [
        lambda params, x: jax.jvp(loss, (params, x), (params, x)),
        jax.jacfwd(MODEL.apply, 1),
        jax.jacrev(MODEL.apply, 1),
        jax.hessian(loss, 1),
        jax.grad(penalty),
        jax.grad(lambda params, x: jax.jvp(lambda x: loss(params, x), (x,), (x,))[1]),
        jax.grad(jax.checkpoint(loss)),
        jax.grad(lambda params, x: jax.lax.map(lambda x: loss(params, x[None]), x).sum()),
    ],
    ids=["jvp", "jacfwd", "jacrev", "hessian", "penalty", "grad-of-jvp", "checkpoint", "scan"],
)
def test_other_derivatives_are_right(function, launches):
    agrees(function, PARAMS, X[:3])


@pytest.mark.full
def test_no_tracer_is_kept_past_its_trace(launches):
    with jax.checking_leaks():
        agrees(jax.grad(loss), PARAMS, X[:2])


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_nan_is_not_hidden_and_stays_in_its_row(activation, launches):
    model, x = Net(networks.MLP((20,), activation)), X.copy()
    x[2, 1], x[4] = np.nan, 1e4 * x[4]
    params = weights(model, x)
    found = jax.jit(fused(model.apply))(params, x)
    assert np.isnan(found).any(axis=1).tolist() == [i == 2 for i in range(9)]
    assert_close(found, model.apply(params, x))


BOX, TORSO = jaxrl.Box(-1, 1, (2,)), networks.MLP((16,), "relu")


@pytest.mark.parametrize(
    ("model", "more", "heads"),
    [
        (critics.Ensemble(BOX, 3, TORSO), (normal(9, 2),), 1),
        (critics.Ensemble(jaxrl.Discrete(4), 2, TORSO, atoms=25), (), 1),
        (critics.QNetwork(jaxrl.Discrete(4), TORSO, dueling=True), (), 2),
        (actors.DeterministicActor(BOX, TORSO), (), 1),
        (critics.StateValue(networks.CNN((16,))), (), 1),
    ],
    ids=["ensemble", "atoms", "dueling", "actor", "cnn"],
)
def test_the_librarys_networks_fuse_with_their_own_weights(model, more, heads, launches):
    inputs = normal(9, 5, 5, 2) if isinstance(model.torso, networks.CNN) else X, *more
    gradient = jax.value_and_grad(lambda *args: jnp.sin(model.apply(*args[0])).sum())
    agrees(gradient, (weights(model, *inputs), *inputs))
    assert names(launches) == ["backward"] * heads + ["forward"] * heads


@pytest.mark.parametrize(
    ("torso", "reason"),
    [
        (networks.MLP((8,), jnp.sin), "activation"),
        (networks.MLP((8,), dtype="bfloat16"), "float32"),
        (networks.MLP((8,), batch_renorm=True), "batch_renorm"),
        (networks.MLP((8,), rms_norm=True), "rms_norm"),
        (networks.MLP((8,), dropout=0.1), "dropout"),
        (networks.MLP((256, 256)), "too wide"),
        (networks.MLP((8,) * 5), "1 to 4 hidden layers"),
    ],
)
def test_another_mlp_runs_on_xla_and_fused_says_why(torso, reason, launches):
    model = Net(torso)
    params = model.init(KEY, X)
    with pytest.warns(UserWarning, match=reason):
        agrees(model.apply, params, X)
    with choice.setting("auto"):
        agrees(model.apply, params, X)
    assert not launches


@pytest.mark.parametrize(
    ("precision", "triton"), [(None, "tf32"), ("high", "tf32"), ("highest", "tf32x3")]
)
def test_the_kernels_follow_jaxs_matmul_precision(precision, triton, monkeypatch, launches):
    seen, run = set(), launch.run
    monkeypatch.setattr(launch, "run", lambda x, c: seen.add(x.constants["PRECISION"]) or run(x, c))
    with jax.default_matmul_precision(precision):
        agrees(jax.grad(loss), PARAMS, X)
    assert seen == {triton}


@pytest.mark.parametrize(("max_norm", "options"), [(None, {}), (0.5, {}), (1e3, {"b1": 0.5})])
def test_adams_steps_are_those_of_optax(max_norm, options, launches):
    shapes = {"a": (70, 90), "b": (3,), "c": (), "d": (2049,), "e": (5, 7)}
    params = {name: normal(2, *shape) for name, shape in shapes.items()}

    def three_steps(rate, params):
        optimizer = optimizers.build("adam", rate, max_norm, **options)
        state = optimizer.init(params)
        for i in range(3):
            grads = jax.tree.map(lambda x, i=i: jnp.cos(i * x), params)
            params, state = optimizers.step(optimizer, params, grads, state)
        return params, state

    rates = np.float32([0.1, 0.02])
    of_rates = jax.grad(lambda x: optax.tree.norm(jax.vmap(three_steps)(x, params)[0]))
    for function in lambda x: jax.vmap(three_steps)(x, params), of_rates:
        with choice.fusing():
            found = jax.jit(function)(rates)
        assert_agree(found, jax.jit(function)(rates))
    assert set(launches) == {("step", 2)}


def test_the_check_allows_for_tf32_and_for_no_more(monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    dot = InterpreterBuilder.create_dot

    def truncating(builder, a, b, *more):
        a, b = (type(x)((x.data.view("u4") >> 13 << 13).view("f4"), x.dtype) for x in (a, b))
        return dot(builder, a, b, *more)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", truncating)
    layout = mlp.Layout((17, 128, 128, 128, 6), "relu", True, None)
    operation = mlp.Backward(layout, 16, of_inputs=True, of_weights=True)
    assert 1e-4 < choice.check(operation, launch.INTERPRETER) < operation.tolerance / 3
    exact = dataclasses.replace(operation, layout=layout._replace(precision="highest"))
    with pytest.raises(FloatingPointError, match="differs"):
        choice.check(exact, launch.INTERPRETER)


def job(name):
    agent = small(name)
    env = envs.make("Pendulum-v1" if jaxrl.Box in agent.action_spaces else "CartPole-v1")
    env = env_for(agent, env.replace(max_episode_steps=6))
    size = agent.source().for_env(env).steps_per_iteration
    steps = (3 + agent.source().idle_iterations) * size
    return agent, env, {"steps": steps, "data": data_for(agent, env), "num_evals": 1}


def recorded(folder):
    return [start["kernels"] for start in json.loads((folder / "run.json").read_text())["starts"]]


@pytest.mark.parametrize(
    "name", matrix(["ppo", "sac", "dqn", "td3", "pqn", "iql", "gail"], ["ppo", "sac", "dqn"])
)
def test_a_short_run_agrees_with_xla_and_resumes_the_other_way(name, tmp_path):
    agent, env, options = job(name)
    options |= {"callback": stop_at(options["steps"] - agent.source().steps_per_iteration)}
    halves, runs = {}, {}
    for kernels in "fused", "xla":
        with choice.setting(kernels), pytest.warns(UserWarning, match="interrupted"):
            halves[kernels] = jaxrl.train(agent, env, out=tmp_path / kernels, **options)
    assert_close(halves["fused"].state, halves["xla"].state)
    assert not identical(halves["fused"].state.agent, halves["xla"].state.agent)
    for first, second in ("fused", "xla"), ("xla", "fused"):
        with choice.setting(second):
            runs[first] = jaxrl.resume(tmp_path / first, data=options["data"])
        assert recorded(tmp_path / first) == [first, second]
    assert_close(runs["fused"].state, runs["xla"].state)
    assert runs["xla"].state.agent.updates > halves["xla"].state.agent.updates > 0


def test_a_sweep_and_make_train_are_fused_too(tmp_path):
    agent, env, options = job("ppo")
    sweep = jaxrl.sweep(agent, env, seeds=4, out=tmp_path, **options)
    assert recorded(tmp_path) == ["fused"]
    train = jaxrl.make_train(env, steps=options["steps"], num_evals=1)
    traced = jax.jit(jax.vmap(lambda key: train(agent, key).state.agent.params))
    keys = jnp.stack([jax.random.key(seed) for seed in (1, 3)])
    assert operations_in(traced.trace(keys).jaxpr.jaxpr)
    assert_close(jax.tree.map(lambda x: x[1], traced(keys)), sweep.run(0, 3).state.agent.params)


@pytest.mark.full
def test_a_data_parallel_run_agrees_with_xla():
    agent, env, options = job("ppo")
    run = jaxrl.train(agent, env, devices=2, **options)
    with choice.setting("xla"):
        assert_close(run.state, jaxrl.train(agent, env, devices=2, **options).state)


WITHOUT_SUCH_AN_MLP = "recurrent_ppo", "crossq", "flashsac", "reppo", "poppy", "token_grpo"


@pytest.mark.full
@pytest.mark.parametrize("name", agents.names())
def test_every_agent_with_an_mlp_and_a_head_is_fused(name, launches):
    agent, env, options = job(name)
    train = jaxrl.make_train(env, steps=options["steps"])
    with choice.setting("auto"):
        state = jax.eval_shape(lambda: train.init(agent, KEY, options["data"]))
        program = jax.make_jaxpr(lambda x: train.advance(agent, x, 1, options["data"]))(state)
    assert ("fused_mlp_gradient" in str(program)) == (name not in WITHOUT_SUCH_AN_MLP)


@contextlib.contextmanager
def broken(kind, fault):
    results = kind.results

    def wrong(*args):
        *others, last = results(*args)
        return [*others, fault(last)]

    choice._checked.cache_clear()
    jax.clear_caches()
    with mock.patch.object(kind, "results", wrong):
        yield


def test_if_a_kernel_differs_auto_trains_on_xla_and_fused_refuses(tmp_path):
    agent, env, options = job("ppo")
    with choice.setting("xla"):
        expected = jaxrl.train(agent, env, **options)
    with broken(mlp.Backward, lambda x: 1.05 * x), choice.setting("auto"):
        with pytest.warns(UserWarning, match=r"without the fused kernels.*differs by 0.05"):
            run = jaxrl.train(agent, env, out=tmp_path, **options)
        assert recorded(tmp_path) == ["xla"]
        assert_close(run.state, expected.state, rtol=1e-5, atol=1e-6)
    with pytest.raises(jaxrl.ConfigError, match=r"cannot run.*differs"):
        jaxrl.train(agent, env, out=tmp_path / "refused", **options)
    assert not (tmp_path / "refused").exists()


@pytest.mark.parametrize("fault", [lambda x: x * jnp.nan, lambda x: 1 / 0], ids=["nan", "error"])
def test_fused_raises_at_any_fault_of_a_kernel(fault):
    with broken(mlp.Forward, fault), pytest.raises(jaxrl.ConfigError, match="failed its check"):
        jax.jit(fused(loss)).trace(PARAMS, X)


def test_without_a_card_auto_is_xla_and_fused_says_why(monkeypatch, capsys):
    monkeypatch.delenv("TRITON_INTERPRET")
    with choice.setting("auto"):
        assert not operations_in(jax.make_jaxpr(fused(loss))(PARAMS, X).jaxpr)
    with pytest.raises(jaxrl.ConfigError, match="Did you mean 'fused'"):
        jaxrl.setup(kernels="fuse")
    with mock.patch.object(importlib.util, "find_spec", return_value=None):
        assert _cli.main(["train", "ppo", "CartPole-v1", "--kernels", "fused"]) == 2
    assert "pip install 'jaxrl[triton]'" in capsys.readouterr().err
    refusal = pytest.raises(jaxrl.ConfigError, match=r"NVIDIA GPU.*runs on cpu")
    with mock.patch.object(choice, "_missing_extra", return_value=None), refusal:
        jaxrl.train(*job("ppo")[:2], steps=64)


def test_the_command_line_trains_on_the_kernels(python, tmp_path):
    sizes = "--hidden-sizes 8 --num-envs 4 --rollout-length 4 --epochs 1 --num-minibatches 1"
    command = f"train ppo CartPole-v1 --steps 16 --out run --kernels fused {sizes}"
    python("-m", "jaxrl", *command.split())
    assert recorded(tmp_path / "run") == ["fused"]


@pytest.mark.parametrize(
    ("widths", "is_fused"),
    [((4, 64, 64, 2), True), ((8, 512, 4), True), ((4, 128, 128, 1), False), ((400, 64, 3), False)],
)
def test_on_a_card_auto_fuses_only_what_beats_xla(widths, is_fused, launches):
    layout, card = mlp.Layout(widths, "relu", False, None), launch.Card(90, is_present=False)
    arrays = [np.zeros(shape, "f") for layer in layout.shapes for shape in layer]
    for setting in "auto", "fused":
        with choice.setting(setting):
            found = jax.eval_shape(
                lambda x: mlp.apply(layout, card, x, arrays), normal(8, widths[0])
            )
        assert (found is not None) == (is_fused or setting == "fused")


def test_on_a_card_auto_fuses_only_a_population(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    for asked, members, chosen in ("auto", 1, "xla"), ("auto", 64, "auto"), ("fused", 1, "fused"):
        with choice.setting(asked), choice.for_members(members):
            assert choice.setting.value == chosen


ASSEMBLE = """
from jaxrl._kernels import choice, launch, mlp
layout = mlp.Layout((17, 128, 128, 6), "relu", True, None)
for capability in 90, 80:
    card = launch.Card(capability, is_present=False)
    first = mlp.Backward.of(layout, 256, of_inputs=True, of_weights=True)
    print(first.usage(card).fits(card), choice.approved(first, card).usage(card).fits(card))
"""


def test_a_kernel_assembles_for_a_card_in_a_tile_that_fits(python):
    assert python("-c", ASSEMBLE, TRITON_INTERPRET="0").stdout.split() == ["False", "True"] * 2
