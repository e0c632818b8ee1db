import dataclasses
import re

import pytest

import jaxrl
from jaxrl import agents, envs
from jaxrl._cli import main
from jaxrl.tuning import LogUniform, Uniform


@pytest.fixture(autouse=True)
def _leave_this_process_unconfigured(monkeypatch):
    monkeypatch.setattr(jaxrl, "setup", lambda **_: None)


def test_flags_override_the_preset(monkeypatch):
    calls = []

    def train(agent, env, **options):
        calls.append((agent, env, options))
        raise KeyboardInterrupt

    monkeypatch.setattr(jaxrl, "train", train)
    flags = (
        "--steps 1.5M --seed 3 --learning-rate 3e-4 --hidden-sizes 32 16 --no-normalize-obs "
        "--max-grad-norm none --activation relu --epochs 2 --env-params g=5 max_episode_steps=9"
    )
    assert main(["train", "ppo", "Pendulum-v1", *flags.split()]) == 130
    ((agent, env, options),) = calls
    assert agent == agents.preset("ppo", "Pendulum-v1").agent.replace(
        learning_rate=3e-4,
        hidden_sizes=(32, 16),
        normalize_obs=False,
        max_grad_norm=None,
        activation="relu",
        epochs=2,
    )
    assert (env.params.g, env.max_episode_steps) == (5, 9)
    assert (options["steps"], options["seed"]) == (1_500_000, 3)


@pytest.fixture
def called(monkeypatch, tmp_path):
    """The keywords with which a command calls `sweep` or `tune`."""
    monkeypatch.chdir(tmp_path)

    def run(command, toml=""):
        calls = []

        def record(**options):
            calls.append(options)
            raise KeyboardInterrupt

        (tmp_path / "job.toml").write_text(toml)
        monkeypatch.setattr(jaxrl, command.split()[0], record)
        assert main(command.split()) == 130
        return calls[0]

    return run


def test_a_sweep_from_flags_equals_one_from_a_file(called):
    axes = "learning-rate=1e-4,1e-3 hidden_sizes=8,16x16 env.length=0.5,1 activation=relu"
    from_flags = called(f"sweep ppo CartPole-v1 --grid {axes} --steps 5k --seeds 3 --epochs 2")
    toml = """
agent = "ppo"
env = "CartPole-v1"
steps = "5k"
seeds = 9
epochs = 2
[grid]
learning_rate = [1e-4, 1e-3]
hidden_sizes = [[8], [16, 16]]
env.length = [0.5, 1]
activation = ["relu"]
"""
    from_file = called("sweep job.toml --seeds 3", toml)
    assert from_flags["grid"].pop("hidden_sizes") == [(8,), (16, 16)]
    assert from_file["grid"].pop("hidden_sizes") == [[8], [16, 16]]
    assert from_flags == from_file
    assert from_file["grid"]["env.length"] == [0.5, 1]
    assert (from_file["agent"].epochs, from_file["steps"], from_file["seeds"]) == (2, 5000, 3)


def test_each_agent_in_a_comparison_has_its_preset_for_each_env(called):
    configs = called("sweep ppo,dqn CartPole-v1,Acrobot-v1 --gamma 0.9")["configs"]
    agent, steps = agents.preset("dqn", "Acrobot-v1")
    assert len(configs) == 4
    assert (configs[3]["agent"], configs[3]["steps"]) == (agent.replace(gamma=0.9), steps)
    assert configs[3]["env"].name == "Acrobot-v1"
    toml = 'agent = "ppo"\nenv = "CartPole-v1"\n[[configs]]\nepochs = 1\n[[configs]]\nagent = "dqn"'
    first, second = called("sweep job.toml", toml)["configs"]
    assert (first["epochs"], type(first["agent"]), type(second["agent"])) == (
        1,
        agents.PPO,
        agents.DQN,
    )


def test_a_search_from_flags_equals_one_from_a_file(called):
    ranges = "learning_rate=log:1e-4:1e-2 epochs=int:2:8 activation=tanh,relu"
    toml = """
agent = "ppo"
env = "CartPole-v1"
method = "halving"
[space]
learning_rate = {log = [1e-4, 1e-2]}
epochs = {linear = [2, 8], integer = true}
activation = ["tanh", "relu"]
"""
    options = called(f"tune ppo CartPole-v1 --method halving --space {ranges}")
    assert options == called("tune job.toml", toml)
    assert options["space"] == {
        "learning_rate": LogUniform(1e-4, 1e-2),
        "epochs": Uniform(2, 8, integer=True),
        "activation": ["tanh", "relu"],
    }


