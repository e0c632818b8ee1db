"""Other tools' layouts give the transitions that were recorded, or a message that says why not."""

import gzip
import json

import h5py
import jax
import numpy as np
import pandas
import pyarrow
import pytest
from helpers import identical
from pyarrow import parquet

from jaxrl import Box, ConfigError, Discrete
from jaxrl._data.dataset import fitted
from jaxrl._data.formats.space_json import to_json
from jaxrl._data.rows import COLUMNS
from jaxrl.data import Dataset, load

pytestmark = pytest.mark.filterwarnings("ignore:.*does not say why")

# Episodes of 3, 2 and 3 steps. The short one terminates, and the others reach the time limit.
EPISODE, STEP = np.repeat([0, 1, 2], [3, 2, 3]), np.array([0, 1, 2, 0, 1, 0, 1, 2])
OBS = np.column_stack([10.0 * EPISODE + STEP, np.full(8, 0.5)])
NEXT = OBS + np.array([1, 0])
ACTION, REWARD = np.arange(8) % 2, np.arange(1.0, 9)
LAST, TERMINATED = np.isin(np.arange(8), [2, 4, 7]), np.arange(8) == 4
TRUNCATED = LAST & ~TERMINATED
ENDS = [3, 5, 8]
CHAINED = np.insert(OBS, ENDS, NEXT[LAST], axis=0)  # with each episode's final observation


def check(data, successors=True, rewards=True, terminated=TERMINATED):
    """Without successors in the file, rows at time limits are left out."""
    kept = np.full(8, True) if successors else terminated | ~LAST
    obs, next_obs = (np.column_stack(jax.tree.leaves(x)) for x in (data.obs, data.next_obs))
    assert obs.tolist() == OBS[kept].tolist()
    assert next_obs[~data.terminated].tolist() == NEXT[kept & ~terminated].tolist()
    assert data.action.ravel().tolist() == ACTION[kept].tolist()
    assert data.reward.tolist() == (REWARD[kept] * rewards).tolist()
    assert data.terminated.tolist() == terminated[kept].tolist()
    assert data.truncated.sum() == (LAST & ~terminated).sum()
    assert data.episode_returns.tolist() == ([6, 9, 21] if rewards else [0, 0, 0])
    assert noted(data, "no rewards") != rewards


def noted(data, text):
    return text in " ".join(data.notes)


def table(**columns):
    return pandas.DataFrame({k: x.tolist() if np.ndim(x) else x for k, x in columns.items()})


def lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def npz(path, **arrays):
    np.savez_compressed(path, **arrays)
    return path


def shards(folder, frame, size=2):
    folder.mkdir(parents=True, exist_ok=True)
    for start in range(0, len(frame), size):  # numbered so that the alphabet would misorder them
        frame[start : start + size].to_parquet(folder / f"part-{5 * start}.parquet")
    return folder


RLLIB = table(obs=OBS, new_obs=NEXT, actions=ACTION, rewards=REWARD, eps_id=EPISODE + 2**60)
REASONS = RLLIB.assign(terminateds=TERMINATED, truncateds=TRUNCATED)
DONES = RLLIB.assign(dones=LAST, t=STEP, action_prob=0.5, prev_actions=1, agent_index=0)


def batch(frame):
    return {"type": "SampleBatch", **frame.to_dict("list"), "seq_lens": [1] * 9, "infos": "BCJNG"}


def multi_agent(frame, policy="default_policy"):
    policies = {policy: frame.to_dict("list")}
    return {"type": "MultiAgentBatch", "count": len(frame), "policy_batches": policies}


@pytest.mark.parametrize("frame", [REASONS, DONES])
@pytest.mark.parametrize("form", [batch, multi_agent, lambda frame: frame.to_dict("list")])
def test_rllib_batches(tmp_path, frame, form):
    fragments = [form(frame.iloc[rows]) for rows in ([0, 1], [3, 4, 5], [2], [6, 7])]
    check(load(lines(tmp_path / "out.json", fragments)))
    check(load(shards(tmp_path / "batches", pandas.DataFrame(fragments))))


def test_rllib_workers(tmp_path):
    lines(tmp_path / "output_worker-1_0.json", [batch(REASONS[:4])])
    (tmp_path / "output_worker-1_1.json.gz").write_bytes(
        gzip.compress(json.dumps(batch(REASONS[4:])).encode())
    )
    (tmp_path / "output_worker-2_0.json").touch()
    check(load(tmp_path))


