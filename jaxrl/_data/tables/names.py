"""Says which of a file's keys or columns plays which role."""

import collections
import fnmatch
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl._data.origin import Origin
from jaxrl._data.tables import pairs, words
from jaxrl._utils.errors import ConfigError, unknown

_OBS = "obs observation observations state states state_feature state_features s o"
_NEXT = " ".join(
    pattern.format(name)
    for name in _OBS.split()
    for pattern in ("next_{}", "new_{}", "{}_next", "{}_prime", "{}_tp1")
)
# In this order, so that "obs_next" is taken before it could pass for a part of "obs".
_DEFAULT_NAMES = {
    "next_obs": _NEXT,
    "obs": _OBS,
    "action": "action actions act acts a",
    "reward": "reward rewards rew rews r next_reward",
    "terminated": (
        "terminated terminateds termination terminations terminal terminals is_terminal "
        "next_terminated"
    ),
    "truncated": (
        "truncated truncateds truncation truncations timeout timeouts is_truncated next_truncated"
    ),
    "done": "done dones is_done next_done",
    "first": "episode_start episode_starts is_first",
    "last": "episode_terminals episode_end is_last",
    "continues": (
        "continues not_done not_dones not_terminal not_terminals not_terminated nonterminal "
        "nonterminals discount discounts"
    ),
    "episode": (
        "episode episodes episode_id episode_ids episode_index episode_idx episode_number "
        "episode_no ep ep_id eps_id trajectory trajectory_id traj traj_id"
    ),
    "step": "step t timestep time_step step_id step_index frame_index transition_number",
}
ROLES = (*_DEFAULT_NAMES, "valid", "unused")
IDS = {"episode", "ids"}  # the roles whose values only have to be told apart
FILE = "file"  # a column of ids that tells the files of a sharded table apart
INFO = "infos?"  # a table's column of dicts
TIME_LIMIT = "TimeLimit.truncated"
_WIDE = ("next_obs", "obs", "action")  # may span columns
_SEVERAL = (*_WIDE, "episode", "unused")
NEEDED = ("obs", "action")


def _any_of(text: str) -> str:
    """A pattern for these words, which tries the longest first."""
    return "|".join(sorted(text.split(), key=len, reverse=True))


_STEM = {
    role: re.compile(f"({_any_of(stems.replace('_', ''))})" + (r"(\d*)" if role in _WIDE else "()"))
    for role, stems in _DEFAULT_NAMES.items()
}
_PART = {
    role: re.compile(
        "({})".format(_any_of(re.sub(r"\b\w\b", "", _DEFAULT_NAMES[role])).replace("_", r"[\W_]?"))
        + r"[\W_]+(\w.*)",
        re.IGNORECASE | re.DOTALL,
    )
    for role in _WIDE
}

# Words after a prefix that describe an observation or an action, and are no part of it.
_PADDING = r"is ?pad(ded|ding)?"
_POLICY = (
    r"(neg)?(log)?prob(s|a|as|ability|abilities)?|(neg)?log ?p[is]?|logits?|(log)?likelihoods?|"
    r"propensity|entropy|dist inputs"
)
_EXTRA = {"obs": _PADDING, "next_obs": _PADDING, "action": f"{_PADDING}|{_POLICY}"}
# Words that may do either. An observation can hold anything, so fewer are in doubt there.
_DOUBTFUL_OBS = "masks? valid pad padded padding values? timestamp ids? index idx name label"
_DOUBTFUL = _any_of(
    f"{_DOUBTFUL_OBS} masked legal avail available allowed q qs qvals? qvalues? vf adv advantages? "
    "scores? confidence cost counts? means? mu (log)?std stddev sigma var variance distribution pi "
    "noise raw clipped weights? is was random greedy source time prev previous last next"
)
_ITSELF = r"value|(id|index|idx|raw|clipped|weights?)( .*)?"  # if there is nothing else

