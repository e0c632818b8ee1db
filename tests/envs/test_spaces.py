"""Networks see what a space declares, and simulators get what their action space holds."""

import json
import shutil
import warnings

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from helpers import Fixed, assert_close, collect, matrix
from space_envs import LARGEST, PPO, READINGS, SAC, Drawn, Flags, Obs, observations, sampled
from stored_files import STORED

import jaxrl
from jaxrl import Box, ConfigError, Discrete, MultiDiscrete, agents, envs
from jaxrl.parts import networks
from jaxrl.parts.normalizers import ObsNormalizer

full = pytest.mark.full


def spec_of(space):
    return jaxrl.Spec.of(type("Env", (Drawn,), {"observation_space": space})())


def kernels(space, agent=PPO):
    state = jax.eval_shape(lambda: agent.init(jax.random.key(0), spec_of(space)))
    return {x.shape for x in jax.tree.leaves(state.params) if x.ndim == 4}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("shape", "kernel"),
    [
        ((4, 84, 84), (8, 8, 4, 32)),
        ((84, 84, 4), (8, 8, 4, 32)),
        ((3, 210, 160), (8, 8, 3, 32)),
        ((4, 84, 84, 3), (8, 8, 12, 32)),
        ((4, 3, 64, 64), (8, 8, 12, 32)),
        ((2, 6, 7), (3, 3, 2, 16)),
        ((8, 8, 12), (3, 3, 12, 16)),
    ],
)
def test_an_images_layout_follows_from_its_shape(shape, kernel):
    assert kernel in kernels(Box(0, 255, shape, np.uint8))
    assert kernel in kernels(Box(0, 1, shape), PPO.replace(network=networks.CNN()))


def test_every_layout_of_one_image_gives_the_same_features():
    frames = np.random.default_rng(0).random((5, 2, 7, 9, 3), np.float32)
    joined = np.concatenate([frames[:, 0], frames[:, 1]], axis=-1)

    def features(x):
        torso = networks.torso("auto", Box(shape=x.shape[1:]), (4,), "relu")
        return torso.apply(params, x)

    params = networks.CNN((4,)).init(jax.random.key(0), joined)
    assert_close(features(frames), features(joined))
    assert_close(features(np.moveaxis(frames, -1, 2)), features(joined))


@pytest.mark.parametrize("shape", [(8, 8, 8), (12, 8, 8), (7, 9, 21)])
def test_an_ambiguous_shape_is_named_unless_the_network_is(shape):
    with pytest.warns(UserWarning, match="ambiguous"):
        assert (3, 3, shape[2], 16) in kernels(Box(0, 1, shape))
    with warnings.catch_warnings(action="error"):
        kernels(Box(0, 1, shape), PPO.replace(network="cnn"))


def test_your_own_network_gets_the_declared_layout_and_a_word_if_it_misreads_it():
    class Own(nn.Module):
        axis: int

        @nn.compact
        def __call__(self, x):
            return networks.flat(nn.Conv(2, (3, 3))(jnp.moveaxis(x, self.axis, -1)))

    space = Box(0, 1, (4, 12, 12))
    with warnings.catch_warnings(action="error"):
        assert kernels(space, PPO.replace(network=Own(1))) == {(3, 3, 4, 2)}
    with pytest.warns(UserWarning, match="reads 12 channels"):
        kernels(space, PPO.replace(network=Own(-1)))


@pytest.mark.parametrize(
    ("space", "value", "seen"),
    [
        (Box(0, 1, (4, 4, 2), np.uint8), 1, 1),
        (Box(0, 1, (4, 4), np.uint8), 1, 1),
        (Box(shape=(4, 4, 2), dtype=np.uint8), 51, 0.2),
        (Box(0, 255, (4, 4, 2)), 51, 0.2),
        (Box(0, 255, (4, 4)), 51, 0.2),
        (Box(-1, 1, (4, 4, 2)), 0, 0.5),
        (Box(0, 10, (4, 4, 2), np.int32), 5, 0.5),
        (Box(0, [4, 8], (4, 4, 2)), 2, [0.5, 0.25]),
        (Box(-LARGEST, LARGEST, (4, 4, 2)), 3, 3),
        (Box(shape=(4, 4, 2)), 3, 3),
        (Box(0, 1, (3,), bool), 1, 1),
        (Box(0, 1, (3,), np.uint8), 1, 1),
        (Box(0, 99, (3,), np.int32), 7, 7),
        (Box(0, 99, (3,)), 7, 0),  # standardised
        (Box(0, 255, (128,), np.uint8), 7, 0),  # as is Atari's RAM
    ],
)
def test_what_a_network_sees(space, value, seen):
    x = jnp.full((2, *space.shape), value, space.dtype)
    for each in space, spec_of(space).observation:
        got = networks.encode(each, ObsNormalizer.init(each).update(x)(x))
        np.testing.assert_allclose(got, np.broadcast_to(seen, x.shape), 1e-6)


