"""`--agent` and `--env`, by which the user names their own code again for a stored run."""

import argparse
import contextlib
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jaxrl
from jaxrl import Agent, Env
from jaxrl._cli import importing, names
from jaxrl._loading import lent, objects
from jaxrl._policy import policy_file
from jaxrl._storage.folder import Folder
from jaxrl._utils.errors import ConfigError, warn
from jaxrl._utils.files import as_path

_OWN = "Your own {}, as file.py:Name, if the run has one. Commas join several."


def add_agent_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--agent", metavar="NAME", help=_OWN.format("agent"))


def add_flags(parser: argparse.ArgumentParser, note: str = "") -> None:
    add_agent_flag(parser)
    parser.add_argument("--env", metavar="NAME", help=_OWN.format("env") + note)


@contextlib.contextmanager
def named(options: argparse.Namespace, path: Path) -> Iterator[lent.Loan]:
    """Around opening `path`, whose stored values then go onto what the flags name."""
    kinds = {"agent": Agent, "env": Env}
    makers = {
        name: names.maker(name, kind)
        for flag, kind in kinds.items()
        for name in names.split(getattr(options, flag))
    }
    with lent.lending(makers) as loan:
        try:
            yield loan
        except objects.NotPassedBack as error:
            missing = {flag: _missing(nodes) for flag, nodes in _stored(path).items()}
            if not any(missing.values()):
                raise
            raise ConfigError(_advice(options, path, missing, loan)) from error


def opened(options: argparse.Namespace, path: Path) -> tuple[Any, set[str]]:
    """The policy, run, sweep or search at `path`, and the names that it has needed."""
    step = getattr(options, "step", None)
    is_file = as_path("path", path).is_file()
    if is_file and (step is not None or getattr(options, "best", False)):
        raise ConfigError("--best and --step need a run's folder, not a policy's file.")
    with named(options, path) as loan:
        found = jaxrl.load_policy(path) if is_file else jaxrl.load(path, step=step)
    _warn_of_unused(path, names.split(options.agent), loan)
    return found, loan.used


def check_all_serve(options: argparse.Namespace, path: Path, loan: lent.Loan) -> None:
    """Warn before training goes on with something else than what the user has named."""
    given = [*names.split(options.agent), *names.split(options.env)]
    if given and not any(list(map(_missing, _stored(path).values()))):
        _warn_of_unused(path, given, loan)


def _warn_of_unused(path: Path, given: list[str], loan: lent.Loan) -> None:
    for name in filter(importing.is_reference, given):
        if name not in loan.used:
            warn(f"{path} is built from what it has stored, and takes no object from {name}.")


def _stored(path: Path) -> dict[str, list[Any]]:
    """The descriptions of all its agents and envs."""
    path = as_path("path", path)
    with objects.naming_damage(path):
        if path.is_file():
            return {"agent": [policy_file.read(path)[0]["agent"]], "env": []}
        record = Folder(path).read()
        rows = [record, *(each["dict"] for each in (record["configs"] or {}).get("list", []))]
        evaluated = record["eval_env"] or {}
        found = {flag: [row.get(flag) for row in rows] for flag in ("agent", "env")}
        found["env"] += evaluated["dict"].values() if "dict" in evaluated else [evaluated]
        return found


def _missing(nodes: list[Any]) -> list[str]:
    """What to type for each that cannot be had yet."""
    found = []
    for node in {repr(node): node for node in nodes if node}.values():
        try:
            objects.rebuilt(node)
        except objects.Foreign:
            while not node.get("own") and "env" in node["traced"]:  # a wrapper of jaxrl's
                node = node["traced"]["env"]
            name = node["type"] if node.get("own") else "NAME"
            found.append(node["env"] if ":" in str(node.get("env")) else f"FILE.py:{name}")
    return list(dict.fromkeys(found))


def _advice(
    options: argparse.Namespace, path: Path, missing: dict[str, list[str]], loan: lent.Loan
) -> str:
    words = list(options.arguments)
    faults = {name: f"{fault} " for name, fault in loan.faults.items() if name not in loan.used}
    for flag, needed in missing.items():
        given = getattr(options, flag)
        value = ",".join([*needed, *(name for name in names.split(given) if name not in faults)])
        if needed and given is None:
            words += [f"--{flag}", value]
        elif needed:
            typed = {given: value, f"--{flag}={given}": f"--{flag}={value}"}
            words = [typed.get(word, word) for word in words]
    return (
        f"{path} was made with code that is not jaxrl's, and opening it runs none that you have "
        f"not named. {''.join(faults.values())}Name the class, or the "
        f"instance or function that gave it: {shlex.join(['jaxrl', *words])}"
    )
