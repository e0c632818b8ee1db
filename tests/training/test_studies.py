"""Shards of a sweep, and sweeps that grow."""

import csv
import json
import signal

import jax
import numpy as np
import optax
import pytest
from helpers import identical, same_result, small, stop_at

import jaxrl
from jaxrl import ConfigError, envs
from jaxrl._evaluation import fitted_q
from jaxrl._storage import numbering

AGENT = small("ppo")
ENV = envs.make("CartPole-v1")
BRIEF = {"steps": 128, "num_evals": 2, "num_logs": 4, "eval_episodes": 2, "devices": 1}
RATES = {"learning_rate": [1e-3, 1e-2]}


def record(folder):
    return json.loads((folder / "run.json").read_text())


def trained(sweep):
    return sorted(np.argwhere(np.isfinite(sweep.returns[..., -1])).tolist())


def rows(folder):
    with open(folder / "metrics.csv") as file:
        return {tuple(row) for row in csv.reader(file)}


def checkpoints(folder):
    return {x: x.read_bytes() for x in (folder / "checkpoints").rglob("*") if x.is_file()}


def test_added_members_are_numbered_after_the_others():
    assert numbering.in_order(2, 2, [(1, 1), (2, 1)]) == [(0, 0), (1, 0), (0, 1), (1, 1)]


def test_added_seeds_train_alone_and_leave_the_old_as_they_were(tmp_path):
    first = jaxrl.sweep(AGENT, ENV, **BRIEF, grid=RATES, seeds=[5], out=tmp_path)
    before = rows(tmp_path), checkpoints(tmp_path)
    reports = []
    with pytest.warns(UserWarning, match="interrupted"):
        jaxrl.resume(tmp_path, seeds=[7, 5], devices=1, callback=[reports.append, stop_at(64)])
    grown = jaxrl.resume(tmp_path, devices=1, callback=reports.append)
    assert {report.seed for report in reports} == {7}
    assert grown.finished
    assert grown.seeds == [5, 7]
    assert before[0] < rows(tmp_path)
    assert before[1].items() < checkpoints(tmp_path).items()
    fresh = jaxrl.sweep(AGENT, ENV, **BRIEF, grid=RATES, seeds=[7])
    for config in 0, 1:
        assert same_result(grown.run(config, 5), first.run(config, 5))
        assert same_result(grown.run(config, 7), fresh.run(config, 7))
    assert same_result(jaxrl.load(tmp_path), grown)
    with pytest.warns(UserWarning, match="none is added"):
        assert same_result(jaxrl.resume(tmp_path, seeds=[5, 7], grid=RATES), grown)
    assert len(record(tmp_path)["grown_from"]) == 1


@pytest.mark.full
def test_added_values_are_crossed_with_the_other_axes(tmp_path):
    grid = {"learning_rate": [1e-3], "hidden_sizes": [(16,), (8,)]}
    first = jaxrl.sweep(AGENT, ENV, **BRIEF, grid=grid, out=tmp_path)
    grown = jaxrl.resume(tmp_path, grid={"learning_rate": [1e-2]}, devices=1)
    added = [config | {"learning_rate": 1e-2} for config in first.configs]
    assert grown.configs == first.configs + added
    assert same_result(grown.run(1, 0), first.run(1, 0))
    assert jaxrl.resume(tmp_path, grid={"hidden_sizes": [[8]]}).configs == grown.configs
    wider = jaxrl.resume(tmp_path, grid={"gamma": [AGENT.gamma, 0.5]}, seeds=2, devices=1)
    assert wider.configs == grown.configs + [x | {"gamma": 0.5} for x in grown.configs]
    assert wider.scores(by="gamma").keys() == {AGENT.gamma, 0.5}
    assert len(trained(wider)) == 16
    longer = jaxrl.resume(tmp_path, steps=256, devices=1)
    assert longer.finished
    assert (longer.steps[:, -1] == 256).all()
    with pytest.raises(ConfigError, match="steps is no axis"):
        jaxrl.resume(tmp_path, grid={"steps": [512]})


@pytest.mark.full
def test_a_function_on_an_axis_is_passed_back_beside_a_new_one(tmp_path):
    def adam(rate):
        return optax.adam(rate)

    jaxrl.sweep(AGENT, ENV, **BRIEF, grid={"optimizer": [adam]}, out=tmp_path)
    with pytest.raises(ConfigError, match="Pass it back"):
        jaxrl.resume(tmp_path, grid={"optimizer": ["sgd"]})
    grown = jaxrl.resume(tmp_path, grid={"optimizer": ["sgd", adam]}, devices=1)
    assert grown.configs == [{"optimizer": adam}, {"optimizer": "sgd"}]
    assert same_result(jaxrl.load(tmp_path, grid={"optimizer": [adam]}), grown)
    jaxrl.resume(tmp_path, configs=[{"optimizer": adam}, {"gamma": 0.5}], devices=1)
    assert len(jaxrl.load(tmp_path, grid={"optimizer": [adam, "sgd"]}).configs) == 3


