"""Wrappers, physical parameters, privileged observations and Playground."""

import importlib.util
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Fixed, assert_close, collect, counter_through, identical

import jaxrl
from jaxrl import Box, ConfigError, Discrete, MultiDiscrete, envs
from jaxrl._describe import labels
from jaxrl._describe.description import describe
from jaxrl._loading.objects import build
from jaxrl.agents import PPO, SAC, TD3
from jaxrl.envs import probes
from jaxrl.envs._wrappers import wrappers

KEY, full = jax.random.key(0), pytest.mark.full
ALL = {"hide": "velocity", "randomize": {"length": (0.3, 1)}, "action_repeat": 2, "frame_stack": 3}


def test_frames_begin_afresh_with_each_episode_and_keep_the_final_one():
    rollout, _ = collect(envs.frame_stack(probes.Counter(), 3), 4)
    assert rollout.obs[:, 0].tolist() == [[0, 0, 0], [0, 0, 1], [0, 1, 2], [0, 0, 0]]
    assert rollout.next_obs[2, 0].tolist() == [1, 2, 3]


def test_frames_of_images_and_of_discrete_entries():
    images, mixed = (
        envs.make("Breakout-MinAtar", frame_stack=2),
        envs.frame_stack(probes.Match(), 2),
    )
    assert images.observation_space == Box(0, 1, (10, 10, 8), bool)
    assert mixed.observation_space == {"cue": MultiDiscrete([2, 2]), "noise": Box(shape=(4,))}
    envs.check(images), envs.check(mixed)


@pytest.mark.parametrize("adapter", ["own", "gymnax"])
def test_a_repeat_adds_up_rewards_and_stops_at_the_limit(adapter):
    env = envs.action_repeat(counter_through(adapter, limit=7), 3)
    rollout, _ = collect(env, 4)
    assert env.max_episode_steps == 3
    assert rollout.reward.ravel().tolist() == [3, 3, 1, 3]
    assert rollout.next_obs.ravel().tolist() == [3, 6, 7, 3]
    assert rollout.truncated.ravel().tolist() == [0, 0, 1, 0]
    assert env.replace(max_episode_steps=5).max_episode_steps == 5


def test_a_repeat_stops_at_a_termination():
    rollout, _ = collect(envs.action_repeat(probes.Bandit(max_episode_steps=9), 4), 1)
    assert (rollout.reward.item(), rollout.terminated.item(), rollout.truncated.item()) == (
        -1,
        1,
        0,
    )


def test_hiding_keeps_the_rest_and_may_show_all_to_critics():
    whole, _ = jax.jit(envs.make("CartPole-v1").reset)(KEY)
    obs, _ = jax.jit(envs.hide(envs.make("CartPole-v1"), privileged=True).reset)(KEY)
    assert identical(obs, {"state": np.asarray(whole)[[0, 2]], "privileged_state": whole})


@full
@pytest.mark.parametrize("name", [name for name in wrappers._VELOCITIES if "brax/" in name])
def test_what_is_hidden_of_a_brax_env_is_its_joint_velocities(name):
    env = envs.hide(envs.make(name, backend="generalized"))
    obs, (state, _) = jax.jit(env.env.reset)(KEY)
    assert_close(np.asarray(obs)[list(env.entries)], state.pipeline_state.qd)


def test_each_episode_draws_its_own_parameters_and_the_physics_follows():
    nominal = envs.make("CartPole-v1", max_episode_steps=3)
    env = envs.randomize(nominal, length=(0.25, 2), gravity=(5, 6), privileged=True)
    rollout, _ = jax.device_get(collect(env, 6, num_envs=32))
    drawn = rollout.obs["privileged_parameters"]  # gravity, length
    assert (drawn[:3] == drawn[0]).all()
    assert len(np.unique(drawn[..., 1])) == 64
    assert 0.25 <= drawn[..., 1].min() < 0.5 < 1.75 < drawn[..., 1].max() <= 2

    _, (values, state) = jax.jit(env.reset)(KEY)
    same = nominal.replace(gravity=float(values[0]), length=float(values[1]))
    assert_close(
        jax.jit(env.step)(KEY, (values, state), 1)[0]["state"], jax.jit(same.step)(KEY, state, 1)[0]
    )


