"""The base of every built-in agent: its networks, optimisers and extensions, and its state."""

from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxrl import Agent, Clock, ConfigError, Source, Spec, Struct, field
from jaxrl.agents import _overrides
from jaxrl.extensions import Extension, _stack
from jaxrl.parts import networks, optimizers, schedules
from jaxrl.parts.networks import Activation, Torso
from jaxrl.parts.normalizers import ObsNormalizer
from jaxrl.parts.optimizers import Optimizer
from jaxrl.parts.schedules import Scheduled
from jaxrl.parts.updates import Metrics, Obs, Params
from jaxrl.sources import Rollout, Rollouts

_Source = TypeVar("_Source", bound=Source)


class GradientAgent(Agent):
    """An agent with networks and an optimiser. It has no `source`, `init`, `act` or `learn`.

    A subclass changes a default by giving only the value, as in `activation = "tanh"`.

    >>> isinstance(agents.PPO(), agents.base.GradientAgent)
    True
    """

    learning_rate: float | Scheduled = field(default=1e-3, min=0, help="Learning rate.")
    learning_rate_decay: float = field(
        default=0.0,
        min=0,
        max=1,
        help="Linear annealing: the fraction of the rate lost by the end.",
    )
    max_grad_norm: float | None = field(
        default=None, min=1e-9, help="Gradient clipping by global norm, for each optimiser."
    )
    normalize_obs: bool = field(default=True, static=True, help="Normalise vector observations.")
    network: Torso = field(
        default="auto",
        static=True,
        help="Torso: auto, mlp, cnn, simba, pointer, moore or a module.",
    )
    hidden_sizes: tuple[int, ...] = field(
        default=(64, 64), static=True, min=1, help="Widths of the hidden layers."
    )
    activation: Activation = field(default="relu", static=True, help="Hidden layers' activation.")
    dtype: str = field(default="float32", static=True, help="Compute dtype: float32 or bfloat16.")
    optimizer: Optimizer = field(default="adam", static=True, help="Name, or optax optimiser.")
    extensions: tuple[Extension, ...] = field(
        default=(), help="Methods that change the agent, in order: Novelty 'CostLimit(limit=10)'."
    )

    weights: ClassVar[tuple[str, ...]] = ("params", "obs_normalizer")
    #: The hooks of an `Extension` that it can run. An extension that needs another is refused.
    extension_hooks: ClassVar[tuple[str, ...]] = ("observe", "rewards", "loss", "update")
    #: The parts of `params` that `max_grad_norm` spares. A clipped scalar is little but a sign.
    unclipped: ClassVar[tuple[str, ...]] = ("temperature",)
    _step: ClassVar[_stack.Step | None] = None  # while `learn` runs, if there are extensions

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "extensions", _stack.checked(self.extensions))
        self.source()  # checks its sizes
        if self.all_extensions:
            _stack.check(self)
            self._check_overrides()
        optimizers.check(self.optimizer, self.learning_rate, default=type(self).learning_rate)
        for network in self.network, getattr(self, "critic_network", None) or self.network:
            networks.check(network, self.activation, self.dtype)

    def _check_overrides(self) -> None:
        observes = not isinstance(self.source(), Rollouts) and any(
            "observe" in each.hooks for each in _stack.bound(self)
        )
        for name in ("update", "observe") if observes else ("update",):
            if vars(GradientAgent)[name] not in _overrides.reached(type(self), name):
                rename = ", or rename it to `learn`" if name == "update" else ""
                raise ConfigError(
                    f"{type(self).__name__}.{name} would skip the hooks of its extensions. Call "
                    f"super().{name} in it{rename}."
                )

    def learn(self, state: Any, batch: Any, key: jax.Array, clock: Clock) -> tuple[Any, Metrics]:
        """The algorithm's step on one batch. Returns the new state and metrics."""
        raise NotImplementedError(
            f"{type(self).__name__} must define learn(state, batch, key, clock)"
        )

    def update(self, state: Any, batch: Any, key: jax.Array, clock: Clock) -> tuple[Any, Metrics]:
        """`learn`, with the hooks of the extensions around it."""
        _overrides.check_bases(type(self))  # type: ignore[arg-type]
        if self.all_extensions:
            return _stack.update(self, state, batch, key, clock)
        return self.learn(state, batch, key, clock)

    def observe(self, state: Any, rollout: Rollout, clock: Clock) -> Any:
        """Shows new steps to the extensions. An override calls it."""
        if not self.all_extensions or isinstance(self.source(), Rollouts):  # as `update` does then
            return state
        return _stack.observe(self, state, rollout, clock)

    @property
    def all_extensions(self) -> tuple[Extension, ...]:
        """`extensions`. An agent that is a preset of one, as `RND` is, puts that in front."""
        return self.extensions

    def init_extensions(self, key: jax.Array, spec: Spec) -> tuple[Any, ...]:
        """Their states, for `AgentState.extensions`. `key` may be that of `init`."""
        return _stack.init(self, key, spec) if self.all_extensions else ()

    def extension_source(self, source: _Source) -> _Source:
        """`source`, or the one that the extensions need in its place."""
        return _stack.source(self, source)  # type: ignore[return-value]

    def extension_advantages(self, advantage: jax.Array) -> jax.Array:
        """The rollout's advantages, after the extensions' hooks."""
        return advantage if self._step is None else self._step.advantages(advantage)

    def with_extension_loss(
        self, loss: jax.Array, metrics: Metrics, policy: Callable[[], Any], obs: Obs
    ) -> tuple[jax.Array, Metrics]:
        """The actor's loss and metrics, with the extensions' terms for the raw observations `obs`.

        `policy()` gives its distribution there, its actions, or if those are discrete their values.
        """
        term = None if self._step is None else self._step.loss(policy, obs)
        if term is None:
            return loss, metrics
        return loss + term, metrics | {"extension_loss": term}

    def inputs(self, state: Any, obs: Obs) -> Obs:
        """Raw observations as the networks take them: normalised and encoded."""
        return networks.encode(state.spec.observation, state.obs_normalizer(obs))

    def make_torso(
        self, spec: Spec, network: Torso | None = None, layer_norm: bool = False
    ) -> nn.Module:
        """The torso that `network` names, or else the field of that name."""
        layers = self.hidden_sizes, self.activation, layer_norm, self.dtype
        return networks.torso(network or self.network, spec.observation, *layers)

    def make_optimizer(self, learning_rate: ArrayLike = 0.0) -> optax.GradientTransformation:
        """With gradient clipping. Its state does not depend on the rate."""
        return optimizers.build(self.optimizer, learning_rate, self.max_grad_norm)

    def optimizer_of(self, part: str, rate: ArrayLike) -> optax.GradientTransformation:
        """That of `params[part]`, for an agent with an optimiser for each."""
        if part in self.unclipped:
            return optimizers.build(self.optimizer, rate, None)
        return self.make_optimizer(rate)

    def init_optimizers(self, params: Params) -> dict[str, optax.OptState]:
        """The state of each part's optimiser."""
        return {part: self.optimizer_of(part, 0.0).init(x) for part, x in params.items()}

    def learning_rate_at(self, state: Any, clock: Clock) -> jax.Array:
        """After its schedule or its annealing."""
        now = clock.progress, state.updates
        return schedules.value(self.learning_rate, *now, decay=self.learning_rate_decay)


