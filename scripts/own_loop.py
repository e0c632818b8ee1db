"""A new agent and a training loop of your own, from jaxrl's parts: advantage actor-critic.

The agent also works, as it is, in `jaxrl.train` and `jaxrl.sweep`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxrl
from jaxrl import envs
from jaxrl.parts import actors, batches, losses, networks, optimizers
from jaxrl.sources import Collector, Rollout, Rollouts


class State(jaxrl.Struct):
    params: Any
    opt_state: optax.OptState
    model: actors.ActorCritic = jaxrl.field(static=True)


class A2C(jaxrl.Agent):
    learning_rate: float = 3e-3
    gamma: float = 0.99
    entropy_coef: float = 3e-3
    num_envs: int = jaxrl.field(default=16, static=True)
    rollout_length: int = jaxrl.field(default=16, static=True)

    def source(self) -> Rollouts:
        return Rollouts(num_envs=self.num_envs, rollout_length=self.rollout_length)

    def init(self, key: jax.Array, spec: jaxrl.Spec) -> State:
        model = actors.ActorCritic(spec.action, actor=networks.MLP(), critic=networks.MLP())
        params = model.init(key, spec.zeros())
        return State(params=params, opt_state=optimizers.build("adam", 0).init(params), model=model)

    def act(self, state: State, memory: Any, obs: Any, key: jax.Array | None) -> tuple[Any, ...]:
        policy, _ = state.model.apply(state.params, obs)
        return policy.mode() if key is None else policy.sample(seed=key), memory, ()

    def update(
        self, state: State, batch: Rollout, key: jax.Array, clock: jaxrl.Clock
    ) -> tuple[State, dict[str, jax.Array]]:
        def critic(obs: Any) -> jax.Array:
            return state.model.apply(state.params, obs)[1]

        obs, action = batches.flatten((batch.obs, batch.action))
        value = critic(obs).reshape(batch.reward.shape)
        next_value = batch.next_values(value, critic)
        flags = batch.terminated, batch.truncated
        reward = (1 - self.gamma) * batch.reward  # so that values stay below 1
        advantage = losses.gae(reward, value, next_value, *flags, self.gamma, 0.9).ravel()

        def loss(params: Any) -> jax.Array:
            policy, prediction = state.model.apply(params, obs)
            actor_loss = -(policy.log_prob(action) * advantage).mean()
            actor_loss -= self.entropy_coef * policy.entropy().mean()
            return actor_loss + losses.value_loss(prediction, value.ravel() + advantage)

        total, grads = jax.value_and_grad(loss)(state.params)
        optimizer = optimizers.build("adam", self.learning_rate * (1 - clock.progress))
        params, opt_state = optimizers.step(optimizer, state.params, grads, state.opt_state)
        return state.replace(params=params, opt_state=opt_state), {"loss": total}


def train(agent: A2C, env: jaxrl.Env, key: jax.Array, iterations: int) -> tuple[Any, jax.Array]:
    """Returns the policy, and the mean return of the training episodes in each tenth of the run."""
    agent_key, env_key, loop_key = jax.random.split(key, 3)

    def iterate(carry: tuple[State, Collector], iteration: jax.Array) -> tuple[Any, jaxrl.Mean]:
        state, collector = carry
        collect_key, update_key = jax.random.split(jax.random.fold_in(loop_key, iteration))
        collector, rollout, episodes = collector.collect(
            env, agent, state, collect_key, agent.rollout_length
        )
        state, _ = agent.update(state, rollout, update_key, jaxrl.Clock(iteration, iterations))
        return (state, collector), episodes["episode_return"]

    start = agent.init(agent_key, jaxrl.Spec.of(env)), Collector.start(env, env_key, agent.num_envs)
    (state, _), returns = jax.lax.scan(iterate, start, jnp.arange(iterations))
    total, count = (x.reshape(10, -1).sum(axis=1) for x in returns)
    return jaxrl.Policy.of(agent, state, env), total / count


if __name__ == "__main__":
    jaxrl.setup()
    env = envs.make("CartPole-v1")
    policy, curve = jax.jit(train, static_argnums=3)(A2C(), env, jax.random.key(0), 1000)
    print("Training return:", *(f"{value:.0f}" for value in curve))
    print(f"Greedy return: {jaxrl.evaluate(policy, env).mean():.1f}")
