"""A table gives the same data set however it was saved, or a message that locates its fault."""

import gzip
import io
import json
import sys
import tracemalloc

import numpy as np
import pandas
import pyarrow
import pytest
from helpers import assert_close, identical
from pyarrow import parquet

import jaxrl
from jaxrl import Box, ConfigError, Discrete
from jaxrl._data import origin, preferences
from jaxrl._data.tables import tables
from jaxrl.data import load

CLEAN = """\
episode,step,obs_0,obs_1,action,reward,terminated,truncated
0,0,0.5,-1250.5,1,1.5,false,false
0,1,1.5,0.125,0,1.0,false,false
0,2,2.5,0.25,2,0.5,false,true
1,0,10.5,0.5,1,1.0,false,false
1,1,11.5,0.75,0,1.0,true,false
"""
HEADER, *LINES = CLEAN.splitlines()
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
FRAME = pandas.read_csv(io.StringIO(CLEAN))
LISTS = FRAME.drop(columns=["obs_0", "obs_1"]).assign(obs=FRAME[["obs_0", "obs_1"]].values.tolist())


def lines(*rows):
    return "\n".join(rows) + "\n"


SAME = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": EUROPEAN,
    "grouped digits": EUROPEAN.replace("1250", "1.250"),
    "grouped by spaces": EUROPEAN.replace("1250", "1\u202f250"),
    "grouped in quotes": CLEAN.replace("-1250.5", '"-1,250.5"'),
    "quoted decimal commas": lines(*('"' + x.replace(";", '","') + '"' for x in EUROPEAN.split())),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", "  "),
    "padding": CLEAN.replace(",", " , "),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "BOM and CRLF": ("\ufeff" + CLEAN.replace("\n", "\r\n")).encode(),
    "gzip": gzip.compress(CLEAN.encode()),
    "upper case": CLEAN.upper(),
    "other names": lines("Episode ID,t,State[0],State[1],A,Rewards,Terminal,Time-out", *LINES),
    "named parts": CLEAN.replace("obs_0", "obs.x").replace("obs_1", "obs.speed"),
    "mixed flags": CLEAN.replace("false", "0", 3)
    .replace("false", "FALSE", 2)
    .replace("true", "1", 1),
    "empty rows": lines("", HEADER, "", LINES[0], ",,,,,,,", "  ", *LINES[1:], "", ""),
    "title": "State, action and reward per step\nMessung für März\n\n" + CLEAN,
    "padded title": "sep=;\nRun 7;;;;;;;\n" + EUROPEAN,
    "repeated header": lines(HEADER, *LINES[:3], HEADER, *LINES[3:]),
    "index column": FRAME.to_csv(),
    "columns reversed": FRAME[FRAME.columns[::-1]].to_csv(index=False),
    "shuffled": FRAME.iloc[[4, 1, 3, 0, 2]].to_csv(index=False),
    "interleaved": FRAME.iloc[[0, 3, 1, 4, 2]].drop(columns="step").to_csv(index=False),
    "named episodes": FRAME.assign(episode=list("bbbaa")).to_csv(index=False),
    "flags alone": FRAME.drop(columns=["episode", "step"]).to_csv(index=False),
    "ids and terminals": FRAME.drop(columns="truncated").to_csv(index=False),
    "steps and terminals": FRAME.drop(columns=["episode", "truncated"]).to_csv(index=False),
    "done and timeouts": FRAME.assign(done=FRAME.terminated | FRAME.truncated)
    .drop(columns="terminated")
    .to_csv(index=False),
    "lists": LISTS.to_csv(index=False),
    "printed arrays": LISTS.assign(obs=LISTS.obs.map(np.array)).to_csv(index=False),
    "json lines": LISTS.to_json(orient="records", lines=True),
    "json": FRAME.to_json(orient="records", indent=2),
    "parquet": FRAME.to_parquet(),
    "parquet lists": LISTS.to_parquet(),
}


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "log.txt"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load(path, **options)

    return read


