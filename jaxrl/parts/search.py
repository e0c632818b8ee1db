"""Planning by tree search and by sampling, in loops of known length: no accelerator waits."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrl.parts import actors

__all__ = ["Node", "gumbel", "mppi"]

_VISITS = 50  # c_visit


class Node(NamedTuple):
    """A batch of states, each with the step that has led to it.

    >>> root = search.Node(obs, logits=jnp.zeros((8, 2)), value=jnp.zeros(8))
    """

    state: Any
    logits: jax.Array  # of the prior
    value: jax.Array
    reward: ArrayLike = 0.0
    discount: ArrayLike = 1.0  # on `value`. It is negative where that is the opponent's.


class _Tree(NamedTuple):
    """Shaped (node, batch, ...). A node's number is higher than its ancestors'."""

    nodes: Node  # with no reward or discount
    visits: jax.Array  # (node, batch, action)
    total: jax.Array  # likewise: the sum of those visits' returns
    # (node, batch, ancestor), for the path from each ancestor to the node:
    action: jax.Array  # its first, or -1 for what is no ancestor
    reward: jax.Array
    discount: jax.Array


def gumbel(
    key: jax.Array,
    root: Node,
    expand: Callable[[jax.Array, Any, jax.Array], Node],
    num_simulations: int,
    num_actions: int = 16,
    value_scale: ArrayLike = 0.1,
    allowed: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Gumbel search (Danihelka et al., 2022). Returns the actions, and the improved policy.

    `expand(key, state, action)` simulates one step. The root halves `num_actions` candidates, drawn
    from the prior among those that are `allowed`. Each simulation takes work in proportion to the
    whole tree, where a walk down it would be a loop of unknown length.

    >>> def expand(key, state, action):
    ...     return search.Node(state, jnp.zeros((8, 2)), jnp.zeros(8), reward=action, discount=0.0)
    >>> root = search.Node(obs, logits=jnp.zeros((8, 2)), value=jnp.zeros(8))
    >>> print(search.gumbel(key, root, expand, num_simulations=4)[1].argmax(axis=1))
    [1 1 1 1 1 1 1 1]
    """

    def at_root(tree: _Tree, improved: jax.Array, visits: jax.Array) -> jax.Array:
        """The best of the candidates that have had so many visits."""
        is_due = (tree.visits[0] == visits[:, None]) & is_allowed
        return jnp.where(is_due, noise + improved[0], -jnp.inf).argmax(axis=1)

    def simulate(tree: _Tree, now: tuple[jax.Array, ...]) -> tuple[_Tree, None]:
        number, due, key = now
        improved = _improved(tree, value_scale)
        share = tree.visits / (1 + tree.visits.sum(axis=2, keepdims=True))
        choice = (jax.nn.softmax(improved) - share).argmax(axis=2)
        choice = choice.at[0].set(at_root(tree, improved, due))
        is_reached = ((tree.action < 0) | (tree.action == choice.T[None])).all(axis=2)
        parent = jnp.where(is_reached & (numbers < number), numbers, 0).max(axis=0)
        state = jax.tree.map(lambda x: x[parent, rows], tree.nodes.state)
        action = choice[parent, rows].astype(jnp.int32)
        return _grown(tree, number, parent, action, expand(key, state, action)), None

    size, count = root.logits.shape
    rows = jnp.arange(size)
    numbers = jnp.arange(num_simulations + 1)[:, None]
    is_allowed = jnp.ones((size, count), bool) if allowed is None else allowed
    noise_key, key = jax.random.split(key)
    noise = jax.random.gumbel(noise_key, (size, count), jnp.float32)
    nodes = Node(root.state, actors.masked(root.logits, allowed), root.value, (), ())  # type: ignore[arg-type]
    nodes = jax.tree.map(lambda x: jax.lax.broadcast(x, [len(numbers)]), nodes)
    edges = jnp.zeros((len(numbers), size, count), jnp.float32)
    paths = jnp.zeros((len(numbers), size, len(numbers)), jnp.float32)
    tree = _Tree(nodes, edges, edges, paths.astype(jnp.int32) - 1, paths, paths)

    most = min(num_actions, count)
    schedules = jnp.array([_halving(n, num_simulations) for n in range(1, most + 1)])
    due = schedules[is_allowed.sum(axis=1).clip(1, most) - 1].T
    steps = numbers[1:, 0], due, jax.random.split(key, num_simulations)
    tree, _ = jax.lax.scan(simulate, tree, steps)
    improved = _improved(tree, value_scale)
    action = at_root(tree, improved, tree.visits[0].max(axis=1))
    return action.astype(jnp.int32), jax.nn.softmax(improved[0])


