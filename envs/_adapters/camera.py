"""Pictures of a MuJoCo model, with or without a screen."""

import atexit
import os
import sys
from typing import Any

import numpy as np

from jaxrl._utils.errors import ConfigError
from jaxrl._utils.quiet import quiet_mujoco

_MOST_GEOMS = 10_000


class _Renderer:
    """`mujoco.Renderer` has the backend that MUJOCO_GL named at import: by default, a screen's."""

    def __init__(self, model: Any) -> None:
        import mujoco

        self.model = model
        self._area = mujoco.MjrRect(0, 0, model.vis.global_.offwidth, model.vis.global_.offheight)
        self._scene = mujoco.MjvScene(model, _MOST_GEOMS)
        try:
            if sys.platform == "linux" and not os.environ.get("MUJOCO_GL"):
                from mujoco import egl as backend
            else:
                backend = mujoco
            self._gl = backend.GLContext(self._area.width, self._area.height)
            self._gl.make_current()
            self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_100)
        except Exception as error:  # Each backend fails in a way of its own.
            raise ConfigError(
                f"MuJoCo needs OpenGL to draw, and could not start it ({error}). On Linux, leave "
                "MUJOCO_GL unset and install EGL, as with apt install libegl1 libgl1-mesa-dri, or "
                "set MUJOCO_GL=osmesa and install libosmesa6."
            ) from error
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        atexit.register(self.close)  # which then runs before EGL shuts down

    def draw(self, data: Any, view: Any) -> np.ndarray:
        import mujoco

        everything = mujoco.mjtCatBit.mjCAT_ALL
        options = mujoco.MjvOption()
        mujoco.mjv_updateScene(self.model, data, options, None, view, everything, self._scene)
        pixels = np.empty((self._area.height, self._area.width, 3), np.uint8)
        self._gl.make_current()
        mujoco.mjr_render(self._area, self._scene, self._context)
        mujoco.mjr_readPixels(pixels, None, self._area, self._context)
        return pixels[::-1]

    def close(self) -> None:
        atexit.unregister(self.close)
        self._gl.make_current()  # or another context's objects would be deleted
        self._context.free()
        self._gl.free()


_open: list[_Renderer] = []  # The last one, since each takes a second to make.


def picture(model: Any, data: Any, qpos: np.ndarray, camera: str | None = None) -> np.ndarray:
    """Of `data` at `qpos`. With no `camera`, the default view follows the first moving body."""
    import mujoco

    if _open and _open[0].model is not model:
        _open.pop().close()
    if not _open:
        with quiet_mujoco():
            _open.append(_Renderer(model))
    if np.isfinite(qpos).all():  # A simulation that has diverged has no pose.
        data.qpos = qpos
    mujoco.mj_fwdKinematics(model, data)
    view = mujoco.MjvCamera()
    if camera is None:
        mujoco.mjv_defaultFreeCamera(model, view)
        body = model.body_rootid[model.dof_bodyid[0]]
        view.lookat[:2] += (data.xpos[body] - model.body_pos[body])[:2]
    else:
        view.type = mujoco.mjtCamera.mjCAMERA_FIXED
        view.fixedcamid = model.cam(camera).id
    return _open[0].draw(data, view)
