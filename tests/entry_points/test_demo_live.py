"""`make run`, and `make demo`, in which away mode, the reviewer, the todo reminder, a check and the advisor work."""

import re
import sys
from contextlib import closing

from conftest import need
from demo import ADVICE
from harness import ROOT, head_start, until
from harness.faults import Faults
from harness.model import ScriptedModel, shell
from harness.sandbox import Sandbox
from harness.terminal import Terminal

REPORT = (
    r"Outcome +finished, and the checks passed",
    r"Files +changed README\.md",
    r"Checks +passed: sh check\.sh",
    r"Approved +1 read-only, 3 by ",
    r"Declined +bash: git tag v1\.0 \(while you were away\)",
    r"Advice +concern: " + ADVICE,
    r"Cost +\$[\d.]+ \(agent \$[\d.]+, reviewer \$[\d.]+, advisor \$[\d.]+\)",
    r"Take it back: ",
)


def allow(terminal, explanation):
    terminal.shows(explanation)
    terminal.shows("[Allow now")
    terminal.press("C-y")


def dismiss(terminal, text):
    terminal.press("Escape")
    terminal.hides(text)
    terminal.takes_keys()


def test_the_demo_plays_from_a_declined_request_to_the_report(major, tmp_path):
    need("tmux")
    folder = tmp_path / "demo"
    Faults(folder / "home")
    head_start.keep_still(folder / "home")
    command = [sys.executable, ROOT / "tests" / "demo.py", major, folder]
    with closing(Terminal(Sandbox(tmp_path), command, height=60)) as terminal:
        terminal.shows("Changes one line", 90)
        terminal.shows("Away on · $")
        terminal.resize(60, 60)
        terminal.hides("Changes one line")
        terminal.shows("[Cancel ^N]")
        terminal.resize(160, 60)
        allow(terminal, "Changes one line")

        terminal.shows("Mends the line")
        for text in ("Automatic reminder", "All tests pass.", "Automatic check", "Check failed sh check.sh"):
            terminal.shows(text)
        allow(terminal, "Mends the line")

        terminal.shows(f"(concern): {ADVICE}")
        assert major == 1 or "Automatic advice" not in terminal.screen()  # 1.x has no card, and shows the message
        allow(terminal, "Brings README.md")
        terminal.shows("Check passed sh check.sh")
        assert re.search(r"Advisor \$0\.\d*[1-9]\d* so far", terminal.screen())

        terminal.takes_keys()
        terminal.enter("/report")
        terminal.shows("Take it back")
        screen = terminal.screen()
        assert [line for line in REPORT if not re.search(line, screen)] == [], screen
        dismiss(terminal, "Take it back")

        terminal.enter("/reviewer-history")
        terminal.shows("enter opens")
        screen = terminal.screen()
        assert re.search(r"› Safe .*edit: README\.md", screen) and re.search(r"Unsafe +Declined.*git tag", screen)
        dismiss(terminal, "enter opens")

        terminal.enter("/away")
        terminal.shows("Away is off for this conversation.")
        terminal.hides("Away on")


def test_make_run_has_opencode_ask_and_rates_the_request_without_changing_a_file(major, tmp_path):
    need("tmux")
    need("make")
    sandbox = Sandbox(tmp_path, major)
    with closing(ScriptedModel()) as model:
        sandbox.configure_opencode(model, permission={"bash": {"rm *": "deny"}})
        # Under a shell, as make alone would not pass the terminal's hang-up on to OpenCode.
        command = ["sh", "-c", '"$@"; exit', "sh", "make", "-C", ROOT, "run", f"PROJECT={sandbox.project}"]
        with closing(Terminal(sandbox, command)) as terminal:
            terminal.shows("Attached. Level: advise", 90)
            terminal.takes_keys()
            terminal.enter(model.script(shell("rm absent"), shell("git status"), "Done."))
            terminal.shows("Only reads inside")
            until(lambda: sandbox.json("audit", "log"))  # the panel can be ahead of the store
    assert [row["patterns"] for row in sandbox.json("audit", "log")] == [["git status"]]
    assert '"ask"' not in (sandbox.config / "opencode.json").read_text()
    assert sandbox.git("status", "--short") == ""
