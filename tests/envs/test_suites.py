"""The adapters of other JAX suites, each against its package's own stepping."""

import importlib.util
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, same_result, small, stop_at

import jaxrl
from jaxrl import ConfigError, envs
from jaxrl._core.spec import random_actions
from jaxrl._describe.description import describe
from jaxrl._loading import objects
from jaxrl.envs._adapters.suite import loading

KEY, BITS = jax.random.key(3), jax.random.PRNGKey(3)
FAMILIES = "jumanji", "craftax", "navix", "xminigrid", "pgx", "jaxmarl"


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason="needs the extra")


@pytest.fixture(autouse=True)
def lenient():
    with jax.numpy_rank_promotion("allow"):
        yield


def episode(env, choose=None):
    """Each step's key, action, results and info, under random legal actions."""
    spec, step = jaxrl.Spec.of(env), jax.jit(env.step)
    obs, state = jax.jit(env.reset)(KEY)
    for key in jax.random.split(KEY, 300):
        rows = obs if env.num_agents else jax.tree.map(lambda x: x[None], obs)
        action = random_actions(spec.action, key, spec.num_agents, spec.allowed(rows))
        action = choose(obs) if choose else action if env.num_agents else action[0]
        obs, after, reward, *ends = step(key, state, action)
        info, state = env.info(state, action, after), after
        yield jax.random.key_data(key), action, obs, reward, tuple(map(bool, ends)), info
        if any(ends):
            return
    pytest.fail("The episode has not ended.")


@needs("jumanji")
@pytest.mark.parametrize(
    ("task", "options", "ending"),
    [
        ("Snake-v1", {"time_limit": 5}, (False, True)),
        ("TSP-v1", {}, (True, False)),
        pytest.param("Game2048-v1", {}, (True, False), marks=pytest.mark.full),
        pytest.param("Tetris-v0", {"time_limit": 3}, (False, True), marks=pytest.mark.full),
        pytest.param("Cleaner-v0", {"time_limit": 4}, (False, True), marks=pytest.mark.full),
        pytest.param("Connector-v3", {"time_limit": 2}, (False, True), marks=pytest.mark.full),
    ],
)
def test_jumanji(task, options, ending):
    import jumanji

    env, own = envs.make(f"jumanji/{task}", **options), jumanji.make(task, **options)
    state, step = jax.jit(own.reset)(BITS)[0], jax.jit(own.step)
    for _, action, obs, reward, ends, info in episode(env):
        is_joint = task == "Tetris-v0"
        state, wanted = step(state, jnp.stack(jnp.divmod(action, 10)) if is_joint else action)
        for name, x in obs.items():
            np.testing.assert_array_equal(x.ravel(), getattr(wanted.observation, name).ravel())
        assert_close((reward, info), (wanted.reward.sum(), wanted.extras or {}))
        assert any(ends) == wanted.last()
    assert ends == ending


@needs("jumanji")
def test_a_failure_at_the_limit_is_a_termination():
    env = envs.make("jumanji/Snake-v1", time_limit=1, num_rows=2, num_cols=2)
    (last,) = episode(env, lambda obs: obs["action_mask"].argmin())
    assert last[4] == (True, False)
    with pytest.raises(ConfigError, match="can only shorten them"):
        env.replace(max_episode_steps=9)


@needs("jumanji")
def test_a_trapped_snake_may_still_move():
    env = envs.make("jumanji/Snake-v1", num_rows=3, num_cols=3)
    data = jaxrl.data.collect("random", env, steps=2000)
    assert data.obs["action_mask"].all(axis=1).any()


@needs("pgx")
def test_pgx_alone():
    import pgx

    own = pgx.make("2048")
    state, step = jax.jit(own.init)(BITS), jax.jit(own.step)
    for key, action, obs, reward, ends, _ in episode(envs.make("pgx/2048")):
        state = step(state, action, key)
        assert_close(
            (obs, reward), ([state.legal_action_mask, state.observation], state.rewards[0])
        )
        assert ends == (state.terminated, False)


@needs("pgx")
def test_pgx_against_an_opponent():
    def first(obs):
        return obs["action_mask"].argmax()

    env = envs.make("pgx/tic_tac_toe", opponent=first)
    found = jaxrl.evaluate(first, env, episodes=64, info=True)
    # Whoever begins takes 0, 2, 4 and 6, and wins.
    assert set(zip(found["return"].tolist(), found["length"].tolist(), strict=True)) == {
        (1, 4),
        (-1, 3),
    }
    for _, action, obs, *_ in episode(env):  # the board is always from the agent's side
        assert obs["observation"][..., 0].ravel()[action]
    with pytest.raises(ConfigError, match="has one player"):
        envs.make("pgx/2048", opponent=first)


