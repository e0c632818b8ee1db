"""Folders, resuming, policies' files, and what can go wrong with them."""

import json
import resource
import shutil
import sys
import types
import uuid

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas
import pytest
from helpers import Fixed, assert_close, identical, same_result, stop_at
from stored_files import STORED

import jaxrl
from jaxrl import ConfigError, envs
from jaxrl._cli import main
from jaxrl._describe.description import changes, describe
from jaxrl._loading.objects import Foreign, build
from jaxrl._loop import warm_start
from jaxrl._storage import cadence, checkpoints
from jaxrl._training.history import History
from jaxrl.agents import BC, PPO
from jaxrl.agents.ppo import PPOState
from jaxrl.envs import probes
from jaxrl.parts import networks, schedules

pytestmark = pytest.mark.filterwarnings("ignore:.*was interrupted")
SMALL = PPO(
    num_envs=4, rollout_length=8, num_minibatches=2, hidden_sizes=(8,), learning_rate_decay=0.5
)
OPTIONS = {"steps": 640, "num_evals": 4, "num_logs": 5}
GRID = {"grid": {"learning_rate": [1e-3, 1e-2, 3e-2]}, "seeds": [7]}


def train(agent=SMALL, **more):
    return jaxrl.train(agent, probes.Match(), **(OPTIONS | more))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def kept(folder):
    return checkpoints.Series(folder / "checkpoints").steps()


@pytest.fixture(scope="module")
def whole():
    return train()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("half")
    train(out=folder, checkpoint_every=96, callback=stop_at(320))
    return folder


@pytest.fixture
def half(original, tmp_path):
    return shutil.copytree(original, tmp_path / "moved here")


def test_a_folder_describes_itself(half):
    record = json.loads((half / "run.json").read_text(), parse_constant=pytest.fail)
    assert (record["format"], record["version"], record["seeds"]) == ("jaxrl.run", 3, [0])
    assert record["agent"]["static"]["hidden_sizes"] == [8]
    assert record["starts"][0]["versions"]["jax"] == jax.__version__
    assert record["starts"][0]["device"]["platform"] == jax.default_backend()
    assert kept(half) == [192, 288, 320]
    run, table = jaxrl.resume(half), pandas.read_csv(half / "metrics.csv")
    assert table.step.tolist() == [128, 160, 256, 320, 384, 480, 512, 640]
    assert identical(table["return"].dropna().to_numpy("f"), run.returns)
    assert identical(table.value_loss.dropna().to_numpy("f"), run.metrics["value_loss"])


def test_a_partial_result_ends_where_it_stopped_and_leaves_no_trace(whole, tmp_path, no_compiling):
    with pytest.warns(UserWarning, match="interrupted.*jaxrl.resume"):
        partial = train(out=tmp_path, callback=stop_at(128))
    assert (partial.steps.tolist(), partial.finished) == ([128], False)
    assert "unfinished" in repr(partial)
    assert same_result(jaxrl.load(tmp_path), partial)
    with no_compiling():
        assert jaxrl.resume(tmp_path, callback=stop_at(160)).log_steps.tolist() == [128, 160]
        resumed = jaxrl.resume(tmp_path)
    assert resumed.finished
    assert same_result(resumed, whole)
    assert same_result(jaxrl.resume(tmp_path), whole)


def test_a_run_killed_before_its_first_checkpoint_starts_from_its_init(whole, tmp_path):
    train(init=whole, seed=1, out=tmp_path)
    (tmp_path / "init").rename(tmp_path / "aside")
    assert jaxrl.resume(tmp_path, steps=672).finished
    (tmp_path / "aside").rename(tmp_path / "init")
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(ConfigError, match="no checkpoint yet"):
        jaxrl.load(tmp_path)
    assert identical(
        jaxrl.resume(tmp_path).state.agent, train(init=whole, seed=1, steps=672).state.agent
    )