def test_an_images_bounds_reach_the_agent_when_they_are_leaves_or_made_by_jax():
    class Leaves(Drawn):
        observation_space: Box

    class Made(Drawn):
        observation_space = property(lambda self: Box(0, jnp.ones(()), (4, 4, 2), np.uint8))

    board = Box(0, 1, (4, 4, 2), np.uint8)
    for env in Leaves(observation_space=board), Made():
        train = jaxrl.make_train(env, steps=8)
        state = jax.eval_shape(lambda key, train=train: train.init(PPO, key), jax.random.key(0))
        assert state.agent.spec.observation == board


@pytest.mark.parametrize(
    ("space", "actions"),
    [
        (Box([-LARGEST, 0, 0], [LARGEST, LARGEST, 4]), [0.5, 0.5, 3]),
        (Box(-65504, 65504, (1,), np.float16), [0.5]),
        (Box(0, 5, (1,), np.int8), [4]),
        (Discrete(3, start=-1), -1),
        (MultiDiscrete([[2, 3]], start=[[5, -5]]), [[5, -5]]),
    ],
)
def test_what_a_simulator_gets(space, actions):
    env = type("Env", (Drawn,), {"observation_space": Box(shape=(1,)), "action_space": space})()
    agent = Fixed(action=0.5)
    got = jaxrl.Policy.of(agent, agent.init(None, jaxrl.Spec.of(env)), env)(np.zeros(1))
    assert (got.tolist(), got.dtype) == (actions, space.dtype)


def test_bad_spaces_are_refused():
    for make, message in [
        (lambda: Discrete(3, start=0.5), "whole numbers"),
        (lambda: Discrete(300, dtype=np.int8), "holds them"),
        (lambda: MultiDiscrete([2, 3], start=[1, 2, 3]), "of shape"),
        (lambda: MultiDiscrete([[2, 3], [4]]), "sizes"),
        (lambda: jaxrl.train(SAC, Flags(), steps=64), "needs bounded actions"),
    ]:
        with pytest.raises(ConfigError, match=message):
            make()


def test_a_frame_stack_keeps_bounds_and_starts():
    class Env(Drawn):
        observation_space = Box(0, [1, 2], (3, 3, 2)), Discrete(3, start=-1)

    assert envs.frame_stack(Env(), 2).observation_space == (
        Box(0, [1, 2, 1, 2], (3, 3, 4)),
        MultiDiscrete([3, 3], start=-1),
    )


def some_space(rng, acts=False, depth=0):
    def pick(*options):
        return options[rng.integers(len(options))]

    shape, kind = pick((2,), (1,), (2, 3), ()), rng.integers(6 if acts or depth > 1 else 9)
    if kind == 0:
        return spaces.Discrete(int(rng.integers(1, 5)), start=int(rng.integers(-3, 3)))
    if kind == 1:
        sizes, start = rng.integers(1, 5, (2, *(shape or (1,))))
        return spaces.MultiDiscrete(sizes, pick(np.int64, np.uint8), start=start * pick(0, 1))
    if kind == 2:
        return spaces.MultiBinary(pick(3, [2, 2]))
    if kind == 3:
        dtype = pick(np.float32, np.float64, np.float16)
        low, high = pick((-0.1, 0.3), (0, np.inf), (-np.inf, np.inf), (2, 2))
        return spaces.Box(low, high, shape, dtype)
    if kind in (4, 5):
        dtype = pick(np.int64, np.uint8, np.int8, np.uint32, bool)
        return spaces.Box(0, 1 if dtype is bool else 6, shape, dtype)
    if kind == 6:
        shape = pick((2, 6, 6), (6, 6, 3), (2, 6, 6, 1), (5, 5))
        return spaces.Box(0, pick(1, 255), shape, pick(np.uint8, np.float32))
    parts = [some_space(rng, depth=depth + 1) for _ in range(3)]
    return spaces.Tuple(parts) if kind == 7 else spaces.Dict(dict(zip("zab", parts, strict=True)))


