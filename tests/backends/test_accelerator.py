"""The forms that are compiled for an accelerator, traced for one and run here on the CPU."""

from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from families import FAMILIES, family
from helpers import (
    Fixed,
    as_on_an_accelerator,
    assert_close,
    collect,
    data_for,
    env_for,
    identical,
    matrix,
)
from jax.extend.core import Literal, jaxprs_in_params
from sources.test_collector import Lottery, Remembering

import jaxrl
from jaxrl import agents, envs
from jaxrl._compile import draws, platforms, rows, scans
from jaxrl._loop.problem import Problem
from jaxrl._parallel.compiled import CompiledLoop
from jaxrl._parallel.population import Population
from jaxrl.envs import probes
from jaxrl.parts import networks, targets
from jaxrl.sources import Collector, Offline, Replay
from jaxrl.sources._collecting import resets

KEY = jax.random.key(0)
TINY = {"hidden_sizes": (4,)}


@pytest.fixture
def accelerator():
    with as_on_an_accelerator():
        yield


def waits(jaxpr):
    """Branches and loops of unknown length. What is inside such a loop counts once."""
    total, constants = 0, set()

    def is_constant(atom):
        return isinstance(atom, Literal) or atom in constants

    for each in jaxpr.eqns:
        inner, name = list(map(waits, jaxprs_in_params(each.params))), each.primitive.name
        if name == "cond" and each.params.get("branches_platforms"):
            total += inner[-1]  # the default, which is the accelerator's
        elif name in ("cond", "while"):
            total += max(inner) + (name == "while" or not is_constant(each.invars[0]))
        else:
            total += sum(inner) * (each.params["length"] if name == "scan" else 1)
        if each.invars and all(map(is_constant, each.invars)):
            constants.update(each.outvars)
    return total


def problem(agent, with_env=True):
    env = envs.make("Pendulum-v1" if jaxrl.Box in agent.action_spaces else "CartPole-v1")
    env = env_for(agent, env)
    return env if with_env else None, data_for(agent, env)


def waits_of_sweep(agent, env, data=None):
    task = Problem.unprepared(agent, env, None, data).prepared(data)
    programs = CompiledLoop(Population.of([task] * 4, range(4), jax.devices()[:1]), 100, None, 2)
    return {block: waits(traced.jaxpr.jaxpr) for block, traced in programs.traced_advances()}


class Walk(jaxrl.Env):
    observation_space, action_space = jaxrl.Box(shape=(2,)), jaxrl.Box(-1, 1, (2,))
    max_episode_steps = 20

    def reset(self, key):
        x = jax.random.normal(key, (2,))
        return x, {"x": x, "key": key}

    def step(self, key, state, action):
        x = state["x"] + action + jax.random.normal(key, (2,))
        return x, state | {"x": x}, -jnp.abs(x).sum(), jnp.abs(x).max() > 3, False


@pytest.mark.parametrize("name", agents.names())
def test_no_agents_iteration_branches_or_loops_for_an_unknown_time(name, accelerator):
    agent = type(agents.preset(name).agent)(**TINY)
    found = waits_of_sweep(agent, *problem(agent))
    assert set(found.values()) == {0}
    if isinstance(agent.source(), Replay | Offline):
        assert next(iter(found)).length >= 50


@pytest.mark.parametrize(
    "agent",
    [
        agents.PPO(network=nn.Sequential([nn.Dense(4), nn.tanh])),
        agents.SAC(**TINY, updates_per_step=0.25, policy_delay=2, prioritized=True, n_step=3),
    ],
    ids=["ppo", "sac"],
)
def test_nor_with_an_env_a_network_and_a_ratio_of_ones_own(agent, accelerator):
    assert set(waits_of_sweep(agent, Walk()).values()) == {0}


@pytest.mark.parametrize("name", matrix(FAMILIES, ["plr", "self-play"]))
def test_nor_with_a_curriculum_tasks_turns_or_demonstrations(name, accelerator):
    assert set(waits_of_sweep(*family(name)[:3]).values()) == {0}


