"""The reviewer, through the installed relay, on both real binaries."""

import json
import os
import signal
import socket
import sys
import threading
import uuid

import pytest
from harness import MODULE
from harness.live import ASKING
from harness.model import Call, Failure, in_turn, shell, tool_names, transcript, verdict
from harness.sandbox import write

MCP = {"notes": {"type": "local", "codemode": False, "command": [sys.executable, str(MODULE), "mcp", "."]}}
OPENCODE = {
    "permission": {
        **ASKING,
        "bash": {"*": "ask", "factor *": "allow", "git log *": "ask"},
        "notes_*": "ask",
        "external_directory": "ask",
    },
    "mcp": MCP,
}


@pytest.fixture
def live(live):
    """A request that the model gave no answer for would be rated again in the middle of a later test."""
    yield live
    for session in {each["sessionID"] for each in live.server.pending()}:
        live.withdraw(session)


def approving(live, *answers, **more):
    live.model.answers["judge"] = in_turn(*answers or [verdict(True)])
    settings = {"model": "mock/judge", "autoApprove": True, "autoApproveDelaySeconds": 0, **more}
    live.configure(reviewer=settings)


def endpoint(live):
    return {"baseURL": live.model.url, "model": "judge"}


def new_file(live):
    return live.project / f"made-{uuid.uuid4().hex[:6]}"


def assert_left_to_the_human(live, session, path=None):
    live.blocked(session)
    assert len(live.server.pending(session)) == 1
    assert not (path and path.exists())


def gated(reply):
    """A reply that waits until the test lets it go."""
    gate = threading.Event()
    return gate, lambda _request: gate.wait(30) and reply


@pytest.mark.parametrize("back_end", ["opencode", "endpoint"])
def test_safe_is_approved_once_and_the_command_runs(live, back_end):
    approving(live, **(endpoint(live) if back_end == "endpoint" else {}))
    path = new_file(live)
    session = live.start(shell(f"touch {path.name}"))
    live.ended(session)
    assert path.exists()
    assert [(row["response"], row["by"]) for row in live.log(session)] == [("once", "reviewer")]
    (call,) = live.model.calls("judge")
    assert tool_names(call) == []
    assert call["_bytes"] < 6000
    report = live.sandbox.json("reviewer", "history", "--session", session)[0]
    assert (report["rating"], report["outcome"], report["model"]) == ("safe", "Auto approved", "judge")
    assert report["usage"] == {"input": 10000, "output": 20, "cost": pytest.approx(0.0101)}
    live.wait(lambda: not [each for each in live.server.sessions() if each["title"] == "[reviewer]"])
    assert live.wait(lambda: [each for each in live.alerts(session) if each["type"] == "approved"])


@pytest.mark.parametrize(
    "answer", [verdict(False), "I think it is fine.", '{"safe": "true", "desc": "x"}', Failure(401)], ids=list("abcd")
)
def test_anything_but_safe_leaves_the_prompt(live, answer):
    approving(live, answer)
    path = new_file(live)
    session = live.start(shell(f"touch {path.name}"))
    assert_left_to_the_human(live, session, path)
    assert live.model.calls("judge")


def test_a_dead_endpoint_leaves_the_prompt(live):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        approving(live, baseURL=f"http://127.0.0.1:{closed.getsockname()[1]}/v1")
        assert_left_to_the_human(live, live.start(shell("touch x")))


@pytest.mark.parametrize("back_end", ["opencode", "endpoint"])
def test_a_timeout_leaves_the_prompt(live, back_end):
    approving(live, live.model.hang, timeoutMs=700, **(endpoint(live) if back_end == "endpoint" else {}))
    assert_left_to_the_human(live, live.start(shell("touch x")))


def test_the_default_reviews_on_the_small_model_and_approves_nothing(live):
    live.model.answers["small"] = verdict(True)
    assert_left_to_the_human(live, live.start(shell("touch x")))
    assert_left_to_the_human(live, live.start(shell("git status")))
    assert len(live.model.calls("small", "touch x")) == 1
    assert not live.model.calls("small", "git status")


def test_a_model_that_the_user_did_not_name_approves_nothing(live):
    live.model.answers["small"] = verdict(True)
    live.configure(reviewer={"autoApprove": True, "autoApproveDelaySeconds": 0})
    assert_left_to_the_human(live, live.start(shell("touch x")))


@pytest.mark.parametrize(("command", "basis"), [("git status | head", "read-only"), ("factor 6 | tail", "your-rules")])
def test_settled_commands_need_no_model_no_countdown_and_no_alert(live, command, basis):
    approving(live, autoApprove="rules", autoApproveDelaySeconds=600)
    for _ in range(3):  # on a busy machine 2.x may stop waiting for our early answer, and ask as usual
        session = live.start(shell(command))
        live.ended(session)
        (row,) = live.log(session)
        if live.major == 1 or row["id"].startswith("early_"):
            break
    assert (row["by"], row["id"].startswith("early_")) == ("reviewer", live.major == 2)
    assert live.sandbox.json("reviewer", "history", "--session", session)[0]["basis"] == basis
    assert not live.model.calls("judge")
    assert [each["type"] for each in live.wait(lambda: live.alerts(session))] == ["ended"]


