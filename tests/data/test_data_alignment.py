"""No key that bears on alignment, endings or valid rows is ignored: it is read, or refused."""

import data_writers as write
import jax
import numpy as np
import pytest
from data_writers import Episode, frame, joined, npz, rows_of, steps_of, without
from helpers import ROOT, identical

import jaxrl
from jaxrl import Box, ConfigError, Discrete
from jaxrl._data.dataset import fitted
from jaxrl._data.formats.layouts import LAYOUTS
from jaxrl._describe.description import describe
from jaxrl._loading import stored_data
from jaxrl._storage import provenance
from jaxrl._storage.folder import Folder
from jaxrl.data import load

#: By writer: the layout that it has, and the one argument that it may need.
WRITERS = {name: (name, {}) for name in LAYOUTS if name != "steps"} | {
    "rlds_episodes": ("rlds", {}),
    "shuffled_table": ("steps", {}),
    "not_done": ("steps", {"columns": {"valid": "size"}}),
    "time_by_env": ("steps", {"env_axis": 1}),
    "env_by_time": ("steps", {"env_axis": 0}),
    "padded_episodes": ("steps", {"env_axis": 0, "columns": {"valid": "mask"}}),
}
TWO_ENVS = "sb3", "time_by_env", "env_by_time"
NO_FINAL_OBSERVATIONS = {"d4rl", "d3rlpy1", "d3rlpy2", "tensorforce", "stable_baselines"}
NO_FINAL_OBSERVATIONS |= {"reagent", "lerobot"}
EPISODES = write.random_episodes(np.random.default_rng(0))
STEPS = steps_of(EPISODES)
PLAIN = without(STEPS, "episode", "step", "done")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log"


