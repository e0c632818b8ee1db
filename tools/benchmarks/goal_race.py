"""The race to a score: the seconds from a fresh process to a goal, with published settings."""

import sys
from collections.abc import Collection
from typing import Any

import peers
import sides
from goals import GOALS
from published import PUBLISHED

FIRST_SEED = 1000


def race(
    name: str, seeds: int, machine: dict[str, Any], rivals: Collection[str] = peers.PEERS
) -> dict[str, list[dict[str, Any]]]:
    """Each side's runs. Once half of the seeds have missed, so has the median, and it stops."""
    chosen = [peer for peer, tasks in PUBLISHED.items() if name in tasks and peer in rivals]
    entrants = ["jaxrl", *(peer for peer in chosen if peers.can_race(peer, machine["backend"]))]
    results: dict[str, list[dict[str, Any]]] = {side: [] for side in entrants}
    for seed in range(FIRST_SEED, FIRST_SEED + seeds):
        for side, runs in results.items():
            if 2 * sum(not run["reached"] for run in runs) < seeds:
                runs.append(_run(side, name, seed, machine))
                print(f"{name}, {side}, seed {seed}: {runs[-1]}", file=sys.stderr)
    return results


def _run(side: str, name: str, seed: int, machine: dict[str, Any]) -> dict[str, Any]:
    peer, limit_s = side if side in PUBLISHED else None, GOALS[name].limit_s
    try:
        found = sides.run(f"{side}_goal", name, seed, peer=peer, seconds=limit_s)
    except sides.OutOfTime:
        return {"reached": False, "limit_s": limit_s}
    sides.check_backend(side, found.pop("backend"), machine)
    return found
