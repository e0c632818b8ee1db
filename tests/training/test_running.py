"""A run under way: signals, non-finite values and live metrics."""

import os
import signal
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, Fixed, identical, same_result, stop_at

import jaxrl
from jaxrl import ConfigError, NonFiniteError, field
from jaxrl._parallel.compiled import CompiledLoop
from jaxrl.envs import probes
from jaxrl.loggers import Logger, WandB
from jaxrl.sources import Rollouts

pytestmark = pytest.mark.filterwarnings("ignore:.*was interrupted")


class Fragile(Fixed):
    """Its weight is a random walk, and `part` is NaN from the iteration `breaks`."""

    breaks: float = 1e9
    part: str = field(default="loss", static=True)

    def init(self, key, spec):
        return {"params": jnp.float32(0), "least": jnp.float32(jnp.inf)}

    def act(self, state, memory, obs, key):
        return jnp.full((len(obs), 1), self.action), memory, ()

    def update(self, state, batch, key, clock):
        fault = {self.part: jnp.where(clock.iteration + 1 >= self.breaks, jnp.nan, 0)}
        weight = state["params"] + jax.random.normal(key) + fault.get("params", 0)
        metrics = {"loss": fault.get("loss", 0.0), "undefined": jnp.nan, "a/step": clock.iteration}
        return state | {"params": weight}, metrics


def train(agent=None, **options):
    return jaxrl.train(agent or Fragile(), probes.Bandit(), **{"steps": 400} | options)


def sweep(**options):
    return jaxrl.sweep(Fragile(), probes.Bandit(), steps=400, seeds=2, **options)