def _grown(tree: _Tree, number: Any, parent: jax.Array, action: jax.Array, new: Node) -> _Tree:
    """With a leaf, whose value is backed up to all of its ancestors at once."""
    rows = jnp.arange(len(parent))
    is_parent = jnp.arange(len(tree.action))[None] == parent[:, None]
    actions = jnp.where(is_parent, action[:, None], tree.action[parent, rows])
    before = jnp.where(is_parent, 1, tree.discount[parent, rows])
    reward = tree.reward[parent, rows] + before * jnp.reshape(new.reward, (-1, 1))
    discount = before * jnp.reshape(new.discount, (-1, 1))
    is_visited = actions.T[:, :, None] == jnp.arange(tree.visits.shape[2])[None, None]
    returns = reward + discount * new.value[:, None]

    def with_row(xs: jax.Array, x: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_index_in_dim(xs, x.astype(xs.dtype), number, 0)

    return _Tree(
        nodes=jax.tree.map(with_row, tree.nodes, new._replace(reward=(), discount=())),  # type: ignore[arg-type]
        visits=tree.visits + is_visited,
        total=tree.total + jnp.where(is_visited, returns.T[:, :, None], 0),
        action=with_row(tree.action, actions),
        reward=with_row(tree.reward, reward),
        discount=with_row(tree.discount, discount),
    )


def _improved(tree: _Tree, value_scale: ArrayLike) -> jax.Array:
    """The improved policy's logits at each node. An unvisited action is valued as the node is."""
    is_visited = tree.visits > 0
    q = tree.total / tree.visits.clip(1)
    prior = jnp.where(is_visited, jax.nn.softmax(tree.nodes.logits).clip(1e-30), 0)
    mean_q = (prior * q).sum(axis=2) / prior.sum(axis=2).clip(1e-30)
    visits = tree.visits.sum(axis=2)
    mixed = (tree.nodes.value + visits * mean_q) / (1 + visits)
    q = jnp.where(is_visited, q, mixed[:, :, None])
    q -= q.min(axis=2, keepdims=True)
    q /= q.max(axis=2, keepdims=True).clip(1e-8)
    return tree.nodes.logits + (_VISITS + tree.visits.max(axis=2, keepdims=True)) * value_scale * q


def _halving(candidates: int, num_simulations: int) -> np.ndarray:
    """Sequential halving: for each simulation, how many visits its action has had before."""
    phases = max(math.ceil(math.log2(candidates)), 1)
    due: list[int] = []
    while len(due) < num_simulations:
        first = due[-1] + 1 if due else 0
        turns = max(num_simulations // (phases * candidates), 1)
        due += np.repeat(np.arange(first, first + turns), candidates).tolist()
        candidates = max(candidates // 2, 2)
    return np.array(due[:num_simulations], np.int32)


def mppi(
    key: jax.Array,
    score: Callable[[jax.Array], jax.Array],
    mean: jax.Array,
    proposals: jax.Array,
    num_plans: int,
    num_elites: int,
    rounds: int,
    inverse_temperature: ArrayLike = 0.5,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Model predictive path integral control (Williams et al., 2015), in TD-MPC2's form.

    Plans are actions in [-1, 1], shaped (batch, plan, time, action), and `score` maps them to
    (batch, plan). Each round scores the `proposals` and samples around `mean`, (batch, time,
    action), and fits a Gaussian to the best. Returns its mean and standard deviation, and the last
    round's best plans with their log-weights. The batch shares its noise.

    >>> def score(plans):
    ...     return -99 * jnp.square(plans - 0.5).sum(axis=(2, 3))
    >>> start, none = jnp.zeros((1, 1, 1)), jnp.zeros((1, 0, 1, 1))
    >>> print(search.mppi(key, score, start, none, 256, 16, rounds=3)[0].round(1))
    [[[0.5]]]
    """

    def refit(found: tuple[jax.Array, ...], noise: jax.Array) -> tuple[Any, None]:
        drawn = (found[0][:, None] + found[1][:, None] * noise[None]).clip(-1, 1)
        plans = jnp.concatenate([proposals, drawn], axis=1)
        best, index = jax.lax.top_k(jnp.nan_to_num(score(plans)), num_elites)
        elites = jnp.take_along_axis(plans, index[:, :, None, None], axis=1)
        log_weight = jax.nn.log_softmax(inverse_temperature * best)
        weight = jnp.exp(log_weight)[:, :, None, None]
        mean = (weight * elites).sum(axis=1)
        std = jnp.sqrt((weight * jnp.square(elites - mean[:, None])).sum(axis=1).clip(0.05**2))
        return (mean, std, elites, log_weight), None

    shape = rounds, num_plans - proposals.shape[1], *mean.shape[1:]
    elites = jnp.zeros((len(mean), num_elites, *mean.shape[1:]), jnp.float32)
    first = mean, jnp.full_like(mean, 2), elites, elites[:, :, 0, 0]
    return jax.lax.scan(refit, first, jax.random.normal(key, shape, jnp.float32))[0]