def test_extending_moves_the_horizon_and_keeps_the_curve(tmp_path):
    jaxrl.train(Fixed(), probes.Constant(), steps=16, num_evals=2, out=tmp_path)
    run = jaxrl.resume(tmp_path, steps=32, agent=Fixed())
    assert run.steps.tolist() == [8, 16, 32]
    assert run.metrics["progress"].tolist() == [0, 0.25, 0.5, 0.75, 0.5, 0.625, 0.75, 0.875]
    assert same_result(jaxrl.load(tmp_path, agent=Fixed()), run)


def test_a_budget_can_shrink_and_grow_again(half, whole):
    assert jaxrl.resume(half, steps=420).steps.tolist() == [160, 320, 416]
    assert identical(jaxrl.resume(half, steps=640).state.agent, whole.state.agent)


def test_a_changed_traced_field_acts_at_once_and_is_recorded(half, no_compiling):
    before = jaxrl.load(half).state.agent.params
    with no_compiling(), pytest.warns(UserWarning, match="learning_rate was 0.001 and is now 0.0"):
        run = jaxrl.resume(half, agent=SMALL.replace(learning_rate=0))
    assert identical(run.state.agent.params, before)
    assert jaxrl.load(half).agent.learning_rate == 0
    replaced = json.loads((half / "run.json").read_text())["starts"][-1]["replaced"]
    assert replaced["agent"]["traced"]["learning_rate"] == 0.001


def test_a_finished_run_keeps_the_values_that_it_was_trained_with(half):
    jaxrl.resume(half)
    before = contents(half)
    with pytest.warns(UserWarning, match="gamma was"):
        jaxrl.resume(half, agent=SMALL.replace(gamma=0.5))
    assert contents(half) == before


def test_any_name_serves_for_a_folder(whole, tmp_path):
    out = tmp_path / "widths=[64,64] *?#%é"
    train(out=out, callback=stop_at(320))
    assert same_result(jaxrl.resume(out), whole)
    assert same_result(jaxrl.load(out.rename(tmp_path / "plain")), whole)


@pytest.mark.parametrize(
    ("old", "new", "static"),
    [
        (optax.linear_schedule(1.0, 0, 9), optax.linear_schedule(2.0, 0, 9), True),
        (optax.adam(0.1), optax.adam(0.2), True),
        (uuid.SafeUUID.safe, uuid.SafeUUID.unsafe, True),
        ({1, 2}, {1, 3}, True),
        (jaxrl.Mean(1.0, 1.0), jaxrl.Mean(2.0, 1.0), False),
    ],
)
def test_a_change_within_a_field_is_seen(old, new, static):
    old, new = (json.loads(json.dumps(describe(probes.Bandit(best=x)))) for x in (old, new))
    assert {change.static for change in changes(old, new, ("env",))} == {static}


def test_each_member_of_a_sweep_is_found_by_its_number(tmp_path):
    class Cloning(BC):
        def update(self, state, batch, key, clock):
            return state.replace(updates=jnp.int32(self.learning_rate)), {}

    places = [probes.Bandit(action_space=jaxrl.Box(0, high, (1,))) for high in (6, 7)]
    grid, agent = {"learning_rate": [1, 2], "env": places}, Cloning(hidden_sizes=())
    data = jaxrl.data.collect("random", places[0], steps=9)
    jaxrl.sweep(agent, grid=grid, data=data, steps=1, out=tmp_path)
    loaded = jaxrl.load(tmp_path, agent=agent)
    assert [loaded.run(row, 0).state.agent.updates for row in range(4)] == [1, 1, 2, 2]


