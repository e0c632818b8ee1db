"""The envs, data and judges of the rows for curricula, tasks, objectives, goals and self-play."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from results_rows import Row
from scipy.sparse import csgraph

import jaxrl
from jaxrl import agents, envs, sources
from jaxrl.envs._tasks.point_maze import WALLS

LEVELS = 200
_VALUES = 0.7, 8.2, 11.5, 14, 15.1, 16.1, 19.6, 20.3, 22.4, 23.7
#: Deep Sea Treasure's front: each treasure, and the fewest steps to it.
TREASURES = dict(zip(_VALUES, (1, 3, 5, 7, 8, 9, 13, 14, 17, 19), strict=True))
_LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


class Signs(envs.Wrapper):
    """CartPole, with the actions swapped or not, and with its velocities negated or not."""

    action_sign: float = 1.0
    velocity_sign: float = 1.0

    def reset(self, key: jax.Array) -> Any:
        obs, state = self.env.reset(key)
        return obs.at[1::2].multiply(self.velocity_sign), state

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Any:
        obs, *rest = self.env.step(key, state, jnp.where(self.action_sign > 0, action, 1 - action))
        return obs.at[1::2].multiply(self.velocity_sign), *rest


class GCBC(agents.BC):
    """Goal-conditioned behaviour cloning."""

    def source(self) -> Any:
        return sources.Goals.of(self)


def env_of(row: Row) -> tuple[jaxrl.Env, Any]:
    """Where to train, and where to evaluate if that is elsewhere."""
    params = dict(row.params)
    method, tasks = params.pop("curriculum", None), params.pop("tasks", None)
    env = envs.make(row.env, **params)
    if method is not None:  # One level starts at each later position.
        starts = np.random.default_rng(0).permutation(np.arange(LEVELS) - LEVELS + env.bits).clip(0)
        return envs.curriculum(env, method, levels={"start": starts}), env
    if tasks is not None:
        four = [Signs(env=env, action_sign=a, velocity_sign=v) for a in (1, -1) for v in (1, -1)]
        env = envs.multi_task(four, observe_task=tasks == "observed")
        return env, env.by_task
    return env, env.replace(split="test") if hasattr(env, "split") else None


def walks(steps: int, seed: int) -> Any:
    """Noisy walks through the maze, each from one random waypoint to the next ten or so."""
    cells = np.argwhere(np.ones_like(WALLS))
    is_open = ~WALLS.ravel()
    borders = (abs(cells[:, None] - cells[None]).sum(axis=2) == 1) & np.outer(is_open, is_open)
    nearer = csgraph.shortest_path(borders, return_predecessors=True)[1]  # (goal, cell)
    nearer = np.where(nearer < 0, np.arange(len(cells))[:, None], nearer)
    towards = jnp.asarray(cells[nearer] + 0.5)

    def walk(obs: Any, key: jax.Array) -> jax.Array:
        goal, cell = (jnp.int32(obs[x]) @ jnp.array([len(WALLS), 1]) for x in sorted(obs)[::-1])
        way = towards[goal, cell] - obs["achieved_goal"]
        return way / (abs(way).max() + 1e-6) + 0.5 * jax.random.normal(key, (2,))

    maze = envs.make("PointMaze", continuing=True, max_episode_steps=200)
    return jaxrl.data.collect(walk, maze, steps=steps, seed=seed)


def swings(episodes: int, seed: int) -> Any:
    """Episodes that push the way that the car moves."""
    car = envs.make("MountainCarContinuous-v0", action_repeat=4)
    data = jaxrl.data.collect(lambda obs: jnp.sign(obs[1:] + 1e-9), car, steps=10_000, seed=seed)
    end = np.flatnonzero(data.terminated)[episodes - 1] + 1
    columns = data.obs, data.action, data.reward, data.next_obs, data.terminated, data.truncated
    return jaxrl.data.Dataset.from_arrays(*(x[:end] for x in columns))


def points_found(run: jaxrl.Run) -> int:
    """How many of Deep Sea Treasure's ten the policy reaches in the fewest steps."""
    if isinstance(run.agent, agents.PDMORL):
        found = jaxrl.pareto_front(run.policy, run.env, episodes=1).returns
    else:
        played = jaxrl.evaluate(run.policy, run.env, episodes=1, info=True)
        found = np.hstack([played["total_objective_0"], played["total_objective_1"]])[None]
    return sum(TREASURES.get(round(float(value), 1)) == -time for value, time in found)


def losses_to_minimax(policy: jaxrl.Policy) -> tuple[float, float]:
    """The exact percentages of tic-tac-toe games lost, moving first and second.

    Minimax draws uniformly among its best moves. A board has 1 for the player to move, and 2 for
    the other.
    """
    boards = np.indices([3] * 9).reshape(9, -1).T
    planes = np.stack([boards == 1, boards == 2], axis=2).reshape(-1, 3, 3, 2)
    moves = np.asarray(policy({"observation": planes, "action_mask": boards == 0}))

    @functools.cache
    def lost(board: tuple[int, ...], is_ours: bool) -> float:
        if _has_lost(board) or 0 not in board:
            return float(is_ours and _has_lost(board))
        if is_ours:
            return lost(_after(board, moves[np.ravel_multi_index(board, [3] * 9)]), False)
        replies = [_after(board, cell) for cell in range(9) if not board[cell]]
        return float(np.mean([lost(x, True) for x in replies if -_value(x) == _value(board)]))

    return 100 * lost((0,) * 9, True), 100 * lost((0,) * 9, False)


def _after(board: tuple[int, ...], move: int) -> tuple[int, ...]:
    return tuple(2 if cell == move else (0, 2, 1)[x] for cell, x in enumerate(board))


def _has_lost(board: tuple[int, ...]) -> bool:
    return any(all(board[cell] == 2 for cell in line) for line in _LINES)


@functools.cache
def _value(board: tuple[int, ...]) -> int:
    if _has_lost(board):
        return -1
    return max((-_value(_after(board, cell)) for cell in range(9) if not board[cell]), default=0)


def _return_of_prior(run: jaxrl.Run, episodes: int, seed: int) -> float:
    prior = run.policy.replace(agent=run.agent.replace(planning=False))
    return float(jaxrl.evaluate(prior, run.env, episodes=episodes, seed=seed).mean())


def columns(row: Row, runs: Iterable[jaxrl.Run], seed: int) -> dict[str, Any]:
    """What a row has beside its score."""
    if "tasks" in row.params:
        return {"worst_task": [min(x[-1] for x in run.returns_by_env.values()) for run in runs]}
    if row.env == "DeepSeaTreasure":
        return {"points": list(map(points_found, runs))}
    if row.env == "pgx/tic_tac_toe":
        first, second = zip(*(losses_to_minimax(run.policy) for run in runs), strict=True)
        return {"lost_first": first, "lost_second": second}
    if row.agent == "tdmpc2":
        return {"prior": [_return_of_prior(run, row.episodes, seed) for run in runs]}
    if row.agent == "sac_flow":
        return {"gradient_norm": [np.nanmean(run.metrics["grad_norm/actor"]) for run in runs]}
    return {}