@pytest.mark.parametrize("name", SAME)
def test_the_same_table_saved_another_way(read, name):
    data = read(SAME[name])
    assert data.obs.tolist() == [[0.5, -1250.5], [1.5, 0.125], [10.5, 0.5], [11.5, 0.75]]
    assert data.next_obs[:3, 0].tolist() == [1.5, 2.5, 11.5]
    assert (data.action.tolist(), data.action_space) == ([1, 0, 1, 0], Discrete(3))
    assert (data.reward.tolist(), data.episode_returns.tolist()) == ([1.5, 1, 1, 1], [3, 2])
    assert (data.terminated.tolist(), data.truncated.tolist()) == ([0, 0, 0, 1], [0, 1, 0, 0])


@pytest.mark.parametrize("dropped", [[], ["episode", "step"]])
def test_a_row_with_only_a_state_is_the_final_observation(read, dropped):
    text = lines(HEADER, *LINES[:3], "0,,3.5,0,,,,", *LINES[3:], "1,2,12.5,0,,,,")
    data = read(pandas.read_csv(io.StringIO(text)).drop(columns=dropped).to_csv(index=False))
    assert data.next_obs[:, 0].tolist() == [1.5, 2.5, 3.5, 11.5, 12.5]
    assert (data.terminated.tolist(), data.truncated.tolist()) == ([0, 0, 0, 0, 1], [0, 0, 1, 0, 0])


def test_numbered_columns_go_by_number_and_next_ones_apart(read):
    names = sorted(f"obs_{i}" for i in range(12))
    row = {n: int(n[4:]) for n in names} | {f"next_{n}": 100 + int(n[4:]) for n in names}
    data = read(pandas.DataFrame([row | {"action": 0.5, "action_prob": 1, "r": 1}]).to_csv())
    assert identical((data.obs[0], data.next_obs[0]), (np.arange(12), 100 + np.arange(12)))
    assert data.action.tolist() == [[0.5]]


def test_unusual_names_can_be_mapped_and_spaces_given(read):
    text = lines("run,n,sensor 1,sensor 2,valve,profit,failed,cut", *LINES)
    with pytest.raises(ConfigError, match=r"nothing is named like the obs.*'sensor 1'.*--columns"):
        read(text)
    columns = {"obs": "sensor*", "action": "Valve", "reward": "profit", "episode": "run"}
    data = read(text, columns=columns | {"terminated": "failed"}, action_space=Box(0, 2, (1,)))
    assert identical(data.obs, read(CLEAN).obs)
    assert data.action.tolist() == [[1], [0], [1], [0]]
    assert "Unused: 'n', 'cut'" in data.notes[0]


def test_nested_observations_become_a_dict(read):
    nested = LISTS.assign(obs=[{"x": x, "grid": [[x, y], [y, x]]} for x, y in LISTS.obs])
    for content in nested.to_json(orient="records", lines=True), nested.to_parquet():
        data = read(content)
        assert (data.obs["x"].shape, data.obs["grid"][1, 0].tolist()) == ((4, 1), [1.5, 0.125])


