"""Extensions: their hooks on each kind of agent, their axes, and what is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    WithCost,
    assert_close,
    data_for,
    env_for,
    identical,
    matrix,
    same_result,
    small,
    stop_at,
)

import jaxrl
from jaxrl import ConfigError, _cli, agents, envs, tuning
from jaxrl._cli import settings
from jaxrl._core.struct import replace_at
from jaxrl._describe import labels
from jaxrl._training import experiment, grid
from jaxrl.envs import probes
from jaxrl.extensions import Adversarial, CostLimit, Extension, Novelty, Teacher
from jaxrl.parts import actors, schedules

KEY = jax.random.key(0)
CARTPOLE = envs.make("CartPole-v1")
SAFE = envs.make("SafeCartPole", position_limit=0.01)
QUICK = {"num_evals": 1, "eval_episodes": 1}


class Liking(Extension):
    """A user's own, with a state. It pays for action 1, and counts the steps that it sees."""

    reward: float = 0.0
    imitation: float = 0.0

    def init(self, key, spec, num_envs):
        return {"seen": jnp.float32(0)}

    def observe(self, state, rollout):
        return {"seen": state["seen"] + rollout.reward.size}

    def rewards(self, state, batch, spec):
        return batch.reward + self.reward * (batch.action == 1)

    def loss(self, state, policy, obs):
        return -self.imitation * policy.log_prob(jnp.ones(len(obs), int)).mean()

    def update(self, state, batch, spec, key):
        return state, {"unshaped": batch.reward.max()}


class Thrifty(probes.Constant):
    """Action 1 costs a little."""

    def step(self, key, state, action):
        return jnp.ones(1), state, -0.1 * action, True, False


@pytest.mark.parametrize("name", ["ppo", "sac", "dqn"])
def test_a_users_extension_works_unchanged(name):
    agent = small(name, learning_rate=1e-2, extensions=(Liking(),))
    configs = [{}, {"extensions.0.reward": 1.0}, {"extensions.0.imitation": 5.0}]
    sweep = jaxrl.sweep(agent, Thrifty(), steps=3200, configs=configs, **QUICK)
    assert_close(sweep.returns[:, 0, -1], np.array([0, -0.1, -0.1]))
    assert np.nanmax(sweep.metrics["unshaped"]) <= 0
    assert sweep.run(0, 0).state.agent.extensions[0]["seen"] == 3200


@pytest.mark.parametrize("name", matrix(["ppo", "sac", "dqn"], ["ppo"]))
def test_at_zero_strength_the_agent_learns_as_it_does_alone(name):
    idle = Novelty(scale=0), CostLimit(multiplier_rate=0), Liking()
    grid = {"extensions": [(), idle]}
    sweep = jaxrl.sweep(small(name), SAFE, steps=160, grid=grid, **QUICK)
    assert_close(*(sweep.run(row, 0).state.agent.params for row in (0, 1)), atol=1e-6)


def test_three_methods_sweep_as_one_program_and_resume_exactly(tmp_path):
    agent = small("recurrent_ppo", extensions=(Novelty(), CostLimit(limit=1)))
    options = {"steps": 640, "grid": {"extensions.0.scale": [0.0, 2.0]}, "num_evals": 2}
    whole = jaxrl.sweep(agent, SAFE, **options)
    assert len(whole._experiment.groups) == 1
    assert whole.run(1, 0).agent.extensions[0].scale == 2
    assert not identical(*(whole.run(row, 0).state.agent.params for row in (0, 1)))
    assert whole.metrics["multiplier"][..., -1].min() > 0
    with pytest.warns(UserWarning, match="interrupted"):
        half = jaxrl.sweep(agent, SAFE, **options, out=tmp_path / "s", callback=stop_at(320))
    assert not half.finished
    assert same_result(jaxrl.resume(tmp_path / "s"), whole)
    assert "extensions.0.scale=2" in str(jaxrl.load(tmp_path / "s"))


