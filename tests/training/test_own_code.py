"""The user's own agents and envs on the command line, and folders that name them."""

import json
import shlex
import sys
from pathlib import Path

import pytest
from helpers import identical

import jaxrl
from jaxrl import ConfigError, agents, envs
from jaxrl._cli import importing, main, names
from jaxrl._describe.description import describe
from jaxrl._loading import lent, objects
from jaxrl._loop import warm_start

CODE = """from __future__ import annotations

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp

import jaxrl
from jaxrl import agents, envs, sources

Path("imported").touch()


@dataclasses.dataclass(frozen=True)
class Shape:
    size: int = 1


class Walk(jaxrl.Env):
    speed: float = 0.2
    shape: Shape = jaxrl.field(default=Shape(), static=True)
    cost: object = jaxrl.field(default=jnp.abs, static=True)
    max_episode_steps = 4
    observation_space = jaxrl.Box(shape=(1,))
    action_space = jaxrl.Discrete(2)

    def reset(self, key):
        return jnp.ones(1), jnp.ones(1)

    def step(self, key, x, action):
        x = x + self.speed * (2 * action - 1)
        return x, x, -self.cost(x[0]), False, False


class Drift(jaxrl.Agent):
    rate: float = jaxrl.field(default=0.1, help="How fast it drifts.")
    width: int = jaxrl.field(default=2, static=True)
    scales: tuple[float, ...] = (1.0,)
    seed: int = 0

    def source(self):
        return sources.Rollouts(num_envs=2, rollout_length=4)

    def init(self, key, spec):
        return {"params": jax.random.normal(key, (self.width,))}

    def act(self, state, memory, obs, key):
        return jnp.full(len(obs), state["params"].sum() > 0, jnp.int32), memory, ()

    def update(self, state, batch, key, clock):
        return {"params": state["params"] + self.rate * batch.reward.mean()}, {}


class Wide(agents.PPO):
    hidden_sizes = (8,)


def costly(weight=1.0):
    return Walk(cost=lambda x: weight * jnp.abs(x))


def broken():
    return 1 / 0


fast = Walk(speed=0.5)
tuned = agents.PPO(learning_rate=0.123)

if __name__ == "__main__":
    jaxrl.train(Drift(rate=0.3), Walk(speed=0.4), steps=16, num_evals=1, out="script")
"""
BRIEF = "--num-evals 1 --eval-episodes 2 --no-progress --no-tensorboard"


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.setattr(jaxrl, "setup", lambda **_: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(CODE)
    yield
    forget(tmp_path)


def forget(folder):
    """As in a new process."""
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(folder)):
            del sys.modules[name]
    importing._homes.clear()
    importing._imported.cache_clear()
    Path("imported").unlink(missing_ok=True)


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def run(command):
    return main(shlex.split(command))


@pytest.fixture
def called(monkeypatch):
    """The keywords with which a command calls a function of jaxrl's."""

    def call(command, function=None):
        calls = []

        def record(*_, **options):
            calls.append(options)
            raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(jaxrl, function or command.split()[0], record)
            assert run(command) == 130
        return calls[0]

    return call


def test_fields_are_flags(called, capsys):
    flags = "--rate 0.5 --width 3 --scales 1.5 2 --agent-seed 7 --seed 1 --env-params speed=0.3"
    found = called(f"train --steps 8 mine.py:Drift mine:Walk {flags}")
    agent = found["agent"]
    assert (agent.rate, agent.width, agent.scales, agent.seed) == (0.5, 3, (1.5, 2), 7)
    assert (found["seed"], found["env"].speed) == (1, 0.3)
    with pytest.raises(SystemExit):
        run("train mine.py:Drift --help")
    assert "How fast it drifts. (default: 0.1)" in capsys.readouterr().out


def test_a_subclass_has_the_preset_and_an_instance_stays(called):
    base, steps = agents.preset("ppo", "Pendulum-v1")
    found = called("train mine.py:Wide Pendulum-v1")
    assert vars(found["agent"]) == vars(base.replace(hidden_sizes=(8,)))
    assert agents.preset(type(found["agent"]), "Pendulum-v1") == (found["agent"], steps)
    found = called("train mine.py:tuned Pendulum-v1 --epochs 1")
    assert (found["agent"], found["steps"]) == (agents.PPO(learning_rate=0.123, epochs=1), steps)


def test_a_missing_preset_is_told_once(called, capsys):
    called("sweep ppo,mine.py:Wide mine.py:Walk")
    assert capsys.readouterr().err.count("has no preset") == 1


