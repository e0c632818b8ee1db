"""Reinforcement learning with verifiable rewards (RLVR) for language models.

The objectives are GRPO (arXiv:2402.03300), Dr. GRPO (arXiv:2503.20783), DAPO's clipping and token
averaging (arXiv:2503.14476), GSPO (arXiv:2507.18071), RLOO (arXiv:2402.14740) and, for episodes of
several turns, GiGPO (arXiv:2505.10978).
"""

import functools
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl import Clock, ConfigError, MultiDiscrete, Spec, field
from jaxrl.agents.base import ActOutput, AgentState, GradientAgent, check_choice, shared
from jaxrl.parts import batches, losses, networks, replicas, transformers
from jaxrl.parts.tokens import LanguageModel, until_eos
from jaxrl.parts.updates import Metrics, Obs, Params, minimize
from jaxrl.sources import Episodes, Groups

__all__ = ["TokenGRPO"]

SETTINGS = "baseline", "averaging", "ratio", "clip", "clip_high"
OBJECTIVES = {
    "grpo": ("grpo", "sequence", "step", 0.2, 0.2),
    "dr_grpo": ("dr_grpo", "constant", "step", 0.2, 0.2),
    "dapo": ("grpo", "token", "step", 0.2, 0.28),
    "gspo": ("grpo", "sequence", "episode", 3e-4, 4e-4),
    "rloo": ("rloo", "constant", "step", 0.2, 0.2),
    "gigpo": ("dr_grpo", "sequence", "step", 0.2, 0.2),
}


class TokenGRPOState(AgentState):
    """Its `params` are the model's, or with `lora_rank` the adapters alone."""

    cloning: jax.Array  # whether the mean reward has yet to reach `cloning_until`


class Sample(NamedTuple):
    prompt: jax.Array
    completion: jax.Array  # (sequence, token)
    mask: jax.Array  # whether a token is part of its completion
    weight: jax.Array  # of each token in the loss
    advantage: jax.Array  # (sequence,)
    log_prob: jax.Array | None = None  # before this update, if it has several gradient steps


