"""Tree search, self-play, and planning in a learned model."""

import jax
import jax.numpy as jnp
import mctx
import numpy as np
import pytest
from helpers import ROOT, Steps, assert_close, batches_of, collect, small

import jaxrl
from jaxrl import ConfigError, envs, sources
from jaxrl._describe.description import describe
from jaxrl._loading.objects import build
from jaxrl.parts import distributional, search

KEY, RNG = jax.random.key(0), np.random.default_rng(0)


@pytest.mark.parametrize(
    ("simulations", "candidates"), [(21, 5), pytest.param(3, 16, marks=pytest.mark.full)]
)
def test_the_search_is_mctxs(simulations, candidates, monkeypatch):
    """In a random game, with endings, and with steps after which the opponent moves."""
    size, states, count = 64, 50, 6
    after = jnp.array(RNG.integers(states, size=(states, count)))
    logits, reward = jnp.array(RNG.normal(size=(2, states, count)), jnp.float32)
    value = jnp.array(RNG.normal(size=states), jnp.float32)
    discount = jnp.array(RNG.choice([0.9, -1, 0], (states, count), p=[0.5, 0.4, 0.1]), jnp.float32)
    start = RNG.integers(states, size=size)
    allowed = (RNG.random((size, count)) < 0.6) | (np.arange(count) == 2)[None]
    noise = jnp.array(RNG.gumbel(size=(size, count)), jnp.float32)
    monkeypatch.setattr(jax.random, "gumbel", lambda *_, **__: noise)

    def expand(key, state, action):
        new = after[state, action]
        return search.Node(
            new, logits[new], value[new], reward[state, action], discount[state, action]
        )

    def theirs(_, key, action, state):
        node = expand(key, state, action)
        return mctx.RecurrentFnOutput(
            reward=node.reward, discount=node.discount, prior_logits=node.logits, value=node.value
        ), node.state

    @jax.jit
    def both():
        root = search.Node(start, logits[start], value[start])
        ours = search.gumbel(KEY, root, expand, simulations, candidates, allowed=allowed)
        root = mctx.RootFnOutput(prior_logits=root.logits, value=root.value, embedding=start)
        with jax.numpy_rank_promotion("allow"):
            found = mctx.gumbel_muzero_policy(
                (), KEY, root, theirs, simulations, ~allowed, max_num_considered_actions=candidates
            )
        return ours, (found.action, found.action_weights)

    assert_close(*both(), atol=1e-4)


@pytest.fixture(scope="module")
def game():
    return envs.make("pgx/tic_tac_toe", opponent="self")


def test_in_self_play_a_step_is_one_move_and_search_counts_the_reply_against_the_mover(game):
    agent = small(
        "gumbel", num_simulations=24, num_actions=9, value_scale=1, normalize_reward=False
    )

    @jax.jit
    def games():
        state = agent.init(KEY, jaxrl.Spec.of(game))
        state = state.replace(params=jax.tree.map(jnp.zeros_like, state.params))
        planner = agent.source()._actor(agent)
        return sources.Collector.start(game, KEY, 128).collect(game, planner, state, KEY, 9)[1]

    rollout = jax.device_get(games())
    mine, theirs = np.moveaxis(rollout.obs["observation"].reshape(9, 128, 9, 2), 3, 0)
    after = rollout.next_obs["observation"].reshape(9, 128, 9, 2)
    move = np.eye(9, dtype=bool)[rollout.action]
    np.testing.assert_array_equal(after, np.stack([theirs, mine | move], axis=3))
    assert rollout.info["turn_passes"].all()

    cells = np.arange(9).reshape(3, 3)
    lines = np.eye(9)[[*cells, *cells.T, cells.diagonal(), cells[::-1].diagonal()]].sum(axis=1)
    np.testing.assert_array_equal(rollout.reward, ((mine | move) @ lines.T == 3).any(axis=2))
    free = ~mine & ~theirs
    wins, threats = (((x @ lines.T == 2) @ lines > 0) & free for x in (mine, theirs))
    must_block = ~wins.any(axis=2) & (threats.sum(axis=2) == 1) & (free.sum(axis=2) <= 4)
    assert (wins & move).any(axis=2)[wins.any(axis=2)].mean() > 0.9
    assert (threats & move).any(axis=2)[must_block].mean() > 0.8


def test_only_self_play_softens_the_search_by_default(game, monkeypatch):
    def spy(key, root, expand, simulations, candidates, value_scale, allowed):
        scales.append(value_scale)
        return root.logits.argmax(axis=1), root.logits

    scales = []
    monkeypatch.setattr(search, "gumbel", spy)
    for env, given in (game, None), (Steps(), None), (game, 0.5):
        agent = small("gumbel", value_scale=given)
        jax.eval_shape(lambda env=env, agent=agent: first_step(agent, env))
    assert list(dict.fromkeys(scales)) == [0.05, 0.1, 0.5]


def first_step(agent, env):
    state, planner = agent.init(KEY, jaxrl.Spec.of(env)), agent.source()._actor(agent)
    return sources.Collector.start(env, KEY, 2).collect(env, planner, state, KEY, 1)[1].action


