"""The public surface: that it changes only on purpose, is documented, and is layered."""

import argparse
import collections
import inspect
import re
from pathlib import Path

import pytest
import surface as reference
from helpers import ROOT

from jaxrl import _cli, agents

NAMES = {
    f"{module.__name__}.{name}": (module, name, value)
    for module, names in reference.surface().items()
    for name, value in names.items()
}
PINNED = ROOT / "tests" / "public_api.txt"


def lines_of(name, value):
    if not reference.is_defined(value):
        yield name
        return
    if not inspect.isclass(value):
        yield name + reference.signature(value)
        return
    bases = [base.__name__ for base in value.__bases__ if not base.__name__.startswith("_")]
    yield f"{name}{reference.signature(value)} < {', '.join(bases)}"
    for member, each in sorted(reference.members(value).items()):
        yield f"{name}.{member}{reference.signature(each) if callable(each) else ''}"


def flags_of(parser):
    words = []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from flags_of(command)
        else:
            unset = action.default in (None, [], argparse.SUPPRESS)
            words.append("|".join(action.option_strings) or f"<{action.dest}>")
            words[-1] += "" if unset else f"={action.default}"
    yield " ".join([parser.prog, *words])


def surface():
    for module in reference.modules():
        yield f"{module.__name__}: {' '.join(sorted(module.__all__))}"
    for name, (_, _, value) in NAMES.items():
        yield from lines_of(name, value)
    for kind in reference.RETURNED:
        yield from lines_of(kind.__name__, kind)
    yield from flags_of(_cli._parser([]))
    for name in agents.names():
        fields = _cli._parser(["train", name]).parse_args(["train", name]).parser._action_groups[-1]
        flags = [flag for action in fields._group_actions for flag in action.option_strings]
        yield f"jaxrl train {name}: {' '.join(flags)}"


def test_the_public_names_signatures_and_flags_are_as_pinned(tmp_path):
    now = tmp_path / PINNED.name
    now.write_text("".join(f"{line}\n" for line in surface()))
    assert now.read_text().splitlines() == PINNED.read_text().splitlines(), (
        f"If you mean it, copy {now} to tests/. What breaks the manual goes in CHANGELOG.md."
    )


@pytest.mark.parametrize("path", NAMES)
def test_a_public_name_has_a_docstring_with_an_example(path):
    module, name, value = NAMES[path]
    if reference.is_defined(value):
        assert "\n\n>>> " in inspect.cleandoc(value.__doc__)
    else:
        assert "(" in reference.comment(module, name)


def test_the_reference_lists_each_public_module():
    pages = "".join(page.read_text("utf-8") for page in (ROOT / "docs" / "api").glob("*.md"))
    listed = set(re.findall(r"^::: (\S+)", pages, re.M))
    assert {module.__name__ for module in reference.surface()} <= listed


def test_no_package_has_over_twenty_files():
    files = [file for top in ("jaxrl", "agents", "envs") for file in (ROOT / top).rglob("*.py")]
    counts = collections.Counter(file.parent for file in set(map(Path.resolve, files)))
    assert max(counts.values()) <= 20, counts.most_common(3)
