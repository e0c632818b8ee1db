"""A script that draws a MuJoCo model for the process that has started it. It imports no JAX."""

import math
import os
import pickle
import sys
from typing import Any


def draw(renderer: Any, qpos: Any, keyframe: str | None, camera: str | None) -> Any:
    import mujoco

    model = renderer.model
    data = mujoco.MjData(model)
    if keyframe is not None:  # for its mocap bodies
        mujoco.mj_resetDataKeyframe(model, data, model.key(keyframe).id)
    if all(map(math.isfinite, qpos)):  # A simulation that has diverged has no pose.
        data.qpos = qpos
    mujoco.mj_fwdKinematics(model, data)
    following = mujoco.MjvCamera()
    mujoco.mjv_defaultFreeCamera(model, following)
    body = model.body_rootid[model.dof_bodyid[0]]
    following.lookat[:2] += (data.xpos[body] - model.body_pos[body])[:2]
    renderer.update_scene(data, camera or following)
    return renderer.render()


def main() -> None:
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What OpenGL prints is no reply.
    sys.path[:] = pickle.load(requests)
    if sys.platform == "linux" and not os.environ.get("MUJOCO_GL"):
        os.environ["MUJOCO_GL"] = "egl"  # MuJoCo's default needs a screen.
    reply: Any = None
    try:
        import mujoco

        mujoco.set_mju_user_warning(lambda message: None)  # as in `quiet_mujoco`
        model = pickle.load(requests)
        renderer = mujoco.Renderer(model, model.vis.global_.offheight, model.vis.global_.offwidth)
    except Exception as error:  # Each backend fails in a way of its own.
        reply = RuntimeError(str(error))
    while True:
        pickle.dump(reply, replies)
        replies.flush()
        if isinstance(reply, Exception) or not requests.peek(1):  # type: ignore[union-attr]
            os._exit(0)  # OpenGL's finalisers would print errors.
        reply = draw(renderer, *pickle.load(requests))


if __name__ == "__main__":
    main()
