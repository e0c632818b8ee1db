"""Keeps Python's garbage collector from searching, again and again, objects that are still in use.

That would be a fifth of the time to import and to trace.
"""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """What modules make is there to stay, so it goes straight to the oldest generation."""
    is_outermost = gc.isenabled()
    with paused():
        yield
        if is_outermost and not gc.get_freeze_count():  # which would be the user's
            gc.freeze()
            gc.unfreeze()
