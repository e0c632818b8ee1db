"""Every format gives the same transitions, and a bad file a message that locates the fault."""

import json
import os
import pickle
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import jax
import minari
import numpy as np
import pytest
from gymnasium import spaces
from helpers import ROOT, identical
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from stored_files import STORED

import jaxrl
from jaxrl import Box, ConfigError, Discrete
from jaxrl.data import Dataset, load, normalized_score

# Episode A: three steps, then a time limit. Episode B: two steps, then a termination.
OBS = np.array([[0, 0.5], [1, 0.5], [2, 0.5], [10, 0.5], [11, 0.5]])
NEXT = OBS + np.array([[1, 0]])
ACTION = np.array([[-0.5], [0.25], [0.5], [-1], [1]])
REWARD = np.ones(5)
TERMINAL, TIMEOUT = np.arange(5) == 4, np.arange(5) == 2
D4RL = {
    "observations": OBS,
    "actions": ACTION,
    "rewards": REWARD,
    "terminals": TERMINAL,
    "timeouts": TIMEOUT,
}
PARTS = slice(0, 3), slice(3, 5)


def hdf5(path, arrays, **attributes):
    with h5py.File(path, "w") as file:
        file.update(arrays)
        file.attrs.update(attributes)
    return path


def npz(path, arrays):
    with path.open("wb") as file:
        np.savez_compressed(file, **arrays)
    return path


def minari_folder(path, form, observation_space=None, observe=lambda x: x, repeats=1):
    observation_space = observation_space or spaces.Box(-np.inf, np.inf, (2,), np.float64)
    path.mkdir(parents=True)
    storage = MinariStorage.new(path / "data", observation_space, spaces.Box(-1, 1), None, form)
    storage.update_episodes(
        EpisodeBuffer(
            observations=observe(np.vstack([OBS[part], NEXT[part][-1]]) + 100 * repeat),
            actions=np.float32(ACTION[part]),
            rewards=REWARD[part],
            terminations=TERMINAL[part],
            truncations=TIMEOUT[part],
        )
        for repeat in range(repeats)
        for part in PARTS
    )
    storage.update_metadata({"ref_min_score": -10, "ref_max_score": 90})
    return path


def old_minari(path):
    folder = minari_folder(path, "hdf5") / "data"
    with h5py.File(folder / "main_data.hdf5", "a") as file:
        file.attrs.update(json.loads((folder / "metadata.json").read_text()))
    (folder / "metadata.json").unlink()
    return path


def d3rlpy_2(path):
    arrays = {"columns": ["observations", "actions", "rewards", "terminated"], "num_episodes": 2}
    for i, part in enumerate(PARTS):
        arrays |= {
            f"observations_{i}": OBS[part],
            f"actions_{i}": ACTION[part],
            f"rewards_{i}": REWARD[part, None],
            f"terminated_{i}": TERMINAL[part][-1],
        }
    return hdf5(path, arrays)