def traced(agent, env=CARTPOLE, data=None):
    train = jaxrl.make_train(env, steps=100_000)
    return jax.eval_shape(lambda key: train(agent, key, data), KEY)


class Rewarding(Extension):
    def rewards(self, state, batch, spec):
        return batch.reward + 1


class Losing(Extension):
    def loss(self, state, policy, obs):
        action = policy.sample(seed=jax.random.key(0))
        assert len(action) == len(jax.tree.leaves(obs)[0])
        return (policy.log_prob(action) + policy.entropy()).mean() + policy.mode().mean()


PPOS = {"ppo", "recurrent_ppo", "mappo", "dpo", "mdpo", "rnd", "ppo_lagrangian", "cat"}
REFUSED = {
    "rewards": {"bc", "ipl", "gumbel", "poppy", "hiql", "pdmorl"},
    "loss": {"grpo", "token_grpo", "poppy"},
    "observe": {"grpo", "token_grpo", "poppy", "bc", "ipl", "iql", "cql", "crr", "fql", "ravl"},
}
REFUSED["observe"] |= {"td3bc", "rebrac", "spot", "hiql"}
UNSHAPED = "gumbel", "pdmorl"  # They can observe, but take no change to their rewards.


@pytest.mark.parametrize("name", matrix(agents.names(), ["recurrent_dqn", "td3", "cql", "grpo"]))
def test_every_agent_runs_a_hook_or_refuses_it(name):
    served = []
    constraint = Novelty() if name == "ppo_lagrangian" else CostLimit()
    for hook, extension in ("rewards", Rewarding()), ("loss", Losing()), ("observe", constraint):
        if name in REFUSED[hook]:
            with pytest.raises(ConfigError, match="would skip the hook"):
                small(name, extensions=(extension,))
        else:
            served.append(extension)
    served += [Novelty()] * (name not in {*REFUSED["observe"], *UNSHAPED, "rnd", "ppo_lagrangian"})
    served = [x for x in served if not (name in UNSHAPED and x is constraint)]
    agent = small(name, extensions=tuple(served))
    task = "Pendulum-v1" if jaxrl.Box in agent.action_spaces else "CartPole-v1"
    env = env_for(agent, WithCost(env=envs.make(task)))
    metrics = traced(agent, env, data_for(agent, env)).metrics
    assert ("extension_loss" in metrics) == (name not in REFUSED["loss"])


class Doubling(Extension):
    def advantages(self, state, rollout, advantage):
        return 2 * advantage


class OwnUpdate(agents.PPO):
    def update(self, state, batch, key, clock):
        return state.replace(obs_normalizer=state.obs_normalizer.update(batch.obs)), {}


class OwnObserve(agents.DQN):
    def observe(self, state, rollout, clock):
        return state


class OwnSource(agents.DQN):
    def source(self):
        return jaxrl.sources.Replay.of(self)


class OwnTargets(agents.PPO):
    def targets(self, rollout, value, next_value):
        return rollout.reward - value, rollout.reward


class OwnLearn(agents.PPO):
    def learn(self, state, batch, key, clock):
        return state, {}


class OwnInit(agents.PPO):
    def init(self, key, spec):
        return super().init(key, spec).replace(extensions=())


class Misshapen(Extension):
    def rewards(self, state, batch, spec):
        return batch.reward[..., None]


