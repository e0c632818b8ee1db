"""What every agent must do. A new agent joins by adding an entry to CASES."""

import ast
import contextlib
import dataclasses
import functools
import importlib
import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    TASKS,
    WithCost,
    WithObjectives,
    arrays,
    as_on_an_accelerator,
    assert_close,
    compared,
    counter_through,
    env_for,
    identical,
    same_result,
    stop_at,
)

import jaxrl
from jaxrl import Box, Discrete, MultiDiscrete, agents, envs
from jaxrl._storage.checkpoints import Series
from jaxrl._training.trainer import Trainer
from jaxrl.envs import probes
from jaxrl.parts._layers.stateful import weights_of
from jaxrl.sources import Groups, Instances, Mixed, Offline, Preferences


class Case(NamedTuple):
    agent: Any  # small, and with every traced field in use
    value: Callable  # (agent, agent state, a batch of observations) -> values, if it has any
    unscaled: dict  # the fields that make those values true returns
    budget: int = 40_000  # enough for the probes
    space: Any = Box(-1, 1, (1,))  # the kind of action that it is checked with
    unused: tuple = ()  # traced fields that only the agent's other case brings into play

    @property
    def offline(self):
        return isinstance(self.agent.source(), Offline)

    @property
    def has_own_task(self):
        return type(self.agent).__module__.rpartition(".")[2] in TASKS

    def data(self, env):
        """What it needs beside `env`. Random actions, if it is to learn from rewards."""
        if not isinstance(self.agent.source(), Offline | Mixed):
            return None
        data = jaxrl.data.collect("random", env, steps=2000)
        if isinstance(self.agent.source(), Preferences):
            return compared(data)
        if self.value is not None or self.has_own_task:
            return data
        best = data.reward >= np.quantile(data.reward, 0.95)  # for an agent that can only clone
        rows = data.obs, data.action, data.reward, data.next_obs
        return jaxrl.data.Dataset.from_arrays(*jax.tree.map(lambda x: x[best], rows))

    def probe(self, env):
        if self.has_own_task:
            pytest.skip("it serves one kind of env")
        return env_for(self.agent, env)

    def learn(self, env, **changes):
        agent, env = self.agent.replace(**changes), self.probe(env)
        return jaxrl.train(agent, env, data=self.data(env), steps=self.budget)


def state_value(agent, state, obs):
    return agent.predict(state.params, state.spec, state.obs_normalizer(obs))[1]


def planners_value(agent, state, obs):
    return agent.predict(state.params, state, obs)[1]


def remembered_value(agent, state, obs):
    return agent.step(state, agent.init_memory(state, len(obs)), obs)[1]


def central_value(agent, state, obs):
    return state_value(agent, state, obs[:, None])


def remembered_q(agent, state, obs):
    memory = agent.init_memory(state, len(obs))
    return agent.unroll(state.params, state, memory, obs[None])[0][0].max(axis=1)


def q_of_policy(agent, state, obs):
    action = agent.act(state, (), obs, None)[0]
    q = agent.critic(state.spec).apply(state.params["critic"], agent.inputs(state, obs), action)
    return q.mean(axis=0) if q.ndim == 2 else q.mean(axis=0).max(axis=1)


def mean_atom(agent, state, obs):
    action = agent.act(state, (), obs, None)[0]
    return agent.critic(state.spec).apply(state.params["critic"], obs, action).mean(axis=(0, 2))


def categorical_q(agent, state, obs):
    action = agent.act(state, (), obs, None)[0]
    q = agent.q_of(agent.critic(state.spec).apply(state.params["critic"], obs, action))
    return q.mean(axis=0) / state.return_scaler(agent.v_max)


def histogram_q(agent, state, obs):
    action = agent.act(state, (), obs, None)[0]
    return agent.head().mean(agent.outputs(state.params["critic"], state, obs, action)[0])


def embedded_q(agent, state, obs):
    action, z = agent.act(state, (), obs, None)[0], agent.embed(state.fixed["encoder"], state, obs)
    action = action if action.ndim == 2 else jax.nn.one_hot(action, state.spec.action.n)
    q = agent.values(state.params | state.fixed, state.spec, z, action)
    return q.mean(axis=0) * state.fixed["scale"]


def own_value(agent, state, obs):
    return agent.state_value(state, agent.init_memory(state, len(obs)), obs)


def mean_objective(agent, state, obs):
    return agent.values(state.params, state, obs, jnp.full((1, 2), 0.5)).mean(axis=2).max(axis=1)


def highest_q(agent, state, obs):
    return agent.values(state.params, state, obs).max(axis=1)


