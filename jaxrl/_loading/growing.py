"""Adds seeds and configs to a stored sweep, and recognises the configs that are passed back."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl._describe.description import changes, describe
from jaxrl._loading import objects
from jaxrl._training import grid
from jaxrl._training.experiment import Experiment
from jaxrl._training.grid import Config
from jaxrl._utils.errors import ConfigError, within_limit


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
        given = [rest | point for rest in rests for point in given]

    def settings(config: Config) -> str:
        return _key(grid.applied(experiment.agent, experiment.env, experiment.steps, config))

    old = set(map(settings, known))
    return [config for key, config in {settings(x): x for x in given}.items() if key not in old]


def grown(experiment: Experiment, seeds: Any, configs: list[Config], source: str) -> Experiment:
    """With these configs, and those of the `seeds` that it lacks, after its own."""
    old = set(experiment.seeds)
    added = [] if seeds is None else [seed for seed in grid.seed_list(seeds) if seed not in old]
    if not (added or configs):
        return experiment
    if experiment.configs is None:
        raise ConfigError(
            f"{source} holds one run, and only a sweep can grow. Train the others with another "
            "out, and join the folders with jaxrl.results or `jaxrl table`."
        )
    return dataclasses.replace(
        experiment,
        seeds=[*experiment.seeds, *added],
        configs=[*experiment.configs, *configs],
        grown_from=[*experiment.grown_from, [len(experiment.configs), len(experiment.seeds)]],
    )


def _key(settings: Mapping[str, Any]) -> str:
    """Equal for equal settings, in which 1 is 1.0."""
    return json.dumps(json.loads(json.dumps(describe(settings)), parse_int=float), sort_keys=True)
