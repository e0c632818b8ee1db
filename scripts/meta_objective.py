"""Evolves PPO's objective. Each candidate is judged by a whole training run, and one vmap runs all.

The objective is a drift with four numbers, searched by evolution strategies as in Lu et al. (2022).
It starts out too cautious to learn much in the short budget.
"""

import argparse

import jax
import jax.numpy as jnp
import optax

import jaxrl
from jaxrl import envs
from jaxrl.agents import PPO

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--generations", type=int, default=12)
parser.add_argument("--pairs", type=int, default=8, help="Of mirrored candidates.")
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()
SPREAD = 0.5

jaxrl.setup()
train = jaxrl.make_train(
    envs.make("CartPole-v1"), steps=8192, num_evals=1, num_logs=1, eval_episodes=1
)
agent = PPO(num_envs=8, num_minibatches=4, hidden_sizes=(16,), learning_rate=1e-2)


class Drift(jaxrl.Struct):
    """A pytree, so that its numbers are traced."""

    log_weights: jax.Array  # for a ratio below and above 1, by the sign of the advantage

    def __call__(self, ratio, advantage, clip):
        weight = jnp.exp(self.log_weights)[(ratio > 1).astype(int), (advantage > 0).astype(int)]
        return (weight * jnp.abs(advantage) * (ratio - 1) ** 2 - ratio * advantage).mean()


@jax.jit
@jax.vmap
def fitness(log_weights, key):
    """The mean return while training, which rewards learning early."""
    result = train(agent.replace(surrogate=Drift(log_weights=log_weights)), key)
    return result.metrics["episode_return"][0]


def main():
    search_key, test_key = jax.random.split(jax.random.key(options.seed))
    first = mean = jnp.full((2, 2), 3.0)
    optimizer = optax.adam(0.3)
    opt_state = optimizer.init(mean)
    for generation in range(options.generations):
        noise_key, run_key = jax.random.split(jax.random.fold_in(search_key, generation))
        noise = jax.random.normal(noise_key, (options.pairs, *mean.shape))
        keys = jnp.tile(jax.random.split(run_key, options.pairs), 2)  # a pair shares its luck
        scores = fitness(mean + SPREAD * jnp.concatenate([noise, -noise]), keys)
        better = jnp.sign(scores[: options.pairs] - scores[options.pairs :])
        change, opt_state = optimizer.update(-jnp.tensordot(better, noise, 1), opt_state)
        mean = optax.apply_updates(mean, change)
        print(f"Generation {generation}: {scores.mean():.1f}", flush=True)

    keys = jax.random.split(test_key, 2 * options.pairs)
    before, after = (fitness(jnp.stack([x] * len(keys)), keys).mean() for x in (first, mean))
    print(f"Weights: {' '.join(f'{weight:.2f}' for weight in jnp.exp(mean).ravel())}")
    print(f"On fresh seeds, from {before:.1f} at first to a mean training return: {after:.1f}")


main()