@pytest.mark.parametrize(
    ("kind", "extensions", "message"),
    [
        (agents.DQN, (Doubling(),), "DQN would skip the hook `advantages` of Doubling"),
        (OwnTargets, (Doubling(),), "would skip the hook `advantages`"),
        (OwnLearn, (Losing(),), "would skip the hook `loss`"),
        (OwnUpdate, (Rewarding(),), "OwnUpdate.update would skip.*rename it to `learn`"),
        (OwnObserve, (Novelty(),), r"Call super\(\).observe"),
        (type("Preset", (agents.RND,), {"update": OwnUpdate.update}), (), "update would skip"),
        (OwnSource, (Rewarding(),), "sums the rewards of n_step steps"),
        (OwnInit, (Rewarding(),), "init_extensions"),
        (agents.PPO, (Misshapen(),), r"Misshapen returned shape \(64, 16, 1\)"),
        (agents.RND, (Novelty(),), "metric named 'intrinsic_reward'"),
        (agents.PPO, (CostLimit(),), "CostLimit needs a cost"),
        (agents.PPO, (Adversarial(),), "learns from a data set"),
        (agents.PPO, (Novelty(scale=np.ones(2)),), r"extensions.0.scale has shape \(2,\)"),
        (agents.PPO, Novelty(), "must be a tuple of extensions"),
        (agents.PPO, (Novelty,), "must be a tuple of extensions"),
    ],
)
def test_what_would_be_skipped_or_cannot_work_is_refused(kind, extensions, message, no_compiling):
    with no_compiling(), pytest.raises(ConfigError, match=message):
        traced(kind(extensions=extensions), probes.Constant())


def test_an_override_that_calls_its_base_keeps_the_hooks():
    class Logging(agents.DQN):
        def update(self, state, batch, key, clock):
            state, metrics = super().update(state, batch, key, clock)
            return state, metrics | {"mine": 1.0}

    assert {"mine", "intrinsic_reward"} <= traced(Logging(extensions=(Novelty(),))).metrics.keys()


@pytest.mark.parametrize(
    ("bases", "skipped"),
    [
        ("MaxInfo TQC", "TQC.critic_loss would skip MaxInfo"),
        ("TQC MaxInfo", "TQC.critic_loss would skip MaxInfo"),
        ("MaxInfo CrossQ", "CrossQ.critic_loss would skip MaxInfo"),
        ("RecurrentPPO CaT", "RecurrentPPO.samples would skip CaT.samples"),
        ("DPO MDPO", "DPO.actor_loss would skip MDPO.actor_loss"),
        ("CaT RecurrentPPO", None),
        ("DPO RecurrentPPO", None),
        ("RLPD TQC", None),
        ("RecurrentPPO RND PPOLagrangian", None),
        ("PPOLagrangian RND RecurrentPPO", None),
    ],
)
def test_a_mix_of_bases_is_refused_if_one_would_skip_the_other(bases, skipped):
    agent = type("Mix", tuple(getattr(agents, name) for name in bases.split()), {})()
    env = WithCost(env=envs.make("Pendulum-v1"))
    if skipped:
        with pytest.raises(ConfigError, match=skipped):
            traced(agent, env)
    else:
        expected = {"multiplier", "intrinsic_reward"} if "RND" in bases else {"actor_loss"}
        assert expected <= traced(agent, env, data_for(agent, env)).metrics.keys()


def test_rewards_go_left_to_right_and_a_schedule_has_its_present_value():
    class Times(Extension):
        factor: float | schedules.Scheduled

        def rewards(self, state, batch, spec):
            return batch.reward * self.factor

    class Seeing(agents.PPO):
        def learn(self, state, batch, key, clock):
            return state, {"shaped": batch.reward.mean()}

    extensions = Rewarding(), Times(factor=schedules.Linear(start=4.0))
    run = jaxrl.train(Seeing(extensions=extensions), CARTPOLE, steps=4096, num_logs=4, **QUICK)
    assert_close(run.metrics["shaped"], np.array([8.0, 6, 4, 2]))