def test_nor_with_held_out_data(accelerator):
    agent = agents.TD3BC(**TINY)
    assert set(waits_of_sweep(agent, *problem(agent, with_env=False)).values()) == {0}


@pytest.mark.parametrize(
    ("agent", "steps"), [(agents.PPO(**TINY), 976 * 1024), (agents.SAC(**TINY), 10_000)]
)
def test_make_train_waits_only_between_blocks_whatever_it_is_traced_on(agent, steps):
    train = jaxrl.make_train(Walk(), steps=steps)
    program = jax.make_jaxpr(jax.vmap(lambda key: train(agent, key)))(jax.random.split(KEY))
    assert 0 < waits(program.jaxpr) <= 5 * 10  # loops over blocks, for each of ten evaluations


def test_the_cpu_keeps_one_program_with_its_branches():
    assert waits_of_sweep(agents.SAC(**TINY), Walk()) == {None: 3}


def advanced(programs, legs):
    state, done = programs.init(), 0
    for count in legs:
        state, done = programs.advance(state, count, False, done)[0], done + count
    return state


@pytest.mark.parametrize(
    "agent",
    [
        agents.TD3(**TINY, warmup_steps=61),
        # At the lower level of optimisation of the other suites, its two programs round apart.
        pytest.param(agents.SAC(**TINY, warmup_steps=7), marks=pytest.mark.release),
        pytest.param(
            agents.DQN(**TINY, warmup_steps=9, prioritized=True, updates_per_step=0.5),
            marks=pytest.mark.full,
        ),
        pytest.param(agents.TD3BC(**TINY), marks=pytest.mark.full),
    ],
    ids=["td3", "sac", "dqn", "td3bc"],
)
def test_blocks_give_the_bits_of_single_steps_and_the_cpus_result(agent):
    env, data = problem(agent, with_env=not isinstance(agent.source(), Offline))
    task = Problem.unprepared(agent, env, None, data).prepared(data)

    def compiled():
        programs = CompiledLoop(Population.single(task, 0), 200, None, 2)
        programs.compile()
        return programs

    with as_on_an_accelerator():
        programs = compiled()
    whole = advanced(programs, [200])
    assert identical(advanced(programs, [1] * 200), whole)
    assert identical(advanced(programs, [3, 61, 109, 27]), whole)
    assert_close(advanced(compiled(), [200]), whole, rtol=1e-2, atol=1e-3)


class Counting(Fixed):
    """Counts its updates and its delayed ones, and adds up the numbers of those."""

    replay: Replay
    policy_delay: int = jaxrl.field(default=1, static=True)

    def source(self):
        return self.replay

    def init(self, key, spec):
        return {"action": super().init(key, spec), "counts": jnp.zeros(4, jnp.int32)}

    def act(self, state, memory, obs, key):
        return super().act(state["action"], memory, obs, key)

    def update(self, state, batch, key, clock):
        due, shifted = clock.every(self.policy_delay), clock._replace(update=clock.update + 1)
        seen = [1, due, due * clock.update, shifted.every(self.policy_delay) * clock.update]
        return state | {"counts": state["counts"] + jnp.array(seen, jnp.int32)}, {"due": 1.0 * due}


@pytest.mark.parametrize(
    ("ratio", "delay", "warm_up"),
    [
        (1.5, 2, 3),
        (0.333, 1, 5),  # too intricate for blocks
        pytest.param(1, 20, 0, marks=pytest.mark.full),
        pytest.param(0.25, 3, 60, marks=pytest.mark.full),
        pytest.param(20, 3, 1, marks=pytest.mark.full),
    ],
)
def test_patterns_keep_the_ratio_and_the_delay(ratio, delay, warm_up, accelerator):
    sizes = {"num_envs": 1, "buffer_size": 100, "batch_size": 2, "warmup_steps": warm_up}
    agent = Counting(replay=Replay(**sizes, updates_per_step=ratio), policy_delay=delay)
    train = jaxrl.make_train(probes.Constant(), steps=331, num_evals=3, num_logs=7)
    numbers = np.arange(int((331 - warm_up) * ratio))
    due, shifted = numbers[delay - 1 :: delay], numbers[(numbers + 2) % delay == 0]
    counts = train(agent, KEY).state.agent["counts"]
    assert counts.tolist() == [len(numbers), len(due), due.sum(), shifted.sum()]


