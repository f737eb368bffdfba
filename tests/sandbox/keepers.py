"""A real sandbox without OpenCode: its keeper, driven as the relay drives it, as this user or as another."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from harness import MODULE, ROOT
from harness.sandbox import Sandbox, write

import opencode_tools as tools

FILES = {"a.txt": "one\n", "src/b.txt": "two\n", ".gitignore": "build/\n"}
UNPRIVILEGED = 54321  # an id that needs no account
USERS = [pytest.param(None, id="this-user"), *[pytest.param(UNPRIVILEGED, id="unprivileged")] * (os.getuid() == 0)]
SYSTEM_PYTHON = "/usr/bin/python3"  # root's own may be out of another user's reach
START = "import sys; sys.path.insert(0, sys.argv.pop(1)); import opencode_tools; opencode_tools.main()"


class Keeper:
    def __init__(self, machine, folder):
        self.machine, self.folder = machine, folder
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([*machine.command, "confine", "."], **pipes, **machine.options(folder))
        self.said = json.loads(self.process.stdout.readline())

    def look(self, word=""):
        self.process.stdin.write(word + "\n")
        self.process.stdin.flush()
        return json.loads(self.process.stdout.readline())

    def run(self, line):
        """Run a line inside, after the look that the relay asks for before each command."""
        assert "failure" not in self.look()
        return self.launch(line)

    def launch(self, line):
        words = [self.said["folder"] + "/inside/bash", "-c", line]
        return subprocess.run(words, input="", capture_output=True, timeout=300, **self.machine.options(self.folder))

    def output(self, line):
        done = self.run(line)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def close(self):
        self.process.stdin.close()
        self.process.wait(20)
        self.process.stdout.close()

    def crash(self):
        self.process.kill()
        self.close()


class Machine:
    """A home and a committed project that belong to one user."""

    def __init__(self, root, user, site):
        self.user = user
        self.sandbox = Sandbox(root)
        self.root, self.home, self.project = self.sandbox.root, self.sandbox.home, self.sandbox.project
        self.env = self.sandbox.env
        self.command = [SYSTEM_PYTHON if user else sys.executable, "-S", "-c", START, str(site)]
        self.keepers = []
        if user:
            (self.sandbox.bin / "python3").unlink()
        self.sandbox.commit(FILES)
        self.configure()

    def configure(self, **sandbox):
        self.sandbox.configure(sandbox={"enabled": True, **sandbox})

    def options(self, folder):
        identity = {"user": self.user, "group": self.user, "extra_groups": []} if self.user else {}
        return {"cwd": folder, "env": self.env, "text": True, **identity}

    def hand_over(self):
        if self.user:
            subprocess.run(["chown", "-hR", f"{self.user}:{self.user}", self.root], check=True)

    def write(self, path, content):
        written = write(self.project / path, content)
        self.hand_over()
        return written

    def outside(self, line, folder=None):
        """Run a line as the user would, in their own terminal."""
        done = subprocess.run(line, shell=True, capture_output=True, **self.options(folder or self.project))
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def start(self, folder=None):
        self.hand_over()
        self.keepers.append(Keeper(self, folder or self.project))
        return self.keepers[-1]


@contextlib.contextmanager
def machine_of(user, site):
    """It is not under pytest's temporary folder, which only this user may enter."""
    with tempfile.TemporaryDirectory() as root:
        machine = Machine(root, user, site)
        try:
            yield machine
        finally:
            for keeper in machine.keepers:
                keeper.close()


@contextlib.contextmanager
def readable_copy():
    """The product, where any user can read it."""
    with tempfile.TemporaryDirectory() as folder:
        site = Path(folder)
        site.chmod(0o755)
        shutil.copy(MODULE, site)
        for name in ("prompts", "rules", "sounds", "skill"):
            shutil.copytree(ROOT / name, site / name)
        yield site


def skip_without_a_sandbox(user, site):
    if user and not os.path.exists(SYSTEM_PYTHON):
        pytest.skip(f"needs {SYSTEM_PYTHON}")
    os.makedirs(tools.SHARED_TEMPORARY, 0o700, exist_ok=True)  # or the other user would come to own it
    with machine_of(user, site) as machine:
        subprocess.run([machine.command[0], "-m", "compileall", "-q", site / MODULE.name], check=True)
        failure = machine.start().said.get("failure", "")
    if any(words in failure for words in ("only for Linux", "no namespace", "self-test failed")):
        pytest.skip(f"needs a sandbox: {failure}")
    assert not failure