def scalars(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    return {t: [(e.step, e.value) for e in events.Scalars(t)] for t in events.Tags()["scalars"]}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_a_long_leg_and_saves(number, tmp_path):
    def send_once_training():
        while not (tmp_path / "checkpoints" / "0").exists():
            time.sleep(0.01)
        time.sleep(0.3)
        os.kill(os.getpid(), number)

    before = signal.getsignal(number)
    threading.Thread(target=send_once_training, daemon=True).start()
    try:
        partial = train(steps=4 * 10**9, num_evals=1, num_logs=1, out=tmp_path)
    except SystemExit as end:
        partial = end.code
    stored = jaxrl.load(tmp_path, agent=Fragile())
    assert partial == 143 if number == signal.SIGTERM else same_result(partial, stored)
    assert "unfinished" in repr(stored)
    assert signal.getsignal(number) is before
    total = int(stored.state.steps) + 40
    assert total > 40
    resumed = jaxrl.resume(tmp_path, steps=total, agent=Fragile())
    assert identical(resumed.state.agent, train(steps=total).state.agent)


def test_your_own_sigterm_handler_is_called_after_saving(tmp_path):
    seen = []
    before = signal.signal(
        signal.SIGTERM, lambda *_: seen.append(os.listdir(tmp_path / "checkpoints"))
    )
    try:
        run = train(out=tmp_path, callback=lambda report: signal.raise_signal(signal.SIGTERM))
    finally:
        signal.signal(signal.SIGTERM, before)
    assert ([sorted(names) for names in seen], run.finished) == ([["0", "4"]], False)


def test_a_signal_that_is_ignored_stays_so(tmp_path):
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        run = train(out=tmp_path, callback=lambda report: signal.raise_signal(signal.SIGINT))
    finally:
        after = signal.signal(signal.SIGINT, before)
    assert (run.finished, after) == (True, signal.SIG_IGN)


def test_ctrl_c_while_compiling_leaves_a_folder_that_resumes(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(CompiledLoop, "compile", lambda self: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            train(out=tmp_path)
    assert same_result(jaxrl.resume(tmp_path, agent=Fragile()), train())


def test_training_works_off_the_main_thread(tmp_path):
    runs = []
    thread = threading.Thread(target=lambda: runs.append(train(out=tmp_path)))
    thread.start()
    thread.join()
    assert runs[0].finished


def test_a_failing_callback_does_not_lose_the_run(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(out=tmp_path, callback=lambda report: 1 / (report.step - 40))
    assert jaxrl.load(tmp_path, agent=Fragile()).state.steps == 40


def test_an_exit_or_a_failing_logger_does_not_either(tmp_path):
    class Unreachable(Logger):
        def __call__(self, report):
            pass

        def flush(self):
            raise ConnectionError

    with pytest.raises(ConnectionError):
        train(out=tmp_path, callback=Unreachable())
    assert "0" in os.listdir(tmp_path / "checkpoints")
    with pytest.raises(SystemExit):
        jaxrl.resume(tmp_path, agent=Fragile(), callback=lambda report: sys.exit())
    assert jaxrl.load(tmp_path, agent=Fragile()).state.steps == 4


def test_the_pace_of_a_warm_up_does_not_size_the_next_chunk(monkeypatch):
    counts, advance = [], CompiledLoop.advance
    monkeypatch.setattr(Rollouts, "idle_iterations", 30)
    monkeypatch.setattr(
        CompiledLoop, "advance", lambda *args: counts.append(args[2]) or advance(*args)
    )
    train(num_logs=1, num_evals=1)
    assert {30, 31} <= set(np.cumsum(counts))


def test_a_non_finite_loss_is_named_to_the_step(tmp_path):
    agent = Fragile(breaks=37)
    with pytest.raises(NonFiniteError, match=r"loss became non-finite at step 148\..* step 120\."):
        train(agent, out=tmp_path, checkpoint_every=40, num_logs=1, num_evals=1)
    run = jaxrl.load(tmp_path, agent=agent)
    assert (run.state.steps, run.failure) == (120, "loss became non-finite at step 148")
    with pytest.warns(UserWarning, match="breaks was 37"):
        assert jaxrl.resume(tmp_path, agent=Fragile()).finished
    assert jaxrl.load(tmp_path, agent=agent).failure is None


def test_non_finite_weights_and_rewards_are_named():
    with pytest.raises(NonFiniteError, match="the agent's params became non-finite at step 20"):
        train(Fragile(breaks=5, part="params"))
    with pytest.raises(NonFiniteError, match="episode_return became non-finite at step 4"):
        jaxrl.train(Fragile(), probes.Bandit(best=np.inf), steps=400)


def test_a_failed_member_leaves_the_others_untouched(tmp_path):
    configs = [{"action": 0.5, "breaks": 50}, {"action": 0}, {"action": -1}]
    with pytest.warns(UserWarning, match=r"config-0/seed-\d has failed: loss .* at step 200"):
        sweep(configs=configs, out=tmp_path, callback=stop_at(240))
    result = jaxrl.resume(tmp_path, agent=Fragile())
    sound = sweep(configs=[{"action": 0.5}, *configs[1:]])
    assert result.failed.tolist() == [[True, True], [False, False], [False, False]]
    assert np.isnan(result.returns[0, 0]).tolist() == [False] * 4 + [True] * 6
    assert all(same_result(result.run(row, 1), sound.run(row, 1)) for row in (1, 2))
    assert (sound.best().agent.action, result.best().agent.action) == (0.5, 0)
    assert result.best(lambda run: run.agent.action).agent.action == 0
    assert result.run(0, 0).failure == "loss became non-finite at step 200"
    assert result.finished
    assert "2 failed" in repr(result)


def test_a_sweep_resumes_on_another_number_of_devices(tmp_path):
    grid = {"action": [-1, 0, 0.5]}
    sweep(grid=grid, out=tmp_path, callback=stop_at(100))
    jaxrl.resume(tmp_path, agent=Fragile(), callback=stop_at(200), devices=1)
    assert same_result(jaxrl.resume(tmp_path, agent=Fragile()), sweep(grid=grid))


def test_a_sweep_in_which_all_fail_ends():
    with pytest.warns(UserWarning, match="has failed"):
        result = sweep(grid={"breaks": [20, 30, 40]})
    assert result.finished
    assert np.isnan(result.scores()).all()
    with pytest.raises(ConfigError, match="none is best"):
        result.best()


def test_callbacks_and_tensorboard_hear_each_member(tmp_path):
    reports = []
    grid = {"action": [-1, 0, 0.5]}
    sweep(grid=grid, num_logs=4, out=tmp_path, callback=[reports.append, stop_at(200)])
    result = jaxrl.resume(tmp_path, agent=Fragile(), callback=reports.append)
    own = [r for r in reports if (r.config, r.seed) == ({"action": 0}, 1)]
    assert len(reports) == 6 * len(own)
    run, events = result.run(1, 1), scalars(tmp_path / "tensorboard" / own[0].name)
    for name, steps, values in [
        ("return", run.steps, run.returns),
        ("a/step", run.log_steps, run.metrics["a/step"]),
    ]:
        heard = [(r.step, r.metrics[name]) for r in own if name in r.metrics]
        assert heard == events[name] == list(zip(steps, values, strict=True))


def test_tensorboard_can_be_turned_off_and_stays_off(tmp_path):
    sweep(out=tmp_path, tensorboard=False, callback=stop_at(100))
    jaxrl.resume(tmp_path, agent=Fragile(), callback=stop_at(200))
    assert {path.name for path in tmp_path.glob("[!.]*")} == {
        "run.json",
        "metrics.csv",
        "checkpoints",
    }
    jaxrl.resume(tmp_path, agent=Fragile(), tensorboard=True)
    assert scalars(tmp_path / "tensorboard/seed-1")["loss"][0][0] == 204
    options = {"steps": 8, "space": {"action": [0.0]}, "trials": 1, "test_seeds": 2}
    jaxrl.tune(Fragile(), probes.Bandit(), **options, out=tmp_path / "search", tensorboard=False)
    assert not list(tmp_path.glob("search/**/tensorboard"))
    with pytest.raises(jaxrl.ConfigError, match="must be True or False"):
        train(out=tmp_path / "new", tensorboard="logs")


def test_events_leave_out_each_members_own_undefined_values(tmp_path):
    tags, logger = ["a", "é" * 200, "c"], jaxrl.loggers.TensorBoard(tmp_path)
    values = np.float32([[0, 1, 2], [np.nan, np.inf, 5], [np.nan] * 3, [6, 7, np.nan], [-1, 0, 0]])
    logger._add(list("vwxyz"), 2**40, tags, values)
    logger.close()
    for run, row in zip("vwxyz", values, strict=True):
        wanted = {tag: [(2**40, x)] for tag, x in zip(tags, row, strict=True) if not np.isnan(x)}
        assert scalars(tmp_path / run) == wanted


def test_tensorboard_forgets_what_came_after_the_checkpoint(tmp_path):
    with pytest.raises(NonFiniteError):
        train(Fragile(breaks=37), out=tmp_path, checkpoint_every=100)
    with pytest.warns(UserWarning, match="breaks was"):
        run = jaxrl.resume(tmp_path, agent=Fragile())
    assert [step for step, _ in scalars(tmp_path / "tensorboard/seed-0")["loss"]] == [
        *run.log_steps
    ]


def test_weights_and_biases_gets_a_run_per_member(tmp_path, monkeypatch):
    for name in "CONFIG", "CACHE", "DATA":
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    logger = WandB(mode="offline", dir=tmp_path, project="test", id="a")
    sweep(grid={"action": [-1, 0, 0.5]}, num_logs=2, num_evals=2, callback=logger)
    files = {path.stem: path.read_bytes() for path in tmp_path.rglob("*.wandb")}
    assert len(files) == 6
    assert all(word in files["run-a-config-0-seed-1"] for word in (b"Fragile", b"a/step", b"-9"))


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ConfigError, match=r"jaxrl\[wandb\]"):
        WandB()


@pytest.mark.full
def test_killed_runs_resume_to_the_same_result(python):
    assert "4 of 4 identical" in python(ROOT / "tools" / "faults.py", "--kills", "4").stdout
