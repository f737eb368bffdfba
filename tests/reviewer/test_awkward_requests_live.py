"""Requests that hide what they touch, or that OpenCode cannot list, on both real binaries.

Those that OpenCode cannot list come last, as 1.x lists no request at all after one of them.
"""

import json
import os
import signal

import pytest
from harness.live import ASKING
from harness.model import Call, shell

# Somebody else's plugin. After a command that speaks of `stall`, it holds OpenCode up just before our next reply, for
# longer than the server keeps an idle connection. It first leaves such a connection, in the pool that plugins share.
STALL = """\
import { writeFileSync } from "node:fs"

const server = async ({ client: { _client: client }, directory }) => {
  const request = client.request
  let isDue = false
  client.request = async (options) => {
    if (isDue && options.url.endsWith("/reply")) {
      isDue = false
      await request({ method: "GET", url: "/global/health" })
      await new Promise((resolve) => setTimeout(resolve, 100))
      Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 6200)
      writeFileSync(`${directory}/stalled`, "")
    }
    return request(options)
  }
  return { "tool.execute.before": async (_, { args }) => void (isDue = !!args.command?.includes("stall")) }
}
export default { id: "stall", server, setup() {} }
"""
OPENCODE = {
    "permission": {**ASKING, "glob": "ask", "read": {"appsettings.json": "deny"}},
    "files": {"plugins/stall.js": STALL},
}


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


@pytest.mark.only_on(1)
def test_an_approval_is_not_lost_with_a_connection_that_a_busy_server_closes(live):
    """The plugins of 2.x call it without HTTP."""
    session = live.start(shell("echo stall"))
    assert live.stops(session) == ""
    assert (live.project / "stalled").exists()
    assert [row["by"] for row in live.log(session)] == ["reviewer"]


@pytest.mark.only_on(1)
def test_a_request_with_an_argument_left_out_does_not_end_all_approvals(live):
    """1.x then answers 400 to GET /permission, and goes on doing so after Esc."""
    first = comes_to_rest(live, Call("webfetch", {"url": live.model.url, "format": "text"}))
    live.server.interrupt(first)
    session = comes_to_rest(live, shell("git status"))
    assert [row["by"] for row in live.log(session)] == ["reviewer"]


@pytest.mark.only_on(1)
def test_a_blocked_prompt_alerts_after_a_restart_though_the_list_is_refused(live):
    live.configure(staleReminderSeconds=1, reviewer={"reviewOther": False})
    session = comes_to_rest(live, Call("webfetch", {"url": live.model.url, "format": "text"}))
    live.wait(lambda: live.alerts(session), session)
    os.kill(live.resident(session), signal.SIGKILL)
    count = len(live.alerts(session))
    live.wait(lambda: len(live.alerts(session)) > count + 1, session)
