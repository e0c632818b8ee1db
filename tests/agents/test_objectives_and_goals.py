"""PD-MORL for several objectives, and HIQL for goals from a data set."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Steps, WithObjectives, assert_close, batches_of, collect, small

import jaxrl
from jaxrl import Box, ConfigError, Discrete, agents, envs, plots, sources
from jaxrl._core import NoEnv
from jaxrl.envs._tasks.point_maze import WALLS

KEY = jax.random.key(0)
SEA, MAZE = envs.make("DeepSeaTreasure"), envs.make("PointMaze")
FRONT = [(0.7, 1), (8.2, 3), (11.5, 5), (14, 7), (15.1, 8), (16.1, 9), (19.6, 13), (20.3, 14)]
FRONT += [(22.4, 17), (23.7, 19)]


class Diver(jaxrl.Agent):
    """Dives in the column that its preference names. The last has no treasure."""

    num_objectives = 2

    def init_memory(self, state, batch_size):
        return jnp.zeros((batch_size, 2))

    def act(self, state, memory, obs, key):
        column = jnp.floor(12 * memory[:, 0]).clip(0, 10)
        return jnp.where(obs % 11 < column, 3, 1), memory, ()


def test_the_front_has_the_seas_ten_treasures_and_nothing_dominated(tmp_path):
    front = jaxrl.pareto_front(jaxrl.Policy.of(Diver(), (), SEA), SEA, preferences=50, episodes=1)
    assert_close(front.returns, np.array(FRONT) * [[1, -1]])
    assert np.floor(12 * front.preferences[:, 0]).tolist() == list(range(10))
    ax = plots.front({"diver": front}, labels=["treasure", "time"], path=tmp_path / "front.png")
    assert (ax.get_xlabel(), len(ax.lines[0].get_xdata())) == ("Treasure", 10)
    assert len(plots.front(np.eye(3), path=tmp_path / "three.png")) == 3


def test_objectives_add_up_over_repeated_actions_and_n_steps():
    env = envs.action_repeat(WithObjectives(env=Steps(length=4)), 2)
    rollout, metrics = collect(env, 2)
    assert rollout.info["objectives"][:, 0].tolist() == [[3, 3], [7, 7]]
    assert metrics["total_objective_1"].total == 10
    source = sources.Replay(num_envs=1, buffer_size=9, batch_size=8, warmup_steps=4, n_step=2)
    batch = batches_of(source.replace(gamma=0.5), WithObjectives(env=Steps()), 5)[-1]
    assert_close(batch.info["objectives"], np.stack([batch.reward] * 2, axis=1))


def test_a_preference_lasts_for_an_episode_and_is_then_drawn_again():
    agent, env = small("pdmorl"), WithObjectives(env=Steps(length=3))

    @jax.jit
    def memories():
        def step(collector, key):
            collector = collector.collect(env, agent, state, key, 1)[0]
            return collector, collector.memory

        state = agent.init(KEY, jaxrl.Spec.of(env))
        start = sources.Collector.start(env, KEY, 256, agent.init_memory(state, 256))
        return jax.lax.scan(step, start, jax.random.split(KEY, 4))[1]

    first, second, blank, later = np.asarray(memories())
    assert_close((second, first.sum(axis=1), blank), (first, np.ones(256), 0 * first))
    assert (first[:, 0].mean(), first[:, 0].std()) == pytest.approx((0.5, 12**-0.5), abs=0.04)
    assert abs(np.corrcoef(first[:, 0], later[:, 0])[0, 1]) < 0.2


def test_the_target_weighs_utility_by_the_cosine_to_the_interpolated_solutions():
    solutions = np.array([[4.0, -3.0], [0.0, -1.0], [3.0, -2.0]])  # less [0, -3]
    state = types.SimpleNamespace(solutions=jnp.array(solutions))
    q, w = np.array([[[3.0, 1.0], [4.0, -3.0]]]), np.array([[0.75, 0.25]])
    aim = 0.5 * np.array([1, 0]) + 0.5 * np.array([3, 1]) / 10**0.5
    cosines = np.array([[0.6, 0.8], [1, 0]]) @ aim / np.linalg.norm(aim)
    found = jax.jit(lambda: agents.PDMORL().aligned(state, jnp.array(q), jnp.array(w)))()
    assert_close(found[0], cosines * [3.25, 3])


class Choice(jaxrl.Env):
    """One step, whose three actions pay (1, 0), (0, 1) and (0.7, 0.7)."""

    observation_space, action_space = Box(shape=(1,)), Discrete(3)

    def reset(self, key):
        return jnp.ones(1), ()

    def step(self, key, state, action):
        return jnp.ones(1), (), 0.0, True, False

    def info(self, state, action, next_state):
        return {"objectives": jnp.array([[1, 0], [0, 1], [0.7, 0.7]])[action]}


@pytest.mark.full
def test_one_policy_serves_each_preference():
    run = jaxrl.train(small("pdmorl", learning_rate=0.01), Choice(), steps=4000, num_evals=1)
    wishes = jnp.array([[0.9, 0.1], [0.1, 0.9], [0.5, 0.5], [0, 0], [18, 2]])
    assert run.policy.step(wishes, np.ones((5, 1)))[0].tolist() == [0, 1, 2, 2, 0]
    assert len(jaxrl.pareto_front(run.policy, Choice()).returns) == 3
    assert_close(run.state.agent.solutions, np.array([[1, 0], [0, 1], [0.7, 0.7]]))


def counting(episodes=4, length=50):
    """The place is the row's number, with a gap after each episode."""
    place = (np.arange(episodes)[:, None] * 100 + np.arange(length)).reshape(-1, 1).astype("f")
    obs, next_obs = ({"achieved_goal": x, "desired_goal": 0 * x - 1} for x in (place, place + 1))
    ends = place[:, 0] % 100 == length - 1
    return jaxrl.data.Dataset.from_arrays(obs, 0 * place, ends * 5.0, next_obs, ends & False, ends)


