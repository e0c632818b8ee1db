"""Process-wide JAX settings. They change only in `setup`, or where a job would hang."""

import atexit
import contextlib
import os
import signal
import threading
import uuid
from pathlib import Path
from typing import Any

import jax
import platformdirs

from jaxrl._kernels import choice
from jaxrl._parallel.compilation_cache import prune, remove_damaged
from jaxrl._parallel.multihost import Hosts
from jaxrl._utils.errors import unknown, warn
from jaxrl._utils.resources import cores

PRECISIONS = "default", "high", "highest"


def setup(*, kernels: str = "auto", matmul_precision: str | None = None) -> None:
    """Turn on the compilation cache on disk, and let a sweep use every CPU core.

    Call it first, before anything makes a JAX array. Settings that you gave JAX yourself (a cache
    folder, a CPU device count) are kept. The default folder is `jaxrl` in the user's cache folder,
    and is kept to 2 GiB. On several hosts there is no default, as they must share it. Call
    `jax.distributed.initialize` before this.

    >>> jaxrl.setup()  # doctest: +SKIP

    Args:
        kernels: "auto" trains with the fused GPU kernels where the extra `triton` and the card
            allow and they are faster. "xla" never does. "fused" does, or says why it cannot.
        matmul_precision: JAX's, for float32 matmuls. "default" multiplies in TF32 on a GPU and in
            bfloat16 on a TPU, "high" in about TF32 on both, and "highest" in float32.
    """
    if matmul_precision not in (None, *PRECISIONS):
        raise unknown("matmul_precision", matmul_precision, PRECISIONS)
    choice.set_kernels(kernels)
    if matmul_precision is not None:
        jax.config.update("jax_default_matmul_precision", matmul_precision)
    reclaim_sigterm()
    _cache_on_disk()
    if cpu_devices_are_set():
        return
    try:
        jax.config.update("jax_num_cpu_devices", cores())
    except RuntimeError:
        if jax.default_backend() == "cpu" and jax.local_device_count() < cores():
            warn(
                "jaxrl.setup() came after JAX had started. The compilation cache is on, but a "
                "sweep cannot give each core a share. Call it right after the imports."
            )


def cpu_devices_are_set() -> bool:
    flags = os.environ.get("XLA_FLAGS", "")
    return _setting("jax_num_cpu_devices") > 0 or "xla_force_host_platform_device_count" in flags


def reclaim_sigterm() -> None:
    """`jax.distributed.initialize` makes XLA swallow it, behind the back of Python's handler."""
    handler = signal.getsignal(signal.SIGTERM)
    is_main = threading.current_thread() is threading.main_thread()  # No other may set one.
    if jax.distributed.is_initialized() and is_main and handler is not None:
        signal.signal(signal.SIGTERM, handler)


def check_cache_is_shared(hosts: Hosts) -> None:
    """Turn the compilation cache off unless every host sees what the first writes there.

    Only the first writes. If it alone finds a program, the others wait a day for its part of a
    GPU's autotuning.
    """
    folder = _setting("jax_enable_compilation_cache") and _setting("jax_compilation_cache_dir")
    if not (hosts.several and hosts.all_max(bool(folder) and "://" not in folder)[0]):
        return
    mark = Path(folder or ".", hosts.first_text(f".jaxrl-{uuid.uuid4()}"))
    with contextlib.suppress(OSError):
        if hosts.is_primary and folder:
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
    hosts.all_max(0)
    (is_apart,) = hosts.all_max(not (folder and os.path.exists(mark)))
    with contextlib.suppress(OSError):
        mark.unlink()
    if is_apart and folder:
        _cache_in(None)
        warn(
            f"The compilation cache is now off, as {folder} is not one writable folder for all "
            "hosts. Set JAX_COMPILATION_CACHE_DIR to one on a shared file system."
        )


def _cache_in(folder: str | None) -> None:
    from jax.experimental.compilation_cache import compilation_cache

    jax.config.update("jax_compilation_cache_dir", folder)
    compilation_cache.reset_cache()  # JAX decides at its first compilation, and remembers


def _cache_on_disk() -> None:
    if _setting("jax_compilation_cache_dir") is None:
        if jax.distributed.is_initialized():
            return
        try:
            folder = platformdirs.user_cache_dir("jaxrl", appauthor=False, ensure_exists=True)
        except (OSError, RuntimeError) as error:
            warn(
                f"jaxrl.setup() has no folder for the compilation cache ({error}). Set "
                "JAX_COMPILATION_CACHE_DIR to one that you can write to."
            )
            return
        _cache_in(folder)
        prune(Path(folder))
        atexit.register(prune, Path(folder))
    if "://" not in (folder := _setting("jax_compilation_cache_dir")):
        remove_damaged(Path(folder))
    # By default JAX skips what compiles in under a second, and evaluation often does.
    if _setting("jax_persistent_cache_min_compile_time_secs") == 1:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _setting(name: str) -> Any:
    return getattr(jax.config, name)