OTHER_ID = (
    "(.*(?=(env|environment|worker)(id|idx|index|num|rank))|vec|vector|sub|parallel|infos?)?"
    "(env|environment|worker|actor|agent|player|seed|run|rank|process|thread|instance|stream|sim|"
    "session|rollout|trial|game|mdp|robot|vehicle|user|subject|patient|replica|slot)"
    "(id|idx|index|i|no|num|number|name|rank)?s?"
)
_NO_REWARD = re.compile(f"|(info|metadata).*|index|timestamps?|{OTHER_ID}")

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
        if len(listed) > 1 and role not in _SEVERAL:
            raise ConfigError(f"columns[{role!r}] takes one name, but got {names!r}.")
        result[role] = list(map(str, listed))
    return result


def likeness(header: Sequence[str], given: Columns) -> int:
    """How many roles the names in `header` could fill."""
    worded = [name for name in header if not name.lstrip("[(-+.")[:1].isdigit()]
    return sum(
        bool(given[role] and matching(header, given[role][0]))
        if role in given
        else offers(worded, role)
        for role in _DEFAULT_NAMES
    )


def assign(header: Sequence[str], given: Columns, origin: Origin) -> Columns:
    """Names by role: those `given`, and for other roles the usual ones."""
    counts = collections.Counter(header)
    found: Columns = {}
    for role, patterns in given.items():
        for pattern in patterns if role != "unused" else ():
            if not (matches := [pattern] if pattern in counts else matching(header, pattern)):
                raise origin.error(str(unknown("column", pattern, header)))
            found.setdefault(role, []).extend(matches)
            if len(matches) > 1 and role not in _WIDE:
                raise _both(matches[0], matches[1], role, origin)
    listed = {role for role in found if len(found[role]) == len(given[role])} & {"obs", "next_obs"}

    twins = pairs.twins(header, pairs.LATER)
    later = {name for names in twins.values() for name in names}
    for role in [role for role in _DEFAULT_NAMES if role not in given]:
        taken = set(given.get("unused", ())).union(*found.values())
        if role == "obs" and "next_obs" not in found:
            taken |= later
        if names := _by_default_name([name for name in header if name not in taken], role, origin):
            found[role] = names
    for role in *NEEDED, "reward":
        if role not in found and (role != "reward" or _may_hold_reward(header, found, given)):
            none = " With no rewards, pass {'reward': None} (reward=)." if role == "reward" else ""
            raise origin.error(
                f"nothing is named like the {role}: it has {words.listed(header)}. "
                f"{_how(role)}{none}"
            )
    if repeated := [name for names in found.values() for name in names if counts[name] > 1]:
        raise origin.error(f"two columns are named {repeated[0]!r}. Rename or remove one.")

    if "obs" not in listed and given.get("next_obs") != []:  # a pattern may match both roles
        theirs = set(found.get("next_obs", later))
        found["obs"] = [name for name in found["obs"] if name not in theirs] or found["obs"]
    if "next_obs" in found:
        found["next_obs"] = pairs.aligned(found["obs"], found["next_obs"], listed, origin)
    elif "next_obs" not in given:
        found |= _from_twins(found["obs"], twins, "obs" in listed, origin)
    for role in "obs", "action":
        if role not in given:
            _require_no_doubt(header, found, role, origin)
    return found


def rest(header: Sequence[str], found: Columns) -> list[str]:
    """The names that have no role."""
    taken = {""}.union(*found.values())
    return [name for name in header if name not in taken]


def may_hold_successors(found: Mapping[str, Sequence[str]], given: Columns) -> bool:
    """Whether a prefix alone made several columns the observation, with none for the next."""
    return (
        len(found["obs"]) > 1 and not {"obs", "next_obs"} & given.keys() and "next_obs" not in found
    )


def offers(header: Sequence[str], role: str) -> bool:
    """Whether a usual name for `role` is among these."""
    return any(_candidates(header, role))


def _may_hold_reward(header: Sequence[str], found: Columns, given: Columns) -> bool:
    """Whether an unused name could be an unusual one for the reward."""
    unused = set(rest(header, found)).difference(given.get("unused", ()))
    return "reward" not in given and not all(_NO_REWARD.fullmatch(words.plain(n)) for n in unused)


def _how(role: str) -> str:
    return f"Name it with columns={{{role!r}: ...}} (--columns {role}=NAME,NAME)."


def _both(first: str, second: str, role: str, origin: Origin) -> ConfigError:
    return origin.error(f"both {first!r} and {second!r} could be the {role}. {_how(role)}")


