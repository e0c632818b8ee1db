"""Gumbel AlphaZero (Danihelka et al., 2022), alone or in self-play."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import optax

from jaxrl import Clock, Discrete, Spec, field
from jaxrl.agents.base import ActOutput, GradientAgent, shared
from jaxrl.agents.ppo import PPOState
from jaxrl.parts import actors, batches, losses, networks, search
from jaxrl.parts.normalizers import RewardScaler
from jaxrl.parts.updates import Metrics, Obs, Params, minimize
from jaxrl.sources import Planning, Rollout

if TYPE_CHECKING:
    import distrax

__all__ = ["Gumbel"]

_Node = tuple[Any, jax.Array]  # the env's state, and whether its episode is done


class Gumbel(GradientAgent):
    """In training, Monte Carlo tree search (MCTS) with the env's own `step` chooses each action.

    The network learns to imitate the search. It alone is the policy, which needs no simulator.

    >>> run = jaxrl.train(agents.Gumbel(num_simulations=4), envs.make("CartPole-v1"), steps=2_048)
    """

    gamma: float = shared("gamma", 0.99)
    gae_lambda: float = field(default=0.95, min=0, max=1, help="Lambda of the TD(lambda) target.")
    value_coef: float = field(default=0.5, min=0, help="Weight of the value loss.")
    num_simulations: int = field(default=16, static=True, min=1, help="Simulator steps per action.")
    num_actions: int = field(
        default=16, static=True, min=1, help="Candidates at the root, at most."
    )
    value_scale: float | None = field(
        default=None, min=0, help="c_scale, on Q beside the logits: 0.1, or in self-play 0.05."
    )
    prior_temperature: float | None = field(
        default=None, min=1, help="Divides the root's logits: 1, or in self-play 2."
    )
    normalize_reward: bool = field(default=True, static=True, help="Divide by the return's std.")

    num_envs: int = shared("num_envs", 32)
    rollout_length: int = shared("rollout_length", 32)
    epochs: int = shared("epochs", 4)
    num_minibatches: int = shared("num_minibatches", 8)

    critic_network: networks.Torso | None = shared("critic_network", None)
    learning_rate_decay: float = 1.0
    max_grad_norm: float | None = 0.5

    action_spaces = (Discrete,)
    extension_hooks = ("observe", "loss", "update")  # The search sees the env's rewards.
    weights: ClassVar[Any] = ("params", "obs_normalizer", "reward_scaler.moments")

    def __post_init__(self) -> None:
        super().__post_init__()
        batches.check_minibatches(self.num_minibatches, self.num_envs, self.rollout_length)

    def source(self) -> Planning:
        return Planning.of(self)

    def model(self, spec: Spec) -> actors.ActorCritic:
        torsos = self.make_torso(spec), self.make_torso(spec, self.critic_network)
        return actors.ActorCritic(spec.action, *torsos)

    def predict(
        self, params: Params, state: PPOState, obs: Obs
    ) -> tuple["distrax.Distribution", jax.Array]:
        """The prior over actions, and the value."""
        return self.model(state.spec).apply(params, self.inputs(state, obs))

    def init(self, key: jax.Array, spec: Spec) -> PPOState:
        params = networks.init(self.model(spec), key, spec)
        scaler = RewardScaler.init(self.num_envs) if self.normalize_reward else None
        return PPOState.init(self, key, spec, params, reward_scaler=scaler)

    def act(self, state: PPOState, memory: Any, obs: Obs, key: jax.Array | None) -> ActOutput:
        prior, _ = self.predict(state.params, state, obs)
        return prior.mode() if key is None else prior.sample(seed=key), memory, ()

    def state_value(self, state: PPOState, memory: Any, obs: Obs) -> jax.Array:
        return state.unscaled(self.predict(state.params, state, obs)[1])

    def plan(
        self, state: PPOState, obs: Obs, env_state: Any, step: Callable[..., Any], key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The actions, and the improved policy that the network is to imitate."""

        def expand(key: jax.Array, node: _Node, action: jax.Array) -> search.Node:
            obs, after, reward, terminated, truncated, info = step(key, node[0], action, True)
            prior, value = self.predict(state.params, state, obs)
            reward = reward if state.reward_scaler is None else state.reward_scaler(reward)
            discount = self.discount(info)
            # Nothing follows an episode's end. A truncation is paid the value that it cuts off.
            reward += jnp.where(truncated & ~terminated, discount * value, 0)
            done = node[1] | terminated | truncated
            return search.Node(
                state=(after, done),
                logits=jnp.where(done[:, None], 0, prior.logits),
                value=jnp.where(done, 0, value),
                reward=jnp.where(node[1], 0, reward),
                discount=jnp.where(done, 0, discount),
            )

        prior, value = self.predict(state.params, state, obs)
        info = jax.eval_shape(lambda: step(key, env_state, prior.mode(), True))[5]
        # A softer search keeps self-play from narrowing to one line of play.
        scale, temperature = (0.05, 2.0) if "turn_passes" in info else (0.1, 1.0)
        scale = scale if self.value_scale is None else self.value_scale
        temperature = temperature if self.prior_temperature is None else self.prior_temperature
        node = env_state, jnp.zeros(len(value), bool)
        root = search.Node(node, prior.logits / temperature, value)
        settings = self.num_simulations, self.num_actions, scale
        return search.gumbel(key, root, expand, *settings, state.spec.allowed(obs))

    def discount(self, info: Any) -> jax.Array:
        """In self-play it is negative where the next value is the opponent's."""
        return jnp.where(dict(info).get("turn_passes", False), -self.gamma, self.gamma)

    def learn(
        self, state: PPOState, batch: Rollout, key: jax.Array, clock: Clock
    ) -> tuple[PPOState, Metrics]:
        def critic(obs: Obs) -> jax.Array:
            return self.predict(state.params, state, obs)[1]

        def step(
            state: PPOState, minibatch: tuple[Obs, jax.Array, jax.Array]
        ) -> tuple[PPOState, Metrics]:
            optimizer = self.make_optimizer(self.learning_rate_at(state, clock))
            return minimize(optimizer, self.loss, state, *minibatch, key=key)

        if state.reward_scaler is not None:
            scaler = state.reward_scaler.update(batch.reward, batch.done, self.gamma)
            state = state.replace(reward_scaler=scaler)
            batch = batch.replace(reward=scaler(batch.reward))
        value = batch.values(critic)
        next_value = batch.next_values(value, critic)
        ends = batch.terminated, batch.truncated
        discount = self.discount(batch.info)
        gae = losses.gae(batch.reward, value, next_value, *ends, discount, self.gae_lambda)
        target = value + gae
        rows = batches.flatten((batch.obs, batch.extras, target))
        state, metrics = batches.epochs(key, step, state, rows, self.num_minibatches, self.epochs)
        state = state.replace(obs_normalizer=state.obs_normalizer.update(batch.obs))
        return state, metrics | {"explained_variance": losses.explained_variance(value, target)}

    def loss(
        self, params: Params, state: PPOState, obs: Obs, improved: jax.Array, target: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        prior, value = self.predict(params, state, obs)
        actor_loss = -(improved * prior.logits).sum(axis=1).mean()
        value_loss = optax.l2_loss(value, target).mean()
        metrics = {
            "actor_loss": actor_loss,
            "value_loss": value_loss,
            "entropy": prior.entropy().mean(),
        }
        loss = actor_loss + self.value_coef * value_loss
        return self.with_extension_loss(loss, metrics, lambda: prior, obs)
