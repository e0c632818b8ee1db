"""Turns Ctrl-C and SIGTERM into a request to stop at the next safe moment."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

_HEARD = signal.SIGINT, signal.SIGTERM


class Signals:
    def __init__(self) -> None:
        self.received = 0  # the signal's number
        self._handlers: dict[int, Any] = {}

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Signals are only noted in here, but for a second Ctrl-C, which acts at once."""
        if threading.current_thread() is threading.main_thread():  # no other hears them
            handlers = {number: signal.getsignal(number) for number in _HEARD}
            self._handlers = {n: h for n, h in handlers.items() if h not in (None, signal.SIG_IGN)}
        try:
            for number in self._handlers:
                signal.signal(number, self._handle)
            yield
        finally:
            for number, handler in self._handlers.items():
                signal.signal(number, handler)

    @property
    def will_exit(self) -> bool:
        return self.received == signal.SIGTERM and not callable(self._handlers.get(signal.SIGTERM))

    def pass_on(self) -> None:
        """SIGTERM asks the process to end, and so does a run that has heard it."""
        if self.will_exit:
            raise SystemExit(128 + signal.SIGTERM)
        if self.received == signal.SIGTERM:
            self._handlers[signal.SIGTERM](signal.SIGTERM, None)

    def note(self, number: int) -> None:
        self.received = max(self.received, number)  # SIGTERM outranks Ctrl-C

    def _handle(self, number: int, frame: Any) -> None:
        if number == self.received == signal.SIGINT:
            raise KeyboardInterrupt
        self.note(number)