def test_an_ambiguous_comma_is_asked_about(read):
    text = "obs;action;reward;terminal\n1,250;0;1;0\n2,500;1;1;1\n"
    with pytest.raises(ConfigError, match=r"'obs', row 2, holds 1,250.*decimal="):
        read(text)
    assert read(text, decimal=",").obs.tolist() == [[1.25], [2.5]]
    assert read(text, decimal=".").obs.tolist() == [[1250], [2500]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (HEADER + "\n", "holds no steps"),
        (CLEAN.replace("0.125", "NaN"), "'obs_1', row 3, holds nan"),
        ("Title\n\n" + CLEAN.replace("0.125", ""), "'obs_1', row 5, holds nan"),
        (CLEAN.replace("10.5", "-inf"), "'obs_0', row 5, holds -inf"),
        (CLEAN.replace("0.125", "#DIV/0!"), "'obs_1', row 3, holds '#DIV/0!'"),
        (CLEAN.replace(",0,1.0,false", ",,,false"), "row 3, holds nan"),
        (CLEAN.replace("true,false", "maybe,false"), "'terminated', row 6, holds 'maybe'"),
        (EUROPEAN.replace("0,75", "0.75"), "'obs_1', row 6, .*decimal mark"),
        (CLEAN.replace("0.125", "0,125"), "row 3 has more cells"),
        (CLEAN[:-22], "row 6, holds nan"),
        (CLEAN.replace("obs_1", "obs_0"), "two columns are named 'obs_0'"),
        (CLEAN.replace("obs_1", "state"), "both 'obs_0' and 'state' could be the obs"),
        (lines(HEADER, *LINES[:3], "0,4,1,1,1,1,0,0").replace("true", "0"), "row 5, .*missing"),
        (SAME["lists"].replace(", 0.125]", "]"), r"'obs', row 3, has shape \(1,\)"),
        (SAME["json lines"][:-9], "row 5 is not a whole JSON object"),
        (SAME["json lines"].replace('"reward":0.5,', ""), "'reward', row 3, holds nan"),
        (SAME["parquet"][:-50], "cut off"),
        (SAME["gzip"][:-20], "cut off"),
        (bytes(range(256)), "not HDF5, npz"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (CLEAN.encode("utf-16-le"), "UTF-8"),
        ((CLEAN + "é,0,1,1,1,1,0,0\n").encode("cp1252"), "UTF-8.*0xe9"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_bad_table_is_located(read, content, message):
    with pytest.raises(ConfigError, match=f"log.txt: .*{message}"):
        read(content)


def test_parquet_names_its_extra(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ConfigError, match=r"jaxrl\[parquet\]"):
        read(SAME["parquet"])


def npz(frame):
    np.savez(file := io.BytesIO(), **{name: frame[name].tolist() for name in frame})
    return file.getvalue()


WRITERS = {
    "csv": lambda frame: frame.to_csv(index=False),
    "jsonl": lambda frame: lines(*map(json.dumps, frame.to_dict("records"))),
    "parquet": lambda frame: frame.to_parquet(),
    "npz": npz,
}


@pytest.fixture(params=WRITERS)
def table(request, read):
    """Reads a header and its rows, in each format."""

    def table(header, *rows, **options):
        frame = pandas.DataFrame(rows, columns=header.split())
        return read(WRITERS[request.param](frame), **options)

    return table


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        ("obs.x obs.v next_obs.v next_obs.x", None),
        ("obs_x obs_v obs_v_next obs_x_next", None),
        ("state_x state_v state_new_v state_new_x", None),
        ("obs_0 obs_1 obs_1_next obs_0_next", None),
        ("obs.x obs.v obs.v' obs.x'", None),
        ("obs_x_t obs_v_t obs_v_t+1 obs_x_t+1", None),
        ("obs_x obs_x_dot NextState.XDot NextState.X", None),
        ("obs.x obs.v next_obs.v next_obs.x", {"obs": ["obs.x", "obs.v"]}),
        ("obs_x obs_v obs_v_next obs_x_next", {"obs": "obs_*"}),
        ("x v next_v next_x", {"obs": ["x", "v"]}),
        ("in_x in_v out_v out_x", {"obs": "in_*", "next_obs": "out_*"}),
        ("x v q p", {"obs": ["x", "v"], "next_obs": ["p", "q"]}),
    ],
)
def test_next_observations_pair_by_name(table, header, columns):
    data = table(header + " action reward terminated", [1, 100, 200, 2, 0, 1, 1], columns=columns)
    assert (data.obs.tolist(), data.next_obs.tolist()) == ([[1, 100]], [[2, 200]])


@pytest.mark.parametrize(
    ("header", "obs", "action"),
    [
        ("obs action_x action_log_prob action_y", [0], [1, 3]),
        ("obs act.x act.probs.0 act.y actLogp act.is_pad", [0], [1, 3]),
        ("obs a action_prob", [0], [1]),
        ("obs action_0 action_mask action_1", [0], [1, 3]),
        ("obs action_q1 action_v", [0], [1, 2]),
        ("obs action_value", [0], [1]),
        ("observation.state observation.state_is_pad observation.top_is_pad action", [0], [3]),
        ("obs.action_mask obs.cash_value obs.dist_to_next action", [0, 1, 2], [3]),
        ("obs_1_0 obs_0_10 obs_0_9 action", [2, 1, 0], [3]),
    ],
)
def test_a_prefix_gathers_only_the_parts(table, header, obs, action):
    data = table(header + " reward terminated", [*np.arange(header.count(" ") + 1) + 0.5, 1, 1])
    assert ((data.obs[0] - 0.5).tolist(), (data.action[0] - 0.5).tolist()) == (obs, action)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("obs.x obs.v next_obs.x next_obs.w action", "'next_obs.w'.*'obs.v' do not pair"),
        ("obs.x obs.v next_obs_0 next_obs_1 action", "do not pair"),
        ("obs_x obs_v obs_x_next action", "'obs_x_next' and .* do not pair"),
        ("obs_x obs_next_goal action", "do not pair"),
        ("prev_obs obs action", "beside 'prev_obs', 'obs' may be the next"),
        ("obs action_x action_mask", "'action_mask' may or may not .* beside 'action_x'"),
        ("obs action_x action_value", "'action_value' may or may not"),
        ("obs a action_value", "'action_value' may or may not"),
        ("obs action_0 action_1 action_gripper", "'action_gripper' may or may not"),
        ("state_x state_value action", "'state_value' may or may not belong to the obs"),
        ("obs_x obs_x_mask action", "'obs_x_mask' may or may not"),
    ],
)
def test_doubtful_columns_are_named(table, header, message):
    with pytest.raises(ConfigError, match=message + ".*columns="):
        table(header + " reward terminated", [1] * (header.count(" ") + 3))


