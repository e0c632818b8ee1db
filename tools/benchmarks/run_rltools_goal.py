"""RLtools' side of the race to a score: `run_rltools_goal.py TASK SEED` prints a line of JSON."""

import numpy as np
from goals import NUM_EVALS
from published import RLTOOLS
from run_rltools import compiled_state, greedy_return
from stopwatch import Stopwatch

watch = Stopwatch()
steps, settings = RLTOOLS[watch.task]
size = settings.get("N_ENVIRONMENTS", 1) * settings.get("ON_POLICY_RUNNER_STEPS_PER_ENV", 1)
state = compiled_state(watch.goal.agent, watch.seed, STEP_LIMIT=steps // size, **settings)
rng = np.random.default_rng(watch.seed)
watch.start()
for iterations in np.array_split(np.arange(1, steps // size + 1), NUM_EVALS):
    for _ in iterations:
        state.step()
    watch.trained()
    watch.evaluated(size * iterations[-1], greedy_return(state, rng))
watch.finish()