def test_a_sweep_resumes(tmp_path):
    def sweep(**more):
        return jaxrl.sweep(SMALL, probes.Match(), **OPTIONS, **GRID, **more)

    whole, partial = sweep(), sweep(out=tmp_path, callback=stop_at(256))
    assert (partial.steps[0].tolist(), partial.finished) == ([160, 256], False)
    assert same_result(jaxrl.resume(tmp_path), whole)
    loaded = jaxrl.load(tmp_path)
    assert same_result(loaded, whole)
    assert (loaded.configs, loaded.seeds) == (whole.configs, [7])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"agent": SMALL.replace(epochs=2)}, "agent.epochs was 4 and is now 2. That is static"),
        ({"agent": SMALL.replace(hidden_sizes=[9])}, r"hidden_sizes was \(8\) and is now \(9\)"),
        ({"agent": Fixed()}, "agent was PPO and is now your own Fixed"),
        ({"env": probes.Match(max_episode_steps=2)}, "env.max_episode_steps was 1"),
        ({"env": probes.Constant()}, "env was Match and is now Constant"),
        ({"eval_env": probes.Match()}, "eval_env was None"),
        ({"data": np.ones(3)}, "without data"),
        ({"grid": {"gamma": [0.5]}}, "only a sweep can grow"),
        ({"steps": 300}, "has taken 320 steps"),
        ({"steps": "1M"}, "whole number"),
        ({"checkpoint_every": "soon"}, "a time such as"),
        ({"callback": 3}, "must be a function"),
        ({"devices": 99}, "JAX has 2"),
    ],
)
def test_a_bad_resume_changes_nothing(half, options, message, no_compiling):
    before = contents(half)
    with no_compiling(), pytest.raises(ConfigError, match=message):
        jaxrl.resume(half, **options)
    assert contents(half) == before


def test_a_folder_takes_one_run_and_one_process(half):
    before = contents(half)
    with pytest.raises(ConfigError, match=r"already holds a run.*jaxrl\.resume"):
        train(out=half)
    assert contents(half) == before

    def meanwhile(report):
        during = contents(half)
        for second in lambda: train(out=half), lambda: jaxrl.resume(half):
            with pytest.raises(ConfigError, match="in use by another process"):
                second()
        assert not jaxrl.load(half).finished
        assert contents(half) == during
        raise KeyboardInterrupt

    assert jaxrl.resume(half, callback=meanwhile).state.steps == 384


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": "file/below"}, "no folder that can be written"),
        ({"out": "."}, "would overwrite"),
        ({"out": ""}, "must be a path"),
        ({"out": "a\0b"}, "must be a path"),
        ({"out": "x" * 300}, "too long"),
        ({"out": "new/" + "x" * 300}, "too long"),
        ({"out": "/".join(["x" * 99] * 39)}, "too long"),
        ({"out": "gs://bucket/run"}, "not an address"),
        ({"checkpoint_every": "1s"}, "Pass out"),
        ({"out": "new", "checkpoint_every": 0.5}, "a time such as"),
        ({"out": "new", "steps": 1}, "less than"),
        ({"out": "new", "agent": SMALL.replace(network="cnn")}, "needs an observation shaped"),
    ],
)
def test_a_bad_start_writes_nothing(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "file", "metrics.csv":
        (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(ConfigError, match=message):
        train(**options)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("function", [jaxrl.load, jaxrl.resume])
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text.replace('"version": 3', '"version": 4'), "version 4.*Upgrade jaxrl"),
        (lambda text: text[:100], "cannot be read"),
        (lambda text: "[]", "no run that jaxrl stored"),
        (lambda text: text.replace('"seeds"', '"sids"'), "damaged.*seeds"),
        (lambda text: text.replace('"PPO"', '"antigravity.fly"'), "Pass it back as agent"),
        (
            lambda text: text.replace('"type": "Match"', '"env": "gymnasium/antigravity:Fly-v0"'),
            "Pass it back as env",
        ),
    ],
)
def test_a_record_that_cannot_be_used_is_named(half, function, edit, message):
    (half / "run.json").write_text(edit((half / "run.json").read_text()))
    before = contents(half)
    with pytest.raises(ConfigError, match=message):
        function(half)
    assert contents(half) == before
    assert "antigravity" not in sys.modules