@pytest.mark.parametrize(
    ("command", "toml", "message"),
    [
        ("sweep", "[grid", "job.toml is not valid TOML"),
        ("sweep", "stpes = 5", "job.toml: Unknown key 'stpes'. Did you mean 'steps'"),
        ("sweep", "steps = 'many'", "steps = 'many' is not valid"),
        ("sweep", "steps = [1, 2]", "steps must be one value"),
        ("sweep", "seeds = true", "wrong type"),
        ("sweep", "grid = 3", "must be a table"),
        ("sweep", "configs = [1]", "[[configs]]"),
        ("sweep", "[grid]\ngama = [0.9]", "Did you mean 'gamma'"),
        ("sweep", "[grid]\ngamma = []", "one value or more"),
        ("sweep", "[grid]\nenv = [1]", "must hold names"),
        ("sweep", "gamma = 0.5\n[grid]\ngamma = [0.9]", "gamma is both set and varied"),
        ("sweep", "seeds = [[1], 2]", "whole number"),
        ("sweep", "num-evals = 1\nnum_evals = 2", "gives num_evals twice"),
        ("sweep", "[grid]\nenv.length = [1]\n'env.length' = [2]", "gives env.length twice"),
        ("tune", "", "Give the ranges"),
        ("tune", "[space]\nclip = {log = [0, 1]}", "clip: LogUniform"),
        ("tune", "[space]\nclip = {lo = 0}", "clip must be a list"),
        ("tune", "[space]\nclip = {}", "clip must be a list"),
        ("tune", "seeds = [1]\ntest_seeds = [1]\n[space]\nclip = [0.1]", "both tuning and test"),
    ],
)
def test_a_bad_file_is_named(command, toml, message, tmp_path, capsys):
    (tmp_path / "job.toml").write_text(f'agent = "ppo"\nenv = "CartPole-v1"\n{toml}')
    assert main([command, str(tmp_path / "job.toml")]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("sweep ppo CartPole-v1 --grid gamma=0.9 gamma=0.5", "--grid gives gamma twice"),
        ("sweep ppo CartPole-v1 --grid gae-lambda=1 --grid gae_lambda=0", "gae_lambda twice"),
        ("tune ppo CartPole-v1 --space gamma=0:1 gamma=0.5,1", "--space gives gamma twice"),
        ("train ppo CartPole-v1 --env-params length=1 length=2", "gives length twice"),
        ("data info a.csv --columns obs=x obs=y", "--columns gives obs twice"),
        ("sweep ppo CartPole-v1 --env-params length=1 --grid env.length=2", "set and varied"),
        (f"train ppo CartPole-v1 --plot {'x' * 300}.png", "too long"),
        (f"eval {'x' * 300}", "too long"),
    ],
)
def test_nothing_given_is_dropped(command, message, capsys, monkeypatch):
    for name in "train", "sweep", "tune":
        monkeypatch.setattr(jaxrl, name, None)
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err


def test_a_flag_overrides_a_file_quietly_and_another_flag_aloud(called, capsys):
    toml = 'agent = "ppo"\nenv = "CartPole-v1"\n[grid]\ngamma = [0.9]\nclip = [0.1]'
    assert called("sweep job.toml --grid gamma=0.5", toml)["grid"] == {
        "gamma": [0.5],
        "clip": [0.1],
    }
    assert "last" not in capsys.readouterr().err
    assert called("sweep ppo CartPole-v1 --gamma 0.9 --gamma=0.5")["agent"].gamma == 0.5
    assert "--gamma is given 2 times" in capsys.readouterr().err


