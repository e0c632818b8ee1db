"""`from_mjcf`, against plain MuJoCo."""

import importlib.resources
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import play_in_mujoco
import pytest
from helpers import Fixed, as_on_an_accelerator, collect, same_result, small, stop_at

import jaxrl
from jaxrl import Box, ConfigError, agents, envs
from jaxrl._describe.description import describe, edits

KEY = jax.random.key(0)
PUCK = """<mujoco><option timestep="0.25"/><worldbody><body>
  <joint name="x" type="slide" axis="1 0 0"/><geom size=".1" mass="1"/><site name="s"/>
</body></worldbody><actuator><motor joint="x" ctrlrange="2 6"/></actuator></mujoco>"""
# A bit of all that a parameter scales, with a foot on the ground, a tendon at its limit, and a
# saturated motor.
EVERYTHING = """<mujoco><option timestep="0.004"/>
<worldbody>
  <geom type="plane" size="0 0 1" friction=".3"/>
  <body mocap="true"/>
  <body pos="0 0 .099"><freejoint/><geom size=".1" friction=".3"/><site name="imu"/>
    <body pos="0 0 .2">
      <joint name="hinge" axis="0 1 0" damping=".3" frictionloss=".2" armature=".01"/>
      <geom size=".05" pos=".1 0 0" contype="0" conaffinity="0"/>
      <body pos="0 0 .2">
        <joint type="ball" damping=".1"/><geom size=".05" contype="0" conaffinity="0"/>
      </body>
    </body>
  </body>
</worldbody>
<tendon><fixed name="t" range="-.1 .1" damping=".2"><joint joint="hinge" coef="1"/></fixed></tendon>
<actuator>
  <position joint="hinge" kp="3" kv=".1" ctrlrange="-1 .5"/>
  <motor joint="hinge" forcerange="-.5 .5"/>
  <muscle joint="hinge" lengthrange="-1 1" ctrlrange="0 1"/>
</actuator>
<sensor><accelerometer site="imu"/><gyro site="imu"/></sensor>
<keyframe><key name="skid" qpos="0 0 .099 1 0 0 0 .12 1 0 0 0" qvel="1 0 0 0 0 0 1 1 2 3" act=".2"
  ctrl=".1 0 0" mpos="1 2 3"/></keyframe>
</mujoco>"""
ARM = """<mujoco><option timestep="0.01" integrator="implicitfast"/>
<default><geom type="capsule" size=".02" contype="0"/><joint damping=".3" armature=".01"/></default>
<worldbody><site name="goal" pos=".2 .2 .1"/><body>
  <joint name="a" axis="0 0 1"/><joint name="b" axis="0 1 0"/><geom fromto="0 0 0 .25 0 0"/>
  <body pos=".25 0 0">
    <joint name="c" axis="0 0 1"/><geom fromto="0 0 0 .2 0 0"/><site name="tip" pos=".2 0 0"/>
  </body>
</body></worldbody>
<actuator>
  <position joint="a" kp="3" ctrlrange="-2 3"/><position joint="b" kp="5" ctrlrange="-1.5 1"/>
  <motor joint="c"/>
</actuator>
<sensor>
  <framepos objtype="site" objname="tip" reftype="site" refname="goal"/>
  <velocimeter site="tip"/><jointpos joint="c"/>
</sensor></mujoco>"""


def speed(data, action):
    return data.qvel[0]


@pytest.fixture
def robot(tmp_path):
    def make(text=PUCK, **options):
        (tmp_path / "robot.xml").write_text(text)
        return envs.from_mjcf(tmp_path / "robot.xml", **{"reward": speed} | options)

    return make


def readings(data):
    names = "qpos", "qvel", "xpos", "sensordata", "actuator_force"
    return {name: getattr(data, name).ravel() for name in names}


@jax.jit
def two_steps(env, action):
    def step(state, _):
        obs, state, *_ = env.step(KEY, state, action)
        return state, obs

    return jax.lax.scan(step, env.reset(KEY)[1], length=2)[1]


NOMINAL = {
    "gravity": 9.81,
    "mass_scale": 1.0,
    "friction_scale": 1.0,
    "motor_scale": 1.0,
    "damping_scale": 1.0,
    "frictionloss_scale": 1.0,
}