def largest(folder):
    return max((p for p in folder.rglob("d/*") if p.is_file()), key=lambda p: p.stat().st_size)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: largest(path).write_bytes(largest(path).read_bytes()[:100]),
        lambda path: shutil.rmtree(path / "orbax"),
        lambda path: (path / "contents.json").write_text(
            (path / "contents.json").read_text().replace("[160, 320]", "[160, 321]")
        ),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(half, whole, damage):
    damage(half / "checkpoints" / "320")
    with pytest.warns(
        UserWarning, match="320 is damaged.*Falling back to the checkpoint at step 288"
    ):
        assert same_result(jaxrl.resume(half), whole)
    for step in kept(half):
        (half / "checkpoints" / str(step) / "contents.json").unlink()
    with pytest.raises(ConfigError, match="No earlier checkpoint is whole"):
        jaxrl.resume(half)


def test_one_changed_bit_is_noticed(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, 100_000, np.uint8)  # does not compress
    checkpoints.write(tmp_path / "c", checkpoints.Checkpoint({"a/b": noise}, {}))
    data = bytearray(largest(tmp_path).read_bytes())
    data[50_000] ^= 1
    largest(tmp_path).write_bytes(data)
    with pytest.raises(ConfigError, match="fails its checksum"):
        checkpoints.read(tmp_path / "c")


def test_a_disk_that_refuses_loses_nothing(half, whole):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(report):
        resource.setrlimit(resource.RLIMIT_FSIZE, (6000, limits[1]))

    try:
        with pytest.raises(jaxrl.CheckpointError, match="step 640, could not be written") as caught:
            jaxrl.resume(half, callback=fill_the_disk)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert same_result(caught.value.result, whole)
    assert sorted(path.name for path in (half / "checkpoints").iterdir()) == ["192", "288", "320"]
    assert same_result(jaxrl.resume(half), whole)


def test_your_own_objects_are_passed_back(tmp_path):
    class Torso(nn.Module):
        width: int = 4

        @nn.compact
        def __call__(self, obs):
            return networks.dense(self.width)(obs)

    class Hollow(probes.Bandit):
        def reset(self, key):
            return jnp.ones(1), (jnp.zeros((0, 3)), key, jnp.ones(2, jnp.bfloat16))

    agent = SMALL.replace(network=Torso(), optimizer=optax.adamw, gamma=0.5)
    run = jaxrl.train(agent, Hollow(best=3.0), **OPTIONS, out=tmp_path, callback=stop_at(1))
    with pytest.raises(ConfigError, match=r"uses your own Torso.*agent="):
        jaxrl.load(tmp_path)
    with pytest.raises(ConfigError, match=r"uses your own Hollow.*env="):
        jaxrl.resume(tmp_path, agent=agent)
    with pytest.raises(ConfigError, match=r"network\.width was 4 and is now 5"):
        jaxrl.load(tmp_path, agent=agent.replace(network=Torso(5)), env=Hollow())
    loaded = jaxrl.load(tmp_path, agent=agent.replace(gamma=0.9), env=Hollow())
    assert (loaded.agent.gamma, loaded.env.best) == (0.5, 3)
    assert same_result(loaded, run)
    resumed = jaxrl.resume(tmp_path, agent=agent, env=Hollow(best=3.0))
    assert same_result(resumed, jaxrl.train(agent, Hollow(best=3.0), **OPTIONS))
    run.policy.save(tmp_path / "policy")
    with pytest.raises(ConfigError, match="agent="):
        jaxrl.load_policy(tmp_path / "policy")
    assert jaxrl.load_policy(tmp_path / "policy", agent=agent)([1]) == run.policy([1])


@pytest.mark.parametrize(
    "make",
    [
        lambda: PPO(clip=schedules.Linear(start=0.3), network=networks.MLP((3,), "elu")),
        lambda: envs.make("CartPole-v1", length=0.7, max_episode_steps=9),
        lambda: envs.make("Catch-bsuite", rows=7),
        lambda: envs.make("DiscountingChain-bsuite"),
        lambda: envs.make("gymnasium/Pendulum-v1", g=3.0),
        pytest.param(
            lambda: envs.make("brax/reacher", backend="spring", gravity=2), marks=pytest.mark.full
        ),
        lambda: probes.Bandit(best=np.array([1, np.inf]), action_space=jaxrl.Box([0, -np.inf], 9)),
    ],
)
def test_our_own_objects_are_rebuilt(make):
    rebuilt = build(json.loads(json.dumps(describe(make()), allow_nan=False)))
    assert jax.tree.structure(rebuilt) == jax.tree.structure(make()) or "gymnasium" in rebuilt.name
    assert describe(rebuilt) == describe(make())
    assert identical(rebuilt, make())