def test_each_step_of_an_n_step_return_is_shaped():
    class Seeing(agents.DQN):
        def learn(self, state, batch, key, clock):
            steps = (1 - batch.discount) / (1 - self.gamma)  # their discounted count
            return state, {"error": abs(batch.reward - 2 * steps).max(), "steps": steps.max()}

    class Noting(Rewarding):
        def update(self, state, batch, spec, key):
            return state, {"unshaped": batch.reward.max()}

    agent = Seeing(gamma=0.5, warmup_steps=32, num_envs=2, extensions=(Noting(),))
    run = jaxrl.train(agent, CARTPOLE.replace(max_episode_steps=4), steps=64, **QUICK)
    assert_close([run.metrics[x][-1] for x in ("error", "steps", "unshaped")], [0, 1.75, 1])


def test_steps_that_fill_up_an_episode_stay_unpaid():
    class Seeing(agents.GRPO):
        def learn(self, state, batch, key, clock):
            return state, {"paid": batch.reward.sum() / batch.running.sum()}

    env = envs.make("CartPole-v1", max_episode_steps=50)
    run = jaxrl.train(Seeing(extensions=(Rewarding(),)), env, steps=1600, **QUICK)
    assert run.metrics["paid"][-1] == 2


@pytest.fixture(scope="module")
def teacher():
    """It takes action 1, against the env's reward."""
    agent = small("ppo", learning_rate=1e-2, extensions=(Liking(reward=1.0),))
    return jaxrl.train(agent, Thrifty(), steps=3200, **QUICK)


@pytest.mark.parametrize("name", matrix(["ppo", "recurrent_ppo", "sac", "dqn"], ["dqn"]))
def test_a_teacher_is_followed_while_it_has_weight(name, teacher):
    agent = small(name, learning_rate=1e-2, extensions=(Teacher(teacher.policy),))
    grid = {"extensions.0.weight": [0.0, 5.0]}
    sweep = jaxrl.sweep(agent, Thrifty(), steps=3200, grid=grid, **QUICK)
    assert_close(sweep.returns[:, 0, -1], np.array([0, -0.1]))


@pytest.mark.full
@pytest.mark.parametrize("name", ["ppo", "sac", "td3"])
def test_a_teachers_actions_are_in_the_envs_units(name):
    env = probes.Bandit()  # whose best action is 5
    noisy = jaxrl.train(small("ppo", learning_rate=0), env, steps=32, **QUICK).policy
    noisy.state.params["params"]["policy"]["Dense_0"]["bias"] -= 0.5  # so its mode is 3
    agent = small(name, learning_rate=1e-2, extensions=(Teacher(noisy, weight=1000),))
    run = jaxrl.train(agent, env, steps=6400, **QUICK)
    assert run.policy(np.ones(1)).item() == pytest.approx(3, abs=0.2)


def test_a_run_reads_its_teachers_file_again_if_that_is_unchanged(teacher, tmp_path):
    teacher.policy.save(file := tmp_path / "teacher.npz")
    agent = small("ppo", extensions=(Teacher(file, weight=schedules.Linear(start=1.0)),))
    jaxrl.train(agent, Thrifty(), steps=64, out=tmp_path / "run", **QUICK)
    assert jaxrl.resume(tmp_path / "run", env=Thrifty(), steps=128).state.steps == 128
    jaxrl.train(small("ppo"), Thrifty(), steps=32, **QUICK).policy.save(file)
    with pytest.raises(ConfigError, match=r"a Teacher's policy .*now holds another"):
        jaxrl.load(tmp_path / "run", env=Thrifty())
    assert jaxrl.load(tmp_path / "run", env=Thrifty(), agent=agent).finished


def test_a_squashed_policys_entropy_is_that_of_its_samples():
    policy = actors.SquashedNormal(jnp.array([[0.5, -2.0]]), jnp.array([[0.0, -1.0]]))
    keys = jax.random.split(KEY, 100_000)
    sampled = jax.vmap(lambda key: policy.sample_and_log_prob(seed=key)[1])(keys)
    assert_close(policy.entropy(), -sampled.mean(axis=0), atol=0.02)