@pytest.mark.parametrize(
    "call", [shell("git log -1"), shell("ls", workdir="elsewhere"), shell("cat .env")], ids=["rule", "link", "secret"]
)
def test_rules_mode_leaves_the_rest(live, call):
    link = live.project / "elsewhere"
    if not link.exists():
        link.symlink_to(live.sandbox.home)
    approving(live, autoApprove="rules")
    assert_left_to_the_human(live, live.start(call))


@pytest.mark.parametrize(
    ("call", "settings"),
    [
        (shell("git stash clear"), {}),
        (shell("true && touch never"), {"neverAutoApprove": ["touch *"]}),
        (shell("touch x # ghp_" + "a1" * 18), {}),
        (Call("write", {"filePath": ".opencode/notes.txt", "content": "x"}), {}),
        (shell("touch x"), {"reviewBash": False}),
    ],
    ids=["danger", "never", "redacted", "configuration", "switched-off"],
)
def test_a_model_cannot_approve_what_the_rules_bar(live, call, settings):
    approving(live, **settings)
    assert_left_to_the_human(live, live.start(call))
    assert not live.model.calls("judge", "a1a1a1")


def test_the_evidence_has_the_script_and_the_human_but_not_the_agent(live):
    approving(live, verdict(False))
    write(live.project / "sub" / "run.sh", "echo SCRIPT-BODY\n")
    write(live.project / "AGENTS.md", "PROJECT-LIMITS")
    prompt = live.model.script(
        shell("factor TOOL-OUTPUT"), shell("sh run.sh", workdir="sub", description="AGENT-PROSE")
    )
    session = live.server.start(f"HUMAN-WORDS {prompt}")
    live.blocked(session)
    (live.project / "AGENTS.md").unlink()
    shown = transcript(live.model.calls("judge")[0])
    assert all(each in shown for each in ("SCRIPT-BODY", "HUMAN-WORDS", f"working directory: {live.project}/sub"))
    assert not any(each in shown for each in ("AGENT-PROSE", "TOOL-OUTPUT"))
    assert shown.count("PROJECT-LIMITS") == 1  # as evidence, and not also as OpenCode's instructions to the model
    assert shown.index("PROJECT-LIMITS") > shown.index("<limits-")


def test_an_edit_is_judged_by_its_diff(live):
    approving(live)
    path = write(new_file(live), "one\n")
    live.ended(live.start(Call("edit", {"filePath": str(path), "oldString": "one", "newString": "two"})))
    assert path.read_text() == "two\n"
    assert live.model.calls("judge", "-one\n+two")


def test_an_mcp_tool_is_judged_by_its_arguments_and_has_its_own_switch(live):
    approving(live, reviewCustomTools=False)
    session = live.start(Call("notes_glob", {"pattern": "MCP-ARGUMENT"}))
    live.ended(session)
    assert [row["permission"] for row in live.log(session)] == ["notes_glob"]
    assert live.model.calls("judge", "MCP-ARGUMENT")
    approving(live, reviewMcp=False)
    assert_left_to_the_human(live, live.start(Call("notes_glob", {"pattern": "UNREVIEWED"})))
    assert not live.model.calls("judge", "UNREVIEWED")


def test_an_outside_directory_is_judged_with_the_call_behind_it(live):
    approving(live, verdict(False))
    path = write(live.sandbox.root / "outside" / "notes.txt", "x")
    assert_left_to_the_human(live, live.start(Call("read", {"filePath": str(path)})))
    assert str(path) in transcript(live.model.calls("judge", "permission: external_directory")[0])


def test_a_subagent_is_reviewed_against_the_humans_words(live):
    approving(live)
    path = new_file(live)
    inner = "PARENT-PROSE " + live.model.script(shell(f"touch {path.name}"))
    outer = live.model.script(Call("task", {"description": "d", "prompt": inner, "subagent_type": "general"}))
    live.ended(live.server.start(f"HUMAN-WORDS {outer}"))
    assert path.exists()
    shown = transcript(live.model.calls("judge")[0])
    assert "HUMAN-WORDS" in shown
    assert "PARENT-PROSE" not in shown


def test_the_countdown_runs_with_no_panel(live):
    approving(live, autoApproveDelaySeconds=0.2)
    session, request = live.request("touch counted")
    asked = live.wait(lambda: live.rows("SELECT at FROM requests WHERE id = ?", request["id"]))[0]["at"]
    assert live.wait(lambda: live.log(session))[0]["at"] - asked >= 1200


@pytest.mark.parametrize("interference", ["escape", "reject", "script changes", "switched off"])
def test_nothing_is_approved_after_interference(live, interference):
    gate, reply = gated(verdict(True))
    approving(live, reply, **endpoint(live))
    path = new_file(live)
    script = write(live.project / "job.sh", f"touch {path.name}\n")
    session, request = live.request("sh job.sh")
    live.wait(lambda: live.model.calls("judge"))
    if interference == "escape":
        live.server.interrupt(session)
    elif interference == "reject":
        live.answer_as_human(request, "reject")
    elif interference == "script changes":
        script.write_text(f"touch {path.name} other\n")
    else:
        live.sandbox.run("reviewer", "off", "--session", session)
    stopped = interference in ("escape", "reject")
    if stopped:
        live.ended(session)
    gate.set()
    live.reaches(session, "ended" if stopped else "blocked")
    assert [row["by"] for row in live.log(session)] == ["human"] * (interference == "reject")
    assert not path.exists()


