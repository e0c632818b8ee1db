"""`play_in_mujoco.py ROBOT POLICY.onnx TASK EPISODES SEED` prints a mean return, with no JAX."""

import sys

import mujoco
import numpy as np
import onnxruntime


def hopping(xp):
    return {
        "observe": lambda data: xp.concatenate([data.qpos[1:], xp.clip(data.qvel, -10, 10)]),
        "reward": lambda data, action: 1 + data.qvel[0] - 1e-3 * (action**2).sum(),
        "terminated": lambda data: (data.xpos[1, 2] < 0.7) | (abs(data.qpos[2]) > 0.2),
        "substeps": 4,
        "max_episode_steps": 1000,
    }


def reaching(xp):
    """Its arm has no contacts, and it reads only what is derived from the state."""
    return {
        "observe": lambda data: data.sensordata,
        "reward": lambda data, action: xp.exp(-5 * xp.linalg.norm(data.sensordata[:3])),
        "terminated": lambda data: False,
        "substeps": 2,
        "max_episode_steps": 100,
    }


TASKS = {task.__name__: task for task in (hopping, reaching)}


def episode(model, session, task, random):
    data = mujoco.MjData(model)
    data.qpos += random.uniform(-0.01, 0.01, model.nq)
    data.qvel += random.uniform(-0.01, 0.01, model.nv)
    mujoco.mj_normalizeQuat(model, data.qpos)
    mujoco.mj_forward(model, data)
    total = 0.0
    for _ in range(task["max_episode_steps"]):
        (actions,) = session.run(["action"], {"obs": np.float32([task["observe"](data)])})
        data.ctrl = actions[0]
        mujoco.mj_step(model, data, nstep=task["substeps"])
        mujoco.mj_forward(model, data)
        total += task["reward"](data, actions[0])
        if task["terminated"](data):
            break
    return total


if __name__ == "__main__":
    robot, policy, name, episodes, seed = sys.argv[1:]
    random = np.random.default_rng(int(seed))
    parts = mujoco.MjModel.from_xml_path(robot), onnxruntime.InferenceSession(policy)
    print(np.mean([episode(*parts, TASKS[name](np), random) for _ in range(int(episodes))]))
    assert not {"jax", "jaxlib", "jaxrl"} & sys.modules.keys()