@pytest.mark.release
@pytest.mark.parametrize("backend", ["generalized", "mjx"])
def test_a_sweep_on_brax_resumes(backend, tmp_path):
    env = envs.make("brax/inverted_pendulum", backend=backend, max_episode_steps=9)
    options = {"steps": 64, "seeds": 3, "eval_episodes": 2}
    whole = jaxrl.sweep(SMALL, env, **options)
    jaxrl.sweep(SMALL, env, **options, out=tmp_path, callback=stop_at(32))
    assert same_result(jaxrl.resume(tmp_path), whole)
    assert same_result(jaxrl.load(tmp_path), whole)


@pytest.mark.full
@pytest.mark.parametrize("devices", [1, 2])
def test_a_run_that_is_evaluated_in_gymnasium_resumes(devices, tmp_path):
    env = envs.make("gymnasium/Pendulum-v1", max_episode_steps=9)
    data = jaxrl.data.collect("random", env, steps=50)
    options = {"data": data, "steps": 8, "eval_episodes": 2, "devices": devices}
    jaxrl.train(BC(hidden_sizes=()), env, **options, out=tmp_path, callback=stop_at(4))
    whole = jaxrl.train(BC(hidden_sizes=()), env, **options)
    assert same_result(jaxrl.resume(tmp_path, data=data), whole)


def test_a_wrapped_env_is_the_users_own():
    import gymnax

    with pytest.raises(Foreign):
        build(describe(envs.from_gymnax(*gymnax.make("CartPole-v1"))))


def test_an_offline_run_knows_its_data(tmp_path):
    first, other = (jaxrl.data.collect("random", probes.Bandit(), steps=50, seed=s) for s in (0, 1))
    first.save(tmp_path / "data.h5")
    agent, out = BC(hidden_sizes=(), batch_size=4), tmp_path / "run"
    data = jaxrl.data.load(tmp_path / "data.h5")
    partial = jaxrl.train(agent, data=data, steps=20, out=out, callback=stop_at(5))
    (tmp_path / "data.h5").rename(tmp_path / "moved.h5")
    assert same_result(jaxrl.load(out), partial)
    before = contents(out)
    with pytest.raises(ConfigError, match=r"needs its data.*no such file"):
        jaxrl.resume(out)
    with pytest.raises(ConfigError, match="trained on other data"):
        jaxrl.resume(out, data=other)
    wider = jaxrl.data.load(tmp_path / "moved.h5", action_space=jaxrl.Box(0, 9, (1,)))
    with pytest.raises(ConfigError, match="with the action_space"):
        jaxrl.resume(out, data=wider)
    assert contents(out) == before
    jaxrl.resume(out, data=first, callback=stop_at(10))
    (tmp_path / "moved.h5").rename(tmp_path / "data.h5")
    whole = jaxrl.train(agent, data=data, steps=20, out=tmp_path / "whole")
    assert same_result(jaxrl.resume(out), whole)


@pytest.mark.parametrize(
    ("given", "meant"),
    [("90s", "90s"), ("10m", "600s"), (".5h", "1800s"), ("0s", "0s"), (1e3, 1000)],
)
def test_checkpoint_periods(given, meant):
    assert cadence.checked(given) == meant


def test_checkpoints_by_time_and_by_default(tmp_path):
    train(out=tmp_path / "often", checkpoint_every="0s", steps=160)
    train(out=tmp_path / "default", steps=160)
    assert (kept(tmp_path / "often"), kept(tmp_path / "default")) == ([96, 128, 160], [0, 160])
    slow = cadence.Cadence(None, 1)
    slow.saved(took=10)
    assert slow.seconds == 500