def test_a_learned_reward_ignores_the_scale_of_the_datas():
    data = jaxrl.data.collect("random", envs.make("Pendulum-v1"), steps=50)
    agent = small("iql", online=True, extensions=(Adversarial(),))
    state = jax.eval_shape(lambda: agent.init(KEY, jaxrl.Spec.of(envs.make("Pendulum-v1"))))
    state = jax.tree.map(jnp.zeros_like, state)
    assert agent.observe_data(state, data).reward_unit.size == 1


def test_demonstrations_may_have_several_choices():
    env = probes.Bandit(action_space=jaxrl.MultiDiscrete((2, 3)))
    data = jaxrl.data.collect("random", env, steps=64)
    assert (
        "discriminator_loss" in traced(small("ppo", extensions=(Adversarial(),)), env, data).metrics
    )


def test_a_teacher_must_fit(teacher):
    with pytest.raises(ConfigError, match="A teacher is a Policy"):
        Teacher(teacher)
    with pytest.raises(ConfigError, match=r"The teacher has .* They must match"):
        traced(agents.PPO(extensions=(Teacher(teacher.policy),)))


def test_a_policy_opens_without_its_extensions(teacher, tmp_path):
    teacher.policy.save(tmp_path / "policy.npz")
    for agent in None, teacher.agent:
        policy = jaxrl.load_policy(tmp_path / "policy.npz", agent=agent)
        assert (policy.agent.extensions, policy(np.ones(1))) == ((), 1)


@pytest.mark.parametrize("name", matrix(["ppo", "sac", "dqn"], ["ppo"]))
def test_demonstrations_are_followed_against_the_envs_reward(name):
    shown = jaxrl.data.collect(lambda obs: jnp.int32(1), Thrifty(), steps=50)
    agent = small(name, learning_rate=1e-2, extensions=(Adversarial(),))
    assert jaxrl.train(agent, Thrifty(), data=shown, steps=3200, **QUICK).policy(np.ones(1)) == 1


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("mrq", {}, "needs demonstrations beside"),
        ("iql", {}, "needs demonstrations beside"),
        ("sac", {"hindsight": True}, "no hindsight"),
        ("rlpd", {"offline_share": 0}, "nothing to compare"),
    ],
)
def test_demonstrations_need_single_steps_of_both_kinds(name, fields, message):
    with pytest.raises(ConfigError, match=message):
        small(name, **fields, extensions=(Adversarial(),))


def test_init_takes_the_weights_of_the_same_extension_only():
    class Kept(Extension):
        def init(self, key, spec, num_envs):
            return {"params": jax.random.normal(key, (2,))}

    class Other(Kept):
        pass

    first = jaxrl.train(small("ppo", extensions=(Kept(), Kept())), CARTPOLE, steps=32, **QUICK)
    agent = small("ppo", extensions=(Kept(), Other(), Novelty()))
    train = jaxrl.make_train(CARTPOLE, steps=32)
    states = train.init(agent, jax.random.key(1), init=first).agent.extensions
    assert identical(states[0], first.state.agent.extensions[0])
    assert not identical(states[1], first.state.agent.extensions[1])


def configs_of(**options):
    agent = agents.PPO(extensions=(Novelty(), CostLimit(limit=3)))
    defaults = {"env": SAFE, "eval_env": None, "data": None, "seeds": [0], "steps": 2048}
    sizes = {"num_evals": 1, "num_logs": 1, "eval_episodes": 1}
    configs = grid.expand(options.get("grid"), options.get("configs"))
    found = experiment.Experiment(agent=agent, configs=configs, **defaults, **sizes)
    assert found.members
    return [labels.text(config) for config in found.plain_configs]


def test_labels_tell_extensions_apart():
    stacks = [(), (Novelty(scale=1),), (Novelty(scale=2), CostLimit())]
    assert configs_of(grid={"extensions": stacks}) == [
        "extensions=()",
        "extensions=(Novelty(scale=1))",
        "extensions=(Novelty(scale=2), CostLimit)",
    ]
    assert configs_of(configs=[{}, {"extensions.1.limit": 5}]) == [
        "extensions.1.limit=3",
        "extensions.1.limit=5",
    ]


