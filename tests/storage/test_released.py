"""The files that each release stored still open, act and resume."""

import json
import shutil

import jax
import numpy as np
import pytest
from helpers import assert_close, identical, matrix
from stored_files import ARCHIVES, STORED

import jaxrl
from jaxrl import agents, envs
from jaxrl._loading.legacy.arrays import migrated
from jaxrl._utils import leaves
from jaxrl.parts import optimizers
from jaxrl.sources import Mixed, Offline, Preferences

FIXTURES = STORED / "agents-1"
EXPECTED = {
    name: found | {"folder": file.parent}
    for file in sorted(STORED.glob("agents-*/expected.json"))
    for name, found in json.loads(file.read_text()).items()
}


class Bent(agents.PPO):
    """With code of a user's, so that its files hold its actions."""

    def act(self, state, memory, obs, key):
        action, memory, extras = super().act(state, memory, obs, key)
        return 3 * action, memory, extras


def array_shapes(name, task):
    """Of the state of an agent with its defaults, or None if it cannot act there."""
    agent, env = type(agents.preset(name).agent)(), envs.make(task)
    if not isinstance(env.action_space, agent.action_spaces):
        return None
    needs_data = isinstance(agent.source(), Offline | Mixed)
    data = jaxrl.data.collect("random", env, steps=10) if needs_data else None
    if isinstance(agent.source(), Preferences):
        data = jaxrl.data.with_preferences(data, [0], [4], length=2)
    train = jaxrl.make_train(env, steps=10**6)
    state = jax.eval_shape(lambda key: train.init(agent, key, data), jax.random.key(0))
    return state.replace(totals={})  # a checkpoint may have other metrics


def released_arrays(files="arrays-*.txt"):
    found = {}
    text = "\n".join(file.read_text() for file in sorted(ARCHIVES.glob(files)))
    for block in text.strip().split("\n\n"):
        head, *rows = block.splitlines()
        found[head] = {
            name: np.broadcast_to(np.zeros((), dtype), json.loads(shape))
            for name, dtype, shape in (row.split(maxsplit=2) for row in rows)
        }
    return found


def test_every_agent_has_its_arrays_listed():
    assert set(agents.names()) <= {head.split()[0] for head in released_arrays()}


@pytest.mark.parametrize("head", matrix(released_arrays(), released_arrays("arrays-1.txt")))
def test_a_state_has_the_released_arrays(head):
    template = leaves.stored_like(array_shapes(*head.split()))
    stored = {f"state/{name}": x for name, x in released_arrays()[head].items()}
    name, task = head.split()
    stored = migrated(agents.preset(name).agent, stored, envs.make(task))
    stored = {name.removeprefix("state/"): x for name, x in stored.items()}
    assert {n: (x.shape, x.dtype) for n, x in stored.items()} == {
        n: (x.shape, x.dtype) for n, x in template.items()
    }


@pytest.mark.parametrize(
    "head", ["rnd CartPole-v1", "ppo_lagrangian SafeCartPole", "gail CartPole-v1"]
)
def test_each_weight_keeps_its_moments_when_it_moves_to_an_extension(head):
    """Adam's first moments are stored equal to the weights here, so they must stay so."""
    random = np.random.default_rng(0)
    old = leaves.under(released_arrays()[head], ["agent"])
    old = {
        n.removeprefix("agent/"): random.normal(size=x.shape).astype(x.dtype)
        for n, x in old.items()
    }
    part = "discriminator/" if "gail" in head else ""
    weights = [x for name, x in old.items() if name.startswith(f"params/{part}")]
    old[f"opt_state/{part}1/0/mu/small"] = np.concatenate(
        [x.ravel() for x in weights if x.size <= 2048]
    )
    for i, x in enumerate(x for x in weights if x.size > 2048):
        old[f"opt_state/{part}1/0/mu/large/{i}"] = x
    agent = type(agents.preset(head.split()[0]).agent)()
    state = leaves.fill(array_shapes(*head.split()).agent, migrated(agent, old), "the test")
    for learner in [state.extensions[0]] if part else [state, state.extensions[0]]:
        adam = optimizers.build("adam", 0.0, b1=0.0)
        expected = adam.update(learner.params, adam.init(learner.params))[1][1][0].mu
        assert identical(learner.opt_state[1][0].mu, expected)
    if "rnd" in head:
        heads = state.params, state.extensions[0].params["intrinsic_critic"]
        columns = np.hstack([each["params"]["value"]["kernel"] for each in heads])
        assert identical(columns, old["params/policy/params/values/kernel"])


