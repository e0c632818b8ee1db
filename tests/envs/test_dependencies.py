"""Where gymnax, Gymnasium, Minari and Orbax do not behave as their interfaces suggest."""

import collections
import functools
import threading

import gymnasium
import jax
import jax.numpy as jnp
import minari
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList
from helpers import Fixed, identical
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from pyarrow import dataset, parquet

import jaxrl
from jaxrl import ConfigError, envs
from jaxrl._data.formats import space_json
from jaxrl.data import Dataset, collect, load

KEY = jax.random.key(0)


def test_every_minatar_game_has_boolean_pixels():
    games = [envs.make(name) for name in envs.names() if name.endswith("MinAtar")]
    assert [game.observation_space.dtype for game in games] == [bool] * 5


@pytest.mark.parametrize(
    ("name", "params", "limit"),
    [
        ("UmbrellaChain-bsuite", {"chain_length": 150}, 150),
        ("UmbrellaChain-bsuite", {"chain_length": 150, "max_episode_steps": 20}, 20),
        ("MemoryChain-bsuite", {"memory_length": 1000}, 1001),
        ("DiscountingChain-bsuite", {"reward_timestep": [1, 2, 3, 4, 200]}, 200),
    ],
)
def test_the_limit_lets_a_longer_chain_pay(name, params, limit):
    assert envs.make(name, **params).max_episode_steps == limit


def test_a_limit_of_the_users_stays():
    env = envs.make("MemoryChain-bsuite", max_episode_steps=10)
    assert env.replace(memory_length=50).max_episode_steps == 10


def test_a_changed_array_parameter_can_be_indexed_in_a_closure():
    env = envs.make("DiscountingChain-bsuite", reward_timestep=[9, 1, 3, 4, 200])
    assert jax.jit(lambda action: env.step(KEY, env.reset(KEY)[1], action)[2])(1) == 1


def test_an_observed_horizon_terminates_and_an_unlucky_respawn_does_not():
    bandit = envs.make("BernoulliBandit-misc", max_episode_steps=1)
    assert bandit.step(KEY, bandit.reset(KEY)[1], 0)[3]
    maze = envs.make("MetaMaze-misc")
    state = maze.reset(KEY)[1]
    state = state.replace(pos=state.goal - maze.unwrapped.directions[0])
    step = jax.jit(jax.vmap(lambda key: maze.step(key, state, jnp.int32(0))[3:]))
    terminated, truncated = step(jax.random.split(KEY, 1000))
    assert not terminated.any()
    assert 0 < truncated.sum() < 50


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("Acrobot-v1", {"link_length_2": 2.0}, "never reads link_length_2"),
        ("Asterix-MinAtar", {"shot_cool_down": 1}, "never reads"),
        ("DiscountingChain-bsuite", {"reward_timestep": [1, 2.7, 3, 4, 5]}, "whole numbers"),
        ("DiscountingChain-bsuite", {"mapping_seed": 5}, "below 5"),
        ("Reacher-misc", {"num_joints": 3}, "two joints"),
        ("MetaMaze-misc", {"maze_size": 7}, "inside a wall"),
        ("brax/halfcheetah", {"backend": "spring", "mass_scale": 2}, "less than it says"),
    ],
)
def test_a_parameter_that_would_not_do_what_it_says_is_refused(name, params, message):
    with pytest.raises(ConfigError, match=message):
        envs.make(name, **params)


class Echo(gymnasium.Env):
    """Pays its action, which must be valid, and ends after two steps."""

    observation_space = spaces.Dict(
        inner=spaces.Dict(pair=spaces.Tuple([spaces.Discrete(3), spaces.MultiDiscrete([[2, 2]])]))
    )

    def __init__(self, action_space=None, lock=None):
        self.action_space = action_space or spaces.Box(-1, 1, (1,))

    def observe(self):
        return {"inner": collections.OrderedDict(pair=[self.time, np.zeros((1, 2), int)])}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        return self.observe(), float(action[0]), self.time == 2, False, {}


@pytest.mark.parametrize(
    ("space", "action", "taken"),
    [
        (spaces.Box(-0.1, 0.1, (1,), np.float64), 0.1, 0.1),
        (spaces.Box(-2, 2, (1,), np.int64), -1.9, -2),
        (spaces.Box(0, 9, (1,), np.uint8), 3.6, 4),
        (spaces.Box(0, 9, (1,), np.uint8), -3.0, 0),
    ],
)
def test_actions_reach_gymnasium_rounded_and_within_bounds(space, action, taken):
    env = envs.from_gymnasium(lambda count: SyncVectorEnv([lambda: Echo(space)] * count))
    assert env.action_space.dtype.kind == space.dtype.kind
    assert jaxrl.evaluate(lambda obs: [action], env, episodes=1) == pytest.approx(2 * taken)


@pytest.mark.parametrize("wrap", [lambda vector: vector, DictInfoToList])
def test_a_final_observation_may_come_in_any_container(wrap):
    def make(count):
        return wrap(SyncVectorEnv([Echo] * count, autoreset_mode=AutoresetMode.SAME_STEP))

    data = collect("random", envs.from_gymnasium(make), steps=4)
    assert data.next_obs["inner"]["pair"][0].tolist() == [1, 2, 1, 2]


