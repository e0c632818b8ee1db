"""Writes episodes as each tool does. An episode has an observation more than it has steps."""

import json
from typing import NamedTuple

import h5py
import numpy as np
import pandas
import pyarrow


class Episode(NamedTuple):
    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    terminates: bool


def random_episodes(rng):
    """One at least terminates, and one reaches a time limit."""
    width, actions = rng.integers(2, 5), rng.integers(1, 4)

    def episode(terminates):
        steps = rng.integers(2, 8)
        obs, reward = rng.normal(size=(steps + 1, width)), rng.normal(size=steps)
        action = rng.uniform(-1, 1, (steps, actions))
        return Episode(*map(np.float32, (obs, action, reward)), bool(terminates))

    return [episode(x) for x in rng.permutation([1, 0, *rng.integers(2, size=rng.integers(2, 6))])]


def steps_of(episodes):
    def one(i, x):
        last = np.arange(len(x.reward)) == len(x.reward) - 1
        flags = {"terminated": last & x.terminates, "truncated": last & (not x.terminates)}
        counts = {"episode": np.full(len(last), i), "step": np.arange(len(last))}
        arrays = {"obs": x.obs[:-1], "action": x.action, "reward": x.reward, "next_obs": x.obs[1:]}
        return arrays | flags | counts | {"done": last}

    return joined([one(i, x) for i, x in enumerate(episodes)])


def rows_of(episode, alignment):
    """A row for each observation."""

    def padded(x, is_late):
        return np.insert(x, 0 if is_late else len(x), 0, axis=0)

    row = np.arange(len(episode.obs))
    ends = (row == row[-1]) & episode.terminates
    return {
        "observation": episode.obs,
        "action": padded(episode.action, alignment == "ars"),
        "reward": padded(episode.reward, alignment != "sar"),
        "discount": padded(np.float32(~ends[1:]), alignment != "sar")
        + (row == 0) * (alignment != "sar"),
        "is_first": row == 0,
        "is_last": row == row[-1],
        "is_terminal": ends,
    }


def joined(parts):
    return {key: np.concatenate([each[key] for each in parts]) for key in parts[0]}


def named(arrays, **names):
    return {name: arrays[key] for name, key in names.items()}


def without(arrays, *keys):
    return {key: x for key, x in arrays.items() if key not in keys}


def frame(arrays):
    return pandas.DataFrame({key: x.tolist() for key, x in arrays.items()})


def npz(path, arrays):
    with path.open("wb") as file:
        np.savez(file, **arrays)
    return path


def npz_folder(path, parts):
    path.mkdir()
    for i, each in enumerate(parts):
        npz(path / f"episode_{i}.npz", each)
    return path


def hdf5(path, arrays, **attributes):
    with h5py.File(path, "w") as file:
        file.update(arrays)
        file.attrs.update(attributes)
    return path


D4RL = {"observations": "obs", "actions": "action", "rewards": "reward"}
FLAGS = {"terminals": "terminated", "timeouts": "truncated"}


def d4rl(path, episodes, rng):
    return hdf5(path, named(steps_of(episodes), **D4RL, **FLAGS))


def d3rlpy0(path, episodes, rng):
    rows = joined([rows_of(each, "rsa") for each in episodes])
    rows["action"][rows["is_last"]] = 0.5
    names = D4RL | {"observations": "observation", "terminals": "is_terminal"}
    arrays = named(rows, **names, episode_terminals="is_last")
    return hdf5(path, arrays | {"discrete_action": False, "create_mask": False, "mask_size": 1})


def d3rlpy1(path, episodes, rng):
    arrays = named(steps_of(episodes), **D4RL, terminals="terminated", episode_terminals="done")
    return hdf5(path, arrays | {"discrete_action": False, "version": "1.0"})


def d3rlpy2(path, episodes, rng):
    keys = "observations", "actions", "rewards", "terminated"
    parts = [(x.obs[:-1], x.action, x.reward[:, None], x.terminates) for x in episodes]
    pairs = (
        (f"{k}_{i}", x) for i, each in enumerate(parts) for k, x in zip(keys, each, strict=True)
    )
    return hdf5(path, dict(pairs))


