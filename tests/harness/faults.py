"""Faults that no screen or exit status shows: entries in our faults.log, and exceptions in OpenCode's own log."""

import re
from pathlib import Path

from . import until

ENTRY_START = re.compile(r"^(?=\d{4}-\d\d-\d\dT)", re.MULTILINE)  # an entry's traceback takes several lines
UNCAUGHT = re.compile(r"^.*(?:uncaught exception|unhandled rejection).*$", re.MULTILINE | re.IGNORECASE)


class Faults:
    """Those of one home. Creating it is enough: after each test, conftest.py checks every one in `watched`."""

    watched = []

    def __init__(self, home):
        self.home = home
        self.ours = Path(home, ".local/state/opencode-tools/faults.log")
        self.host_logs = Path(home, ".local/share/opencode/log")
        self.checked = set()  # what earlier tests have answered for; each entry carries its time
        self.expected = []
        self.watched.append(self)

    def all(self):
        entries = ENTRY_START.split(self.ours.read_text(errors="replace")) if self.ours.is_file() else []
        for path in self.host_logs.glob("*.log"):
            entries += UNCAUGHT.findall(path.read_text(errors="replace"))
        return [each for each in entries if each]

    def new(self):
        return [each for each in self.all() if each not in self.checked]

    def expect(self, pattern):
        """Wait for a fault that this test provokes on purpose. Those that match do not fail it."""
        self.expected.append(pattern)
        return until(lambda: [each for each in self.new() if re.search(pattern, each)], what=f"the fault {pattern!r}")

    def take_unexpected(self):
        """Return what the test did not ask for, and start afresh for the next."""
        new = self.new()
        self.checked.update(new)
        expected, self.expected = self.expected, []
        return [each for each in new if not any(re.search(pattern, each) for pattern in expected)]
