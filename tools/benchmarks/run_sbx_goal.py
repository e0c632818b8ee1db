"""SBX's side of the race to a score, on Gymnasium's envs. Call `run_sbx_goal.py TASK SEED`."""

import gymnasium
import numpy as np
import sbx
from goals import EPISODES, NUM_EVALS
from published import SBX
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from stopwatch import Stopwatch


def greedy_return() -> float:
    """The episodes run side by side, in Gymnasium's own vector env."""
    obs, playing, total = eval_env.reset()[0], np.ones(EPISODES, bool), 0.0
    while playing.any():
        seen = env.normalize_obs(obs) if isinstance(env, VecNormalize) else obs
        action = model.predict(seen, deterministic=True)[0]
        obs, reward, terminated, truncated, _ = eval_env.step(action)
        total += (reward * playing).sum()
        playing &= ~(terminated | truncated)
    return total / EPISODES


class Evaluations(BaseCallback):
    """Each comes straight after an update."""

    done = 0

    def _on_rollout_start(self) -> None:
        if (due := model.num_timesteps * NUM_EVALS // steps) > self.done:
            self.done = due
            watch.trained()
            watch.evaluated(model.num_timesteps, greedy_return())

    _on_training_end = _on_rollout_start

    def _on_step(self) -> bool:
        return True


watch = Stopwatch()
watch.leave_out_compiling()
steps, settings = SBX[watch.task]
env = make_vec_env(watch.goal.env, settings.pop("n_envs", 1), watch.seed)
if settings.pop("normalize", False):
    env = VecNormalize(env)
eval_env = gymnasium.make_vec(watch.goal.env, EPISODES)
eval_env.reset(seed=watch.seed + 1_000_000)
model = getattr(sbx, watch.goal.agent.upper())("MlpPolicy", env, seed=watch.seed, **settings)
watch.start()
model.learn(steps, Evaluations())
watch.finish()
