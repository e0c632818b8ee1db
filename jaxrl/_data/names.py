"""Says which of a file's keys or columns plays which role."""

import fnmatch
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl._core.errors import ConfigError, unknown
from jaxrl._data.origin import Origin

_OBS = "obs observation observations state states state_feature state_features s o"
_NEXT = " ".join(
    pattern.format(name)
    for name in _OBS.split()
    for pattern in ("next_{}", "new_{}", "{}_next", "{}_prime", "{}_tp1")
)
# In this order, so that "obs_next" is taken before it could pass for a part of "obs".
_USUAL = {
    "next_obs": _NEXT,
    "obs": _OBS,
    "action": "action actions act acts a",
    "reward": "reward rewards rew rews r next_reward",
    "terminated": "terminated terminateds termination terminations terminal terminals is_terminal",
    "truncated": "truncated truncateds truncation truncations timeout timeouts is_truncated",
    "done": "done dones is_done next_done",
    "first": "episode_start episode_starts is_first",
    "last": "episode_terminals episode_end is_last",
    "episode": (
        "episode episodes episode_id episode_ids episode_index episode_idx episode_number "
        "episode_no ep ep_id eps_id trajectory trajectory_id traj traj_id"
    ),
    "step": "step t timestep time_step step_id step_index frame_index transition_number",
}
ROLES = tuple(_USUAL)
_WIDE = ("next_obs", "obs", "action")  # may span columns
_NEEDED = ("obs", "action", "reward")

Columns = dict[str, list[str]]


def checked(columns: Any) -> Columns:
    """The user's mapping, with a list of names or patterns for each role."""
    if not isinstance(columns, Mapping | None):
        raise ConfigError(f"columns={columns!r} must be a dict such as {{'obs': ['x', 'speed']}}.")
    result = {}
    for role, names in (columns or {}).items():
        if role not in ROLES:
            raise unknown("role in columns", role, ROLES)
        listed = [] if names is None else names if isinstance(names, list | tuple) else [names]
        if len(listed) > 1 and role not in _WIDE:
            raise ConfigError(f"columns[{role!r}] takes one name, but got {names!r}.")
        result[role] = list(map(str, listed))
    return result


def likeness(header: Sequence[str], given: Columns) -> int:
    """How many roles the names in `header` could fill."""
    return sum(
        any(_matching(header, name) for name in given[role])
        if role in given
        else bool(_candidates(header, role))
        for role in ROLES
    )


def assign(header: Sequence[str], given: Columns, origin: Origin) -> Columns:
    """Names by role: those `given`, and for other roles the usual ones."""
    found: Columns = {}
    for role, patterns in given.items():
        for pattern in patterns:
            matches = _matching(header, pattern)
            if not matches:
                raise origin.error(str(unknown("column", pattern, header)))
            found.setdefault(role, []).extend(matches)
    for role in [role for role in ROLES if role not in given]:
        taken = {name for names in found.values() for name in names}
        options = _candidates([name for name in header if name not in taken], role)
        if len(options) > 1:
            raise origin.error(
                f"both {options[0][0]!r} and {options[1][0]!r} could be the {role}. {_how(role)}"
            )
        if options:
            found[role] = options[0]
    for role in _NEEDED:
        if role not in found and (role != "reward" or role not in given):
            shown = ", ".join(map(repr, header[:30])) + (", ..." if len(header) > 30 else "")
            none = " With no rewards, pass {'reward': None} (reward=)." if role == "reward" else ""
            raise origin.error(
                f"nothing is named like the {role}: it has {shown}. {_how(role)}{none}"
            )
    for role, names in found.items():
        if repeated := [name for name in names if header.count(name) > 1]:
            raise origin.error(f"two columns are named {repeated[0]!r}. Rename or remove one.")
        if len(names) > 1 and role not in _WIDE:
            raise origin.error(
                f"both {names[0]!r} and {names[1]!r} could be the {role}. {_how(role)}"
            )
    return found


def _how(role: str) -> str:
    return f"Name it with columns={{{role!r}: ...}} (--columns {role}=NAME,NAME)."


def _plain(name: str) -> str:
    """Without letter case, spacing or punctuation: "Next Obs[0]" and "nextObs_0" are one name."""
    return re.sub(r"[\W_]+", "", name.casefold())


def _matching(header: Sequence[str], pattern: str) -> list[str]:
    return (
        [name for name in header if name == pattern]
        or _in_order([n for n in header if fnmatch.fnmatchcase(n.casefold(), pattern.casefold())])
        or [name for name in header if "*" not in pattern and _plain(name) == _plain(pattern)]
    )


def _candidates(header: Sequence[str], role: str) -> list[list[str]]:
    """Each set of names that could fill the role. Clear names win over doubtful ones."""
    stems = _USUAL[role].split()
    clear, letters, parts = [], [], []
    for stem in stems:
        plain = _plain(stem)
        groups = [[name] for name in header if _plain(name) == plain]
        if role in _WIDE:
            numbered = [n for n in header if re.fullmatch(plain + r"\d+", _plain(n))]
            groups += [_in_order(numbered)] * bool(numbered)
            prefix = re.compile(stem.replace("_", r"[\W_]") + r"[\W_]+\w", re.IGNORECASE)
            named = [n for n in header if len(stem) > 1 and prefix.match(n.strip())]
            parts += [named] * bool(named)
        if len(stem) > 1:
            clear += groups
        else:
            letters += groups
    return clear or parts or letters


def _in_order(names: list[str]) -> list[str]:
    """By number if they are numbered alike, so that obs_2 comes before obs_10."""
    parts = [re.fullmatch(r"(\D*)(\d+)", _plain(name)) for name in names]
    numbers = {name: int(part[2]) for name, part in zip(names, parts, strict=True) if part}
    alike = all(parts) and len({part[1] for part in parts if part}) == 1
    return sorted(names, key=numbers.__getitem__) if alike else names
