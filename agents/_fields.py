"""The help, range and staticness of the fields that several agents have."""

from typing import Any

from jaxrl import ConfigError, field


def check_choice(agent: object, name: str, *choices: object) -> None:
    """Raise a `ConfigError` unless a field is one of `choices`.

    >>> agents.base.check_choice(agents.TD3(), "noise", "white", "pink")
    """
    if (value := getattr(agent, name)) not in choices:
        raise ConfigError(f"{name}={value!r} must be {' or '.join(map(repr, choices))}.")


def check_context(agent: Any) -> None:
    """Raise a `ConfigError` if the agent has a `context_length` that its `memory` would ignore.

    >>> agents.base.check_context(agents.RecurrentPPO(memory="transformer", context_length=8))
    """
    if agent.context_length is not None and agent.memory != "transformer":
        raise ConfigError(
            f"context_length={agent.context_length} is only for memory='transformer'. Set that, or "
            "leave it out."
        )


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
    "noise": (_STATIC, "Exploration noise: white, or pink or repeated, which are correlated."),
    "target_period": (_COUNT, "Updates per target update."),
    "target_noise": ({"min": 0}, "Standard deviation of the target policy smoothing noise."),
    "target_noise_clip": ({"min": 0}, "Clip of the target policy smoothing noise."),
    "reward_scale": ({}, "Factor on rewards."),
    "reward_shift": ({}, "Added to rewards, after scaling."),
    "inverse_temperature": ({"min": 0}, "Beta, on advantages. 0 clones."),
    "max_weight": ({"min": 1e-9}, "Clip of the advantage weights."),
    "memory": (_STATIC, "Recurrent layer: gru, mingru, s5, transformer or a module."),
    "context_length": (_COUNT, "Earlier steps that the transformer attends to."),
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
    "v_min": ({}, "Lowest value that a categorical head represents."),
    "v_max": ({}, "Highest value that a categorical head represents."),
    "layer_norm": (_STATIC, "LayerNorm in the default torsos of the value networks."),
}
