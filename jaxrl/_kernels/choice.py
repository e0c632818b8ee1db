"""Decides whether a fused kernel runs: by the setting, the card, the assembler and a check."""

import contextlib
import functools
import importlib.util
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np

from jaxrl._core import platforms
from jaxrl._core.errors import ConfigError, unknown, warn
from jaxrl._kernels.launch import INTERPRETER, Card
from jaxrl._kernels.operation import Operation

SETTINGS = "auto", "xla", "fused"
Op = TypeVar("Op", bound=Operation)

# Each is part of the key of every `jit`.
setting = jax.make_user_context("auto")
_assumed = jax.make_user_context(None)
_fusing = jax.make_user_context(None)
#: What was wrong with the first kernel that failed its check. None runs after that.
failures: list[str] = []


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


def fusing() -> contextlib.AbstractContextManager[Any]:
    """Inside it, `card` says what networks and optimisers may be fused for."""
    found = None if setting.value == "xla" else _find_card()
    if isinstance(found, str) and setting.value == "fused":
        raise _refusal(found)
    is_for_it = found == INTERPRETER or platforms.default() != "cpu"
    return _fusing(found if isinstance(found, Card) and is_for_it else None)


def may_fuse() -> bool:
    return setting.value != "xla" and isinstance(_find_card(), Card)


def card() -> Card | None:
    found: Card | None = _fusing.value
    return found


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
    """Its first variant that spills no register, if that agrees with XLA on the card."""
    if not failures:
        try:
            # A new thread is outside the caller's trace, mesh and settings.
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(_approved, operation, card).result()  # type: ignore[return-value]
        except Exception as error:  # whatever Triton, the assembler or the driver raises
            if not card.is_present:
                raise
            failures.append(f"{operation} failed its check against XLA ({str(error)[:300]})")
        if setting.value != "fused":
            warn(f"Training runs without the fused kernels, as {failures[0]}.")
    if setting.value == "fused":
        raise _refusal(failures[0])
    return None


@functools.cache
def _approved(operation: Operation, card: Card) -> Operation | None:
    for variant in operation.variants():
        if card == INTERPRETER or variant.usage(card).fits(card):
            if card.is_present:
                check(variant, card)
            return variant
    return None


def check(operation: Operation, card: Card) -> float:
    """The largest relative error of its results on three members. It raises if that is large."""
    operation = operation.for_the_check()
    with jax.default_matmul_precision("highest"):
        arrays = operation.examples(3)
        expected = jax.jit(operation.on_xla)(*arrays)
    found = jax.jit(functools.partial(operation.on_card, card))(*arrays)
    errors = [
        np.linalg.norm(a - b) / max(np.linalg.norm(b), 0.1 * b.size**0.5)  # as b may be zero
        for a, b in zip(*jax.device_get((found, expected)), strict=True)
    ]
    if not (error := float(np.max(errors))) <= operation.tolerance:
        raise FloatingPointError(f"result {np.argmax(errors)} differs by {error:.2g} of its norm")
    return error