def test_a_source_with_an_iteration_of_its_own_keeps_the_clock(accelerator):
    class Twice(Replay):
        def iterate(self, agent, agent_state, state, env, data, key, clock):
            for half in range(2):
                now = clock._replace(iteration=2 * clock.iteration + half)
                agent_state, state, metrics = super().iterate(
                    agent, agent_state, state, env, data, key, now
                )
            return agent_state, state, metrics

    replay = Twice(num_envs=1, buffer_size=100, batch_size=2, warmup_steps=4)
    run = jaxrl.train(Counting(replay=replay, policy_delay=2), probes.Constant(), steps=10)
    assert run.state.agent["counts"][:2].tolist() == [16, 8]


@pytest.mark.parametrize("seed", range(20))
def test_a_pattern_spells_its_cycle(seed):
    rng = np.random.default_rng(seed)
    cycle, count = rng.integers(0, 2, rng.integers(1, 12)).tolist(), int(rng.integers(0, 40))

    def spelled(steps):
        if not isinstance(steps, list):
            return [steps]
        return [label for part, times in steps for label in spelled(part) * times]

    pattern = scans.pattern(cycle, count)
    assert spelled(pattern) == (cycle * 40)[:count]
    assert scans.length(pattern) == count


@pytest.mark.parametrize("scan", [draws.scan, draws.exact_scan])
def test_draws_leave_the_loop_and_keep_their_values(scan):
    def run(scan, key):
        @jax.jit
        def step(total, number):
            first, second = jax.random.split(jax.random.fold_in(key, number))
            noise = jax.random.normal(first, (3,)) * jax.random.randint(second, (), -5, 5)
            return 0.5 * total + noise, {"odd": number % 2 == 1, "sum": total.sum()}

        return scan(step, jnp.zeros(3), jnp.arange(7))

    keys = jax.random.split(KEY)
    assert_close(*(jax.vmap(lambda key, s=s: run(s, key))(keys) for s in (scan, jax.lax.scan)))
    (loop,) = (e for e in jax.make_jaxpr(lambda k: run(scan, k))(KEY).eqns if "length" in e.params)
    assert "random_" not in str(loop.params["jaxpr"])


def test_draws_of_another_generator_do_not_depend_on_the_block():
    def step(total, number):
        key = jax.random.fold_in(jax.random.key(0, impl="rbg"), number)
        return total, jax.random.bits(key, (2,))

    whole, last = (draws.exact_scan(step, (), jnp.arange(first, 4))[1] for first in (0, 3))
    assert identical(whole[3:], last)


def test_a_draw_that_needs_the_carry_or_is_large_stays_in_the_loop():
    def step(key, number):
        large = jax.random.uniform(jax.random.fold_in(KEY, number), (5000,))
        return jax.random.fold_in(key, number), large.sum() + jax.random.uniform(key)

    inputs = KEY, jnp.arange(50)
    assert_close(draws.scan(step, *inputs), jax.lax.scan(step, *inputs))
    assert "[50,5000]" not in str(jax.make_jaxpr(lambda *x: draws.scan(step, *x))(*inputs))


def test_packed_rows_come_back_exactly():
    tree = {
        "int": jnp.array([[-(2**31), 2**31 - 1], [-1, 2**24 + 1], [0, 65536]]),
        "float": jnp.array([jnp.nan, -jnp.inf, 1e-30]),
        "flag": jnp.array([True, False, True]),
        "apart": (
            jnp.zeros((3, 100)),
            jnp.zeros(3, jnp.uint8),
            jnp.ones(2),
            jax.random.split(KEY, 3),
        ),
    }
    packed, unpack = rows.pack(tree, 3)
    assert packed.row.shape == (3, 6)
    assert identical(unpack(packed), tree)
    assert jax.tree.map(jax.typeof, unpack(packed)) == jax.tree.map(jax.typeof, tree)


