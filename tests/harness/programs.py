"""Programs beside the one under test: stand-ins that record their calls, and processes left running."""

import json
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

from . import until
from .sandbox import write

STAND_IN = """#!{python} -SE
import json, os, sys
call = {{"arguments": sys.argv[1:], "env": dict(os.environ), "pid": os.getpid(), "cwd": os.getcwd()}}
with open({log!r}, "a") as log:
    log.write(json.dumps(call) + "\\n")
{body}
"""
HANG = "import signal; signal.pause()"


def json_lines(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def stand_in(sandbox, name, body=""):
    """Put a program on PATH that runs this Python. Return a function that lists its calls."""
    log = sandbox.root / f"{name}.calls"
    (sandbox.bin / name).unlink(missing_ok=True)
    script = STAND_IN.format(python=os.path.realpath(sys.executable), log=str(log), body=body)
    write(sandbox.bin / name, script).chmod(0o755)
    return lambda: json_lines(log)


def is_alive(pid):
    """An orphan that nobody has reaped has ended too."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


class Running:
    """A program in a session of its own, whose output goes to a file."""

    def __init__(self, sandbox, command, env=None):
        self.log = sandbox.root / f"output-{uuid.uuid4().hex[:8]}"
        with open(self.log, "w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                cwd=sandbox.project,
                env={**sandbox.env, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def output(self):
        return self.log.read_text(encoding="utf-8", errors="replace")

    def says(self, text, times=1):
        until(lambda: self.output().count(text) >= times, 60, lambda: f"{text!r} in\n{self.output()}")
        return self

    def close(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
