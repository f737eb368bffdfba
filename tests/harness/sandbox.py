"""A throwaway home and project, with an environment that reaches nothing but loopback."""

import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from . import CACHED_CLI, binaries, forks
from .faults import Faults

MODELS = ("agent", "small", "judge", "advisor", "backup", "seat", "chair", "checker")
OFFLINE = ("MODELS_FETCH", "AUTOUPDATE", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "FREE_MODELS")
POLLERS = ["-opencode.provider.ollama", "-opencode.provider.lmstudio", "-opencode.provider.vllm"]
GIT_CONFIG = """\
[user]
name = Test
email = test@example.com
[init]
defaultBranch = main
[maintenance]
auto = false
"""
PROGRAMS = {name: path for name in ("rg", "git", "tmux") if (path := shutil.which(name))}
PROGRAMS["python3"] = os.path.realpath(sys.executable)
FOREIGN_PLUGIN = Path(__file__).with_name("foreign.js")


def write(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, (str, bytes)):
        content = json.dumps(content, indent=2)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@functools.cache
def empty_repository():
    """The files that `git init` writes. Copying them is much cheaper than running it for each test."""
    with tempfile.TemporaryDirectory() as folder:
        env = {"HOME": folder, "PATH": os.environ["PATH"]}
        subprocess.run(["git", "init", "-q", "-b", "main"], cwd=folder, env=env, check=True)
        return {name: Path(folder, ".git", name).read_bytes() for name in ("HEAD", "config", "info/exclude")}


class Sandbox:
    """Given a major, it has that OpenCode, with a foreign plugin loaded, and any fault in it fails the test."""

    head_start = None  # what conftest.py does to each one with an OpenCode; the demo and the benchmarks go without

    def __init__(self, root, major=None):
        self.root = Path(root).resolve()
        self.major = major
        self.home = self.root / "home"
        self.config = self.home / ".config" / "opencode"
        self.state = self.home / ".local" / "state" / "opencode-tools"
        self.bin = self.root / "bin"
        self.config.mkdir(parents=True)
        self.bin.mkdir()
        if major:
            (self.bin / "opencode").symlink_to(binaries.location(major))
            write(self.config / "plugins" / FOREIGN_PLUGIN.name, FOREIGN_PLUGIN.read_text())
            self.faults = Faults(self.home)
        for name, path in PROGRAMS.items():
            (self.bin / name).symlink_to(path)
        self.env = {
            "HOME": str(self.home),
            "PATH": f"{self.bin}:/usr/bin:/bin",
            "SHELL": "/bin/bash",
            "LANG": "C.UTF-8",
            "PULSE_SERVER": f"unix:{self.root}/no-sound-server",  # players would find the machine's own
            "PIPEWIRE_REMOTE": f"{self.root}/no-sound-server",
            "npm_config_offline": "true",
            "AWS_EC2_METADATA_DISABLED": "true",
            "METADATA_SERVER_DETECTION": "none",
            **{f"OPENCODE_DISABLE_{name}": "1" for name in OFFLINE},
        }
        write(self.home / ".gitconfig", GIT_CONFIG)
        self.project = self.new_project("project")
        if major and self.head_start:
            self.head_start()

    def new_project(self, name):
        project = self.root / name
        for folder in ("hooks", "info", "objects", "refs"):
            (project / ".git" / folder).mkdir(parents=True)
        for file, content in empty_repository().items():
            (project / ".git" / file).write_bytes(content)
        return project

    def git(self, *arguments, cwd=None):
        done = subprocess.run(
            ["git", *arguments], cwd=cwd or self.project, env=self.env, check=True, capture_output=True, text=True
        )
        return done.stdout.strip()

    def commit(self, files, message="change"):
        for name, content in files.items():
            write(self.project / name, content)
        self.git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "-m", message)
        return self.git("rev-parse", "HEAD")

    def configure_opencode(self, model, **more):
        """Point OpenCode at the scripted model and at nothing else."""
        entry = {"cost": {"input": 1, "output": 5}, "limit": {"context": 200000, "output": 8000}, "tool_call": True}
        variants = {"variants": {"high": {"reasoningEffort": "high"}}}
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": model.url, "apiKey": "scripted"},
            "models": {name: {"name": name, **entry, **variants} for name in MODELS},
        }
        config = {
            "enabled_providers": ["mock"],
            "share": "disabled",
            "snapshot": False,
            "model": "mock/agent",
            "small_model": "mock/small",
            "provider": {"mock": provider},
            **({"plugins": POLLERS, "experimental": {"todo": True}} if self.major == 2 else {}),
        }
        write(self.config / "opencode.json", {**config, **more})

    def configure(self, **settings):
        write(self.config / "opencode-tools.json", {"notify": False, **settings})

    def run(self, *arguments, cwd=None, env=None, stdin="", cli=None):
        """Run our command line. With `cli`, or with an OpenCode to talk to, it starts in a fresh process."""
        words, cwd, env = list(map(str, arguments)), cwd or self.project, {**self.env, **(env or {})}
        if not cli and not self.major:
            return forks.run(words, cwd, env, stdin)
        return subprocess.run(
            [*(cli or CACHED_CLI), *words],
            cwd=cwd,
            env=env,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            timeout=120,
        )

    def json(self, *arguments, **options):
        done = self.run(*arguments, "--format", "json", **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout)