@pytest.mark.parametrize("axes", [(0, 0, None), (None, 0, None), (0, None, None), (0, 0, 0)])
def test_a_write_is_jaxs_under_vmap(axes):
    given = jnp.zeros((2, 5, 3)), jnp.arange(12.0).reshape(2, 2, 3), jnp.array([1, 3])
    inputs = [x if axis == 0 else x[0] for x, axis in zip(given, axes, strict=True)]
    usual = jax.vmap(lambda *x: jax.lax.dynamic_update_slice_in_dim(*x, 0), axes)(*inputs)
    write = jax.jit(jax.vmap(rows.write, axes))
    assert identical(write(*inputs), usual)
    assert ("scatter" in write.lower(*inputs).as_text()) == (axes[2] == 0)


class Dear(Lottery):
    costly_reset = True


@pytest.mark.parametrize("kind", [Lottery, Dear])
@pytest.mark.parametrize(("num_envs", "chance"), [(1, 1.0), (5, 0.5), (16, 0.02)])
def test_no_start_is_used_twice_however_short_the_episodes(kind, num_envs, chance, accelerator):
    keys = jax.random.split(jax.random.key(1), 3)
    env, agent = kind(chance=chance), Remembering()
    rollout, metrics = jax.vmap(lambda key: collect(env, 40, num_envs, agent, key))(keys)
    obs, done = np.asarray(rollout.obs), np.asarray(rollout.done)
    begins = np.pad(done[:, :-1], ((0, 0), (1, 0), (0, 0)), constant_values=True)
    assert ((obs[..., 0] >= 0) == begins).all()
    assert len(np.unique(obs[begins], axis=0)) == begins.sum()
    assert (rollout.next_obs == -1).all()
    assert ((rollout.action == 0) == begins).all()
    assert metrics["episode_length"].total.sum() == (rollout.action + 1)[done].sum()


@pytest.mark.parametrize(("chance", "limit", "most"), [(0.0, 1000, 1.0), (0.01, None, 1.5)])
def test_costly_starts_are_drawn_one_for_each_env_and_kept_until_used(
    chance, limit, most, accelerator
):
    """The first has the rollouts and the episodes of Playground's preset for CheetahRun."""
    sizes, reset_batch = [], resets.reset_batch

    def counting(env, keys):
        jax.debug.callback(lambda bits: sizes.append(len(bits)), jax.random.key_data(keys))
        return reset_batch(env, keys)

    def rollout(collector, key):
        collector, steps, _ = collector.collect(env, Fixed(), jnp.int32(0), key, 480)
        return collector, (steps.obs, steps.done)

    env = Dear(chance=chance, max_episode_steps=limit)
    with mock.patch.object(resets, "reset_batch", counting):
        obs, done = jax.lax.scan(rollout, Collector.start(env, KEY, 32), jax.random.split(KEY, 10))[
            1
        ]
        jax.effects_barrier()
    assert set(sizes) == {32}
    assert done.sum() <= sum(sizes) <= most * done.sum() + 32
    starts = np.asarray(obs)[np.asarray(obs)[..., 0] >= 0]
    assert len(np.unique(starts, axis=0)) == len(starts) > done.sum()


def test_a_members_starts_do_not_depend_on_how_long_the_others_pause(accelerator):
    def rollouts(chance):
        env = Dear(chance=chance)
        collector = Collector.start(env, KEY, 4)
        for key in jax.random.split(KEY):
            collector, steps, _ = collector.collect(env, Fixed(), jnp.int32(0), key, 30)
        return collector, steps

    together = jax.jit(jax.vmap(rollouts))(jnp.array([0.05, 0.9]))
    assert identical(jax.tree.map(lambda x: x[0], together), jax.jit(rollouts)(0.05))


