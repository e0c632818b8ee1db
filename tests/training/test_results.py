"""What a run or a sweep hands back, and stores, is what was trained."""

import json
import shutil
import tempfile

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import Fixed, assert_close, small, stop_at

import jaxrl
from jaxrl import ConfigError, envs, plots, stats
from jaxrl._cli import main
from jaxrl._describe import privacy
from jaxrl._storage.checkpoints import Saving
from jaxrl.parts import optimizers


class Aim(jaxrl.Env):
    bonus: float = 0.0
    max_episode_steps = 1
    observation_space, action_space = jaxrl.Box(shape=(1,)), jaxrl.Box(-1, 1, (1,))

    def reset(self, key):
        return jnp.zeros(1), jnp.zeros(1)

    def step(self, key, x, action):
        return x, x, self.bonus + action[0], True, False


class Climber(Fixed):
    """Its action rises by `rate` at each iteration."""

    rate: float = 0.1

    def act(self, state, memory, obs, key):
        return jnp.full((len(obs), 1), state), memory, ()

    def update(self, state, batch, key, clock):
        return state + self.rate, {"height": state[0]}


def assert_as_alone(sweep, rates, **options):
    for row, rate in enumerate(rates):
        member, alone = sweep.run(row, 0), jaxrl.train(Climber(rate=rate), Aim(), **options)
        assert member.finished
        for name in "returns", "steps", "metrics", "log_steps":
            assert_close(getattr(member, name), getattr(alone, name))
        assert member.state.steps == alone.state.steps
        for name in "policy", "best_policy":
            assert_close(getattr(member, name).state, getattr(alone, name).state)


def test_a_member_stops_as_it_would_alone_also_when_stop_at_is_raised(tmp_path):
    rates, options = [0.01, 0.09, 0.3], {"steps": 40, "num_evals": 5, "num_logs": 2}
    given, reports = {"agent": Climber(), "env": Aim()}, []
    with pytest.warns(UserWarning, match="interrupted"):
        jaxrl.sweep(
            **given,
            grid={"rate": rates},
            stop_at=0.5,
            out=tmp_path,
            callback=stop_at(16),
            **options,
        )
    sweep = jaxrl.resume(tmp_path, **given, callback=reports.append)
    assert sweep.steps[:, -1].tolist() == [40, 24, 8]
    assert max(x.step for x in reports if x.config["rate"] == 0.09) == 24
    assert plots.curves(tmp_path).lines[2].get_xdata().max() == 8
    for each in sweep, jaxrl.load(tmp_path, **given):
        assert_as_alone(each, rates, stop_at=0.5, **options)
    lifted = jaxrl.resume(tmp_path, **given, stop_at=np.inf)
    assert_as_alone(lifted, rates, **options)
    assert jaxrl.load(tmp_path, **given).steps[:, -1].tolist() == [40] * 3


def test_the_best_config_is_chosen_under_one_reward():
    configs = [{"rate": 0.0, "env.bonus": 10.0}, {"rate": 0.1, "env.bonus": 0.0}]
    assert jaxrl.sweep(Climber(), Aim(), configs=configs, steps=8).best().agent.rate == 0.1
    apart = jaxrl.sweep(Climber(), grid={"env": [Aim(), Aim(bonus=1)]}, steps=8)
    with pytest.raises(ConfigError, match="eval_env"):
        apart.best()
    assert apart.best(lambda run: run.returns[-1]).env.bonus == 1


def test_a_summary_with_no_env_keeps_the_grids_order():
    data, agent = jaxrl.data.collect("random", Aim(), steps=100), small("iql")
    sweep = jaxrl.sweep(agent, data=data, steps=50, num_evals=1, grid={"reward_scale": [9, 0.001]})
    assert np.diff(sweep.metrics["held_out_critic_loss"][:, 0, -1]) < 0
    assert str(sweep).index("reward_scale=9") < str(sweep).index("reward_scale=0.001")


def test_a_seed_counts_once_and_every_metric_can_be_drawn():
    first, second = (jaxrl.train(Climber(), Aim(), steps=8, seed=seed) for seed in (0, 1))
    assert "2 seeds" in plots.curves({"a": [first, second, first]}).get_ylabel()
    with pytest.raises(ConfigError, match="two different runs of seed 0"):
        plots.curves({"a": [first, jaxrl.train(Climber(rate=0.2), Aim(), steps=8)]})
    assert len(first.plot(metrics=True)) == len(first.metrics)