def test_a_next_observation_under_any_name_is_no_part_of_this_one(table):
    x = np.random.default_rng(0).integers(1000, size=(9, 2))
    rows = np.column_stack([x[:-1], x[1:], np.ones((8, 3))])
    header = "obs_x obs_v obs_x2 obs_v2 action reward truncated"
    with pytest.raises(ConfigError, match="'obs_x2' holds what 'obs_x' holds a row later"):
        table(header, *rows)
    columns = {"obs": ["obs_x", "obs_v"], "next_obs": ["obs_x2", "obs_v2"]}
    assert identical(table(header, *rows, columns=columns).next_obs, x[1:])


@pytest.mark.parametrize("ids", ["copy episode step", "env episode _", "worker_id _ _2", "e _ t"])
def test_envs_that_were_logged_side_by_side_must_be_told_apart(table, ids):
    header = ids + " obs action reward terminated"
    rows = [[env, 0, t, 100 * env + t, 0, env + 1, t == 2] for t in range(3) for env in range(2)]
    with pytest.raises(ConfigError, match=r"row \d.*columns={'episode': \["):
        table(header, *rows)
    data = table(header, *rows, columns={"episode": ids.split()[:2]})
    assert data.next_obs[[0, 1, 3, 4], 0].tolist() == [1, 2, 101, 102]
    assert data.episode_returns.tolist() == [3, 6]
    assert identical(table(header, *sorted(rows)).next_obs, data.next_obs)  # one after another


def test_an_env_column_tells_repeated_steps_apart(table):
    rows = [[env, 0, t, 100 * env + t, 0, env + 1, t == 2] for t in range(3) for env in range(2)]
    data = table("env episode step obs action reward terminated", *rows)
    assert data.next_obs[[0, 1, 3, 4], 0].tolist() == [1, 2, 101, 102]
    assert "grouped by 'episode' and 'env'" in " ".join(data.notes)


@pytest.mark.parametrize("steps", [[3, 2, 1, 0], [1, 2, 0, 3]])
def test_one_episode_is_sorted_by_step(table, steps):
    data = table("step obs action reward terminated", *([t, t, 0, 1, t == 3] for t in steps))
    assert (data.next_obs[:3, 0].tolist(), data.episode_returns.tolist()) == ([1, 2, 3], [4])