@pytest.mark.parametrize(("length", "segment"), [(5, 5), (20, 20), (64, 16), (480, 20), (23, 12)])
def test_a_costly_reset_is_asked_about_between_segments(length, segment, accelerator):
    assert resets.segment(length) == segment
    assert waits(jax.make_jaxpr(lambda: collect(Dear(), length, num_envs=2))().jaxpr) == 2


@pytest.mark.parametrize("transform", [lambda f: f, jax.vmap], ids=["plain", "vmap"])
def test_only_our_own_loop_is_marked_to_be_kept(transform):
    def step(carry, x):
        return (jax.lax.fori_loop(0, 1, lambda _, y: jnp.sin(y) * x, carry[0]), carry[1]), x

    def ours(start):
        return draws.kept_scan(step, (start, 3 * start), jnp.ones(1))[0]

    lowered = jax.jit(transform(ours)).lower(jnp.ones(3))
    (marked,) = (line for line in lowered.as_text().splitlines() if draws._KEEP_LOOP in line)
    assert "stablehlo.while" in marked
    assert lowered.compile().as_text().count(" while(") == 1
    gradient = jax.jit(jax.grad(lambda x: transform(ours)(x)[0].sum())).lower(jnp.ones(3))
    marks = [line for line in gradient.as_text().splitlines() if draws._KEEP_LOOP in line]
    assert all("stablehlo.while" in line for line in marks)


@pytest.mark.full
def test_brax_trains_from_a_pool_with_two_waits_a_segment(accelerator):
    env = envs.make("brax/inverted_pendulum", backend="spring")
    assert list(waits_of_sweep(agents.PPO(), env).values()) == [2]
    assert (
        jaxrl.train(agents.PPO(entropy_coef=0), env, steps=100_000, num_evals=1).returns[-1] > 100
    )


def test_which_resets_count_as_costly():
    class Generated(Lottery):
        def reset(self, key):
            return jax.random.uniform(key, (256, 256)).mean(axis=0)[:2], ()

    class Declared(Generated):
        costly_reset = False

    cheap = [envs.make("CartPole-v1"), envs.make("Asterix-MinAtar"), Walk(), Declared()]
    assert not any(map(resets.is_costly, [*cheap, Generated(max_episode_steps=1)]))
    assert all(map(resets.is_costly, [Generated(), Dear(), envs.frame_stack(Dear(), 2)]))


@pytest.mark.parametrize("limit", [1, 50, 51, 170])
def test_evaluation_in_blocks_stops_at_the_limit(limit):
    def returns():
        env = Walk(max_episode_steps=limit)
        endless = jaxrl.evaluate(lambda obs: 0, probes.Constant(max_episode_steps=limit))
        return endless, jaxrl.evaluate(lambda obs: -obs, env)

    with platforms.tracing_for("gpu"):
        found = returns()
    assert (found[0] == limit).all()
    assert_close(found, returns())


def test_a_periodic_target_moves_only_when_due(accelerator):
    moved = [targets.follow(0.0, 1.0, 0.5, jaxrl.Clock(jnp.int32(i), 9), 3) for i in range(6)]
    assert moved == [0, 0, 0.5, 0, 0, 0.5]


@pytest.mark.parametrize("shape", [(64, 64), (4, 64), (64, 1), (3, 3, 4, 16)])
def test_batched_orthogonal_weights_are_the_cpus_with_no_loop_over_members(shape):
    def draw():
        return jax.jit(jax.vmap(lambda key: networks.orthogonal(2.0)(key, shape)))

    keys = jax.random.split(KEY, 7)
    with platforms.tracing_for("gpu"):
        weights = draw()(keys)
    assert_close(weights, draw()(keys), atol=1e-3)
    matrix = weights[0].reshape(-1, shape[-1])
    gram = matrix.T @ matrix if len(matrix) >= shape[-1] else matrix @ matrix.T
    assert_close(gram, 4 * np.eye(len(gram)))
    lowered = jax.export.export(draw(), platforms=["cuda"])(keys).mlir_module()
    assert "custom_call" not in lowered
