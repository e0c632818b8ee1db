"""Pictures of a MuJoCo model, with or without a screen.

Another process draws them. MuJoCo chooses its OpenGL backend when it is imported, and once Mesa's
is loaded, importing Triton crashes the process, since each has an LLVM of its own.
"""

import atexit
from typing import Any

import numpy as np

from jaxrl._utils.errors import ConfigError
from jaxrl.envs._host.script import Script

_idle: list[tuple[Any, Script]] = []  # the last model and its process, which is slow to start


def picture(model: Any, qpos: Any, keyframe: str | None = None, camera: str | None = None) -> Any:
    """With no `camera`, the default view follows the first body that can move."""
    if _idle and _idle[0][0] is not model:
        _close()
    # It is put back only once it has replied, or after Ctrl-C the next would get this picture.
    script = _idle.pop()[1] if _idle else _started(model)
    script.send((np.asarray(qpos), keyframe, camera))
    pixels = script.receive()
    _idle.append((model, script))
    return pixels


def _started(model: Any) -> Script:
    script = Script("camera_worker.py")
    script.send(model)
    try:
        script.receive()
    except RuntimeError as error:
        script.close()
        raise ConfigError(
            f"MuJoCo needs OpenGL to draw, and could not start it ({error}). On Linux, leave "
            "MUJOCO_GL unset and install EGL, as with apt install libegl1 libgl1-mesa-dri, or set "
            "MUJOCO_GL=osmesa and install libosmesa6."
        ) from error
    return script


@atexit.register
def _close() -> None:
    while _idle:
        _idle.pop()[1].close()