def some_spaces(seed):
    rng = np.random.default_rng(seed)
    observed = spaces.Dict(b=some_space(rng), a=some_space(rng)) if seed % 3 else some_space(rng)
    acted = some_space(rng, acts=True)
    observed.seed(seed)
    return observed, acted


def batch_of_one(obs):
    return jax.tree.map(lambda x: np.asarray(x)[None], obs)


@pytest.mark.parametrize("seed", matrix(range(1, 40), [1, 2], range(3, 10)))
def test_a_policy_speaks_the_spaces_of_its_simulator(seed, tmp_path):
    observed, acted = some_spaces(seed)
    env = sampled(observed, acted)  # which checks each action that it gets
    is_bounded = isinstance(acted, spaces.Box) and acted.is_bounded()
    off_policy = is_bounded or isinstance(acted, spaces.Discrete)
    agent = SAC if off_policy and seed % 2 else PPO
    policy = jaxrl.train(agent, env, steps=32, num_evals=1, eval_episodes=2).policy
    policy.save(tmp_path / "policy.npz")
    policy.export(tmp_path / "policy.jax")
    loaded = jaxrl.load_policy(tmp_path / "policy.npz")
    exported = jax.export.deserialize((tmp_path / "policy.jax").read_bytes())
    for key in jax.random.split(jax.random.key(seed), 4):
        obs = observed.sample()
        actions = policy(obs), loaded(obs), exported.call(batch_of_one(obs))[0], policy(obs, key)
        assert all(acted.contains(np.asarray(action)) for action in actions)
        assert_close(actions[1:3], actions[:1] * 2, 1e-3)

    data = jaxrl.data.collect(loaded, env, steps=6, epsilon=0.5)
    data.save(tmp_path / "data.h5")
    stored = jaxrl.data.load(tmp_path / "data.h5")
    assert stored.action_space == env.action_space
    for row in range(6):
        assert acted.contains(np.asarray(stored.action[row]))
        assert observed.contains(jax.tree.map(lambda x, row=row: x[row, ...], stored.obs))


def test_cloning_learns_choices_with_a_start():
    obs = np.tile(np.eye(3, dtype="f"), (8, 1))
    data = jaxrl.data.Dataset.from_arrays(
        obs, obs.argmax(1) - 1, obs[:, 0], obs, action_space=Discrete(3, start=-1)
    )
    agent = agents.BC(hidden_sizes=(8,), batch_size=8, learning_rate=0.03)
    assert jaxrl.train(agent, data=data, steps=200).policy(obs[:3]).tolist() == [-1, 0, 1]


def test_a_named_tuple_is_saved_exported_and_collected(tmp_path):
    env = Flags()
    policy = jaxrl.Policy.of(PPO, PPO.init(jax.random.key(0), jaxrl.Spec.of(env)), env)
    obs = observations(policy)
    policy.save(tmp_path / "policy.npz")
    loaded, exported = jaxrl.load_policy(tmp_path / "policy.npz"), policy.export(tmp_path / "p.jax")
    stored = jax.export.deserialize((tmp_path / "p.jax").read_bytes())
    assert_close([loaded(obs), exported.call(obs), stored.call(tuple(obs))], [policy(obs)] * 3)
    assert type(jaxrl.data.collect(loaded, env, steps=6).obs) is Obs


@pytest.mark.parametrize("stacked", [False, pytest.param(True, marks=full)])
def test_atari(stacked):
    gymnasium.register_envs(ale_py := pytest.importorskip("ale_py"))

    def one():
        game = gymnasium.make("ALE/Pong-v5", obs_type="grayscale", max_episode_steps=5)
        return gymnasium.wrappers.FrameStackObservation(game, 4)

    def make(count):
        if stacked:
            return gymnasium.vector.SyncVectorEnv([one] * count)
        return ale_py.vector_env.AtariVectorEnv("pong", count, max_num_frames_per_episode=100)

    env = envs.from_gymnasium(make)
    run = jaxrl.train(PPO, env, steps=24, num_evals=1, eval_episodes=2)
    assert (8, 8, 4, 32) in {x.shape for x in jax.tree.leaves(run.state.agent.params)}
    assert np.isfinite(run.metrics["value_loss"]).all()
    env.open(2, [2**32 - 1]).close()


