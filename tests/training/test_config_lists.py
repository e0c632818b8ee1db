"""Lists, and containers like those of Hydra's configs, in place of tuples and dicts."""

from collections.abc import MutableMapping, MutableSequence

import jax.numpy as jnp
import pytest

import jaxrl
from jaxrl import agents, envs, extensions
from jaxrl._describe.description import changes, describe
from jaxrl._training import grid
from jaxrl._tuning import ranges
from jaxrl.envs import probes
from jaxrl.parts import networks


class _Config:
    """As in omegaconf, it is no list or dict, and neither is what it holds."""

    __setitem__ = __delitem__ = insert = None

    def __init__(self, content):
        self._content = content

    def __len__(self):
        return len(self._content)

    def __getitem__(self, key):
        return config(self._content[key])


class ListConfig(_Config, MutableSequence):
    pass


class DictConfig(_Config, MutableMapping):
    def __iter__(self):
        return iter(self._content)


def config(value):
    kind = {list: ListConfig, dict: DictConfig}.get(type(value))
    return value if kind is None else kind(value)


class Maze(probes.Match):
    walls: tuple[tuple[int, int], ...] = jaxrl.field(default=(), static=True)
    goal: tuple[float, float] = (0.0, 0.0)
    names: list[str] | None = None


def assert_alike(first, second):
    assert first == second
    assert describe(first) == describe(second)


@pytest.mark.parametrize("wrap", [config, lambda value: value])
def test_fields_take_them(wrap):
    agent = agents.SAC(hidden_sizes=(8, 4), critic_sizes=(2,), extensions=(extensions.Novelty(),))
    given = wrap(
        {"hidden_sizes": [8, 4], "critic_sizes": [2], "extensions": [extensions.Novelty()]}
    )
    for made in agents.SAC(**given), agents.SAC().replace(**given):
        assert_alike(made, agent)
        assert hash(made) == hash(agent)
    network = agents.PPO(network=networks.MLP(wrap([8, 4]))).network
    assert hash(network) == hash(networks.MLP((8, 4)))
    maze = Maze(**wrap({"walls": [[0, 1], [2, 3]], "goal": [1.0, 2.0]}))
    assert_alike(maze, Maze(walls=((0, 1), (2, 3)), goal=(1.0, 2.0)))
    assert hash(maze) == hash(Maze(walls=((0, 1), (2, 3)), goal=(1.0, 2.0)))
    assert Maze(names=wrap(["a"])).names == ["a"]
    assert jaxrl.Box(wrap([0, 1]), 2, wrap([2])) == jaxrl.Box((0, 1), 2, (2,))
    assert jaxrl.MultiDiscrete(wrap([2, 3])) == jaxrl.MultiDiscrete((2, 3))


@pytest.mark.parametrize("wrap", [config, lambda value: value])
def test_env_parameters_take_them(wrap):
    given = wrap({"hide": [1], "randomize": {"length": [0.2, 1]}, "info": ["discount"]})
    env = envs.make("CartPole-v1", hide=(1,), randomize={"length": (0.2, 1)}, info=("discount",))
    assert describe(envs.make("CartPole-v1", **given)) == describe(env)
    assert env.replace(length=wrap([0.5, 2])).ranges == {"length": (0.5, 2)}


@pytest.mark.parametrize("wrap", [config, lambda value: value])
def test_axes_take_them(wrap):
    found = grid.expand(wrap({"hidden_sizes": [[8], [4, 4]]}), wrap([{"env.goal": [1, 2]}]))
    assert_alike(found, grid.expand({"hidden_sizes": [(8,), (4, 4)]}, [{"env.goal": (1, 2)}]))
    assert grid.seed_list(wrap([3, 5])) == [3, 5]
    space = ranges.checked(wrap({"hidden_sizes": [[8], [4, 4]]}))
    assert_alike(space, ranges.checked({"hidden_sizes": [(8,), (4, 4)]}))


def test_a_states_list_of_arrays_stays_one():
    class State(jaxrl.Struct):
        layers: tuple

    assert type(State(layers=[jnp.zeros(1)]).layers) is list


def test_a_list_that_was_stored_matches_the_tuple_that_is_passed_back():
    assert not list(changes(describe({"a": [8, 4]}), describe({"a": (8, 4)}), ()))
    assert list(changes(describe({"a": [8, 4]}), describe({"a": (8, 5)}), ()))