NEORL = {
    "obs": OBS,
    "next_obs": NEXT,
    "action": ACTION,
    "reward": REWARD[:, None],
    "done": TERMINAL,
}
WITH_SUCCESSORS = {
    "d4rl": lambda p: hdf5(p, D4RL | {"next_observations": NEXT}),
    "d4rl-no-timeouts": lambda p: hdf5(
        p, {k: v for k, v in D4RL.items() if k != "timeouts"} | {"next_observations": NEXT}
    ),
    "neorl-1": lambda p: npz(p, NEORL | {"index": np.array([3.0])}),
    "neorl-2": lambda p: npz(p, NEORL | {"truncated": TIMEOUT}),
    "minari-hdf5": lambda p: minari_folder(p, "hdf5"),
    "minari-file": lambda p: minari_folder(p, "hdf5") / "data" / "main_data.hdf5",
    "minari-old": old_minari,
    "minari-arrow": lambda p: minari_folder(p, "arrow"),
    "minari-parquet": lambda p: minari_folder(p, "parquet"),
}
WITHOUT = {
    "d4rl": lambda p: hdf5(p, D4RL | {"metadata/weight": np.ones((7, 7)), "infos/qpos": OBS}),
    "d4rl-npz": lambda p: npz(p, D4RL),
    "d4rl-columns": lambda p: hdf5(
        p, D4RL | {k: np.float32(D4RL[k])[:, None] for k in ("rewards", "terminals", "timeouts")}
    ),
    "d3rlpy-1": lambda p: hdf5(
        p,
        {k: v for k, v in D4RL.items() if k != "timeouts"}
        | {"terminals": [0.0, 0, 0, 1, 1], "episode_terminals": 1.0 * (TERMINAL | TIMEOUT)}
        | {"discrete_action": False, "version": "1.0"},
    ),
    "d3rlpy-2": d3rlpy_2,
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log-v0"  # no suffix: the content tells the format


@pytest.mark.parametrize("name", WITH_SUCCESSORS)
def test_with_next_observations_every_row_is_a_transition(name, path):
    data = load(WITH_SUCCESSORS[name](path))
    assert identical((data.obs, data.next_obs, data.action), (OBS, NEXT, ACTION))
    assert (1 - data.terminated).tolist() == [1, 1, 1, 1, 0]
    assert data.truncated.tolist() == [0, 0, 1, 0, 0]
    assert data.episode_returns.tolist() == [3, 2]
    assert data.obs.dtype == data.action.dtype == data.reward.dtype == np.float32


@pytest.mark.parametrize("name", WITHOUT)
def test_without_them_a_time_limits_row_is_dropped(name, path):
    data = load(WITHOUT[name](path))
    assert data.obs[:, 0].tolist() == [0, 1, 10, 11]
    assert data.next_obs[:3, 0].tolist() == [1, 2, 11]
    assert (1 - data.terminated).tolist() == [1, 1, 1, 0]
    assert data.truncated.tolist() == [0, 1, 0, 0]
    assert data.episode_returns.tolist() == [3, 2]


def test_an_unflagged_last_episode_is_truncated(path):
    data = load(hdf5(path, D4RL | {"terminals": np.zeros(5)}))
    assert (data.obs[:, 0].tolist(), data.truncated.tolist()) == ([0, 1, 10], [0, 1, 1])
    assert data.episode_returns.tolist() == [3, 2]


def test_antmaze_terminals_end_no_episode(path):
    steps = np.arange(20)
    at_goal = np.isin(steps, [4, 5, 6, 15, 16])
    arrays = {"observations": steps % 10, "actions": steps / 20, "rewards": 1.0 * at_goal}
    arrays |= {"terminals": at_goal, "timeouts": steps % 10 == 9}
    data = load(hdf5(path, arrays))
    assert (data.episode_returns.tolist(), data.terminated.sum(), len(data)) == ([3, 2], 5, 18)
    assert data.next_obs[4] == 5
    assert len(load(path, terminals_reset=True).episode_returns) == 7

    resets = np.where(np.roll(at_goal, 1), 100 * steps, steps % 10)  # episodes of one step
    assert len(load(hdf5(path, arrays | {"observations": resets})).episode_returns) == 7


def test_unexplained_endings_are_guessed_aloud_and_can_be_set(path):
    starts = np.isin(np.arange(8), [0, 3, 5])
    arrays = {"obs": np.arange(8.0), "actions": np.arange(8)[:, None] % 2, "rewards": np.ones(8)}
    npz(path, arrays | {"episode_starts": starts, "episode_returns": [3, 2, 3]})
    with pytest.warns(UserWarning, match="2 of 3 steps for time limits, and 1 for term.*endings="):
        data = load(path)
    assert (data.obs[data.terminated].tolist(), len(data)) == ([[4]], 6)
    assert (data.action_space, data.action.shape) == (Discrete(2), (6,))
    assert load(path, endings="terminated").terminated.sum() == 3
    assert load(path, endings="truncated").terminated.sum() == 0
    assert load(path, max_episode_steps=4).terminated.sum() == 3


def test_an_unmarked_limit_can_be_given(path):
    hdf5(path, {k: v for k, v in D4RL.items() if k != "timeouts"})
    assert "max_episode_steps" in " ".join(load(path).notes)
    assert load(path, max_episode_steps=3).episode_returns.tolist() == [3, 2]


def test_unusual_keys_can_be_mapped(path):
    hdf5(path, {"sensors/x": OBS[:, 0], "sensors/y": OBS[:, 1], "u": ACTION, "over": TERMINAL})
    with pytest.raises(ConfigError, match=r"nothing is named like the obs.*'sensors'.*columns="):
        load(path)
    columns = {"obs": ["sensors/x", "sensors/y"], "action": "u", "terminated": "over"}
    data = load(path, columns=columns | {"reward": None})
    assert identical((data.obs, data.action, data.reward), (OBS, ACTION, np.zeros(5)))


def test_minari_by_id_sorts_episodes_by_number_and_has_references(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    minari_folder(tmp_path / "lab" / "walk-v1", "hdf5", repeats=6)
    data = load("lab/walk-v1")
    assert (np.diff(data.obs[:, 0]) > 0).all()
    assert (len(data), data.action_space) == (30, Box(-1, 1, (1,)))
    assert normalized_score(40, data) == 50
    with pytest.raises(ConfigError, match="minari download lab/walk-v2"):
        load("lab/walk-v2")


@pytest.mark.parametrize("form", ["hdf5", "arrow"])
def test_minari_dicts_pictures_and_text(path, form):
    space = spaces.Dict(
        image=spaces.Box(0, 255, (32, 32, 3), np.uint8),
        mission=spaces.Text(9),
        pair=spaces.Tuple([spaces.Discrete(20), spaces.Box(0, 1)]),
    )

    def observe(x):
        image = np.broadcast_to(np.uint8(10 * x[:, :1, None, None]), (len(x), 32, 32, 3)).copy()
        pair = np.int64(x[:, 0]), np.float32(x[:, 1:])
        return {"image": image, "mission": ["go"] * len(x), "pair": pair}

    data = load(minari_folder(path, form, space, observe))
    assert set(data.obs) == {"image", "pair"}
    assert data.next_obs["pair"][0].tolist() == [1, 2, 3, 11, 12]
    assert data.obs["image"].dtype == np.uint8
    np.testing.assert_allclose(data.obs["image"][:, 5, 5, 0], 10 * OBS[:, 0], atol=2)  # JPEG


def example():
    def observe(x):
        return {"a/b": np.uint8(x), "pair": (x[:, :1], np.int32(x[:, 0]))}

    return Dataset.from_arrays(
        observe(OBS),
        ACTION,
        REWARD,
        observe(NEXT),
        TERMINAL,
        TIMEOUT,
        observation_space={
            "a/b": Box(0, 255, (2,), np.uint8),
            "pair": (Box(0, 20, (1,)), Discrete(13)),
        },
        action_space=Box(-2, 2, (1,)),
        reference_scores=(-10, 90),
    )


def test_saving_keeps_everything(path):
    data = example()
    data.save(path)
    again = load(path)
    assert jax.tree.structure(again) == jax.tree.structure(data)
    assert identical((again.obs, again.next_obs), (data.obs, data.next_obs))
    for name in "action", "reward", "terminated", "truncated", "episode_returns":
        assert identical(getattr(again, name), getattr(data, name))
    assert (again.observation_space, again.action_space) == (
        data.observation_space,
        data.action_space,
    )
    assert again.reference_scores == (-10, 90)
    assert load(path, action_space=Box(-1, 1, (1,))).action_space == Box(-1, 1, (1,))


def test_format_version_1_opens():
    data = load(STORED / "dataset-1.h5")
    assert identical((data.obs["pair"][0], data.next_obs["a/b"]), (OBS[:, :1], np.uint8(NEXT)))
    assert identical((data.action, data.terminated, data.truncated), (ACTION, TERMINAL, TIMEOUT))
    assert (data.episode_returns.tolist(), data.action_space) == ([3, 2], Box(-2, 2, (1,)))


def test_a_newer_format_is_refused_and_a_failed_save_loses_nothing(path, monkeypatch):
    example().save(path)
    with monkeypatch.context() as patch:
        patch.setattr(h5py.Group, "create_dataset", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            example().save(path)
    assert (len(load(path)), os.listdir(path.parent)) == (5, [path.name])
    with h5py.File(path, "a") as file:
        file.attrs["version"] = 4
    with pytest.raises(ConfigError, match=r"version 4.*Upgrade"):
        load(path)


def test_format_version_3_keeps_its_columns_and_that_its_actions_are_normalized():
    data = load(STORED / "dataset-3.h5", action_space=Box(0, 4, (1,)))
    assert data.action.ravel().tolist() == [1, 2.5, 3]
    assert data.obs.tolist() == [[0, 0, 1], [1, 1, 0], [2, 0, 1]]
    assert data._origin.columns == (("obs.x", (), ()), ("obs.mode", (), ("heat", "idle")))


@pytest.mark.parametrize("other", [npz, hdf5, lambda p, _: p.write_text("obs,action\n")])
def test_saving_leaves_a_file_that_is_not_ours(path, other):
    other(path, D4RL)
    before = path.read_bytes()
    with pytest.raises(ConfigError, match="exists, and is no data set of jaxrl's"):
        example().save(path)
    with pytest.raises(ConfigError, match="exists, and is no policy of jaxrl's"):
        jaxrl.load_policy(STORED / "policy-1.npz").save(path)
    assert path.read_bytes() == before


def test_saving_keeps_a_files_permissions_and_links(path):
    path.touch()
    path.chmod(0o640)
    (link := path.with_name("latest")).symlink_to(path)
    example().save(link)
    assert (path.stat().st_mode & 0o777, link.is_symlink(), len(load(path))) == (0o640, True, 5)


FULL_DISK = """
import os, resource, minari, numpy as np, jaxrl
x = np.random.default_rng(0).random((5000, 8))
data = jaxrl.data.Dataset.from_arrays(x, x, x[:, 0], truncated=x[:, 0] < 0.01)
for limit in 0, 3000, 100_000, 300_000:
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    for form in "jaxrl", "minari":
        try:
            data.save("disk/walk-v0", format=form)
        except OSError:
            print(os.listdir("disk"))
"""


def test_a_full_disk_is_an_error_that_leaves_nothing(python, tmp_path):
    (tmp_path / "disk").mkdir()
    assert python("-B", "-c", FULL_DISK).stdout.split() == ["[]"] * 8


@pytest.mark.parametrize("form", ["hdf5", "arrow"])
def test_a_minari_episode_with_no_final_observation(path, form):
    def lacking(last):
        return lambda x: x[:-1] if x[-1, 0] == last else x

    data = load(minari_folder(path / "a", form, observe=lacking(12)))
    assert identical((data.obs, data.terminated, data.next_obs[:4]), (OBS, TERMINAL, NEXT[:4]))
    with pytest.raises(ConfigError, match=r"0: it lacks the final observation.*'next_obs': None"):
        load(minari_folder(path / "b", form, observe=lacking(3)))
    data = load(path / "b", columns={"next_obs": None})
    assert (data.obs[:, 0].tolist(), data.episode_returns.tolist()) == ([0, 1, 10, 11], [3, 2])


def test_minari_reads_an_export(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    arrays = {"x": OBS}, ACTION, REWARD, {"x": NEXT}, TERMINAL, TIMEOUT
    data = Dataset.from_arrays(*arrays, info={"cost": OBS[:, 0], "place": NEXT})
    data.save(tmp_path / "lab" / "walk-v0", format="minari")
    theirs = minari.load_dataset("lab/walk-v0")
    assert (theirs.id, theirs.total_episodes, theirs.total_steps) == ("lab/walk-v0", 2, 5)
    assert theirs[0].observations["x"][:, 0].tolist() == [0, 1, 2, 3]
    assert (theirs[0].truncations.tolist(), theirs[1].terminations.tolist()) == ([0, 0, 1], [0, 1])
    assert theirs[1].infos["cost"].tolist() == [0, 10, 11]  # The first is the reset's.
    again = load("lab/walk-v0")
    assert identical((again.next_obs, again.info), (data.next_obs, data.info))
    with pytest.raises(ConfigError, match="exists"):
        data.save(tmp_path / "lab" / "walk-v0", format="minari")


def test_normalized_scores():
    assert normalized_score(40, (-10, 90)) == 50
    for name in "hopper", "hopper-medium-v2", "gymnasium/Hopper-v5":
        assert normalized_score([-20.272305, 3234.3], name) == pytest.approx([0, 100])
    assert normalized_score(0.5, "gymnasium/AntMaze_UMaze-v4") == 50
    for missing in "brax/hopper", None, Dataset.from_arrays(OBS, ACTION, REWARD):
        with pytest.raises(ConfigError, match="no reference returns"):
            normalized_score(1, missing)


def spoiled(values, row, value):
    values = np.array(values, float)
    values[row] = value
    return values


@pytest.mark.parametrize("write", [hdf5, npz])
@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"observations": spoiled(OBS, 3, np.nan)}, {}, "'observations', row 3, holds nan"),
        ({"rewards": spoiled(REWARD, 1, np.inf)}, {}, "'rewards', row 1, holds inf"),
        ({"actions": spoiled(ACTION, 2, 1e300)}, {}, "'actions', row 2, .*not a finite float32"),
        ({"timeouts": spoiled(TIMEOUT, 1, 0.5)}, {}, "'timeouts', row 1, .*neither 0 nor 1"),
        ({"rewards": REWARD[:4]}, {}, "'rewards' has 4 rows, but 'observations' has 5, so row 4"),
        ({"rewards": OBS}, {}, "'rewards' has shape"),
        ({"next_observations": OBS[:, :1]}, {}, "'next_observations' has rows of shape"),
        ({"actions": np.array([b"left"] * 5)}, {}, "'actions' must hold a row of numbers"),
        ({k: v[:0] for k, v in D4RL.items()}, {}, "holds no steps"),
        ({}, {"action_space": Box(-0.6, 0.6, (1,))}, "'actions', row 3, holds -1.0, .*far outside"),
        ({}, {"action_space": Discrete(2)}, "'actions', row 0, holds -0.5"),
        ({}, {"observation_space": Box(shape=(3,))}, r"shape \(2,\), but .* \(3,\)"),
    ],
)
def test_bad_values_are_located(path, write, change, options, message):
    with pytest.raises(ConfigError, match=f"{path.name}: .*{message}"):
        load(write(path, D4RL | change), **options)