def test_parameters_reach_a_function_its_env_and_wrappers():
    env = names.env("mine.py:costly", {"weight": 3.0, "speed": 0.7, "frame_stack": 2})
    assert (env.env.cost(-1.0), env.env.speed, env.observation_space.shape) == (3, 0.7, (2,))
    assert names.env("mine.py:fast", {"max_episode_steps": 9}).speed == 0.5


def test_paths_in_toml_are_relative_to_it(called):
    write("a, b.c/it.v2.py", CODE)
    toml = """agent = ["ppo", "it.v2.py:Wide"]
[grid]
env = ["it.v2.py:Walk", "../mine.py:fast", "CartPole-v1"]"""
    write("a, b.c/job.toml", toml)
    configs = called("sweep 'a, b.c/job.toml'")["configs"]
    assert [type(each["agent"]).__name__ for each in configs] == ["PPO"] * 3 + ["Wide"] * 3
    assert [getattr(each["env"], "speed", None) for each in configs[:3]] == [0.2, 0.5, None]


def test_files_of_one_name_get_their_own_siblings():
    for folder, rate in ("a", 0.1), ("b", 0.2):
        write(f"{folder}/rates.py", f"RATE = {rate}")
        text = "import jaxrl, rates\nagent = jaxrl.agents.PPO(learning_rate=rates.RATE)"
        write(f"{folder}/agent.py", text)
    found = [names.agent(f"{folder}/agent.py:agent").learning_rate for folder in "aba"]
    assert found == [0.1, 0.2, 0.1]


@pytest.mark.parametrize("stem", ["optax", "colorsys", "jaxrl", "__main__"])
def test_a_file_named_like_a_module_does_not_hide_it(stem):
    write(f"own/{stem}.py", f"{CODE}\nimport {stem}\nhome = str(vars({stem}).get('__file__'))")
    assert names.agent(f"own/{stem}.py:Drift").__name__ == "Drift"
    assert str(Path.cwd()) not in importing.find(f"own/{stem}.py:home")


def test_an_installed_module_comes_before_one_in_the_working_folder(tmp_path):
    write("site/mine.py", "from jaxrl.agents import PPO as Drift")
    sys.path.append(str(tmp_path / "site"))
    assert names.agent("mine:Drift") is agents.PPO
    assert not Path("imported").exists()


def test_a_file_in_a_package_is_that_module():
    write("lab/__init__.py", "")
    write("lab/base.py", CODE)
    write("lab/agent.py", "from .base import Drift")
    assert names.agent("lab/agent.py:Drift") is names.agent("lab.base:Drift")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train mien.py:Drift", "Unknown file 'mien.py'. Did you mean 'mine.py'"),
        ("train no/mine.py:Drift", "there is no .py file in"),
        ("train ./mine:Drift", "needs its .py: ./mine.py:Drift"),
        ("train ppo own/mine:Walk", "needs its .py: own/mine.py:Walk"),
        ("train ppo arm.xml", "envs.from_mjcf('arm.xml', reward=...)"),
        ("train mine.py:Drfit", "Did you mean 'Drift'"),
        ("train mine.py", "Write mine.py:Name, with one of: Shape, Walk, Drift"),
        ("train mine.py:Walk", "is the class Walk, which is no Agent"),
        ("train pppo mine.py:Walk", "Did you mean 'ppo'"),
        ("train ppo mine.py:Wide", "which is no Env"),
        ("train mine.py:costly", "mine.py:costly returns Walk("),
        ("train ppo mine.py:broken", "mine.py, line 64: ZeroDivisionError"),
        ("train ppo mine.py:Walk --env-params sped=1", "Did you mean 'speed'"),
        ("train nowhere.at.all:Drift", "No module named 'nowhere'"),
        ("train raises.py:A", "raises.py, line 2: KeyError"),
        ("train typo.py:A", "typo.py, line 1: SyntaxError"),
        ("train exits.py:A", "exits.py, line 1: SystemExit"),
        ("train mine.py:Drift mine.py:Walk", "Give --steps"),
        ("sweep ppo,mine.py:Drift mine.py:Walk", "Give --steps"),
        ("train mine.py:tuned mine.py:Walk --preset mujoco", "--preset needs"),
        ("sweep mine.py:Drift mine.py:Walk --rate 1 --grid rate=2", "both set and varied"),
        ("train ppo CartPole-v1 --shard 0/2", "needs --seeds"),
        ("train ppo mine.py:Walk --init nowhere", "does not exist"),
    ],
)
def test_a_bad_name_is_refused_first(command, message, capsys, no_compiling):
    write("raises.py", "import os\nos.environ['no such thing']")
    write("typo.py", "def (")
    write("exits.py", "raise SystemExit(3)")
    with no_compiling():
        assert run(f"{command} --out run") == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not Path("run").exists()