def test_a_file_that_is_no_policy_is_named(whole, half, tmp_path):
    path = tmp_path / "policy.npz"
    whole.policy.save(path)
    arrays, data = dict(np.load(path)), path.read_bytes()
    with pytest.raises(ConfigError, match="load_policy"):
        jaxrl.load(path)
    with pytest.raises(ConfigError, match=r"jaxrl\.load\."):
        jaxrl.load_policy(half)
    for broken in b"", data[: len(data) // 2], data[:200] + bytes(40) + data[240:], b"\x80\x04.":
        path.write_bytes(broken)
        with pytest.raises(ConfigError, match="damaged"):
            jaxrl.load_policy(path)
    newer = str(arrays["description"]).replace('"version": 3', '"version": 4')
    np.savez(path, **arrays | {"description": newer})
    with pytest.raises(ConfigError, match="Upgrade jaxrl"):
        jaxrl.load_policy(path)
    np.savez(path, **dict(list(arrays.items())[1:]))
    with pytest.raises(ConfigError, match="is absent in"):
        jaxrl.load_policy(path)


def test_a_policy_needs_no_optimizer_passed_back(whole, tmp_path):
    agent = SMALL.replace(learning_rate=optax.linear_schedule(1e-3, 0, 9), optimizer=optax.adam)
    whole.policy.replace(agent=agent).save(tmp_path / "policy.npz")
    obs = {"cue": 1, "noise": np.ones(2)}
    assert jaxrl.load_policy(tmp_path / "policy.npz")(obs) == whole.policy(obs)


def test_an_exported_policy_runs_without_jaxrl(whole, tmp_path, python):
    whole.policy.export(tmp_path / "policy.jax")
    code = """
import sys, jax, numpy as np
policy = jax.export.deserialize(bytearray(open("policy.jax", "rb").read()))
for size in 2, 3:
    print(*policy.call({"cue": np.arange(size, dtype="i") % 2, "noise": np.ones((size, 2), "f")}))
assert not {"jaxrl", "flax"} & set(sys.modules)
"""
    actions = whole.policy({"cue": [0, 1, 0, 1, 0], "noise": np.ones((5, 2))})
    assert python("-c", code).stdout.split() == [str(action) for action in actions]


def test_the_command_line_resumes_evaluates_and_plots(half, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(jaxrl, "setup", lambda **_: None)
    assert main(["resume", str(half), "--steps", "1k", "--checkpoint-every", "2m"]) == 0
    assert "after 992 steps" in capsys.readouterr().out
    assert json.loads((half / "run.json").read_text())["checkpoint_every"] == "120s"
    run = jaxrl.load(half)
    assert main(["eval", str(half), "--episodes", "32"]) == 0
    assert f"{jaxrl.evaluate(run.policy, run.env).mean():.2f}" in capsys.readouterr().out
    assert main(["plot", str(half), "--metric", "entropy", "--out", str(tmp_path / "a.svg")]) == 0
    assert "Entropy" in (tmp_path / "a.svg").read_text()
    run.policy.save(tmp_path / "policy.npz")
    for arguments, message in [
        (["eval", tmp_path / "policy.npz"], "Pass --env"),
        (["eval", half, "--env", "CartPole-v1"], "must match"),
        (["resume", tmp_path], "holds no run"),
        (["train", "ppo", "CartPole-v1", "--out", half], "jaxrl resume"),
    ]:
        assert main(list(map(str, arguments))) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["run-1", pytest.param("sweep-1", marks=pytest.mark.full)])
def test_format_version_1_opens_and_resumes(name, tmp_path):
    folder = shutil.copytree(STORED / name, tmp_path / name)
    result, table = jaxrl.load(folder), pandas.read_csv(folder / "metrics.csv")
    assert identical(result.returns.ravel(), table["return"].dropna().to_numpy("f"))
    run = result if name == "run-1" else result.run(1, 0)
    assert (run.state.steps, run.finished) == (64, False)
    assert run.env.params.g == 9
    expected = json.loads((STORED / "actions-1.json").read_text())
    assert_close(run.policy(np.eye(3)), np.array(expected[name]))
    assert jaxrl.resume(folder).steps.max() == 128


def test_a_sweep_that_two_processes_stored_in_format_version_2_opens_and_resumes(tmp_path):
    folder = shutil.copytree(STORED / "sweep-2", tmp_path / "sweep")
    sweep, table = jaxrl.load(folder), pandas.read_csv(folder / "metrics.csv")
    assert identical(sweep.returns.ravel(), table["return"].dropna().to_numpy("f"))
    actions = [sweep.run(0, seed).best_policy(np.eye(3)) for seed in sweep.seeds]
    assert_close(np.array(actions), np.array(json.loads((STORED / "actions-2.json").read_text())))
    assert jaxrl.resume(folder).steps.max() == 128


def test_a_search_of_format_version_1_opens():
    search = jaxrl.load(STORED / "search-1")
    assert search.test.seeds == [1000, 1001]
    record = json.loads((STORED / "search-1" / "run.json").read_text())
    assert search.test.scores()[:, 0].tolist() == record["rounds"][-1]["scores"][0]
    assert len(search.to_frame()) == 4


def test_a_search_whose_round_has_a_newer_format_is_refused(tmp_path):
    folder = shutil.copytree(STORED / "search-1", tmp_path / "search")
    record = folder / "test-2" / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"version": 99}))
    with pytest.raises(jaxrl.ConfigError, match="version 99"):
        jaxrl.load(folder).test.scores()


