"""A checkpoint's `contents.json`. Orbax itself does not notice a changed byte within an array."""

import json
import zlib
from pathlib import Path
from typing import Any

from jaxrl._parallel.multihost import Hosts
from jaxrl._utils import files

CONTENTS = "contents.json"


def of_files(root: Path, below: Path, known: dict[str, int] | None = None) -> dict[str, int]:
    """The CRC-32 of each file `below`, by its path from `root`, once it is on the disk."""
    sums = dict(known or {})
    for path in sorted(below.rglob("*")):
        if (name := path.relative_to(root).as_posix()) not in sums:
            files.sync(path)
            if path.is_file():
                sums[name] = _crc(path)
    return sums


def write_contents(path: Path, contents: dict[str, Any]) -> None:
    (path / CONTENTS).write_text(json.dumps(contents | {"check": _crc_of_json(contents)}))
    files.sync(path / CONTENTS)
    files.sync(path)


def read_contents(path: Path, hosts: Hosts) -> dict[str, Any]:
    """It raises unless this process's share of the files is as it was written."""
    contents: dict[str, Any] = files.parsed((path / CONTENTS).read_text())
    if contents.pop("check") != _crc_of_json(contents):
        raise ValueError(f"{CONTENTS} fails its checksum")
    for name, crc in list(contents["crc32"].items())[hosts.index :: hosts.count]:
        if _crc(path / name) != crc:
            raise ValueError(f"{name} fails its checksum")
    return contents


def _crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            crc = zlib.crc32(block, crc)
    return crc


def _crc_of_json(contents: Any) -> int:
    return zlib.crc32(json.dumps(contents).encode())
