"""Jump-start reinforcement learning (Uchendu et al., 2023, arXiv:2204.02372)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl._core import Env, Spec, field
from jaxrl._core.spec import cast_action, fits
from jaxrl._policy.policy import Policy
from jaxrl._utils.errors import ConfigError
from jaxrl.envs._wrappers.wrapper import Step, Wrapper
from jaxrl.envs._wrappers.wrappers import held

_TRIALS = 32  # episodes that measure the guide


def jump_start(
    env: Env,
    guide: Any,
    *,
    stages: int = 10,
    tolerance: float = 0.2,
    episodes: int = 16,
    patience: int = 160,
) -> Env:
    """`env`, in which `guide` plays the first steps of each training episode, for any online agent.

    At first it plays all but the last of `stages` equal parts of its usual episode. It gives up one
    more part whenever the mean return of `episodes` episodes is within `tolerance` (a fraction) of
    its own, or after `patience` episodes at one stage. Evaluation never has its help.

    `guide` is a `Policy`, or a JAX function from one observation to an action in the env's units.
    Its steps are not learned from, and `steps` does not count them: the metric `guide_steps` does.

    >>> guided = jaxrl.train(agents.DQN(), envs.jump_start(env, run.policy), steps=10_000)
    """
    return JumpStart(
        env=env,
        guide=guide,
        stages=stages,
        tolerance=tolerance,
        episodes=episodes,
        patience=patience,
    )


class _Progress(NamedTuple):
    guide_return: jax.Array
    guide_length: jax.Array
    stage: jax.Array
    waited: jax.Array  # episodes at this stage
    total: jax.Array  # the returns of those not yet scored
    pending: jax.Array  # how many those are
    inner: Any = ()  # the carry of the env within


class JumpStart(Wrapper):
    guide: Any
    stages: float = field(default=10.0, min=1)
    tolerance: float = field(default=0.2, min=0)
    episodes: float = field(default=16.0, min=1)
    patience: float = field(default=160.0, min=1)

    _outermost = "would miss the guide's steps. Apply jump_start last"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_episode_steps is None:
            raise ConfigError(
                f"jump_start needs an episode limit. Give {self.name} max_episode_steps."
            )
        if self.env._agents is not None:
            raise ConfigError(f"{self.name} has several agents, which jump_start cannot guide.")
        if not callable(self.guide):
            raise ConfigError(
                f"guide must be a policy, such as run.policy, but got {type(self.guide).__name__}."
            )
        if isinstance(self.guide, Policy) and not fits(self.guide.spec, Spec.of(self.env)):
            raise ConfigError(
                f"The guide has {self.guide.spec}, but {self.name} has {Spec.of(self.env)}. They "
                "must match."
            )

    def init_carry(self, key: jax.Array) -> _Progress:
        inner = self.env.init_carry(key)
        whole = _Guided(
            env=self.env.with_carry(inner), guide=self.guide, steps=self.max_episode_steps
        )
        keys = jax.random.split(jax.random.fold_in(key, _TRIALS), _TRIALS)
        (_, _, _, length), earned = jax.vmap(whole.lead)(keys)
        zero = jnp.float32(0)
        return _Progress(
            guide_return=earned.mean(),
            guide_length=length.mean(dtype=jnp.float32) + 1,
            stage=zero + 1,
            waited=zero,
            total=zero,
            pending=zero,
            inner=inner,
        )

    def with_carry(self, progress: _Progress) -> "_Guided":
        share = jnp.maximum(1 - progress.stage / self.stages, 0)
        steps = jnp.round(progress.guide_length * share)
        return _Guided(env=self.env.with_carry(progress.inner), guide=self.guide, steps=steps)

    def update_carry(
        self, progress: _Progress, rollout: Any, returns: jax.Array
    ) -> tuple[Any, dict[str, Any]]:
        inner, metrics = self.env.update_carry(progress.inner, rollout, returns)
        total = progress.total + returns.sum()
        count = progress.pending + rollout.done.sum()
        waited = progress.waited + rollout.done.sum()
        bar = progress.guide_return - self.tolerance * jnp.abs(progress.guide_return)
        scored = count >= self.episodes
        passed = (scored & (total >= bar * count)) | (waited >= self.patience)
        after = progress._replace(
            stage=progress.stage + passed,
            waited=jnp.where(passed, 0, waited),
            total=jnp.where(scored | passed, 0, total),
            pending=jnp.where(scored | passed, 0, count),
            inner=inner,
        )
        return after, metrics | {"guide_steps": self.with_carry(progress).steps}


class _Guided(Wrapper):
    """Its episodes start where the guide is after `steps`, or one step before its episode ends."""

    guide: Any
    steps: Any

    costly_reset = True
    _has_guide = True

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        obs, *state = self.lead(key)[0]
        return obs, tuple(state)

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Step:
        obs, inner, reward, terminated, truncated = self.env.step(key, state[0], action)
        return obs, (inner, *state[1:]), reward, terminated, truncated

    def inner_state(self, state: Any) -> Any:
        return state[0]

    def lead(self, key: jax.Array) -> tuple[tuple[Any, ...], jax.Array]:
        """The start as (obs, state, return, steps), and the return with a last step counted in."""
        reset_key, step_key = jax.random.split(key)
        remembers = isinstance(self.guide, Policy)
        limit = self.env.max_episode_steps or 0

        def turn(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            (obs, state, earned, elapsed), memory = carry[:2]
            action, memory = self.guide.step(memory, obs) if remembers else (self.guide(obs), ())
            key = jax.random.fold_in(step_key, elapsed)
            obs, state, reward, *ends = self.env.step(key, state, self._shaped(action))
            over = jnp.logical_or(*ends) | (elapsed + 1 >= limit)
            new = obs, state, earned + jnp.float32(reward), elapsed + 1
            return held(over, carry[0], new), memory, over, new[2]

        start = *self.env.reset(reset_key), jnp.float32(0), jnp.int32(0)
        memory = self.guide.init_memory() if remembers else ()
        first = held(False, start, start), memory, jnp.bool_(False), start[2]
        last = jax.lax.while_loop(lambda c: ~c[2] & (c[0][3] < self.steps), turn, first)
        return last[0], last[3]

    def _shaped(self, action: Any) -> jax.Array:
        space = self.action_space
        action = jnp.asarray(action)
        if action.size != jnp.empty(space.shape).size:
            raise ConfigError(
                f"The guide returned shape {action.shape} for one observation, but {self.name} "
                f"takes {space.shape}."
            )
        return cast_action(space, action)

    def _head_start(self, state: Any) -> tuple[Any, Any]:
        return state[1], state[2]