def acts_as_it_did(policy, name):
    obs, memory = EXPECTED[name]["obs"], policy.init_memory(8)
    for expected in EXPECTED[name]["actions"]:
        action, memory = policy.step(memory, obs)
        assert_close(action, np.array(expected))


# Every state's array names are checked apart, so a variant of an agent can wait for the full suite.
FIRST = [name for name in EXPECTED if EXPECTED[name]["folder"] == FIXTURES]
QUICK = [name for name in FIRST if "-" not in name and name not in ("dpo", "mdpo", "rlpd")]


def test_every_agent_has_a_stored_run():
    assert set(agents.names()) <= set(EXPECTED), "Run tools/store_fixtures.py"


@pytest.mark.parametrize("name", matrix(EXPECTED, QUICK))
def test_a_released_run_and_policy_open_and_act(name):
    acts_as_it_did(jaxrl.load_policy(EXPECTED[name]["folder"] / f"{name}.npz"), name)
    half = jaxrl.load(EXPECTED[name]["folder"] / name)
    assert (half.state.steps, half.finished) == (EXPECTED[name]["steps"], False)
    acts_as_it_did(half.policy, name)


@pytest.mark.parametrize(
    "name", matrix(EXPECTED, ["ppo", "grpo", "sac", "iql", "sac-3", "rnd", "gail-novelty"])
)  # by source
def test_a_released_run_resumes(name, tmp_path):
    folder = shutil.copytree(EXPECTED[name]["folder"] / name, tmp_path / name)
    half = jaxrl.load(folder)
    needs_data = isinstance(half.agent.source(), Offline | Mixed)
    file = EXPECTED[name]["folder"] / ("hiql.h5" if name == "hiql" else "data.h5")
    data = jaxrl.data.load(file) if needs_data else None
    if name == "ipl":
        data = jaxrl.data.with_preferences(data, [0, 11], [5, 22], length=2)
    run = jaxrl.resume(folder, data=data)
    assert (run.state.steps, run.finished) == (2 * half.state.steps, True)
    assert run.returns[0] == half.returns[0]
    assert np.isfinite(run.returns[1])
    assert run.state.agent.updates > half.state.agent.updates > 0
    assert not identical(run.state.agent.params, half.state.agent.params)


def test_version_3_keeps_its_stops_its_frames_and_its_check_of_the_code(tmp_path):
    agent = Bent(hidden_sizes=(4,), num_envs=2, rollout_length=4, num_minibatches=1)
    half = jaxrl.load(folder := shutil.copytree(STORED / "sweep-3", tmp_path / "s"), agent=agent)
    assert (half.steps[:, -1].tolist(), half.finished) == ([8, 16], False)
    sweep = jaxrl.resume(folder, agent=agent)
    assert sweep.steps[:, -1].tolist() == [8, 32]
    policy = jaxrl.load_policy(STORED / "policy-3.npz", agent=agent)
    assert policy.frame_shapes == ((3,),)
    assert_close(policy(obs := np.ones(6)), sweep.run(0, 0).policy(obs))
    edited = type("Bent", (agents.PPO,), {"__module__": __name__})(**vars(agent))
    with pytest.raises(jaxrl.ConfigError, match="does not act as it did"):
        jaxrl.load_policy(STORED / "policy-3.npz", agent=edited)


@pytest.fixture
def renamed(monkeypatch):
    """As if a package had renamed what holds the weights."""
    named = leaves.named
    monkeypatch.setattr(
        leaves, "named", lambda t: {n.replace("Dense_", "Linear_"): x for n, x in named(t).items()}
    )


@pytest.mark.parametrize("open_it", [jaxrl.load, jaxrl.resume])
def test_arrays_that_do_not_fit_name_the_changed_packages(open_it, renamed, tmp_path):
    folder = shutil.copytree(FIXTURES / "ppo", tmp_path / "ppo")
    record = json.loads((folder / "run.json").read_text())
    record["starts"][-1]["versions"]["flax"] = "0.0.1"
    (folder / "run.json").write_text(json.dumps(record))
    with pytest.raises(jaxrl.ConfigError, match=r"Dense_0.*flax 0\.0\.1 \(now 0\.") as caught:
        open_it(folder)
    assert "hidden_sizes" not in str(caught.value)