SMALL = {
    "num_envs": 64,
    "hidden_sizes": (16,),
    "learning_rate": 1e-2,
    "learning_rate_decay": 1.0,
    "max_grad_norm": 0.1,
}
REPLAY = SMALL | {
    "buffer_size": 2000,
    "batch_size": 32,
    "warmup_steps": 64,
    "updates_per_step": 4,
    "tau": 0.2,
    "n_step": 2,
    "prioritized": True,
}
SOFT = REPLAY | {"reward_shift": 0.1}
ON_POLICY = SMALL | {"rollout_length": 4, "num_minibatches": 2}
RAW_VALUES = {"normalize_reward": False}
GROUPS = SMALL | {"group_size": 4, "num_minibatches": 2, "entropy_coef": 1e-3}
ONLINE = {"online": True, "num_envs": 64, "warmup_steps": 64, "updates_per_step": 4}
EPSILON = {"epsilon_end": 0.4, "epsilon_fraction": 1.0}
OFFLINE = {
    "hidden_sizes": (16,),
    "batch_size": 64,
    "learning_rate": 1e-2,
    "max_grad_norm": 0.1,
}
VALUED = OFFLINE | {"tau": 0.2, "reward_shift": 0.1}
DECAY, TRUE_REWARDS = {"learning_rate_decay": 1.0}, {"reward_shift": 0}
HALF_DECAY = {"learning_rate_decay": 0.5}
DUAL = {"value_objective": "dual"}
SMOOTHED = VALUED | DECAY | {"target_noise_clip": 0.2, "activation": "tanh"}
SUPPORT = "v_min", "v_max"
WITH_NO_TAU = {name: x for name, x in REPLAY.items() if name != "tau"}
MODEL_BASED = WITH_NO_TAU | {"embedding_size": 8, "horizon": 2, "target_period": 2}
CASES = {
    "ppo": Case(
        agents.PPO(
            num_envs=8,
            rollout_length=16,
            num_minibatches=2,
            hidden_sizes=(16,),
            learning_rate=1e-2,
            clip=0.1,
        ),
        state_value,
        {"normalize_reward": False},
        space=Discrete(2),
    ),
    "ppo-box": Case(agents.PPO(**ON_POLICY, clip=0.1), state_value, RAW_VALUES),
    "recurrent_ppo": Case(
        agents.RecurrentPPO(**ON_POLICY, clip=0.1, memory_size=8),
        remembered_value,
        RAW_VALUES,
        space=Discrete(2),
    ),
    "recurrent_ppo-s5": Case(
        agents.RecurrentPPO(**ON_POLICY, clip=0.1, memory="s5", memory_size=8, share_network=True),
        remembered_value,
        RAW_VALUES,
    ),
    "recurrent_ppo-mingru": Case(
        agents.RecurrentPPO(
            **ON_POLICY, clip=0.1, memory="mingru", memory_size=8, squash=True
        ).replace(optimizer="muon", unroll_length=2, normalize_minibatch=True),
        remembered_value,
        RAW_VALUES,
    ),
    "recurrent_ppo-transformer": Case(
        agents.RecurrentPPO(
            **ON_POLICY, clip=0.1, memory="transformer", memory_size=4, share_network=True
        ),
        remembered_value,
        RAW_VALUES,
        space=Discrete(2),
    ),
    "mappo": Case(agents.MAPPO(**ON_POLICY, clip=0.1), central_value, RAW_VALUES),
    "rnd": Case(
        agents.RND(**ON_POLICY, clip=0.1, intrinsic_coef=0.1, entropy_coef=0.01),
        state_value,
        RAW_VALUES,
        space=Discrete(2),
    ),
    "reppo": Case(
        agents.REPPO(**ON_POLICY, target_entropy=-2.0, num_atoms=31, v_min=-15, v_max=15),
        histogram_q,
        RAW_VALUES | {"temperature": 0},
    ),
    "dpo": Case(agents.DPO(**ON_POLICY), state_value, RAW_VALUES),
    "mdpo": Case(agents.MDPO(**ON_POLICY), state_value, RAW_VALUES, space=Discrete(2)),
    "grpo": Case(agents.GRPO(**GROUPS, clip=0.02), None, {}, space=Discrete(2)),
    "grpo-remax": Case(
        agents.GRPO(**GROUPS, clip=0.02, baseline="remax", ratio="episode"), None, {}
    ),
    "sac": Case(
        agents.SAC(**SOFT, target_entropy=-2.0, num_critics=3, layer_norm=True),
        q_of_policy,
        TRUE_REWARDS | {"temperature": 0},
    ),
    "sac-discrete": Case(
        agents.SAC(**SOFT, target_entropy=0.2, normalize_obs=True),
        q_of_policy,
        TRUE_REWARDS | {"temperature": 0},
        space=Discrete(2),
    ),
    "sac-pink": Case(
        agents.SAC(**SOFT, target_entropy=-2.0, noise="pink", network="simba", critic_sizes=(8,)),
        q_of_policy,
        TRUE_REWARDS | {"temperature": 0},
    ),
    "crossq": Case(
        agents.CrossQ(**WITH_NO_TAU, reward_shift=0.1, target_entropy=-2.0),
        q_of_policy,
        TRUE_REWARDS | {"temperature": 0},
    ),
    "sac_flow": Case(
        agents.SACFlow(**WITH_NO_TAU, reward_shift=0.1, target_entropy=-2.0, flow_steps=2),
        q_of_policy,
        TRUE_REWARDS | {"temperature": 0},
    ),
    "tdmpc2": Case(
        agents.TDMPC2(**SMALL, buffer_size=2000, batch_size=32, warmup_steps=64, tau=0.2).replace(
            updates_per_step=4, embedding_size=16, horizon=2, num_critics=3, num_plans=32
        ),
        own_value,
        {},
        unused=("offline_share",),  # with no data: see test_planning.py
    ),
    "pdmorl": Case(
        agents.PDMORL(**REPLAY, **EPSILON, huber_delta=1.5),
        mean_objective,
        {},
        space=Discrete(2),
        unused=("alignment",),  # with equal objectives: see test_objectives_and_goals.py
    ),
    "hiql": Case(
        agents.HIQL(**OFFLINE, **DECAY, tau=0.2, max_weight=1.1, subgoal_steps=2), None, {}, 3000
    ),
    "flashsac": Case(
        agents.FlashSAC(**REPLAY | {"hidden_sizes": (8,)}, target_entropy=-2.0, num_atoms=21),
        categorical_q,
        {"temperature": 0},
    ),
    "tqc": Case(
        agents.TQC(**SOFT, target_entropy=-2.0, num_atoms=4, dropped_atoms=1),
        mean_atom,
        TRUE_REWARDS | {"temperature": 0},
    ),
    "maxinfo": Case(
        agents.MaxInfo(**SOFT, target_entropy=-2.0, num_models=2, info_coef=0.01),
        q_of_policy,
        TRUE_REWARDS | {"temperature": 0, "info_coef": 0},
    ),
    "mrq": Case(agents.MRQ(**MODEL_BASED, exploration_noise=0.5), embedded_q, {}),
    "mrq-discrete": Case(
        agents.MRQ(**MODEL_BASED, exploration_noise=0.5), embedded_q, {}, space=Discrete(2)
    ),
    "rlpd": Case(
        agents.RLPD(**SOFT, target_entropy=-2.0, num_critics=3, policy_delay=2),
        q_of_policy,
        TRUE_REWARDS | {"temperature": 0},
    ),
    "td3": Case(
        agents.TD3(**REPLAY, exploration_noise=0.5, target_noise_clip=0.2, activation="tanh"),
        q_of_policy,
        {},
    ),
    "dqn": Case(
        agents.DQN(**REPLAY, **EPSILON, huber_delta=1.5, target_period=2, dueling=True),
        highest_q,
        {},
        space=Discrete(2),
        unused=SUPPORT,
    ),
    "dqn-quantile": Case(
        agents.DQN(**REPLAY, **EPSILON, huber_delta=1.5, target_period=2, distribution="quantile"),
        highest_q,
        {},
        space=Discrete(2),
        unused=SUPPORT,
    ),
    "dqn-hl_gauss": Case(
        agents.DQN(
            **REPLAY, **EPSILON, target_period=2, distribution="hl_gauss", v_min=-9, v_max=15
        ),
        highest_q,
        {},
        space=Discrete(2),
        unused=("huber_delta",),
    ),
    "recurrent_dqn": Case(
        agents.RecurrentDQN(
            **REPLAY | {"batch_size": 16},
            **EPSILON,
            huber_delta=1.5,
            target_period=2,
            sequence_length=3,
            burn_in=1,
            memory_size=8,
        ),
        remembered_q,
        {},
        space=Discrete(2),
    ),
    "recurrent_dqn-transformer": Case(
        agents.RecurrentDQN(
            **REPLAY | {"batch_size": 16},
            **EPSILON,
            huber_delta=1.5,
            target_period=2,
            sequence_length=2,
            memory="transformer",
            memory_size=8,
        ),
        remembered_q,
        {},
        space=Discrete(2),
    ),
    "pqn": Case(
        agents.PQN(**SMALL, **EPSILON, rollout_length=4, num_minibatches=2),
        highest_q,
        {},
        space=Discrete(2),
    ),
    "iql": Case(
        agents.IQL(**VALUED, **HALF_DECAY, inverse_temperature=100, max_weight=50),
        q_of_policy,
        TRUE_REWARDS,
        budget=3000,
        unused=("dual_lambda",),
    ),
    "iql-dual": Case(
        agents.IQL(**VALUED, **HALF_DECAY, **DUAL, inverse_temperature=100, max_weight=50),
        q_of_policy,
        TRUE_REWARDS | {"dual_lambda": 0.5},
        budget=3000,
        unused=("expectile", "dual_lambda", "max_weight"),  # V lies above Q, so no weight is large
    ),
    "iql-discrete": Case(
        agents.IQL(**VALUED, **HALF_DECAY, inverse_temperature=10, layer_norm=True),
        q_of_policy,
        TRUE_REWARDS,
        budget=3000,
        space=Discrete(2),
        unused=("max_weight", "dual_lambda"),
    ),
    "iql-online": Case(
        agents.IQL(**VALUED, **HALF_DECAY, **ONLINE, inverse_temperature=100, max_weight=50),
        q_of_policy,
        TRUE_REWARDS,
        unused=("dual_lambda",),
    ),
    "cql-calibrated": Case(
        agents.CQL(
            **VALUED, **DECAY, cql_weight=0.05, num_actions=2, temperature=0.02, calibrate=True
        ).replace(cloning_weight=1e-3, min_gap=-200),
        q_of_policy,
        TRUE_REWARDS | {"cql_weight": 0},
        budget=3000,
        unused=("target_gap", "min_gap"),
    ),
    "cql": Case(
        agents.CQL(
            **VALUED, **DECAY, cql_weight=0.05, num_actions=2, temperature=0.02, cloning_weight=1e-3
        ),
        q_of_policy,
        TRUE_REWARDS | {"cql_weight": 0},
        budget=3000,
        unused=("target_gap", "min_gap"),
    ),
    "cql-discrete": Case(
        agents.CQL(**VALUED, **DECAY, cql_weight=0.05, target_gap=8.0),
        q_of_policy,
        TRUE_REWARDS | {"cql_weight": 0},
        budget=3000,
        space=Discrete(2),
        unused=("actor_rate_factor", "cloning_weight", "temperature", "min_gap"),
    ),
    "td3bc": Case(
        agents.TD3BC(**VALUED, **DECAY, alpha=25, target_noise_clip=0.2, activation="tanh"),
        q_of_policy,
        TRUE_REWARDS,
        budget=3000,
    ),
    "rebrac": Case(
        agents.ReBRAC(**SMOOTHED, actor_penalty=0.02),
        q_of_policy,
        TRUE_REWARDS | {"critic_penalty": 0},
        budget=3000,
    ),
    "spot": Case(
        agents.SPOT(**SMOOTHED, density_decay=0.5), q_of_policy, TRUE_REWARDS, budget=3000
    ),
    "crr": Case(
        agents.CRR(**VALUED, **DECAY, inverse_temperature=100, num_actions=2),
        q_of_policy,
        TRUE_REWARDS,
        budget=3000,
    ),
    "crr-discrete": Case(
        agents.CRR(**VALUED, **DECAY, weighting="binary"),
        q_of_policy,
        TRUE_REWARDS,
        budget=3000,
        space=Discrete(2),
        unused=("inverse_temperature", "max_weight"),
    ),
    "fql": Case(
        agents.FQL(**VALUED, **DECAY, distill_weight=0.02, flow_steps=2),
        q_of_policy,
        TRUE_REWARDS,
        budget=3000,
    ),
    "ravl": Case(
        agents.RAVL(**VALUED, **DECAY, num_critics=3, num_models=2, model_sizes=(16,)).replace(
            horizon=2, termination="learned", diversity_weight=0.01, uncertainty_penalty=0.1
        ),
        q_of_policy,
        TRUE_REWARDS | {"temperature": 0, "uncertainty_penalty": 0},
        budget=3000,
    ),
    "bc": Case(agents.BC(**OFFLINE), None, {}, budget=1000),
    "ppo_lagrangian": Case(
        agents.PPOLagrangian(**ON_POLICY, clip=0.1, cost_limit=3), state_value, RAW_VALUES
    ),
    "ppo_lagrangian-reload": Case(
        agents.PPOLagrangian(**ON_POLICY, clip=0.1, cost_limit=3, optimistic=True),
        state_value,
        RAW_VALUES,
        space=Discrete(2),
    ),
    "cat": Case(agents.CaT(**ON_POLICY, clip=0.1), state_value, RAW_VALUES, space=Discrete(2)),
    "gail": Case(
        agents.GAIL(**{n: x for n, x in SOFT.items() if n != "n_step"}, target_entropy=-2.0),
        None,
        {},
        unused=("gradient_penalty",),  # until the slope passes 1: see test_imitation.py
    ),
    "ipl": Case(
        agents.IPL(**OFFLINE, **HALF_DECAY, tau=0.2, inverse_temperature=100, max_weight=50),
        None,
        {},
        budget=3000,
        unused=("dual_lambda",),
    ),
    "gumbel": Case(
        agents.Gumbel(**ON_POLICY, num_simulations=8, value_scale=0.1, prior_temperature=2),
        planners_value,
        RAW_VALUES,
        space=Discrete(2),
    ),
    # The bias of attention's keys has no gradient but rounding, which Adam would follow.
    "poppy": Case(
        agents.Poppy(**SMALL | {"num_envs": 8}, num_decoders=2, optimizer="rmsprop"), None, {}
    ),
    "token_grpo": Case(
        agents.TokenGRPO(
            **SMALL | {"learning_rate": 0.01, "num_envs": 256}, epochs=4, clip=0.4, clip_high=1.0
        ),
        None,
        {},
        unused=("pretrained", "kl_coef", "cloning_until", "gamma", "step_weight"),
    ),
}
FILES = agents.names()
# Checks of the loop are made in depth on one agent of each source, in both of the loop's forms.
# The whole matrix waits for a release. Each other case has two programs, which its checks share.
QUICK = ["ppo", "sac", "dqn", "iql", "ppo-accelerator"]
BY_SOURCE = ["ppo", "sac", "iql", "grpo", "rlpd", "ipl", "gumbel", "poppy"]
FORMS = [*CASES, *(f"{name}-accelerator" for name in CASES)]