@pytest.mark.parametrize(
    "steps", [[2, 1, 0, 2, 1, 0], [0, 5, 1, 6, 2, 7], [0, 1, 0, 1, 2, 3, 2, 3], [0, 0, 1, 1]]
)
def test_an_unclear_order_is_refused(table, steps):
    with pytest.raises(ConfigError, match=r"'t', row \d.*order is unclear.*'step': None"):
        table("t obs next_obs action reward terminated", *([t, t, t + 1, 0, 1, 0] for t in steps))


def test_episodes_that_are_newest_first_are_refused(table):
    rows = ([e, t, 0, 1, t == 2] for e in (1, 0) for t in (2, 1, 0))
    with pytest.raises(ConfigError, match=r"'terminated', row \d.*newest first"):
        table("episode obs action reward terminated", *rows)


@pytest.mark.parametrize("ids", [(17 * 10**17 + 1, 17 * 10**17 + 2), (2**70, 2**70 + 1), "1 10"])
def test_ids_are_not_rounded(read, ids):
    ids = ("1.1", "1.10") if isinstance(ids, str) else ids
    rows = [{"episode": ids[i // 2], "obs": i, "action": 0, "reward": i} for i in range(4)]
    texts = [",".join(map(str, row.values())) for row in rows]
    for content in (
        lines("episode,obs,action,reward", *texts[:2], "", *texts[2:]),
        lines(*map(json.dumps, [*rows[:2], {}, *rows[2:]])),
    ):
        assert read(content, endings="truncated").episode_returns.tolist() == [1, 5]


@pytest.mark.parametrize("cell", ["[N]", "N", '{"x": N}'])
def test_a_huge_integer_is_located(read, cell):
    row = '{"obs": ' + cell + ', "action": 0, "reward": 1, "terminated": 1}'
    with pytest.raises(ConfigError, match=r"'obs(.x)?', row 2, holds a number too large"):
        read(lines(row.replace("N", "1"), row.replace("N", "1" + "0" * 400)))


def test_pieces_join_up(read, monkeypatch):
    monkeypatch.setattr(tables, "PIECE", 1, raising=False)
    for name in "empty rows", "repeated header", "named episodes", "json lines", "parquet lists":
        test_the_same_table_saved_another_way(read, name)
    test_a_row_with_only_a_state_is_the_final_observation(read, [])
    test_nested_observations_become_a_dict(read)
    for content, message in [
        (CLEAN.replace("0.125", "0,125,0"), "row 3 has more cells"),
        (SAME["json lines"].replace(",0.125]", "]"), r"'obs', row \d, has shape"),
        (
            SAME["json lines"].replace('"truncated":false,', ""),
            "'truncated', row 1|row 3 has .'truncated'",
        ),
    ]:
        with pytest.raises(ConfigError, match=message):
            read(content)


def test_a_column_that_a_pattern_matches_may_not_appear_late(read, monkeypatch):
    monkeypatch.setattr(tables, "PIECE", 1)
    row = {"obs": 1, "motor_a": 0.5, "reward": 1, "terminated": 1}
    with pytest.raises(ConfigError, match=r"row 9 has \['motor_b'\]"):
        read(
            lines(*map(json.dumps, [row] * 8 + [row | {"motor_b": 1}])),
            columns={"action": "motor_*"},
        )


def test_text_too_large_for_memory_is_refused_early(read, monkeypatch):
    monkeypatch.setattr(origin, "free_on_host", lambda: 2**20)
    rows = "obs,action,reward,terminated\n" + "0,0,0,1\n" * 40_000
    with pytest.raises(ConfigError, match=r"comes to about .* memory is free"):
        read(rows)  # 8 bytes a row as text, and 40 as numbers
    with pytest.raises(ConfigError, match=r"unpacks to at least .* memory is free"):
        read(gzip.compress(3 * rows.encode()))
    with pytest.raises(ConfigError, match=r"comes to about .* memory is free"):
        read(json.dumps([{"obs": 0, "action": 0, "reward": 0, "terminated": 1}] * 5000))


def test_json_lines_are_read_in_pieces(read, monkeypatch):
    monkeypatch.setattr(tables, "PIECE", 2**14, raising=False)
    content = b'{"obs": [0.125, 0.25], "action": 1, "reward": 1.5, "terminated": 1}\n' * 6000
    read(content[:680])  # for its imports
    tracemalloc.start()
    try:
        assert len(read(content)) == 6000
        assert tracemalloc.get_traced_memory()[1] < 4 * len(content)
    finally:
        tracemalloc.stop()


def test_a_header_longer_than_a_cell_may_be(read):
    names = [f"obs_{i:0150}" for i in range(1000)] + ["action", "reward", "terminated"]
    data = read(lines("A wide table", ",".join(names), ",".join(map(str, [*range(1002), 1]))))
    assert data.obs.tolist() == [list(range(1000))]


def steps(**columns):
    return pandas.DataFrame(
        {"action": [0, 1, 0, 1], "reward": 1.0, "terminated": [0, 0, 0, 1]} | columns
    )


def test_pictures_stay_bytes(read):
    pictures = np.arange(4 * 12, dtype=np.uint8).reshape(4, 2, 2, 3)
    nested = pyarrow.array(
        pictures.tolist(), pyarrow.list_(pyarrow.list_(pyarrow.list_(pyarrow.uint8())))
    )
    parquet.write_table(pyarrow.table(steps()).append_column("obs", nested), file := io.BytesIO())
    beside = load(steps(**{"obs.view": list(pictures), "obs.x": 0.5})).obs["obs.view"]
    for obs in load(steps(obs=list(pictures))).obs, read(file.getvalue()).obs, beside:
        assert (obs.dtype, obs.tolist()) == (np.uint8, pictures.tolist())


TIMES = pandas.to_datetime([120, 0, 185, 60], unit="s")


@pytest.mark.parametrize(
    "times", [TIMES, TIMES.tz_localize("CET"), TIMES - TIMES[1], TIMES.astype(str)]
)
@pytest.mark.parametrize("name", ["step", "timestamp"])
@pytest.mark.parametrize("ids", [{}, {"episode": 7}])
def test_times_order_the_rows(times, name, ids):
    frame = steps(obs=[2, 0, 3, 1], terminated=[0, 0, 1, 0], **ids, **{name: times})
    assert load(frame).obs.ravel().tolist() == [0, 1, 2, 3]


def test_a_date_that_could_be_either_of_two_is_refused():
    with pytest.raises(ConfigError, match=r"'01/02/2024'.*ISO 8601"):
        load(steps(obs=0.5, step="01/02/2024"))


def test_categories_are_one_hot_alike_in_both_observations(read, monkeypatch):
    monkeypatch.setattr(tables, "PIECE", 1)
    now, then = ["on", "none", "on", "n"], ["Zone 2", "on", "n", "none"]
    frame = steps(**{"obs.x": 0.5, "obs.mode": now, "next_obs.mode": then, "next_obs.x": 1.5})
    for data in load(frame.astype({"obs.mode": "category"})), read(frame.to_csv()):
        assert data.obs[:, 1:].argmax(axis=1).tolist() == [3, 2, 3, 1]
        assert data.next_obs[:, 1:].argmax(axis=1).tolist() == [0, 3, 1, 2]


@pytest.mark.parametrize("cells", [["1 m", "2 m", "3 m", "4 m"], ["1", "2", "broken", "4"]])
def test_numbers_with_words_are_no_categories(cells):
    with pytest.raises(ConfigError, match="is not a number"):
        load(steps(obs=cells))


@pytest.mark.parametrize("other", ["On", "on."])
def test_two_spellings_may_be_one_category(other):
    with pytest.raises(ConfigError, match="which may be one category or two"):
        load(steps(obs=["on", "off", other, "off"]))


def test_named_actions_are_numbered_but_not_for_an_env():
    data = load(steps(obs=0.5, action=["up", "down", "up", "stay"]))
    assert (data.action.tolist(), data.action_space) == ([2, 0, 2, 1], Discrete(3))
    env = jaxrl.envs.probes.Bandit(action_space=Discrete(3))
    with pytest.raises(ConfigError, match=r"actions are names. Number them as Bandit"):
        jaxrl.train(jaxrl.agents.BC(), env, data=data, steps=1)


def test_large_integers_are_exact_or_refused(read):
    ids = 900_000_001 + np.arange(4)
    text = steps(obs_0=ids, obs_1=0.5).to_csv()
    with pytest.raises(ConfigError, match=r"'obs_0', row 2, holds 900000001.*loses digits"):
        read(text)
    assert read(text, observation_space=Box(shape=(2,))).obs[0, 0] == np.float32(ids[0])
    spaces = {
        "observation_space": Box(shape=(1,), dtype=np.int32),
        "action_space": Discrete(4, ids[0]),
    }
    data = read(steps(obs=ids, action=ids).to_csv(), **spaces)
    assert data.obs.ravel().tolist() == data.action.tolist() == ids.tolist()
    assert len(load(steps(obs=ids + 0.25))) == len(load(steps(obs=[2**30] * 4))) == 4
    with pytest.raises(ConfigError, match="loses digits in int32"):
        jaxrl.data.Dataset.from_arrays(ids * 0.0, ids % 2, ids, info={"id": ids * 10})


def test_a_policy_takes_columns_by_name_wherever_it_is_stored(tmp_path):
    frame = steps(
        x=[1.0, 2, 3, 4], mode=list("abab"), grip=[[0, 1]] * 4, action=[0.1, 0.9, 0.3, 0.5]
    )
    load(frame, columns={"obs": ["x", "mode", "grip"]}).save(tmp_path / "data.h5")
    data = load(tmp_path / "data.h5")
    run = jaxrl.train(jaxrl.agents.BC(hidden_sizes=(8,)), data=data, steps=2, out=tmp_path / "run")
    run.policy.save(tmp_path / "policy.npz")
    wanted, turned = run.policy(data.obs), frame[frame.columns[::-1]]
    for policy in (
        run.policy,
        jaxrl.load(tmp_path / "run").policy,
        jaxrl.load_policy(tmp_path / "policy.npz"),
    ):
        assert identical(policy(turned), wanted)
        for row in turned.iloc[1], dict(turned.iloc[1]), pandas.Series(data.obs[1]):
            assert_close(policy(row), wanted[1])
    with pytest.raises(ConfigError, match=r"lacks \['x'\]"):
        run.policy(frame.rename(columns={"x": "y"}))
    with pytest.raises(ConfigError, match=r"'mode' is one of \('a', 'b'\), but got \['c'\]"):
        run.policy(frame.assign(mode="c"))
    with pytest.raises(ConfigError, match="was trained on"):
        jaxrl.estimate_return(run.policy, load(frame, columns={"obs": ["mode", "x", "grip"]}))


@pytest.mark.parametrize(
    "text",
    [
        "first,second,length,label\n5,2,2,0.5\n",
        "Ratings\n\nLabel;First;Second;Length;Remark\n0,5;5;2;2;close\n",
        ",first|second|length|label\n0|5.0|2|2|.5\n".replace(",", "|"),
        '{"first": 5, "second": 2, "length": 2, "label": 0.5}\n',
    ],
)
def test_preferences_mean_the_rows_of_the_file(read, tmp_path, text):
    # The obs is the row's number. Episode 0 has the rows 1, 2, 3 and 6, and loses the last.
    table = {"episode": [1, 0, 0, 0, 1, 1, 0, 1], "obs": range(8), "action": 0.5, "reward": 0}
    data = read("Title\n" + pandas.DataFrame(table | {"terminated": np.arange(8) == 7}).to_csv())
    (file := tmp_path / "pairs").write_text(text)
    compared = preferences.with_table(data, str(file), None)
    assert (compared.obs[compared.starts].ravel().tolist(), compared.label.tolist()) == (
        [5, 2],
        [0.5],
    )
    for row, message in (6, "left out"), (8, "no row"), (3, "span two episodes"), (2.5, "no row"):
        file.write_text(f"first,second,length\n{row},2,2\n")
        with pytest.raises(ConfigError, match=f"'first', row 2, holds {row}.*{message}"):
            preferences.with_table(data, str(file), None)
