"""A policy as one small file."""

import contextlib
import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.interpreters import partial_eval

from jaxrl._core.conventions import VERSION, Conventions
from jaxrl._core.struct import with_attributes
from jaxrl._describe import privacy
from jaxrl._describe.description import describe
from jaxrl._policy import spot_checks
from jaxrl._utils import files, leaves
from jaxrl._utils.errors import ConfigError

_HEADER = "description"


def write(policy: Any, path: Path) -> None:
    if path.is_file() and path.stat().st_size and not _is_policy(path):
        raise files.not_ours(path, "policy")
    arrays = leaves.plain(policy.state)
    used = _used_to_act(policy)
    agent = without_extensions(policy.agent)
    header = {
        "format": "jaxrl.policy",
        "version": VERSION,
        "reading": Conventions.of(policy.spec).reading,
        "agent": describe(agent),
        "observation_space": describe(policy.spec.observation),
        "action_space": describe(policy.action_space),
        "frame_shapes": policy.frame_shapes,
        "columns": policy._columns,
        "actions": spot_checks.recorded(policy) if spot_checks.is_own(agent) else None,
    }
    kept: dict[str, Any] = {f"state/{name}": x for name, x in arrays.items() if name in used}
    kept[_HEADER] = json.dumps(privacy.shareable(header, path.absolute().parent))
    with files.replacing(path) as partial, partial.open("wb") as file:
        np.savez_compressed(file, **kept)


def without_extensions(agent: Any) -> Any:
    """They only bear on learning, so a policy opens without them."""
    return with_attributes(agent, extensions=()) if getattr(agent, "all_extensions", ()) else agent


def _is_policy(path: Path) -> bool:
    with contextlib.suppress(ConfigError):
        return bool(read(path))
    return False


def read(path: Path) -> tuple[dict[str, Any], leaves.Arrays]:
    """The header, and the arrays that acting uses."""
    if not path.is_file():
        hint = " Open a run's folder with jaxrl.load." if path.is_dir() else ""
        raise ConfigError(f"{path} is no policy file.{hint}")
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as stored:
            header = files.parsed(str(stored[_HEADER])) if _HEADER in stored else None
            files.check_version(path, header, "policy", VERSION)
            header = privacy.restored(header, path.absolute().parent)
            return header, {n.removeprefix("state/"): stored[n] for n in stored if n != _HEADER}
    except ConfigError:
        raise
    except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise ConfigError(f"{path} is damaged, or is no policy file ({error}).") from error


def with_unused(policy: Any, arrays: leaves.Arrays, source: str) -> Any:
    """`policy`, whose state may be only shapes, with `arrays`. The rest are zero."""
    shapes = policy.state
    used = _used_to_act(policy)
    zeros = jax.tree.map(lambda x: jax.numpy.zeros(x.shape, x.dtype), shapes)
    unused = {name: zero for name, zero in leaves.plain(zeros).items() if name not in used}
    return policy.replace(state=jax.device_put(leaves.fill(shapes, unused | arrays, source)))


def _used_to_act(policy: Any) -> set[str]:
    def act(state: Any) -> Any:
        now = policy.replace(state=state)
        obs = policy.spec.zeros()
        return [now.step(now.init_memory(), obs, key) for key in (None, jax.random.key(0))]

    program = jax.make_jaxpr(act)(policy.state).jaxpr
    used = partial_eval.dce_jaxpr(program, [True] * len(program.outvars))[1]
    return {name for name, is_used in zip(leaves.named(policy.state), used, strict=True) if is_used}
