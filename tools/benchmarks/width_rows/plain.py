"""The baselines of width.py, in plain Flax, optax and Gymnasium, and how a side is timed."""

import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

Side = Callable[[], float]  # It does its work once, and returns the seconds.


def timed(call: Callable[[], Any], calls: int = 1, warms_up: bool = True) -> Side:
    def side() -> float:
        began = time.perf_counter()
        for _ in range(calls):
            if isinstance(result := call(), jax.Array):
                result.block_until_ready()
        return (time.perf_counter() - began) / calls

    if warms_up:
        jax.block_until_ready(call())
    return side


def both(first: Side, second: Side) -> Side:
    return lambda: first() + second()


class Network(nn.Module):
    outputs: int
    sizes: tuple[int, ...] = (64, 64)
    activation: Callable[[jax.Array], jax.Array] = nn.tanh
    convolutions: tuple[tuple[int, int, int], ...] = ()  # channels, kernel and stride

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.astype(jnp.float32)
        for channels, kernel, stride in self.convolutions:
            x = self.activation(nn.Conv(channels, (kernel, kernel), stride, "VALID")(x))
        x = x.reshape(*x.shape[:-3], -1) if self.convolutions else x
        for size in self.sizes:
            x = self.activation(nn.Dense(size)(x))
        return nn.Dense(self.outputs)(x)


class Recurrent(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x: jax.Array, memory: jax.Array | None = None) -> Any:
        """One step from `memory`. Without it, one step of (batch, feature), or sequences."""
        x = nn.tanh(nn.Dense(64)(x))
        cell = nn.GRUCell(64)
        head = nn.Dense(self.outputs)
        if x.ndim == 3:
            return head(nn.RNN(cell)(x))
        after, x = cell(x if memory is None else memory, x)
        return head(x) if memory is None else (head(x), after)


def weights(network: nn.Module, *inputs: Any) -> Any:
    """Random, at no cost in compiling."""
    shapes = jax.eval_shape(network.init, jax.random.key(0), *inputs)
    normal = np.random.default_rng(0).normal
    return jax.device_put(jax.tree.map(lambda x: normal(0, 0.05, x.shape).astype("f4"), shapes))


def acting(network: nn.Module, obs: np.ndarray, calls: int) -> Side:
    params = weights(network, obs)
    act = jax.jit(network.apply)
    return timed(lambda: act(params, obs), calls)


def playing(act: Callable[[np.ndarray], jax.Array]) -> Side:
    import gymnasium

    env = gymnasium.wrappers.Autoreset(gymnasium.make("CartPole-v1"))
    seen = [env.reset(seed=0)[0]]
    return timed(lambda: seen.append(env.step(int(act(seen.pop())))[0]), 1000)


def rollout(env: Any, network: nn.Module, num_envs: int, steps: int, keeps: bool = False) -> Any:
    """A function that scans the gymnax env within `env`, where `network` samples the actions."""
    inner = env.unwrapped
    settings = env.params
    params = weights(network, np.zeros((1, *env.observation_space.shape), np.float32))

    @jax.jit
    def run(params: Any, key: jax.Array) -> Any:
        def step(carry: Any, keys: jax.Array) -> Any:
            obs, state = carry
            action = jax.random.categorical(keys[0], network.apply(params, obs))
            step_each = jax.vmap(inner.step, (0, 0, 0, None))
            after, state, reward, *ends, _ = step_each(keys[1:], state, action, settings)
            return (after, state), (obs, action, reward, after, ends) if keeps else reward

        start = jax.vmap(inner.reset, (0, None))(jax.random.split(key, num_envs), settings)
        keys = jax.random.split(key, (steps // num_envs, 1 + num_envs))
        return jax.lax.scan(step, start, keys)[1]

    key = jax.random.key(0)
    return lambda: jax.device_get(run(params, key))


def updates(
    network: nn.Module, shape: tuple[int, ...], count: int, learners: int, forward: int = 0
) -> Side:
    """`count` steps of Adam on `learners` networks, each step with `forward` passes besides.

    A convolution's gradient is several times slower inside a loop, so Python loops over those.
    """
    optimizer = optax.adam(3e-4)
    batches = jnp.asarray(np.random.default_rng(0).random((1 + forward, *shape), np.float32))
    params = [weights(network, np.zeros(shape, np.float32)) for _ in range(learners)]
    start = params, jax.jit(optimizer.init)(params)
    in_one_call = 1 if getattr(network, "convolutions", ()) else count

    def update(state: Any, batches: jax.Array) -> Any:
        target = sum(network.apply(state[0][0], batch) for batch in batches[1:])

        def loss(params: Any) -> Any:
            return sum(((network.apply(p, batches[0]) - target - 1) ** 2).mean() for p in params)

        steps, moments = optimizer.update(jax.grad(loss)(state[0]), state[1])
        return optax.apply_updates(state[0], steps), moments

    @jax.jit
    def some(state: Any, batches: jax.Array) -> Any:
        if in_one_call == 1:
            return update(state, batches)
        return jax.lax.fori_loop(0, count, lambda _, state: update(state, batches), state)

    def run() -> None:
        state = start
        for _ in range(count // in_one_call):
            state = some(state, batches)
        jax.block_until_ready(state)

    jax.block_until_ready(some(start, batches))
    return timed(run, warms_up=False)


def vector_env(name: str, num_envs: int, steps: int) -> Side:
    import gymnasium

    vector = gymnasium.make_vec(name, num_envs, "sync")
    vector.reset(seed=0)
    vector.action_space.seed(0)
    actions = [vector.action_space.sample() for _ in range(steps // num_envs)]
    return timed(lambda: [vector.step(action)[1] for action in actions], warms_up=False)


def exported(network: nn.Module, shape: tuple[int, ...]) -> Side:
    params = weights(network, np.zeros((1, *shape), np.float32))

    def export() -> None:
        batch = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *shape), np.float32)
        act = jax.jit(jax.vmap(lambda obs: network.apply(params, obs).argmax()))
        with open("plain.jax", "wb") as file:
            file.write(jax.export.export(act)(batch).serialize())

    return timed(export)
