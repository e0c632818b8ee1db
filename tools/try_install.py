"""Installs jaxrl into a new venv, and uses it outside the checkout as a newcomer would.

Every step must succeed with no warning, no stray output and no stray file.
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROGRESS = re.compile(r".*: (compiling|training)")
TRAIN = (
    "train ppo CartPole-v1 --seeds 8 --steps 100k --num-evals 40 --eval-at-start --plot demo.png"
)
COMMANDS = [
    "list",
    "sweep ppo CartPole-v1 --steps 20k --seeds 2 --grid learning_rate=3e-4,1e-3 --out sweep",
    "plot sweep --kind sensitivity --out sweep.png",
    "eval sweep --render",
    "export sweep policy.h",
    "data collect random Pendulum-v1 --steps 5k --out random.h5",
    "data info random.h5",
    "train iql Pendulum-v1 --data random.h5 --steps 500",
    "train ppo brax/halfcheetah --env-params backend=spring --steps 4k --num-evals 1",
]
LEFT = {"demo.png", "sweep", "sweep.png", "episode.gif", "random.h5", "long", "runs", "curve.png"}
LEFT |= {"policy.h"}


def install(folder: Path, source: str, python: str, fresh: bool) -> Path:
    """Returns the venv's folder of programs."""
    subprocess.run([python, "-m", "venv", folder / "venv"], check=True)
    pip = [folder / "venv" / "bin" / "pip", "--quiet"]
    if source == "git":
        package = f"git+{ROOT.as_uri()}"
    else:  # from a copy, since a build leaves files that a later one would ship
        skipped = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "runs")
        copy = shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=skipped)
        subprocess.run([*pip, "wheel", "--no-deps", "-w", folder, copy], check=True)
        package = str(next(folder.glob("jaxrl-*.whl")))
    pins = [] if fresh else ["-c", ROOT / "constraints.txt"]
    subprocess.run([*pip, "install", *pins, package], check=True)
    return folder / "venv" / "bin"


def run(*command: str | Path) -> str:
    print("$", Path(command[0]).name, *(word for word in command[1:] if "\n" not in str(word)))
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    stray = [line for line in done.stderr.splitlines() if line.strip() and not PROGRESS.match(line)]
    if done.returncode or stray or "warning" in done.stdout.lower():
        sys.exit(f"Status {done.returncode}.\n{done.stdout}\n" + "\n".join(stray))
    return done.stdout


def interrupt_and_resume(jaxrl: Path) -> None:
    command = [jaxrl, *["train", "ppo", "CartPole-v1", "--steps", "1M", "--out", "long"]]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would ignore it.
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not Path("long/checkpoints/0").exists():
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
    if process.returncode != 130 or "999,424 steps" not in run(jaxrl, "resume", "long"):
        sys.exit(f"An interrupted run ended with {process.returncode}, or did not resume.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", choices=["wheel", "git"], default="wheel")
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--fresh", action="store_true", help="Resolve without constraints.txt.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for variable in "PYTHONPATH", "JAX_COMPILATION_CACHE_DIR":
            os.environ.pop(variable, None)
        programs = install(folder, options.source, options.python, options.fresh)
        os.environ |= {"XDG_CACHE_HOME": str(folder / "cache"), "MPLBACKEND": "agg"}
        for own in "agents", "envs":  # researchers have folders of these names
            (folder / "work" / own).mkdir(parents=True)
        os.chdir(folder / "work")

        print(scores := run(programs / "jaxrl", *TRAIN.split()))
        if float(re.findall(r"median +(\S+)", scores)[0]) < 475:
            sys.exit("PPO did not solve CartPole.")
        for command in COMMANDS:
            run(programs / "jaxrl", *command.split())
        interrupt_and_resume(programs / "jaxrl")
        for page in "README.md", "docs/getting-started.md", "docs/agents/custom.md":
            blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
            run(programs / "python", "-c", "\n".join(blocks))
        if stray := set(os.listdir()) - LEFT - {"agents", "envs"}:
            sys.exit(f"Stray files: {stray}")
        os.chdir(ROOT)
    print("The install works.")


if __name__ == "__main__":
    main()
