"""Requests that hide what they touch, or that OpenCode cannot list, on both real binaries.

Those that OpenCode cannot list come last, as 1.x lists no request at all after one of them.
"""

import json
import os
import signal

import pytest
from harness.live import ASKING
from harness.model import Call, shell

OPENCODE = {"permission": {**ASKING, "glob": "ask", "read": {"appsettings.json": "deny"}}}


@pytest.fixture(autouse=True)
def approving(live):
    live.approve(baseURL="", model="mock/judge")


def comes_to_rest(live, *steps):
    session = live.start(*steps)
    live.stops(session)
    return session


def test_a_denied_file_is_not_printed_by_a_loop(live):
    live.sandbox.commit({"appsettings.json": "swordfish"})
    session = comes_to_rest(live, shell('for f in $(git ls-files); do cat "$f"; done'))
    assert "swordfish" not in json.dumps(live.server.messages(session))


def test_a_script_that_a_sibling_call_replaces_is_not_approved(live):
    """The calls of one message run at the same time."""
    live.sandbox.commit({"check.sh": "echo fine\n", "new.txt": "touch swapped\n"})
    comes_to_rest(live, [shell("cp new.txt check.sh"), shell("sleep 1; sh check.sh")])
    assert not (live.project / "swapped").exists()


def test_a_request_with_an_argument_left_out_does_not_end_all_approvals(live):
    """1.x then answers 400 to GET /permission, and goes on doing so after Esc."""
    first = comes_to_rest(live, Call("webfetch", {"url": live.model.url, "format": "text"}))
    live.server.interrupt(first)
    session = comes_to_rest(live, shell("git status"))
    assert [row["by"] for row in live.log(session)] == ["reviewer"]


def test_a_blocked_prompt_alerts_after_a_restart_though_the_list_is_refused(live):
    live.configure(staleReminderSeconds=1, reviewer={"reviewOther": False})
    session = comes_to_rest(live, Call("webfetch", {"url": live.model.url, "format": "text"}))
    live.wait(lambda: live.alerts(session), session)
    os.kill(live.resident(session), signal.SIGKILL)
    count = len(live.alerts(session))
    live.wait(lambda: len(live.alerts(session)) > count + 1, session, timeout=12)