def test_a_policy_of_format_version_1_opens():
    expected = json.loads((STORED / "actions-1.json").read_text())["run-1"]
    assert_close(jaxrl.load_policy(STORED / "policy-1.npz")(np.eye(3)), np.array(expected))


def test_the_stored_examples_hold_no_path():
    """Orbax notes where it wrote. Cut that from a new example, and renew its checksums."""
    notes = list(STORED.rglob("commit_success.txt"))
    assert notes
    assert not [note for note in notes if "/" in note.read_text()]


class Reporting(Fixed):
    metric = "old"

    def update(self, state, batch, key, clock):
        return state, {self.metric: jnp.float32(3)}


def test_a_renamed_metric_keeps_its_history(tmp_path):
    renamed = type("Reporting", (Reporting,), {"metric": "new"})
    jaxrl.train(Reporting(), probes.Constant(), steps=8, out=tmp_path)
    run = jaxrl.resume(tmp_path, agent=renamed(), steps=16)
    table = pandas.read_csv(tmp_path / "metrics.csv")
    for metrics in run.metrics, jaxrl.load(tmp_path, agent=renamed()).metrics, table:
        np.testing.assert_array_equal(metrics["old"], [3, 3, np.nan, np.nan])
        np.testing.assert_array_equal(metrics["new"], [np.nan, np.nan, 3, 3])


def test_members_with_different_metrics_are_gathered_by_name():
    first = History(1, ["a"], {4: np.float32([[1]])})
    second = History(1, ["b", "a"], {4: np.float32([[2], [3]])})
    both = History.gathered([(first, 0), (second, 0)])
    np.testing.assert_equal(both.at(4), (["a", "b"], [[1, np.nan], [3, 2]]))


def once_at(step, action):
    pending = [action]
    return lambda report: report.step >= step and pending and pending.pop()()


def replace_with_another_run(out):
    shutil.rmtree(out)
    shutil.copytree(STORED / "run-1", out)