def matching(header: Sequence[str], pattern: str) -> list[str]:
    matches = re.compile(fnmatch.translate(pattern.casefold())).match
    plain = words.plain(pattern)
    return (
        [name for name in header if name == pattern]
        or words.in_order([name for name in header if matches(name.casefold())])
        or [name for name in header if "*" not in pattern and words.plain(name) == plain]
    )


def _candidates(header: Sequence[str], role: str) -> tuple[Columns, Columns, Columns]:
    """Sets of names that could fill the role: clear ones, those with a prefix, and letters."""
    clear: Columns = {}
    parts: Columns = {}
    letters: Columns = {}
    for name in header:
        if match := _STEM[role].fullmatch(words.plain(name)):
            stem, number = match.groups()
            groups = clear if len(stem) > 1 else letters
            groups.setdefault(stem if number else f"={name}", []).append(name)
        elif (
            role in _WIDE
            and (match := _PART[role].match(name.strip()))
            and not _has(_EXTRA[role], _part(name, role))
        ):
            parts.setdefault(words.plain(match[1]), []).append(name)
    return clear, parts, letters


def _by_default_name(header: Sequence[str], role: str, origin: Origin) -> list[str]:
    clear, parts, letters = _candidates(header, role)
    if not (options := clear or parts or letters):
        return []
    (stem, names), *others = options.items()
    if others:
        raise _both(names[0], others[0][1][0], role, origin)
    if options is parts:
        return names
    if beside := [name for name in parts.get(stem, []) if not _has(_DOUBTFUL, _part(name, role))]:
        raise _in_doubt(beside, names, role, origin)
    return words.in_order(names)


def _part(name: str, role: str) -> str:
    """The words after the role's prefix."""
    match = _PART[role].match(name.strip())
    return " ".join(words.split(match[2])) if match else ""


def _has(pattern: str, text: str) -> bool:
    """Whether a word matches, maybe with a number. But q1 is a joint, and no Q-value."""
    return bool(re.search(rf"\b(?!q\d)({pattern})\d*\b", text))


def _from_twins(obs: list[str], twins: Columns, listed: bool, origin: Origin) -> Columns:
    """The next observation, if it is spelled as obs_x_next is."""
    later = [name for each in obs for name in twins.get(each, [])]
    if all(len(twins.get(each, [])) == 1 for each in obs):
        return {"next_obs": later}
    if later and not listed:
        raise pairs.unpaired(obs, later, origin)
    return {}


def _require_no_doubt(header: Sequence[str], found: Columns, role: str, origin: Origin) -> None:
    """Raise if a prefix has gathered columns that may only describe the role."""
    parts = {name: _part(name, role) for name in found[role]}
    if role == "action":
        doubtful = [name for name, part in parts.items() if _has(_DOUBTFUL, part)]
    else:
        # As obs_mask, or obs_x_mask beside obs_x. One that the next observation has is a part.
        paired = set(map(pairs.subject, found.get("next_obs", [])))
        owners = {"", *parts.values()}
        ending = re.compile(rf"(.*?) ?\b(?:is )?(?:{_any_of(_DOUBTFUL_OBS)})(?: \d+)?")
        doubtful = [
            name
            for name, part in parts.items()
            if (match := ending.fullmatch(part)) and match[1] in owners
            if pairs.subject(name) not in paired
        ]
        earlier = pairs.twins(header, pairs.EARLIER) if not paired else {}
        if name := next((name for name in parts if name in earlier), None):
            raise origin.error(
                f"beside {earlier[name][0]!r}, {name!r} may be the next observation. {pairs.HOW}"
            )
    alone = len({part.partition(" ")[0] for part in parts.values()}) == 1
    if alone and all(re.fullmatch(_ITSELF, part) for part in parts.values()):
        doubtful = doubtful if _candidates(header, role)[2] else []
    if doubtful:
        raise _in_doubt(doubtful, [name for name in parts if name not in doubtful], role, origin)


def _in_doubt(doubtful: list[str], sure: list[str], role: str, origin: Origin) -> ConfigError:
    beside = f", beside {words.listed(sure)}" if sure else ""
    return origin.error(
        f"{words.listed(doubtful)} may or may not belong to the {role}{beside}. {_how(role)}"
    )
