"""Rows that train, in Python and on the command line."""

import functools
import itertools
import math
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np

import jaxrl
from jaxrl import agents, envs, extensions
from width_rows import plain
from width_rows.common import BRIEF, Sides, columns, row, trained
from width_rows.plain import Network, Side, timed

_PASSES = "The env's scan, and the networks' passes"


def training(agent: jaxrl.Agent, env: Any, steps: int, **options: Any) -> Side:
    """Without compiling and evaluating."""
    train = jaxrl.sweep if "seeds" in options else jaxrl.train
    options |= BRIEF | {"eval_episodes": 1}
    return lambda: train(agent, env, steps=steps, **options).timing.train_s


def _passes_of(agent: Any, env: Any, network: nn.Module, steps: int, learners: int = 2) -> Side:
    """Those of PPO's kin."""
    rollout = agent.num_envs * agent.rollout_length
    rows = (rollout // agent.num_minibatches,)
    if isinstance(network, plain.Recurrent):
        rows = agent.num_envs // agent.num_minibatches, agent.rollout_length
    count = steps // rollout * agent.epochs * agent.num_minibatches
    learning = plain.updates(network, (*rows, *env.observation_space.shape), count, learners)
    return plain.both(timed(plain.rollout(env, network, agent.num_envs, steps)), learning)


def _python(*arguments: str) -> Side:
    command = [sys.executable, *arguments]
    return timed(lambda: subprocess.run(command, check=True, capture_output=True), warms_up=False)


@row("second-train", "A second `train` of 2,048 steps", "A jitted `make_train`", target=15)
def _second_train() -> Sides:
    run = trained()
    train = jax.jit(jaxrl.make_train(run.env, steps=2048, num_evals=1))
    key = jax.random.key(0)
    ours = timed(lambda: jaxrl.train(run.agent, run.env, steps=2048, **BRIEF))
    return ours, timed(lambda: train(run.agent, key).returns)


@row("ppo-pong", "The same on Pong-misc, of 30x40x3", _PASSES, "Pong-misc", 3072, 2)
@row("ppo-snake", "Default PPO's training on Snake-misc", _PASSES, "Snake-misc", 10_240, 1)
def _on_images(name: str, steps: int, stride: int) -> Sides:
    agent = agents.PPO()
    env = envs.make(name)
    network = Network(env.action_space.n, convolutions=((16, 3, stride),))
    return training(agent, env, steps), _passes_of(agent, env, network, steps)


@row("recurrent", "Recurrent PPO's, on MetaMaze-misc", _PASSES)
def _recurrent() -> Sides:
    agent = agents.RecurrentPPO()
    env = envs.make("MetaMaze-misc")
    return training(agent, env, 20_480), _passes_of(agent, env, plain.Recurrent(4), 20_480)


@row("transformer", "Recurrent PPO's with a transformer of 2x64", _PASSES)
def _transformer() -> Sides:
    agent = agents.RecurrentPPO(memory="transformer")
    env = envs.make("MetaMaze-misc")
    # Each of its two layers has 18 such matrices. Attention itself is left out.
    network = Network(4, (64,) * 37)
    return training(agent, env, 10_240), _passes_of(agent, env, network, 10_240)


@row("extension", "PPO's with `Novelty`, on FourRooms-misc", _PASSES)
def _extension() -> Sides:
    agent = agents.PPO(extensions=(extensions.Novelty(),))
    env = envs.make("FourRooms-misc")
    return training(agent, env, 40_960), _passes_of(agent, env, Network(4), 40_960, learners=3)


@row("off-policy", "DQN's with 3x200, on UmbrellaChain-bsuite", _PASSES)
def _off_policy() -> Sides:
    agent = agents.DQN(hidden_sizes=(200,) * 3, num_envs=4, updates_per_step=1, warmup_steps=64)
    env = envs.make("UmbrellaChain-bsuite")
    network = Network(2, agent.hidden_sizes, nn.relu)
    shape = agent.batch_size, *env.observation_space.shape
    learning = plain.updates(network, shape, 500, learners=1, forward=2)
    return training(agent, env, 2000), plain.both(
        timed(plain.rollout(env, network, 4, 2000)), learning
    )


@row("flashsac", "FlashSAC's with blocks of 48, on Reacher-misc", "The networks' passes")
def _flashsac() -> Sides:
    agent = agents.FlashSAC(hidden_sizes=(48, 48), warmup_steps=128)
    network = Network(agent.num_atoms, (48, 192, 48, 192, 48), nn.relu)
    # Two critics and half an actor learn from twice the batch. Targets and Q's slope are besides.
    learning = plain.updates(network, (2 * agent.batch_size, 8), 500, learners=3, forward=3)
    return training(agent, envs.make("Reacher-misc"), 628), learning


@row("reppo", "REPPO's with 2x200, on Reacher-misc", "The networks' passes")
def _reppo() -> Sides:
    agent = agents.REPPO(hidden_sizes=(200, 200))
    # The critic has five such layers, the actor one, and Q's slope passes three twice.
    network = Network(agent.num_atoms, (200,) * 3, nn.swish)
    learning = plain.updates(network, (128, 8), 20 * 32, learners=3, forward=2)
    return training(agent, envs.make("Reacher-misc"), 20_480), learning


@row("offline", "BC's with 2x400, on 45 inputs", "The network's passes")
def _offline() -> Sides:
    agent = agents.BC(hidden_sizes=(400, 400))
    obs, action, reward, *ends = columns(20_000, inputs=45).values()
    data = jaxrl.data.Dataset.from_arrays(obs, action, reward, None, *ends)
    network = Network(3, agent.hidden_sizes, nn.relu)
    ours = training(agent, None, 300, data=data, num_logs=10)
    return ours, plain.updates(network, (agent.batch_size, 45), 300, learners=1)


@row("host-cartpole", "The same on CartPole", "The bare `SyncVectorEnv`", "CartPole-v1", 32_768)
@row(
    "host-hopper",
    "PPO's with one update a rollout, on 16 of Gymnasium's Hopper",
    "The bare `SyncVectorEnv`",
    *("Hopper-v5", 61_440),
    target=1.15,
)
def _on_host(name: str, steps: int) -> Sides:
    agent = agents.PPO(epochs=1, num_minibatches=1)
    ours = training(agent, envs.make(f"gymnasium/{name}"), steps)
    return ours, plain.vector_env(name, agent.num_envs, steps)


@row(
    "make-train-sharded",
    "The same, PPO, with the keys sharded",
    "`sweep`",
    *("PPO", "CartPole-v1", 122_880, True),
)
@row("make-train-sac", "The same, SAC", "`sweep`", "SAC", "Pendulum-v1", 6000, target=1.2)
@row(
    "make-train-ppo",
    "`jit(vmap(make_train))`, PPO, 8 seeds",
    "`sweep`",
    *("PPO", "CartPole-v1", 122_880),
    target=1.2,
)
def _make_train(kind: str, name: str, steps: int, is_sharded: bool = False) -> Sides:
    agent = getattr(agents, kind)()
    env = envs.make(name)
    train = jaxrl.make_train(env, steps=steps, num_evals=1)
    keys = jax.vmap(jax.random.key)(np.arange(8))
    if is_sharded:
        mesh = jax.sharding.Mesh(jax.devices()[: math.gcd(8, jax.device_count())], ("seeds",))
        keys = jax.device_put(keys, jax.NamedSharding(mesh, jax.P("seeds")))
    program = jax.jit(jax.vmap(lambda key: train(agent, key))).lower(keys).compile()

    def sweep() -> float:
        timing = jaxrl.sweep(agent, env, steps=steps, seeds=8, **BRIEF).timing
        return timing.train_s + timing.eval_s

    return timed(lambda: program(keys).returns, warms_up=False), sweep


@row("sweep", "A second `sweep` of 8 seeds, 2,048 steps", "Its training and evaluation alone")
def _small_sweep() -> Sides:
    run = trained()
    timings = []

    def sweep() -> None:
        timings.append(jaxrl.sweep(run.agent, run.env, steps=2048, seeds=8, **BRIEF).timing)

    return timed(sweep), lambda: timings[-1].train_s + timings[-1].eval_s


@row("sweep-large", "The training of a sweep of 200 seeds", f"{_PASSES}, for each")
def _large_sweep() -> Sides:
    run = trained()
    tenth = _passes_of(run.agent, run.env, Network(2), 20 * 2048)
    return training(run.agent, run.env, 2048, seeds=200), lambda: 10 * tenth()


@row("tune", "`tune`, 4 trials of 2 seeds and 8 to test", "Two sweeps of 8 seeds")
def _tune() -> Sides:
    run = trained()
    options: dict[str, Any] = {"steps": 2048, **BRIEF}
    space = {"learning_rate": jaxrl.tuning.LogUniform(1e-4, 1e-2)}
    tune = functools.partial(jaxrl.tune, space=space, trials=4, test_seeds=8, **options)
    sweep = timed(lambda: jaxrl.sweep(run.agent, run.env, seeds=8, **options), warms_up=False)
    return timed(lambda: tune(run.agent, run.env)), lambda: 2 * sweep()


@row("list", "`jaxrl list`", "Importing jax, flax and optax", target=1.3)
def _list() -> Sides:
    return _python("-m", "jaxrl", "list"), _python("-c", "import jax, flax.linen, optax")


@row(
    "second-process",
    "A process that trains briefly, with a warm cache and another seed, rate and budget",
    "Importing jax, flax and optax",
    target=2,
)
def _second_process() -> Sides:
    script = (
        "import os, jaxrl; jaxrl.setup(); jaxrl.train(jaxrl.agents.PPO(learning_rate=1e-4 * {0}), "
        "jaxrl.envs.make('CartPole-v1'), steps=1024 * {0}, seed={0}, num_evals=1); os._exit(0)"
    )
    _python("-c", script.format(1))()
    cache = Path(os.environ["JAX_COMPILATION_CACHE_DIR"])
    entries = set(cache.iterdir())
    numbers = itertools.count(2)

    def ours() -> float:
        seconds = _python("-c", script.format(next(numbers)))()
        if added := set(cache.iterdir()) - entries:
            raise RuntimeError(f"A second process has added {added} to the cache.")
        return seconds

    return ours, _python("-c", "import os, jax, flax.linen, optax; os._exit(0)")


@row("command", "`jaxrl train`, 100k steps with a warm cache", "The same as a script")
def _command() -> Sides:
    trained()
    script = (
        "import jaxrl; jaxrl.setup(); jaxrl.train(jaxrl.agents.PPO(), "
        "jaxrl.envs.make('CartPole-v1'), steps=100_000, num_evals=1)"
    )
    command = "-m jaxrl train ppo CartPole-v1 --steps 100k --num-evals 1"
    return _python(*command.split()), _python("-c", script)