@pytest.mark.parametrize("name", READINGS)
@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_run_and_policy_act_in_the_reading_of_their_format(name, version, tmp_path):
    stored, env = STORED / f"readings-{version}", READINGS[name][1]()
    expected = np.array(json.loads((stored / "actions.json").read_text())[name])
    run = jaxrl.load(stored / name, env=env)
    run.policy.save(tmp_path / "again.npz")
    files = stored / f"{name}.npz", tmp_path / "again.npz"
    for policy in run.policy, *map(jaxrl.load_policy, files):
        np.testing.assert_allclose(policy(observations(policy)), expected, 1e-4, 1e-6)
    assert np.isfinite(jaxrl.evaluate(policy, env, episodes=2)).all()


@pytest.mark.parametrize(
    "name", [name if name == "flags" else pytest.param(name, marks=full) for name in READINGS]
)
@pytest.mark.parametrize("version", [1, pytest.param(2, marks=full)])
def test_it_resumes_and_is_started_from_in_that_reading(name, version, tmp_path):
    agent, env = READINGS[name][0], READINGS[name][1]()
    folder = shutil.copytree(STORED / f"readings-{version}" / name, tmp_path / name)
    spec = jaxrl.load(folder, env=env).policy.spec
    run = jaxrl.resume(folder, env=env)
    later = jaxrl.train(agent, env, steps=64, num_evals=1, eval_episodes=2, init=run)
    assert run.finished
    assert jaxrl.load(folder, env=env).policy.spec == later.state.agent.spec == spec
    assert (spec == jaxrl.Spec.of(env)) == (version == 2)


def test_a_data_set_of_format_2_keeps_its_grids_and_starts():
    data = jaxrl.data.load(STORED / "dataset-2.h5")
    assert data.action_space == Discrete(3, start=-1)
    assert data.observation_space == READINGS["grids"][1]().observation_space
    assert data.action.tolist() == [1, -1, 1, 1, -1, 1]
    assert data.obs["grid"][0].tolist() == [[0, 2], [0, 1]]


class Blows(jaxrl.Env):
    """Its second step gives NaN for its observation and its reward."""

    ends: bool = jaxrl.field(default=True, static=True)
    max_episode_steps = 4
    observation_space, action_space = Box(shape=(1,)), Box(-1, 1, (1,))

    def reset(self, key):
        return jnp.zeros(1), 0

    def step(self, key, time, action):
        value = jnp.where(time == 1, jnp.nan, 1.0)
        return value[None], time + 1, value if self.ends else 1.0, self.ends & (time == 1), False


def test_an_episode_that_blows_up_ends_and_is_counted():
    rollout, metrics = collect(Blows(), 4)
    assert rollout.next_obs.ravel().tolist() == [1, 1, 1, 1]
    assert rollout.reward.ravel().tolist() == [1, 0, 1, 0]
    assert (tuple(metrics["non_finite_obs"]), tuple(metrics["episode_return"])) == ((2, 4), (2, 2))
    assert jaxrl.evaluate(lambda obs: obs, Blows(), episodes=1) == 1


def test_so_does_one_in_python():
    class InPython(gymnasium.Env):
        observation_space, action_space = spaces.Box(-9, 9, (1,)), spaces.Box(-1, 1, (1,))

        def reset(self, *, seed=None, options=None):
            self.values = iter(np.float32([[1], [np.nan]]))
            return np.zeros(1, "f"), {}

        def step(self, action):
            value = next(self.values)
            return value, value[0], np.isnan(value[0]), False, {}

    env = envs.from_gymnasium(lambda count: gymnasium.vector.SyncVectorEnv([InPython] * count))
    run = jaxrl.train(Fixed(), env, steps=16, num_evals=1, num_logs=1)
    assert (run.returns, run.metrics["episode_return"], run.metrics["non_finite_obs"]) == (
        1,
        1,
        0.5,
    )
    assert jaxrl.data.collect("random", env, steps=2).next_obs.tolist() == [[1], [1]]


def test_a_nan_within_an_episode_is_named():
    with pytest.raises(jaxrl.NonFiniteError, match="an observation with NaN"):
        jaxrl.train(PPO, Blows(ends=False), steps=64)