def in_mujoco(parameters, action):
    model = mujoco.MjModel.from_xml_string(EVERYTHING)
    model.opt.gravity[2] = -parameters["gravity"]
    for array in model.body_mass, model.body_inertia, model.dof_armature:
        array *= parameters["mass_scale"]
    for array in model.dof_damping, model.tendon_damping:
        array *= parameters["damping_scale"]
    for array in model.actuator_gainprm, model.actuator_biasprm:
        array[:2] *= parameters["motor_scale"]
        array[2, 3] *= parameters["motor_scale"]
    model.actuator_forcerange *= parameters["motor_scale"]
    model.geom_friction *= parameters["friction_scale"]
    model.dof_frictionloss *= parameters["frictionloss_scale"]
    data = mujoco.MjData(model)
    mujoco.mj_setConst(model, data)
    mujoco.mj_resetDataKeyframe(model, data, 0)
    data.ctrl = action
    for _ in range(2):
        mujoco.mj_step(model, data, nstep=3)
        mujoco.mj_forward(model, data)
    return readings(data)


def test_every_parameter_gives_mujocos_own_physics_from_one_program(robot):
    env = robot(EVERYTHING, observe=readings, substeps=3, keyframe="skid", reset_noise=0)
    action = np.float32([0.4, 2, 0.7])
    nominal = in_mujoco(NOMINAL, action)
    before = two_steps._cache_size()
    least = {"gravity": 0.0, "motor_scale": 0.0, "friction_scale": 0.01, "frictionloss_scale": 1e-6}
    for changed in [{}, least, *({name: 1.7 * value} for name, value in NOMINAL.items())]:
        expected = in_mujoco(NOMINAL | changed, action)
        found = two_steps(env.replace(**NOMINAL | changed), action)
        for name, values in expected.items():
            tolerance = 2e-3 if name == "sensordata" else 5e-5
            np.testing.assert_allclose(found[name][-1], values, atol=tolerance, err_msg=changed)
        assert not changed or abs(expected["qvel"] - nominal["qvel"]).max() > 2e-3
    assert two_steps._cache_size() == before + 1


def test_actions_are_controls_and_the_state_is_small(robot):
    env = robot(EVERYTHING)
    assert env.action_space == Box([-1, -np.inf, 0], [0.5, np.inf, 1])
    assert env.observation_space == Box(shape=(12 + 10,))
    assert sum(x.size for x in jax.tree.leaves(jax.eval_shape(env.reset, KEY)[1])) < 60


def test_starts_differ_and_their_quaternions_have_length_one(robot):
    geom = '<geom size="1" contype="0" conaffinity="0"/>'
    bodies = f'<body><freejoint/>{geom}<body><joint type="ball"/>{geom}</body></body>'
    env = robot(PUCK.replace("<worldbody>", f"<worldbody>{bodies}"), reset_noise=0.3)
    starts = jax.jit(jax.vmap(lambda key: env.reset(key)[0]))(jax.random.split(KEY, 100))
    starts = np.asarray(starts)
    assert all(len(set(column)) > 95 for column in starts.T)
    assert 0.28 < abs(starts[:, 11:]).max() <= 0.3
    for quaternion in starts[:, 3:7], starts[:, 7:11]:
        assert np.linalg.norm(quaternion, axis=1) == pytest.approx(1, abs=1e-6)


def test_the_limit_truncates_with_the_final_observation_and_forces_are_in_range(robot):
    sensors = '<sensor><accelerometer site="s"/></sensor></mujoco>'
    env = robot(
        PUCK.replace("</mujoco>", sensors),
        observe=lambda data: 4 * data.time[None],
        reward=lambda data, action: data.sensordata[0] + 10 * action[0],
        max_episode_steps=3,
    )
    rollout, _ = collect(env, 4, agent=Fixed(action=0.5))
    assert rollout.obs.ravel().tolist() == [0, 1, 2, 0]
    assert rollout.next_obs.ravel().tolist() == [1, 2, 3, 1]
    assert rollout.truncated.ravel().tolist() == [False, False, True, False]
    assert not rollout.terminated.any()
    assert rollout.reward == pytest.approx(55)


