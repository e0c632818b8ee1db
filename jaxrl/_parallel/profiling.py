"""`profile=`: a trace of JAX's profiler, in which the loop's named scopes show."""

import collections
import contextlib
import gzip
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

ITERATIONS = 3
_SCOPE = re.compile(r'op_name="[^"]*\b(rollout|env_step|update|evaluate)\b[/)]')
_OUTER = {"env_step": "rollout"}


@contextlib.contextmanager
def trace(folder: Path, programs: Callable[[], list[str]]) -> Iterator[None]:
    """`programs` gives the HLO text of what runs in it."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # whose events would outnumber the program's
    earlier = set(folder.rglob("*.trace.json.gz"))
    with jax.profiler.trace(folder, profiler_options=options):
        yield
    if jax.default_backend() == "cpu":  # An accelerator's events have their scopes.
        scopes = {name: x for text in programs() for name, x in _scopes(text).items()}
        for file in set(folder.rglob("*.trace.json.gz")) - earlier:
            content = json.loads(gzip.decompress(file.read_bytes()))
            content["traceEvents"] += list(_spans(content["traceEvents"], scopes))
            file.write_bytes(gzip.compress(json.dumps(content).encode(), compresslevel=1))


def _scopes(program: str) -> dict[tuple[str, str], str]:
    """By the names of a program and a kernel, the scope of most of that kernel's operations."""
    module = re.match(r"HloModule ([^\s,]+)", program)
    assert module is not None
    votes: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    found = {}
    computation = ""
    for line in program.splitlines():  # A computation comes before those that call it.
        if header := re.match(r"(?:ENTRY )?%(\S+) ", line):
            computation = header[1]
        elif name := re.match(r"\s+(?:ROOT )?%(\S+) = ", line):
            own = collections.Counter(_SCOPE.findall(line))
            for callee in re.findall(r"(?:calls|to_apply)=%([^\s,]+)", line):
                own += votes[callee]
            votes[computation] += own
            if own and not re.search(r" (while|conditional)\(", line):
                found[module[1], name[1]] = own.most_common(1)[0][0]
    return found


def _spans(events: list[Any], scopes: dict[tuple[str, str], str]) -> Iterator[dict[str, Any]]:
    """For each thread that ran kernels, a track with a span for each run of them in one scope."""
    threads = collections.defaultdict(list)
    for event in events:
        args = event.get("args", {})
        if scope := scopes.get((args.get("hlo_module"), args.get("hlo_op"))):
            threads[event["pid"], event["tid"]].append((event["ts"], event["dur"], scope))
    for number, ((process, _), kernels) in enumerate(threads.items()):
        track = {"pid": process, "tid": number}
        yield track | {"ph": "M", "name": "thread_name", "args": {"name": f"Scopes {number}"}}
        kernels.sort()
        for outer, run in itertools.groupby(kernels, lambda x: _OUTER.get(x[2], x[2])):
            within = list(run)
            parts = [(outer, within)]
            inner = itertools.groupby(within, lambda x: x[2])
            parts += [(scope, list(part)) for scope, part in inner if scope != outer]
            for scope, part in parts:
                start = part[0][0]
                duration = part[-1][0] + part[-1][1] - start
                yield track | {"ph": "X", "name": scope, "ts": start, "dur": duration}