class TokenGRPO(GradientAgent):
    """GRPO on groups of completions of a prompt, from any Flax causal language model as `network`.

    By default that is a new `Transformer`, with a layer for each of `hidden_sizes`. An episode may
    have several turns, each with its prompt and its completion.

    >>> agent = agents.TokenGRPO(objective="dapo", cloning_until=0.1)
    >>> run = jaxrl.train(agent, envs.make("tokens/reverse"), steps=1_280)
    """

    objective: str = field(default="grpo", static=True, help=", ".join(OBJECTIVES) + ".")
    # If None, these five are the objective's.
    baseline: str | None = field(default=None, static=True, help="grpo, dr_grpo or rloo.")
    averaging: str | None = field(default=None, static=True, help="sequence, token or constant.")
    ratio: str | None = field(default=None, static=True, help="step (a token) or episode (GSPO).")
    clip: float | None = shared("clip", None, help="Clip range of the probability ratio, below 1.")
    clip_high: float | None = field(default=None, min=0, help="Clip range of the ratio above 1.")
    step_weight: float = field(default=1.0, min=0, help="GiGPO's omega, on a turn's advantage.")
    gamma: float = shared("gamma", 0.95, help="GiGPO's discount, of a turn's return-to-go.")

    pretrained: dict[str, Any] | None = field(default=None, help="The network's frozen params.")
    lora_rank: int | None = field(default=None, static=True, min=1, help="Rank of LoRA adapters.")
    kl_coef: float | None = field(default=None, min=0, help="Weight of the KL to `pretrained`.")
    sampling_temperature: float = field(default=1.0, min=1e-3, help="Divides the logits.")
    use_cache: bool = field(default=True, static=True, help="Sample with a key-value cache.")
    cloning_until: float | None = field(
        default=None, help="First clone the env's answers (SFT), until the mean reward is this."
    )

    num_envs: int = shared("num_envs", 128, help="Episodes in an iteration.")
    group_size: int = field(default=8, static=True, min=2, help="Episodes from each start.")
    epochs: int = shared("epochs", 1)
    num_minibatches: int = shared("num_minibatches", 2)

    activation: networks.Activation = "gelu"
    learning_rate_decay: float = 1.0
    max_grad_norm: float | None = 1.0
    normalize_obs: ClassVar[bool] = False  # type: ignore[misc]

    action_spaces = (MultiDiscrete,)
    extension_hooks = ("rewards", "update")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self, "objective", *OBJECTIVES)
        check_choice(self, "baseline", None, "grpo", "dr_grpo", "rloo")
        check_choice(self, "averaging", None, "sequence", "token", "constant")
        check_choice(self, "ratio", None, "step", "episode")
        batches.check_minibatches(self.num_minibatches, self.num_envs, 1)
        for name in "lora_rank", "kl_coef":
            if getattr(self, name) is not None and self.pretrained is None:
                raise ConfigError(f"{name} needs frozen weights. Pass them as pretrained=params.")

    def setting(self, name: str) -> Any:
        value = getattr(self, name)
        return OBJECTIVES[self.objective][SETTINGS.index(name)] if value is None else value

    def source(self) -> Groups:
        return Groups(num_envs=self.num_envs, group_size=self.group_size)

    def module(self, spec: Any) -> nn.Module:
        if not (isinstance(spec.observation, dict) and "prompt" in spec.observation):
            raise ConfigError("TokenGRPO needs prompts: use tokens/reverse, or envs.from_prompts.")
        (prompt,) = spec.observation["prompt"].shape
        (completion,) = spec.action.shape
        context = getattr(self.network, "context_length", prompt + completion)
        if prompt + completion - 1 > context:  # The last token is never an input.
            raise ConfigError(
                f"A prompt of {prompt} tokens and a completion of {completion} do not fit the "
                f"model's context_length of {context}. Shorten one of them."
            )
        if isinstance(self.network, nn.Module):
            return self.network
        if self.network != "auto" or len(set(self.hidden_sizes)) != 1:
            raise ConfigError("TokenGRPO needs a language model as network, or equal hidden_sizes.")
        sizes = spec.action.sizes[0], prompt + completion, self.hidden_sizes[0]
        return transformers.Transformer(
            *sizes, len(self.hidden_sizes), 4, self.activation, self.dtype
        )

    def model(self, params: Params, spec: Spec) -> LanguageModel:
        weights = (self.pretrained, params) if self.lora_rank else (params, None)
        return LanguageModel(self.module(spec), *weights)

    def init(self, key: jax.Array, spec: Any) -> TokenGRPOState:
        model = LanguageModel.of(self.module(spec), self.pretrained, key, spec.action.sizes[0])
        if self.lora_rank:
            params = model.init_adapters(key, self.lora_rank)
        else:
            params = jax.tree.map(jnp.float32, model.params)
        return TokenGRPOState.init(self, key, spec, params, cloning=jnp.bool_(True))

    def act(self, state: TokenGRPOState, memory: Any, obs: Obs, key: jax.Array | None) -> ActOutput:
        model = self.model(state.params, state.spec)
        (length,) = state.spec.action.shape
        tokens = model.generate(
            obs["prompt"], length, key, self.sampling_temperature, self.use_cache
        )
        eos = obs["eos_token"]
        return jnp.where(until_eos(tokens, eos), tokens, eos[:, None]), memory, ()

    def learn(
        self, state: TokenGRPOState, batch: Episodes, key: jax.Array, clock: Clock
    ) -> tuple[TokenGRPOState, Metrics]:
        def step(state: TokenGRPOState, minibatch: Sample) -> tuple[TokenGRPOState, Metrics]:
            optimizer = self.make_optimizer(self.learning_rate_at(state, clock))
            return minimize(optimizer, self.loss, state, minibatch)

        turns = batch.obs, batch.action, batch.info, batch.running
        obs, completion, info, running = batches.flatten(turns)
        reward = batch.returns().reshape(-1, self.group_size)
        cloning = jnp.bool_(False)
        if self.cloning_until is not None:
            if "answer" not in info:
                raise ConfigError("cloning_until needs answers. Give envs.from_prompts some.")
            cloning = state.cloning & (replicas.mean(reward.mean()) < self.cloning_until)
            completion = jnp.where(cloning, info["answer"], completion)
        state = state.replace(cloning=cloning)
        mask = until_eos(completion, obs["eos_token"]) & running[:, None]
        lengths = mask.sum(axis=1, keepdims=True, dtype=jnp.float32)
        in_use = replicas.mean(running.mean())
        length = replicas.mean(lengths.mean()) / in_use
        divisor = {"sequence": lengths.clip(1), "token": length}
        weight = mask / (in_use * divisor.get(self.setting("averaging"), mask.shape[1]))
        advantage = self.advantages(batch).ravel()
        rows = Sample(obs["prompt"], completion, mask, weight, advantage)
        if self.epochs * self.num_minibatches > 1:
            # Not the sampler's own, whose rounding alone may exceed GSPO's clip range.
            pieces = jax.tree.map(lambda x: jnp.stack(jnp.split(x, self.num_minibatches)), rows)
            old_log_probs = functools.partial(self.log_probs, self.model(state.params, state.spec))
            rows = rows._replace(log_prob=batches.flatten(jax.lax.map(old_log_probs, pieces)))
        state, metrics = batches.epochs(key, step, state, rows, self.num_minibatches, self.epochs)
        return state, metrics | {
            "tied_groups": losses.tied_groups(reward).mean(),
            "completion_length": length,
            "cloning": cloning,
        }

    def advantages(self, batch: Episodes) -> jax.Array:
        """Of each turn: its episode's, and in GiGPO also its own, among turns that look alike."""
        baseline = self.setting("baseline")
        of_episode = losses.group_advantage(batch.returns().reshape(-1, self.group_size), baseline)
        advantage = jnp.broadcast_to(of_episode.reshape(-1, 1), batch.reward.shape)
        if self.objective != "gigpo":
            return advantage
        zeros = jnp.zeros_like(batch.reward.T)
        to_go = losses.gae(batch.reward.T, zeros, zeros, zeros > 0, zeros > 0, self.gamma, 1).T
        turns = to_go, dict(batch.info).get("anchor", batch.obs["prompt"]), batch.running
        to_go, anchor, running = (x.reshape(len(of_episode), -1, *x.shape[2:]) for x in turns)
        of_turn = losses.step_advantage(to_go, anchor, running, baseline)
        return advantage + self.step_weight * of_turn.reshape(advantage.shape)

    def log_probs(self, model: LanguageModel, sample: Sample) -> jax.Array:
        log_prob = model.log_probs(sample.prompt, sample.completion, self.sampling_temperature)
        return jnp.where(sample.mask, log_prob, 0)

    def loss(
        self, params: Params, state: TokenGRPOState, sample: Sample
    ) -> tuple[jax.Array, Metrics]:
        def mean(x: jax.Array) -> jax.Array:
            return (x * sample.mask).sum() / sample.mask.sum().clip(1)

        log_prob = self.log_probs(self.model(params, state.spec), sample)
        old = jax.lax.stop_gradient(log_prob) if sample.log_prob is None else sample.log_prob
        log_ratio = log_prob - old
        advantage = sample.advantage[:, None]
        if self.setting("ratio") == "episode":  # the geometric mean of a sequence's ratios
            log_ratio = (log_ratio.sum(axis=1) / sample.mask.sum(axis=1).clip(1))[:, None]
        ratio = jnp.exp(log_ratio)
        clipped = ratio.clip(1 - self.setting("clip"), 1 + self.setting("clip_high"))
        surrogate = jnp.minimum(ratio * advantage, clipped * advantage)
        metrics = {"entropy": -mean(log_prob), "clip_fraction": mean(ratio != clipped)}
        if self.kl_coef is not None:
            reference = LanguageModel(self.module(state.spec), self.pretrained)
            reference_log_ratio = self.log_probs(reference, sample) - log_prob
            kl = jnp.expm1(reference_log_ratio) - reference_log_ratio
            surrogate = surrogate - self.kl_coef * kl
            metrics["kl"] = mean(kl)
        loss = -(sample.weight * jnp.where(state.cloning, log_prob, surrogate)).sum(axis=1).mean()
        return loss, metrics | {"actor_loss": loss}
