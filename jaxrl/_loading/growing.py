"""Adds seeds and configs to a stored sweep, and recognises the configs that are passed back."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl._describe.description import changes, describe, edits
from jaxrl._loading import objects
from jaxrl._loop import warm_start
from jaxrl._storage import identity
from jaxrl._training import grid
from jaxrl._training.experiment import Experiment
from jaxrl._training.grid import Config
from jaxrl._utils.errors import ConfigError, warn, within_limit


def passed_back(stored: Any, given: Sequence[Config], source: str) -> list[Config]:
    """The stored configs, in which `given` lends each value that only the user can supply."""
    offered: dict[str, dict[int, tuple[Any, Any]]] = {}
    for config in given:
        for name, value in config.items():
            if id(value) not in offered.setdefault(name, {}):
                offered[name][id(value)] = value, describe(value)

    def value_of(name: str, node: Any) -> Any:
        try:
            return objects.rebuilt(node)
        except objects.Foreign as foreign:
            alike = [
                (value, described)
                for value, described in offered.get(name, {}).values()
                if not any(changes(node, described, ()))
            ]
            if not alike:
                raise objects.NotPassedBack(
                    f"The axis {name} of {source} has {foreign}, which jaxrl cannot build by "
                    "itself. Pass it back, among that axis' values in grid= or in configs=."
                ) from None
            # Two functions of one name differ in their fingerprints alone.
            return max(alike, key=lambda each: each[1] == node)[0]

    return [
        {name: value_of(name, x) for name, x in each["dict"].items()} for each in stored["list"]
    ]


def new_configs(experiment: Experiment, given: Sequence[Config], crossed: bool) -> list[Config]:
    """Those that the sweep lacks. If `crossed`, each with all the values of its other axes."""
    known = experiment.configs or [{}]
    if crossed:
        rests = [{n: x for n, x in config.items() if n not in given[0]} for config in known]
        rests = list({_key(rest): rest for rest in rests}.values())
        within_limit("configs", len(rests) * len(given), "The grown grid")
        points = {_key({n: config[n] for n in given[0] if n in config}) for config in known}
        given = [rest | point for rest in rests for point in given if _key(point) not in points]

    def settings(config: Config) -> str:
        return _key(grid.applied(experiment.agent, experiment.env, experiment.steps, config))

    old = set(map(settings, known))
    return [config for key, config in {settings(x): x for x in given}.items() if key not in old]


def grown(experiment: Experiment, seeds: Any, configs: list[Config], source: str) -> Experiment:
    """With these configs, and those of the `seeds` that it lacks, after its own."""
    old = set(experiment.seeds)
    added = [] if seeds is None else [seed for seed in grid.seed_list(seeds) if seed not in old]
    if not (added or configs):
        if seeds is not None:
            warn(f"{source} has those seeds already, so none is added. A count is a new total.")
        return experiment
    if experiment.configs is None:
        raise ConfigError(
            f"{source} holds one run, and only a sweep can grow. Train the others with another "
            "out, and join the folders with jaxrl.results or `jaxrl table`."
        )
    if changed := _changed(experiment):
        raise ConfigError(
            f"{source} cannot grow, since {changed[0]} has changed after it began, so new members "
            "would not compare with the old. Restore that, or train them with another out."
        )
    budgets = {config.get("steps") for config in experiment.configs}
    if experiment.later_steps and {config.get("steps") for config in configs} - budgets:
        raise ConfigError(f"All of {source} has been extended to one budget, so steps is no axis.")
    return dataclasses.replace(
        experiment,
        seeds=[*experiment.seeds, *added],
        configs=[*experiment.configs, *configs],
        grown_from=[*experiment.grown_from, [len(experiment.configs), len(experiment.seeds)]],
    )


def check_init(experiment: Experiment) -> None:
    """Added configs must suit the stored weights, as those of a new sweep must suit `init`."""
    if experiment.grown_from and (weights := experiment.weights) is not None:
        problems = [group[0].problem for group in experiment.groups]
        meanings = warm_start._meanings(problems[0].agent)
        arrays = {name: x for name, x in weights.items() if name != warm_start._PARTIAL}
        is_policy = len(arrays) < len(weights)
        earlier = warm_start.Earlier(arrays, meanings, (), experiment.conventions, is_policy)
        warm_start.weights_for(earlier, problems)


def _changed(experiment: Experiment) -> list[str]:
    """What a resume has replaced or edited: this one, or an earlier one."""
    record: Any = experiment.record
    code = identity.with_edits(experiment, record)
    found = [f"the code of {name}" for name, digest in code if identity.EDITED in digest]
    for name in "agent", "env", "eval_env":
        now = describe(getattr(experiment, name))
        earlier = [start.get("replaced", {}).get(name, record[name]) for start in record["starts"]]
        for stored in [record[name], *earlier]:
            found += [".".join(each.path) for each in changes(stored, now, (name,))]
            found += edits(stored, now, (name,))
    return found


def _key(settings: Mapping[str, Any]) -> str:
    """Equal for equal settings, in which 1 is 1.0."""
    return json.dumps(json.loads(json.dumps(describe(settings)), parse_int=float), sort_keys=True)
