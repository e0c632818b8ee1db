"""What the commands print about a preset and a result."""

import sys
from typing import Any

import numpy as np

from jaxrl import Run, Sweep, agents
from jaxrl._data import scores
from jaxrl.tuning import Search

References = tuple[float, float] | None


def general_preset(learner: Any, env: Any, hardware: str = "auto") -> None:
    """Say so if a class of agents has no preset for this env, or this name of one."""
    name = getattr(env, "name", env)
    if not isinstance(learner, type) or (agent := agents.presets._kind(learner)) is None:
        return  # It takes no preset at all.
    served = getattr(learner, "action_spaces")  # noqa: B009
    if hasattr(env, "action_space") and not isinstance(env.action_space, served):
        return  # The run is about to be refused, and no tuning would help.
    if name is not None and agents.presets._is_general(agent, env, hardware):
        print(
            f"jaxrl: {agent} has no preset for {name}, so it starts from defaults that were tuned "
            "on small tasks. `jaxrl tune` searches for better ones.",
            file=sys.stderr,
        )


def result(found: Run | Sweep | Search, data: Any = None) -> None:
    """Print it. If it is partial, go on to end as any interrupted command does."""
    speed = ""
    if isinstance(found, Search):
        print(found)
    else:
        seeds = [found.seed] if isinstance(found, Run) else found.seeds
        _scores(found, seeds, data)
        total = found.steps.max(axis=-1, initial=0).sum() * len(seeds)
        speed = f" ({total / found.timing.train_s:,.0f} steps/s)"
    print(str(found.timing).capitalize() + speed)
    if not found.finished:
        raise KeyboardInterrupt


def _scores(found: Run | Sweep, seeds: list[int], data: Any) -> None:
    env = found.env if isinstance(found, Run) else found._experiment.members[0].problem.simulator
    steps = found.steps.max(initial=0)
    if not steps or (isinstance(found, Sweep) and any(found.configs)):
        print(found)
    elif env is None:
        _metrics(found.metrics, steps)
    else:
        print(f"Greedy return after {steps:,} steps")
        references = scores.references(data) or scores.references(env.name)
        returns([f"seed {seed}" for seed in seeds], found.returns[..., -1].reshape(-1), references)


def returns(names: list[str], finals: Any, references: References) -> None:
    lines = dict(zip(names, finals, strict=True))
    if len(finite := [final for final in finals if np.isfinite(final)]) > 1:
        lines["median"] = np.median(finite)
    for name, final in lines.items():
        score = references and f"  (normalised {scores.normalized_score(final, references):.1f})"
        print(f"  {name:<8} {final:10.2f}{score or ''}")


def _metrics(metrics: dict[str, np.ndarray], steps: int) -> None:
    last = {name: f"{values[..., -1].mean():.4g}" for name, values in metrics.items()}
    print(f"{f'After {steps:,} steps':<24}{'trained on':>12}{'held out':>12}")
    for name, value in last.items():
        if not name.startswith("held_out_"):
            print(f"  {name:<22}{value:>12}{last.get(f'held_out_{name}', ''):>12}")
