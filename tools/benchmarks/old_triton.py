"""GPU nodes often come with Triton 3.6, which is too large to replace without a network."""

import contextlib


def allow() -> None:
    """Gives it the one name that jax-triton misses there, and that our kernels do not use."""
    with contextlib.suppress(ImportError):
        from triton.backends.nvidia import driver

        vars(driver).setdefault("TMA_TF32", 0)
