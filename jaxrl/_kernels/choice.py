"""Decides whether a fused kernel runs: by the setting, the card, the assembler and a check."""

import contextlib
import contextvars
import functools
import importlib.util
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np

from jaxrl._compile import platforms
from jaxrl._kernels.launch import INTERPRETER, Card
from jaxrl._kernels.operation import Operation, run_once
from jaxrl._utils.errors import ConfigError, unknown, warn

SETTINGS = "auto", "xla", "fused"
_FEWEST_MEMBERS = 64
Op = TypeVar("Op", bound=Operation)

# Each is part of the key of every `jit`.
setting = jax.make_user_context("auto")
_assumed = jax.make_user_context(None)
_fusing = jax.make_user_context(None)
#: What was wrong with the first kernel that failed its check. None runs after that.
failures: list[str] = []
_checks = contextvars.ContextVar[dict[Operation, Future[Any]] | None]("checks", default=None)


def set_kernels(kernels: Any) -> None:
    """It starts no backend, so a missing card shows only when training begins."""
    if not isinstance(kernels, str) or kernels not in SETTINGS:
        raise unknown("kernels", kernels, SETTINGS)
    if kernels == "fused" and (reason := _missing_extra()):
        raise _refusal(reason)
    setting.set_global(kernels)


def compiling_for(card: Card) -> contextlib.AbstractContextManager[Any]:
    """Inside it, training is traced as if this were the card."""
    return _assumed(card)


@contextlib.contextmanager
def fusing() -> Iterator[None]:
    """Inside it, `card` says what networks and optimisers may be fused for."""
    found = None if setting.value == "xla" else _find_card()
    if isinstance(found, str) and setting.value == "fused":
        raise _refusal(found)
    is_for_it = found == INTERPRETER or platforms.default() != "cpu"
    with _fusing(found if isinstance(found, Card) and is_for_it else None), _checking():
        yield


@contextlib.contextmanager
def unfused() -> Iterator[None]:
    """For code that has no kernels, so that one trace of it serves under every choice."""
    with setting("xla"), _fusing(None):
        yield


def insists(card: Card) -> bool:
    """Whether kernels are wanted even where XLA is faster."""
    return setting.value == "fused" or card == INTERPRETER


def for_members(count: int) -> contextlib.AbstractContextManager[Any]:
    """For tracing so many on each device. Too few leave most of a card idle in a fused kernel."""
    is_few = setting.value == "auto" and count < _FEWEST_MEMBERS and not _is_interpreted()
    return setting("xla" if is_few else setting.value)


def may_fuse() -> bool:
    return setting.value != "xla" and isinstance(_find_card(), Card)


def card() -> Card | None:
    return _fusing.value


def _find_card() -> Card | str:
    """Or else why there is none."""
    if failures:
        return failures[0]
    if reason := _missing_extra():
        return reason
    if _is_interpreted():
        return INTERPRETER
    if _assumed.value is not None:
        return Card(*_assumed.value)
    device = jax.local_devices()[0]
    capability = str(getattr(device, "compute_capability", "")).replace(".", "")
    if not capability.isdigit() or int(capability) < 80:
        return f"they need an NVIDIA GPU from Ampere on, but JAX runs on {device.device_kind}"
    return Card(int(capability))


def _is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _missing_extra() -> str | None:
    module = "triton" if _is_interpreted() else "jax_triton"
    if importlib.util.find_spec(module) is None:
        return f"{module} is missing (run pip install 'jaxrl[triton]', on Python 3.12 or later)"
    return None


def _refusal(reason: str) -> ConfigError:
    return ConfigError(f"The fused kernels cannot run: {reason}. Use kernels='auto' or 'xla'.")


def explain(reason: str) -> None:
    """Tells a user who asked for fused kernels why something has none."""
    if setting.value == "fused":
        warn(f"Despite kernels='fused', {reason}.")


def approved(operation: Op, card: Card) -> Op | None:
    """Its first variant that fits the card. One that then fails its check is lowered to XLA."""
    with _checking() as checks:
        if failures:
            return None
        fitting = _in_a_thread(_fitting, operation, card)
        if fitting.exception() and card.is_present:
            checks[operation] = fitting
            return None
        if (variant := fitting.result()) and card.is_present:
            checks[variant] = _checked(variant, card)
        return variant


@contextlib.contextmanager
def _checking() -> Iterator[dict[Operation, Future[Any]]]:
    """Checks run side by side while the trace goes on. The outermost of these waits for them."""
    if (checks := _checks.get()) is not None:
        yield checks
        return
    token = _checks.set(checks := {})
    try:
        yield checks
    finally:
        _checks.reset(token)
    for operation, future in checks.items():
        if (error := future.exception()) and not failures:  # of Triton, the assembler or the driver
            failures.append(f"{operation} failed its check against XLA ({str(error)[:300]})")
            if setting.value != "fused":
                warn(f"Training runs without the fused kernels, as {failures[0]}.")
    if failures and setting.value == "fused":
        raise _refusal(failures[0])


def _in_a_thread(function: Any, *args: Any) -> Future[Any]:
    """A new one is outside the caller's trace, mesh and settings."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *args)
    pool.shutdown(wait=False)
    return future


@functools.cache
def _fitting(operation: Operation, card: Card) -> Operation | None:
    fits = (x for x in operation.variants() if card == INTERPRETER or x.usage(card).fits(card))
    return next(fits, None)


@functools.cache
def _checked(operation: Operation, card: Card) -> Future[float]:
    return _in_a_thread(check, operation, card)


def check(operation: Operation, card: Card) -> float:
    """The largest relative error of its results on three members. It raises if that is large."""
    operation = operation.for_the_check()
    with jax.default_matmul_precision("highest"):
        arrays = operation.examples(3)
        expected = run_once(operation.on_xla, *arrays)
    found = run_once(functools.partial(operation.on_card, card), *arrays)
    errors = [
        np.linalg.norm(a - b) / max(np.linalg.norm(b), 0.1 * b.size**0.5)  # as b may be zero
        for a, b in zip(*jax.device_get((found, expected)), strict=True)
    ]
    if not (error := float(np.max(errors))) <= operation.tolerance:
        raise FloatingPointError(f"result {np.argmax(errors)} differs by {error:.2g} of its norm")
    return error
