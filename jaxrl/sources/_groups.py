"""The source of whole episodes, several from each start."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl._core import Agent, Clock, Env, HostEnv, Phases, Source, Struct, field
from jaxrl._core.agent import joined
from jaxrl._utils.errors import ConfigError
from jaxrl.parts import batches
from jaxrl.sources._collecting import resets
from jaxrl.sources._collecting.collector import Collector, check_online
from jaxrl.sources._collecting.stepping import StandIn
from jaxrl.sources._rollout import where_rows

_START = "obs", "env_state", "episode_return", "episode_length"  # what a group shares


class Episodes(Struct):
    """Shaped (episode, time, ...), with a group's episodes side by side.

    Each row is as long as the episode limit. Steps of later episodes fill up one that ends early.

    >>> running = jnp.array([[True, True, False]])
    >>> episodes = sources.Episodes(
    ...     obs=(), action=(), reward=1.0 * running, running=running, greedy=jnp.zeros(1, bool)
    ... )
    >>> print(episodes.returns(gamma=0.5))
    [1.5]
    """

    obs: Any
    action: jax.Array
    reward: jax.Array  # zero once the episode is over
    running: jax.Array  # whether a step belongs to the episode
    greedy: jax.Array  # (episode,)
    extras: Any = ()  # what `act` returned beside the action
    info: Any = ()  # the env's, by name

    def returns(self, gamma: ArrayLike = 1.0) -> jax.Array:
        """The discounted sum of each episode's rewards."""
        time = jnp.arange(self.reward.shape[1], dtype=jnp.float32)
        return (self.reward * (gamma**time)[None]).sum(axis=1)


class Groups(Source):
    """Each iteration plays `num_envs` episodes, `group_size` from each start, as `Episodes`.

    Every env takes `max_episode_steps` steps, and they all count, however soon its episode ends.

    >>> sources.Groups(num_envs=32, group_size=8).for_env(env).steps_per_iteration
    16000
    """

    num_envs: int = field(static=True, min=1)
    group_size: int = field(static=True, min=1)
    first_is_greedy: bool = field(default=False, static=True)
    length: int | None = field(default=None, static=True, min=1)  # set by `for_env`

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_envs % self.group_size:
            raise ConfigError(
                f"group_size={self.group_size} does not divide num_envs={self.num_envs}. Try "
                f"num_envs={self.num_envs + -self.num_envs % self.group_size}."
            )

    def for_env(self, env: Env) -> Self:
        self.check(env, None)
        return self.replace(length=env.max_episode_steps)

    @property
    def steps_per_iteration(self) -> int:
        if self.length is None:
            raise ConfigError("An iteration of Groups is as long as an episode: call for_env(env).")
        return self.num_envs * self.length

    def share(self, replicas: int) -> dict[str, Any]:
        return self._divided(replicas, "num_envs")

    def check(self, env: Env | None, data: Any) -> None:
        env = check_online(env, data)
        if isinstance(env, HostEnv):
            raise ConfigError(
                f"{env.name} is not written in JAX, so it cannot start several episodes from one "
                "state, as groups need. Use PPO."
            )
        if env._agents is not None:
            raise ConfigError(f"{env.name} has several agents, which groups cannot serve. Use PPO.")
        if env.max_episode_steps is None:
            raise ConfigError(
                f"Groups are made of whole episodes, but {env.name} has no episode limit. Give it "
                "max_episode_steps."
            )

    def _check_training(self, env: Env) -> None:
        super()._check_training(env)
        if env._outlasting is not None:
            raise ConfigError(
                f"A wrapper of {env.name} keeps state from one episode to the next, but groups "
                "start all episodes afresh. Use PPO, or an envs.Wrapper with init_carry."
            )

    def _phases(self, agent: Agent, env: Env) -> Phases:
        return Phases(cycle=(None,), wait=resets.is_costly(env))

    def init(self, agent: Agent, agent_state: Any, env: Env, data: Any, key: jax.Array) -> Any:
        return env.init_carry(key)

    def iterate(
        self,
        agent: Agent,
        agent_state: Any,
        source_state: Any,
        env: Env,
        data: Any,
        key: jax.Array,
        clock: Clock,
    ) -> tuple[Any, Any, dict[str, Any]]:
        start_key, collect_key, update_key = jax.random.split(key, 3)
        member = jnp.arange(self.num_envs) % self.group_size
        memory = agent.init_memory(agent_state, self.num_envs)
        start = Collector._start(env, source_state, start_key, self.num_envs, memory)
        drawn = {name: getattr(start, name) for name in _START}
        start = start.replace(**batches.take(drawn, jnp.arange(self.num_envs) - member))
        greedy = (member == 0) & self.first_is_greedy
        actor = _SomeGreedy(agent=agent, greedy=greedy) if self.first_is_greedy else agent
        length = self.steps_per_iteration // self.num_envs
        end, rollout, episodes = start._collect(env, actor, agent_state, collect_key, length, True)

        running = jnp.cumsum(rollout.done, axis=0) - rollout.done == 0
        steps = {"obs": rollout.obs, "action": rollout.action, "extras": rollout.extras}
        steps |= {"reward": jnp.where(running, rollout.reward, 0), "running": running}
        steps |= {"info": rollout.info}
        batch = Episodes(**jax.tree.map(lambda x: x.swapaxes(0, 1), steps), greedy=greedy)
        with jax.named_scope("update"):
            agent_state, metrics = agent.update(agent_state, batch, update_key, clock)
        return agent_state, end.lesson, joined(episodes, metrics)


class _SomeGreedy(StandIn):
    greedy: jax.Array

    def act(self, state: Any, memory: Any, obs: Any, key: Any) -> tuple[jax.Array, Any, Any]:
        best, drawn = (self.agent.act(state, memory, obs, each) for each in (None, key))
        return where_rows(self.greedy, best, drawn)