def test_a_fault_in_an_episode_is_located(path):
    with h5py.File(minari_folder(path, "hdf5") / "data" / "main_data.hdf5", "a") as file:
        file["episode_1/rewards"][1] = np.nan
    with pytest.raises(ConfigError, match="'rewards' of episode_1, row 1"):
        load(path)


def test_a_misfit_with_the_env_names_the_files_own_row(path):
    data = load(hdf5(path, D4RL | {"actions": spoiled(ACTION, 4, 9)}))  # row 2 is dropped

    class Plane(jaxrl.envs.probes.Bandit):
        observation_space = Box(shape=(2,))

        def reset(self, key):
            return np.zeros(2), ()

        def step(self, key, state, action):
            return np.zeros(2), state, 0.0, True, False

    with pytest.raises(ConfigError, match=r"log-v0: 'actions', row 4, holds 9.*Plane has, -1 to 1"):
        jaxrl.train(jaxrl.agents.BC(), Plane(action_space=Box(-1, 1, (1,))), data=data, steps=1)
    with pytest.raises(ConfigError, match=r"'observations' has rows of shape \(2,\), but Bandit"):
        jaxrl.train(jaxrl.agents.BC(), jaxrl.envs.probes.Bandit(), data=data, steps=1)


@pytest.mark.parametrize("name", ["d4rl", "d4rl-npz", "d3rlpy-2", "stored"])
@pytest.mark.parametrize("share", [0, 0.002, 0.5, 0.98])
def test_a_file_that_is_cut_off_is_named(path, name, share):
    WITHOUT.get(name, example().save)(path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(ConfigError, match="log-v0: "):
        load(path)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("unpickled",)


def test_nothing_is_unpickled(path):
    npz(path, D4RL | {"observations": np.array([Trap()] * 5)})
    with pytest.raises(ConfigError, match="'observations' holds pickled objects"):
        load(path)
    assert len(load(npz(path, D4RL | {"infos": np.array([Trap()] * 5)}))) == 4
    path.write_bytes(pickle.dumps(Trap()))
    with pytest.raises(ConfigError, match="a pickle"):
        load(path)


def test_a_file_too_large_for_memory_is_refused_unread(path):
    with h5py.File(hdf5(path, {k: v for k, v in D4RL.items() if k != "observations"}), "a") as file:
        file.create_dataset("observations", (10**12, 100), "f4", chunks=(10, 100))
    with pytest.raises(ConfigError, match=r"declares 372,529.0 GiB"):
        load(path)

    npz(path, {k: v for k, v in D4RL.items() if k != "observations"})
    with zipfile.ZipFile(path, "a") as file, file.open("observations.npy", "w") as member:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**12, 100)}
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(ConfigError, match=r"declares 372,529.0 GiB"):
        load(path)


