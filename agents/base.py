"""What the agents have in common: fields and their checks. Each algorithm is in its own file."""

from typing import Any, ClassVar, Self

import jax

from jaxrl import Box, Clock, ConfigError, Discrete, Spec
from jaxrl.agents._fields import check_choice, check_context, shared
from jaxrl.agents._gradient import AgentState, GradientAgent
from jaxrl.data import Dataset
from jaxrl.extensions._cost_limit import cost_of
from jaxrl.parts import critics, networks
from jaxrl.parts.normalizers import RewardUnit
from jaxrl.parts.updates import Params
from jaxrl.sources import Mixed, Offline, Replay, Rollout, Transitions

__all__ = [
    "ActOutput",
    "ActorCriticState",
    "AgentState",
    "FineTuningAgent",
    "GradientAgent",
    "OfflineAgent",
    "ReplayAgent",
    "check_choice",
    "check_context",
    "cost_of",
    "q_ensemble",
    "shared",
]

#: What `act` returns: `(actions, memory, extras)`.
ActOutput = tuple[jax.Array, Any, Any]


class ActorCriticState(AgentState):
    """The state of SAC and the offline agents. Each part of `params` has an optimiser.

    >>> params = {"actor": jnp.zeros(2), "critic": jnp.ones(2)}
    >>> print(agents.base.ActorCriticState.init(agent, key, spec, params).target_params)
    [1. 1.]
    """

    target_params: Any  # the critic's, unless `init` is given others
    reward_unit: RewardUnit  # 1, unless it comes from a data set

    @classmethod
    def init(
        cls, agent: GradientAgent, key: jax.Array, spec: Spec, params: Params, **fields: Any
    ) -> Self:
        """Before any update. `fields` add to these defaults, or replace them."""
        defaults = {
            "opt_state": agent.init_optimizers(params),
            "target_params": params["critic"],
            "reward_unit": RewardUnit.init(),
            "obs_epsilon": 1e-3,
        }
        return super().init(agent, key, spec, params, **defaults | fields)


class ReplayAgent(GradientAgent):
    """An off-policy agent with a replay buffer and target networks, as SAC, TD3 and DQN are.

    >>> agents.base.ReplayAgent(n_step=3).source().n_step
    3
    """

    gamma: float = shared("gamma", 0.99)
    tau: float = shared("tau", 0.005)

    num_envs: int = shared("num_envs", 1)
    buffer_size: int = shared("buffer_size", 100_000)
    batch_size: int = shared("batch_size", 128)
    warmup_steps: int = shared("warmup_steps", 1000)
    updates_per_step: float = shared("updates_per_step", 1.0)
    n_step: int = shared("n_step", 1)
    hindsight: bool = shared("hindsight", False)
    prioritized: bool = shared("prioritized", False)
    priority_exponent: float = shared("priority_exponent", 0.6)
    importance_exponent: float = shared("importance_exponent", 0.4)

    layer_norm: bool = shared("layer_norm", False)
    normalize_obs: bool = False

    weights: ClassVar[tuple[str, ...]] = ("params", "target_params", "obs_normalizer")

    def source(self) -> Replay:
        return self.extension_source(Replay.of(self))

    def observe(self, state: Any, rollout: Rollout, clock: Clock) -> Any:
        """Updates the observation normaliser. An override calls it."""
        state = super().observe(state, rollout, clock)
        return state.replace(obs_normalizer=state.obs_normalizer.update(rollout.obs))

    def observe_data(self, state: Any, data: Dataset) -> Any:
        return state.replace(obs_normalizer=state.obs_normalizer.update(data.obs))


class OfflineAgent(GradientAgent):
    """An agent that learns an ensemble of critics from a data set, in an `ActorCriticState`.

    >>> agents.base.OfflineAgent(batch_size=64).source().batch_size
    64
    """

    gamma: float = shared("gamma", 0.99)
    tau: float = shared("tau", 0.005)

    batch_size: int = shared("batch_size", 256)
    held_out: float = shared("held_out", 0.1)
    reward_unit: str = shared("reward_unit", "rms")
    reward_scale: float = shared("reward_scale", 1.0)
    reward_shift: float = shared("reward_shift", 0.0)

    num_critics: int = shared("num_critics", 2)
    layer_norm: bool = shared("layer_norm", False)
    critic_network: networks.Torso | None = shared("critic_network", None)

    action_spaces: ClassVar[tuple[type, ...]] = (Box, Discrete)
    needs_bounds = True
    weights: ClassVar[tuple[str, ...]] = (*ReplayAgent.weights, "reward_unit")

    def __post_init__(self) -> None:
        super().__post_init__()
        RewardUnit.check(self.reward_unit)

    def source(self) -> Offline | Mixed:
        return Offline.of(self)

    def critic(self, spec: Spec) -> critics.Ensemble:
        return q_ensemble(self, spec)

    def observe_data(self, state: ActorCriticState, data: Dataset) -> ActorCriticState:
        is_learned = any(each.learns_reward for each in self.all_extensions)
        unit = RewardUnit.of(data, "raw" if is_learned else self.reward_unit)
        return state.replace(obs_normalizer=state.obs_normalizer.update(data.obs), reward_unit=unit)

    def scaled_td_target(
        self, state: ActorCriticState, batch: Transitions, next_value: jax.Array
    ) -> jax.Array:
        """The TD target, with the reward normalised, scaled and shifted."""
        reward = state.reward_unit(batch.reward, self.reward_scale, self.reward_shift)
        return reward + batch.discount * next_value


class FineTuningAgent(OfflineAgent):
    """An offline agent that with `online=True` also acts, and learns from a replay buffer too.

    >>> isinstance(agents.base.FineTuningAgent(online=True).source(), sources.Mixed)
    True
    """

    online: bool = shared("online", False)
    offline_share: float = shared("offline_share", 0.5)
    num_envs: int = shared("num_envs", 1)
    buffer_size: int = shared("buffer_size", 100_000)
    warmup_steps: int = shared("warmup_steps", 1000)
    updates_per_step: float = shared("updates_per_step", 1.0)

    def source(self) -> Offline | Mixed:
        return Mixed.of(self).replace(random_warmup=False) if self.online else super().source()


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
