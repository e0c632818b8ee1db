"""Imports what the user names as `file.py:Name` or `package.module:Name`."""

import contextlib
import functools
import hashlib
import importlib
import importlib.util
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import jaxrl
from jaxrl._utils.errors import ConfigError, unknown

_FILE = re.compile(r"(.+\.py)(?::([\w.]*))?", re.DOTALL)
_MODULE = re.compile(r"([^\W\d][\w.]*):([\w.]*)")
_NO_SUFFIX = re.compile(r"(?!gymnasium/)(.*/[^:]*):([^\W\d][\w.]*)")
#: The modules that came from beside a user's file, and that folder.
_homes: dict[str, Path] = {}
_added: set[str] = set()  # to the end of `sys.path`, the latest first


def is_reference(name: str) -> bool:
    """A built-in name with a colon, such as gymnasium/ale_py:ALE/Pong-v5, has neither form."""
    is_mistyped = _NO_SUFFIX.fullmatch(name) and not os.path.exists(name)  # `find` says how
    return bool(_FILE.fullmatch(name) or _MODULE.fullmatch(name) or is_mistyped)


def beside(file: Path, name: str) -> str:
    """A name that `file` holds, with a path in it taken from the folder of `file`."""
    return os.path.join(file.parent, os.path.expanduser(name)) if _FILE.fullmatch(name) else name


def find(reference: str) -> Any:
    """The object of this name. A file runs once, and not as `__main__`."""
    match: Any = _FILE.fullmatch(reference) or _MODULE.fullmatch(reference)
    if match is None:
        place, _, name = reference.rpartition(":")
        raise ConfigError(f"{place} is no module, and a file needs its .py: {place}.py:{name}")
    place, name = match.groups()
    module = _from_file(place) if match.re is _FILE else _from_package(place)
    known = [each for each, value in vars(module).items() if _is_offered(each, value, module)]
    if not name:
        raise ConfigError(f"Write {place}:Name, with one of: {', '.join(known) or 'it has none'}.")
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            raise ConfigError(f"{place}: {unknown('name', name, known)}")
        found = getattr(found, part)
    return found


@contextlib.contextmanager
def naming_the_line(action: str) -> Iterator[None]:
    """Around the user's code. Whatever it raises becomes one line that says where."""
    try:
        yield
    except (Exception, SystemExit) as error:
        places = [(x.filename, x.lineno) for x in traceback.extract_tb(error.__traceback__)]
        text = str(error)
        if isinstance(error, SyntaxError) and error.filename:
            places.append((error.filename, error.lineno))
            text = error.msg
        theirs = [f" at {file}, line {line}" for file, line in places if not _is_installed(file)]
        cause = text if isinstance(error, ConfigError) else f"{type(error).__name__}: {text}"
        raise ConfigError(f"{action} failed{''.join(theirs[-1:])}: {cause}") from error


def _is_offered(name: str, value: Any, module: ModuleType) -> bool:
    is_local = callable(value) and getattr(value, "__module__", None) == module.__name__
    return not name.startswith("_") and (is_local or isinstance(value, jaxrl.Agent | jaxrl.Env))


def _from_package(name: str) -> ModuleType:
    """The working folder may be someone else's run, so it is searched only if need be."""
    is_elsewhere = _rival(name.partition(".")[0], Path.cwd())
    here = contextlib.nullcontext() if is_elsewhere else _searching(Path.cwd(), is_first=True)
    with here, naming_the_line(f"Importing {name}"):
        return importlib.import_module(name)


def _from_file(text: str) -> ModuleType:
    path = Path(os.path.realpath(os.path.expanduser(text)))
    if not os.path.isfile(path):
        others = [os.path.join(os.path.dirname(text), x.name) for x in path.parent.glob("*.py")]
        if not others:
            raise ConfigError(f"Unknown file {text!r}: there is no .py file in {path.parent}.")
        raise unknown("file", text, sorted(others))
    with naming_the_line(f"Importing {text}"):
        return _imported(path)


@functools.cache
def _imported(path: Path) -> ModuleType:
    root = path.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    parts = path.relative_to(root).with_suffix("").parts
    _forget_namesakes(path.parent)
    _forget_namesakes(root)
    # Under its own name, a sibling that imports it gets the same classes, and pickle finds them.
    has_its_name = all(map(str.isidentifier, parts)) and not _rival(parts[0], root)
    would_hide = path.stem not in sys.modules and _is_installed(_rival(path.stem, path.parent))
    with _searching(path.parent, is_first=not would_hide), _searching(root, is_first=has_its_name):
        if has_its_name:
            return importlib.import_module(".".join(parts).removesuffix(".__init__"))
        name = f"file_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
        spec: Any = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = importlib.util.module_from_spec(spec)  # where dataclasses look for it
        spec.loader.exec_module(sys.modules[name])
        return sys.modules[name]


def _rival(name: str, folder: Path) -> str:
    """The file that importing `name` gives, if that is not what `folder` has under this name."""
    if name in sys.modules:
        file = getattr(sys.modules[name], "__file__", None) or "<built in>"
    else:
        file = getattr(name.isidentifier() and importlib.util.find_spec(name), "origin", None)
    return "" if file is None or _lies_in(file, name, folder) else file


def _is_installed(file: str) -> bool:
    folders = [Path(jaxrl.__file__).parent, *map(sysconfig.get_path, ("stdlib", "purelib"))]
    return file.startswith(("<", *(f"{folder}{os.sep}" for folder in folders)))


def _lies_in(file: Any, module: str, folder: Path) -> bool:
    top = folder / module.partition(".")[0]
    path = Path(os.path.realpath(str(file)))
    return path == top.with_name(f"{top.name}.py") or path.is_relative_to(top)


def _forget_namesakes(folder: Path) -> None:
    """Two folders may each have a `utils.py`, and each file is to get its own."""
    for name, home in list(_homes.items()):
        if home != folder and PathFinder.find_spec(name.partition(".")[0], [str(folder)]):
            sys.modules.pop(name, None)
            del _homes[name]


@contextlib.contextmanager
def _searching(folder: Path, is_first: bool) -> Iterator[None]:
    """The folder stays on the path for late imports, but behind the installed packages."""
    before = set(sys.modules)
    earlier = [i for i, each in enumerate(sys.path) if each in _added]
    if str(folder) not in sys.path:
        sys.path.insert(min(earlier, default=len(sys.path)), str(folder))
        _added.add(str(folder))
    sys.path[:0] = [str(folder)] * is_first
    try:
        yield
    finally:
        if is_first:
            sys.path.remove(str(folder))
        for name in sys.modules.keys() - before:
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            if file and not name.startswith("jaxrl.") and _lies_in(file, name, folder):
                _homes[name] = folder