def test_an_interval_of_few_seeds_holds_the_mean_as_often_as_it_says():
    scores = np.random.default_rng(0).normal(size=(300, 4))
    found = [stats.interval(each, stats.mean, resamples=400) for each in scores]
    assert np.mean([low < 0 < high for _, low, high in found]) > 0.9


def test_a_generator_that_would_mix_seeds_is_refused():
    with jax.default_prng_impl("rbg"), pytest.raises(ConfigError, match="rbg"):
        jaxrl.sweep(Fixed(), Aim(), steps=8, seeds=2)


def test_an_extended_run_anneals_to_its_new_total(tmp_path):
    agent, env = small("ppo"), envs.make("CartPole-v1")
    short = jaxrl.train(agent, env, steps=64, out=tmp_path / "a")
    longer = jaxrl.resume(tmp_path / "a", steps=256)
    assert longer.state.clock.horizon == 8
    moved = jax.tree.map(
        lambda a, b: abs(a - b).max(), *(x.state.agent.params for x in (short, longer))
    )
    assert max(jax.tree.leaves(moved)) > 1e-4
    spent = agent.replace(learning_rate=optax.linear_schedule(1e-3, 0, 4))
    jaxrl.train(spent, env, steps=64, out=tmp_path / "b")
    with pytest.raises(ConfigError, match="learning_rate has come to zero"):
        jaxrl.resume(tmp_path / "b", agent=spent, steps=256)


class Faint(Fixed):
    """Its weight moves by the first step of Adam, on a gradient of 1e-7, at each iteration."""

    def update(self, state, batch, key, clock):
        adam = optimizers.build("adam", 1.0)
        return optimizers.step(adam, state, state * 0 - 1e-7, adam.init(state))[0], {}


def test_a_run_of_format_2_keeps_its_epsilon(tmp_path):
    given = {"agent": Faint(), "env": Aim()}
    assert jaxrl.train(**given, steps=4, out=tmp_path).state.agent[0] == pytest.approx(
        1 / 1.1, 1e-3
    )
    record = json.loads((tmp_path / "run.json").read_text())
    del record["begun_in"]
    (tmp_path / "run.json").write_text(json.dumps(record | {"version": 2}))
    for added in 1, 2:
        run = jaxrl.resume(tmp_path, **given, steps=4 + 4 * added)
        assert run.state.agent[0] == pytest.approx(1 / 1.1 + added / 101, 1e-3)


def test_a_final_checkpoint_that_fails_is_an_error_that_loses_nothing(
    tmp_path, monkeypatch, capsys
):
    start = Saving._start

    def full(self, checkpoint, step, keep):
        if step and "rescued" not in str(self._path):
            raise OSError(28, "No space left on device")
        start(self, checkpoint, step, keep)

    monkeypatch.setattr(Saving, "_start", full)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(jaxrl, "setup", lambda **_: None)
    with pytest.raises(jaxrl.CheckpointError, match=r"final checkpoint.*No space") as caught:
        jaxrl.train(Climber(), Aim(), steps=8, out=tmp_path / "run")
    (spare,) = tmp_path.glob("jaxrl-rescued-*")
    assert str(spare) in str(caught.value)
    for run in caught.value.result, jaxrl.load(spare, agent=Climber(), env=Aim()):
        assert (run.finished, run.state.agent[0]) == (True, pytest.approx(0.2))
    flags = "--steps=16 --num-envs=2 --rollout-length=4 --num-minibatches=1 --no-progress"
    assert main(["train", "ppo", "CartPole-v1", *flags.split(), "--out", f"{tmp_path}/b"]) == 1
    assert "final checkpoint" in capsys.readouterr().err


@pytest.mark.edits_code
def test_edited_code_does_not_pass_for_the_stored_policy(tmp_path, monkeypatch):
    given, file = {"agent": Climber(), "env": Aim()}, tmp_path / "policy.npz"
    jaxrl.train(**given, steps=8, out=tmp_path / "run").policy.save(file)
    jaxrl.sweep(**given, steps=8, seeds=2, out=tmp_path / "sweep")
    calls = [
        lambda: jaxrl.load_policy(file, agent=Climber()),
        lambda: jaxrl.load(tmp_path / "run", **given).policy,
        lambda: jaxrl.load(tmp_path / "sweep", **given).run(0, 1).policy,
    ]
    monkeypatch.setattr(Climber, "update", Fixed.update)  # which acting does not use
    assert [call()(jnp.zeros(1))[0] for call in calls] == [pytest.approx(0.2)] * 3
    act = Climber.act
    monkeypatch.setattr(Climber, "act", lambda self, state, *rest: act(self, -state, *rest))
    for call in calls:
        with pytest.raises(ConfigError, match="This Climber does not act as it did"):
            call()
    assert jaxrl.resume(tmp_path / "run", **given).returns[-1] == pytest.approx(0.2)


