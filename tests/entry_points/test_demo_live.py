"""The demo, in which the reviewer, the todo reminder and the advisor all work on one conversation."""

import sys

from conftest import need
from harness import ROOT
from harness.faults import Faults
from harness.sandbox import Sandbox
from harness.terminal import Terminal


def test_the_demo_plays_through(major, tmp_path):
    need("tmux")
    folder = tmp_path / "demo"
    Faults(folder / "home")
    terminal = Terminal(Sandbox(tmp_path), [sys.executable, ROOT / "tests" / "demo.py", major, folder])
    try:
        for explanation in ("Changes one line", "Runs the project's check"):
            terminal.shows(explanation, 90)
            terminal.shows("[Allow now")
            terminal.press("C-y")
        terminal.shows("Reviewer Unsafe")
        assert "Automatic reminder" in terminal.screen()
        terminal.press("Enter")
        terminal.shows("Advisor nit")
    finally:
        terminal.close()