def test_rllib_dict_observations(tmp_path):
    parts = {
        k: {"a": x[:, 0].tolist(), "b": x[:, 1].tolist()}
        for k, x in [("obs", OBS), ("new_obs", NEXT)]
    }
    check(load(lines(tmp_path / "out.json", [batch(REASONS) | parts])))


def test_an_unfinished_episode_does_not_make_rllibs_dones_terminations(tmp_path):
    data = load(lines(tmp_path / "out.json", [batch(DONES.drop(index=4))]))
    assert not data.terminated.any()
    assert noted(data, "does not say why")


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (
            batch(DONES[3:]) | {"obs": "BCJNGGhA"},
            r"'obs', row 2, is a pickle.*compress_columns=\[\]",
        ),
        (batch(DONES[3:]) | {"dones": [True]}, "row 2: 'dones' has 1 values, but 'rewards' has 5"),
        (multi_agent(DONES[3:], "other"), r"several policies, \['default_policy', 'other'\]"),
    ],
)
def test_bad_rllib_batches(tmp_path, second, message):
    with pytest.raises(ConfigError, match=message):
        load(lines(tmp_path / "out.json", [multi_agent(DONES[:3]), second]))


def test_rllibs_packed_parquet_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="output_compress_columns"):
        load(shards(tmp_path / "steps", REASONS.assign(obs="BCJNGGhA")))
    with pytest.raises(ConfigError, match="output_write_episodes=False"):
        load(shards(tmp_path / "episodes", pandas.DataFrame({"item": [b"\x80"]})))


def test_parquet_shards(tmp_path):
    frame = REASONS.assign(eps_id=list("cccaabbb"), agent_id=None, type="SampleBatch")
    folder = shards(tmp_path / "cartpole" / "run-000001-00001", frame)
    (folder / "_SUCCESS").write_text("{}")
    (folder / "README").write_text("Recorded on Monday.")
    frame[:0].to_parquet(folder / "part-00.parquet")
    files = [folder / f"part-{i}.parquet" for i in (0, 10, 20, 30)]
    for source in tmp_path, files, str(tmp_path / "**" / "*.parquet"):
        data = load(source)
        check(data)
        check(load(**data._origin.loaded_with))
    assert noted(load(folder), "Unread: 'README'")


def test_an_episode_is_cut_at_a_missing_shard(tmp_path):
    (shards(tmp_path, REASONS, size=1) / "part-5.parquet").unlink()
    data = load(tmp_path)
    assert data.episode_returns.tolist() == [1, 3, 9, 21]
    assert noted(data, "does not follow on: 1")


def test_whether_an_episode_spans_files_is_not_guessed(tmp_path):
    frame = table(obs=OBS, action=ACTION, reward=REWARD, terminated=TERMINATED)
    for episode in range(3):
        frame[episode == EPISODE].to_parquet(tmp_path / f"{episode}.parquet")
    with pytest.raises(ConfigError, match=r"'file' of 1.parquet, row 0, .*'episode': \['file'\]"):
        load(tmp_path)
    check(load(tmp_path, columns={"episode": "file"}), successors=False)
    assert load(tmp_path, columns={"episode": None}).episode_returns.tolist() == [15, 21]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p: p.write_bytes(p.read_bytes()[:50]), "part-10.parquet: it is cut off"),
        (lambda p: p.write_text("oid sha256"), "'part-10.parquet' is not"),
        (lambda p: lines(p.with_suffix(".json"), [{"obs": 1}]), "'part-10.json' is not"),
        (lambda p: RLLIB[2:4].to_parquet(p), "do not both have 'terminateds', 'truncateds'"),
        (
            lambda p: REASONS[2:4].assign(rewards=[1, np.inf]).to_parquet(p),
            "'rewards' of part-10.parquet, row 1, holds inf",
        ),
    ],
)
def test_a_bad_shard_is_named(tmp_path, spoil, message):
    spoil(shards(tmp_path, REASONS) / "part-10.parquet")
    with pytest.raises(ConfigError, match=message):
        load(tmp_path)


def test_bad_sources(tmp_path):
    file = npz(tmp_path / "a.npz", obs=OBS, action=ACTION, reward=REWARD)
    for source, message in [
        ([], "Expected a path"),
        ({"obs": OBS}, "Dataset.from_arrays"),
        ([file, file], "twice"),
        ([file, tmp_path / "b.npz"], "b.npz: there is no such file"),
        (tmp_path / "*.json", "no such file"),
        (REASONS[:0], "holds no steps"),
        (REASONS.assign(actions=[{"arm": 1, "grip": 0}] * 8), "holds dicts of 'arm', 'grip'"),
    ]:
        with pytest.raises(ConfigError, match=message):
            load(source)