def test_goals_come_in_their_shares_and_later_ones_from_the_same_episode():
    data = counting()
    source = sources.Goals(batch_size=20_000, gamma=0.5, subgoal_steps=3)
    env = NoEnv.like(data)
    draw = jax.jit(lambda split: source._batch(split, (0, len(data)), env, KEY))
    batch = jax.tree.map(np.ravel, jax.device_get(draw(source.prepare(env, data))))
    now, goal = batch.obs["achieved_goal"], batch.obs["desired_goal"]
    assert ((now < goal) & (goal <= now // 100 * 100 + 50)).all()
    assert np.mean((goal - now - 0.5) / (50 - now % 100)) == pytest.approx(0.5, abs=0.01)
    assert_close(batch.extras["subgoal"]["achieved_goal"], np.minimum(now + 3, goal))
    ahead, is_there = batch.extras["value_goal"] - now, batch.reward == 0
    assert_close((batch.reward, batch.discount), (is_there - 1.0, 0.5 * ~is_there))
    assert not ahead[is_there].any()
    shares = is_there.mean(), np.mean(ahead == 1), np.mean(ahead == 2), np.mean(abs(ahead) > 50)
    assert shares == pytest.approx((0.2, 0.255, 0.125, 0.3 * 0.75), abs=0.012)


class Line(jaxrl.Env):
    """Seven cells. It ends at the goal, which is either end."""

    max_episode_steps = 12
    observation_space = dict.fromkeys(("achieved_goal", "desired_goal"), Discrete(7))
    action_space = Discrete(2)

    def reset(self, key):
        obs = {"achieved_goal": jnp.int32(3), "desired_goal": 6 * jax.random.randint(key, (), 0, 2)}
        return obs, obs

    def step(self, key, state, action):
        obs = state | {"achieved_goal": (state["achieved_goal"] + 2 * action - 1).clip(0, 6)}
        reached = obs["achieved_goal"] == obs["desired_goal"]
        return obs, obs, 1.0 * reached, reached, False


@pytest.mark.full
def test_hiql_learns_distances_and_shortest_ways_from_a_random_walk():
    agent = agents.HIQL(subgoal_steps=2, expectile=0.95, tau=0.1, hidden_sizes=(32,), gamma=0.9)
    agent = agent.replace(learning_rate=3e-3, learning_rate_decay=1, random_share=0)
    data = jaxrl.data.collect("random", Line(), steps=5000)
    run = jaxrl.train(agent, Line(), data=data, steps=3000, num_evals=1)
    assert jaxrl.evaluate(run.policy, Line(), info=True)["length"].max() == 3
    obs = {"achieved_goal": jnp.array([3, 3, 3]), "desired_goal": jnp.array([3, 4, 5])}
    values = agent.values(run.state.agent.params["critic"], run.state.agent, obs).mean(axis=0)
    assert values.tolist() == pytest.approx([0, -1, -1.9], abs=0.35)


def test_the_mazes_walls_hold_and_its_goals_are_as_far_as_asked():
    data = jaxrl.data.collect("random", MAZE.replace(min_distance=7), steps=5000)
    place, goal = data.obs["achieved_goal"], data.obs["desired_goal"]
    assert not WALLS[*np.int32(data.next_obs["achieved_goal"]).T].any()
    assert np.linalg.norm(place - goal, axis=1)[::100].min() >= 7


def test_bad_input_is_refused(no_compiling):
    def train(agent, env, **options):
        return lambda: jaxrl.train(agent, env, steps=10**4, **options)

    rows = np.zeros((9, 2), "f")
    plain = jaxrl.data.Dataset.from_arrays(rows, rows, rows[:, 0], rows)
    whole, order = counting(), np.random.default_rng(0).permutation(200)
    columns = whole.obs, whole.action, whole.reward, whole.next_obs
    shuffled = jaxrl.data.Dataset.from_arrays(*jax.tree.map(lambda x: x[order], columns))
    diver = jaxrl.Policy.of(Diver(), (), SEA)
    calls = {
        "whose info has 'objectives'": train(small("pdmorl"), Steps()),
        "Set num_objectives=2": train(small("pdmorl", num_objectives=3), SEA),
        "info\\['objectives'\\]": lambda: jaxrl.pareto_front(diver, MAZE),
        "such as PDMORL's": lambda: jaxrl.pareto_front(lambda obs: 0, SEA),
        "2 objectives, but 1 labels": lambda: plots.front(np.eye(2), labels=["a"]),
        "give the state as both": train(small("hiql"), None, data=plain),
        "whole episodes, for their goals": train(small("hiql"), None, data=shuffled),
    }
    for message, call in calls.items():
        with no_compiling(), pytest.raises(ConfigError, match=message):
            call()