def marks_of(form):
    name, marks = form.removesuffix("-accelerator"), [pytest.mark.in_depth] * (form in BY_SOURCE)
    if form in QUICK:
        return marks
    if form in BY_SOURCE:
        return [*marks, pytest.mark.brief]
    return pytest.mark.full if name in (form, *BY_SOURCE) else pytest.mark.release


costly, every_agent = pytest.mark.costly, pytest.mark.every_agent
SPACES = [Discrete(2), MultiDiscrete([2, 3]), Box(-3, 3, (2,))]


@pytest.fixture(
    params=[pytest.param(name, marks=marks_of(name)) for name in FORMS],
    scope="module",
)
def case(request):
    name = request.param.removesuffix("-accelerator")
    with contextlib.nullcontext() if name == request.param else as_on_an_accelerator():
        yield CASES[name]


@pytest.fixture(scope="module")
def env(case):
    name = "CartPole-v1" if isinstance(case.space, Discrete) else "Pendulum-v1"
    source, limit = case.agent.source(), 20
    if not isinstance(source, Offline | Groups | Instances):
        limit = min(limit, 3 * source.steps_per_iteration // source.num_envs)
    return env_for(case.agent, envs.make(name, max_episode_steps=limit))


def observations(env, count):
    if isinstance(env.observation_space, dict):
        return jax.vmap(env.reset)(jax.random.split(jax.random.key(0), count))[0]
    return np.random.default_rng(0).normal(size=(count, *env.observation_space.shape)).astype("f")


def own(env):
    """What a folder cannot build by itself."""
    return {"env": env} if isinstance(env, WithCost | WithObjectives) else {}


@pytest.fixture(scope="module")
def size(case, env):
    return case.agent.source().for_env(env).steps_per_iteration


@pytest.fixture(scope="module")
def data(case, env):
    return case.data(env)


@pytest.fixture(scope="module")
def train(env, data, size):
    return functools.partial(jaxrl.train, env=env, data=data, steps=4 * size)


@pytest.fixture(scope="module")
def run(case, train):
    return train(case.agent)


@pytest.fixture(scope="module")
def pure(env, size):
    return jaxrl.make_train(env, steps=4 * size)


def params(run):
    """With those of the extensions' networks."""
    state = run.state.agent
    return state.params, [getattr(each, "params", ()) for each in state.extensions]


def first_action(policy, obs, key=None):
    """At the start of an episode, for one observation or a batch."""
    space = jax.tree.leaves(policy.spec.observation, lambda x: hasattr(x, "shape"))[0]
    size = np.size(jax.tree.leaves(obs)[0]) // int(np.prod(space.shape))
    return policy.step(policy.init_memory(size), obs, key)[0]


def variations(case):
    """For each traced field, the agent with that field halved."""
    agent = case.agent
    traced = [f.name for f in dataclasses.fields(agent) if f.metadata.get("pytree_node", True)]
    # `target_entropy` overrides its scale. test_presets.py checks that, and AdamW's decay.
    unused = *case.unused, "surrogate", "extensions", "target_entropy_scale", "weight_decay"
    factors = {n: 0.5 for n in traced if n not in unused}
    if "target_gap" in factors:  # Adam sees little but the side of it that the gap is on.
        factors["target_gap"] = 0.0
    return {n: agent.replace(**{n: getattr(agent, n) * factor}) for n, factor in factors.items()}


def learned_value(case, env, obs):
    if case.value is None:
        pytest.skip("it learns no values")
    run = case.learn(env, gamma=0.9, **case.unscaled)
    return case.value(run.agent, run.state.agent, jnp.full((1, 1), obs))[0], run


def test_every_agent_has_a_case():
    assert {type(case.agent) for case in CASES.values()} == {
        type(agents.preset(n).agent) for n in FILES
    }


def test_every_source_is_checked_in_depth():
    sources = [{type(CASES[n].agent.source()) for n in names} for names in (CASES, BY_SOURCE)]
    assert all(issubclass(kind, tuple(sources[1])) for kind in sources[0])


class Ending(probes.Constant):
    """Leaves its limit to the collector. `ends` is traced, so that both checks share a program."""

    ends: bool

    def step(self, key, state, action):
        return jnp.ones(1), state, 1.0, self.ends, self.ends


@every_agent
def test_a_time_limit_is_not_an_ending(case):
    value, run = learned_value(case, Ending(ends=False, action_space=case.space), 1.0)
    assert value == pytest.approx(10, abs=0.2)
    assert run.returns[-1] == 5
    with contextlib.suppress(jaxrl.ConfigError):  # which says that a curriculum cannot ask it
        told = jax.jit(own_value)(run.agent, run.state.agent, jnp.ones((1, 1)))
        assert told == pytest.approx(10, abs=0.2)


@every_agent
def test_a_termination_is_an_ending(case):
    value, _ = learned_value(case, Ending(ends=True, action_space=case.space), 1.0)
    assert value == pytest.approx(1, abs=0.05)


@every_agent
def test_a_brief_run_resumes_exactly(case, tmp_path):
    agent = case.agent.replace(**case.unscaled)
    env = env_for(agent, Ending(ends=False, action_space=case.space))
    size, data = agent.source().for_env(env).steps_per_iteration, case.data(env)
    train = functools.partial(jaxrl.train, agent, env, data=data, steps=4 * size)
    with pytest.warns(UserWarning, match="interrupted"):
        half = train(out=tmp_path, callback=stop_at(2 * size))
    whole = jaxrl.resume(tmp_path, env=env, data=data)
    assert whole.state.agent.updates > half.state.agent.updates
    assert same_result(whole, train())


@pytest.mark.parametrize(("adapter", "name"), [("gymnax", "ppo"), ("brax", "ppo-box")])
def test_an_adapters_time_limit_is_not_an_ending(adapter, name):
    env = counter_through(adapter, limit=5, slope=0.0, space=CASES[name].space)
    value, run = learned_value(CASES[name], env, 0.0)
    assert value == pytest.approx(10, abs=0.2)
    assert run.returns[-1] == 5


@costly
def test_learns_within_the_action_bounds(case):
    env = probes.Bandit(action_space=Discrete(7) if case.space == Discrete(2) else Box(2, 6, (1,)))
    assert first_action(case.learn(env).policy, np.ones(1)).item() == pytest.approx(5, abs=0.15)


@costly
@pytest.mark.parametrize("space", SPACES, ids=lambda space: type(space).__name__)
def test_learns_from_a_dict_observation_or_refuses_the_space(case, space):
    env = probes.Match(action_space=space)
    served = Box if getattr(case.agent, "pink_noise", False) else case.agent.action_spaces
    if isinstance(space, served) or case.has_own_task:
        assert case.learn(env).returns[-1] > 0.95
    else:
        with pytest.raises(jaxrl.ConfigError, match="actions"):
            case.learn(env)


def test_a_seed_repeats_exactly(case, train, run):
    again = train(case.agent)
    assert identical(
        (run.state, run.returns, run.metrics), (again.state, again.returns, again.metrics)
    )


def test_seeds_diverge_from_the_same_weights(case, train, run):
    results = [params(train(case.agent, seed=seed, init=run)) for seed in range(4)]
    assert not any(identical(results[i], results[j]) for i in range(4) for j in range(i))


@costly
def test_no_key_is_used_twice(case, size):
    env = env_for(case.agent, probes.Match(action_space=case.space))
    data = case.data(env)
    with jax.debug_key_reuse(True):
        result = jaxrl.make_train(env, steps=2 * size)(case.agent, jax.random.key(0), data)
    assert np.isfinite(result.returns).all()


def test_every_traced_field_acts_and_compiles_nothing(case, train, run, no_compiling):
    with no_compiling():
        results = {name: train(agent) for name, agent in variations(case).items()}
    assert [
        name for name, result in results.items() if identical(params(result), params(run))
    ] == []


@costly
def test_every_traced_field_acts_on_a_run_under_way(case, pure, data, no_compiling):
    half, _ = pure.advance(case.agent, pure.init(case.agent, jax.random.key(0), data), 1, data)
    usual, _ = pure.advance(case.agent, half, 3, data)
    with no_compiling():
        results = {name: pure.advance(a, half, 3, data)[0] for name, a in variations(case).items()}
    assert [n for n, s in results.items() if identical(s.agent.params, usual.agent.params)] == []


def test_seed_and_budget_compile_nothing(case, train, run, size, no_compiling):
    with no_compiling():
        agent = case.agent.replace(max_grad_norm=1)
        other = train(agent, seed=7, steps=9 * size, num_evals=3, num_logs=2)
        train(agent.replace(max_grad_norm=np.float32(0.5)))
    assert list(other.steps) == [3 * size, 6 * size, 9 * size]


def test_a_learning_rate_of_zero_leaves_the_weights(case, train, run):
    after = train(case.agent.replace(learning_rate=0), init=run)
    assert identical(*weights_of((params(after), params(run))))


def test_logging_and_evaluation_do_not_change_what_is_learned(case, train, run):
    other = train(case.agent, num_evals=1, num_logs=1)
    assert identical((other.state.agent, other.state.source), (run.state.agent, run.state.source))
    assert other.returns[-1] == run.returns[-1]


@costly
def test_stopping_half_way_changes_nothing(case, pure, data):
    start = pure.init(case.agent, jax.random.key(0), data)
    whole, _ = pure.advance(case.agent, start, 4, data)
    half, _ = pure.advance(case.agent, start, 2, data)
    resumed, _ = pure.advance(case.agent, half, 2, data)
    assert identical(resumed.replace(totals={}), whole.replace(totals={}))


def test_interrupted_and_resumed_equals_uninterrupted(case, env, train, data, run, size, tmp_path):
    with pytest.warns(UserWarning, match="interrupted"):
        half = train(case.agent, out=tmp_path, callback=stop_at(2 * size))
    assert half.state.steps == 2 * size
    assert same_result(jaxrl.resume(tmp_path, data=data, **own(env)), run)
    assert same_result(jaxrl.load(tmp_path, **own(env)), run)


def test_a_saved_policy_acts_the_same(env, run, tmp_path):
    obs = observations(env, 64)
    run.policy.save(tmp_path / "policy.npz")
    loaded = jaxrl.load_policy(tmp_path / "policy.npz")
    for key in None, jax.random.key(0):
        assert identical(first_action(loaded, obs, key), first_action(run.policy, obs, key))
    assert not [name for name in np.load(tmp_path / "policy.npz") if re.search("opt_|target", name)]


@costly
def test_an_exported_policy_acts_the_same(env, run):
    obs = observations(env, 5)
    exported, memory = (
        jax.export.deserialize(run.policy.export().serialize()),
        run.policy.init_memory(5),
    )
    if jax.tree.leaves(memory):
        memory = (memory + 0.5).astype(memory.dtype)
        assert_close(exported.call(memory, obs), run.policy.step(memory, obs))
    else:
        assert_close(exported.call(obs), run.policy(obs))


@costly
@pytest.mark.full  # test_devices.py has a quick one
def test_a_data_parallel_run_learns_with_the_same_weights_on_each_replica(case, tmp_path):
    env = case.probe(probes.Match(action_space=case.space))
    agent = case.agent.replace(normalize_obs=True)
    run = jaxrl.train(agent, env, data=case.data(env), steps=case.budget, devices=2, out=tmp_path)
    stored = Series(tmp_path / "checkpoints").latest().arrays
    shared = [x for name, x in stored.items() if re.match("state/agent/(par|opt|obs|tar)", name)]
    assert len(shared) >= 10
    assert all(np.array_equal(*replicas) for replicas in shared)
    assert not np.array_equal(*stored["state/key"])
    assert run.returns[-1] > 0.95
    seen = len(case.data(env) or ())
    seen += run.state.steps * (not hasattr(agent, "held_out"))  # an offline agent's stay fixed
    assert run.state.agent.obs_normalizer.moments["noise"].count == seen


@costly
def test_make_train_is_the_same_training(case, pure, data, train):
    """The two programs round differently. At a rare seed, that moves a ReLU's input across zero."""
    mismatches = []
    for seed in range(3):
        runs = pure(case.agent, jax.random.key(seed), data), train(case.agent, seed=seed)
        assert list(runs[0].steps) == list(runs[1].steps)
        try:
            assert_close(*((params(run), run.returns, run.metrics) for run in runs))
        except AssertionError as error:
            mismatches.append(error)
    assert len(mismatches) <= 1, mismatches


@costly
def test_a_sweep_member_is_its_solo_run(case, env, data, train, size):
    grid = {"learning_rate": [1e-3, 2e-3, 3e-3]}  # nine members on two devices
    if isinstance(case.agent, agents.TDMPC2):  # Adam would follow the rounding in tiny gradients.
        case = case._replace(agent=case.agent.replace(optimizer="sgd"))
    sweep = jaxrl.sweep(case.agent, env, data=data, steps=4 * size, grid=grid, seeds=[5, 3, 9])
    for config, seed in [(0, 5), (1, 3), (2, 9)]:
        member, solo = (
            sweep.run(config, seed),
            train(case.agent.replace(**sweep.configs[config]), seed=seed),
        )
        assert_close((member.state.agent, member.returns), (solo.state.agent, solo.returns))
        name = "action_error" if case.offline else "episode_return"
        assert_close(member.metrics[name], solo.metrics[name])


def test_a_policy_is_all_in_its_leaves(env, run):
    obs = observations(env, 64)
    copy = jax.tree.structure(run.policy).unflatten(arrays(run.policy))
    actions = first_action(run.policy, obs)
    assert identical(first_action(copy, obs), actions)
    assert_close(jax.jit(lambda policy: first_action(policy, obs))(run.policy), actions)
    assert_close(first_action(run.policy, jax.tree.map(lambda x: x[3], obs)), actions[3])
    assert not identical(*(first_action(run.policy, obs, jax.random.key(i)) for i in range(2)))


@costly
def test_no_action_depends_on_a_privileged_observation(case, env):
    env = env.env if isinstance(case.probe(env), WithCost | WithObjectives) else env
    env = case.probe(envs.hide(env, "velocity", privileged=True))
    spec, key = jaxrl.Spec.of(env), jax.random.key(0)

    def act(key, obs):
        state = case.agent.init(key, spec)
        memory = case.agent.init_memory(state, 256)
        for _ in range(2):
            action, memory, _ = case.agent.act(state, memory, obs, None)
        return action

    @jax.jit
    def actions(obs):  # One untrained network may well prefer the same action everywhere.
        return jax.vmap(act, (0, None))(jax.random.split(key, 8), obs)

    rng = np.random.default_rng(0)
    obs = jax.tree.map(lambda x: rng.normal(size=x.shape).astype("f"), spec.zeros(256))
    assert identical(
        actions(obs), actions(obs | {"privileged_state": -9 * obs["privileged_state"]})
    )
    assert not identical(actions(obs), actions(obs | {"state": -9 * obs["state"]}))
    train, data = jaxrl.make_train(env, steps=10**4), case.data(env)
    assert jax.eval_shape(train, case.agent, key, data).returns.shape  # and the update takes them


def test_metrics_are_finite(case, run):
    usual = {"action_error"} if case.offline else {"episode_return", "episode_length"}
    usual -= {"episode_length"} if isinstance(case.agent.source(), Instances) else set()
    assert usual < set(run.metrics)
    assert all(np.isfinite(values[-1]) and len(values) == 4 for values in run.metrics.values())


@pytest.mark.full
def test_memory_does_not_grow_with_the_budget():
    """No agent bears on this."""
    agent, env = CASES["ppo"].agent, envs.make("CartPole-v1")

    def memory(steps):
        train = jax.jit(jaxrl.make_train(env, steps=steps))
        stats = train.lower(agent, jax.random.key(0)).compile().memory_analysis()
        return stats.temp_size_in_bytes + stats.output_size_in_bytes

    assert memory(1_280_000) == pytest.approx(memory(128_000), rel=0.01)


@costly
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_lowers_for_accelerators(case, pure, data, platform):
    returns = jax.jit(jax.vmap(lambda key: pure(case.agent, key, data).returns))
    exported = jax.export.export(returns, platforms=[platform])(jax.random.split(jax.random.key(0)))
    text = exported.mlir_module()
    assert "callback" not in text
    assert "f64" not in text
    assert not re.search("geqrf|@Qr", text)  # which would be the CPU's form


@pytest.mark.parametrize("seeds", [1, pytest.param(3, marks=costly)])
def test_training_moves_no_array_implicitly(case, env, data, run, size, seeds, monkeypatch):
    # The guard starts after compiling, since an env builds its spaces and constants eagerly.
    monkeypatch.setattr(Trainer, "run", jax.transfer_guard("disallow")(Trainer.run))
    if seeds == 1:
        returns = jaxrl.train(case.agent, env, data=data, steps=4 * size).returns
    else:
        returns = jaxrl.sweep(case.agent, env, data=data, steps=4 * size, seeds=seeds).returns
    assert_close(returns.reshape(seeds, -1)[0], run.returns)


@costly
def test_learns_in_bfloat16_with_float32_weights(case):
    env = probes.Match(action_space=case.space)
    run = case.learn(env, dtype="bfloat16")
    assert run.returns[-1] > 0.95
    assert {leaf.dtype.name for leaf in jax.tree.leaves(params(run))} == {"float32"}
    assert "bf16" in str(
        jax.make_jaxpr(run.policy.step)(run.policy.init_memory(), env.reset(jax.random.key(0))[0])
    )


@pytest.mark.parametrize("name", FILES)
def test_an_agent_file_imports_only_public_names(name):
    for node in ast.walk(ast.parse(inspect.getsource(inspect.getmodule(CASES[name].agent)))):
        if isinstance(node, ast.Import):
            assert not any("._" in alias.name for alias in node.names)
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0
            if node.module.startswith("jaxrl"):
                assert "._" not in node.module
                public = importlib.import_module(node.module).__all__
                assert {alias.name for alias in node.names} <= set(public)


@pytest.mark.parametrize("name", FILES)
def test_every_field_has_help(name):
    assert all(spec.metadata["help"] for spec in dataclasses.fields(CASES[name].agent))
