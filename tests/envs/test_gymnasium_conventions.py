"""What Gymnasium, ALE and EnvPool envs say apart from their observations and rewards."""

import importlib.util
import json

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector
from helpers import Fixed, small

import jaxrl
from jaxrl import ConfigError, agents, envs
from jaxrl.data import collect

with_envpool = pytest.mark.skipif(not importlib.util.find_spec("envpool"), reason="needs the extra")


class Doors(gymnasium.Env):
    """One door of three is open, and the others cost 10. Episodes differ in length."""

    observation_space = action_space = gymnasium.spaces.Discrete(3)

    def __init__(self):
        self.metadata = {}

    def told(self):
        return {"action_mask": np.int8(np.arange(3) == self.door)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.door, self.left = int(self.np_random.integers(3)), self.np_random.integers(1, 5)
        return self.door, self.told()

    def step(self, action):
        reward = -10.0 * (action != self.door)
        self.door, self.left = (self.door + 1) % 3, self.left - 1
        return self.door, reward, False, self.left == 0, self.told()


class Maskable(Doors):
    def told(self):
        return {}

    def action_masks(self):
        return np.arange(3) == self.door


class Market(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, prices):
        self.prices, self.metadata = prices, {}

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.prices[len(self.prices) // 2], True, False, {"episode_r": 7.0}


gymnasium.register("Doors-v0", Doors)
gymnasium.register("Maskable-v0", Maskable)
gymnasium.register("Prices-v0", Market, disable_env_checker=True)


@pytest.mark.parametrize("kind", [Doors, Maskable])
@pytest.mark.parametrize("mode", [*AutoresetMode, "listed"])
def test_masks_are_obeyed_in_every_way_of_resetting(kind, mode):
    def make(count):
        if mode == "listed":
            return vector.DictInfoToList(SyncVectorEnv([kind] * count))
        return SyncVectorEnv([kind] * count, autoreset_mode=mode)

    run = jaxrl.train(small("ppo"), envs.from_gymnasium(make), steps=128, num_evals=1, num_logs=1)
    assert run.metrics["episode_return"].tolist() == run.returns.tolist() == [0]


@pytest.mark.parametrize("name", ["gymnasium/Doors-v0", "gymnasium/Maskable-v0"])
def test_masks_join_the_observation_unless_they_are_turned_off(name):
    data = collect("random", envs.make(name), steps=40)
    assert not data.reward.any()
    for obs in data.obs, data.next_obs:
        np.testing.assert_array_equal(obs["action_mask"].argmax(axis=1), obs["observation"])
    blind = collect("random", envs.make(name, masks=False), steps=40)
    assert (blind.obs.shape, blind.reward.min()) == ((40,), -10)


@pytest.mark.full
def test_masks_come_from_other_processes():
    env = envs.from_gymnasium(lambda count: AsyncVectorEnv([Maskable] * count, context="spawn"))
    assert not collect("random", env, steps=20).reward.any()


def test_a_run_of_format_2_goes_on_without_the_masks_that_it_never_had(tmp_path):
    agent, env = small("ppo"), envs.make("gymnasium/Doors-v0")
    jaxrl.train(agent, env._without_masks(), steps=64, num_evals=1, out=tmp_path)
    record = json.loads((tmp_path / "run.json").read_text())
    del record["begun_in"]
    (tmp_path / "run.json").write_text(json.dumps(record | {"version": 2}))
    for steps, given in (96, None), (128, env):
        with pytest.warns(UserWarning, match="new episodes"):
            run = jaxrl.resume(tmp_path, steps=steps, env=given)
    assert run.policy(1).shape == ()
    assert jaxrl.evaluate(run.policy, env).min() < 0


def test_envs_that_differ_only_in_their_data_train_apart():
    def market(middle):
        prices = np.zeros(2000)  # of which NumPy prints only the ends
        prices[1000] = middle
        return envs.make("gymnasium/Prices-v0", prices=prices)

    sweep = jaxrl.sweep(Fixed(), grid={"env": [market(1), market(5)]}, steps=8, num_evals=1)
    assert sweep.metrics["episode_return"][:, 0, -1].tolist() == [1, 5]
    assert sweep.returns[:, 0, -1].tolist() == [1, 5]
    assert len(sweep.scores(by="env")) == 2
    same = [envs.make("gymnasium/Prices-v0", prices=[1.0]).identity for _ in range(2)]
    assert same[0] == same[1]


def test_a_final_observation_survives_a_reset_that_writes_to_its_array():
    class Reuses(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(0, 9, (1,))
        action_space = gymnasium.spaces.Discrete(2)

        def __init__(self):
            self.obs, self.metadata = np.zeros(1, np.float32), {}

        def reset(self, *, seed=None, options=None):
            self.obs[:] = 0
            return self.obs, {}

        def step(self, action):
            self.obs += 1
            return self.obs, 0.0, False, self.obs[0] == 2, {}

    lent = SyncVectorEnv([Reuses], autoreset_mode=AutoresetMode.SAME_STEP)
    assert collect("random", envs.from_gymnasium(lent), steps=2).next_obs[:, 0].tolist() == [1, 2]
    assert "step" not in vars(lent.envs[0])


def test_what_would_be_scored_wrongly_is_refused():
    def poles(wrap, each=lambda env: env):
        def one():
            return each(gymnasium.make("CartPole-v1"))

        return envs.from_gymnasium(lambda count: wrap(SyncVectorEnv([one] * count)))

    def recorded(count):
        return vector.RecordEpisodeStatistics(SyncVectorEnv([lambda: Market([1.0])] * count))

    class Late(Doors):
        def reset(self, **options):
            return super().reset(**options)[0], {}

    found = [
        ("gave none with reset", envs.from_gymnasium(lambda n: SyncVectorEnv([Late] * n))),
        ("NormalizeObservation.*normalize_obs", poles(vector.NormalizeObservation)),
        ("NormalizeObservation", poles(lambda x: x, gymnasium.wrappers.NormalizeObservation)),
        ("NormalizeReward.*eval_env", poles(vector.NormalizeReward)),
        ("reward of None", envs.make("gymnasium/Prices-v0", prices=[None])),
        ("overwrite final_episode_r", envs.from_gymnasium(recorded, info="episode_r")),
    ]
    for message, env in found:
        with pytest.raises(ConfigError, match=message):
            jaxrl.train(Fixed(), env, steps=8, num_evals=1)
    plain, scaled = poles(lambda x: x), poles(vector.NormalizeReward)
    assert jaxrl.train(Fixed(), scaled, eval_env=plain, steps=8, num_evals=1).returns[0] > 7


def invaders(count, **options):
    options = {"max_num_frames_per_episode": 2000, "repeat_action_probability": 0.0} | options
    return gymnasium.make_vec("ale_py:ALE/SpaceInvaders-v5", count, **options)


@pytest.mark.parametrize("how", ["function", "wrapped", "lent"])
def test_ale_is_scored_without_its_clipping(how):
    def score(given):
        return jaxrl.evaluate(lambda obs: 1, envs.from_gymnasium(given), episodes=1)[0]

    given = {
        "function": invaders,
        "wrapped": lambda count: vector.RecordEpisodeStatistics(invaders(count)),
        "lent": how == "lent" and invaders(1),
    }
    true = score(lambda count: invaders(count, reward_clipping=False))
    assert score(given[how]) == true >= 50


def test_ales_limit_and_preset_follow_its_frames():
    raw, stacked = envs.make("gymnasium/ale_py:ALE/Breakout-v5"), envs.from_gymnasium(invaders)
    assert (raw.max_episode_steps, stacked.max_episode_steps) == (27_000, 500)
    assert envs.make("gymnasium/ale_py:ALE/Pong-v5", frameskip=1).max_episode_steps == 108_000
    assert agents.preset("ppo", stacked) == agents.preset("ppo", "atari")
    assert agents.preset("ppo", raw) == agents.preset("ppo", raw.name) == agents.preset("ppo")
    with pytest.raises(ConfigError, match="reward_clipping"):
        jaxrl.evaluate(lambda obs: 1, envs.from_gymnasium(vector.ClipReward(invaders(1), 0, 1)))


@with_envpool
def test_envpool_plays_on_after_a_lost_life_and_scores_whole_games():
    env = envs.make("envpool/Breakout-v5", episodic_life=True, reward_clip=True)
    pool, lives = env.open(1, [0]), []
    own = pool._vector.step

    def step(action):
        *results, info = own(action)
        lives.extend(info["lives"][results[2]])
        return *results, info

    pool._vector.step = step
    while len(lives) < 5:
        pool.step(np.ones(1, np.int32))
    assert lives == [4, 3, 2, 1, 0]
    eased, plain = (
        jaxrl.evaluate(lambda obs: 1, each, episodes=1, info=True)["length"]
        for each in (env, envs.make("envpool/Breakout-v5"))
    )
    assert eased == plain
