"""Policies as ONNX models and as C headers, run by onnxruntime and by a C compiler."""

import ctypes
import re
import shutil
import subprocess
import sys
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import GENERAL, matrix, small
from stored_files import STORED

import jaxrl
from jaxrl import Box, ConfigError, Discrete, MultiDiscrete, agents, envs
from jaxrl._cli import main
from jaxrl._core.spaces import map_spaces, unprivileged
from jaxrl._policy import export_trace

FLAGS = "-std=c99", "-O1", "-Wall", "-Wextra", "-Wconversion", "-pedantic", "-Werror"
VECTOR, TORQUES = Box(shape=(5,)), Box([-2, 0, -np.inf], [2, 9, np.inf])
MASK = Box(0, 1, (12,), bool)


def policy_for(agent, observation_space=VECTOR, action_space=TORQUES):
    """With every weight and statistic moved from its first value."""
    env = types.SimpleNamespace(observation_space=observation_space, action_space=action_space)
    rng = np.random.default_rng(0)

    def drawn(path, x):
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return np.ones(x.shape, x.dtype)
        value = rng.normal(0, np.prod(x.shape[:-1] or 4) ** -0.5, x.shape).astype(x.dtype)
        is_positive = any(name in jax.tree_util.keystr(path) for name in ("var", "std", "count"))
        return abs(value) + 0.5 if is_positive else value

    shapes = jax.eval_shape(lambda: agent.init(jax.random.key(0), jaxrl.Spec.of(env)))
    return jaxrl.Policy.of(agent, jax.tree.map_with_path(drawn, shapes), env)


def observations(policy, count=64):
    rng = np.random.default_rng(1)

    def drawn(space):
        shape = count, *space.shape
        if not isinstance(space, Box):
            sizes = space.n if isinstance(space, Discrete) else np.array(space.sizes)
            return (space.start + rng.integers(sizes, size=shape)).astype(space.dtype)
        if space.dtype.kind == "f":
            return rng.normal(0, 2, shape).astype(space.dtype)
        high = {"b": 2, "u": 256, "i": 7}[space.dtype.kind]
        return rng.integers(high, size=shape).astype(space.dtype)

    return map_spaces(drawn, unprivileged(policy.spec.observation))


def in_onnx(file):
    onnx.checker.check_model(file, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options)
    names = [each.name for each in session.get_inputs()]

    def act(*inputs):
        outputs = session.run(None, dict(zip(names, jax.tree.leaves(inputs), strict=True)))
        return outputs if len(outputs) > 1 else outputs[0]

    act.names = names
    return act


def in_c(file, space):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    source, library = file.with_suffix(".c"), file.with_suffix(".so")
    source.write_text(
        f'#include "{file.name}"\n#include "{file.name}"\n'
        f"void (*const act)(void) = (void (*)(void)){file.stem}_act;\n"
        f"const int size = {file.stem.upper()}_ACTION_SIZE;\n"
    )
    subprocess.run(["cc", *FLAGS, "-shared", "-fPIC", source, "-o", library, "-lm"], check=True)
    loaded = ctypes.CDLL(library)
    assert ctypes.c_int.in_dll(loaded, "size").value == np.prod(space.shape)
    function = ctypes.CFUNCTYPE(None)(ctypes.c_void_p.in_dll(loaded, "act").value)

    def act(obs):
        inputs = [np.ascontiguousarray(x) for x in jax.tree.leaves(obs)]
        actions = np.zeros((len(inputs[0]), *space.shape), space.dtype)
        for i in range(len(actions)):
            function(*(ctypes.c_void_p(x[i:].ctypes.data) for x in (*inputs, actions)))
        return actions

    return act


def assert_c_steps_as(policy, frames, memory, folder, seen=None):
    """The header, fed `frames`, acts as the policy does on what it has `seen`."""
    policy.export(folder / "p.h")
    in_c(folder / "p.h", space := policy.action_space)
    function = ctypes.CFUNCTYPE(None)(
        ctypes.c_void_p.in_dll(ctypes.CDLL(folder / "p.so"), "act").value
    )
    action, own = np.zeros(space.shape, space.dtype), policy.init_memory()
    for frame, obs in zip(frames, seen or frames, strict=True):
        arrays = *memory, np.array(frame), action, *memory
        function(*(ctypes.c_void_p(x.ctypes.data) for x in arrays))
        wanted, own = policy.step(own, obs)
        assert_same(action, wanted)


