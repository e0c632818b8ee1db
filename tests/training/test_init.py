"""`init=` from a policy, a sweep and a path."""

import jax
import numpy as np
import pytest
from helpers import identical

import jaxrl
from jaxrl import ConfigError, agents, envs, extensions
from jaxrl._loop import warm_start
from jaxrl._loop.problem import Problem
from jaxrl._policy import spot_checks
from jaxrl._utils import leaves
from jaxrl.envs import probes

SMALL = agents.PPO(num_envs=4, rollout_length=8, num_minibatches=2, hidden_sizes=(4,))
KEY = jax.random.key(0)
BRIEF = {"num_evals": 1, "eval_episodes": 2, "progress": False}


def scrambled(agent, env):
    """A policy in which no two arrays are alike."""
    random = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: agent.init(jax.random.key(0), jaxrl.Spec.of(env)))

    def draw(x):
        if leaves.is_key(x):
            return jax.random.key(0)
        return random.uniform(0.1, 0.5, x.shape).astype(x.dtype)

    return jaxrl.Policy.of(agent, jax.tree.map(draw, shapes), env)


def weights(init, agent=SMALL, env=None):
    problem = Problem.unprepared(agent, env or probes.Match(), None, None)
    return warm_start.weights_for(warm_start.opened(init), [problem])


def started(agent, env, init):
    problem = Problem(
        agent=agent,
        env=env,
        eval_env=None,
        data=None,
        spec=jaxrl.Spec.of(env),
        conventions=warm_start.conventions_of(None),
    )
    given = warm_start.weights_for(warm_start.opened(init), [problem])

    @jax.jit
    def start(given):
        fresh = agent.init(jax.random.key(1), problem.spec)
        return fresh, warm_start.apply(agent, fresh, given)

    return start(given)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.full] * (name != "td3"))
        for name in agents.names()
        if name not in ("poppy", "mappo")  # which need an extra's env
    ],
)
def test_the_first_policy_is_the_given_one(name, tmp_path):
    agent = agents.preset(name).agent
    is_continuous = jaxrl.Box in agent.action_spaces
    env = envs.make("Pendulum-v1" if is_continuous else "CartPole-v1")
    if name == "token_grpo":
        env = envs.make(next(each for each in envs.names() if each.startswith("tokens/")))
    else:
        agent = agent.replace(hidden_sizes=(4,), normalize_obs=True)
    policy = scrambled(agent, env)
    policy.save(tmp_path / "policy.npz")
    fresh, state = started(agent, env, tmp_path / "policy.npz")
    first = jaxrl.Policy.of(agent, state, env)
    assert np.array_equal(spot_checks.actions(first), spot_checks.actions(policy))
    assert identical(state.opt_state, fresh.opt_state)
    before, after = leaves.plain(fresh), leaves.plain(state)
    for key, x in before.items():
        if "critic" in key and "target" not in key:
            assert np.array_equal(x, after[key])
        # What starts as a copy from scratch, as a target network does, starts as one here.
        for other in (n for n in before if key.endswith("kernel") and n.endswith("kernel")):
            if x.any() and np.array_equal(x, before[other]):
                assert np.array_equal(after[key], after[other]), (key, other)
    assert getattr(state, "progress", 0) == 0
    assert all(x > 0 for key, x in after.items() if key == "obs_normalizer/moments/count")


def test_a_policy_that_would_act_otherwise_is_refused():
    env = probes.Match()
    for changes, message in [
        ({"hidden_sizes": (4, 4)}, "Dense_1.* in the policy"),
        ({"normalize_obs": False}, "obs_normalizer.* is absent in the policy"),
        ({"activation": "relu"}, "activation='relu'"),
    ]:
        with pytest.raises(ConfigError, match=message):
            weights(scrambled(SMALL.replace(**changes), env))
    with pytest.raises(ConfigError, match="a Sweep, a Policy, or the path"):
        weights(3)


class Mine(agents.PPO):
    pass


def test_a_sweeps_path_gives_its_best_without_its_classes(tmp_path):
    agent = Mine(**vars(SMALL))
    grid = {"learning_rate": [0, 0.05, 1e-4]}
    options = {"steps": 256, "seeds": 3, "grid": grid, "out": tmp_path, "tensorboard": False}
    sweep = jaxrl.sweep(agent, probes.Match(), **options, **BRIEF)
    expected = weights(sweep.best())
    assert identical(weights(sweep), expected)
    found = weights(str(tmp_path))
    assert identical({name: found[name] for name in expected}, expected)
    assert not any(name.startswith("opt_state") for name in found)


@pytest.mark.full
def test_each_kind_trains_and_resumes(tmp_path):
    env = probes.Match()
    agent = SMALL.replace(extensions=(extensions.Novelty(),))
    run = jaxrl.train(agent, env, steps=256, out=tmp_path / "run", **BRIEF)
    run.policy.save(tmp_path / "policy.npz")
    again = [jaxrl.train(agent, env, steps=32, init=x, **BRIEF) for x in (run, tmp_path / "run")]
    assert identical(again[0].state, again[1].state)

    train = jaxrl.make_train(env, steps=32)
    state = jax.jit(lambda policy: train.init(agent, KEY, init=policy))(run.policy)
    assert identical(state.agent.obs_normalizer, run.state.agent.obs_normalizer)
    obs = spot_checks.observations(env.observation_space, 0)
    for init in run.policy, tmp_path / "policy.npz", jaxrl.load_policy(tmp_path / "policy.npz"):
        state = train.init(agent, KEY, init=init).agent
        assert identical(jaxrl.Policy.of(agent, state, env)(obs), run.policy(obs))
        counts = [x for n, x in leaves.named(state.obs_normalizer).items() if n.endswith("count")]
        assert min(counts) >= 256

    space = {"clip": [0.1, 0.2]}
    options = {"space": space, "trials": 2, "test_seeds": 3, "out": tmp_path / "search"}
    search = jaxrl.tune(SMALL, env, steps=64, init=run.policy, **options, **BRIEF)
    expected = weights(search)
    found = weights(tmp_path / "search")
    assert identical({name: found[name] for name in expected}, expected)

    warm = jaxrl.train(SMALL, env, steps=32, init=run.policy, out=tmp_path / "warm", **BRIEF)
    (tmp_path / "warm" / "checkpoints").rename(tmp_path / "aside")
    assert identical(jaxrl.resume(tmp_path / "warm").state, warm.state)


@pytest.mark.full
def test_a_sweep_over_envs_borrows_the_new_calls_classes(tmp_path):
    agent = Mine(**vars(SMALL))
    env = envs.make("CartPole-v1")
    grid = {"env.length": [0.3, 1.0]}
    sweep = jaxrl.sweep(agent, env, steps=64, seeds=2, grid=grid, out=tmp_path, **BRIEF)
    state = jaxrl.make_train(env, steps=1024).init(Mine(hidden_sizes=(4,)), KEY, init=tmp_path)
    assert identical(state.agent.params, sweep.best().state.agent.params)
    with pytest.raises(ConfigError, match="do not compare"):
        jaxrl.train(SMALL, env, steps=64, init=tmp_path)


@pytest.mark.full
def test_a_member_that_stopped_early_gives_its_weights_of_then(tmp_path):
    grid = {"learning_rate": [0.003, 0.05]}
    options = {"steps": 1024, "seeds": 3, "stop_at": 0.9, "out": tmp_path, "progress": False}
    sweep = jaxrl.sweep(SMALL, probes.Match(), grid=grid, **options)
    expected = weights(sweep)
    found = weights(tmp_path)
    assert identical({name: found[name] for name in expected}, expected)
