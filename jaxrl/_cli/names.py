"""The agent or the env that a name stands for: one of jaxrl's, or the user's own."""

import functools
import inspect
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from jaxrl import Agent, Env, agents, envs
from jaxrl._cli import importing
from jaxrl._core import fields
from jaxrl._core.struct import with_attributes
from jaxrl._describe.description import KEYWORDS, describe, has_own
from jaxrl._utils import limits
from jaxrl._utils.errors import ConfigError

_ADVICE = {
    Agent: "a subclass of jaxrl.Agent, an instance of one, or a function that returns one",
    Env: "a subclass of jaxrl.Env, an instance of one, or a function that returns one, such as "
    "envs.from_gymnasium(...) or envs.from_gymnax(...)",
}


def split(text: str | None) -> list[str]:
    """Names that commas join. The path of a file may have commas too."""
    pieces = [] if text is None else text.split(",")
    found = []
    while pieces:
        runs = (",".join(pieces[:end]) for end in range(1, len(pieces) + 1))
        files = (run for run in runs if os.path.isfile(re.sub(r":[\w.]+$", "", run)) and ":" in run)
        found.append(next(files, pieces[0]))
        del pieces[: found[-1].count(",") + 1]
    return found


def own(name: str, kind: type) -> Any:
    """The class, the instance or the function of this reference."""
    found = importing.find(name)
    is_function = callable(found) and not isinstance(found, type | Agent | Env)
    if not (is_function or issubclass(found if isinstance(found, type) else type(found), kind)):
        raise _wrong_kind(f"{name} is", found, kind)
    return found


def agent(name: str) -> Any:
    """The class that a preset configures, or the user's instance, which stays as it is."""
    if not importing.is_reference(name):
        return agents.presets._class_of(name)
    found = own(name, Agent)
    return found if isinstance(found, type | Agent) else _called(name, found, Agent, {})


def preset(
    found: Any, env: Any, hardware: str, changes: Mapping[str, Any]
) -> tuple[Agent, int | None]:
    """Of what `agent` has found, with the budget if it has one."""
    kind = found if isinstance(found, type) else type(found)
    values, steps = agents.presets._settings(kind, env, hardware)
    make = functools.partial(kind, **values) if found is kind else found.replace
    if kind.__module__.startswith("jaxrl."):
        return make(**changes), steps
    with importing.naming_the_line(f"Making {kind.__name__}"):
        return make(**changes), steps


def env(name: str, params: Mapping[str, Any]) -> Env:
    """A function takes the parameters that it names. The others go to its env, or to wrappers."""
    if not importing.is_reference(name):
        return envs.make(name, **params)
    found = own(name, Env)
    taken = keywords_of(found, params)
    made: Env = found if isinstance(found, Env) else _called(name, found, Env, taken)
    others = {key: value for key, value in params.items() if key not in taken}
    declared = {spec.name for spec in fields(made)}
    to_wrap = {key: others.pop(key) for key in envs._WRAPPERS if key in others.keys() - declared}
    if others:
        with importing.naming_the_line(f"Changing {name}"):
            made = with_keywords_of(made, made.replace(**others))
    for key, value in to_wrap.items():
        made = envs._WRAPPERS[key](made, value)
    return made


def keywords_of(found: Any, params: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `params` that the user's class or function takes."""
    if isinstance(found, Env):
        return {}
    known = inspect.signature(found).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in known.values())
    return {
        n: x for n, x in params.items() if n in known or (takes_any and n not in envs._WRAPPERS)
    }


def with_keywords_of(original: Env, changed: Env) -> Env:
    keywords = vars(original).get(KEYWORDS)
    return with_attributes(changed, **{KEYWORDS: keywords}) if keywords else changed


def maker(name: str, kind: type) -> Any:
    """What `objects.lending` takes for this name."""
    if not importing.is_reference(name):
        return name if kind is Env else agent(name)
    found = own(name, kind)
    if isinstance(found, type | Agent | Env):
        return found
    return lambda **keywords: _called(name, found, kind, keywords)


def _called(name: str, function: Callable[..., Any], kind: type, keywords: dict[str, Any]) -> Any:
    with importing.naming_the_line(f"Calling {name}"):
        made = function(**keywords)
    if not isinstance(made, kind):
        raise _wrong_kind(f"{name} returns", made, kind)
    if keywords and not isinstance(function, type) and has_own(describe(made)):
        return with_attributes(made, **{KEYWORDS: keywords})  # which a closure may hide
    return made


def _wrong_kind(subject: str, found: Any, kind: type) -> ConfigError:
    what = f"the class {found.__name__}" if isinstance(found, type) else limits.shown(found)
    return ConfigError(f"{subject} {what}, which is no {kind.__name__}. Name {_ADVICE[kind]}.")