def test_flags_are_passed_on_only_if_given(called):
    flags = "--debug --diagnostics --profile p --shard 1/4"
    given = {"debug": True, "diagnostics": True, "profile": Path("p"), "shard": "1/4"}
    toml = 'agent = "ppo"\nenv = "CartPole-v1"\ndebug = true\ndiagnostics = true\n'
    write("job.toml", toml + 'profile = "p"\nshard = "1/4"')
    assert given.items() <= called(f"train ppo CartPole-v1 --seeds 4 {flags}", "sweep").items()
    assert given.items() <= called("sweep job.toml").items()
    assert not given.keys() & called("sweep ppo CartPole-v1").keys()
    assert not {"seeds", "grid", "debug", "profile"} & called("resume a").keys()
    found = called("resume a --seeds 5 --grid gamma=0.9,0.5 --debug")
    assert (found["seeds"], found["grid"], found["debug"]) == (5, {"gamma": [0.9, 0.5]}, True)


def test_a_run_opens_only_with_what_is_named_and_needs_no_flag_again(tmp_path, capsys):
    flags = "--rate 0.5 --width 3 --env-params weight=3 speed=0.3 frame_stack=2"
    for out, steps in ("half", 16), ("whole", 32):
        assert (
            run(f"train mine.py:Drift mine.py:costly {flags} --steps {steps} --out {out} {BRIEF}")
            == 0
        )
    forget(tmp_path)
    capsys.readouterr()
    for command in "resume half", "eval half", "export half p.npz":
        assert run(command) == 2
        advice = f"jaxrl {command} --agent FILE.py:Drift --env FILE.py:Walk\n"
        assert capsys.readouterr().err.endswith(advice)
    assert not Path("imported").exists()
    assert run("resume half --agent mine.py:Drift --env mine.py:Walk") == 2
    assert "mine.py:Walk lacks your own <lambda>" in capsys.readouterr().err

    own = "--agent mine:Drift --env mine.py:costly"
    assert run(f"resume half --steps 32 {own} --no-progress") == 0
    assert "jaxrl:" not in capsys.readouterr().err
    records = [json.loads(Path(out, "run.json").read_text()) for out in ("half", "whole")]
    assert records[0]["env"] == records[1]["env"]
    policies = []
    for out in "half", "whole":
        assert run(f"export {out} {out}.npz {own}") == 0
        policies.append(jaxrl.load_policy(f"{out}.npz", agent=names.agent("mine:Drift")(width=3)))
    assert identical(*policies)
    assert policies[0].agent.rate == 0.5

    assert run(f"eval half {own} --episodes 2") == 0
    assert capsys.readouterr().out.split()[-1] in ("-21.00", "-4.20")  # 3 x the distances
    forget(tmp_path)
    assert run("eval half.npz --env CartPole-v1") == 2
    assert "--agent FILE.py:Drift" in capsys.readouterr().err
    with pytest.raises(ConfigError, match="Pass it back"):
        jaxrl.load_policy("half.npz")
    assert not Path("imported").exists()


@pytest.mark.full
def test_a_script_and_both_forms_store_one_description(python):
    python("mine.py")
    record = json.loads(Path("script/run.json").read_text())
    for place in "mine.py", "mine":
        assert describe(names.env(f"{place}:Walk", {"speed": 0.4})) == record["env"]
    own = "--agent", "mine.py:Drift", "--env", "mine:fast"
    assert "jaxrl:" not in python("-m", "jaxrl", "resume", "script", "--steps", 32, *own).stderr
    later = json.loads(Path("script/run.json").read_text())
    assert (later["agent"], later["env"]) == (record["agent"], record["env"])
    assert later["ends"] == [32]


