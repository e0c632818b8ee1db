"""What only a new process can show: imports, `setup`, and the scripts."""

import importlib.util
import re
import tomllib

import pytest
from helpers import ROOT

from jaxrl._utils.resources import cores

TINY_SWEEP = """
agent = jaxrl.agents.PPO(num_envs=2, rollout_length=4, num_minibatches=1, hidden_sizes=())
for _ in range(2):
    jaxrl.sweep(agent, jaxrl.envs.probes.Constant(), steps=8, seeds=2)
"""
several_cores = pytest.mark.skipif(cores() < 2, reason="needs two cores")


def test_importing_has_no_side_effects(python):
    code = """
import sys, jax
before = dict(jax.config.values)
import jaxrl, jaxrl.agents, jaxrl.envs, jaxrl._cli
assert before == {name: jax.config.values[name] for name in before}
late = {"gymnax", "brax", "mujoco", "matplotlib", "pandas", "h5py", "gymnasium", "orbax", "wandb"}
late |= {"triton", "jax_triton"}
assert not late & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # raises once a backend has started
"""
    done = python("-c", code)
    assert done.stdout == done.stderr == ""


def test_a_run_imports_only_what_it_uses(python):
    code = """
import gc, sys, jaxrl
agent = jaxrl.agents.SAC(hidden_sizes=(4,), warmup_steps=4, batch_size=4)
jaxrl.train(agent, jaxrl.envs.make("Pendulum-v1", max_episode_steps=5), steps=16)
assert "brax/hopper" in jaxrl.envs.names()
unused = {"distrax", "brax", "jaxrl._loading", "jaxrl._tuning", "jaxrl.agents.ppo"}
assert not unused & set(sys.modules), unused & set(sys.modules)
assert gc.isenabled() and not gc.get_freeze_count()
assert jaxrl.agents.ppo.Sample and jaxrl.agents.offline.cql.CQL is jaxrl.agents.CQL
for package in jaxrl, jaxrl.agents:
    assert set(package.__all__) <= set(dir(package)) and not hasattr(package, "absent")
names = jaxrl.envs.names()
import brax.envs
assert jaxrl.envs.names() == names
"""
    python("-c", code)


def test_the_users_garbage_collector_stays_as_it_was(python):
    code = """
import gc
gc.freeze()
frozen = gc.get_freeze_count()
import jaxrl
assert gc.isenabled() and frozen / 2 < gc.get_freeze_count() <= frozen
gc.disable()
jaxrl.envs.make("CartPole-v1")
assert not gc.isenabled()
"""
    python("-c", code)


def test_a_second_process_adds_nothing_to_a_cache_that_the_first_made(python, tmp_path):
    code = "import jax, jaxrl; jaxrl.setup(); jax.jit(lambda x: x + 1)(1)"
    found = []
    for _ in range(2):
        python("-c", code, JAX_COMPILATION_CACHE_DIR="new/cache")
        found.append(set((tmp_path / "new" / "cache").iterdir()))
    assert found[0] == found[1]


def test_gymnax_loads_its_plotting_libraries_only_to_draw(python):
    code = """
import sys, jax, jaxrl
env = jaxrl.envs.make("Pong-misc")
assert not {"matplotlib", "seaborn", "pandas"} & set(sys.modules)
figure = env.unwrapped.render(env.reset(jax.random.key(0))[1], env.params)
import matplotlib.pyplot
print(len(matplotlib.pyplot.get_fignums()))
"""
    assert python("-c", code, MPLBACKEND="agg").stdout.strip() == "1"


def test_dependencies_print_nothing_leave_nothing_and_leave_logging_alone(python, tmp_path):
    code = """
import logging, pathlib, numpy
from jaxrl import envs
from jaxrl._storage import checkpoints
envs.check(envs.make("brax/halfcheetah", backend="spring"))
envs.make("gymnasium/HalfCheetah-v5")
checkpoints.write(pathlib.Path("[1]/0"), checkpoints.Checkpoint({"a/__lock": numpy.ones(1)}, {}))
assert checkpoints.read(pathlib.Path("[1]/0")).arrays["a/__lock"] == 1
assert not logging.root.handlers
"""
    done = python("-c", code)
    assert done.stdout == done.stderr == ""
    assert [path.name for path in tmp_path.iterdir()] == ["[1]"]


def test_setup_keeps_the_users_settings(python, tmp_path):
    code = """
import jax, jaxrl
jaxrl.setup(matmul_precision="highest")
assert jax.config.jax_default_matmul_precision == "highest"
print(jax.device_count("cpu"), jax.config.jax_compilation_cache_dir)
"""
    usual = python("-c", code, cached=False)
    assert usual.stdout.split() == [str(cores()), str(tmp_path / "cache" / "jaxrl")]
    own = python("-c", code, JAX_NUM_CPU_DEVICES="5", JAX_COMPILATION_CACHE_DIR="mine")
    assert own.stdout.split() == ["5", "mine"]