def test_a_simulation_that_diverges_ends_and_its_values_reach_no_agent(robot):
    stiff = PUCK.replace('axis="1 0 0"', 'axis="1 0 0" stiffness="200"')
    rollout, metrics = collect(robot(stiff), 12)
    assert 2 <= rollout.terminated.sum() <= 4
    assert metrics["non_finite_obs"].total == rollout.terminated.sum()
    assert abs(rollout.next_obs).max() < 400
    assert not rollout.reward[rollout.terminated].any()


def with_options(text):
    return PUCK.replace('timestep="0.25"', text)


BAD_FILES = {
    "cannot load": "<mujoco><worldbody>",
    "unrecognized attribute": with_options('colour="red"'),
    "leg.xml": '<mujoco><include file="leg.xml"/></mujoco>',
    "leg.stl": '<mujoco><asset><mesh file="leg.stl"/></asset></mujoco>',
    "no actuators": "<mujoco/>",
    "MJX lacks: .*PGS": with_options('solver="PGS"'),
    "MJX lacks: noslip": with_options('noslip_iterations="3"'),
    "MJX lacks: .*delay": PUCK.replace("<motor", '<motor nsample="2" delay=".25"'),
    "MJX lacks: damping on": PUCK.replace("<motor", '<motor damping="1"'),
    "MJX lacks: .*collisions": PUCK.replace("<geom", '<geom type="box"')
    .replace('size=".1"', 'size="1 1 1"')
    .replace("<worldbody>", '<worldbody><geom type="cylinder" size="1 1"/>'),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_refused_before_compiling(message, robot, no_compiling):
    with no_compiling(), pytest.raises(ConfigError, match=f"(?s){message}"):
        robot(BAD_FILES[message])


def test_what_is_no_file_is_refused(tmp_path):
    for path in tmp_path, tmp_path / "missing.xml", PUCK, None:
        with pytest.raises(ConfigError, match=r"path|too long"):
            envs.from_mjcf(path, reward=speed)


BAD_OPTIONS = {
    r"reward\(data, action\) returned shape \(1,\)": {"reward": lambda data, action: action},
    "returned a NoneType": {"reward": lambda data, action: None},
    r"reward\(data, action\) cannot be traced": {"reward": lambda data: 0},
    "cannot be traced: TracerBool": {"terminated": lambda data: data.time > 1 or data.time < 0},
    r"terminated\(data\) returned shape \(1,\)": {"terminated": lambda data: data.qpos > 1},
    r"observe\(data\) returned shape \(2, 3\)": {"observe": lambda data: {"x": data.xpos}},
    r"observe\(data\) returned shape \(0,\)": {"observe": lambda data: data.sensordata},
    "past the end.*index 2": {"reward": lambda data, action: jnp.abs(data.xpos[2, 0])},
    "returned a list": {"observe": lambda data: [data.qpos, data.qvel]},
    "Unknown keyframe 'home'": {"keyframe": "home"},
    "Unknown camera": {"camera": "side"},
    "friction_scale=0.0 must be 0.01": {"friction_scale": 0},
    "substeps=0": {"substeps": 0},
    "Did you mean 'mass_scale'": {"mass": 2},
}


@pytest.mark.parametrize("message", BAD_OPTIONS)
def test_a_bad_function_or_keyword_is_refused(message, robot):
    with pytest.raises(ConfigError, match=message):
        robot(**BAD_OPTIONS[message])


def test_a_description_follows_included_files_meshes_and_functions_but_no_path(tmp_path):
    folder = tmp_path / "a"
    (folder / "parts").mkdir(parents=True)
    scene = '<compiler meshdir="parts"/><asset><mesh file="m.obj"/></asset><include file="b.xml"/>'
    (folder / "scene.xml").write_text(f"<mujoco>{scene}</mujoco>")
    (folder / "b.xml").write_text(PUCK.replace('size=".1"', 'type="mesh" mesh="m"'))
    faces = "f 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"
    (folder / "parts" / "m.obj").write_text(f"v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\n{faces}")

    def described(folder, weight=1.0, read="qpos"):
        def reward(data, action):
            return weight * getattr(data, read).at[0].get()

        return describe(envs.from_mjcf(folder / "scene.xml", reward=reward))

    def after(file, old, new):
        copy = Path(shutil.copytree(folder, tmp_path / "b", dirs_exist_ok=True))
        (copy / file).write_text((copy / file).read_text().replace(old, new))
        return described(copy)

    first = described(folder)
    assert first["env"] == "mjcf/scene"
    assert tmp_path.name not in json.dumps(first)
    assert after("b.xml", "<site", "<!-- a note --><site") == first
    assert list(edits(first, after("b.xml", 'mass="1"', 'mass="2"'), ()))
    assert list(edits(first, after("parts/m.obj", "v 0 0 1", "v 0 0 2"), ()))
    assert list(edits(first, described(folder, 2.0), ())) == ["reward"]
    assert list(edits(first, described(folder, read="qvel"), ())) == ["reward"]


@pytest.mark.full
def test_a_randomised_sweep_resumes_exactly_and_notices_edits(robot, tmp_path):
    def make(text=PUCK, **options):
        return envs.randomize(robot(text, max_episode_steps=6, **options), mass_scale=(1, 2))

    def sweep(**options):
        grid = {"env.motor_scale": [1.0, 2.0], "env.mass_scale": [1.0, (3, 4)]}
        return jaxrl.sweep(small("ppo"), make(), steps=128, grid=grid, num_evals=4, **options)

    out = tmp_path / "run"
    with pytest.warns(UserWarning, match="interrupted"):
        sweep(out=out, callback=stop_at(64))
    whole = jaxrl.resume(out, env=make())
    assert same_result(whole, sweep())
    light, heavy, strong, _ = whole.scores().ravel()
    assert strong == pytest.approx(2 * light, rel=0.05)
    assert light / 4 < heavy < light / 3
    assert tmp_path.name not in (out / "run.json").read_text()
    with pytest.raises(ConfigError, match="Pass it back as env="):
        jaxrl.load(out)
    with pytest.warns(UserWarning, match="another env.env.mjcf"):
        jaxrl.resume(out, env=make(PUCK.replace('mass="1"', 'mass="2"')))


@pytest.mark.full
def test_it_lowers_for_a_gpu_with_every_product_in_float32(robot):
    env = envs.randomize(robot(EVERYTHING, observe=readings), mass_scale=(0.5, 2))
    with as_on_an_accelerator():
        step = jax.vmap(lambda key: env.step(key, env.reset(key)[1], jnp.zeros(3)))
        text = jax.jit(step).trace(jax.random.split(KEY)).lower(lowering_platforms=("cuda",))
    products = [line for line in text.as_text().splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)


@pytest.mark.full
def test_the_time_limit_is_no_ending(robot):
    env = robot(observe=lambda data: jnp.ones(1), reward=lambda *_: 1, max_episode_steps=5)
    agent = agents.PPO(gamma=0.9, hidden_sizes=(16,), normalize_reward=False, learning_rate=0.01)
    run = jaxrl.train(agent, env, steps=20_000, num_evals=1)
    state = run.state.agent
    value = agent.predict(state.params, state.spec, state.obs_normalizer(jnp.ones((1, 1))))[1]
    assert value[0] == pytest.approx(10, abs=0.2)


@pytest.mark.parametrize(
    ("task", "steps", "least"),
    [
        pytest.param("reaching", 150_000, 40, marks=pytest.mark.full),
        pytest.param("hopping", 60_000, 200, marks=pytest.mark.full),
    ],
)
def test_an_exported_policy_scores_the_same_in_plain_mujoco(task, steps, least, tmp_path, python):
    path = importlib.resources.files("brax") / "envs" / "assets" / "hopper.xml"
    if task == "reaching":
        path = tmp_path / "arm.xml"
        path.write_text(ARM)
    env = envs.from_mjcf(path, **play_in_mujoco.TASKS[task](jnp))
    run = jaxrl.train(agents.PPO(num_envs=32, entropy_coef=0), env, steps=steps, num_evals=1)
    run.policy.export(tmp_path / "policy.onnx")
    played = python(play_in_mujoco.__file__, path, "policy.onnx", task, 32, 0)
    assert run.returns[-1] > least
    assert float(played.stdout) == pytest.approx(run.returns[-1], rel=0.1)