@pytest.mark.full
def test_a_sweep_a_search_and_a_data_set(tmp_path, capsys):
    both = "mine.py:Drift,mine.py:Wide mine.py:Walk,mine.py:costly"
    assert run(f"sweep {both} --steps 1024 --grid env.speed=0.1 --out s {BRIEF}") == 0
    space = "--space rate=0:1 --trials 2 --test-seeds 2"
    assert run(f"tune mine.py:Drift mine.py:fast --width 3 --steps 16 {space} --out t {BRIEF}") == 0
    forget(tmp_path)
    capsys.readouterr()
    assert run("resume s --agent mine.py:Wide") == 2
    assert "--agent FILE.py:Drift,mine.py:Wide --env FILE.py:Walk\n" in capsys.readouterr().err
    assert run("resume s --steps 2048 --agent {} --env {}".format(*both.split())) == 0
    assert run("plot s t") == 0
    own = "--agent mine.py:Drift --env mine.py:Walk"
    assert run(f"resume t {own}") == 0
    assert run(f"eval t {own},CartPole-v1") == 2
    assert run(f"eval t {own},mine.py:costly --episodes 2") == 0
    assert run(f"train mine.py:Drift mine.py:costly --width 3 --steps 8 --init t {BRIEF}") == 0
    assert run("data collect t mine.py:Walk --agent mine.py:Drift --steps 8 --out a.h5") == 0
    assert run("data collect mine:Drift mine:Walk --train-steps 8 --steps 8 --out b.h5") == 0
    assert len(jaxrl.data.load("a.h5")) == len(jaxrl.data.load("b.h5")) == 8


@pytest.mark.full
def test_two_classes_that_a_folder_cannot_tell_apart_are_not_guessed(capsys):
    write("other.py", CODE)
    both = "mine.py:Drift,other.py:Drift"
    assert run(f"sweep {both} mine.py:Walk --steps 8 --out s {BRIEF}") == 0
    assert run(f"resume s --agent {both} --env mine.py:Walk") == 2
    assert "cannot tell apart" in capsys.readouterr().err


def test_two_functions_that_a_folder_cannot_tell_apart_are_not_guessed():
    text = "from mine import Walk\na = Walk(cost=lambda x: x.qpos)\nb = Walk(cost=lambda x: x.qvel)"
    write("robots.py", text)
    both = {name: names.env(f"robots.py:{name}", {}) for name in "ab"}
    with lent.lending(both), pytest.raises(ConfigError, match="cannot tell apart"):
        objects.rebuilt(describe(both["b"]))


ROBOT = """from pathlib import Path
from jaxrl import envs

Path("puck.xml").write_text(
    '<mujoco><worldbody><body><joint name="x" type="slide" axis="1 0 0"/><geom size=".1"/></body>'
    '</worldbody><actuator><motor joint="x" ctrlrange="-1 1"/></actuator></mujoco>'
)

def puck(weight=1.0):
    return envs.from_mjcf("puck.xml", reward=lambda data, _: weight, max_episode_steps=2)
"""


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("wrappers", [{}, {"randomize": {"gravity": (1, 2)}, "frame_stack": 2}])
def test_a_robot_gets_its_stored_values_and_keywords(wrappers):
    write("robot.py", ROBOT)
    params = {"weight": 3.0, "mass_scale": 2.0, "substeps": 2}
    stored = describe(names.env("robot.py:puck", params | wrappers))
    axis = {"list": [{"dict": {"env": stored}}]}
    with lent.lending({"puck": names.maker("robot.py:puck", jaxrl.Env)}):
        assert describe(objects.reopen("configs", axis, None, "a")) == axis


@pytest.mark.full
def test_every_command_opens_a_robots_sweep(capsys):
    write("robot.py", ROBOT)
    train = f"ppo robot.py:puck --num-envs 2 --rollout-length 4 --num-minibatches 1 {BRIEF}"
    grid = "--env-params weight=3 --grid env.mass_scale=1,2"
    assert run(f"sweep {train} --steps 8 {grid} --out s") == 0
    capsys.readouterr()
    assert run("eval s") == 2
    assert "--env FILE.py:NAME" in capsys.readouterr().err
    assert run("eval s --env robot.py:puck --episodes 2") == 0
    assert capsys.readouterr().out.split()[-1] == "6.00"
    assert run("export s p.npz --env robot.py:puck") == 0
    assert run("resume s --steps 16 --env robot.py:puck") == 0
    assert "jaxrl:" not in capsys.readouterr().err
    assert run(f"train {train} --steps 8 --env-params weight=3 --init s") == 0


@pytest.mark.filterwarnings("always:This is the best")
def test_a_shard_is_not_taken_for_its_sweep(capsys):
    both = "mine.py:Drift mine.py:Walk --steps 8"
    own = "--agent mine.py:Drift --env mine.py:Walk"
    assert run(f"train {both} --seeds 4 --shard 1/2 --out study/1 {BRIEF}") == 0
    printed = capsys.readouterr().out
    assert "shard 1/2" in printed
    assert [f"seed {seed}" in printed for seed in range(4)] == [False, False, True, True]
    for command in f"eval study/1 {own} --episodes 2", f"export study/1 p.npz {own}":
        assert run(command) == 0
        assert "best of shard 1/2 only" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="best of shard 1/2 only"):
        warm_start.opened("study/1")
    for command in "eval", "resume", f"train {both} --init":
        assert run(f"{command} study") == 2
        assert "study/1. Name one. `jaxrl table study`" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*has failed")