IMITATION = {"obs": CHAINED, "acts": ACTION, "infos": np.full(8, {}), "indices": ENDS[:-1]}


def test_imitation(tmp_path):
    path = tmp_path / "final.npz"
    check(load(npz(path, **IMITATION, terminal=[True] * 3, rews=REWARD)))
    check(load(npz(path, **IMITATION, terminal=[False, True, True])), rewards=False)
    check(load(path, endings="truncated"), rewards=False, terminated=np.zeros(8, bool))
    one = load(npz(path, obs=CHAINED[:4], acts=ACTION[:3], terminal=[False], indices=np.cumsum([])))
    assert (one.next_obs.tolist(), one.truncated.tolist()) == (NEXT[:3].tolist(), [0, 0, 1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"obs": OBS}, "need 11 rows of 'obs'.*has 8"),
        ({"indices": [5, 3]}, r"'indices' must be rising.*\[5 3\]"),
        ({"obs": np.full(11, {})}, "'obs' holds pickled objects"),
    ],
)
def test_bad_imitation_files(tmp_path, change, message):
    with pytest.raises(ConfigError, match=message):
        load(npz(tmp_path / "final.npz", **IMITATION | change, terminal=[True] * 3))


def test_ogbench(tmp_path):
    arrays = {"observations": CHAINED, "actions": np.insert(ACTION, ENDS, 1), "qpos": CHAINED}
    final = np.insert(np.zeros(8, bool), ENDS, True)
    compact = npz(tmp_path / "b.npz", **arrays, terminals=final | np.roll(final, -1), valids=~final)
    for path in compact, npz(tmp_path / "a.npz", **arrays, terminals=final):
        check(load(path), rewards=False, terminated=np.zeros(8, bool))
    check(load(path, endings="terminated"), rewards=False, terminated=LAST)
    steps = load(path, columns={"terminated": "terminals", "reward": None})
    assert steps.terminated.tolist() == final.tolist()


@pytest.mark.parametrize(
    "states", [{"states": OBS}, {"states/value": OBS[:, 0], "states/mask": OBS[:, 1]}]
)
def test_tensorforce(tmp_path, states):
    trace = states | {"actions": ACTION, "reward": REWARD, "terminal": TERMINATED + 2 * TRUNCATED}
    check(load(npz(tmp_path / "all.npz", **trace)), successors=False)
    (folder := tmp_path / "traces").mkdir()
    for number, part in (1, slice(5)), (2, slice(5, 8)):
        npz(folder / f"trace-{number:09}.npz", **{key: x[part] for key, x in trace.items()})
    check(load(folder), successors=False)


def test_a_picture_beside_a_vector_makes_a_dict(tmp_path):
    states = {"states/view": np.ones((8, 4, 4, 3), np.uint8), "states/place": OBS}
    data = load(npz(tmp_path / "a.npz", **states, actions=ACTION, reward=REWARD, terminal=LAST))
    assert jax.tree.map(np.shape, data.obs) == {"view": (8, 4, 4, 3), "place": (8, 2)}


def features(values, ids=(2, 10)):
    return [dict(reversed(list(zip(ids, row, strict=True)))) for row in values.tolist()]


REAGENT = table(mdp_id=EPISODE.astype(str), sequence_number=STEP * 60, reward=REWARD).assign(
    state_features=features(OBS), action=ACTION.astype(str), action_probability=0.5, ds="2019-01-01"
)
TIMELINE = REAGENT.assign(
    next_state_features=[{} if end else x for x, end in zip(features(NEXT), LAST, strict=True)]
)
VECTOR = {"observation_space": Box(shape=(2,))}


