"""jaxrl's side of the race to a score: `run_jaxrl_goal.py TASK SEED` prints one line of JSON."""

import machine
import old_triton
from goals import EPISODES, NUM_EVALS
from stopwatch import Stopwatch

import jaxrl

watch = Stopwatch()
jaxrl.setup()
if machine.backend() == "gpu":
    old_triton.allow()
agent, steps = jaxrl.agents.preset(watch.goal.agent, watch.goal.env)
run = jaxrl.train(
    agent,
    jaxrl.envs.make(watch.goal.env),
    steps=steps,
    seed=watch.seed,
    num_evals=NUM_EVALS,
    eval_episodes=EPISODES,
    stop_at=watch.goal.score,
)
watch.report(int(run.steps[-1]), float(run.returns[-1]), run.timing.train_s, run.timing.eval_s)