def paying(reward):
    class Line(envs.Wrapper):
        def step(self, key, state, action):
            obs, state, _, *ends = self.env.step(key, state, action)
            return obs, state, reward, *ends

    return Line(env=ENV)


@pytest.mark.full
def test_a_sweep_that_has_been_changed_does_not_grow_or_pool(tmp_path):
    for name in "edited", "same":
        jaxrl.sweep(AGENT, paying(1.0), **BRIEF, seeds=[len(name)], out=tmp_path / name)
    with pytest.raises(ConfigError, match="the code of Line has changed"):
        jaxrl.resume(tmp_path / "edited", env=paying(9.0), seeds=2)
    with pytest.raises(ConfigError, match=r"agent\.gamma has"), pytest.warns(match="changes"):
        jaxrl.resume(tmp_path / "edited", agent=AGENT.replace(gamma=0.5), env=paying(1.0), seeds=2)
    jaxrl.resume(tmp_path / "edited", env=paying(9.0), steps=256, devices=1)
    jaxrl.resume(tmp_path / "same", env=paying(1.0), steps=256, devices=1)
    assert len(jaxrl.results(tmp_path).configs) == 2


@pytest.mark.full
def test_added_configs_must_suit_the_weights_that_the_sweep_began_with(tmp_path):
    policy = jaxrl.train(AGENT, ENV, **BRIEF).policy
    jaxrl.sweep(AGENT, ENV, **BRIEF, init=policy, out=tmp_path)
    for grid in {"activation": ["relu"]}, {"hidden_sizes": [(16, 16)]}, {"hidden_sizes": [(8,)]}:
        with pytest.raises(ConfigError, match=r"activation|the policy"):
            jaxrl.resume(tmp_path, grid=grid)
    assert jaxrl.resume(tmp_path, seeds=2, devices=1).finished


@pytest.mark.full
def test_a_sweep_that_is_killed_as_it_grows_loses_nothing(tmp_path, python):
    options = "--steps 4096 --num-evals 2 --seeds 2 --checkpoint-every 1024 --out".split()  # noqa: SIM905
    for name in "killed", "whole":
        python("-m", "jaxrl", "sweep", "ppo", "CartPole-v1", *options, name)
    before = rows(tmp_path / "killed"), checkpoints(tmp_path / "killed")
    code = """
import os, jaxrl
jaxrl.setup()
jaxrl.resume("killed", seeds=4, callback=lambda x: x.step > 2048 and os.kill(os.getpid(), 9))
"""
    assert python("-c", code, check=False).returncode == -signal.SIGKILL
    assert "2 of 4 seeds: 2 unfinished" in jaxrl.results(tmp_path / "killed").table()
    python("-m", "jaxrl", "resume", "killed")
    python("-m", "jaxrl", "resume", "whole", "--seeds", 4)
    assert before[0] < rows(tmp_path / "killed") == rows(tmp_path / "whole")
    assert before[1].items() < checkpoints(tmp_path / "killed").items()


def test_a_bad_addition_changes_nothing(tmp_path, no_compiling):
    jaxrl.sweep(AGENT, ENV, **BRIEF, grid=RATES, out=tmp_path / "sweep")
    jaxrl.train(AGENT, ENV, **BRIEF, out=tmp_path / "run")
    before = record(tmp_path / "sweep")
    for folder, options, message in [
        ("sweep", {"seeds": 0}, "seeds"),
        ("sweep", {"seeds": [3, 3]}, "repeats"),
        ("sweep", {"grid": {"learning_rate": [-1]}}, "learning_rate"),
        ("sweep", {"grid": {"learning_rat": [1]}}, "Did you mean"),
        ("sweep", {"grid": {"env.size": [1]}}, "size"),
        ("run", {"seeds": 2}, "only a sweep can grow"),
        ("run", {"grid": RATES}, "only a sweep can grow"),
    ]:
        with no_compiling(), pytest.raises(ConfigError, match=message):
            jaxrl.resume(tmp_path / folder, **options, devices=1)
    assert record(tmp_path / "sweep") == before