SECRET = "made-up-0123456789"
gymnasium.register("Remote-v0", lambda **_: gymnasium.make("CartPole-v1").unwrapped)


def holders(folder, text):
    return [x for x in folder.rglob("*") if x.is_file() and text.encode() in x.read_bytes()]


def test_no_secret_is_stored(tmp_path):
    def make():
        options = {"api_key": SECRET, "server": f"https://me:{SECRET}@example.invalid/a"}
        return envs.make("gymnasium/Remote-v0", headers={"Authorization": SECRET}, **options)

    jaxrl.train(small("ppo"), make(), steps=32, num_evals=1, out=tmp_path)
    with pytest.raises(ConfigError, match=r"not stored.*Pass it back as env="):
        jaxrl.load(tmp_path)
    with pytest.warns(UserWarning, match="new episodes"):
        assert jaxrl.resume(tmp_path, env=make(), steps=64).state.steps == 64
    assert not holders(tmp_path, SECRET)


@pytest.mark.parametrize(
    ("name", "is_secret"),
    [(x, True) for x in ("apiKey", "env.hf_token", "db_password", "AWS_SECRET_ACCESS_KEY", "auth")]
    + [(x, False) for x in ("eos_token", "obs_key", "author", "tokenizer", "activation")],
)
def test_what_counts_as_a_secret(name, is_secret):
    assert ("text" not in str(privacy.without_secrets({name: "text"}))) == is_secret


def test_no_local_path_is_stored_and_the_data_is_found_again(tmp_path, monkeypatch):
    (data := tmp_path / "elsewhere" / "data.h5").parent.mkdir()
    env, out = envs.make("Pendulum-v1", max_episode_steps=5), tmp_path / "shared"
    jaxrl.data.collect("random", env, steps=40).save(data)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    run = jaxrl.train(small("bc"), env, data=jaxrl.data.load(data), steps=4, out=out)
    run.policy.save(out / "policy.npz")
    for suffix in "jax", "onnx", "h":
        run.policy.export(out / f"policy.{suffix}")
    assert not holders(out, tmp_path.name) + holders(out, jaxrl.__path__[0])
    assert not holders(out, "test_results")
    moved = out.rename(tmp_path.with_name(f"{tmp_path.name}-moved"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another machine's"))
    with pytest.raises(ConfigError, match=r"data\.h5.*Pass it as data="):
        jaxrl.resume(moved, steps=6)
    assert jaxrl.resume(shutil.copytree(moved, out), steps=6).finished  # It lies beside it again.
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    assert jaxrl.resume(moved, steps=6).finished  # by this machine's note


@pytest.mark.parametrize(
    "name", ["ppo", *(pytest.param(name, marks=pytest.mark.full) for name in ("sac", "iql"))]
)
def test_jaxs_debugging_tools_pass_a_healthy_run(name):
    agent = small(name, hidden_sizes=(4,))
    env = envs.make("Pendulum-v1", max_episode_steps=6)  # of which the first log sees no ending
    data = jaxrl.data.collect("random", env, steps=40) if name == "iql" else None
    options = {"steps": 2 if data else 64, "num_evals": 1, "eval_episodes": 1}
    usual = jaxrl.train(agent, env, data=data, **options)
    with jax.debug_nans(True):
        pure = jaxrl.make_train(env, **options)(agent, jax.random.key(0), data)
        checked = jaxrl.train(agent, None if data else env, data=data, **options)
    assert_close(pure.returns, usual.returns)
    assert checked.finished


def test_training_runs_in_python_under_disable_jit():
    seen = []

    class Printing(Climber):
        def update(self, state, batch, key, clock):
            if not isinstance(state, jax.core.Tracer):
                seen.append(float(state[0]))
            return super().update(state, batch, key, clock)

    with jax.disable_jit(), jax.debug_nans(True):
        run = jaxrl.train(Printing(), Aim(), steps=8, num_evals=1, eval_episodes=1)
    assert seen == pytest.approx([0, 0.1])
    assert run.returns == pytest.approx([0.2])
    with jax.disable_jit():
        sweep = jaxrl.sweep(Climber(), Aim(), steps=8, seeds=2, num_evals=1, eval_episodes=1)
    assert sweep.returns.ravel() == pytest.approx([0.2, 0.2])
