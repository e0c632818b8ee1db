"""A table gives the same data set however it was saved, or a message that locates its fault."""

import gzip
import io
import sys

import numpy as np
import pandas
import pytest
from helpers import identical

from jaxrl import Box, ConfigError, Discrete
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
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "upper case": CLEAN.upper(),
    "other names": lines("Episode ID,t,State[0],State[1],A,Rewards,Terminal,Time-out", *LINES),
    "named parts": CLEAN.replace("obs_0", "obs.x").replace("obs_1", "obs.speed"),
    "mixed flags": CLEAN.replace("false", "0", 3)
    .replace("false", "FALSE", 2)
    .replace("true", "1", 1),
    "empty rows": lines("", HEADER, "", LINES[0], ",,,,,,,", "  ", *LINES[1:], "", ""),
    "title": "State, action and reward per step\nMessung für März\n\n".encode("cp1252")
    + CLEAN.encode(),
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
