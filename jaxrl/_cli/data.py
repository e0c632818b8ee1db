"""`jaxrl data info` and `jaxrl data collect`, and the flags that say how to read a file."""

import argparse
import os
import warnings
from pathlib import Path
from typing import Any

import jaxrl
from jaxrl import agents
from jaxrl._cli import flags, importing, lending, names, report
from jaxrl._data import preferences
from jaxrl._data.episodes import ENDINGS
from jaxrl._data.formats import layouts
from jaxrl._data.tables.names import ROLES
from jaxrl._utils.errors import ConfigError, whole

_FILE_HELP = "HDF5, npz, CSV, Parquet or JSON Lines; a folder; or a Minari id."
_LOAD_OPTIONS = [
    "columns",
    "layout",
    "env_axis",
    "normalized_actions",
    "decimal",
    "endings",
    "max_episode_steps",
    "terminals_reset",
]


def add_data_flags(parser: argparse.ArgumentParser, text: str = _FILE_HELP) -> None:
    group = parser.add_argument_group("Offline data")
    group.add_argument("--data", metavar="FILE", help=text)
    group.add_argument(
        "--preferences",
        metavar="FILE",
        help="For IPL: a table with the columns first, second, length and maybe label.",
    )
    _add_load_flags(group)


def _add_load_flags(group: Any) -> None:
    add = group.add_argument
    add(
        "--columns",
        nargs="+",
        action=flags.Pairs,
        type=_role,
        metavar="ROLE=NAMES",
        help=f"Unusual names, as in obs=x,speed 'action=motor_*'. Roles: {', '.join(ROLES)}.",
    )
    add("--layout", choices=layouts.CHOICES, help="If the file leaves that open.")
    add("--env-axis", type=int, choices=[0, 1], help="1 for [time, env], 0 for [env, time].")
    add(
        "--normalized-actions",
        action=argparse.BooleanOptionalAction,
        help="Whether -1 and 1 stand for the bounds of its actions.",
    )
    add("--decimal", choices=[".", ","], metavar="MARK", help="A table's decimal mark: . or ,")
    add("--endings", choices=ENDINGS, help="What to take the ends of episodes for.")
    add("--max-episode-steps", type=flags.count, metavar="N", help="The limit, if it is unmarked.")
    add(
        "--terminals-reset",
        action=argparse.BooleanOptionalAction,
        help="Whether a termination ends its episode. In antmaze it does not.",
    )


def _role(text: str) -> tuple[str, list[str]]:
    role, equals, columns = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form ROLE=NAME,NAME")
    return role, [name for name in columns.split(",") if name]


def read(options: argparse.Namespace, env: Any = None) -> Any:
    """The data set of `options.data`, if there is one."""
    given = {name: value for name in _LOAD_OPTIONS if (value := getattr(options, name)) is not None}
    table = getattr(options, "preferences", None)
    if options.data is None:
        if given or table:
            name = next(iter(given), "preferences").replace("_", "-")
            raise ConfigError(f"--{name} is about --data, so needs it.")
        return None
    given["columns"] = dict(given.get("columns", []))
    if env is not None:
        given |= {"observation_space": env.observation_space, "action_space": env.action_space}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*does not say why")  # the summary has it
        data = jaxrl.data.load(options.data, **given)
    return data if table is None else preferences.with_table(data, table, options.decimal)


def add_info_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="FILE", help=_FILE_HELP)
    add = parser.add_argument
    add("--reference", metavar="FILE", help="A data set whose coverage counts as a SACo of 1.")
    add(
        "--reference-scores",
        nargs="+",
        metavar="X",
        help="For TQ: a random policy's return and an expert's, or a D4RL task such as hopper.",
    )
    add("--bins", type=flags.count, default=10, metavar="N", help="For SACo. (default: 10)")
    _add_load_flags(parser)


def info(options: argparse.Namespace) -> None:
    """Show a file's format, shapes, episodes, returns and coverage, and what was assumed."""
    data = read(options)
    ends = options.reference_scores
    reference = (
        read(argparse.Namespace(**vars(options) | {"data": options.reference}))
        if options.reference
        else None
    )
    ends = ends[0] if ends and len(ends) == 1 else ends
    found = jaxrl.data.quality(data, reference, reference_scores=ends, bins=options.bins)
    tq = "unknown without --reference-scores" if found["tq"] is None else f"{found['tq']:.3g}"
    basis = "transitions" if reference is None else "reference's"
    pairs = f"{found['unique_pairs']:,} distinct state-action pairs, as a fraction of the {basis}"
    print(f"{data}\n  {'TQ':<14}{tq}\n  {'SACo':<14}{found['saco']:.3g} ({pairs})")


def add_collect_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    text = "random; an online agent, which is trained first; or a run's folder or a policy's file."
    add("policy", help=text)
    text = "A name from `jaxrl list`, or file.py:Name. Commas put a run's own envs before it."
    add("env", help=text)
    add("--out", type=Path, required=True, metavar="FILE", help="A new file, such as data.h5.")
    add("--steps", type=flags.count, default=100_000, metavar="N", help="(default: 100k)")
    add(
        "--train-steps",
        type=flags.count,
        metavar="N",
        help="Fewer than the preset's, for medium data.",
    )
    add("--greedy", action="store_true", help="Take the best action, and not a sampled one.")
    add("--epsilon", type=float, default=0.0, metavar="X", help="Fraction of random actions.")
    add("--seed", type=int, default=0, metavar="S", help="(default: 0)")
    flags.add_env_params(parser)
    lending.add_agent_flag(parser)


def collect(options: argparse.Namespace) -> None:
    """Record a policy's episodes in a file."""
    if os.path.exists(options.out):
        raise ConfigError(f"--out {options.out} exists. Remove it, or choose another name.")
    flags.check_writable("--out", options.out)
    whole("steps", options.steps)
    if not 0 <= options.epsilon <= 1:
        raise ConfigError(f"--epsilon {options.epsilon} must be in [0, 1].")
    jaxrl.setup()
    env = names.env(names.split(options.env)[-1], dict(options.env_params))
    dataset = jaxrl.data.collect(
        _policy(options, env),
        env,
        steps=options.steps,
        seed=options.seed,
        greedy=options.greedy,
        epsilon=options.epsilon,
    )
    dataset.save(options.out)
    print(f"{dataset}\nSaved in {options.out}")


def _policy(options: argparse.Namespace, env: jaxrl.Env) -> Any:
    name = options.policy
    is_agent = name in ("random", *agents.names()) or importing.is_reference(name)
    if not is_agent and os.path.exists(name):
        if options.train_steps is not None:
            raise ConfigError(f"{name} is trained already, so leave out --train-steps.")
        found = lending.opened(options, Path(name))[0]
        found = found if isinstance(found, jaxrl.Policy | jaxrl.Run) else found.best()
        return getattr(found, "policy", found)
    if options.agent is not None:
        raise ConfigError(f"--agent is for a run's folder or a policy's file, but {name} is none.")
    if name == "random":
        return name
    learner = names.agent(name)
    agent, steps = names.preset(learner, env, "auto", {})
    report.general_preset(learner, env)
    if (steps := steps if options.train_steps is None else options.train_steps) is None:
        raise ConfigError(f"{name} has no preset to take a budget from. Give --train-steps.")
    run = jaxrl.train(agent, env, steps=steps, seed=options.seed, num_evals=1)
    if not run.finished:
        raise KeyboardInterrupt
    return run.policy