def exported(policy, file):
    policy.export(file)
    return in_onnx(file) if file.suffix == ".onnx" else in_c(file, policy.action_space)


def assert_same(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)


def assert_exports(policy, folder, files=("p.onnx", "p.h")):
    obs = observations(policy)
    expected = np.asarray(policy(obs))
    assert np.isfinite(expected).all()
    assert len(np.unique(expected, axis=0)) > 1
    for name in files:
        assert_same(exported(policy, folder / name)(obs), expected)


FEEDFORWARD = [name for name in GENERAL if not re.match("recurrent|mappo|pdmorl|tdmpc2", name)]
KINDS = [
    (n, kind) for n in FEEDFORWARD for kind in (Box, Discrete) if kind in small(n).action_spaces
]


@pytest.mark.parametrize(
    "case",
    matrix(KINDS, [("sac", Box), ("dqn", Discrete)]),
    ids=lambda x: f"{x[0]}-{x[1].__name__}",
)
def test_an_agents_policy_acts_the_same(case, tmp_path):
    agent = small(case[0])
    if case[1] is Box:
        return assert_exports(policy_for(agent, action_space=Box([-2, 0], [2, 9])), tmp_path)
    spaces = {"action_mask": MASK, "x": VECTOR}
    assert_exports(policy_for(agent, spaces, Discrete(12, start=-3)), tmp_path)


class Embeds(nn.Module):
    @nn.compact
    def __call__(self, ids, train):
        x = nn.BatchNorm(not train)(nn.Embed(7, 8)(ids))
        x = x + nn.MultiHeadAttention(2)(nn.RMSNorm()(x))
        x = jnp.take_along_axis(x, ids[:, :, None], axis=2) + x
        return nn.Dropout(0.5, deterministic=not train)(x.mean(axis=1))