@needs("craftax")
@pytest.mark.full
@pytest.mark.parametrize("limit", [20, 10_000])
def test_craftax(limit):
    env = envs.make("craftax/Craftax-Classic-Symbolic-v1", max_episode_steps=limit)
    from craftax.craftax_env import make_craftax_env_from_name

    own = make_craftax_env_from_name("Craftax-Classic-Symbolic-v1", auto_reset=False)
    params = own.default_params.replace(max_timesteps=limit)
    state = own.reset(KEY, params)[1]
    for key, action, obs, reward, ends, info in episode(env):
        *wanted, done, told = own.step(jax.random.wrap_key_data(key), state, action, params)
        state = wanted.pop(1)
        assert_close((obs, reward, info), (wanted, {name: told[name] for name in info}))
        assert any(ends) == done
    assert len(info) == 23
    assert ends == ((False, True) if limit == 20 else (True, False))


@needs("navix")
@pytest.mark.full
@pytest.mark.parametrize("limit", [5, 300])
@pytest.mark.parametrize("view", ["symbolic", "categorical_first_person"])
def test_navix(limit, view):
    task = "Navix-DoorKey-5x5-v0" if limit == 5 else "Navix-LavaGapS5-v0"
    env = envs.make(f"navix/{task}", max_steps=limit, observation_fn=view)
    import navix

    own = navix.make(task, max_steps=limit, observation_fn=getattr(navix.observations, view))
    wanted, step = own.reset(BITS), jax.jit(own.step)
    space = env.observation_space
    for _, action, obs, reward, ends, _ in episode(env):
        wanted = step(wanted, action)
        assert_close((obs, reward), (wanted.observation, wanted.reward))
        assert ends == (wanted.is_termination(), wanted.is_truncation())
        assert view != "symbolic" or (obs < np.array(space.sizes)).all()
    assert ends == (limit > 5, limit == 5)


@needs("xminigrid")
@pytest.mark.full
@pytest.mark.parametrize("limit", [3, 300])
def test_xminigrid(limit):
    env = envs.make("xminigrid/MiniGrid-Empty-5x5", max_steps=limit)
    import xminigrid

    own, params = xminigrid.make("MiniGrid-Empty-5x5", max_steps=limit)
    wanted, step = own.reset(params, BITS), jax.jit(own.step)
    route = iter([0, 0, 1, 0, 0])  # to the goal
    for _, action, obs, reward, ends, _ in episode(env, lambda obs: jnp.int32(next(route))):
        wanted = step(params, wanted, action)
        assert_close((obs, reward), (wanted.observation, wanted.reward))
        assert any(ends) == wanted.last()
    assert ends == (limit > 3, limit == 3)


@needs("jaxmarl")
@pytest.mark.full
@pytest.mark.parametrize(
    ("task", "options", "ending"),
    [
        ("MPE_simple_spread_v3", {}, (False, True)),
        ("HeuristicEnemySMAX", {"max_steps": 3}, (False, True)),
        ("HeuristicEnemySMAX", {}, (True, False)),
    ],
)
def test_jaxmarl(task, options, ending):
    env = envs.make(f"jaxmarl/{task}", **options)
    with loading():
        own = importlib.import_module("jaxmarl").make(task, **options)
    state, count = own.reset(BITS)[1], 0
    for key, action, obs, reward, ends, _ in episode(env):
        actions, count = dict(zip(own.agents, action, strict=True)), count + 1
        views, state, rewards, dones, _ = own.step_env(key, state, actions)
        wanted = ([own.get_avail_actions(state)] if isinstance(obs, dict) else []) + [
            views,
            rewards,
        ]
        assert_close((obs, reward), [jnp.stack([x[agent] for agent in own.agents]) for x in wanted])
        assert any(ends) == dones["__all__"]
    assert ends == ending
    assert ending[0] or count == env.max_episode_steps


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[needs(name.split("/")[0]), pytest.mark.full])
        for name in (
            "jumanji/Game2048-v1",
            "pgx/tic_tac_toe",
            "craftax/Craftax-Classic-Symbolic-v1",
            "navix/Navix-Empty-5x5-v0",
            "xminigrid/MiniGrid-Empty-5x5",
            "jaxmarl/MPE_simple_spread_v3",
        )
    ],
)
def test_a_sweep_resumes_by_name(name, tmp_path):
    env = envs.make(name, max_episode_steps=10)
    options = {"steps": 256, "seeds": 2, "num_evals": 2, "eval_episodes": 2}
    with pytest.warns(UserWarning, match="interrupted"):
        jaxrl.sweep(small("ppo"), env, **options, out=tmp_path, callback=stop_at(100))
    assert same_result(jaxrl.resume(tmp_path), jaxrl.sweep(small("ppo"), env, **options))


@needs("jumanji")
@pytest.mark.parametrize("options", [{}, {"info": ()}])
def test_an_env_is_built_again_from_its_description(options):
    env = envs.make("jumanji/Game2048-v1", board_size=3, **options)
    assert objects.build(describe(env)) == env
    assert env._has_info == (not options)
    with pytest.raises(ConfigError, match="Did you mean 'jumanji/Snake-v1'"):
        envs.make("jumanji/Snake")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_missing_extra_is_named(family, monkeypatch):
    monkeypatch.setitem(sys.modules, family, None)
    with pytest.raises(ConfigError, match=rf"pip install 'jaxrl\[{family}\]'"):
        envs.make(f"{family}/anything")
