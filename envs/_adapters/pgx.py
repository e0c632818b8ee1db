"""Adapter for Pgx."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._core import Box, Discrete, Env
from jaxrl._core.info import TURN_PASSES
from jaxrl._core.masks import MASK
from jaxrl._core.spec import cast_action
from jaxrl._core.struct import field_values
from jaxrl._evaluation.evaluate import takes_a_key
from jaxrl._policy.checks import check_policy
from jaxrl._policy.policy import Policy
from jaxrl._utils.errors import ConfigError, unknown
from jaxrl.envs._adapters import suite
from jaxrl.envs._adapters.suite import Simulator, SuiteEnv
from jaxrl.envs._wrappers.wrappers import held


class PgxEnv(SuiteEnv):
    """The agent is player 0, who may or may not begin. A step lasts until it is to move again.

    The state is Pgx's, and the reward that is owed for what the opponent did before the first move.
    """

    opponent: Any = None  # which then plays at random

    def __post_init__(self) -> None:
        if isinstance(self.opponent, str) and self.opponent == "random":
            object.__setattr__(self, "opponent", None)
        if isinstance(self.opponent, str):
            raise unknown("opponent", self.opponent, ("random", "self"))
        super().__post_init__()
        if self.opponent is not None:
            if self.unwrapped.num_players == 1:
                raise ConfigError(f"{self.name} has one player, so leave out opponent.")
            check_policy(self.opponent, self)

    def replace(self, **changes: Any) -> Any:
        if "opponent" not in changes:
            return super().replace(**changes)
        values = field_values(self) | changes
        if isinstance(values["opponent"], str) and values["opponent"] == "self":
            values["opponent"] = None
            return SelfPlay(**values)
        return PgxEnv(**values)

    def _reset(self, key: jax.Array) -> tuple[Any, Any]:
        if self.unwrapped.num_players == 1:
            state = self.unwrapped.init(key), jnp.float32(0)
        else:
            first, second = jax.random.split(key)
            state = self._others_move(second, self.unwrapped.init(first), jnp.float32(0))
        return self._observed(state[0], 0), state

    def _step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, Any]:
        game = self.unwrapped.step(state[0], action, key)
        game, reward = self._others_move(jax.random.fold_in(key, 2**30), game, game.rewards[0])
        obs = self._observed(game, 0)
        return (obs, (game, jnp.float32(0)), state[1] + reward, game.terminated, game.truncated), {}

    def _others_move(self, key: jax.Array, game: Any, reward: jax.Array) -> tuple[Any, Any]:
        def waits(carry: tuple[Any, ...]) -> jax.Array:
            return (carry[0].current_player != 0) & ~carry[0].terminated & ~carry[0].truncated

        def move(carry: tuple[Any, ...]) -> Any:
            game, reward, key = carry
            key, act_key, step_key = jax.random.split(key, 3)
            action = self._reply(self._observed(game, game.current_player), act_key)
            game = self.unwrapped.step(game, action, step_key)
            return held(False, carry, (game, reward + game.rewards[0], key))

        if self.unwrapped.num_players == 1:
            return game, reward
        start = game, reward, key
        return jax.lax.while_loop(waits, move, held(False, start, start))[:2]

    def _reply(self, obs: Any, key: jax.Array) -> Any:
        if self.opponent is None:
            return jax.random.categorical(key, jnp.where(obs[MASK], 0, -jnp.inf))
        samples = isinstance(self.opponent, Policy) or takes_a_key(self.opponent)
        key = jax.random.wrap_key_data(key)
        action = self.opponent(obs, key) if samples else self.opponent(obs)
        return cast_action(self.action_space, jnp.asarray(action))

    def _observed(self, game: Any, player: Any) -> dict[str, Any]:
        board = self.unwrapped._observe(game, jnp.asarray(player, game.current_player.dtype))
        dtype = self.observation_space["observation"].dtype
        return {"observation": board.astype(dtype), MASK: game.legal_action_mask}

    def _recipe(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        return super()._recipe() if self.opponent is None else None


class SelfPlay(PgxEnv):
    """In training the agent takes both sides. Everywhere else, its opponent plays at random."""

    _is_self_play = True
    _outermost = "would mix the two players' steps, so self-play takes none"

    def __post_init__(self) -> None:
        super().__post_init__()
        if (count := self.unwrapped.num_players) != 2:
            raise ConfigError(f"Self-play needs two players, but {self.name} has {count}.")

    def with_carry(self, carry: Any) -> Env:
        return _BothSides(**field_values(self))

    def _recipe(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        recipe = super()._recipe()
        return recipe and (recipe[0], recipe[1] | {"opponent": "self"})


class _BothSides(PgxEnv):
    """A step is one move. The observation is the next player's, and the reward the last one's."""

    def _reset(self, key: jax.Array) -> tuple[Any, Any]:
        game = self.unwrapped.init(key)
        return self._observed(game, game.current_player), game

    def _step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, Any]:
        game = self.unwrapped.step(state, action, key)
        obs = self._observed(game, game.current_player)
        return (obs, game, game.rewards[state.current_player], game.terminated, game.truncated), {}

    def info(self, state: Any, action: jax.Array, next_state: Any) -> dict[str, Any]:
        return {TURN_PASSES: state.current_player != next_state.current_player}


def make(name: str, params: dict[str, Any]) -> Env:
    """`opponent` is "random", "self", a `Policy`, which samples, or a function of observations."""
    pgx = suite.package("pgx")
    task = suite.task_of(name, pgx.available_envs())
    opponent = params.pop("opponent", None)

    def construct() -> Simulator:
        env = pgx.make(task)
        game = jax.eval_shape(env.init, suite.first_key())
        board = game.observation
        count = len(game.legal_action_mask)
        space = Box(shape=board.shape, dtype=bool if board.dtype == bool else jnp.float32)
        return Simulator(
            env, {"observation": space, MASK: Box(0, 1, (count,), bool)}, Discrete(count)
        )

    return suite.built(PgxEnv, name, construct, params).replace(opponent=opponent)