def test_gymnasiums_limits(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Echo-v0", Echo, max_episode_steps=7)
    spec.disable_env_checker = True
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert envs.make("gymnasium/Echo-v0", lock=threading.Lock()).max_episode_steps == 7
    pendulum = envs.make("gymnasium/Pendulum-v1", max_episode_steps=-1)
    simulators = pendulum.open(1, [0])
    assert not any(simulators.step(np.zeros((1, 1))).truncated for _ in range(201))
    endless = gymnasium.make_vec("Echo-v0", 1, "sync", max_episode_steps=-1)
    assert envs.from_gymnasium(endless).max_episode_steps is None


def test_a_vector_env_that_cannot_be_reused_is_not_borrowed():
    vector = AsyncVectorEnv.__new__(AsyncVectorEnv)  # with no processes
    vector.shared_memory, vector.closed = False, True
    with pytest.raises(ConfigError, match="a function from a count"):
        envs.from_gymnasium(vector)


def stored(path, form, space, obs, steps):
    storage = MinariStorage.new(path / "data", space, spaces.Discrete(2), data_format=form)
    ends = {"terminations": np.arange(steps) == steps - 1, "truncations": np.zeros(steps, bool)}
    buffer = EpisodeBuffer(
        observations=obs, actions=np.zeros(steps, int), rewards=np.ones(steps), **ends
    )
    storage.update_episodes([buffer])
    return load(path)


@pytest.mark.parametrize("form", ["arrow", "parquet"])
def test_a_long_episode_of_minari_is_read_whole(tmp_path, form, monkeypatch):
    in_order = functools.partial(dataset.write_dataset, use_threads=False)
    monkeypatch.setattr(dataset, "write_dataset", in_order)
    obs = np.arange(40_001, dtype=np.float32)[:, None]
    data = stored(tmp_path, form, spaces.Box(0, 1e5, (1,)), obs, 40_000)
    assert identical([data.obs, data.next_obs], [obs[:-1], obs[1:]])
    assert (data.episode_returns.tolist(), data.terminated[-1]) == ([40_000], True)


def test_blocks_that_minari_may_have_shuffled_are_refused(tmp_path):
    stored(tmp_path, "parquet", spaces.Box(0, 1, (1,)), np.zeros((3, 1), np.float32), 2)
    (file,) = tmp_path.rglob("*.parquet")
    table, rows = parquet.read_table(file), [0] * 70_000 + [1, 2]  # steps, the last, and padding
    parquet.write_table(table.take(rows), file)
    with pytest.raises(ConfigError, match="may have stored its parts out of order"):
        load(tmp_path)
    (file.parent / "metadata.json").write_text('{"total_steps": 40001}')
    parquet.write_table(table.take(np.roll(rows[30_000:], 2**15)), file)
    with pytest.raises(ConfigError, match="may have stored its parts out of order"):
        load(tmp_path)


@pytest.mark.parametrize("form", ["hdf5", "arrow"])
def test_what_is_left_out_of_minaris_observations_is_named(tmp_path, form):
    space = spaces.Dict(Text=spaces.MultiBinary([2, 2]), gear=spaces.Text(4))
    obs = {"Text": np.ones((3, 2, 2), np.int8), "gear": ["low", "mid", "top"]}
    data = stored(tmp_path, form, space, obs, 2)
    assert data.obs["Text"].shape == (2, 2, 2)
    assert [note for note in data.notes if note.endswith("unusable: gear.")]


def walk(obs):
    return Dataset.from_arrays(obs, np.zeros(3, int), np.ones(3), terminated=np.arange(3) == 2)


def test_an_export_to_minari_takes_a_relative_path_and_only_an_id_it_can_list(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "sets"))
    data = walk(np.eye(3))
    for path in "walk-v0", "sets/lab/walk-v0":
        data.save(path, format="minari")
        assert identical(load(path).obs, data.obs)
    for folder in "a", "my runs", "data":
        with pytest.raises(ConfigError, match="no Minari id"):
            data.save(f"sets/{folder}/walk-v0", format="minari")
    assert list(minari.list_local_datasets()) == ["lab/walk-v0"]


def test_bounds_of_64_bits_do_not_overflow():
    box = space_json.from_json(space_json.to_json(jaxrl.Box(shape=(1,), dtype=np.int64)))
    assert box.low < -9e18 < 9e18 < box.high


@pytest.mark.parametrize("name", ["a\\b", "gs:"])
def test_a_folder_that_orbax_would_misread_is_refused(tmp_path, name):
    with pytest.raises(ConfigError, match="Orbax cannot use"):
        jaxrl.train(Fixed(), envs.probes.Constant(), steps=4, out=tmp_path / name / "run")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("where", ["env", "params"])
@pytest.mark.parametrize("falls_at", [9, 4])
def test_gymnaxs_older_interface_keeps_its_limit_apart_from_failure(where, falls_at):
    from gymnax.environments import environment
    from gymnax.environments import spaces as gymnax_spaces

    class Older(environment.Environment):
        def reset_env(self, key, params):
            return jnp.zeros(1), environment.EnvState(time=0)

        def step_env(self, key, state, action, params):
            state = environment.EnvState(time=state.time + 1)
            info = {"discount": self.discount(state, params)}
            return jnp.zeros(1), state, 1.0, self.is_terminal(state, params), info

        def is_terminal(self, state, params):
            limit = (self if where == "env" else params).max_steps_in_episode
            return (state.time >= limit) | (state.time == falls_at)

        def action_space(self, params):
            return gymnax_spaces.Discrete(2)

        def observation_space(self, params):
            return gymnax_spaces.Box(0, 1, (1,))

    older, params = Older(), environment.EnvParams(4 if where == "params" else 1)
    if where == "env":
        older.max_steps_in_episode = 4
    env = envs.from_gymnax(older, params)
    state, flags = env.reset(KEY)[1], []
    for _ in range(4):
        _, state, _, *ends = env.step(KEY, state, 0)
        flags.append(tuple(map(bool, ends)))
    assert env.max_episode_steps == 4
    assert flags[:3] == [(False, False)] * 3
    assert flags[3][0] == (falls_at == 4)
    assert any(flags[3])