def assert_holds(data, episodes, has_finals=True):
    steps = steps_of(episodes)
    kept = ~steps["truncated"] | has_finals
    (obs,), (next_obs,) = map(jax.tree.leaves, (data.obs, data.next_obs))
    for name, found in {"obs": obs, "action": data.action, "reward": data.reward}.items():
        np.testing.assert_allclose(found, steps[name][kept], rtol=1e-6)
    np.testing.assert_array_equal(data.terminated, steps["terminated"][kept])
    goes_on = ~data.terminated
    np.testing.assert_allclose(next_obs[goes_on], steps["next_obs"][kept][goes_on], rtol=1e-6)
    assert data.truncated.sum() == steps["truncated"].sum()
    np.testing.assert_allclose(data.episode_returns, [x.reward.sum() for x in episodes], atol=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", WRITERS)
def test_random_episodes_come_back_from_every_layout(name, tmp_path):
    layout, options = WRITERS[name]
    for seed in range(8):
        episodes = write.random_episodes(rng := np.random.default_rng(seed))
        if name in TWO_ENVS:
            episodes += [x._replace(obs=x.obs + 1) for x in episodes[::-1]]
        data = load(getattr(write, name)(tmp_path / str(seed), episodes, rng), **options)
        assert_holds(data, episodes, name not in NO_FINAL_OBSERVATIONS)
        assert data._origin.format.startswith(LAYOUTS[layout].title)


def test_the_manual_has_a_row_for_each_layout():
    page = (ROOT / "docs" / "offline-data.md").read_text()
    assert [name for name in LAYOUTS if f"\n| `{name}`" not in page] == []


@pytest.mark.parametrize(
    ("alignment", "layout"), [("sar", "rlds"), ("rsa", "dreamerv3"), ("ars", "dreamerv2")]
)
def test_where_no_dummy_shows_the_alignment_the_user_chooses(path, alignment, layout):
    rows = without(joined([rows_of(each, alignment) for each in EPISODES]), "discount")
    assert_holds(load(npz(path, rows)), EPISODES)
    rows["action"][rows["is_first" if alignment == "ars" else "is_last"]] = 0.5
    with pytest.raises(ConfigError, match=f"layout='{layout}' if .*, or layout='steps' if"):
        load(npz(path, rows))
    assert_holds(load(path, layout=layout), EPISODES)
    assert load(path, layout="steps").action[0].tolist() == rows["action"][0].tolist()


def test_sparse_rewards_can_fit_two_alignments(path):
    sparse = [x._replace(reward=np.float32(np.arange(len(x.reward)) == 1)) for x in EPISODES]
    rows = joined([rows_of(each, "sar") for each in sparse])
    assert_holds(load(npz(path, rows)), sparse)  # DreamerV3 has no discount
    with pytest.raises(ConfigError, match=r"'rlds' if .*, or layout='dreamerv3' if [^,]*\.$"):
        load(npz(path, without(rows, "discount")))


def test_a_robot_that_starts_at_rest_is_not_taken_for_dreamers():
    rows = rows_of(EPISODES[0], "ars")  # to RLDS, with values that mean nothing in its last row
    with pytest.raises(ConfigError, match="layout='rlds' if"):
        load(frame(rows))


def test_a_first_choice_of_0_is_no_dummy(path):
    arrays = {"obs": np.arange(4.0), "action": [0, 1, 1, 0], "reward": [0, 0, 0, 1.0]}
    with pytest.raises(ConfigError, match=r"layout='dreamerv2'.*layout='steps'"):
        load(npz(path, arrays | {"discount": [1, 1, 1, 0]}))
    assert load(path, layout="steps").terminated.tolist() == [0, 0, 0, 1]


def test_dreamers_choices_are_numbered_and_its_chunks_may_begin_anywhere(path):
    episode = Episode(np.arange(5.0), np.eye(3)[[2, 0, 1, 1]], np.arange(1.0, 5), True)
    rows = without(rows_of(episode, "rsa"), "discount") | {"stepid": np.arange(5)}
    data = load(npz(path, {key: np.roll(x, 3, axis=0) for key, x in rows.items()}))
    assert (data.action_space, data.action.tolist()) == (Discrete(3), [1, 1, 2])
    assert (data.reward.tolist(), data.terminated.tolist()) == ([3, 4, 1], [0, 1, 0])


@pytest.mark.parametrize(
    ("key", "role"),
    [
        ("mask", "continues"),
        ("alive", "continues"),
        ("bad_masks", "truncated"),
        ("is_valid", "valid"),
        ("step_type", "first"),
        ("hit_time_limit", "truncated"),
        ("episode_done", "terminated"),
        ("final_observation", "next_obs"),
    ],
)
def test_a_column_that_may_bear_on_the_steps_is_not_ignored(path, key, role):
    arrays = without(PLAIN, "next_obs", "truncated") | {key: STEPS["done"]}
    for source in npz(path, arrays), frame(arrays):
        with pytest.raises(ConfigError, match=f"'{key}' may bear.*'{role}': '{key}'.*'unused'"):
            load(source)
        assert load(source, columns={"unused": key}).terminated.sum() == STEPS["terminated"].sum()


@pytest.mark.parametrize("more", [{"ptr": 5}, {"episode_ends": [3, 9]}, {"max_episode_steps": 7}])
def test_nor_is_a_count(path, more):
    with pytest.raises(ConfigError, match=f"'{next(iter(more))}' may bear"):
        load(npz(path, without(PLAIN, "truncated") | more))


def test_other_keys_are(path):
    more = {"pos": STEPS["obs"], "action_mask": STEPS["obs"], "discount": 0.99, "timestep": 0.01}
    assert_holds(load(npz(path, PLAIN | more)), EPISODES)
    more = {"metadata/size": 3, "metadata/terminate_when_unhealthy": True}
    assert_holds(load(write.hdf5(path, PLAIN | more, episodes=9, state="done")), EPISODES)


def test_gyms_mark_of_a_time_limit_is_read_wherever_it_is(path):
    arrays = without(PLAIN, "terminated", "truncated") | {"done": STEPS["done"]}
    infos = np.array([{"TimeLimit.truncated": True} if x else {} for x in STEPS["truncated"]])
    frame(arrays | {"info": infos}).to_csv(path)
    assert_holds(load(path), EPISODES)
    arrays["infos/TimeLimit.truncated"] = STEPS["truncated"]
    assert_holds(load(write.hdf5(path, arrays)), EPISODES)


@pytest.mark.parametrize("flag", ["terminated", "done", "episode"])
def test_a_discount_must_agree_with_the_other_endings(flag):
    arrays = without(PLAIN, "terminated", "truncated") | {flag: STEPS[flag]}
    assert_holds(load(frame(arrays | {"discount": 0.9 * ~STEPS["terminated"]})), EPISODES)
    with pytest.raises(ConfigError, match=r"'discount', row 0, is 0.*'continues': None"):
        load(frame(arrays | {"discount": 0.1 * STEPS["step"]}))


def test_rows_that_were_never_filled_are_noticed_with_no_count(path):
    arrays = write.ring(PLAIN, len(STEPS["done"]) + 2, None)[0]
    with pytest.raises(ConfigError, match=r"never have been filled.*'valid': None"):
        load(npz(path, arrays))
    assert len(load(path, columns={"valid": None})) == len(STEPS["done"]) + 2


def test_where_an_envs_rows_stop_its_episode_is_cut(path):
    obs = np.arange(12.0).reshape(2, 6).T  # [time, env]
    arrays = {"obs": obs, "action": obs / 20, "reward": obs, "done": obs == 1}
    with pytest.raises(ConfigError, match=r"env_axis=1 for \[time, env\], or env_axis=0"):
        load(npz(path, arrays))
    data = load(path, env_axis=1, endings="terminated")
    assert data.obs.ravel().tolist() == [0, 1, 2, 3, 4, 6, 7, 8, 9, 10]
    assert np.flatnonzero(data.terminated).tolist() == [1]


@pytest.mark.parametrize("name", ["vec_env_id", "info.env_id", "info"])
def test_an_envs_id_is_found_under_a_prefix_or_inside_the_info(name):
    ids = np.array([{"env_id": i % 2} if name == "info" else i % 2 for i in range(4)])
    arrays = {"obs": np.array([10, 50, 11, 51]), "action": np.ones(4), "reward": np.ones(4)}
    table = frame(arrays | {"terminated": np.arange(4) > 1, name: ids})
    with pytest.raises(ConfigError, match=f"'{name}', row 1, changes within an episode"):
        load(table)
    assert load(table, columns={"episode": name}).obs.ravel().tolist() == [10, 11, 50, 51]


def test_a_buffer_that_shares_its_observations_has_lost_its_oldest(path):
    obs = np.float32([14, 15, 16, 12, 13])[:, None, None]  # 16 follows the newest step
    arrays = {
        "observations": obs,
        "next_observations": None,
        "actions": obs / 20,
        "rewards": obs[..., 0],
    }
    data = load(npz(path, arrays | {"dones": 0 * obs[..., 0], "pos": 2, "full": True}))
    assert data.obs.ravel().tolist() == [12, 13, 14]


def test_a_plain_npz_is_not_taken_for_ogbenchs(path):
    arrays = write.named(STEPS, observations="obs", actions="action", terminals="done")
    assert load(npz(path, arrays)).terminated.tolist() == STEPS["done"].tolist()


class Arm(jaxrl.envs.probes.Bandit):
    observation_space = Box(shape=STEPS["obs"].shape[1:])


WIDE = Box(0, 4, STEPS["action"].shape[1:])


def test_normalized_actions_get_the_envs_units_once_however_they_meet_it(path, tmp_path):
    write.dreamerv2(path, EPISODES, None)
    load(path).save(tmp_path / "saved.h5")
    env = Arm(action_space=WIDE)
    for data in (
        load(path),
        load(path, action_space=WIDE),
        load(path, observation_space=env.observation_space),
        load(tmp_path / "saved.h5"),
        load(load(path).to_frame()),
    ):
        for action in fitted(data, env).action, jax.jit(lambda x: fitted(x, env).action)(data):
            np.testing.assert_allclose(action, 2 + 2 * STEPS["action"], atol=1e-6)
    assert_holds(
        load(path, normalized_actions=False, action_space=Box(-4, 4, WIDE.shape)), EPISODES
    )


@pytest.mark.parametrize("name", ["rllib", "tianshou"])
def test_where_normalizing_is_a_setting_the_user_says(path, name):
    wide = [x._replace(action=3 * x.action) for x in EPISODES]  # as a Gaussian's, before clipping
    getattr(write, name)(path, wide, np.random.default_rng(0))
    with pytest.raises(ConfigError, match="normalized_actions=True or False"):
        fitted(load(path), Arm(action_space=WIDE))
    clipped = np.clip(3 * STEPS["action"], -1, 1)
    np.testing.assert_allclose(load(path, action_space=Box(-1, 1, WIDE.shape)).action, clipped)
    mapped = load(path, action_space=WIDE, normalized_actions=True)
    np.testing.assert_allclose(mapped.action, 2 + 2 * clipped, atol=1e-6)


@pytest.mark.parametrize("name", ["d3rlpy0", "masks"])
def test_a_run_of_format_2_resumes_on_its_file_as_that_was_read_then(path, name):
    getattr(write, name)(path, EPISODES, None)
    ignored = {"unused": "*"} if name == "masks" else {}
    then = load(path, layout="steps", columns=ignored, endings="by_length")
    stored = provenance.of_data(then)
    stored["loaded_with"] = describe({"path": str(path), "endings": "by_length"})
    record = {"version": 2, "reading": 2, "data": stored, "env": None, "eval_env": None}
    assert identical(stored_data.read(Folder(path), record, None), then)
    with pytest.raises(ConfigError, match="trained on other data"):
        stored_data.read(Folder(path), record | {"version": 3}, None)
