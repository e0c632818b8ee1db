"""`tune`."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl._compile import tracing
from jaxrl._core import Agent, Env
from jaxrl._core.checks import EvalEnv
from jaxrl._parallel.devices import devices_for_sweep
from jaxrl._policy.policy import Policy
from jaxrl._storage import cadence
from jaxrl._training import batching, checkpointing, grid
from jaxrl._training.callbacks import Callback, as_callbacks
from jaxrl._training.experiment import Experiment
from jaxrl._training.run import Run
from jaxrl._training.sweep import Ranking, Sweep
from jaxrl._tuning import methods, ranges
from jaxrl._tuning.methods import Method
from jaxrl._tuning.result import Search
from jaxrl._tuning.searcher import Searcher
from jaxrl._tuning.study import Study
from jaxrl._utils.errors import ConfigError
from jaxrl._utils.files import PathLike


def tune(
    agent: Agent,
    env: Env | None = None,
    *,
    steps: int,
    space: Mapping[str, Any],
    trials: int = 32,
    method: str | Method = "sobol",
    seeds: int | Sequence[int] = 2,
    test_seeds: int | Sequence[int] = 10,
    metric: Ranking = None,
    search_seed: int = 0,
    data: Any = None,
    init: Run | Sweep | Search | Policy | PathLike | None = None,
    num_evals: int = 10,
    eval_episodes: int = 32,
    eval_env: EvalEnv = None,
    num_logs: int = 100,
    out: PathLike | None = None,
    checkpoint_every: int | str | None = None,
    tensorboard: bool = True,
    callback: Callback | Sequence[Callback] | None = None,
    devices: int | str = "all",
    max_memory: int | str | None = None,
    progress: bool | None = None,
) -> Search:
    """Search for good values, and then train the winner afresh on seeds that had no part in that.

    >>> space = {"learning_rate": tuning.LogUniform(1e-4, 1e-2), "gamma": [0.9, 0.99]}
    >>> search = jaxrl.tune(agent, env, steps=10_000, space=space, trials=4)
    >>> config, score = search.config, search.score

    Args:
        space: For each field or `env.<parameter>`, a range from `jaxrl.tuning`, or a list.
            Trials train with their env parameters, but are all evaluated in `env`.
        trials: How many configs to try. For PBT, the size of the population.
        method: "sobol", "random", "halving", "pbt" or "optuna", or one from `jaxrl.tuning`.
        seeds: What each trial runs with: a count, for seeds 0 to n - 1, or a list.
        test_seeds: A count, for seeds from 1000 or past the tuning seeds, or a list.
        metric: What to rank by, if not the final return. See `Sweep.best`. With no env, use
            "estimated_return". A function cannot be stored, so it takes no `out`.
        search_seed: Of the method's own draws.

    The other arguments are those of `sweep`.
    """
    tracing.afresh()
    if callable(metric) and out is not None:
        raise ConfigError(
            "A search cannot store a function as its metric. Leave out out=, or name the metric, "
            "as in metric='estimated_return'."
        )
    tuning_seeds = grid.seed_list(seeds)
    checked = ranges.checked(space)
    if eval_env is None and any(str(name).startswith(grid.ENV) for name in checked):
        eval_env = env  # or the easiest task would win
    base = Experiment(
        agent=agent,
        env=env,
        eval_env=eval_env,
        data=data,
        configs=None,
        seeds=tuning_seeds,
        steps=steps,
        num_evals=num_evals,
        num_logs=num_logs,
        eval_episodes=eval_episodes,
        init=init,
        max_memory=batching.as_bytes(max_memory),
    )
    study = Study(
        base=base,
        space=checked,
        method=methods.checked(method),
        trials=trials,
        test_seeds=_test_seeds(test_seeds, tuning_seeds),
        metric=metric,
        search_seed=search_seed,
    )
    chosen = devices_for_sweep(devices, study.trials * len(tuning_seeds))
    folder = checkpointing.new_folder(out, checkpoint_every, chosen)
    searcher = Searcher(study, folder, cadence.checked(checkpoint_every), tensorboard=tensorboard)
    return searcher.run(chosen, as_callbacks(callback), progress)


def _test_seeds(given: int | Sequence[int], taken: list[int]) -> list[int]:
    """A count starts past the tuning seeds, or where no room is left there, goes round them."""
    seeds = grid.seed_list(given, "test_seeds", max(1000, max(taken) + 1))
    if seeds[-1] < 2**32:
        return seeds
    return sorted(set(range(1000, 1000 + len(seeds) + len(taken))) - set(taken))[: len(seeds)]