def test_a_failure_reaches_the_exit_status_and_init():
    write("bad.py", "import mine\nwalk = mine.Walk(cost=lambda x: 1e9 * x)")
    both = f"mine.py:Drift bad.py:walk --steps 16 {BRIEF}"
    assert run(f"sweep {both} --grid rate=0,1e38") == 0
    assert run(f"sweep {both} --rate 1e38 --grid env.speed=0,0.1 --out all") == 1
    with pytest.raises(ConfigError, match="Every member of all has failed"):
        warm_start.opened("all")
    assert run(f"train {both} --rate 1e38 --out one") == 1
    agent = names.agent("mine.py:Drift")()
    loaded = jaxrl.load("one", agent=agent, env=names.env("bad.py:walk", {}))
    for init in "one", loaded:
        with pytest.warns(UserWarning, match="weights are untrained: its run failed"):
            warm_start.weights_of(warm_start.opened(init), agent)


REGISTERS = """from pathlib import Path
import gymnasium
Path("imported").touch()
gymnasium.register("{}", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=5)
"""


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:.*Overriding environment")
def test_a_gymnasium_id_with_a_module_is_named_again(tmp_path, capsys):
    write("poles.py", REGISTERS.format("Poles-v0"))
    sys.path.append(str(tmp_path))
    name = "gymnasium/poles:Poles-v0"
    flags = f"--steps 8 --env-params max_episode_steps=3 --out a {BRIEF}"
    assert run(f"train mine.py:Drift {name} {flags}") == 0
    forget(tmp_path)
    assert run("eval a") == 2
    assert f"--env {name}" in capsys.readouterr().err
    assert not Path("imported").exists()
    assert run(f"eval a --agent mine.py:Drift --env {name} --episodes 2") == 0
    assert capsys.readouterr().out.split()[-1] == "3.00"


def fields(**static):
    return {"traced": {}, "static": static}


@pytest.mark.parametrize(
    ("key", "node"),
    [
        ("env", {"env": "gymnasium/mine:Walk-v0", **fields()}),
        ("env", {"env": "gymnasium/Old-v0", **fields(env_id="mine:Walk-v0")}),
        ("env", {"env": "mine.py:Walk", **fields()}),
        ("env", {"type": "FrameStack", **fields(env={"env": "gymnasium/mine:A", **fields()})}),
        ("eval_env", {"dict": {"test": {"env": "gymnasium/mine:Walk-v0", **fields()}}}),
        ("configs", {"list": [{"dict": {"env": {"env": "gymnasium/mine:A", **fields()}}}]}),
        ("configs", {"list": [{"dict": {"agent": "mine.py:Drift"}}]}),
        ("agent", {"type": "mine:Drift", **fields()}),
        ("agent", {"type": "PPO", **fields(optimizer="mine:Drift")}),
    ],
)
def test_no_description_imports_anything(key, node, tmp_path, monkeypatch):
    import gymnasium

    # As Shimmy's GymV26Environment-v0 does, it passes an id on.
    old = gymnasium.envs.registration.EnvSpec("Old-v0", lambda env_id: gymnasium.make(env_id))
    monkeypatch.setitem(gymnasium.registry, "Old-v0", old)
    sys.path.append(str(tmp_path))
    record = {
        "format": "jaxrl.run",
        "version": 3,
        "kind": "sweep" if key == "configs" else "run",
        "agent": describe(agents.PPO()),
        "env": describe(envs.probes.Match()),
        **dict.fromkeys(["eval_env", "configs", "data", "max_memory", "checkpoint_every", "init"]),
        **dict.fromkeys(["num_evals", "num_logs", "eval_episodes", "replicas"], 1),
        **{"seeds": [0], "steps": 4096, "later_steps": [], "ends": [4096], "reading": 2},
        "starts": [{"versions": {}}],
    }
    write("theirs/run.json", json.dumps(record | {key: node}))
    for command in (
        "resume",
        "eval",
        "eval --env gymnasium/Old-v0",
        "plot",
        "train ppo CartPole-v1 --init",
    ):
        assert run(f"{command} theirs") == 2
    assert not Path("imported").exists()
