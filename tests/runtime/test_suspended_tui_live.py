"""Ctrl-Z in both real TUIs, under a shell with job control, while the server and our process run on."""

import time
from contextlib import closing

from conftest import need
from harness import until
from harness.model import shell
from harness.server import PASSWORD
from harness.terminal import Terminal

COUNTDOWN_SECONDS = 3  # the delay, and the extra second of its first number


def test_the_countdown_waits_until_the_tui_is_back(live):
    need("tmux")
    live.approve(autoApproveDelaySeconds=COUNTDOWN_SECONDS - 1)
    session = live.start("Ready.")
    live.ended(session)
    passwords = [f"OPENCODE_SERVER_PASSWORD={PASSWORD}", f"OPENCODE_PASSWORD={PASSWORD}"]
    with closing(Terminal(live.sandbox, ["env", *passwords, "bash", "--norc", "-i"])) as terminal:
        terminal.enter(f"opencode {'attach' if live.major == 1 else '--server'} {live.server.url} -s {session}")
        terminal.shows("Ready.", 60)
        terminal.enter(live.model.script(shell("touch held"), "Made it."))
        terminal.shows("Approving in")
        overdue = time.time() + COUNTDOWN_SECONDS + 0.5
        terminal.press("C-z")
        terminal.shows("Stopped")
        live.wait(lambda: [each for each in live.alerts(session) if "suspended" in each["message"]], session)
        until(lambda: time.time() > overdue)
        assert live.server.pending(session)
        resumed = time.time()
        terminal.enter("fg")
        terminal.shows("Made it.")
    (row,) = live.wait(lambda: live.log(session), session)
    assert row["by"] == "reviewer"
    assert row["at"] / 1000 - resumed >= COUNTDOWN_SECONDS - 0.01
