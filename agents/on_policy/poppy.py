"""Poppy (Grinsztajn et al., 2023, arXiv:2210.03475), for the travelling salesman problem (TSP)."""

from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl import Clock, ConfigError, Discrete, Spec, field
from jaxrl.agents.base import ActOutput, AgentState, GradientAgent, shared
from jaxrl.parts import actors, transformers
from jaxrl.parts.updates import Metrics, Obs, Params, apply_gradients, gradient
from jaxrl.sources import Instances

__all__ = ["Poppy"]

TSP = {"coordinates", "position", "trajectory", "action_mask"}  # an observation's entries
_Pair = tuple[jax.Array, jax.Array]


class Encoder(nn.Module):
    """From coordinates (instance, city, 2) to an embedding of each city."""

    width: int
    blocks: tuple[nn.Module, ...]

    @nn.compact
    def __call__(self, coordinates: jax.Array) -> jax.Array:
        x = nn.Dense(self.width)(4 * coordinates - 2)
        for block in self.blocks:
            x = block(x)
        return nn.LayerNorm()(x)


class Decoder(nn.Module):
    """A tour (instance, start, city) from each of the first cities, and its log-probability."""

    num_heads: int
    num_starts: int

    @nn.compact
    def __call__(self, cities: jax.Array, key: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        def step(carry: _Pair, noise: jax.Array) -> tuple[_Pair, _Pair]:
            current, unvisited = carry  # The current city is one-hot.
            glimpse = transformers.attend(
                start + current @ last, keys, values, self.num_heads, unvisited
            )
            logits = 10 * jnp.tanh(glimpse @ targets.mT / width**0.5)
            logits = jax.nn.log_softmax(actors.masked(logits, unvisited))
            city = (logits + noise).argmax(axis=2).astype(jnp.int32)
            current = jax.nn.one_hot(city, count, dtype=jnp.float32)
            return (current, unvisited & (current == 0)), (city, (current * logits).sum(axis=2))

        size, count, width = cities.shape
        first, last, keys, values, targets = jnp.split(nn.Dense(5 * width)(cities), 5, axis=2)
        start = first[:, : self.num_starts]
        shape = (size, self.num_starts, count)
        current = jnp.broadcast_to(jnp.eye(*shape[1:], dtype=jnp.float32), shape)
        noise = jnp.zeros(count - 1) if key is None else jax.random.gumbel(key, (count - 1, *shape))
        tour, log_prob = jax.lax.scan(step, (current, current == 0), noise)[1]
        tour = jnp.concatenate([current.argmax(axis=2)[None].astype(jnp.int32), tour])
        return jnp.moveaxis(tour, 0, 2), log_prob.sum(axis=0)


class Poppy(GradientAgent):
    """A population of decoders on one attention encoder. Only the best on a problem learns from it.

    It first trains them as one, the parent, as POMO does. It acts by the shortest of their tours.

    >>> tsp = envs.make("jumanji/TSP-v1", num_cities=6)
    >>> run = jaxrl.train(agents.Poppy(), tsp, steps=320)
    """

    num_decoders: int = field(default=4, static=True, min=2, help="Size of the population.")
    num_starts: int | None = field(
        default=None, static=True, min=1, help="Start cities that each tries. By default all."
    )
    parent_fraction: float = field(default=0.5, min=0, max=1, help="Pretraining's part of a run.")
    num_heads: int = field(default=4, static=True, min=1, help="Attention heads.")
    num_envs: int = shared("num_envs", 32, help="Problem instances in an update.")

    learning_rate_decay: float = 1.0
    max_grad_norm: float | None = 1.0
    network: ClassVar[str] = "auto"  # type: ignore[misc]
    normalize_obs: ClassVar[bool] = False  # type: ignore[misc]

    action_spaces = (Discrete,)
    extension_hooks = ()

    def source(self) -> Instances:
        return Instances.of(self)

    def modules(self, spec: Any) -> tuple[Encoder, Decoder]:
        if not isinstance(spec.observation, dict) or set(spec.observation) != TSP:
            raise ConfigError("Poppy builds tours, so it needs the env jumanji/TSP-v1.")
        if (starts := self.num_starts or spec.action.n) > spec.action.n:
            raise ConfigError(f"num_starts={starts}, but there are only {spec.action.n} cities.")
        if len(set(self.hidden_sizes)) != 1:
            raise ConfigError(
                f"hidden_sizes={self.hidden_sizes} must be equal: one for each layer."
            )
        layers = self.num_heads, self.activation, self.dtype
        blocks = tuple(transformers.Block(*layers) for _ in self.hidden_sizes)
        return Encoder(self.hidden_sizes[0], blocks), Decoder(self.num_heads, starts)

    def init(self, key: jax.Array, spec: Spec) -> AgentState:
        encoder, decoder = self.modules(spec)
        keys = jax.random.split(key)
        cities, encoder_params = encoder.init_with_output(keys[0], spec.zeros()["coordinates"])
        parent = decoder.init(keys[1], cities, None)
        clones = jax.tree.map(lambda x: jax.lax.broadcast(x, [self.num_decoders]), parent)
        params = {"encoder": encoder_params, "decoders": clones}
        return AgentState.init(self, key, spec, params)

    def solve(
        self, params: Params, spec: Spec, coordinates: jax.Array, key: jax.Array | None
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Tours shaped (decoder, instance, start, city), their lengths and log-probabilities."""
        encoder, decoder = self.modules(spec)
        cities = encoder.apply(params["encoder"], coordinates)
        keys = None if key is None else jax.random.split(key, self.num_decoders)
        decode: Any = jax.vmap(decoder.apply, (0, None, 0))
        tours, log_prob = decode(params["decoders"], cities, keys)
        path = coordinates[jnp.arange(len(coordinates))[None, :, None, None], tours]
        lengths = jnp.linalg.norm(path - jnp.roll(path, 1, axis=3), axis=4).sum(axis=3)
        return tours, lengths, log_prob

    def init_memory(self, state: AgentState, batch_size: int) -> jax.Array:
        """The tour to follow, once there is one."""
        return jnp.zeros((batch_size, *state.spec.observation["trajectory"].shape), jnp.int32)

    def act(self, state: AgentState, memory: Any, obs: Obs, key: jax.Array | None) -> ActOutput:
        def planned() -> jax.Array:
            tours, lengths, _ = self.solve(state.params, state.spec, obs["coordinates"], key)
            winner = lengths.min(axis=2).argmin(axis=0)
            best = tours[winner, rows, lengths[winner, rows].argmin(axis=1)]
            return jnp.where(is_new[:, None], best, memory)

        is_new = ~memory.any(axis=1)
        rows = jnp.arange(len(memory))
        tour = jax.lax.cond(is_new.any(), planned, lambda: memory)
        unvisited = jnp.take_along_axis(obs["action_mask"], tour, axis=1)
        return tour[rows, unvisited.argmax(axis=1)], tour, ()

    def learn(
        self, state: AgentState, batch: Obs, key: jax.Array, clock: Clock
    ) -> tuple[AgentState, Metrics]:
        def loss(params: Params) -> tuple[jax.Array, Metrics]:
            _, lengths, log_prob = self.solve(params, state.spec, batch["coordinates"], key)
            best, second = jnp.sort(lengths, axis=0)[:2]
            pomo_advantage = lengths.mean(axis=(0, 2), keepdims=True) - lengths
            poppy_advantage = self.num_decoders * (lengths == best[None]) * (second - best)[None]
            loss = -(jnp.where(is_parent, pomo_advantage, poppy_advantage) * log_prob).mean()
            return loss, {
                "actor_loss": loss,
                "episode_return": -lengths.mean(),
                "best_return": -best.min(axis=1).mean(),
                "entropy": -log_prob.mean(),
            }

        def tied(x: jax.Array) -> jax.Array:  # Equal gradients keep the clones equal.
            return jnp.where(is_parent, x.mean(axis=0, keepdims=True), x)

        is_parent = clock.progress <= self.parent_fraction
        grads, metrics = gradient(loss)(state.params)
        grads["decoders"] = jax.tree.map(tied, grads["decoders"])
        optimizer = self.make_optimizer(self.learning_rate_at(state, clock))
        return apply_gradients(optimizer, state, grads), metrics