def settled(env, action=0.5, steps=30):
    def step(state, _):
        obs, state, *_ = env.step(KEY, state, jnp.full(env.action_space.shape, action))
        return state, obs

    return jax.lax.scan(step, env.reset(KEY)[1], length=steps)[1][-1]


def check_physics(env, names):
    """Each parameter acts, and at its neutral value changes nothing."""
    neutral = {"gravity": 9.81, "mass_scale": 1, "friction_scale": 1, "motor_scale": 1}
    play = jax.jit(lambda values: settled(env.replace(**values)))
    neutral = {name: float(neutral[name]) for name in names}
    usual = play(neutral)
    assert_close(usual, jax.jit(settled)(env), rtol=1e-2, atol=1e-2)
    for name, value in neutral.items():
        changed = play(neutral | {name: value / (200 if name == "friction_scale" else 2)})
        assert np.abs(changed - usual).max() > 1e-2, name


@pytest.mark.release
@pytest.mark.parametrize("backend", ["generalized", "spring", "positional", "mjx"])
def test_braxs_physical_parameters_act(backend):
    names = ["gravity", "friction_scale", "motor_scale"]
    names += ["mass_scale"] * (backend in ("generalized", "mjx"))  # the others even out its links
    check_physics(envs.make("brax/hopper", backend=backend), names)


@pytest.mark.release
@pytest.mark.parametrize("backend", ["generalized", "mjx"])
@pytest.mark.parametrize("name", ["inverted_pendulum", "reacher"])  # whose inertia is armature
def test_twice_the_mass_with_twice_the_force_moves_nearly_alike(backend, name):
    env = envs.make(f"brax/{name}", backend=backend)
    play = jax.jit(lambda m, f: settled(env.replace(mass_scale=m, motor_scale=f), 0.1, steps=2))
    assert_close(play(2.0, 2.0), play(1.0, 1.0), rtol=0.1, atol=0.02)  # but for damping
    assert not np.allclose(play(2.0, 1.0), play(1.0, 1.0), rtol=0.1, atol=0.02)


@full
def test_a_brax_wrapper_of_your_own_does_not_hide_a_parameter():
    import brax.envs

    env = envs.from_brax(brax.envs.Wrapper(envs.make("brax/inverted_pendulum").unwrapped))
    check_physics(env, ["motor_scale"])


@full
def test_training_on_randomised_brax_with_a_privileged_critic(tmp_path):
    plain = envs.make("brax/inverted_pendulum", backend="spring", max_episode_steps=20)
    env = envs.randomize(plain, motor_scale=(0.5, 2), gravity=(5, 15), privileged=True)
    run = jaxrl.train(PPO(num_envs=4, rollout_length=16), env, steps=128)
    assert np.isfinite(run.returns).all()
    assert jaxrl.render(run.policy, env).suffix == ".html"


@pytest.mark.parametrize("kind", [PPO, SAC, TD3])
def test_only_critics_have_weights_for_a_privileged_entry(kind):
    spec = jaxrl.Spec({"state": Box(shape=(3,)), "privileged_x": Box(shape=(4,))}, Box(-1, 1, (1,)))
    params = jax.eval_shape(lambda: kind().init(KEY, spec)).params
    params = params.get("params", params)
    widths = {
        part: {
            x.shape[-2]
            for path, x in jax.tree.leaves_with_path(params[part])
            if "kernel" in str(path)
        }
        for part in ("actor", "critic")
    }
    assert widths == {"actor": {3, 64}, "critic": {7 if kind is PPO else 8, 64}}


def test_a_policy_acts_without_its_privileged_entries():
    env = envs.hide(envs.make("Pendulum-v1"), privileged=True)
    agent = PPO(hidden_sizes=(4,))
    policy = jaxrl.Policy.of(
        agent, jax.jit(agent.init, static_argnums=1)(KEY, jaxrl.Spec.of(env)), env
    )
    seen = {"state": np.eye(2, dtype="f")}
    expected = policy(seen | {"privileged_state": np.ones((2, 3))})
    assert_close((policy(seen), policy.export().call(seen)), (expected, expected))
    with pytest.raises(ConfigError, match="does not fit"):
        policy({"privileged_state": np.ones(3)})


