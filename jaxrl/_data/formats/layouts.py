"""What each tool that writes data sets means by its keys. docs/offline-data.md has the table."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl._data.formats import lerobot, quirks, reagent
from jaxrl._data.formats.alignments import ALIGNMENTS, Alignment
from jaxrl._data.origin import Origin
from jaxrl._data.rows import Rows, Source
from jaxrl._data.tables import names, words


class Layout(NamedTuple):
    title: str
    #: Patterns that each match one of a file's keys, or with "!" none. A layout without any is
    #: known by the file's structure.
    keys: str = ""
    fits: Callable[[Any], bool] = lambda source: True
    shows_dummies: bool = False  # whether only those tell its alignment from another
    #: Keys by role, of which the first that the file has is taken. Others go by the usual names.
    columns: Mapping[str, str] = {}
    alignment: str = "steps"
    valid: Callable[[Any], list[np.ndarray]] | None = None  # each buffer's rows, oldest first
    env_axis: int | None = None
    endings: str | None = None  # what they are, if no flag says
    terminals_reset: bool | None = None
    done_at_limits: bool = False
    normalized_actions: bool | None = False  # None where that is one of the tool's settings
    mend: Callable[[Rows, Any], None] = lambda rows, source: None  # once rows are in order
    note: str = ""

    def given(self, header: list[str], custom: names.Columns) -> names.Columns:
        """The user's columns, and for other roles this layout's."""
        taken = set().union(*custom.values())
        known = {
            role: [key for key in keys.split() if key not in taken and names.matching(header, key)]
            for role, keys in self.columns.items()
        }
        return {r: keys[:1] for r, keys in known.items() if keys or r not in names.NEEDED} | custom


_DREAMER = Layout(
    "DreamerV2",
    "is_first is_terminal|discount",
    lambda source: source.shape("discount") != (),
    shows_dummies=True,
    columns={"obs": "observation obs state image vector", "unused": "stepid"},
    alignment="ars",
    terminals_reset=False,
    normalized_actions=True,
    mend=quirks.numbered_choices,
)
_D3RLPY = Layout("d3rlpy 1", "episode_terminals", mend=quirks.d3rlpy)
_OGBENCH = Layout(
    "OGBench",
    "observations actions terminals",
    quirks.is_ogbench,
    columns={
        "last": "valids terminals",
        "terminated": "",
        "continues": "masks",
        "reward": "rewards",
    },
    alignment="sar",
    endings="truncated",
    terminals_reset=False,
    mend=quirks.ogbench,
    note="As in OGBench, 'terminals' marks time limits, and only 'masks' terminate. If not, pass "
    "endings='terminated' (--endings), or layout='steps' (--layout) if each row is a step too.",
)
#: The first that fits a file is taken.
LAYOUTS = {
    "minari": Layout("Minari", columns={"info": "infos"}, terminals_reset=False),
    "d3rlpy2": Layout("d3rlpy 2", terminals_reset=False),
    "imitation": Layout(
        "imitation",
        columns={"reward": "rews", "done": "terminal"},
        done_at_limits=True,
    ),
    "robomimic": Layout(
        "robomimic",
        columns={
            "obs": "obs",
            "action": "actions",
            "reward": "rewards",
            "terminated": "dones",
            "done": "",
        },
        terminals_reset=False,
        note="In robomimic, 'dones' marks success, a demonstration's last step, or both. Each is "
        "taken for a termination, which stops bootstrapping but ends no episode early. If that is "
        "wrong, pass endings='truncated' (--endings).",
    ),
    "tianshou": Layout(
        "Tianshou",
        "_size|_lengths last_index _meta/act",
        columns={
            "obs": "_meta/obs",
            "next_obs": "_meta/obs_next",
            "action": "_meta/act",
            "reward": "_meta/rew",
            "terminated": "_meta/terminated",
            "truncated": "_meta/truncated _meta/info/TimeLimit.truncated",
            "done": "_meta/done",
        },
        valid=quirks.tianshou_rows,
        terminals_reset=True,
        done_at_limits=True,
        normalized_actions=None,
    ),
    "sb3": Layout(
        "Stable-Baselines3",
        "pos full actions dones",
        lambda source: source.shape("pos") == (),
        valid=quirks.sb3_rows,
        env_axis=1,
        done_at_limits=True,
        normalized_actions=True,
        mend=quirks.sb3,
    ),
    "lerobot": Layout(
        "LeRobot",
        "observation.+ episode_index frame_index",
        columns={"reward": "next.reward reward rewards rew"},
        done_at_limits=True,
        mend=lerobot.mend,
    ),
    "reagent": Layout(
        "ReAgent",
        reagent.KEYS,
        columns={
            "episode": "episode episode_id mdp_id",
            "step": "sequence_number",
            "continues": "",
            "unused": "not_terminal",
        },
        mend=reagent.mend,
    ),
    "rllib": Layout(
        "RLlib", "eps_id|new_obs eps_id|dones", done_at_limits=True, normalized_actions=None
    ),
    "d3rlpy0": _D3RLPY._replace(
        title="d3rlpy up to 1.0", keys="episode_terminals discrete_action !version", alignment="rsa"
    ),
    "d3rlpy1": _D3RLPY,
    "rlds": Layout(
        "RLDS",
        "is_last is_first|is_terminal !stepid",
        shows_dummies=True,
        columns=_DREAMER.columns,
        alignment="sar",
        terminals_reset=False,
    ),
    "dreamerv2": _DREAMER._replace(keys=_DREAMER.keys + " !stepid", fits=quirks.is_not_rlds),
    "dreamerv3": _DREAMER._replace(
        title="DreamerV3", keys="is_first is_last is_terminal !discount", alignment="rsa"
    ),
    "exorl": _DREAMER._replace(
        title="ExORL", keys="discount !is_first|is_last|(is_)?(termina|truncat|timeout|done).*"
    ),
    "ogbench": _OGBENCH,
    "ogbench_dict": _OGBENCH._replace(keys=_OGBENCH.keys + " next_observations", alignment="steps"),
    "masks": Layout(
        "masks",
        "masks next_observations",
        columns={"continues": "masks", "last": "dones_float episode_terminals episode_end is_last"},
    ),
    "tensorforce": Layout(
        "Tensorforce",
        "terminal reward",
        quirks.is_trace,
        columns={"obs": "states/*", "action": "actions/*"},
        terminals_reset=True,
        mend=quirks.tensorforce,
        note="As in Tensorforce, a 'terminal' of 1 is a termination, and 2 a time limit.",
    ),
    "stable_baselines": Layout("stable-baselines", "episode_starts"),
    "neorl": Layout("NeoRL", "index", quirks.lists_starts, mend=quirks.neorl),
    "d4rl": Layout("D4RL", "observations actions terminals"),
    "steps": Layout("", ".*"),
}
#: What `layout=` takes. The others are known for sure, or add nothing to "steps".
CHOICES = [name for name, layout in LAYOUTS.items() if layout.alignment != "steps"]
CHOICES += "d3rlpy1", "ogbench_dict", "steps"


def candidates(source: Source, given: names.Columns) -> list[str]:
    """The layouts that a file may have, of which `settled` picks one."""
    header = "\n".join(map(words.plain, source.header))
    has_successors = bool(given.get("next_obs", names.offers(source.header, "next_obs")))

    def has(pattern: str) -> bool:
        found = re.search(f"^({re.sub('[!_/]', '', pattern)})$", header, re.MULTILINE)
        return bool(found) != pattern.startswith("!")

    def fits(layout: Layout) -> bool:
        denied = layout.columns.get("terminated") == "" and given.get("terminated")
        if denied or (has_successors and layout.alignment != "steps"):
            return False
        return bool(layout.keys) and all(map(has, layout.keys.split())) and layout.fits(source)

    first, *others = [name for name, layout in LAYOUTS.items() if fits(layout)]
    return [first, *(name for name in others if LAYOUTS[name].shows_dummies)]


def settled(candidates: list[str], columns: dict[str, Any], starts: Any, origin: Origin) -> Layout:
    """The one of them whose dummies the file has. `starts` are the first rows of its parts."""
    if not LAYOUTS[candidates[0]].shows_dummies:
        return LAYOUTS[candidates[0]]
    rows = {"first": starts} | {r: columns[r] == 1 for r in ("first", "last") if r in columns}

    def is_dummy(place: str, role: str) -> bool:
        values = jax.tree.leaves(columns.get(role))
        if (place, role) == ("first", "action") and values[0].dtype.kind != "f":
            return False  # Choice 0 is as likely as any.
        return not any(np.nan_to_num(x[rows[place]]).any() for x in values)

    def alignment(name: str) -> Alignment:
        return ALIGNMENTS[LAYOUTS[name].alignment]

    shown = [n for n in candidates if all(is_dummy(*each) for each in alignment(n).dummies)]
    if len(shown) == 1:
        return LAYOUTS[shown[0]]
    options = shown or ["rlds", "dreamerv3", "dreamerv2", "steps"]
    advice = [f"layout={name!r} if {alignment(name).description}" for name in options]
    raise origin.error(
        f"its keys and values leave its alignment open. Pass {', or '.join(advice)} (--layout)."
    )
