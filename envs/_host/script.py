"""One of this package's scripts in a process of its own, with which pickles are exchanged."""

import contextlib
import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any


class Script:
    def __init__(self, name: str) -> None:
        # In a session of its own, so that Ctrl-C reaches only the run, which then saves.
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name(name))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self.send(sys.path)

    def send(self, message: Any) -> None:
        with contextlib.suppress(BrokenPipeError):  # which the reply's absence will show
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()

    def receive(self) -> Any:
        try:
            reply = pickle.load(self._process.stdout)
        except EOFError:
            code = self._process.wait()
            raise RuntimeError(f"A simulator's process has ended, with status {code}.") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        with contextlib.suppress(OSError), self._process:
            self._process.kill()
