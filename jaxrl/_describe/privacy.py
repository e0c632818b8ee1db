"""Keeps secrets and this machine's paths out of the JSON in files that people share."""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import platformdirs

_SECRET = re.compile(
    r"secret|passw|passphrase|credential|bearer|authoriz|cookie|(^|[^a-z])(auth|pwd)($|[^a-z])|"
    r"(api|access|private|licen[cs]e|auth|account)[-_]?(key|token)|(^|\.)key$|"
    r"(^|[^a-z])(?<!eos_)(?<!bos_)(?<!pad_)(?<!unk_)token$",
    re.IGNORECASE,
)
_IN_AN_ADDRESS = re.compile(
    r"://[^/\s]*@|://\S*[?&][\w-]*(key|token|secret|password|sig|signature)=", re.IGNORECASE
)


def is_withheld(node: Any) -> bool:
    """Whether it stands for a secret, or for a path that is not this machine's."""
    return isinstance(node, dict) and "withheld" in node and node.get("own") is True


def without_secrets(node: Any, secret: str | None = None) -> Any:
    """Text goes if it lies under a name such as `api_key`, or is an address with a password."""
    if isinstance(node, str):
        name = secret or ("an address" if _IN_AN_ADDRESS.search(node) else None)
        return node if name is None or not node else {"withheld": name, "own": True}
    if isinstance(node, list | tuple):
        return [without_secrets(each, secret) for each in node]
    if not isinstance(node, dict) or is_withheld(node):
        return node
    notation = ("type", "dtype", "jaxpr", "fingerprint", "float") if _is_description(node) else ()
    return {
        n: x if n in notation else without_secrets(x, secret or (n if _SECRET.search(n) else None))
        for n, x in node.items()
    }


def shareable(node: Any, folder: Path) -> Any:
    """For a file in `folder`. A path becomes its last part and a digest, which `restored` reads."""

    def withheld(text: Any) -> Any:
        if not (isinstance(text, str) and _is_local_path(text)):
            return None
        with contextlib.suppress(OSError, RuntimeError):
            _note_of(_digest(text)).parent.mkdir(parents=True, exist_ok=True)
            _note_of(_digest(text)).write_bytes(os.fsencode(text))
        path = Path(text)
        shared = Path(os.path.commonpath([path, folder])) if path.is_absolute() else Path()
        tail = path.relative_to(shared).as_posix() if len(shared.parts) > 2 else path.name
        return {"withheld": tail, "digest": _digest(text), "own": True}

    return _mapped(withheld, without_secrets(node))


def restored(node: Any, folder: Path) -> Any:
    """With the paths that this machine has noted, or that are where they were beside `folder`."""

    def path(node: Any) -> Any:
        if not (is_withheld(node) and re.fullmatch("[0-9a-f]+", str(node.get("digest")))):
            return None
        places = [str(base / str(node["withheld"])) for base in (folder, *folder.parents)]
        with contextlib.suppress(OSError, RuntimeError):
            places.append(os.path.abspath(str(node["withheld"])))
            places.append(os.fsdecode(_note_of(node["digest"]).read_bytes()))
        return next((each for each in places if _digest(each) == node["digest"]), node)

    return _mapped(path, node)


def _mapped(change: Callable[[Any], Any], node: Any) -> Any:
    if (changed := change(node)) is not None:
        return changed
    if isinstance(node, dict):
        return {name: _mapped(change, each) for name, each in node.items()}
    return [_mapped(change, each) for each in node] if isinstance(node, list) else node


def _is_description(node: dict[str, Any]) -> bool:
    return {"traced", "static"} <= node.keys() or "shape" in node or node.keys() == {"float"}


def _is_local_path(text: str) -> bool:
    """Other text may start with a slash too, as a ROS topic does."""
    parts = Path(text).parts if os.path.isabs(text) else ()
    return len(parts) > 2 and os.path.isdir(Path(*parts[:2]))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def _note_of(digest: str) -> Path:
    return Path(platformdirs.user_state_dir("jaxrl", appauthor=False), "paths", digest)
