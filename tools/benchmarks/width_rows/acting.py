"""Rows in which a policy acts."""

import jax
import numpy as np

import jaxrl
from jaxrl import agents, envs
from width_rows import plain
from width_rows.common import ATARI, Sides, of_images, row, trained, untrained
from width_rows.plain import Network, timed

_MLP = "A jitted MLP of that size"


@row("policy-batch", "`policy(obs)`, 4,096 of them", _MLP, (4096, 4), 50)
@row("policy", "`policy(obs)`, one NumPy observation", _MLP, (4,), 1000, target=2)
def _policy(shape: tuple[int, ...], calls: int) -> Sides:
    policy = trained().policy
    obs = np.ones(shape, np.float32)
    return timed(lambda: policy(obs), calls), plain.acting(Network(2), obs, calls)


@row("policy-key", "`policy(obs, key)`", "A jitted MLP that samples", target=2)
def _sampling() -> Sides:
    policy = trained().policy
    obs = np.ones(4, np.float32)
    key = jax.random.key(0)
    params = plain.weights(Network(2), obs)
    act = jax.jit(lambda p, obs, key: jax.random.categorical(key, Network(2).apply(p, obs)))
    return timed(lambda: policy(obs, key), 1000), timed(lambda: act(params, obs, key), 1000)


@row("policy-memory", "`policy.step(memory, obs)`, recurrent", "A jitted GRU", target=2)
def _recurrent_policy() -> Sides:
    policy = untrained(agents.RecurrentPPO(), envs.make("CartPole-v1"))
    memory = policy.init_memory()
    obs = np.ones(4, np.float32)
    hidden = memory[0, 0]
    params = plain.weights(plain.Recurrent(2), obs, hidden)
    act = jax.jit(plain.Recurrent(2).apply)
    ours = timed(lambda: policy.step(memory, obs)[0], 1000)
    return ours, timed(lambda: act(params, obs, hidden)[0], 1000)


@row("policy-loop", "`policy(obs)` and a step of Gymnasium's CartPole", f"{_MLP}, and that step")
def _playing() -> Sides:
    params = plain.weights(Network(2), np.ones(4, np.float32))
    act = jax.jit(lambda params, obs: Network(2).apply(params, obs).argmax())
    return plain.playing(trained().policy), plain.playing(lambda obs: act(params, obs))


@row("policy-image", "`policy(obs)`, one of 84x84x4", "A jitted CNN of that size")
def _image_policy() -> Sides:
    obs = np.ones((84, 84, 4), np.uint8)
    return timed(lambda: of_images()(obs), 50), plain.acting(ATARI, obs, 50)


@row("evaluate-large", "The same, 4,096 episodes", "A jitted scan of the env and an MLP", 4096)
@row("evaluate", "`evaluate`, 32 episodes of 500 steps", "A jitted scan of the env and an MLP", 32)
def _evaluate(episodes: int) -> Sides:
    run = trained()
    ours = timed(lambda: jaxrl.evaluate(run.policy, run.env, episodes=episodes))
    return ours, timed(plain.rollout(run.env, Network(2), episodes, 500 * episodes))


@row("collect", "`data.collect`, a million steps", "A jitted scan that keeps them")
def _collect() -> Sides:
    run = trained()
    ours = timed(lambda: jaxrl.data.collect(run.policy, run.env, steps=10**6))
    return ours, timed(plain.rollout(run.env, Network(2), 32, 10**6, keeps=True))
