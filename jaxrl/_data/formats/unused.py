"""No key that bears on alignment, endings or valid rows is ignored: it is read, or refused."""

import re

from jaxrl._data.origin import Origin
from jaxrl._data.rows import Source
from jaxrl._data.tables import names, words

_TIME = "(wall|date)?time|timestamps?|date"
# Patterns for all the words of a name, with the roles that it may have. Any of those settles it.
_OF_ROWS = {
    r"(final|terminal) (obs|observations?|states?)\b.*": ("next_obs",),
    r"(no[tn] ?(done|termina)|cont(inu\w+)?$|(is )?alive).*": ("continues",),
    r"bad masks?|.*\b(truncat\w+|time ?outs?|timed out|time ?limit)\b.*": ("truncated",),
    r".*\b(dones?|terminals?|terminat\w+|absorbing|game ?over)\b.*": ("terminated", "done"),
    "(is )?last|end of episode|episode (over|ended|ends)": ("last",),
    "step ?type|alignment|(is )?(first|init|resets?|new episode)": ("first",),
    "((active|episode) )?masks?": ("continues", "valid"),
    "(is )?(valids?|filled|pad(ded|ding)?|auto ?reset)": ("valid",),
    r"(attention|valid|pad\w*) masks?": ("valid",),
}
_OF_FILES = {
    r"((crt|cur\w*) )?size|ptr|pos|full|top|idx|cursor|n(um)? (in buffer|filled|valid)": ("valid",),
    r"(\w+ )?(lengths|lens|ends|starts|offsets|indices)": ("episode",),
    "max (episode steps|path length)|time ?limit": ("max_episode_steps",),
}


def of_account(
    source: Source, found: names.Columns, given: names.Columns, settled: set[str], origin: Origin
) -> names.Columns:
    """Keys with no role that are read even so. It raises for one that would need a role.

    "ids" may tell envs apart, "time" may order rows, and "limit" may hold Gym's mark of a limit.
    """
    waived = [n for each in given.get("unused", []) for n in names.matching(source.header, each)]
    rest = names.rest(source.header, found | {"unused": waived})
    count = (source.shape(found["action"][0]) or ())[:1]
    settled = settled | given.keys() | found.keys() - {"terminated", "done"}
    columns = [n for n in rest if source.shape(n) == count and source.header.count(n) == 1]

    def named(pattern: str, unless: bool) -> list[str]:
        return [] if unless else [n for n in columns if re.fullmatch(pattern, words.plain(n))]

    is_table = count == (-1,)  # whose cells may be dicts
    infos = f"|{names.INFO}" if is_table else ""
    has_no_reasons = "done" in found and "terminated" not in found
    others = {
        "ids": named(names.OTHER_ID + infos * ("episode" not in found), "episode" in given),
        "time": named(_TIME, "step" in settled)[:1],
        "limit": named(".*timelimittruncated" + infos * has_no_reasons, "truncated" in settled)[:1],
    }
    if source.layout and names.TIME_LIMIT in rest:  # of whole episodes
        others["limit"] = [names.TIME_LIMIT]
    if "truncated" in settled and found.keys() & {"terminated", "done"}:
        settled |= {"terminated", "last"}
    if found.keys() & {"truncated", "done", "first", "last", "episode"} or source.layout:
        settled |= {"episode", "max_episode_steps"}
    for name in (name for name in rest if name not in others["limit"]):
        if (roles := _roles(name, source.shape(name), count)) and not settled.intersection(roles):
            ways = [f"columns={{{r!r}: {name!r}}}" if r in names.ROLES else f"{r}=" for r in roles]
            raise origin.error(
                f"{name!r} may bear on where episodes end, or on which rows are steps. If it does, "
                f"pass {' or '.join(ways)}. If not, pass columns={{'unused': {name!r}}} (--columns "
                f"unused={name})."
            )
    return {role: keys for role, keys in others.items() if keys}


def _roles(name: str, shape: tuple[int, ...] | None, count: tuple[int, ...]) -> tuple[str, ...]:
    """What a key may be for. Within a group, such as a file's metadata, only rows are looked at."""
    is_of_rows = (shape or ())[:1] == count
    if not is_of_rows and (shape is None or "/" in name):
        return ()
    text = " ".join(words.split(name.rpartition("/")[2]))
    patterns = _OF_ROWS if is_of_rows else _OF_FILES | _OF_ROWS
    return next((roles for each, roles in patterns.items() if re.fullmatch(each, text)), ())
