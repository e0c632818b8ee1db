import dataclasses

import pytest

import jaxrl
from jaxrl import agents, envs
from jaxrl._cli import main


@pytest.fixture(autouse=True)
def _leave_this_process_unconfigured(monkeypatch):
    monkeypatch.setattr(jaxrl, "setup", lambda: None)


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


@pytest.mark.parametrize("name", ["", *agents.names()])
def test_help_comes_from_the_fields(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(f"train {name} --help".split())
    text = " ".join(capsys.readouterr().out.split())
    for spec in dataclasses.fields(agents.preset(name or "ppo").agent):
        assert f"--{spec.name.replace('_', '-')}" in text
        assert spec.metadata["help"] in text


def test_collect_describe_and_train(tmp_path, capsys, monkeypatch):
    def output(command):
        assert main(command.split()) == 0
        return " ".join(capsys.readouterr().out.split())

    monkeypatch.chdir(tmp_path)
    output("data collect random Pendulum-v1 --steps 2k --out swings.h5")
    summary = output("data info swings.h5")
    for part in "jaxrl, version 1", "float32[1] from -2 to 2", "0 terminated, 10 truncated":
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
    assert {"ppo", "CartPole-v1", "brax/hopper"} <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "required: command"),
        ("trian", "Did you mean 'train'"),
        ("train ppo", "needs an env"),
        ("train iql Pendulum-v1", "learns from a data set"),
        ("train iql Pendulum-v1 --data missing.h5", "missing.h5: there is no such file"),
        ("train iql Pendulum-v1 --endings truncated", "needs it"),
        ("data inf x", "Did you mean 'info'"),
        ("data info x --colums a=b", "Did you mean '--columns'"),
        ("data info x --columns obs", "ROLE=NAME"),
        ("data collect random CartPole-v1 --out .", "exists"),
        ("data collect sac CartPole-v1 --out x.h5 --epsilon 2", "[0, 1]"),
        ("train pop CartPole-v1", "Did you mean 'ppo'"),
        ("train ppo CartPole-v0", "Did you mean 'CartPole-v1'"),
        ("train ppo CartPole-v1 --lerning-rate 1", "Did you mean '--learning-rate'"),
        ("train ppo CartPole-v1 --gamma 1.5", "must be in [0, 1]"),
        ("train ppo CartPole-v1 --gamma high", "invalid number value"),
        ("train ppo CartPole-v1 --num-minibatches 7", "does not divide"),
        ("train ppo CartPole-v1 --steps 10", "one iteration"),
        ("train ppo CartPole-v1 --steps lots", "500k"),
        ("train dqn Pendulum-v1", "needs Discrete actions"),
        ("train td3 CartPole-v1", "needs Box actions"),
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
