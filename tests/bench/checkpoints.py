"""A checkpoint, as the resident process takes it, beside `git status` in the same project."""

import os
import statistics
import subprocess
import time
from unittest import mock

from harness.sandbox import write

import opencode_tools as tools

from . import ms, row, scratch_sandbox, timed

ROUNDS = 15
ALLOWANCE_SECONDS = 0.025


def name_of(number):
    return f"package{number // 1000}/module{number // 20}/file{number}.py"


def let_files_age():
    """Git reads a file again for as long as it is no older than the index, by whole seconds."""
    time.sleep(1.1)


def measure(sandbox, count):
    for number in range(count):
        write(sandbox.project / name_of(number), f"value = {number}\n" * 40)
    let_files_age()
    sandbox.commit({".gitignore": "build/\n"})
    sandbox.git("gc", "-q")
    store = tools.Checkpoints(str(sandbox.project))

    def status():
        subprocess.run(["git", "status"], cwd=sandbox.project, stdout=subprocess.DEVNULL, check=True)

    def take():
        store.take("message", "ses_bench", "Go on.")

    row(f"{count:,} files: the first checkpoint", ms(timed(take)))
    row(f"{count:,} files: its size", f"{store.own_bytes() / 1e6:.1f} MB")
    for label, changed in (("unchanged", 0), ("10 files changed", 10)):
        rounds = []
        for turn in range(ROUNDS):
            for number in range(changed):
                write(sandbox.project / name_of(number * count // changed), f"value = {number}  # {turn}\n")
            rounds.append((timed(status), timed(take)))
        baseline, ours = map(statistics.median, zip(*rounds))
        result = f"{ms(ours)}, beside {ms(baseline)} for `git status`"
        row(f"{count:,} files: a later checkpoint, {label}", result, ms(2 * baseline + ALLOWANCE_SECONDS))


def run(_corpus):
    for count in (1000, 50_000):
        with scratch_sandbox() as sandbox, mock.patch.dict(os.environ, sandbox.env, clear=True):
            measure(sandbox, count)
