"""Learning with no rewards: GAIL from demonstrations, and IPL from preferences."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import BATCHES, Keeper, identical, small

import jaxrl
from jaxrl import ConfigError, _cli, agents, envs
from jaxrl._data import preferences
from jaxrl._storage import provenance
from jaxrl.data import Dataset, with_preferences
from jaxrl.envs import probes
from jaxrl.extensions import _stack
from jaxrl.sources import Preferences, Transitions

KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def data():
    """Ten episodes of ten steps. An observation is its row's number."""
    rows = np.arange(100.0)[:, None]
    ends = rows[:, 0] % 10 == 9
    return Dataset.from_arrays(rows, np.sin(rows), rows[:, 0], rows + 1, truncated=ends)


@pytest.mark.full
def test_gail_follows_the_demonstrations_against_the_envs_reward():
    env = probes.Bandit()  # whose best action is 5
    shown = jaxrl.data.collect(lambda obs: jnp.array([3.0]), env, steps=50)
    agent = small("gail", learning_rate=1e-2, learning_rate_decay=1, num_envs=1)
    run = jaxrl.train(agent, env, data=shown, steps=1500, num_evals=1)
    assert run.policy(np.ones(1)).item() == pytest.approx(3, abs=0.15)


def test_gails_penalty_is_on_slopes_over_one():
    agent, spec = small("gail", hidden_sizes=()), jaxrl.Spec.of(probes.Bandit())
    pairs = [(jnp.full((1, 1), x), jnp.zeros((1, 1))) for x in (0.0, 1.0)]  # played, and shown

    @jax.jit
    def loss(weights):
        state = agent.init(KEY, spec)
        own = state.extensions[0].params["discriminator"]
        own = jax.tree.map(lambda x: weights.reshape(x.shape) if x.size == 2 else x, own)
        return _stack.bound(agent)[0].discriminator_loss(own, spec, pairs, KEY)[0]

    assert loss(jnp.array([3.0, 4.0])) == pytest.approx(np.log(2 + 2 * np.exp(-3)) + 10 * 4**2)
    assert loss(jnp.array([0.3, 0.4])) == pytest.approx(np.log(2 + 2 * np.exp(-0.3)))


def test_ipls_loss_is_bradley_terry_on_the_implied_rewards():
    class Known(agents.IPL):
        def q_values(self, params, state, batch):
            return batch.obs.T

        def discounted_next_value(self, state, batch):
            return batch.discount

    def rows(q):
        x = jnp.array(q)
        same = dict.fromkeys(["action", "reward", "discount", "weight"], jnp.ones(x.shape))
        return Transitions(obs=x[..., None], next_obs=x[..., None], **same)

    extras = {"segments": rows([[[2.0, 3.0]], [[1.0, 2.0]]]), "label": jnp.array([0.75])}
    loss, _ = Known().critic_loss(None, None, rows([4.0]).replace(extras=extras))
    first = 1 / (1 + np.exp(-(1 + 2 - 0 - 1)))
    wanted = -0.75 * np.log(first) - 0.25 * np.log(1 - first) + 0.5 * (6 / 4 + 9) / 2
    assert loss == pytest.approx(wanted)


def test_a_batch_holds_the_segments_and_keeps_held_out_ones_apart(data):
    compared = with_preferences(data, [0, 15], [27, 33], length=3, label=[1, 0.25])
    BATCHES.clear()
    jaxrl.train(Keeper(feed=Preferences(batch_size=2, num_pairs=4)), data=compared, steps=3)
    jax.effects_barrier()
    found = [(x.extras["label"], x.extras["segments"].obs[..., 0]) for x in BATCHES]
    wanted = {1: [[0, 1, 2], [27, 28, 29]], 0.25: [[15, 16, 17], [33, 34, 35]]}
    assert sorted(label.mean() for label, _ in found) == [0.25, 1, 1, 1]
    assert all((obs == np.array(wanted[label[0]])[:, None]).all() for label, obs in found)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"first": [98]}, r"first\[0\] is 98, and 3 rows from there lie outside the data's 100"),
        ({"second": [-1]}, "lie outside"),
        ({"second": [18]}, r"second\[0\] is 18, and 3 rows from there span two episodes"),
        ({"first": [0.5]}, "must hold row numbers"),
        ({"first": [0, 1]}, "an entry per comparison"),
        ({"first": [], "second": []}, "an entry per comparison"),
        ({"label": [2]}, "from 0 to 1"),
        ({"label": [np.nan]}, "from 0 to 1"),
        ({"length": 0}, "1 or more"),
    ],
)
def test_bad_preferences(data, changes, message):
    with pytest.raises(ConfigError, match=message):
        with_preferences(data, **{"first": [0], "second": [97], "length": 3} | changes)


def test_preferences_are_never_silently_missing(data, tmp_path):
    with pytest.raises(ConfigError, match="learns from preferences"):
        jaxrl.train(agents.IPL(), data=data, steps=1)
    variants = [with_preferences(data, [0], [x], length=n) for x, n in [(5, 2), (5, 3), (6, 2)]]
    with pytest.raises(ConfigError, match="holds no preferences"):
        variants[0].save(tmp_path / "data.h5")
    assert len(set(map(provenance.fingerprint, [data, *variants]))) == 4


@pytest.mark.full
@pytest.mark.parametrize("name", ["gail", "ipl"])
def test_rewards_change_nothing(name):
    env = envs.make("Pendulum-v1")
    data = jaxrl.data.collect("random", env, steps=200)
    data = with_preferences(data, [0], [9], length=3)
    both = data, dataclasses.replace(data, reward=data.reward + 9)
    assert identical(*(jaxrl.train(small(name), env, data=x, steps=64).state.agent for x in both))


@pytest.mark.full
def test_preferences_from_the_command_line(data, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data.save("data.h5")
    (tmp_path / "pairs.csv").write_text("first,second,length,label\n0,20,5,1\n3,41,5,0.5\n")
    files = ["--data", "data.h5", "--preferences", "pairs.csv"]
    monkeypatch.setattr(jaxrl, "setup", lambda **_: None)
    _cli.main(["train", "ipl", "--steps", "10", "--out", "run", *files])
    _cli.main(["resume", "run", "--steps", "20", *files])
    assert "2, over 5 steps" in capsys.readouterr().out
    assert jaxrl.load("run").steps[-1] == 20


def test_a_decimal_comma_does_not_shift_the_columns_of_preferences(data, tmp_path):
    (file := tmp_path / "pairs.csv").write_text("First;Second;Length;Label\n3;41;5;0.5\n")
    compared = preferences.with_table(data, str(file), None)
    assert (compared.starts.tolist(), compared.label.tolist()) == ([[3, 41]], [0.5])
    file.write_text("first,second,length,label\n3,41,5,1,0\n")
    with pytest.raises(ConfigError, match="row 2 has more cells than the header's 4"):
        preferences.with_table(data, str(file), None)
