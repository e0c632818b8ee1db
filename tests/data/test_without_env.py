"""What a data set alone can tell: a policy's return, rewards from a demonstration, and coverage."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import spearmanr

import jaxrl
from jaxrl import Box, ConfigError, Discrete, _cli, envs
from jaxrl._loop.problem import Problem
from jaxrl.agents import BC, IQL, TD3BC
from jaxrl.data import Dataset, collect, label_rewards, quality

RNG = np.random.default_rng(0)
MOVES, REWARDS = RNG.integers(5, size=(4, 2, 2)), RNG.uniform(-1, 3, (4, 2))  # State 4 is terminal.


def tabular_data():
    """Each action leads to one of two states. Episodes start in state 0, and are cut after 6."""
    rng, rows = np.random.default_rng(1), []
    for _ in range(2000):
        state = 0
        for time in range(6):
            action = rng.integers(2)
            after = MOVES[state, action, rng.integers(2)]
            rows.append((state, action, REWARDS[state, action], after, after == 4, time == 5))
            if (state := after) == 4:
                break
    spaces = {"observation_space": Discrete(5), "action_space": Discrete(2)}
    return Dataset.from_arrays(*map(np.array, zip(*rows, strict=True)), **spaces)


def test_fitted_q_evaluation_matches_the_linear_solve():
    data, states, estimates = tabular_data(), np.arange(4), []
    for choice in [0, 1, 1, 0, 0], [1, 0, 0, 1, 0]:
        moves = np.eye(5)[MOVES[states, choice[:4]]].mean(axis=1)[:, :4]
        exact = np.linalg.solve(np.eye(4) - 0.9 * moves, REWARDS[states, choice[:4]])[0]
        policy = jnp.array(choice).__getitem__
        estimates += [
            jaxrl.estimate_return(policy, data, gamma=0.9, steps=1500, hidden_sizes=(32,))
        ]
        assert estimates[-1] == pytest.approx(exact, rel=0.05)
    assert abs(estimates[0] - estimates[1]) > 1


def test_what_cannot_be_estimated_is_refused():
    data = tabular_data()
    order = np.random.default_rng(0).permutation(len(data))
    columns = data.obs, data.action, data.reward, data.next_obs, data.terminated
    shuffled = Dataset.from_arrays(*(x[order] for x in columns))
    for policy, rows, options, message in [
        (lambda obs: 0, shuffled, {}, "whole episodes"),
        (lambda obs: 0, "data.h5", {}, "must be a Dataset"),
        (lambda obs: 0, data, {"gamma": 1}, "every episode terminates"),
        (lambda obs: 2, data, {}, "outside the data's"),
        ("ppo", data, {}, "Expected a policy"),
    ]:
        with pytest.raises(ConfigError, match=message):
            jaxrl.estimate_return(policy, rows, **options)
    search = {"steps": 9, "space": {"gamma": [0.9]}, "data": shuffled, "trials": 1}
    with pytest.raises(ConfigError, match="cannot store a function"):
        jaxrl.tune(IQL(), **search, metric=lambda run: 0, out="nowhere")


@pytest.mark.full
def test_fitted_q_evaluation_ranks_eight_policies():
    env = envs.make("Pendulum-v1")
    data = collect("random", env, steps=50_000)
    options = {"data": data, "seeds": 1, "num_evals": 1, "eval_episodes": 200}
    grid = {"alpha": [0, 2, 5, 10, 20, 40, 80, 300]}
    sweep = jaxrl.sweep(TD3BC(batch_size=128), env, steps=10_000, grid=grid, **options)
    estimates = [jaxrl.estimate_return(sweep.run(i, 0).policy, data) for i in range(8)]
    correlation = spearmanr(estimates, sweep.returns[:, 0, -1]).statistic
    print(f"Spearman correlation: {correlation:.2f}")
    assert correlation >= 0.8


@pytest.mark.full
def test_a_sweep_and_a_search_choose_with_no_env(tmp_path):
    data = collect("random", envs.probes.Bandit(), steps=1000)
    agent, values = (
        IQL(hidden_sizes=(16,), learning_rate=1e-2),
        {"inverse_temperature": [0.0, 30.0]},
    )
    sweep = jaxrl.sweep(agent, data=data, steps=500, grid=values, seeds=1)
    assert sweep.best("estimated_return").agent.inverse_temperature == 30
    options = {
        "data": data,
        "steps": 500,
        "space": values,
        "trials": 2,
        "seeds": 1,
        "test_seeds": 2,
    }
    search = jaxrl.tune(agent, **options, metric="estimated_return", out=tmp_path)
    assert search.config == jaxrl.load(tmp_path).config == {"inverse_temperature": 30}
    assert search.best().policy(np.ones(1)) == pytest.approx(5, abs=0.3)
    assert "estimated_return" in repr(search)
    jaxrl.plots.curves(tmp_path, path=tmp_path / "curves.png")
    lowest = jaxrl.tune(agent, **options, metric=lambda run: -run.policy(np.ones(1))[0])
    assert lowest.config == {"inverse_temperature": 0}
    assert "score" in lowest.to_frame()


def walk(obs, action=0.1):
    obs = np.array(obs, np.float32)
    actions = np.full((len(obs) - 1, 2), action)
    return Dataset.from_arrays(obs[:-1], actions, np.zeros(len(actions)), obs[1:])


def test_seabo_pays_by_the_distance_to_the_nearest_transition(tmp_path):
    expert = walk([[0], [1], [2]])
    labelled = label_rewards(walk([[0], [1], [6]]), expert)
    assert labelled.reward == pytest.approx([1, np.exp(-0.5 * 4 / 2)])
    assert labelled.episode_returns == pytest.approx([1 + np.exp(-1)])
    labelled.save(tmp_path / "labelled.h5")
    assert "SEABO" in jaxrl.data.load(tmp_path / "labelled.h5").notes[-1]
    with pytest.raises(ConfigError, match=r"expert has .*\(2,\)"):
        label_rewards(labelled, walk([[0, 0], [1, 1]]))
    with pytest.raises(ConfigError, match="seabo"):
        label_rewards(labelled, expert, method="sebo")


def test_data_with_no_rewards_says_so_until_it_is_labelled():
    frame = walk([[0], [1], [2]]).to_frame().drop(columns="reward")
    data = jaxrl.data.load(frame, columns={"reward": None})
    with pytest.raises(ConfigError, match="needs rewards"):
        jaxrl.estimate_return(lambda obs: jnp.zeros(2), data)
    with pytest.raises(ConfigError, match="label_rewards"):
        Problem.unprepared(IQL(), None, None, data).prepared(data)
    assert not any("no rewards" in note for note in label_rewards(data, data).notes)


def test_otr_must_cover_all_of_the_demonstration():
    right, up = [1, 0], [0, 1]
    expert = walk([right, up, up])
    assert label_rewards(walk([up, right, up], 0.5), expert, "otr").reward == pytest.approx([5, 5])
    stuck = label_rewards(walk([right] * 3), expert, "otr")  # Half of each step's mass costs 1.
    assert stuck.reward == pytest.approx([5 * np.exp(-5 * 0.5 / 2)] * 2)


@pytest.mark.full
@pytest.mark.parametrize("method", ["seabo", "otr"])
def test_labelled_returns_rank_as_true_ones(method):
    env = envs.make("CartPole-v1", max_episode_steps=200)

    def balance(obs):
        return (obs[2] + obs[3] / 2 > 0).astype(jnp.int32)

    data = collect(balance, env, steps=10_000, epsilon=0.7)
    labelled = label_rewards(data, collect(balance, env, steps=200), method)
    assert spearmanr(labelled.episode_returns, data.episode_returns).statistic > 0.9
    assert jaxrl.train(BC(), env, data=labelled, steps=1).finished


def grid_data(cells, reward=0.0):
    obs, action = np.array(cells)[:, :2], np.array(cells)[:, 2]
    spaces = {"observation_space": Box(0, 9, (2,)), "action_space": Discrete(4)}
    ends = np.ones(len(obs), bool)
    return Dataset.from_arrays(obs, action, reward * ends, obs, ends, **spaces)


def test_quality_and_coverage_are_exact_on_a_grid(tmp_path, capsys):
    everything = grid_data([(x, y, a) for x in range(5) for y in range(5) for a in range(4)])
    data = grid_data([(0, 0, 1), (0, 0, 1), (0, 0, 2), (4, 3, 1), (3, 4, 1)], reward=4.0)
    assert quality(data) == {"tq": None, "saco": 0.8, "unique_pairs": 4}
    assert quality(data, everything, reference_scores=(2, 10)) == {
        "tq": 0.25,
        "saco": 0.04,
        "unique_pairs": 4,
    }
    assert quality(everything, bins=2)["unique_pairs"] == 16
    data.save(own := tmp_path / "own.h5")
    everything.save(other := tmp_path / "all.h5")
    _cli.main(
        ["data", "info", str(own), "--reference", str(other), "--reference-scores", "-4", "6"]
    )
    assert "TQ 0.8 SACo 0.04 (4 distinct" in " ".join(capsys.readouterr().out.split())
