"""`train` and `sweep`: the arguments that make an `Experiment`."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl._compile import tracing
from jaxrl._core import Agent, Env, checks
from jaxrl._parallel.devices import count_devices, devices_for_run, devices_for_sweep
from jaxrl._parallel.multihost import Hosts
from jaxrl._policy.policy import Policy
from jaxrl._storage import cadence
from jaxrl._training import batching
from jaxrl._training.callbacks import Callback, as_callbacks
from jaxrl._training.checkpointing import RunWriter, new_folder
from jaxrl._training.experiment import Experiment
from jaxrl._training.grid import checked_shard, expand, seed_list
from jaxrl._training.inspection import Inspection
from jaxrl._training.run import Run
from jaxrl._training.run_experiment import run_experiment
from jaxrl._training.sweep import Sweep
from jaxrl._utils.errors import ConfigError
from jaxrl._utils.files import PathLike


def train(
    agent: Agent,
    env: Env | None = None,
    *,
    steps: int,
    seed: int = 0,
    data: Any = None,
    init: Run | Sweep | Policy | PathLike | None = None,
    num_evals: int = 10,
    eval_episodes: int = 32,
    eval_env: checks.EvalEnv = None,
    eval_at_start: bool = False,
    stop_at: float | None = None,
    num_logs: int = 100,
    out: PathLike | None = None,
    checkpoint_every: int | str | None = None,
    keep: int | str | None = None,
    tensorboard: bool = True,
    callback: Callback | Sequence[Callback] | None = None,
    devices: int | str = 1,
    progress: bool | None = None,
    debug: bool = False,
    diagnostics: bool = False,
    profile: PathLike | None = None,
) -> Run:
    """Train one agent. Another seed, budget or traced value reuses the compiled program.

    >>> run = jaxrl.train(agents.PPO(), envs.make("CartPole-v1"), steps=100_000)
    >>> final_return = run.returns[-1]

    Ctrl-C stops it, saves, and returns a `Run` that is not `.finished`. If a loss or a weight
    stops being finite, it raises a `NonFiniteError`, and if the final checkpoint cannot be written
    a `CheckpointError`, which holds the run.

    Args:
        env: An offline agent is only evaluated in it. Without one it reports held-out metrics.
        steps: Env steps, rounded down to whole iterations, or an offline agent's updates.
            `run.steps[-1]` is the count.
        seed: Stands for `jax.random.key(seed)`.
        data: A `Dataset`, if the agent learns from one. It is an argument of the compiled program.
        init: An earlier run, whose weights and normalisers this one starts from. Or a sweep or a
            search, for its `best()`; a policy, for what it acts with; or the path of any of them.
        num_evals: Greedy evaluations, evenly spaced, the last at the end of training.
        eval_episodes: Episodes per evaluation.
        eval_env: Where to evaluate, if not in `env`. A dict of envs by name gives a curve for each
            in `run.returns_by_env`, and the first gives `run.returns`.
        eval_at_start: Also evaluate at step 0.
        stop_at: Finish at the first evaluation whose return is at least this.
        num_logs: Values per metric, each a mean since the one before.
        out: A new folder for the settings, metrics and checkpoints. See `load` and `resume`.
        checkpoint_every: A time such as "30s", "10m" or "2h", or a number of steps. By default a
            minute, or longer if saving would take over 2% of the time.
        keep: How many checkpoints stay, or "all". By default the last three.
        tensorboard: Whether `out` gets TensorBoard's events, beside its table of metrics.
        callback: A function, or a list of them, that gets a `loggers.Report` at each log and
            evaluation.
        devices: How many, or "all", are to share the envs and batches of this one run.
        progress: Whether to show a bar. By default, in terminals and notebooks.
        debug: If a value stops being finite, name the operation that made it, and its file and
            line. It trains as without it, but keeps two copies of the state on the host.
        diagnostics: Also log each network's `grad_norm`, `param_norm` and `update_norm`, and at
            each evaluation give TensorBoard histograms of the weights.
        profile: A folder for a trace of a few iterations and an evaluation, by JAX's profiler.
    """
    tracing.afresh()
    inspection = Inspection.of(debug, profile)
    experiment = Experiment(
        agent=agent,
        env=env,
        eval_env=eval_env,
        data=data,
        configs=None,
        seeds=[checks.check_seed(seed)],
        steps=steps,
        num_evals=num_evals,
        num_logs=num_logs,
        eval_episodes=eval_episodes,
        eval_at_start=eval_at_start,
        stop_at=stop_at,
        init=init,
        diagnostics=diagnostics,
        replicas=count_devices(devices),
    )
    chosen = devices_for_run(experiment.replicas)
    writer = _writer(experiment, out, checkpoint_every, keep, tensorboard, chosen)
    return run_experiment(experiment, chosen, writer, as_callbacks(callback), progress, inspection)


def sweep(
    agent: Agent | None = None,
    env: Env | None = None,
    *,
    steps: int | None = None,
    grid: Mapping[str, Sequence[Any]] | None = None,
    configs: Sequence[Mapping[str, Any]] | None = None,
    seeds: int | Sequence[int] = 1,
    shard: str | tuple[int, int] | None = None,
    data: Any = None,
    init: Run | Sweep | Policy | PathLike | None = None,
    num_evals: int = 10,
    eval_episodes: int = 32,
    eval_env: checks.EvalEnv = None,
    eval_at_start: bool = False,
    stop_at: float | None = None,
    num_logs: int = 100,
    out: PathLike | None = None,
    checkpoint_every: int | str | None = None,
    keep: int | str | None = None,
    tensorboard: bool = True,
    callback: Callback | Sequence[Callback] | None = None,
    devices: int | str = "all",
    max_memory: int | str | None = None,
    progress: bool | None = None,
    debug: bool = False,
    diagnostics: bool = False,
    profile: PathLike | None = None,
) -> Sweep:
    """Train every configuration with every seed, spread over all devices.

    >>> sweep = jaxrl.sweep(agent, env, steps=10_000, seeds=4, grid={"gamma": [0.9, 0.99]})
    >>> policy = sweep.best().policy

    Args:
        grid: Values to cross, by name: a field of the agent, `env.<parameter>`, or `agent`, `env`
            or `steps` themselves. Configs that differ only in traced numbers compile once.
        configs: Explicit settings, each a dict with such names. Each is crossed with `grid`.
        seeds: A count, for seeds 0 to n - 1, or a list.
        shard: "I/N" or (I, N), to train only the I-th of N parts of the members, from 0. The others
            are NaN in the result. `results` joins the parts.
        stop_at: Each member ends at its first evaluation with this return, as it would alone.
        devices: How many to spread the members over.
        max_memory: Bytes, or a size such as "8GB", for the members that train at once. By default
            most of what is free. A larger population trains in batches.

    A member that stops being finite is marked in `.failed`, and the others go on.
    The other arguments are those of `train`, and each member uses the keys of its solo run.
    """
    tracing.afresh()
    inspection = Inspection.of(debug, profile)
    experiment = Experiment(
        agent=agent,
        env=env,
        eval_env=eval_env,
        data=data,
        configs=expand(grid, configs),
        seeds=seed_list(seeds),
        shard=checked_shard(shard),
        steps=steps,
        num_evals=num_evals,
        num_logs=num_logs,
        eval_episodes=eval_episodes,
        eval_at_start=eval_at_start,
        stop_at=stop_at,
        init=init,
        diagnostics=diagnostics,
        max_memory=batching.as_bytes(max_memory),
    )
    chosen = devices_for_sweep(devices, len(experiment.own_members))
    writer = _writer(experiment, out, checkpoint_every, keep, tensorboard, chosen)
    return run_experiment(experiment, chosen, writer, as_callbacks(callback), progress, inspection)


def _writer(
    experiment: Experiment, out: Any, every: Any, keep: Any, tensorboard: Any, devices: list[Any]
) -> RunWriter | None:
    try:
        folder = new_folder(out, every, devices)
    except ConfigError as error:
        if experiment.shard and out is not None:
            raise ConfigError(f"{error} Each shard needs a folder of its own.") from None
        raise
    if folder is not None:
        every = cadence.checked(every)
        keep = cadence.checked_keep(keep)
        return RunWriter(folder, experiment, Hosts.of(devices), every, None, keep, tensorboard)
    if keep is not None:
        raise ConfigError(f"keep={keep!r} needs a folder to save in. Pass out.")
    return None
