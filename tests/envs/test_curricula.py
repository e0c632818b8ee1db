"""Curricula over levels, and several tasks in one env."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Fixed, Steps, assert_close, collect, matrix, small

import jaxrl
from jaxrl import Box, ConfigError, Discrete, envs
from jaxrl._describe.description import describe
from jaxrl._loading.objects import build
from jaxrl.envs._wrappers import levels
from jaxrl.parts import networks
from jaxrl.sources import Collector
from jaxrl.sources._collecting import resets
from jaxrl.sources._collecting.critic import Critic

KEY = jax.random.key(0)
LOCK, CARTPOLE = envs.make("CombinationLock"), envs.make("CartPole-v1")


class Pays(jaxrl.Env):
    """Shows its `prize` plus a random fraction, and pays that after `length` steps."""

    prize: float = 0.0
    spread: float = 0.0
    length: float = 1.0
    observation_space, action_space = Box(shape=(1,)), Discrete(2)

    def reset(self, key):
        obs = self.prize + self.spread * jax.random.uniform(key, (1,))
        return obs, (obs, 0)

    def step(self, key, state, action):
        ends = state[1] + 1 >= self.length
        return state[0], (state[0], state[1] + 1), ends * state[0][0], ends, False


class Valuing(Fixed):
    """Its state is the factor from an observation to its value."""

    gamma = 1.0

    def act(self, state, memory, obs, key):
        return jnp.zeros(len(jax.tree.leaves(obs)[0]), int), memory, ()

    def state_value(self, state, memory, obs):
        return state * obs[:, 0]


def played(env, factors, num_envs=64, length=4):
    """The last collector, and the rollouts and metrics, with a factor for each rollout."""

    def rollout(collector, now):
        collector, *seen = collector.collect(env, Valuing(), *now, length)
        return collector, seen

    def run():
        steps = jnp.array(factors, float), jax.random.split(KEY, len(factors))
        return jax.lax.scan(rollout, Collector.start(env, KEY, num_envs), steps)

    collector, (rollouts, metrics) = jax.device_get(jax.jit(run)())
    return collector, rollouts, metrics


def test_plr_mixes_ranks_staleness_and_new_levels():
    plr = levels.PLR(envs.curriculum(LOCK, levels=4, temperature=0.5))
    state = plr.init()._replace(
        score=np.array([0.1, -np.inf, 0.9, -0.5]), staleness=np.array([1.0, 9.0, 0.0, 3.0])
    )
    by_rank = np.array([1 / 4, 0, 1, 1 / 9]) / (1 + 1 / 4 + 1 / 9)
    wanted = 0.8 * (0.7 * by_rank + 0.3 * np.array([0.25, 0, 0, 0.75])) + [0, 0.2, 0, 0]
    probabilities = jax.jit(plr.probabilities)
    assert_close(probabilities(state), wanted)
    one_scored = state._replace(score=np.array([0.1, -np.inf, -np.inf, -np.inf]))
    assert_close(probabilities(one_scored), np.array([0, 1, 1, 1]) / 3)


@pytest.mark.parametrize(
    ("score", "wanted"),
    [
        ("max_mc", [1.5, -0.75, 3]),
        pytest.param("positive_value_loss", [1.5, 0, 3], marks=pytest.mark.full),
    ],
)
def test_plr_scores_finished_levels_and_replays_the_highest(score, wanted):
    given = {"prize": [2, -1, 4, 9], "length": [1, 1, 1, 99]}
    env = envs.curriculum(Pays(), levels=given, score=score, replay_prob=1, temperature=0.3)
    collector, rollouts, _ = played(env, [0.25] * 3)
    assert_close(collector.lesson.method.score, np.array([*wanted, -np.inf]))
    ended = rollouts.reward[2][rollouts.terminated[2]]
    assert np.mean(ended == 4) > 0.5


def test_endless_levels_keep_the_best_and_each_returns_to_its_start():
    env = envs.curriculum(Pays(spread=1), buffer_size=8)
    collector, rollouts, metrics = played(env, [0] * 40)
    scores = collector.lesson.method.score
    assert np.isfinite(scores).sum() == metrics["scored_levels"][-1] == 8
    assert scores[np.isfinite(scores)].min() > 0.7
    seeds, starts = rollouts.info["level"][..., 1].ravel(), rollouts.obs.ravel()
    assert len(set(zip(seeds, starts, strict=True))) == len(set(seeds)) == len(set(starts)) > 60


@pytest.mark.parametrize("rollouts", matrix([1, 2], [2]))
def test_space_trains_where_values_rose_most_and_adds_a_level_when_they_settle(rollouts):
    env = envs.curriculum(
        Pays(), "space", levels={"prize": [1, 5, 3]}, round_steps=256 * rollouts, patience=3
    )
    _, steps, metrics = played(env, np.repeat([1, 1.05, 2, 1, 0.5, 0.2], rollouts))
    assert metrics["chosen_levels"][rollouts - 1 :: rollouts].tolist() == [1, 2, 2, 2, 3, 3]
    prizes = [set(x[-1]) for x in steps.reward[::rollouts]]
    assert prizes == [{1}, {5}, {3, 5}, {3, 5}, {1, 3}, {1, 3, 5}]


def test_evaluation_and_collecting_draw_levels_uniformly():
    env = envs.curriculum(Pays(), "space", levels={"prize": [0, 1, 2, 3]})
    for returns in (
        jaxrl.evaluate(lambda obs: 0, env, episodes=2000),
        jaxrl.data.collect("random", env, steps=2000).reward,
    ):
        assert np.bincount(np.int32(returns)) / 2000 == pytest.approx([0.25] * 4, abs=0.04)


@pytest.mark.full
def test_a_recurrent_agents_values_are_those_that_it_acted_with():
    agent = small("recurrent_ppo", normalize_reward=False)
    rollout, _ = collect(Steps(length=3), 7, num_envs=2, agent=agent)
    state = jax.jit(lambda: agent.init(jax.random.split(KEY, 3)[0], jaxrl.Spec.of(Steps())))()
    value, next_value = jax.jit(Critic(agent, state).along)(rollout)
    assert_close((value, next_value[:2]), (rollout.extras[1], rollout.extras[1][1:3]))


def test_a_curriculum_leaves_a_reset_cheap():
    env = envs.curriculum(CARTPOLE)
    assert not resets.is_costly(env.with_carry(jax.jit(env.init_carry)(KEY)))


@pytest.mark.parametrize("silent", [False, True])
def test_only_the_code_opens_the_lock(silent):
    env, code = LOCK.replace(silent=silent), jnp.array(np.random.RandomState(0).randint(2, size=12))
    played = jaxrl.evaluate(lambda made: code[made] ^ (made == 3), env, episodes=1, info=True)
    assert (played["return"], played["length"]) == (0, 12 if silent else 4)
    assert jaxrl.evaluate(lambda made: code[made], env, episodes=1) == 1


def test_each_task_gets_an_equal_share_of_the_steps_and_a_score():
    env = envs.multi_task({"short": Pays(prize=1), "long": Pays(prize=7, length=9)})
    _, rollouts, metrics = played(env, [0] * 12, length=32)
    assert rollouts.obs["task"][4:].mean() == pytest.approx(0.5, abs=0.05)
    np.testing.assert_array_equal(rollouts.obs["state"][..., 0], 1 + 6 * rollouts.obs["task"])
    means = [np.divide(*metrics[f"episode_return/{name}"])[-1] for name in ("short", "long")]
    assert means == [1, 7]
    scores = [jaxrl.evaluate(lambda obs: 0, x, episodes=512).mean() for x in env.by_task.values()]
    assert scores == pytest.approx([4, 1, 7], abs=0.4)


def test_tasks_of_other_kinds_keep_their_states_and_their_limits():
    env = envs.multi_task([Steps(max_episode_steps=3), Pays(prize=2, length=5), Steps(length=4)])
    found = jax.device_get(
        jaxrl.evaluate(lambda obs: 0, env.replace(observe_task=False), info=True)
    )
    ends = set(zip(found["final_task"], found["length"], found["return"], strict=True))
    assert ends == {(0, 3, 6), (1, 5, 2), (2, 4, 10)}


def test_tasks_of_one_kind_share_a_step():
    def size(count):
        env = envs.multi_task([envs.make("CartPole-v1", length=1 + i) for i in range(count)])
        return str(jax.make_jaxpr(lambda: env.step(KEY, env.reset(KEY)[1], 0))()).count(" cos ")

    assert size(2) == size(9) > 0


def test_moore_mixes_orthonormal_experts_for_each_task_in_a_place_of_its_own():
    model, rng = networks.MOORE((8, 6), num_experts=3), np.random.default_rng(0)
    obs = {"state": np.tile(rng.normal(size=(1, 4)), (3, 1)), "task": np.eye(3)}
    params = jax.tree.map(lambda x: rng.normal(size=x.shape), jax.eval_shape(model.init, KEY, obs))
    params["params"]["mix"] = np.eye(3)  # Each task has one expert.
    features = np.array(jax.jit(model.apply)(params, obs)).reshape(3, 3, 7)
    assert not features[~np.eye(3, dtype=bool)].any()
    experts = np.arctanh(features[range(3), range(3), :-1]) / 2**0.5
    assert_close(experts @ experts.T, np.eye(3), atol=1e-4)
    zeros = jax.tree.map(np.zeros_like, params)
    grads = jax.jit(jax.grad(lambda params: model.apply(params, obs).sum()))(zeros)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(grads))


@pytest.mark.parametrize(
    "env",
    [
        envs.make("CombinationLock", curriculum={"levels": {"start": [0, 5]}, "temperature": 1}),
        envs.make("CartPole-v1", frame_stack=2, curriculum="space"),
        envs.multi_task({"a": CARTPOLE, "b": CARTPOLE.replace(length=1)}).by_task["b"],
    ],
    ids=["plr", "space", "tasks"],
)
def test_they_pass_the_checks_and_are_stored(env):
    envs.check(env)
    assert describe(build(describe(env))) == describe(env)


def test_bad_input_is_refused(no_compiling):
    def train(agent, env):
        return lambda: jaxrl.train(agent, env, steps=10**4)

    pendulum = envs.make("Pendulum-v1")
    for env in CARTPOLE, pendulum:  # whose spaces are built eagerly
        envs.check(env)
    calls = {
        "Did you mean 'plr'": lambda: envs.curriculum(LOCK, "prl"),
        "all as long": lambda: envs.curriculum(CARTPOLE, levels={"length": [1], "gravity": [1, 2]}),
        "finite numbers": lambda: envs.curriculum(LOCK, levels={"start": [np.nan]}),
        "start=-1.0 must be": lambda: envs.curriculum(LOCK, levels={"start": [-1, 1]}),
        "its own start": lambda: envs.curriculum(LOCK, levels={"start": [1]}).replace(start=2),
        "levels=0": lambda: envs.curriculum(LOCK, levels=0),
        "Apply curriculum last": lambda: envs.frame_stack(envs.curriculum(LOCK), 2),
        "not written in JAX": lambda: envs.curriculum(envs.make("gymnasium/CartPole-v1")),
        "GRPO has no state_value": train(small("grpo"), envs.curriculum(LOCK)),
        "a list or a dict": lambda: envs.multi_task(CARTPOLE),
        "task '1', Pendulum-v1: it has Spec": lambda: envs.multi_task([CARTPOLE, pendulum]),
        "it acts in": lambda: envs.multi_task([pendulum, pendulum.replace(max_torque=1)]),
        "other than 'all'": lambda: envs.multi_task({"all": CARTPOLE}),
        "task '0', CombinationLock": lambda: envs.multi_task([envs.curriculum(LOCK)]),
        "as from envs.multi_task": train(small("ppo", network="moore"), CARTPOLE),
    }
    for message, call in calls.items():
        with no_compiling(), pytest.raises(ConfigError, match=message):
            call()
