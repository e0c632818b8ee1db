"""How many updates per step does SAC need on Pendulum? Two ratios, two rates, four seeds each."""

import jaxrl
from jaxrl import envs
from jaxrl.agents import SAC

jaxrl.setup()

env = envs.make("Pendulum-v1")
# The ratio sets the length of a loop, so each value is a program. The rates and seeds share it.
for ratio in 0.25, 1:
    agent = SAC(updates_per_step=ratio)
    sweep = jaxrl.sweep(agent, env, steps=8_000, seeds=4, grid={"learning_rate": [1e-3, 3e-3]})
    print(f"{ratio} updates per step, in {sweep.timing.train_s:.0f} s\n{sweep}")
    sweep.plot(f"sac-{ratio}.png")

# The winner was picked on its evaluations, so score it on other episodes.
returns = jaxrl.evaluate(sweep.best().policy, env, episodes=100, seed=1000)
print(f"Best at {ratio} update per step: return {returns.mean():.1f} on 100 new episodes")
