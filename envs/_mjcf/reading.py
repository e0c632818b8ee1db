"""Reads an MJCF file into MuJoCo's model and MJX's, and refuses what MJX would get wrong."""

import dataclasses
import hashlib
import operator
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl._utils import files
from jaxrl._utils.errors import ConfigError
from jaxrl._utils.files import PathLike
from jaxrl.envs._adapters.physics import precise, quiet, use_local_devices

# MJX loads a model in which these are set, and then simulates it without them.
_IGNORED = {
    "nhistory": "nsample or delay on an actuator or a sensor",
    "nplugin": "a plugin",
    "opt.noslip_iterations": "noslip_iterations",
    "opt.disableactuator": "actuatorgroupdisable",
    "actuator_actearly": "actearly",
    "actuator_armature": "armature on an actuator",
    "actuator_damping": "damping on an actuator",
    "actuator_dampingpoly": "damping on an actuator",
    "dof_dampingpoly": "polynomial damping",
    "tendon_dampingpoly": "polynomial damping",
    "jnt_stiffnesspoly": "polynomial stiffness",
    "tendon_stiffnesspoly": "polynomial stiffness",
    "geom_fluid": 'fluidshape="ellipsoid"',
    "flg_adhesion": "adhesion on a geom or a pair",
    "flg_surfacevel": "surfacevel",
}


@dataclasses.dataclass(frozen=True)
class Robot:
    """Two are equal if their files say the same, wherever those lie."""

    name: str
    sha256: str
    mj_model: Any = dataclasses.field(compare=False, repr=False)
    mjx_model: Any = dataclasses.field(compare=False, repr=False)
    mjx_data: Any = dataclasses.field(compare=False, repr=False)


def read(path: PathLike) -> Robot:
    file = files.as_path("path", path)
    if not file.is_file():
        raise ConfigError(f"{file} is no file. Give the path of a robot's MJCF file.")
    with quiet(), precise(), jax.ensure_compile_time_eval():
        import mujoco
        from mujoco import mjx

        try:
            model = mujoco.MjModel.from_xml_path(str(file))
        except ValueError as error:
            raise ConfigError(f"MuJoCo cannot load {file}: {str(error).strip()}") from error
        if model.nu == 0:
            raise ConfigError(
                f"{file} has no actuators, so there is no action. Add some, as in "
                '<actuator><motor joint="NAME" ctrlrange="-1 1"/></actuator>.'
            )
        use_local_devices()
        try:
            _refuse_ignored(model)
            on_device = mjx.put_model(model, impl="jax"), mjx.make_data(model, impl="jax")
        except NotImplementedError as error:
            raise ConfigError(
                f"{file} uses what MJX lacks: {str(error).rstrip('.')}. Remove or replace it in "
                "the file."
            ) from error
        sources = mujoco.mju_getXMLDependencies(str(file))
    name = model.names.partition(b"\0")[0].decode(errors="replace")
    is_named = name not in ("", "MuJoCo Model")
    return Robot(name if is_named else file.stem, _digest(sources), model, *on_device)


def _refuse_ignored(model: Any) -> None:
    for attribute, feature in _IGNORED.items():
        if np.any(operator.attrgetter(attribute)(model)):
            raise NotImplementedError(feature)


def _digest(sources: list[str]) -> str:
    """Of the files, since the compiled model varies with MuJoCo's version and with the machine."""
    digests = []
    for source in map(Path, sources):
        content = source.read_bytes()
        if b"<mujoco" in content:  # XML, whose comments and layout do not count
            content = b" ".join(re.sub(rb"(?s)<!--.*?-->", b"", content).split())
        digests.append(hashlib.sha256(content).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]
