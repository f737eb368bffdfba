"""A real repository with checkpoints, in which the test plays both the agent and the user."""

import os
import re
import stat
import subprocess
from pathlib import Path

from harness.sandbox import write

import opencode_tools as tools

FILES = {"a.txt": "one\n", "src/b.txt": "two\n", ".gitignore": "build/\n*.log\n"}


def files_in(folder, skipping=(".git",)):
    """The bytes and the mode of each file, and the target of each link."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for name in {*folders, *files} - {*skipping}:
            path = Path(parent, name)
            if path.is_symlink():
                found[str(path.relative_to(folder))] = os.readlink(path)
            elif path.is_file():
                found[str(path.relative_to(folder))] = (path.read_bytes(), stat.S_IMODE(path.stat().st_mode))
        folders[:] = [name for name in folders if name not in skipping]
    return found


class WorkTree:
    """It needs the fixture `inside`."""

    def __init__(self, sandbox, root=None):
        self.sandbox = sandbox
        self.root = root or sandbox.project
        self.store = tools.Checkpoints(str(self.root))

    @classmethod
    def with_a_commit(cls, sandbox):
        sandbox.commit(FILES, "first")
        return cls(sandbox)

    def linked(self, branch):
        folder = self.sandbox.root / branch
        self.git("worktree", "add", "-q", "-b", branch, str(folder))
        return WorkTree(self.sandbox, folder)

    def git(self, *arguments, check=True):
        done = subprocess.run(["git", *arguments], cwd=self.root, env=self.sandbox.env, capture_output=True)
        assert done.returncode == 0 or not check, done.stderr
        return os.fsdecode(done.stdout).strip()

    def write(self, name, content):
        return write(self.root / name, content)

    def read(self, name):
        return (self.root / name).read_text()

    def has(self, name):
        return os.path.lexists(self.root / name)

    def commit(self, name, content):
        self.write(name, content)
        self.git("add", name)
        self.git("commit", "-qm", f"Change {name}")
        return self.git("rev-parse", "HEAD")

    def message(self, text="Go on.", session="ses_1"):
        return self.store.take("message", session, text).number

    def stop(self, session="ses_1"):
        return self.store.take("stop", session).number

    def run(self, *arguments):
        return self.sandbox.run("undo", *arguments, cwd=self.root)

    def undo(self, *arguments):
        done = self.run("--yes", *arguments)
        assert (done.returncode, done.stderr) == (0, ""), done.stdout
        return done.stdout

    def state(self):
        """All that the user can see of the project."""
        return {
            "files": files_in(self.root),
            "index": self.git("ls-files", "--stage", "-v"),
            "status": re.sub("HEAD detached.*", "", self.git("--no-optional-locks", "status", "--long")),
            "head": self.git("symbolic-ref", "-q", "HEAD", check=False) or self.git("rev-parse", "HEAD"),
            "refs": self.git("for-each-ref"),
            "stash": self.git("stash", "list", "--format=%H %gs"),
        }

    def stored_bytes(self):
        """Every file of our state folder, and every object in it, unpacked."""
        state = self.sandbox.state
        everything = [path.read_bytes() for path in state.rglob("*") if path.is_file()]
        for head in state.rglob("files/HEAD"):
            command = ["git", f"--git-dir={head.parent}", "cat-file", "--batch-all-objects", "--batch"]
            everything.append(subprocess.run(command, env=self.sandbox.env, capture_output=True, check=True).stdout)
        return b"".join(everything)