def test_shards_train_each_member_once_as_the_whole_sweep_does(tmp_path):
    options = BRIEF | {"grid": RATES, "seeds": 2}
    shards = [
        jaxrl.sweep(AGENT, ENV, **options, shard=f"{i}/2", out=tmp_path / str(i)) for i in range(2)
    ]
    assert [trained(each) for each in shards] == [[[0, 0], [0, 1]], [[1, 0], [1, 1]]]
    assert all(each.finished for each in shards)
    assert same_result(jaxrl.load(tmp_path / "1").run(1, 1), shards[1].run(1, 1))
    assert numbering.held(record(tmp_path / "1")) == {2: (1, 0), 3: (1, 1)}
    with pytest.raises(ConfigError, match="a folder of its own"):
        jaxrl.sweep(AGENT, ENV, **options, shard=(1, 2), out=tmp_path / "0")
    grown = [jaxrl.resume(tmp_path / str(i), seeds=4, devices=1) for i in range(2)]
    assert [trained(each) for each in grown] == [[[i, seed] for seed in range(4)] for i in range(2)]


@pytest.mark.full
def test_shards_of_whole_programs_are_the_unsharded_sweep_to_the_bit(tmp_path):
    grid = RATES | {"hidden_sizes": [(8,), (16,)], "normalize_obs": [True, False]}
    options = BRIEF | {"steps": 4096, "grid": grid, "seeds": 2}
    jaxrl.sweep(AGENT, ENV, **options, out=tmp_path / "whole")
    for i in range(4):
        jaxrl.sweep(AGENT, ENV, **options, shard=(i, 4), out=tmp_path / "parts" / str(i))
    assert set().union(*map(rows, (tmp_path / "parts").iterdir())) == rows(tmp_path / "whole")
    assert len({jaxrl.results(tmp_path / x).table(digits=6) for x in ("whole", "parts")}) == 1


def test_a_shard_takes_members_that_share_a_program(no_compiling):
    from jaxrl._training.experiment import Experiment

    configs = [{"gamma": x, "hidden_sizes": (n,)} for x in (0.9, 0.8, 0.7) for n in (4, 8)]
    given = {"agent": AGENT, "env": ENV, "eval_env": None, "data": None, "configs": configs}
    given |= {"seeds": [0, 1], "steps": 128, "num_evals": 1, "num_logs": 1, "eval_episodes": 1}
    assert [len(Experiment(**given, shard=(i, 2)).own_groups) for i in range(2)] == [1, 1]
    shares = [list(Experiment(**given, shard=(i, 5)).own_members) for i in range(5)]
    assert sorted(sum(shares, [])) == list(range(12))  # noqa: RUF017
    assert {len(each) for each in shares} == {2, 3}


@pytest.mark.parametrize("shard", ["4/4", "-1/4", "1/0", "1", "/4", "a/b", (0.5, 2), 3, "0/3"])
def test_a_bad_shard_is_refused(shard, tmp_path, no_compiling):
    with no_compiling(), pytest.raises(ConfigError, match="shard"):
        jaxrl.sweep(AGENT, ENV, **BRIEF, seeds=2, shard=shard, out=tmp_path / "a")
    assert not (tmp_path / "a").exists()


@pytest.mark.full
def test_a_stored_run_with_no_env_has_its_estimate(tmp_path, monkeypatch):
    data = jaxrl.data.collect("random", envs.make("Pendulum-v1"), steps=1000)
    options = {"data": data, "steps": 20, "num_logs": 2, "seeds": 2, "devices": 1}
    fit = fitted_q._fit_each

    def interrupted(*args, **options):
        signal.raise_signal(signal.SIGINT)
        return fit(*args, **options)

    monkeypatch.setattr(fitted_q, "_fit_each", interrupted)
    with pytest.warns(UserWarning, match="interrupted"):
        assert not jaxrl.sweep(small("bc"), **options, out=tmp_path).finished
    monkeypatch.undo()
    assert jaxrl.load(tmp_path).run(0, 0).state.steps == 20
    found = jaxrl.resume(tmp_path, data=data, devices=1)
    estimates = found.metrics["estimated_return"][0]
    assert np.isnan(estimates[:, 0]).all()
    assert estimates[1, 1] == np.float32(jaxrl.estimate_return(found.run(0, 1).policy, data))
    assert identical(jaxrl.load(tmp_path).metrics, found.metrics)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    together = fitted_q.estimate_returns([found.run(0, seed).policy for seed in (0, 1)], data)
    np.testing.assert_allclose(list(together), estimates[:, 1], rtol=0.02)