def test_loading_takes_under_three_times_the_files_size(path):
    count, random = 200_000, np.random.default_rng(0).random
    arrays = {"observations": random((count, 11), "f4"), "actions": random((count, 3), "f4")}
    arrays |= {"rewards": random(count, "f4"), "terminals": random(count) < 0.002}
    hdf5(path, arrays | {"timeouts": np.arange(count) % 1000 == 999})
    tracemalloc.start()
    try:
        load(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * path.stat().st_size


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"endings": "truncate"}, "Did you mean 'truncated'"),
        ({"columns": {"rewards": "r"}}, "Did you mean 'reward'"),
        ({"columns": {"reward": "rewardz"}}, "Did you mean 'rewards'"),
        ({"decimal": ";"}, "decimal"),
        ({"max_episode_steps": 0}, "max_episode_steps"),
        ({"reference_scores": (5, 5)}, "low < high"),
        ({"action_space": spaces.Discrete(2)}, "jaxrl Box or Discrete"),
    ],
)
def test_bad_options(path, options, message):
    with pytest.raises(ConfigError, match=message):
        load(hdf5(path, D4RL), **options)


REAL = Path(os.environ.get("JAXRL_TEST_DATA", ROOT.parent / "shared" / "data"))


@pytest.mark.filterwarnings("ignore:.*does not say why")
@pytest.mark.parametrize(
    ("name", "episodes", "transitions", "terminations", "mean"),
    [
        ("d3rlpy/pendulum_random_v1.1.0.h5", 500, 99_000, 0, -1223.6),
        ("d3rlpy/pendulum_v1.1.0.h5", 500, 99_000, 0, -180.5),
        ("d3rlpy/cartpole_random_v1.1.0.h5", 4512, 99_998, 4511, 22.2),
        ("minari/door/human-v2", 25, 6729, 0, 802.8),
        ("stable-baselines/expert_cartpole.npz", 100, 49_428, 1, 495.3),
        ("coach/acrobot_dataset.csv", 30, 9804, 17, -326.2),
    ],
)
def test_files_made_by_others(name, episodes, transitions, terminations, mean):
    if not (REAL / name).exists():
        pytest.skip("set JAXRL_TEST_DATA to a folder with these files")
    data = load(REAL / name)
    counts = len(data.episode_returns), len(data), data.terminated.sum()
    assert counts == (episodes, transitions, terminations)
    assert data.episode_returns.mean() == pytest.approx(mean, abs=0.05)


@pytest.mark.full
@pytest.mark.skipif(not (REAL / "minari").exists(), reason="set JAXRL_TEST_DATA")
def test_iql_trains_on_the_door_demonstrations():
    run = jaxrl.train(jaxrl.agents.IQL(), data=load(REAL / "minari/door/human-v2"), steps=1000)
    assert all(np.isfinite(values).all() for values in run.metrics.values())
    for name in "actor_loss", "critic_loss", "action_error", "held_out_action_error":
        assert run.metrics[name][-10:].mean() < run.metrics[name][0] / 2


def test_inferred_bounds_are_those_of_every_chunk():
    action = np.full((200_000, 2), 0.5, np.float32)
    action[[0, -1]] = [[-1, 4], [3, -2]]
    zeros = np.zeros(len(action))
    space = jaxrl.data.Dataset.from_arrays(zeros, action, zeros, zeros).action_space
    assert (space.low.tolist(), space.high.tolist()) == ([-1, -2], [3, 4])
