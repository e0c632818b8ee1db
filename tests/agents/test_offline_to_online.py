"""Mixed batches, warm starts and jump starts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Fixed, assert_close, collect, identical, same_result, stop_at

import jaxrl
from jaxrl import Box, ConfigError, envs
from jaxrl._cli import main
from jaxrl.agents import CQL, DQN, GRPO, IQL, PPO, RLPD, SAC
from jaxrl.data import Dataset
from jaxrl.envs import probes
from jaxrl.sources import Collector, Mixed

TINY = {"hidden_sizes": (8,), "batch_size": 16}
BANDIT = probes.Bandit()


@pytest.fixture(scope="module")
def data():
    action = np.linspace(2, 6, 200, dtype="f")[:, None]
    ones = np.ones_like(action)
    return Dataset.from_arrays(ones, action, -30 * (action[:, 0] - 5) ** 2, ones, ones[:, 0] > 0)


class Watcher(Fixed):
    offline_share: float = jaxrl.field(default=0.25, static=True)

    def source(self):
        sizes = {"num_envs": 2, "buffer_size": 100, "batch_size": 8, "warmup_steps": 4}
        return Mixed(
            **sizes, offline_share=self.offline_share, random_warmup=False, prioritized=True
        )

    def update(self, state, batch, key, clock):
        offline = (batch.action[:, 0] != self.action).mean()
        return state, {
            "offline": offline,
            "widest": abs(batch.action).max(),
            "td_error": batch.reward,
        }


@pytest.mark.parametrize("share", [0.25, 0])
def test_each_batch_has_its_share_of_the_data_in_agent_units(data, share):
    given = data if share else None
    run = jaxrl.train(Watcher(offline_share=share), BANDIT, data=given, steps=40, num_logs=4)
    assert run.metrics["offline"].tolist() == [share] * 4  # and so the warm-up was not random
    assert run.metrics["widest"].max() <= 1


def test_the_actor_steps_once_in_policy_delay_updates(data):
    agent = RLPD(**TINY, num_critics=3, warmup_steps=4, updates_per_step=3, policy_delay=4)
    run = jaxrl.train(agent, BANDIT, data=data, steps=14)
    counts = {name: int(jax.tree.leaves(x)[0]) for name, x in run.state.agent.opt_state.items()}
    assert counts == {"critic": 30, "actor": 7, "temperature": 7}
    assert agent.wanted_entropy(jaxrl.Spec(Box(), Box(-1, 1, (3,)))) == -1.5


@pytest.fixture(scope="module")
def pretrained(data):
    agent = CQL(**TINY, num_actions=2, cql_weight=0, learning_rate=1e-2)
    return jaxrl.train(agent, BANDIT, data=data, steps=1500)


def test_sac_takes_over_cqls_policy_and_its_unit_of_reward(pretrained):
    agent = SAC(**TINY, normalize_obs=True, random_warmup=False, warmup_steps=50, learning_rate=0)
    run = jaxrl.train(agent, BANDIT, init=pretrained, steps=200, num_logs=4)
    assert identical(run.state.agent.params, pretrained.state.agent.params)
    assert_close(run.returns[-1], pretrained.returns[-1])
    assert run.metrics["episode_return"][0] > -1  # random actions get -2.3
    assert run.state.agent.reward_unit.size == pretrained.state.agent.reward_unit.size > 100

    # With the data's rewards, the values that it was given are already right.
    agent = agent.replace(reward_scale=30)
    assert jaxrl.train(agent, BANDIT, init=pretrained, steps=200).metrics["critic_loss"][-1] < 0.02


@pytest.mark.full
def test_fine_tuning_goes_on_from_the_offline_run(pretrained, data):
    moved = BANDIT.replace(best=3.0)
    agent = pretrained.agent.replace(online=True, offline_share=0, warmup_steps=50, reward_scale=30)
    run = jaxrl.train(agent, moved, init=pretrained, steps=3000)
    assert pretrained.policy(np.ones(1)).item() == pytest.approx(5, abs=0.3)
    assert run.policy(np.ones(1)).item() == pytest.approx(3, abs=0.3)
    assert identical(run.state.agent.obs_normalizer, pretrained.state.agent.obs_normalizer)


@pytest.mark.full
def test_a_warm_start_from_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jaxrl.data.collect("random", envs.make("Pendulum-v1"), steps=400).save("a.h5")
    common = "Pendulum-v1 --preset wsrl --hidden-sizes 8 --no-progress"
    assert main(f"train cql {common} --data a.h5 --steps 20 --out a".split()) == 0
    online = "--init a --steps 20 --warmup-steps 10 --learning-rate 0 --out b"
    assert main(f"train sac {common} {online}".split()) == 0
    assert identical(*(jaxrl.load(name).state.agent.params for name in "ab"))


class Corridor(jaxrl.Env):
    """Ten steps to the right reach the goal. Each step costs 1."""

    max_episode_steps = 12
    observation_space, action_space = Box(shape=(1,)), jaxrl.Discrete(2)

    def reset(self, key):
        return jnp.zeros(1), 0

    def step(self, key, place, action):
        place += 2 * action - 1
        return jnp.full(1, place, jnp.float32), place, -1, place == 10, False


def right(obs):
    return 1


def lessons(action, rounds, **options):
    env, agent = (
        envs.jump_start(Corridor(), right, stages=5, episodes=4, **options),
        Fixed(action=action),
    )
    state, key = jnp.int32(0), jax.random.key(0)

    def once(collector, key):
        collector, rollout, metrics = collector.collect(env, agent, state, key, 12)
        return collector, (rollout, metrics)

    run = jax.jit(
        lambda: jax.lax.scan(once, Collector.start(env, key, 4), jax.random.split(key, rounds))
    )
    return jax.device_get(run()[1])


def test_the_guide_hands_over_sooner_as_the_learner_keeps_up():
    rollouts, metrics = lessons(action=1, rounds=6)
    assert metrics["guide_steps"].tolist() == [8, 6, 4, 2, 0, 0]
    assert rollouts.obs[0, :4, 0, 0].tolist() == [8, 9, 8, 9]
    assert rollouts.obs[-1].min() == 0
    for name, whole_episode in ("episode_return", -10), ("episode_length", 10):
        assert (metrics[name].total == whole_episode * metrics[name].weight).all()


def test_the_guide_stays_until_patience_ends_and_its_steps_count_toward_the_limit():
    rollouts, metrics = lessons(action=0, rounds=4, tolerance=0.1, patience=30)
    assert metrics["guide_steps"].tolist() == [8, 8, 8, 6]
    assert rollouts.truncated[0, :, 0].tolist() == [0, 0, 0, 1] * 3


def test_evaluation_has_no_help_from_the_guide():
    env = envs.jump_start(Corridor(), right)
    assert jaxrl.evaluate(lambda obs: obs[0] > 0, env, episodes=1).tolist() == [-12]


def test_a_guide_that_would_end_the_episode_leaves_its_last_step():
    rollout, _ = collect(envs.jump_start(probes.Bandit(), lambda obs: 5.0, stages=10**9), 2)
    assert rollout.reward.ravel().tolist() == [-1, -1]


@pytest.mark.full
@pytest.mark.parametrize(
    "agent",
    [
        PPO(num_envs=4, rollout_length=12, num_minibatches=2),
        DQN(num_envs=4, warmup_steps=64),
        GRPO(num_envs=8, group_size=4),
    ],
    ids=lambda agent: type(agent).__name__,
)
def test_any_online_agent_jump_starts_from_a_policy_and_sweeps_and_resumes(agent, tmp_path):
    guide = jaxrl.Policy.of(Fixed(action=1), jnp.int32(0), Corridor())
    env = envs.jump_start(Corridor(), guide)
    options = {"steps": 9600, "grid": {"env.patience": [50, 100]}}
    sweep = jaxrl.sweep(agent, env, **options)
    assert sweep.returns[:, 0, -1].tolist() == [-10, -10]
    assert sweep.metrics["guide_steps"][0, 0, 0] > 0
    assert not sweep.metrics["guide_steps"][..., -1].any()
    with pytest.warns(UserWarning, match="interrupted"):
        jaxrl.sweep(agent, env, **options, out=tmp_path, callback=stop_at(96))
    assert same_result(jaxrl.resume(tmp_path, env=env), sweep)


def test_bad_input_is_refused(pretrained, data, no_compiling):
    def start(agent):
        return lambda: jaxrl.train(agent, BANDIT, init=pretrained, steps=2000)

    guided = envs.jump_start(Corridor(), lambda obs: jnp.ones(2))
    calls = {
        r"\(8, 2\) in the earlier run, but \(64, 2\) here": start(
            SAC(normalize_obs=True, hidden_sizes=(64,))
        ),
        "obs_normalizer.*absent here.*normalize_obs": start(SAC(**TINY)),
        "pass data=": lambda: jaxrl.train(RLPD(), BANDIT, steps=2000),
        "needs an env": lambda: jaxrl.train(IQL(online=True), data=data, steps=2000),
        "no online sample": lambda: RLPD(offline_share=1),
        "no offline sample": lambda: RLPD(offline_share=1e-3),
        "The guide has": lambda: envs.jump_start(Corridor(), pretrained.policy),
        "such as run.policy": lambda: envs.jump_start(BANDIT, pretrained),
        "needs an episode limit": lambda: envs.jump_start(Corridor(max_episode_steps=None), right),
        "Apply jump_start last": lambda: envs.frame_stack(guided, 2),
        r"guide returned shape \(2,\)": lambda: jaxrl.train(PPO(), guided, steps=2000),
    }
    for message, call in calls.items():
        with no_compiling(), pytest.raises(ConfigError, match=message):
            call()
