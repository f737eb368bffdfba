"""`make bench`: each feature through the interface that users call, beside its baseline in the same run."""

import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

from harness import MODULE, ROOT
from harness.sandbox import Sandbox

PYTHON = sys.executable  # the virtual environment's, which imports nothing of its own at start
# A child inherits its parent's peak memory, so a small process in between starts and measures it.
MEASURE = (
    "import os, sys, time; t = time.perf_counter(); p = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ); "
    "_, s, u = os.wait4(p, 0); print(time.perf_counter() - t, u.ru_maxrss, s, file=sys.stderr)"
)


class Run(NamedTuple):
    seconds: float
    megabytes: float


def row(measure, value, target=""):
    print(f"| {measure} | {value} | {target} |", flush=True)


def ms(seconds):
    return f"{seconds * 1000:.0f} ms" if abs(seconds) >= 0.01 else f"{seconds * 1000:.1f} ms"


@contextlib.contextmanager
def scratch_sandbox(major=None):
    with tempfile.TemporaryDirectory() as root:
        yield Sandbox(root, major)


def installed(sandbox):
    """The command as pip leaves it: a script that imports the compiled module."""
    site = sandbox.root / "site"
    site.mkdir()
    shutil.copy(MODULE, site)
    for folder in ("prompts", "rules", "sounds", "skill"):
        shutil.copytree(ROOT / folder, site / "opencode-tools-data" / folder)
    (site / "opencode-tools").write_text("from opencode_tools import main\nmain()\n")
    subprocess.run([PYTHON, "-m", "compileall", "-q", str(site / MODULE.name)], check=True)
    return [PYTHON, str(site / "opencode-tools")]


def run_once(sandbox, command, stdin=os.devnull):
    with open(stdin) as source:
        done = subprocess.run(
            [PYTHON, "-S", "-c", MEASURE, *map(str, command)],
            cwd=sandbox.project,
            env=sandbox.env,
            stdin=source,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
    seconds, kilobytes, status = done.stderr.split()[-3:]
    assert status == "0", (command, done.stderr)
    return Run(float(seconds), int(kilobytes) / 1024)


def compare(sandbox, commands, rounds=9, stdin=os.devnull):
    """The median of each command, run in turns so that they share the machine's mood."""
    results = [[run_once(sandbox, command, stdin) for command in commands] for _ in range(rounds)]
    return [Run(*map(statistics.median, zip(*runs))) for runs in zip(*results)]


def timed(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def percentile(values, share):
    return sorted(values)[min(len(values) - 1, int(len(values) * share))]