def minari(path, episodes, rng):
    names = D4RL | {"terminations": "terminated", "truncations": "truncated"}
    parts = [named(steps_of([x]), **names) | {"observations": x.obs} for x in episodes]
    return hdf5(path, {f"episode_{i}/{k}": x for i, p in enumerate(parts) for k, x in p.items()})


def robomimic(path, episodes, rng):
    names = {"obs/x": "obs", "next_obs/x": "next_obs", "dones": "terminated"}
    parts = [named(steps_of([x]), **without(D4RL, "observations"), **names) for x in episodes]
    return hdf5(path, {f"data/demo_{i}/{k}": x for i, p in enumerate(parts) for k, x in p.items()})


def imitation(path, episodes, rng):
    def infos(x):
        last = json.dumps({"TimeLimit.truncated": not x.terminates})
        return ["{}"] * (len(x.reward) - 1) + [last]

    rows = [
        {"obs": x.obs.tolist(), "acts": x.action.tolist(), "rews": x.reward.tolist()}
        | {"infos": infos(x), "terminal": True}
        for x in episodes
    ]
    path.mkdir()
    (path / "dataset_info.json").write_text("{\n}")
    for i, part in enumerate([rows[:2], rows[2:]]):
        table = pyarrow.Table.from_pylist(part)
        with pyarrow.ipc.new_stream(path / f"data-0000{i}-of-00002.arrow", table.schema) as stream:
            stream.write_table(table)
    return path


def ring(arrays, size, rng):
    """A buffer that may have room left, or may have come round. Also where it would write next."""
    count = len(arrays["reward"])
    start = rng.integers(size) if size == count else 0
    padded = {
        k: np.concatenate([x, np.zeros_like(x, shape=(size - count, *x.shape[1:]))])
        for k, x in arrays.items()
    }
    return {k: np.roll(x, start, axis=0) for k, x in padded.items()}, (start + count) % size


def tianshou(path, episodes, rng):
    envs = (
        [steps_of(episodes)] if rng.random() < 0.5 else map(steps_of, (episodes[:2], episodes[2:]))
    )
    envs = list(envs)
    lengths = np.array([len(each["reward"]) for each in envs])
    size = lengths.max() + rng.choice([0, 3])
    rings, nexts = zip(*(ring(each, size, rng) for each in envs), strict=True)
    names = {"obs": "obs", "act": "action", "rew": "reward", "obs_next": "next_obs"}
    names |= {name: name for name in ("terminated", "truncated", "done")}
    arrays = {f"_meta/{key}": x for key, x in named(joined(rings), **names).items()}
    offsets = size * np.arange(len(envs))
    arrays |= {"_indices": np.arange(size * len(envs))}
    arrays |= {"last_index": offsets + (np.array(nexts) - 1) % size}
    if len(envs) == 1:
        return hdf5(path, arrays, _size=lengths[0], maxsize=size)
    return hdf5(path, arrays | {"_offset": offsets, "_lengths": lengths})


def halves(episodes):
    """[time, env], if the episodes are given twice."""
    steps = steps_of(episodes)
    return {key: np.stack(np.split(x, 2), axis=1) for key, x in steps.items()}


def sb3(path, episodes, rng):
    steps = halves(episodes)
    is_full = rng.random() < 0.5
    arrays, pos = ring(steps, len(steps["reward"]) + 3 * (not is_full), rng)
    arrays = named(arrays, **D4RL, next_observations="next_obs", dones="done", timeouts="truncated")
    return npz(path, arrays | {"pos": pos, "full": is_full})


def time_by_env(path, episodes, rng):
    return npz(path, halves(episodes))


def env_by_time(path, episodes, rng):
    return npz(path, {key: x.swapaxes(0, 1) for key, x in halves(episodes).items()})


def padded_episodes(path, episodes, rng):
    parts = [ring(steps_of([x]) | {"mask": x.reward != 9}, 9, rng)[0] for x in episodes]
    arrays = {key: np.stack([each[key] for each in parts]) for key in parts[0]}
    return npz(path, without(arrays, "episode", "step"))


def rlds(path, episodes, rng):
    frame(joined([rows_of(each, "sar") for each in episodes])).to_parquet(path)
    return path


