"""The user's own classes, instances and functions, onto which stored values may be restored."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from jaxrl._core import Struct
from jaxrl._utils.errors import ConfigError


@dataclasses.dataclass
class Loan:
    #: By the name that the user typed: a class, an instance, a function, or the name of an env.
    makers: Mapping[str, Any]
    used: set[str] = dataclasses.field(default_factory=set)
    faults: dict[str, str] = dataclasses.field(default_factory=dict)  # why some did not serve
    _made: dict[str, Any] = dataclasses.field(default_factory=dict)

    def offers(self, kind: str, values: dict[str, Any], keywords: Any) -> dict[str, Any]:
        """The instances, by name. A class named `kind` takes `values`, a function `keywords`."""
        found = {}
        for name, maker in self.makers.items():
            try:
                if isinstance(maker, str | Struct):
                    found[name] = maker
                elif not isinstance(maker, type):
                    if (key := repr((name, keywords))) not in self._made:
                        self._made[key] = maker(**keywords)
                    found[name] = self._made[key]
                elif maker.__name__ == kind:
                    taken = [spec.name for spec in dataclasses.fields(maker) if spec.init]
                    found[name] = maker(**{n: values[n] for n in taken if n in values})
            except (ConfigError, TypeError) as error:
                self.faults[name] = f"{str(error).rstrip('.')}."
        return found


current = contextvars.ContextVar[Loan | None]("loan", default=None)


@contextlib.contextmanager
def lending(makers: Mapping[str, Any]) -> Iterator[Loan]:
    """Within it, whatever opens a folder or a policy's file may use these."""
    token = current.set(loan := Loan(makers))
    try:
        yield loan
    finally:
        current.reset(token)
