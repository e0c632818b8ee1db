"""What the commands print about a preset and a result."""

import sys
from collections.abc import Callable
from itertools import compress
from typing import Any

import numpy as np

from jaxrl import Run, Sweep, agents
from jaxrl._data import scores
from jaxrl._utils.errors import NonFiniteError
from jaxrl.tuning import Search

References = tuple[float, float] | None


def note(text: str) -> None:
    print(f"jaxrl: {text}", file=sys.stderr)


def general_preset(
    learner: Any, env: Any, hardware: str = "auto", say: Callable[[str], None] = note
) -> None:
    """Say so if a class of agents has no preset for this env, or this name of one."""
    name = getattr(env, "name", env)
    if not isinstance(learner, type) or (agent := agents.presets._kind(learner)) is None:
        return  # It takes no preset at all.
    served = getattr(learner, "action_spaces")  # noqa: B009
    if hasattr(env, "action_space") and not isinstance(env.action_space, served):
        return  # The run is about to be refused, and no tuning would help.
    if name is not None and agents.presets._is_general(agent, env, hardware):
        say(
            f"{agent} has no preset for {name}, so it starts from defaults that were tuned on "
            "small tasks. `jaxrl tune` searches for better ones."
        )


def result(found: Run | Sweep | Search, data: Any = None) -> None:
    """Print it. If it is partial or has failed, go on to end as such a run does."""
    speed = ""
    if isinstance(found, Search):
        print(found)
    else:
        own = np.ones((1, 1), bool) if isinstance(found, Run) else found._own
        _scores(found, own[0], data)
        total = (found.steps.max(axis=-1, initial=0) * own.sum(axis=1)).sum()
        speed = f" ({total / found.timing.train_s:,.0f} steps/s)"
    print(str(found.timing).capitalize() + speed)
    if not found.finished:
        raise KeyboardInterrupt
    final = found.test if isinstance(found, Search) else found
    if isinstance(final, Sweep) and final.failed[final._own].all():
        raise NonFiniteError("Every member has failed. --debug on one finds the line that did it.")


def _scores(found: Run | Sweep, own: np.ndarray, data: Any) -> None:
    """`own` is False for the seeds of other shards."""
    env = found.env if isinstance(found, Run) else found._experiment.members[0].problem.simulator
    steps = found.steps.max(initial=0)
    if not steps or (isinstance(found, Sweep) and any(found.configs)):
        print(found)
        return
    seeds, shard = ([found.seed], "") if isinstance(found, Run) else (found.seeds, found._shard)

    def finals(values: np.ndarray) -> np.ndarray:
        return values[..., -1].reshape(-1, len(own))[0, own]

    if env is None:
        _metrics({n: finals(x) for n, x in found.metrics.items()}, f"After {steps:,} steps{shard}")
    else:
        print(f"Greedy return after {steps:,} steps{shard}")
        references = scores.references(data) or scores.references(env.name)
        returns(
            [f"seed {seed}" for seed in compress(seeds, own)], finals(found.returns), references
        )


def returns(names: list[str], finals: Any, references: References) -> None:
    lines = dict(zip(names, finals, strict=True))
    if len(finite := [final for final in finals if np.isfinite(final)]) > 1:
        lines["median"] = np.median(finite)
    for name, final in lines.items():
        score = references and f"  (normalised {scores.normalized_score(final, references):.1f})"
        print(f"  {name:<8} {final:10.2f}{score or ''}")


def _metrics(finals: dict[str, np.ndarray], title: str) -> None:
    last = {name: f"{values.mean():.4g}" for name, values in finals.items()}
    print(f"{title:<24}{'trained on':>12}{'held out':>12}")
    for name, value in last.items():
        if not name.startswith("held_out_"):
            print(f"  {name:<22}{value:>12}{last.get(f'held_out_{name}', ''):>12}")
