"""How much does search help at Connect Four? It needs the extra `pgx`."""

import jaxrl
from jaxrl import agents, envs

jaxrl.setup()

env = envs.make("pgx/connect_four")  # against random legal moves
agent = agents.preset("gumbel", env).agent
grid = {"num_simulations": [2, 16]}
sweep = jaxrl.sweep(agent, env, steps=50_000, seeds=2, grid=grid, eval_at_start=True)
print(sweep)
sweep.plot("tree_search.png")

returns = jaxrl.evaluate(sweep.best().policy, env, episodes=1000, seed=1000)
print(f"Best, with no search: return {returns.mean():.2f}, where a win is 1 and a loss -1")
