import contextlib
import socket
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import _xla_cpu
from jaxrl._compile import platforms
from jaxrl._parallel.compiled import CompiledLoop
from jaxrl.sources import Collector, Rollouts

ROOT = Path(__file__).resolve().parents[1]


def arrays(tree):
    def plain(x):
        is_key = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(x) if is_key else x)

    return [plain(x) for x in jax.tree.leaves(tree)]


def identical(first, second):
    pairs = zip(arrays(first), arrays(second), strict=True)
    return all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)


def assert_close(first, second, rtol=1e-4, atol=1e-5):
    for a, b in zip(arrays(first), arrays(second), strict=True):
        np.testing.assert_allclose(a, b, rtol=rtol, atol=atol)


@contextlib.contextmanager
def as_on_an_accelerator():
    """Runs the accelerator's forms on the CPU.

    XLA's CPU compiler moves what is constant out of a long loop but not out of a short one, which
    changes how they round. Its GPU compiler has no such pass.
    """
    usual = _xla_cpu.compiler_options

    def options(*args):
        chosen = usual(*args)
        chosen["xla_disable_hlo_passes"] += ",while-loop-invariant-code-motion"
        return chosen

    with platforms.tracing_for("gpu"), mock.patch.object(_xla_cpu, "compiler_options", options):
        yield


def lowered_advance(population):
    return next(CompiledLoop(population, 1, None, 1).traced_advances())[1].lower()


def stop_at(step):
    """A callback that acts as Ctrl-C does."""

    def callback(report):
        if report.step >= step:
            raise KeyboardInterrupt

    return callback


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def same_result(first, second):
    fields = ["returns", "steps", "metrics", "log_steps"]
    if isinstance(first, jaxrl.Run):
        return identical(*([getattr(r, n) for n in [*fields, "state"]] for r in (first, second)))
    members = [(row, seed) for row in range(len(first.configs)) for seed in first.seeds]
    return identical(*([getattr(r, n) for n in fields] for r in (first, second))) and all(
        same_result(first.run(*member), second.run(*member)) for member in members
    )


class Fixed(jaxrl.Agent):
    """Always takes one action, and learns nothing."""

    action: float = 0.0
    num_envs: int = jaxrl.field(default=2, static=True)
    rollout_length: int = jaxrl.field(default=2, static=True)

    def source(self):
        return Rollouts(num_envs=self.num_envs, rollout_length=self.rollout_length)

    def init(self, key, spec):
        return jnp.zeros(spec.action.shape, spec.action.dtype)

    def act(self, state, memory, obs, key):
        size = len(jax.tree.leaves(obs)[0])
        return jnp.full((size, *state.shape), self.action).astype(state.dtype), memory, ()

    def update(self, state, batch, key, clock):
        return state, {"progress": clock.progress}


def collect(env, length, num_envs=1, agent=None, key=None):
    agent = agent or Fixed()

    def run(key):
        agent_key, start_key, key = jax.random.split(key, 3)
        state = agent.init(agent_key, jaxrl.Spec.of(env))
        collector = Collector.start(env, start_key, num_envs, agent.init_memory(state, num_envs))
        return collector.collect(env, agent, state, key, length)[1:]

    return jax.jit(run)(jax.random.key(0) if key is None else key)


def counter_through(adapter, limit=3, slope=1.0, space=None):
    """Observes `slope` x the steps taken, pays 1, and ends only by its limit."""
    space = space or jaxrl.Box(-1, 1, (1,))
    if adapter == "own":

        class Own(jaxrl.Env):  # leaves the limit to the collector
            max_episode_steps = limit
            observation_space = jaxrl.Box(shape=(1,))
            action_space = space

            def reset(self, key):
                return jnp.zeros(1), 0

            def step(self, key, state, action):
                return jnp.full(1, slope * (state + 1)), state + 1, 1, False, False

        return Own()

    if adapter == "gymnax":
        from gymnax.environments import environment, spaces

        class Gymnax(environment.Environment):
            def reset_env(self, key, params):
                return jnp.zeros(1), environment.EnvState(time=0)

            def step_env(self, key, state, action, params):
                state = environment.EnvState(time=state.time + 1)
                return jnp.full(1, slope * state.time), state, jnp.int32(1), jnp.array(False), {}

            def action_space(self, params):
                is_box = isinstance(space, jaxrl.Box)
                return spaces.Box(-1, 1, (1,)) if is_box else spaces.Discrete(space.n)

            def observation_space(self, params):
                return spaces.Box(0, 100, (1,))

        return jaxrl.envs.from_gymnax(Gymnax(), environment.EnvParams(max_steps_in_episode=limit))

    import brax.envs

    class Brax(brax.envs.Env):
        observation_size, action_size, backend = 1, 1, "none"

        def reset(self, rng):
            return brax.envs.State(None, jnp.zeros(1), jnp.float32(0), jnp.float32(0))

        def step(self, state, action):
            state.metrics["late"] = 1.0
            return state.replace(obs=state.obs + slope, reward=1.0)

    return jaxrl.envs.from_brax(brax.envs.training.wrap(Brax(), episode_length=limit))


ADAPTERS = ["own", "gymnax", "brax"]


def matrix(names, quick, full=None):
    """The others are in the full suite, or if they are not in `full` wait for a release."""

    def marks(name):
        later = pytest.mark.full if full is None or name in full else pytest.mark.release
        return [] if name in quick else later

    return [pytest.param(name, marks=marks(name)) for name in names]