class Pools(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.max_pool(
            nn.Conv(4, (3, 2), (1, 2), kernel_dilation=(2, 1))(x), (2, 2), padding="SAME"
        )
        x = nn.Conv(4, (2, 2), feature_group_count=2)(nn.avg_pool(x, (2, 2), (2, 2)))
        return x.reshape(len(x), -1)


class Applies(nn.Module):
    function: object

    @nn.compact
    def __call__(self, x):
        return self.function(nn.Dense(6)(x))


def activations(x):
    usual = nn.elu, nn.selu, nn.silu, nn.softplus, nn.leaky_relu, nn.hard_tanh, nn.softmax, nn.relu6
    more = jax.nn.mish, jnp.sin, jnp.cos, jnp.sign, jnp.floor, nn.soft_sign, nn.log_softmax
    parts = [f(x) for f in (*usual, *more)] + [
        nn.gelu(x, False),
        jnp.flip(x, 1),
        x[:, ::2] ** 3 / 99,
    ]
    return jnp.concatenate(parts, axis=1)


CHOICES = MultiDiscrete([[2, 3], [4, 3]], start=1, dtype=np.uint8)
CASES = {
    "defaults": (agents.PPO(), VECTOR, TORQUES),
    "mixed": (
        agents.PPO(),
        {"a b": (Discrete(4, start=2), VECTOR), "grid": CHOICES, "privileged": VECTOR},
        CHOICES,
    ),
    "many-choices": (agents.PPO(), MultiDiscrete([3] * 10), TORQUES),
    "masked-choices": (
        agents.PPO(),
        {"action_mask": Box(0, 1, (5,), bool), "x": VECTOR},
        MultiDiscrete([2, 3]),
    ),
    "whole-numbers": (agents.PPO(), Box(0, 255, (4,), np.uint8), Box(-9, 9, (2, 2), np.int8)),
    "simba": (agents.SAC(network="simba", normalize_obs=True), VECTOR, Box(-2, 2, (2,))),
    "pink": (agents.TD3(noise="pink"), VECTOR, Box(-2, 2, (2,))),
    "quantile": (agents.DQN(distribution="quantile", dueling=True), VECTOR, Discrete(4)),
    "hl_gauss": (agents.DQN(distribution="hl_gauss", v_min=0, v_max=9), VECTOR, Discrete(4)),
    "pointer": (
        agents.PPO(network="pointer"),
        {"action_mask": MASK, "items": Box(shape=(12, 2))},
        Discrete(12),
    ),
    "activations": (agents.PPO(network=Applies(activations)), VECTOR, TORQUES),
    "attention": (agents.PPO(network=Embeds()), Box(0, 6, (3,), np.int32), TORQUES),
}


@pytest.mark.parametrize("case", matrix(CASES, ["defaults", "mixed", "activations", "attention"]))
def test_spaces_and_networks_are_exported(case, tmp_path):
    assert_exports(policy_for(*CASES[case]), tmp_path)


@pytest.mark.parametrize(
    ("network", "shape"),
    [(Pools(), (9, 11, 2)), pytest.param("auto", (4, 84, 84), marks=pytest.mark.full)],
)
def test_a_cnn_is_exported_to_onnx_and_refused_by_c(network, shape, tmp_path):
    policy = policy_for(agents.PPO(network=network), Box(0, 255, shape, np.uint8))
    assert_exports(policy, tmp_path, ["p.onnx"])
    with pytest.raises(
        ConfigError, match=r"uses a convolution, so it cannot be exported to C.*onnx"
    ):
        policy.export(tmp_path / "p.h")
    assert [file.name for file in tmp_path.iterdir()] == ["p.onnx"]


RECURRENT = {
    "gru": (agents.RecurrentPPO(), VECTOR, TORQUES),
    "mingru": (agents.RecurrentPPO(memory="mingru", squash=True), VECTOR, TORQUES),
    "s5": (agents.RecurrentPPO(memory="s5"), VECTOR, TORQUES),
    "transformer": (agents.RecurrentPPO(memory="transformer", context_length=3), VECTOR, TORQUES),
    "dqn": (agents.RecurrentDQN(), VECTOR, Discrete(4)),
}


@pytest.mark.parametrize("case", matrix(RECURRENT, ["s5"]))
def test_a_recurrent_policy_is_exported_with_its_memory(case, tmp_path):
    policy = policy_for(*RECURRENT[case])
    act, obs = exported(policy, tmp_path / "p.onnx"), observations(policy)
    assert act.names == ["memory", "obs"]
    memory = theirs = np.asarray(policy.init_memory(len(obs)))
    for now in obs, -obs, obs / 2:
        (action, memory), (found, theirs) = policy.step(memory, now), act(theirs, now)
        assert_same(found, action)
        assert_same(theirs, memory)
    assert_c_steps_as(policy, [obs[0], -obs[0]], [np.zeros_like(memory[0])], tmp_path)


@pytest.mark.parametrize("suffix", [".onnx", ".h"])
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (jnp.sort, "`sort`"),
        (lambda x: (x.astype("uint8") * 9).astype("f"), "`mul` on uint8"),
        (lambda x: jax.lax.top_k(x, 2)[0], "`top_k`"),
        (lambda x: jax.lax.fori_loop(0, jnp.int32(x.sum() > 0), lambda _, y: 2 * y, x), "`while`"),
    ],
)
def test_what_cannot_be_expressed_is_refused_and_the_file_is_kept(
    function, reason, suffix, tmp_path
):
    (file := tmp_path / f"p{suffix}").write_text("earlier")
    with pytest.raises(ConfigError, match=f"uses the operation {reason}"):
        policy_for(agents.PPO(network=Applies(function))).export(file)
    assert file.read_text() == "earlier"


def test_a_nan_is_not_clipped_into_an_action(tmp_path):
    policy, obs = policy_for(agents.PPO(activation="relu")), np.full((1, 5), np.nan, np.float32)
    for name in "p.onnx", "p.h":
        assert np.isnan(exported(policy, tmp_path / name)(obs)).all()


def test_bfloat16_is_exported_in_float32_with_a_warning(tmp_path):
    policy = policy_for(agents.PPO(dtype="bfloat16"))
    with pytest.warns(UserWarning, match="uses bfloat16"):
        act = exported(policy, tmp_path / "p.h")
    np.testing.assert_allclose(act(obs := observations(policy)), policy(obs), atol=0.1)


def test_onnx_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ConfigError, match=r"jaxrl\[onnx\]"):
        policy_for(agents.PPO()).export(tmp_path / "p.onnx")


