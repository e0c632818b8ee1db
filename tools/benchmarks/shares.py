"""Each process's peak memory in a sweep with full buffers, on one process and on two.

The sweep is saved, and then resumed by new processes. Each reads one member of the result.
"""

import resource
import socket
import subprocess
import sys
import tempfile

import jax

import jaxrl
from jaxrl._utils.leaves import size_in_bytes

SEEDS, BUFFER = (16, 64), 2**20


def work(task: str, out: str, seeds: int, processes: int, index: int, port: int) -> None:
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_num_cpu_devices", 2 // processes)
    jax.distributed.initialize(address, processes, index, coordinator_bind_address=address)
    agent = jaxrl.agents.DQN(num_envs=1024, buffer_size=BUFFER, learning_rate_decay=0)
    env, options = jaxrl.envs.make("CartPole-v1"), {"seeds": seeds, "num_evals": 1}
    if task == "resumed":
        sweep = jaxrl.resume(out, steps=BUFFER + 2**16)
    else:
        sweep = jaxrl.sweep(
            agent, env, steps=BUFFER, out=out if task == "saved" else None, **options
        )
    state = seeds * size_in_bytes(sweep.run(0, seeds - 1).state)
    print(state / 1e6, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6)


def measure(task: str, out: str, seeds: int, processes: int) -> list[list[float]]:
    """For each process, the MB of the whole state, and its own peak."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    job = [
        subprocess.Popen(
            [sys.executable, __file__, *map(str, (task, out, seeds, processes, index, port))],
            stdout=subprocess.PIPE,
        )
        for index in range(processes)
    ]
    return [list(map(float, process.communicate()[0].split()[-2:])) for process in job]


def main() -> None:
    print("| Seeds | Processes | Shard, MB | Peak with no `out` | With `out` | Resumed |")
    print("|---|---|---|---|---|---|")
    for seeds in SEEDS:
        for processes in 1, 2:
            with tempfile.TemporaryDirectory() as out:
                found = [measure(x, out, seeds, processes) for x in ("unsaved", "saved", "resumed")]
            peaks = " | ".join(" and ".join(f"{peak:,.0f}" for _, peak in each) for each in found)
            share = found[0][0][0] / processes
            print(f"| {seeds} | {processes} | {share:,.0f} | {peaks} |", flush=True)


if __name__ == "__main__":
    work(*sys.argv[1:3], *map(int, sys.argv[3:])) if sys.argv[1:] else main()
