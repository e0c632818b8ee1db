"""Ajax's side of the race to a score: `run_ajax_goal.py TASK SEED` prints one line of JSON.

The whole run is one jit, with Ajax's own greedy evaluations. Callbacks around them take the times.
"""

from typing import Any

import ajax
import ajax.log
import gymnax
import jax
from ajax.evaluate import evaluate
from ajax.logging.wandb_logging import LoggingConfig
from goals import NUM_EVALS
from published import AJAX
from run_ajax import compiled_train
from stopwatch import Stopwatch


@jax.tree_util.register_static
class Torques:
    """Ajax hashes an env's parameters, and fails on the array (-1, 0, 1) among Acrobot's."""

    def __getitem__(self, action: jax.Array) -> jax.Array:
        return action - 1.0


def timed_evaluate(env: Any, *, rng: jax.Array, agent_state: Any, **others: Any) -> Any:
    found = evaluate(env, rng=watch.trained_in_jit(rng), agent_state=agent_state, **others)
    watch.evaluated_in_jit(agent_state.collector_state.timestep, found[0].mean())
    return found


watch = Stopwatch()
ajax.log.evaluate = timed_evaluate
steps, settings = AJAX[watch.task]
if watch.goal.env == "Acrobot-v1":
    settings["env_params"] = gymnax.make(watch.goal.env)[1].replace(available_torque=Torques())
agent = getattr(ajax, watch.goal.agent.upper())(watch.goal.env.removeprefix("brax/"), **settings)
logging = LoggingConfig(config={}, log_frequency=steps // NUM_EVALS, use_wandb=False)
train = compiled_train(agent, steps, [watch.seed], logging)
watch.start()
jax.block_until_ready(train())
watch.finish()