def test_the_value_of_a_move_is_minus_that_of_the_next():
    agent = small("gumbel", gamma=1)
    reward, ends = jnp.array([0.0, 0, 0, 1]), jnp.array([0, 0, 0, 1], bool)
    discount = agent.discount({"turn_passes": jnp.array([True, False, True, True])})
    returns = jaxrl.parts.losses.gae(reward, 0 * reward, 0 * reward, ends, ends, discount, 1)
    assert returns.tolist() == [1, -1, -1, 1]


def test_self_play_is_stored_evaluated_against_random_moves_and_refused_elsewhere(game):
    def first_free(obs):
        return obs["action_mask"].argmax()

    assert describe(build(describe(game))) == describe(game)
    assert describe(game.replace(opponent="random")) == describe(envs.make("pgx/tic_tac_toe"))
    assert set(jaxrl.evaluate(first_free, game, episodes=200).tolist()) == {-1, 0, 1}
    calls = {
        "take for allies": lambda: jaxrl.train(small("ppo"), game, steps=64),
        "mix the two players": lambda: envs.frame_stack(game, 2),
        "needs two players": lambda: envs.make("pgx/2048", opponent="self"),
        "Did you mean 'self'": lambda: game.replace(opponent="slef"),
    }
    for message, call in calls.items():
        with pytest.raises(ConfigError, match=message):
            call()


@pytest.mark.full
def test_the_benchmarks_minimax_beats_a_policy_that_takes_the_first_free_cell(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools" / "benchmarks")
    tasks = __import__("tasks")

    def perfect(obs):
        boards = map(tuple, obs["observation"].reshape(-1, 9, 2) @ [1, 2])
        free = lambda board: [cell for cell in range(9) if not board[cell]] or [0]  # noqa: E731
        return [min(free(x), key=lambda cell: tasks._value(tasks._after(x, cell))) for x in boards]

    assert min(tasks.losses_to_minimax(lambda obs: obs["action_mask"].argmax(axis=1))) > 80
    assert tasks.losses_to_minimax(perfect) == (0, 0)


def test_mppi_finds_each_rows_best_plan_and_keeps_a_good_proposal():
    best = jnp.array(RNG.uniform(-0.8, 0.8, (2, 3, 1)), jnp.float32)

    def smooth(plans):
        return -50 * jnp.square(plans - best[:, None]).sum(axis=(2, 3))

    def needle(plans):
        return 50.0 * (smooth(plans) == 0)

    @jax.jit
    def means():
        return [
            search.mppi(KEY, score, 0 * best, given, 256, 32, rounds=6)[0]
            for score, given in ((smooth, best[:, None][:, :0]), (needle, best[:, None]))
        ]

    assert_close(means(), (best, best), atol=0.05)


def test_a_symlog_head_gives_back_what_it_has_fitted():
    head, target = distributional.SymlogHead(), jnp.array([-300.0, -0.3, 0.0, 7.0])
    wanted = (
        -jax.grad(lambda logits: head.loss(logits, target).sum())(jnp.zeros((4, 101))) + 1 / 101
    )
    assert_close(head.mean(jnp.log(wanted.clip(1e-30))), target, atol=1e-3)


def test_demonstrations_fall_from_three_quarters_of_a_batch_to_one():
    source = sources.Demonstrated(
        num_envs=1, buffer_size=64, batch_size=8, warmup_steps=1, sequence_length=2
    )
    rollout, _ = jax.device_get(collect(Steps(), 10))
    obs, action, reward, after, ends = (
        x[:, 0]
        for x in (rollout.obs, rollout.action, rollout.reward, rollout.next_obs, rollout.done)
    )
    data = jaxrl.data.Dataset.from_arrays(obs, action, -reward, after, ends)
    batches = batches_of(source, Steps(), 40, data=data)
    for batch in batches:
        assert ((batch.reward < 0) == batch.extras["is_demonstration"])[batch.valid].all()
    counts = [batch.extras["is_demonstration"][0].sum() for batch in batches]
    assert (counts[0], counts[9], counts[19], counts[-1]) == (5, 3, 2, 2)


@pytest.mark.full
def test_with_data_the_prior_first_clones_it_and_acts():
    env = envs.probes.Bandit(action_space=jaxrl.Box(2, 6, (1,)))  # whose best action is 5
    data = jaxrl.data.collect(lambda obs: 3.0, env, steps=50)

    def action(cloning_steps):
        agent = small("tdmpc2", cloning_steps=cloning_steps, learning_rate=0.01, num_plans=16)
        run = jaxrl.train(agent, env, data=data, steps=6000, num_evals=1)
        return run.policy.step(run.policy.init_memory(), np.ones(1))[0].item()

    assert (action(10**6), action(50)) == pytest.approx((3, 5), abs=0.3)


def test_a_pair_of_critics_is_any_two():
    pairs = jax.vmap(small("tdmpc2", num_critics=4).pair)(jax.random.split(KEY, 500))
    assert set(map(tuple, pairs.tolist())) == {(a, b) for a in range(4) for b in range(4) if a != b}