@pytest.mark.full
def test_tune_then_plot_and_watch(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for command in [
        "tune ppo CartPole-v1 --steps 4k --space clip=0.1:0.3 --trials 5 --out a --plot a.png",
        "sweep ppo CartPole-v1 --steps 4k --grid clip=0.1,0.3 --seeds 5 --out b",
        "resume a",
        "plot a b",
        "eval a --render",
    ]:
        assert main(command.split()) == 0
    assert "10 fresh seeds" in capsys.readouterr().out
    assert {"a.png", "plot.png", "episode.gif"} < {path.name for path in tmp_path.iterdir()}


@pytest.mark.parametrize("name", ["", *agents.names()])
def test_help_comes_from_the_fields(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(f"train {name} --help".split())
    text = " ".join(capsys.readouterr().out.split())
    for spec in dataclasses.fields(agents.preset(name or "ppo").agent):
        if spec.name in ("surrogate", "pretrained"):  # which no flag can give
            assert f"--{spec.name}" not in text
            continue
        assert f"--{spec.name.replace('_', '-')}" in text
        assert spec.metadata["help"] in text


def test_collect_describe_and_train(tmp_path, capsys, monkeypatch):
    def output(command):
        assert main(command.split()) == 0
        return " ".join(capsys.readouterr().out.split())

    monkeypatch.chdir(tmp_path)
    output("data collect random Pendulum-v1 --steps 2k --out swings.h5")
    summary = output("data info swings.h5")
    for part in "jaxrl, version 3", "float32[1] from -2 to 2", "0 terminated, 10 truncated":
        assert part in summary
    flags = "--data swings.h5 --steps 20 --no-progress"
    assert "Greedy return after 20 steps" in output(f"train bc Pendulum-v1 {flags}")
    assert "held out action_error" in output(f"train bc {flags}")

    (tmp_path / "log.csv").write_text("run;x;u;r\n1;0,5;1;1\n1;1,5;0;2\n2;2,5;1;4\n")
    summary = output("data info log.csv --columns obs=x action=u episode=run")
    assert "mean 3.5, from 3 to 4" in summary
    assert "Assumed The file does not say why episodes ended" in summary


def test_list(capsys):
    assert main(["list"]) == 0
    listed = set(capsys.readouterr().out.split())
    assert {"ppo", "CartPole-v1", "brax/hopper", "gymnasium/<name>", "pgx/<name>"} <= listed


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "required: command"),
        ("trian", "Did you mean 'train'"),
        ("train ppo", "needs an env"),
        ("train iql Pendulum-v1", "learns from a data set"),
        ("train iql Pendulum-v1 --data missing.h5", "missing.h5: there is no such file"),
        ("train iql Pendulum-v1 --endings truncated", "needs it"),
        ("trian ppo", "Did you mean 'train'"),
        ("plot x --kind curve", "curves"),
        ("data inf x", "Did you mean 'info'"),
        ("data info x --colums a=b", "Did you mean '--columns'"),
        ("data info x --columns obs", "ROLE=NAME"),
        ("data collect random CartPole-v1 --out .", "exists"),
        ("data collect sac CartPole-v1 --out x.h5 --epsilon 2", "[0, 1]"),
        ("train pppo CartPole-v1", "Did you mean 'ppo'"),
        ("train ppo CartPole-v0", "Did you mean 'CartPole-v1'"),
        ("train ppo CartPole-v1 --lerning-rate 1", "Did you mean '--learning-rate'"),
        ("train ppo CartPole-v1 --gamma 1.5", "must be in [0, 1]"),
        ("train ppo CartPole-v1 --gamma high", "invalid number value"),
        ("train ppo CartPole-v1 --num-minibatches 7", "does not divide"),
        ("train ppo CartPole-v1 --steps 10", "one iteration"),
        ("train ppo CartPole-v1 --steps lots", "500k"),
        ("train dqn Pendulum-v1", "needs Discrete actions"),
        ("train td3 CartPole-v1", "needs Box actions"),
        ("sweep ppo,td3 CartPole-v1 --no-progress", "needs Box actions"),
        ("train dqn CartPole-v1 --buffer-size 500", "cannot hold warmup_steps"),
        ("train dqn CartPole-v1 --buffer-size 1000M --seeds 1000", "Lower buffer_size"),
        ("train ppo CartPole-v1 --seed 1 --seeds 2", "not allowed with"),
        ("train ppo CartPole-v1 --seeds 0", "1 or more"),
        ("train ppo CartPole-v1 --network cnn", "needs an observation shaped"),
        ("train ppo CartPole-v1 --env-params length", "NAME=VALUE"),
        ("train ppo CartPole-v1 --env-params name=x", "Unknown CartPole-v1 parameter"),
        ("train ppo CartPole-v1 --plot missing/curve.png", "folder that exists"),
        ("train ppo CartPole-v1 --plot curve.txt", ".png"),
    ],
)
def test_bad_input_gets_one_line(command, message, capsys, no_compiling):
    for name in "CartPole-v1", "Pendulum-v1":
        envs.check(envs.make(name))  # gymnax computes its bounds with JAX
    with no_compiling():
        assert main([*command.split(), *["--no-progress"] * command.startswith("train ")]) == 2
    out, err = capsys.readouterr()
    assert not out
    assert message in err
    assert err.count("\n") == 1


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("train sac Reacher-misc", ["sac has no preset for Reacher-misc"]),
        ("train sac Pendulum-v1", []),
        ("train sac Pendulum-v1 --preset playground/CheetahRun --hardware accelerator", []),
        ("train sac Reacher-misc --preset mujoco", []),
        ("train sac Pendulum-v1 --preset mujuco", ["sac has no preset for mujuco"]),
        ("sweep ppo,sac Acrobot-v1 --grid gamma=0.9,0.99", ["sac has no preset for Acrobot-v1"]),
    ],
)
def test_a_fall_back_to_the_defaults_is_said_once(command, said, called, capsys):
    called(command)
    assert re.findall(r"\w+ has no preset for [\w-]+", capsys.readouterr().err) == said
