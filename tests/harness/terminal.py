"""A real TUI in a tmux server of its own."""

import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from . import until


class Terminal:
    def __init__(self, sandbox, command, width=160, height=40):
        self.folder = tempfile.TemporaryDirectory()  # a socket's path must be short
        self.tmux = ["tmux", "-u", "-f", os.devnull, "-S", f"{self.folder.name}/tmux"]
        self.env = {**sandbox.env, "TERM": "xterm-256color"}
        size = ["-x", str(width), "-y", str(height)]
        self.run("new-session", "-d", *size, "-c", str(sandbox.project), "exec " + shlex.join(map(str, command)))

    def run(self, *arguments):
        return subprocess.run([*self.tmux, *arguments], env=self.env, capture_output=True, encoding="utf-8").stdout

    def close(self):
        self.run("kill-server")
        self.folder.cleanup()

    def screen(self, colours=False):
        return self.run("capture-pane", "-p", *(["-e"] if colours else []))

    def record(self):
        """Return a function that gives the bytes which the program has written since."""
        handle, name = tempfile.mkstemp(dir=self.folder.name)
        os.close(handle)
        self.run("pipe-pane", f"cat > {shlex.quote(name)}")
        return Path(name).read_bytes

    def shows(self, text, timeout=30):
        until(lambda: text in self.screen(), timeout, lambda: f"{text!r} in\n{self.screen()}")

    def hides(self, text):
        until(lambda: text not in self.screen(), what=lambda: f"no {text!r} in\n{self.screen()}")

    def press(self, *keys):
        self.run("send-keys", *keys)

    def enter(self, text):
        self.run("send-keys", "-l", text)
        self.shows(text)
        self.press("Enter")

    def takes_keys(self):
        """Wait until an empty field has the focus. Keys are lost for a moment after a dialog opens or closes."""
        until(lambda: self.run("send-keys", "-l", "%%") or "%%" in self.screen(), what=self.screen)
        self.press("C-u")
        self.hides("%%")

    def click(self, text):
        row, line = next((row, line) for row, line in enumerate(self.screen().split("\n"), 1) if text in line)
        place = f"{line.index(text) + 2};{row}"
        self.run("send-keys", "-l", f"\x1b[<0;{place}M\x1b[<0;{place}m")

    def resize(self, width, height=40):
        self.run("resize-window", "-x", str(width), "-y", str(height))