@pytest.mark.parametrize("frame", [REAGENT, TIMELINE])
def test_reagent(tmp_path, frame):
    frame = frame.iloc[[7, 2, 4, 0, 5, 3, 1, 6]]
    records = frame.to_dict("records")
    schema = pyarrow.Table.from_pandas(
        frame.assign(**dict.fromkeys(frame.filter(like="state"), 0))
    ).schema
    maps = pyarrow.map_(pyarrow.int64(), pyarrow.float64())
    schema = pyarrow.schema([(n, maps if "state" in n else schema.field(n).type) for n in frame])
    parquet.write_table(pyarrow.Table.from_pylist(records, schema), tmp_path / "log.parquet")
    for source in frame, lines(tmp_path / "log.json", records), tmp_path / "log.parquet":
        check(load(source, **VECTOR), successors=False)
    data = load(frame)
    assert set(data.obs) == {"2", "10"}
    check(
        fitted(data, type("Env", (), VECTOR | {"action_space": Discrete(2), "name": "Env"})), False
    )


def test_reagents_dense_rows():
    dense = {"state_features": list(OBS), "next_state_features": list(NEXT * ~LAST[:, None])}
    check(load(REAGENT.assign(**dense, not_terminal=~LAST, step=1)), successors=False)


def test_reagents_actions():
    named = REAGENT.assign(
        action=np.array(["up", "no"])[ACTION], possible_actions=[["up", "no"]] * 8
    )
    data = load(named[::-1], **VECTOR)
    check(data, successors=False)
    assert noted(data, "order 'up', 'no'")
    data = load(REAGENT.assign(action=features(OBS, ("9", "11"))), endings="terminated")
    assert data.action.tolist() == OBS.tolist()


def test_a_missing_feature_is_refused():
    with pytest.raises(ConfigError, match="'state_features', row 1, holds nan"):
        load(REAGENT.assign(state_features=[{2: 0, 10: 0}, {2: 1}, *features(OBS[2:])]))


LEROBOT = table(
    **{"observation.state": OBS[:, :1], "observation.environment_state": OBS[:, 1]},
    action=ACTION[:, None],
    episode_index=EPISODE,
    frame_index=STEP,
    timestamp=STEP / 30,
    index=np.arange(8),
    task_index=0,
)