@pytest.mark.parametrize(
    ("mishap", "where"),
    [
        pytest.param(
            lambda out: out.rename(out.with_name("moved")),
            "moved",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="follows by /proc"),
        ),
        (shutil.rmtree, "run"),
        (lambda out: (out / "run.json").unlink(), "run"),
        (replace_with_another_run, "run-2"),
    ],
)
@pytest.mark.parametrize("while_writing", [False, True])
def test_a_folder_that_goes_away_loses_nothing(mishap, where, while_writing, tmp_path, monkeypatch):
    out, options = tmp_path / "run", {"steps": 16, "callback": once_at(8, lambda: mishap(out))}
    if while_writing:
        meanwhile, saving = options.pop("callback"), checkpoints.Saving

        def disturbed(path, *arguments):
            meanwhile(types.SimpleNamespace(step=int(path.name)))
            return saving(path, *arguments)

        monkeypatch.setattr(checkpoints, "Saving", disturbed)
    with pytest.warns(UserWarning, match="during training"):
        run = jaxrl.train(Reporting(), probes.Constant(), out=out, **options)
    assert same_result(jaxrl.load(tmp_path / where, agent=Reporting()), run)
    assert len(pandas.read_csv(tmp_path / where / "metrics.csv")) == 4
    if not while_writing:
        there = jaxrl.load(out, agent=None if where == "run-2" else Reporting())
        assert there.state.steps == (64 if where == "run-2" else 16)
        assert list((tmp_path / where).glob("tensorboard/seed-0/events*"))


@pytest.mark.full
def test_a_deleted_folder_gets_its_init_back(whole, tmp_path):
    out = tmp_path / "run"
    with pytest.warns(UserWarning, match="removed during training"):
        warm = train(init=whole, seed=1, out=out, callback=once_at(1, lambda: shutil.rmtree(out)))
    shutil.rmtree(out / "checkpoints")
    assert same_result(jaxrl.resume(out), warm)


@pytest.mark.parametrize("mishap", [shutil.rmtree, lambda out: out.rename(out.with_name("moved"))])
def test_a_search_outlives_its_folder(mishap, tmp_path):
    out, options = tmp_path / "run", {"steps": 8, "space": {"action": [0.0]}, "trials": 1}
    callback = once_at(4, lambda: mishap(out))
    with pytest.warns(UserWarning, match="during training"):
        jaxrl.tune(Fixed(), probes.Constant(), **options, test_seeds=2, out=out, callback=callback)
    assert jaxrl.load(out, agent=Fixed()).test.finished
    assert jaxrl.load(out / "round-1", agent=Fixed()).finished


def test_a_refused_write_is_one_message(python):
    code = """
import pathlib, resource, numpy
from jaxrl._storage import checkpoints
arrays = {str(i): numpy.random.default_rng(i).random(3000) for i in range(40)}
resource.setrlimit(resource.RLIMIT_FSIZE, (6000, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
for name in "packed", "[unpacked]":
    try:
        checkpoints.write(pathlib.Path(name, "0"), checkpoints.Checkpoint(arrays, {}))
    except OSError as error:
        print(error)
"""
    done = python("-c", code)
    assert (done.stdout, done.stderr) == ("File too large\n" * 2, "")


def test_init_copies_a_subclasss_networks_unless_it_names_its_weights():
    class State(PPOState):
        predictor: object
        its_optimizer: object

    class Curious(PPO):
        def init(self, key, spec):
            extra = nn.Dense(2).init(key, jnp.ones(1))
            state = super().init(key, spec)
            return State(**vars(state), predictor=extra, its_optimizer=optax.adam(1).init(extra))

    class Declared(Curious):
        weights = PPO.weights

    def start(kind):
        agent = kind(hidden_sizes=())
        state = jax.eval_shape(lambda: agent.init(jax.random.key(0), jaxrl.Spec.of(probes.Match())))
        state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), state)
        earlier = types.SimpleNamespace(agent=jax.tree.map(np.ones_like, state))
        weights = warm_start.weights_of(types.SimpleNamespace(state=earlier), agent)
        state = warm_start.apply(agent, state, weights)
        return [np.any(jax.tree.leaves(x)[-1]) for x in (state.predictor, state.its_optimizer)]

    assert start(Curious) == [True, False]
    assert start(Declared) == [False, False]
