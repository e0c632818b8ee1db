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


def test_list(capsys):
    assert main(["list"]) == 0
    assert {"ppo", "CartPole-v1", "brax/hopper"} <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "required: command"),
        ("trian", "Did you mean 'train'"),
        ("train ppo", "required: env"),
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