@pytest.mark.parametrize(
    ("axis", "value", "message"),
    [
        ("extensions.2.scale", 1, "extensions: There is no entry 2 among 2"),
        ("extensions.0.scal", 1, "Novelty field 'scal'.*scale"),
        ("extensions.0.scale", -1, "scale=-1.0 must be 0 or more"),
        ("gamma.start", 1, "gamma=0.99 has no field start"),
    ],
)
def test_a_bad_dotted_axis_is_refused(axis, value, message):
    with pytest.raises(ConfigError, match=message):
        configs_of(grid={axis: [value]})


def test_an_axis_replaces_only_the_fields_that_it_names():
    class Noting(agents.PPO):
        def replace(self, **changes):
            given.append(sorted(changes))
            return super().replace(**changes)

    given = []
    agent = replace_at(Noting(extensions=(Novelty(),)), {"extensions.0.scale": 2, "gamma": 0.5})
    assert (given, agent.extensions[0].scale) == ([["extensions", "gamma"]], 2)


@pytest.mark.parametrize("method", matrix(["sobol", "pbt"], ["sobol"]))
def test_a_search_takes_dotted_axes(method):
    agent = small("ppo", learning_rate=1e-2, extensions=(Liking(),))
    space = {"extensions.0.reward": tuning.Uniform(-1, 1)}
    sizes = {"trials": 4, "seeds": 1, "test_seeds": 1, "steps": 1280}
    search = jaxrl.tune(agent, Thrifty(), space=space, method=method, **sizes)
    assert search.agent.extensions[0].reward == search.config["extensions.0.reward"]


SMALL = [
    "--steps",
    "64",
    "--num-envs",
    "4",
    "--rollout-length",
    "4",
    "--num-minibatches",
    "1",
    "--hidden-sizes",
    "4",
]
TOML = """
agent = "ppo"
env = "SafeCartPole"
extensions = ["Novelty", "CostLimit(limit=3, multiplier_rate=0.1)"]
[grid]
extensions.0.scale = [0.25, 2]
"""


@pytest.mark.parametrize("is_file", [True, False])
def test_the_command_line_and_toml_take_extensions(is_file, tmp_path):
    (tmp_path / "a.toml").write_text(TOML)
    flags = "--extensions", "novelty", "CostLimit(limit=3, multiplier_rate=0.1)"
    given = ["ppo", "SafeCartPole", *flags, "--grid", "extensions.0.scale=0.25,2"]
    given = [str(tmp_path / "a.toml")] if is_file else given
    assert not _cli.main(["sweep", *given, *SMALL, "--out", str(tmp_path / "out")])
    found = jaxrl.load(tmp_path / "out").run(1, 0).agent.extensions
    assert found == (Novelty(scale=2), CostLimit(limit=3, multiplier_rate=0.1))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Novelti", "Novelty"),
        ("Novelty(scale=-1)", "must be 0 or more"),
        ("Novelty(scale=open('a'))", "is not of the form"),
        ("Novelty(1)", "is not of the form"),
        ("Teacher", "is not of the form"),
        ("Teacher('absent.npz')", "is no policy file"),
    ],
)
def test_a_bad_extension_on_the_command_line_is_refused(text, message, capsys):
    assert _cli.main(["train", "ppo", "CartPole-v1", "--extensions", text]) == 2
    assert message in capsys.readouterr().err


def test_toml_spells_a_stack_as_a_list_or_as_the_command_line_does():
    stacks = [(), (Novelty(), CostLimit(limit=1e3))]
    for given in (
        ["none", "Novelty+CostLimit(limit=1e+3)"],
        [[], ["Novelty", "CostLimit(limit=1000)"]],
    ):
        assert settings._flat({"extensions": given}) == [("extensions", stacks)]
