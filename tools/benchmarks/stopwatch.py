"""Times one side of the race to a score, from the moment that its process was spawned."""

import json
import math
import os
import sys
import time
from typing import Any, NoReturn

from goals import GOALS


class Stopwatch:
    """For a script called as `SCRIPT TASK SEED`. What no lap has counted is the start."""

    def __init__(self) -> None:
        self.task, self.seed = sys.argv[1], int(sys.argv[2])
        self.goal = GOALS[self.task]
        self._spawned = float(os.environ["SPAWNED_AT"])
        self._spent = {"train_s": 0.0, "eval_s": 0.0}
        self._compiling: list[tuple[float, float]] = []
        self._last = 0, -math.inf
        self.start()

    def start(self) -> None:
        self._mark = time.time()

    def trained(self) -> None:
        self._lap("train_s")

    def evaluated(self, steps: Any, score: Any) -> None:
        """Ends the process if the score is the goal's or more."""
        self._lap("eval_s")
        self._last = int(steps), float(score)
        if self._last[1] >= self.goal.score:
            self.finish()

    def finish(self) -> NoReturn:
        self.report(*self._last, **self._spent)

    def report(self, steps: int, score: float, train_s: float, eval_s: float) -> NoReturn:
        total_s = time.time() - self._spawned
        found = {
            "reached": score >= self.goal.score,
            "total_s": total_s,
            "start_s": total_s - train_s - eval_s,
            "train_s": train_s,
            "steps": steps,
            "return": score if math.isfinite(score) else None,
            "backend": sys.modules["jax"].default_backend() if "jax" in sys.modules else "cpu",
        }
        print(json.dumps(found), flush=True)
        os._exit(0)  # which also works in a callback of a compiled program

    def leave_out_compiling(self) -> None:
        """For a library that compiles as it goes. Tracing and lowering are left out too."""
        import jax

        def note(event: str, began: float, ended: float, **_: Any) -> None:
            if event.startswith("/jax/core/compile/"):
                self._compiling.append((began, ended))

        jax.monitoring.register_event_time_span_listener(note)

    def trained_in_jit(self, key: Any) -> Any:
        """Draw the evaluation from the key that this returns, so that it waits for the lap."""
        import jax

        def lap(key: Any) -> Any:
            self.trained()
            return key

        return jax.pure_callback(lap, key, key, vmap_method="expand_dims")

    def evaluated_in_jit(self, steps: Any, score: Any) -> None:
        import jax

        jax.debug.callback(self.evaluated, steps, score)

    def _lap(self, part: str) -> None:
        now = time.time()
        for began, ended in [*sorted(self._compiling), (now, now)]:  # One may be inside another.
            self._spent[part] += max(0.0, began - self._mark)
            self._mark = max(self._mark, ended)
        self._compiling.clear()