def test_wrapped_envs_are_stored_and_swept_and_keep_their_preset(tmp_path):
    env = envs.make("CartPole-v1", **ALL)
    assert describe(build(describe(env))) == describe(env)
    assert jaxrl.agents.preset("ppo", env) == jaxrl.agents.preset("ppo", "CartPole-v1")
    (label,) = labels.plain([describe({"env": env})])
    assert label["env"] == "FrameStack ActionRepeat Randomized Hidden CartPole-v1"
    grid = {"env.length": [0.5, (1, 2)], "env.force_mag": [1, 20]}
    sweep = jaxrl.sweep(Fixed(), env, steps=40, grid=grid, out=tmp_path)
    assert len(sweep._experiment.groups) == 1
    assert len(set(sweep.returns[:, 0, -1].tolist())) == 4
    stored = jaxrl.load(tmp_path, agent=Fixed())
    assert stored.run(3, 0).env.env.env.ranges == {"length": (1, 2)}
    assert jaxrl.render(lambda obs: 0, env).steps in range(3, 10)


@full
@pytest.mark.skipif(not importlib.util.find_spec("mujoco_playground"), reason="needs the extra")
def test_playground(capfd):
    env = envs.make("playground/CartpoleBalance")
    assert (env.max_episode_steps, env.action_space) == (1000, Box(-1, 1, (1,)))
    assert describe(build(describe(env))) == describe(env)
    check_physics(env, ["gravity", "mass_scale", "motor_scale"])
    short = env.replace(max_episode_steps=5)
    rollout, _ = collect(short, 10)
    assert rollout.truncated.ravel().tolist() == [0, 0, 0, 0, 1] * 2
    assert not identical(rollout.obs[0], rollout.obs[5])
    sweep = jaxrl.sweep(PPO(num_envs=2, rollout_length=8), short, steps=32, seeds=2)
    assert (sweep.returns > 4).all()
    assert capfd.readouterr() == ("", "")
    with pytest.raises(ConfigError, match="Did you mean 'playground/CartpoleBalance'"):
        envs.make("playground/CartPoleBalanse")


@pytest.mark.parametrize(
    ("family", "module"),
    [(name, name) for name in ("envpool", "gymnasium")] + [("playground", "mujoco_playground")],
)
def test_a_missing_extra_is_named(family, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigError, match=rf"pip install 'jaxrl\[{family}\]'"):
        envs.make(f"{family}/CartPole-v1")


def test_bad_input_is_refused(no_compiling):
    class Secret(probes.Constant):
        observation_space = {"privileged": Discrete(2)}  # noqa: RUF012

    cartpole, ant = envs.make("CartPole-v1"), envs.make("brax/ant", backend="spring")
    calls = {
        "Did you mean 'length'": lambda: envs.randomize(cartpole, lenght=(0, 1)),
        r"length=\(2, 1\) must be a range": lambda: envs.randomize(cartpole, length=(2, 1)),
        "length=0.5 must be a range": lambda: envs.randomize(cartpole, length=0.5),
        "needs a parameter": lambda: envs.randomize(cartpole),
        "must be a dict": lambda: envs.make("CartPole-v1", randomize=True),
        "is static": lambda: envs.randomize(cartpole, max_episode_steps=(5, 9)),
        "mass_scale would do nothing": lambda: envs.randomize(ant, mass_scale=(1, 2)),
        "motor_scale=-1.0 must be": lambda: envs.randomize(ant, motor_scale=(-1, 2)),
        "indices 0 to 3": lambda: envs.hide(cartpole, [4]),
        "but not all": lambda: envs.hide(cartpole, [0, 1, 2, 3]),
        "Give their indices": lambda: envs.hide(probes.Counter()),
        "Hide them first": lambda: envs.hide(envs.frame_stack(cartpole, 2)),
        "needs a vector": lambda: envs.hide(probes.Match(), [0]),
        "frames=0": lambda: envs.frame_stack(cartpole, 0),
        "repeats=1.5": lambda: envs.action_repeat(cartpole, 1.5),
        "Use envs.make": lambda: envs.frame_stack("CartPole-v1", 2),
        "cannot step it": lambda: envs.frame_stack(envs.make("gymnasium/CartPole-v1"), 2),
        "an actor sees nothing": lambda: envs.check(Secret()),
    }
    for message, call in calls.items():
        with no_compiling(), pytest.raises(ConfigError, match=message):
            call()