def test_a_cut_off_entry_of_the_cache_is_replaced(python, tmp_path):
    code = "import jax, jaxrl; jaxrl.setup(); jax.jit(lambda x: x + 1)(1)"
    python("-c", code, cached=False)
    (entry,) = (tmp_path / "cache" / "jaxrl").glob("*-cache")
    entry.write_bytes(cut := entry.read_bytes()[:100])
    assert python("-c", code, cached=False).stderr == ""
    assert len(entry.read_bytes()) > len(cut)


@several_cores
def test_a_late_setup_still_caches_and_idle_cores_are_named_once(python, tmp_path):
    code = "import jax, jaxrl; jax.numpy.ones(2) + 1; jaxrl.setup()" + TINY_SWEEP
    warnings = python(
        "-W", "always::UserWarning", "-c", code, cached=False, JAX_PLATFORMS="cpu"
    ).stderr
    assert warnings.count("came after JAX had started") == 1
    assert warnings.count("cores idle") == 1
    assert list((tmp_path / "cache" / "jaxrl").glob("*advance*"))


def test_the_main_job_and_a_second_process_from_its_cache(python, tmp_path):
    command = ["-m", "jaxrl", "train", "ppo", "CartPole-v1", "--seeds", "3", "--plot", "curve.png"]
    done = python(*command, "--steps", "5k", cached=False)
    assert re.search(r"compiling.*training 100%", done.stderr, re.S)
    assert "Warning" not in done.stderr
    assert len(re.findall(r"seed \d +\d+\.\d\d", done.stdout)) == 3
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")

    cached = set((tmp_path / "cache" / "jaxrl").iterdir())
    python(*command, "--steps", "9k", "--learning-rate", "1e-4", cached=False)
    assert set((tmp_path / "cache" / "jaxrl").iterdir()) == cached


def test_vmap_over_32_keys_and_rates_does_not_deadlock(python):
    code = """
import jax, jax.numpy as jnp, jaxrl
train = jaxrl.make_train(jaxrl.envs.make("CartPole-v1"), steps=2048, num_evals=1)
agent = jaxrl.agents.PPO(hidden_sizes=(64, 64, 64))
returns = jax.jit(jax.vmap(lambda lr, key: train(agent.replace(learning_rate=lr), key).returns))
result = returns(jnp.logspace(-4, -2, 32), jax.random.split(jax.random.key(0), 32))
print(result.shape, len(jnp.unique(result)) > 16)
"""
    assert python("-c", code, XLA_FLAGS="").stdout.strip() == "(32, 1) True"


@pytest.mark.full
@pytest.mark.parametrize(
    ("discrete", "box"),
    [
        ("PPO()", "PPO()"),
        ("DQN(prioritized=True)", "TD3()"),
        ("PQN()", "SAC(num_critics=3)"),
        ("IQL()", "CQL(batch_size=8, target_gap=1)"),
        ("BC()", "TD3BC()"),
        ("RecurrentPPO(memory='s5')", "GRPO(num_envs=4, group_size=2)"),
    ],
)
def test_training_works_with_x64_on(python, discrete, box):
    code = f"""
import jaxrl
for agent, name in (jaxrl.agents.{discrete}, "CartPole-v1"), (jaxrl.agents.{box}, "Pendulum-v1"):
    env, offline = jaxrl.envs.make(name), isinstance(agent.source(), jaxrl.sources.Offline)
    data = jaxrl.data.collect("random", env, steps=500) if offline else None
    jaxrl.train(agent, env, data=data, steps=2048, num_evals=2, out=name)
    print(jaxrl.load(name).returns.shape)
"""
    done = python("-c", code, JAX_ENABLE_X64="1")
    assert (done.stdout.split(), done.stderr) == (["(2,)"] * 2, "")


@pytest.mark.release
@pytest.mark.parametrize(
    ("script", "floor"),
    [
        ("ppo.py", 300),
        ("own_loop.py", 300),
        ("dqn.py", 300),
        ("sac.py", -300),
        ("offline.py", -300),
        ("meta_objective.py", 40),
        ("recurrent.py", 150),
        ("exploration.py", 0.9),
        ("offline_to_online.py", -300),
        ("multi_agent.py", -50),
        ("safe_rl.py", 300),
        ("imitation.py", -300),
        ("tree_search.py", 0.7),
    ],
)
def test_the_scripts_learn(python, script, floor):
    if script == "multi_agent.py" and not importlib.util.find_spec("jaxmarl"):
        pytest.skip("needs the extra jaxmarl")
    last_line = python(ROOT / "scripts" / script).stdout.splitlines()[-1]
    assert float(re.search(r"return:? (-?[\d.]+)", last_line)[1]) > floor


def test_every_package_is_shipped():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = [
        ".".join(path.parent.relative_to(ROOT).parts)
        for top in ("jaxrl", "agents", "envs")
        for path in (ROOT / top).rglob("__init__.py")
    ]
    assert set(listed) == {name if name.startswith("jaxrl") else f"jaxrl.{name}" for name in found}