def small(name, **changes):
    """A shipped agent that compiles and trains quickly."""
    agent = jaxrl.agents.preset(name).agent
    sizes = {
        "hidden_sizes": (16,),
        "num_envs": 8,
        "rollout_length": 4,
        "num_minibatches": 2,
        "epochs": 1,
        "group_size": 4,
        "batch_size": 16,
        "buffer_size": 512,
        "warmup_steps": 32,
        "updates_per_step": 1,
        "num_critics": 2,
        "num_actions": 2,
        "memory_size": 8,
        "sequence_length": 4,
        "burn_in": 1,
        "embedding_size": 8,
        "horizon": 2,
        "flow_steps": 2,
        "model_sizes": (16,),
        "num_simulations": 4,
        "num_plans": 8,
    }
    return agent.replace(**{n: x for n, x in sizes.items() if n in vars(agent)} | changes)


def data_for(agent, env):
    """Random steps, if the agent learns from a data set."""
    needs_data = isinstance(agent.source(), jaxrl.sources.Offline | jaxrl.sources.Mixed)
    data = jaxrl.data.collect("random", env, steps=200) if needs_data else None
    return compared(data) if isinstance(agent.source(), jaxrl.sources.Preferences) else data


def compared(data):
    """With preferences between single steps, by their rewards."""
    first, second = np.random.default_rng(0).integers(len(data), size=(2, 4 * len(data)))
    label = np.sign(data.reward[first] - data.reward[second]) / 2 + 0.5
    return jaxrl.data.with_preferences(data, first, second, length=1, label=label)


class WithCost(jaxrl.envs.Wrapper):
    """The size of the state before each step is its cost."""

    def info(self, state, action, next_state):
        cost = sum(jnp.float32(abs(jnp.ravel(x)).sum()) for x in jax.tree.leaves(state))
        return super().info(state, action, next_state) | {"cost": jnp.float32(cost)}


class WithObjectives(jaxrl.envs.Wrapper):
    """Both of its objectives are the reward."""

    def reset(self, key):
        obs, state = self.env.reset(key)
        return obs, (state, jnp.float32(0))

    def step(self, key, state, action):
        obs, inner, reward, *ends = self.env.step(key, state[0], action)
        return obs, (inner, jnp.float32(reward)), reward, *ends

    def inner_state(self, state):
        return state[0]

    def info(self, state, action, next_state):
        return super().info(state, action, next_state) | {"objectives": jnp.full(2, next_state[1])}


#: The agents that serve one kind of env, and the others.
TASKS = {
    "hiql": ("PointMaze", {"max_episode_steps": 20}),
    "poppy": ("jumanji/TSP-v1", {"num_cities": 5}),
    "token_grpo": ("tokens/add", {"digits": 1}),
}
GENERAL = [name for name in jaxrl.agents.names() if name not in TASKS]


def env_for(agent, env):
    """`env` with what the agent needs of it, or else the agent's own kind."""
    if task := TASKS.get(type(agent).__module__.rpartition(".")[2]):
        return jaxrl.envs.make(task[0], **task[1])
    if isinstance(agent, jaxrl.agents.PDMORL):
        return WithObjectives(env=env)
    needs_cost = isinstance(agent, jaxrl.agents.CaT | jaxrl.agents.PPOLagrangian)
    return WithCost(env=env) if needs_cost else env


class Keeper(jaxrl.Agent):
    """Takes action 0, counts its steps in its memory if asked to, and keeps its last batch."""

    feed: object = jaxrl.field(static=True)  # a source
    remembers: bool = jaxrl.field(default=False, static=True)

    def source(self):
        return self.feed

    def init(self, key, spec):
        return jnp.zeros(spec.action.shape, spec.action.dtype)

    def init_memory(self, state, batch_size):
        return jnp.zeros(batch_size, jnp.int32) if self.remembers else ()

    def act(self, state, memory, obs, key):
        first = jax.tree.leaves(obs)[0]
        action = jnp.zeros((len(first), *state.shape), state.dtype)
        return action, jax.tree.map(lambda x: x + 1, memory), {"twice": 2 * first}

    def update(self, state, batch, key, clock):
        jax.debug.callback(lambda batch: BATCHES.append(jax.device_get(batch)), batch)
        return state, {"td_error": batch.weight} if hasattr(batch, "weight") else {}


BATCHES = []


def batches_of(source, env, steps, remembers=False, data=None):
    """What the updates of a run are given."""
    BATCHES.clear()
    agent = Keeper(feed=source, remembers=remembers)
    jaxrl.train(agent, env, steps=steps, data=data, num_evals=1, eval_episodes=1)
    return list(BATCHES)


class Steps(jaxrl.Env):
    """Observes and pays the count of its steps. It terminates at `length`."""

    length: float = 5.0
    max_episode_steps = 20
    observation_space = jaxrl.Box(shape=(1,))
    action_space = jaxrl.Discrete(2)

    def reset(self, key):
        return jnp.zeros(1), jnp.float32(0)

    def step(self, key, time, action):
        return time[None] + 1, time + 1, time + 1, time + 1 >= self.length, False

    def info(self, time, action, after):
        return {
            "cost": 10 * after,
            "is_last": after >= self.length,
            "pair": jnp.stack([time, after]),
        }
