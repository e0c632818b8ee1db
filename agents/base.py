"""What the agents have in common: fields and their checks. Each algorithm is in its own file."""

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
from jaxrl.extensions._cost_limit import cost_of
from jaxrl.parts import critics, networks, optimizers, schedules
from jaxrl.parts.networks import Activation, Torso
from jaxrl.parts.normalizers import ObsNormalizer
from jaxrl.parts.optimizers import Optimizer
from jaxrl.parts.schedules import Scheduled
from jaxrl.parts.updates import Metrics, Obs
from jaxrl.sources import Rollout, Rollouts

__all__ = ["AgentState", "GradientAgent", "check_choice", "cost_of", "q_ensemble", "shared"]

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
        default="auto", static=True, help="Torso: auto, mlp, cnn, simba, pointer or a module."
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
    _step: ClassVar[_stack.Step | None] = None  # while `learn` runs, if there are extensions

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "extensions", _stack.checked(self.extensions))
        self.source()  # checks its sizes
        if self.extensions:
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
        """The algorithm's own step on one batch. Returns the new state and metrics."""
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
        for extension in self.all_extensions:
            source = extension.source(source)  # type: ignore[assignment]
        return source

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
        return (
            (loss, metrics) if term is None else (loss + term, metrics | {"extension_loss": term})
        )

    def inputs(self, state: Any, obs: Any) -> Any:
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

    def learning_rate_at(self, state: Any, clock: Clock) -> jax.Array:
        """After its schedule or its annealing."""
        now = clock.progress, state.updates
        return schedules.value(self.learning_rate, *now, decay=self.learning_rate_decay)


class AgentState(Struct):
    """What every `GradientAgent` carries from one update to the next. A subclass adds its own.

    >>> state = agents.base.AgentState.create(agent, spec, params={}, opt_state=())
    """

    params: Any  # a network's, or a dict of them by name: "actor", "critic"
    opt_state: Any  # likewise
    obs_normalizer: ObsNormalizer
    updates: jax.Array  # gradient steps so far: the critic's, if there are several optimisers
    extensions: tuple[Any, ...] = ()  # the state of each
    spec: Spec = field(static=True)

    @classmethod
    def create(
        cls,
        agent: GradientAgent,
        spec: Spec,
        params: Any,
        opt_state: Any,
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


def q_ensemble(agent: Any, spec: Spec) -> critics.Ensemble:
    """The critics of an agent with the fields `num_critics`, `critic_network` and `layer_norm`.

    >>> agents.base.q_ensemble(agents.SAC(num_critics=5), spec).size
    5
    """
    network = agent.critic_network
    sizes = getattr(agent, "critic_sizes", None)
    torso = agent.make_torso(spec, network, agent.layer_norm)
    if sizes is not None:
        if not isinstance(network or agent.network, str):
            raise ConfigError(
                f"critic_sizes={sizes} would do nothing to your own {type(torso).__name__}. Set "
                "critic_sizes=None, or name the critic's torso, as in critic_network='mlp'."
            )
        torso = torso.clone(hidden_sizes=sizes)
    joint = networks.MLP(agent.hidden_sizes, agent.activation, agent.layer_norm, agent.dtype)
    return critics.Ensemble(spec.action, agent.num_critics, torso, joint)


def check_choice(agent: Any, name: str, *choices: Any) -> None:
    """Raise a `ConfigError` unless a field is one of `choices`.

    >>> agents.base.check_choice(agents.TD3(), "noise", "white", "pink")
    """
    if (value := getattr(agent, name)) not in choices:
        raise ConfigError(f"{name}={value!r} must be {' or '.join(map(repr, choices))}.")


def shared(name: str, default: Any, help: str | None = None) -> Any:
    """A `field` that several agents have, with the help, range and staticness that all give it.

    >>> class Discounting(agents.BC):
    ...     gamma: float = agents.base.shared("gamma", 0.99)
    """
    if name not in _SHARED:
        raise ConfigError(f"{name!r} is none of {', '.join(_SHARED)}. Use jaxrl.field for it.")
    options, text = _SHARED[name]
    return field(default=default, help=help or text, **options)


_FRACTION = {"min": 0, "max": 1}
_COUNT = {"static": True, "min": 1}
_STATIC = {"static": True}
_SHARED: dict[str, tuple[dict[str, Any], str]] = {
    "gamma": (_FRACTION, "Discount factor."),
    "tau": (_FRACTION, "Polyak averaging coefficient of the target networks. 1 is a hard copy."),
    "clip": ({"min": 0}, "Clip range of the probability ratio."),
    "entropy_coef": ({"min": 0}, "Weight of the entropy bonus."),
    "temperature": ({"min": 0}, "Initial entropy temperature (alpha)."),
    "epsilon_start": (_FRACTION, "Initial epsilon of epsilon-greedy exploration."),
    "epsilon_end": (_FRACTION, "Final epsilon."),
    "epsilon_fraction": ({"min": 1e-9}, "Fraction of the run over which epsilon is annealed."),
    "exploration_noise": ({"min": 0}, "Action noise's standard deviation."),
    "noise": (_STATIC, "Colour of the exploration noise: white, or pink, which is correlated."),
    "target_period": (_COUNT, "Updates per target update."),
    "target_noise": ({"min": 0}, "Standard deviation of the target policy smoothing noise."),
    "target_noise_clip": ({"min": 0}, "Clip of the target policy smoothing noise."),
    "reward_scale": ({}, "Factor on rewards."),
    "reward_shift": ({}, "Added to rewards, after scaling."),
    "inverse_temperature": ({"min": 0}, "Beta, on advantages. 0 clones."),
    "max_weight": ({"min": 1e-9}, "Clip of the advantage weights."),
    # Rollouts
    "num_envs": (_COUNT, "Parallel envs."),
    "rollout_length": (_COUNT, "Steps of each env in a rollout."),
    "epochs": (_COUNT, "Epochs over each rollout."),
    "num_minibatches": (_COUNT, "Minibatches in an epoch."),
    # Replay
    "buffer_size": (_COUNT, "Capacity of the replay buffer, in transitions."),
    "batch_size": (_COUNT, "Transitions in an update."),
    "warmup_steps": ({"static": True, "min": 0}, "Env steps before the first update."),
    "updates_per_step": (_STATIC, "Updates per step of all envs: the UTD ratio x num_envs."),
    "n_step": (_COUNT, "Length of the n-step returns."),
    "policy_delay": (_COUNT, "Critic updates per actor update."),
    "hindsight": (_STATIC, "Hindsight experience replay (HER), for an env with goals."),
    "prioritized": (_STATIC, "Prioritised experience replay (PER)."),
    "priority_exponent": (_FRACTION, "PER's alpha."),
    "importance_exponent": (_FRACTION, "PER's initial beta, annealed to 1."),
    # Data sets
    "held_out": (_STATIC, "Fraction of episodes held out for validation, if there is no env."),
    "reward_unit": (_STATIC, "Reward normalisation, from the data: rms, returns or raw."),
    "online": (_STATIC, "Fine-tune online. Only then do the envs and the buffer count."),
    "offline_share": (_STATIC, "Fraction of each online batch that is from the data set."),
    # Critics
    "num_critics": (_COUNT, "Size of the Q ensemble. 2 is clipped double Q-learning."),
    "critic_network": (_STATIC, "The critic's torso, if unlike the actor's."),
    "critic_sizes": (_COUNT, "The critic's hidden_sizes, if unlike the actor's."),
    "num_atoms": (_COUNT, "Quantiles or bins of a distributional head."),
    "layer_norm": (_STATIC, "LayerNorm in the default torsos of the value networks."),
}