@pytest.mark.parametrize("case", matrix(["CartPole-v1", "Pendulum-v1"], ["CartPole-v1"]))
def test_the_command_lines_files_drive_the_env_to_the_same_return(case, tmp_path, monkeypatch):
    def returns(act):
        obs, state = jax.vmap(env.reset)(keys)
        total, running = np.zeros(len(keys)), np.ones(len(keys), bool)
        for _ in range(env.max_episode_steps):
            obs, state, reward, terminated, _ = step(keys, state, act(np.asarray(obs)))
            total, running = total + running * reward, running & ~terminated
        return total

    monkeypatch.setattr(jaxrl, "setup", lambda **_: None)
    env, keys = envs.make(case), jax.random.split(jax.random.key(0), 8)
    step = jax.jit(jax.vmap(env.step))
    run = jaxrl.train(agents.PPO(), env, steps=20_000, num_evals=1, out=tmp_path / "run")
    for source, name in ("run", "p.npz"), ("run", "p.onnx"), ("p.npz", "p.h"):
        assert main(["export", str(tmp_path / source), str(tmp_path / name)]) == 0
    for act in in_onnx(tmp_path / "p.onnx"), in_c(tmp_path / "p.h", run.policy.action_space):
        np.testing.assert_allclose(returns(act), returns(run.policy), rtol=1e-4)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "p.txt")]) == 2


@pytest.mark.full
def test_a_released_policy_is_exported(tmp_path):
    policy = jaxrl.load_policy(STORED / "agents-1" / "sac.npz")
    assert_exports(policy, tmp_path)


def test_another_suffix_and_a_callback_are_refused(tmp_path):
    def on_host(x):
        return jax.pure_callback(np.tanh, jax.typeof(x), x, vmap_method="sequential")

    with pytest.raises(ConfigError, match=r"must end in \.onnx"):
        policy_for(agents.PPO()).export(tmp_path / "policy.npz")
    with pytest.raises(ConfigError, match="callback"):
        policy_for(agents.PPO(network=Applies(on_host))).export(tmp_path / "policy.jax")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("types", [("int8",), ("uint8",), ("int32", "int8"), ("int8", "uint16")])
def test_a_narrow_integer_saturates_or_wraps_as_in_jax(types, tmp_path):
    def quantised(x):
        x *= 200
        for each in types:
            x = x.astype(each)
        return x.astype("float32") / np.iinfo(types[-1]).max

    policy = policy_for(agents.PPO(network=Applies(quantised)))
    for name in "p.onnx", "p.h":
        assert_same(exported(policy, tmp_path / name)(obs := observations(policy)), policy(obs))


def test_a_translation_that_acts_otherwise_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setitem(export_trace._REWRITES, "tanh", export_trace._REWRITES["sin"])
    for name in "p.onnx", "p.h":
        with pytest.raises(ConfigError, match="would choose other actions"):
            policy_for(agents.PPO()).export(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_headers_never_stand_in_for_each_other(tmp_path):
    first, second = policy_for(agents.PPO()), policy_for(agents.PPO(activation="relu"))
    for _ in range(2):
        first.export(tmp_path / "arm-1.h")
    with pytest.raises(ConfigError, match=r"Arm_1\.h and arm-1\.h would both define"):
        second.export(tmp_path / "Arm_1.h")
    (tmp_path / "other").mkdir()
    second.export(tmp_path / "other" / "arm-1.h")
    guards = {re.search("#ifndef.*", x.read_text())[0] for x in tmp_path.rglob("*.h")}
    assert len(guards) == 2


@pytest.mark.parametrize("agent", [agents.PPO(), agents.RecurrentPPO()], ids=["mlp", "recurrent"])
def test_a_frame_stacking_policy_keeps_its_own_history(agent, tmp_path):
    env = envs.Wrapper(env=envs.make("Pendulum-v1", frame_stack=3))
    state = policy_for(agent, env.observation_space, env.action_space).state
    jaxrl.Policy.of(agent, state, env).save(tmp_path / "p.npz")
    policy = jaxrl.load_policy(tmp_path / "p.npz")
    frames = list(np.random.default_rng(0).normal(size=(5, 3)).astype("f"))
    stacks = [np.concatenate(([frames[0]] * 2 + frames)[i : i + 3]) for i in range(5)]
    own = policy.init_memory()
    zeros = [*map(np.zeros_like, jax.tree.leaves(own)), np.zeros((1, 9), "f"), np.zeros(1, bool)]
    assert_c_steps_as(policy, frames, [x[0].copy()[None] for x in zeros], tmp_path, stacks)
    act, program = exported(policy, tmp_path / "p.onnx"), policy.export()
    assert act.names[-3:] == ["memory.frames", "memory.started", "obs"]
    in_jax = dict(zip(["agent", "frames", "started"][-len(zeros) :], zeros, strict=True))
    for frame, stack in zip(frames, stacks, strict=True):
        wanted, own = policy.step(own, stack[None])
        (first, *zeros), (second, in_jax) = (
            act(zeros, frame[None]),
            program.call(in_jax, frame[None]),
        )
        assert_same(first, wanted)
        assert_same(second, wanted)