def lerobot(folder, frame, version="v3.0", pictures=("video",)):
    kinds = {name: {"dtype": "float32"} for name in frame}
    kinds |= {f"observation.images.{kind}": {"dtype": kind} for kind in pictures}
    if "image" in pictures:
        frame = frame.assign(**{"observation.images.image": [{"bytes": b"PNG"}] * len(frame)})
    shards(folder / "meta" / "episodes", table(episode_index=np.arange(3)))
    info = {"codebase_version": version, "total_episodes": 3, "features": kinds}
    (folder / "meta" / "info.json").write_text(json.dumps(info))
    (chunk := folder / "data" / "chunk-000").mkdir(parents=True)
    for number, part in frame.groupby(frame.episode_index // (2 if version == "v3.0" else 1)):
        name = f"file-{number:03}" if version == "v3.0" else f"episode_{number:06}"
        part.to_parquet(chunk / f"{name}.parquet")
    return folder


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_lerobot(tmp_path, version):
    data = load(lerobot(tmp_path, LEROBOT, version, ("video", "image")))
    check(data, successors=False, rewards=False)
    assert noted(data, "left out: 'observation.images.video', 'observation.images.image'")


def test_lerobots_endings(tmp_path):
    frame = LEROBOT.assign(**{"next.reward": REWARD, "next.done": LAST})
    check(load(lerobot(tmp_path / "plain", frame)), successors=False)
    limited = frame.assign(**{"next.truncated": EPISODE * LAST == 2})
    check(load(limited), successors=False, terminated=LAST & (EPISODE < 2))

    padding = frame[LAST].assign(frame_index=STEP[LAST] + 1)
    padding["observation.state"] = NEXT[LAST, :1].tolist()
    check(
        load(
            lerobot(tmp_path / "padded", pandas.concat([frame, padding]).sort_index(kind="stable"))
        )
    )

    success = LAST | (EPISODE == 0)
    check(load(frame.assign(**{"next.done": success})), successors=False, terminated=success)


def test_lerobot_says_what_it_lacks(tmp_path):
    assert noted(load(lerobot(tmp_path / "part", LEROBOT[:5])), "declares 3 episodes")
    with pytest.raises(ConfigError, match=r"only observations are 'observation.images.video'"):
        load(lerobot(tmp_path / "video", LEROBOT.iloc[:, 2:]))


def robomimic(path, **arrays):
    with h5py.File(path, "w") as file:
        file["mask/train"] = [b"demo_2"]
        for episode, number in enumerate([0, 2, 10]):
            for key, x in (arrays | {"actions": ACTION, "states": OBS}).items():
                file[f"data/demo_{number}/{key}"] = x[episode == EPISODE]
    return path


def test_robomimic(tmp_path):
    path, success = tmp_path / "demo.hdf5", np.isin(np.arange(8), [1, 2, 3, 4])
    now = {"obs/a": OBS[:, :1], "obs/b": OBS[:, 1:], "rewards": REWARD, "dones": success * 1}
    check(load(robomimic(path, **now)), successors=False, terminated=success)
    data = load(robomimic(path, **now, **{"next_obs/a": NEXT[:, :1], "next_obs/b": NEXT[:, 1:]}))
    check(data, terminated=success)
    assert (set(data.obs), noted(data, "endings='truncated'")) == ({"a", "b"}, True)
    check(load(path, endings="truncated"), terminated=np.zeros(8, bool))
    chosen = load(path, columns={"obs": ["obs/b", "obs/a"]})
    assert identical((chosen.obs, chosen.next_obs), (OBS[:, ::-1], NEXT[:, ::-1]))


def test_raw_robomimic(tmp_path):
    path = robomimic(tmp_path / "demo.hdf5")
    with pytest.raises(ConfigError, match="dataset_states_to_obs"):
        load(path)
    check(load(path, columns={"obs": "states"}), successors=False, rewards=False)


def test_a_frame():
    frame = table(episode=EPISODE, step=STEP, obs=OBS, action=ACTION, reward=REWARD, done=LAST)
    before = frame.copy()
    for each in frame, frame.set_index(["episode", "step"])[::-1], frame.convert_dtypes():
        check(load(each), successors=False)
    assert frame.equals(before)
    assert load(frame)._origin.loaded_with is None
    check(load(frame.drop(columns="reward")), successors=False, rewards=False)
    with pytest.raises(ConfigError, match=r"nothing is named like the reward.*'payoff'"):
        load(frame.rename(columns={"reward": "payoff"}))
    with pytest.raises(ConfigError, match="The frame: 'reward', row 0, holds nan"):
        load(frame.assign(reward=np.nan))


PICTURES = np.arange(8 * 12, dtype=np.uint8).reshape(8, 2, 2, 3)


@pytest.mark.parametrize(
    ("obs", "action", "spaces"),
    [
        (OBS, ACTION, {"action_space": Discrete(5)}),
        (OBS[:, 0], OBS, {"action_space": Box(-50, 50, (2,))}),
        (
            STEP,
            ACTION[:, None] * 1.0,
            {"observation_space": Discrete(4), "action_space": Box(0, 1, (1,))},
        ),
        ({"view": PICTURES, "mask": OBS > 1, "a_b": OBS, "a": {"b": NEXT}}, ACTION, {}),
        ({"x": OBS, "x_next": NEXT, "value": STEP}, ACTION, {}),
        ((OBS, PICTURES), ACTION, {}),
    ],
)
def test_a_data_sets_frame_gives_it_back(obs, action, spaces):
    later = jax.tree.map(lambda x: x[::-1], obs)
    extras = {"info": {"cost": REWARD, "place": PICTURES}, "reference_scores": (0, 9), **spaces}
    data = Dataset.from_arrays(obs, action, REWARD, later, TERMINATED, TRUNCATED, **extras)
    again = load(data.to_frame())
    for name in *COLUMNS, "episode_returns", "info":
        ours, theirs = getattr(data, name), getattr(again, name)
        assert identical(ours, theirs)
        assert jax.tree.map(np.result_type, ours) == jax.tree.map(np.result_type, theirs)
    for name in "observation_space", "action_space":
        assert to_json(getattr(again, name)) == to_json(getattr(data, name))
    assert again.reference_scores == (0, 9)


def test_a_data_sets_frame_may_be_edited():
    data = Dataset.from_arrays(OBS, ACTION, REWARD, NEXT, TERMINATED, TRUNCATED, info={"c": REWARD})
    frame = data.to_frame()
    edited = load(frame[frame.episode > 0].assign(reward=1.0))
    assert (edited.episode_returns.tolist(), edited.info["c"].tolist()) == ([2, 3], [4, 5, 6, 7, 8])
    assert load(frame.assign(obs_2=0, next_obs_2=0)).obs.shape == (8, 3)
    assert load(frame.drop(columns=["obs_1", "next_obs_1"])).obs.shape == (8, 1)
    check(load(frame.drop(columns=["next_obs_0", "next_obs_1"])), successors=False)
