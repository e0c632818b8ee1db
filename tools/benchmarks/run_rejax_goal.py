"""Rejax's side of the race to a score: `run_rejax_goal.py TASK SEED` prints one line of JSON.

The whole run is one jit. Callbacks from inside it take the times.
"""

from typing import Any

import jax
import rejax
from goals import NUM_EVALS
from published import REJAX
from run_rejax import greedy_return, params_of
from stopwatch import Stopwatch


def evaluate(algorithm: Any, state: Any, key: jax.Array) -> tuple[()]:
    key, statistics = watch.trained_in_jit(key), state.obs_rms_state
    score = greedy_return(algorithm, params_of(state), key, statistics)
    watch.evaluated_in_jit(state.global_step, score)
    return ()


watch = Stopwatch()
steps, settings = REJAX[watch.task]
algorithm = getattr(rejax, watch.goal.agent.upper()).create(
    env=watch.goal.env,
    total_timesteps=steps,
    eval_freq=-(-steps // NUM_EVALS),
    skip_initial_evaluation=True,
    **settings,
)
algorithm, key = algorithm.replace(eval_callback=evaluate), jax.random.PRNGKey(watch.seed)
compiled = jax.jit(lambda key: params_of(algorithm.train(key)[0])).lower(key).compile()
watch.start()
jax.block_until_ready(compiled(key))
watch.finish()