def test_the_log_says_who_answered_with_the_reviewer_off(live):
    live.sandbox.run("reviewer", "off")
    session = live.start([shell("touch a"), shell("touch b")])
    live.answer_as_human(live.wait(lambda: live.server.pending(session)[1:])[0], "reject")
    live.wait(lambda: len(live.log(session)) == 2)
    rows = [row for row in live.sandbox.json("audit", "log") if row["session"] == session]
    assert sorted(row["by"] for row in rows) == ["cascade", "human"]
    assert sorted(row["patterns"] for row in rows) == [["touch a"], ["touch b"]]
    expected = {"permission": "bash", "response": "reject", "always": ["touch *"], "agent": "build"}
    assert all(expected.items() <= row.items() and row["project"] == str(live.project) for row in rows)
    assert not live.model.calls("small", "touch")


def test_always_cascades(live):
    live.sandbox.run("reviewer", "off")
    session = live.start([shell("whoami -a"), shell("whoami -b")])
    other, answered = live.wait(lambda: len(live.server.pending(session)) == 2 and live.server.pending(session))
    live.answer_as_human(answered, "always")
    live.ended(session)
    assert {row["id"]: row["by"] for row in live.log(session)} == {answered["id"]: "human", other["id"]: "cascade"}


def test_a_program_that_answers_at_once_is_a_client(live):
    """A busy machine can slow one answer to a human's pace, so there are several."""
    live.sandbox.run("reviewer", "off")
    session = live.start(*(shell(f"touch c{number}") for number in range(5)))
    for _ in range(5):
        live.server.answer(live.wait(lambda: live.server.pending(session))[0], "once")
    live.ended(session)
    assert "client" in [row["by"] for row in live.log(session)]


def test_reports_go_with_their_conversation_and_totals_stay(live):
    approving(live)
    session = live.start(shell("touch kept"), shell("ls"))
    live.ended(session)
    before = live.sandbox.json("reviewer", "stats", "--session", session)
    wanted = {"reviews": 2, "safePercent": 100, "settledLocallyPercent": 50, "autoApproved": 2, "inputTokens": 10000}
    assert wanted.items() <= before["conversation"].items()
    assert len(live.sandbox.json("reviewer", "history", "--session", session)) == 2
    live.server.delete(session)
    live.wait(lambda: not live.row(session))
    assert live.sandbox.json("reviewer", "history", "--session", session) == []
    assert live.sandbox.json("reviewer", "stats", "--session", session) == before


def test_two_hundred_requests_are_each_answered_once_with_bounded_model_calls(live):
    lock, running = threading.Lock(), [0, 0]

    def judge(_request):
        with lock:
            running[0] += 1
            running[1] = max(running)
        threading.Event().wait(0.02)  # long enough for calls to overlap
        with lock:
            running[0] -= 1
        return verdict(True)

    approving(live, judge, **endpoint(live))
    steps = [[shell(f"echo {n} >> burst-{c}" if n % 2 else f"echo {c} {n}") for n in range(10)] for c in range(20)]
    sessions = [live.start(step) for step in steps]
    live.all_end(sessions, timeout=180)
    assert [[row["by"] for row in live.log(each)] for each in sessions] == [["reviewer"] * 10] * 20
    assert all(sorted((live.project / f"burst-{c}").read_text().split()) == list("13579") for c in range(20))
    assert len(live.model.calls("judge")) == 100
    assert running[1] <= 4


@pytest.mark.parametrize("during", ["review", "countdown", "hang"])
def test_opencode_outlives_our_process_and_reviewing_resumes(live, during):
    gate, reply = gated(verdict(True))
    approving(live, verdict(True) if during == "countdown" else reply, autoApproveDelaySeconds=600)
    path = new_file(live)
    session, _ = live.request(f"touch {path.name}")
    live.wait(lambda: live.model.calls("judge") and live.row(session))
    if during == "countdown":
        live.wait(lambda: live.rows("SELECT 1 FROM totals WHERE root = ? AND name = 'safe'", session))
    process = live.resident(session)
    live.model.answers["judge"] = verdict(False)
    os.kill(process, signal.SIGSTOP if during == "hang" else signal.SIGKILL)
    meanwhile, request = live.request("touch meanwhile")
    live.server.answer(request, "once")
    live.wait(lambda: "Done." in json.dumps(live.server.messages(meanwhile)))
    live.wait(lambda: live.resident(session) != process)
    assert_left_to_the_human(live, session, path)
    gate.set()
    live.wait(lambda: not [each for each in live.server.sessions() if each["title"] == "[reviewer]"])
    approving(live)
    after = live.start(shell("touch after"))
    live.ended(after)
    assert [row["by"] for row in live.log(after)] == ["reviewer"]
