"""Process-wide JAX settings. They change only when the user calls `setup`."""

import os
from pathlib import Path
from typing import Any

import jax
import platformdirs

from jaxrl._core.errors import warn
from jaxrl._core.resources import cores
from jaxrl._parallel.compilation_cache import remove_damaged


def setup() -> None:
    """Turn on the compilation cache on disk, and let a sweep use every CPU core.

    Call it first, before anything makes a JAX array. Settings that you gave JAX yourself (a cache
    folder, a CPU device count) are kept. The default folder is `jaxrl` in the user's cache folder.

    >>> jaxrl.setup()  # doctest: +SKIP
    """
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


def _cache_on_disk() -> None:
    from jax.experimental.compilation_cache import compilation_cache

    if _setting("jax_compilation_cache_dir") is None:
        try:
            folder = platformdirs.user_cache_dir("jaxrl", appauthor=False, ensure_exists=True)
        except (OSError, RuntimeError) as error:
            warn(
                f"jaxrl.setup() has no folder for the compilation cache ({error}). Set "
                "JAX_COMPILATION_CACHE_DIR to one that you can write to."
            )
            return
        jax.config.update("jax_compilation_cache_dir", folder)
        compilation_cache.reset_cache()  # JAX decides at its first compilation, and remembers
    remove_damaged(Path(_setting("jax_compilation_cache_dir")))
    # By default JAX skips what compiles in under a second, and evaluation often does.
    if _setting("jax_persistent_cache_min_compile_time_secs") == 1:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _setting(name: str) -> Any:
    return getattr(jax.config, name)
