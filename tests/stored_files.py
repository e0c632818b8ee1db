"""The files that each format version stored. `tests/stored` has an archive for each."""

import tarfile
import tempfile
from pathlib import Path

ARCHIVES = Path(__file__).resolve().parent / "stored"
_folder = tempfile.TemporaryDirectory(prefix="jaxrl-stored-")  # removed when Python exits
STORED = Path(_folder.name)
for _path in ARCHIVES.glob("format-*.tar.xz"):
    with tarfile.open(_path) as _archive:
        _archive.extractall(STORED, filter="data")