class AgentState(Struct):
    """What every `GradientAgent` carries from one update to the next. A subclass adds its own.

    >>> state = agents.base.AgentState.create(agent, spec, params={}, opt_state=())
    >>> state = agents.base.AgentState.init(agent, key, spec, params={})
    """

    params: Params  # a network's, or a dict of them by name: "actor", "critic"
    opt_state: optax.OptState  # likewise
    obs_normalizer: ObsNormalizer
    updates: jax.Array  # gradient steps so far: the critic's, if there are several optimisers
    extensions: tuple[Any, ...] = ()  # the state of each
    spec: Spec = field(static=True)

    @classmethod
    def create(
        cls,
        agent: GradientAgent,
        spec: Spec,
        params: Params,
        opt_state: optax.OptState,
        obs_epsilon: float = 0.0,
        **fields: Any,
    ) -> Self:
        """Before any update. The normaliser adds `obs_epsilon` to each standard deviation."""
        return cls(
            params=params,
            opt_state=opt_state,
            obs_normalizer=ObsNormalizer.init(spec.observation, agent.normalize_obs, obs_epsilon),
            updates=jnp.int32(0),
            spec=spec,
            **fields,
        )

    @classmethod
    def init(
        cls, agent: GradientAgent, key: jax.Array, spec: Spec, params: Params, **fields: Any
    ) -> Self:
        """`create`, with the extensions' states. Without `opt_state`, there is one optimiser."""
        if "opt_state" not in fields:
            fields["opt_state"] = agent.make_optimizer().init(params)
        return cls.create(
            agent, spec, params, extensions=agent.init_extensions(key, spec), **fields
        )
