"""The presets that follow a source, and the fields that they need for that."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, collect, identical, small
from test_off_policy import BOX, KEY, normal, scrambled, update

import jaxrl
from jaxrl import Box, ConfigError, agents
from jaxrl.envs import probes
from jaxrl.parts import actors


@pytest.mark.parametrize(
    ("name", "task", "expected"),
    [
        ("sac", "simba", {"target_entropy_scale": 0.5, "weight_decay": 0.01, "gamma": 0.995}),
        ("sac", "brax/hopper", {"temperature": 1, "random_warmup": False}),
        ("sac", "brax/walker2d", {"reward_scale": 5, "batch_size": 128, "updates_per_step": 32}),
        ("ppo", "brax/ant", {"squash": True, "unroll_length": 5, "max_grad_norm": None}),
        ("pqn", "Breakout-MinAtar", {"optimizer": "radam"}),
        ("dqn", "atari", {"double": False, "max_grad_norm": None}),
        ("mrq", "gymnasium/Ant-v5", {"actor_activation": "relu"}),
        ("spot", "walker2d-medium-v2", {"density_weight": 0.2, "vae_sizes": (750, 750)}),
        ("spot", "d4rl/antmaze/online", {"gamma": 0.995, "vae_steps": 0, "actor_dropout": 0}),
        ("rebrac", "antmaze-umaze-v2", {"learning_rate": 5e-5, "actor_rate_factor": 6}),
        ("rebrac", "antmaze-medium-play-v2", {"actor_penalty": 0.001, "critic_penalty": 0.0005}),
        ("rebrac", "D4RL/antmaze/large-play-v1", {"actor_penalty": 0.002, "gamma": 0.999}),
        ("crr", "antmaze-umaze-v2", {"inverse_temperature": 10, "reward_shift": -1}),
        ("flashsac", "playground/G1JoystickFlatTerrain", {"num_envs": 1024, "gamma": 0.97}),
        ("reppo", "playground/CheetahRun", {"v_min": 0, "normalize_reward": False}),
        ("reppo", "playground/Go1Getup", {"num_envs": 1024, "normalize_reward": True}),
    ],
)
def test_an_accelerators_preset_has_its_sources_values(name, task, expected):
    agent = agents.preset(name, task, hardware="accelerator").agent
    assert {field: getattr(agent, field) for field in expected} == expected


@pytest.mark.parametrize("name", ["bc", "iql", "cql", "rebrac", "spot", "ravl", "rlpd"])
def test_a_cpu_does_not_get_d4rls_budget(name):
    for task in "gymnasium/Hopper-v5", "halfcheetah-medium-v2", "antmaze-large-play-v2":
        assert agents.preset(name, task).steps <= 100_000


def test_weight_decay_spares_the_temperature_whose_rate_has_a_factor():
    agent = agents.SAC(optimizer="adamw", weight_decay=0.5, temperature_rate_factor=0.25)

    def step(part, grad):
        optimizer = agent.optimizer_of(part, 0.1)
        return optimizer.update(jnp.float32(grad), optimizer.init(1.0), jnp.float32(1))[0]

    found = step("critic", 0), step("temperature", 0), step("temperature", 1)
    np.testing.assert_allclose(found, [-0.05, 0, -0.025], atol=1e-5)
    assert agents.SAC(target_entropy_scale=0.25).wanted_entropy(BOX) == -0.5
    with pytest.raises(ConfigError, match="optimizer='adamw'"):
        agents.SAC(weight_decay=0.01)


def test_gae_bootstraps_at_the_end_of_each_unroll():
    rollout, _ = collect(probes.Constant(max_episode_steps=100), 4, num_envs=1)
    rollout = rollout.replace(truncated=jnp.zeros((4, 1), bool))
    agent = agents.PPO(gamma=1, gae_lambda=1, unroll_length=2)
    target = agent.targets(rollout, jnp.full((4, 1), 10.0), jnp.full((4, 1), 10.0))[1]
    assert target.ravel().tolist() == [12, 11, 12, 11]


def test_advantages_can_be_standardised_in_each_minibatch():
    policy = actors.SquashedNormal(jnp.zeros((2, 1)), jnp.zeros((2, 1)))
    action, zeros = jnp.zeros((2, 1)), jnp.zeros(2)
    sample = agents.ppo.Sample(None, action, policy.log_prob(action), jnp.array([1.0, 3]), zeros)
    losses = [
        agents.PPO(normalize_minibatch=x).loss_of_outputs(policy, zeros, sample, (0, 0))[1]
        for x in (False, True)
    ]
    assert [each["actor_loss"] for each in losses] == [-2, 0]


@pytest.mark.parametrize("name", ["ppo", "recurrent_ppo", "mappo"])
def test_a_squashed_policy_stays_within_the_bounds_and_needs_them(name):
    agent = small(name, squash=True)

    @jax.jit
    def actions():
        state = agent.init(KEY, BOX)
        return agent.act(state, agent.init_memory(state, 500), normal(500, 3), KEY)[0]

    assert 0.9 < np.abs(actions()).max() < 1
    with pytest.raises(ConfigError, match="needs bounded actions"):
        jaxrl.train(agent, probes.Constant(action_space=Box(shape=(1,))), steps=1000)


def test_spots_vae_learns_first_and_is_then_frozen():
    agent = agents.SPOT(hidden_sizes=(8,), vae_sizes=(6,), vae_steps=1, actor_dropout=0.1)
    agent = agent.replace(policy_delay=1)
    first = scrambled(agent, BOX)
    second = update(agent, first)[0]
    third = update(agent, second)[0]
    moved = [
        {part for part in old.params if not identical(old.params[part], new.params[part])}
        for old, new in ((first, second), (second, third))
    ]
    assert moved == [{"vae"}, {"actor", "critic"}]
    assert (1, 5, 6) in [x.shape for x in jax.tree.leaves(first.params["vae"])]
    assert_close(*(agent.act(third, (), normal(4, 3), None)[0] for _ in range(2)))


def test_awacs_mean_can_pass_the_bounds():
    for is_bounded in True, False:
        agent = agents.CRR(hidden_sizes=(8,), bounded_mean=is_bounded, normalize_obs=False)
        action = agent.act(scrambled(agent, BOX), (), 9 * normal(16, 3), None)[0]
        assert (np.abs(action).max() <= 1) == is_bounded


def test_a_preset_holds_a_schedule():
    agent = agents.preset("ppo", "navix/Navix-DoorKey-8x8-v0").agent
    assert [float(agent.entropy_coef(x)) for x in (0, 0.35, 1)] == pytest.approx(
        [0.006, 0.003, 0], abs=1e-8
    )