def rlds_episodes(path, episodes, rng):
    records = [{"steps": frame(rows_of(each, "sar")).to_dict("records")} for each in episodes]
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return path


def dreamerv2(path, episodes, rng):
    parts = [without(rows_of(each, "ars"), "discount") for each in episodes]
    return npz_folder(path, [{"vector": x.pop("observation"), **x} for x in parts])


def dreamerv3(path, episodes, rng):
    rows = without(joined([rows_of(each, "rsa") for each in episodes]), "discount")
    return npz(path, rows | {"stepid": np.ones((len(rows["reward"]), 20), np.uint8)})


def exorl(path, episodes, rng):
    parts = [without(rows_of(x, "ars"), "is_first", "is_last", "is_terminal") for x in episodes]
    return npz_folder(
        path, [x | {"reward": x["reward"][:, None], "physics": x["reward"]} for x in parts]
    )


def ogbench(path, episodes, rng):
    rows = joined([rows_of(each, "sar") for each in episodes])
    arrays = named(rows, **D4RL | {"observations": "observation"}, masks="discount")
    last = rows["is_last"]
    return npz(path, arrays | {"terminals": last | np.roll(last, -1), "valids": ~last})


def ogbench_dict(path, episodes, rng):
    steps = steps_of(episodes)
    arrays = named(steps, **D4RL, next_observations="next_obs", terminals="done")
    return npz(path, arrays | {"masks": 1.0 - steps["terminated"]})


def masks(path, episodes, rng):
    steps = steps_of(episodes)
    arrays = named(steps, **D4RL, next_observations="next_obs", dones_float="done")
    return npz(path, arrays | {"masks": 1.0 - steps["terminated"]})


def not_done(path, episodes, rng):
    steps = steps_of(episodes)
    steps["not_done"] = 1.0 - steps["terminated"][:, None]
    arrays = ring(steps, len(steps["done"]) + 4, rng)[0]
    names = {"state": "obs", "next_state": "next_obs", "not_done": "not_done"}
    return npz(
        path,
        named(arrays, **names, action="action", reward="reward") | {"size": len(steps["done"])},
    )


def tensorforce(path, episodes, rng):
    steps = steps_of(episodes)
    arrays = named(steps, states="obs", actions="action", reward="reward")
    return npz(path, arrays | {"terminal": steps["terminated"] + 2 * steps["truncated"]})


def stable_baselines(path, episodes, rng):
    steps = steps_of(episodes)
    arrays = named(steps, obs="obs", actions="action", rewards="reward", terminals="terminated")
    return npz(path, arrays | {"episode_starts": steps["step"] == 0})


def neorl(path, episodes, rng):
    steps = steps_of(episodes)
    arrays = without(steps, "terminated", "truncated", "episode", "step")
    starts = np.flatnonzero(steps["step"] == 0)[1:]
    return npz(path, arrays | {"terminated": steps["terminated"], "index": 1.0 * starts})


def rllib(path, episodes, rng):
    names = {"obs": "obs", "new_obs": "next_obs", "eps_id": "episode", "t": "step", "dones": "done"}
    steps = steps_of(episodes)
    batch = frame(named(steps, **names, actions="action", rewards="reward")).to_dict("list")
    infos = [{"TimeLimit.truncated": True} if x else {} for x in steps["truncated"]]
    path.write_text(json.dumps({"type": "SampleBatch", "infos": infos} | batch))
    return path


def reagent(path, episodes, rng):
    names = {"mdp_id": "episode", "sequence_number": "step", "state_features": "obs"}
    names |= {name: name for name in ("action", "reward", "terminated")}
    return frame(named(steps_of(episodes), **names))


def lerobot(path, episodes, rng):
    names = {"observation.state": "obs", "action": "action", "next.reward": "reward"}
    names |= {"next.done": "done", "next.truncated": "truncated"}
    return frame(named(steps_of(episodes), **names, episode_index="episode", frame_index="step"))


def shuffled_table(path, episodes, rng):
    table = frame(steps_of(episodes)).sample(frac=1, random_state=rng)
    table["timestamp"] = pandas.to_datetime(table.pop("step") * 7, unit="s")
    table.to_csv(path, index=False)
    return path
