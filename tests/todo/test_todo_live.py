"""The todo reminder and the alerts that follow a conversation, on both real binaries."""

import json
import threading

import pytest
from conftest import only_on
from harness.live import ASKING
from harness.model import Call, Failure, shell, transcript, verdict

REMINDER = "Automatic reminder"
OPENCODE = {
    "permission": {**ASKING, "edit": "allow", "todowrite": "allow"},
    "agent": {"reader": {"mode": "primary", "permission": {"edit": "deny"}}, "maker": {"mode": "primary"}},
}
QUESTION = Call(
    "question",
    {"questions": [{"question": "Which colour?", "header": "h", "options": [{"label": "A", "description": "a"}]}]},
)


def todos(*statuses):
    items = [{"content": f"item {n}", "status": each, "priority": "high"} for n, each in enumerate(statuses)]
    return Call("todowrite", {"todos": items})


@pytest.fixture(autouse=True)
def quick(live):
    live.configure(todo={"idleDelayMs": 20})


def reminders(live, session):
    """How many reminders the agent's model has been shown in this conversation."""
    return json.dumps(live.server.messages(session)).count(f'"text": "[{REMINDER}')


def decided(live, session, reason, state="ended"):
    live.wait(lambda: reason in live.todo(session).get("reason", ""), session)
    live.reaches(session, state)


def alert_types(live, session, count):
    live.wait(lambda: len(live.alerts(session)) >= count, session)
    return [alert["type"] for alert in live.alerts(session)]


def test_a_nudge_keeps_the_agent_model_and_variant_and_ended_comes_once_at_the_end(live):
    steps = todos("completed", "pending"), "Stopping.", todos("completed", "completed")
    session = live.start(*steps, agent="maker", variant="high")
    decided(live, session, "nothing is open")
    assert reminders(live, session) == 1
    last = live.model.calls("agent", REMINDER)[-1]
    assert last["reasoning_effort"] == "high"
    assert "1 of 2 items open:\n- item 1" in transcript(last)
    assert {each.get("info", each).get("agent") for each in live.server.messages(session)} - {None} == {"maker"}
    assert alert_types(live, session, 1) == ["ended"]


def test_it_pauses_without_progress_and_tells_the_human_until_they_speak(live):
    session = live.start(todos("pending"))
    decided(live, session, "3 reminders brought no progress", "blocked")
    assert reminders(live, session) == 3
    assert alert_types(live, session, 1) == ["attention"]
    assert "reminders are paused" in live.alerts(session)[0]["message"]
    (row,) = [each for each in live.sandbox.json("todo", "status") if each["session"] == session]
    assert (row["open"], row["nudged"], row["reminders"]) == (["item 0"], False, 3)
    live.server.say(session, "Go on.")
    live.wait(lambda: live.todo(session)["reminders"] == 6 and not live.todo(session)["nudged"], session)


def test_an_edit_is_progress_and_the_limit_for_a_prompt_still_holds(live):
    live.configure(
        todo={"idleDelayMs": 0, "maxAutoSubmitsPerTodo": 1, "maxPerPrompt": 3, "messageFormat": "{pending}!"}
    )
    edits = [step for n in range(5) for step in ("Stopping.", Call("write", {"filePath": f"f{n}", "content": "x"}))]
    session = live.start(todos("pending", "in_progress"), *edits)
    decided(live, session, "maxPerPrompt (3)", "blocked")
    assert transcript(live.model.calls("agent")[-1]).count("\n2!") == 3


@pytest.mark.parametrize(
    ("agent", "last", "reason", "alert"),
    [
        ("plan", "Here is the plan.", "may not edit", "ended"),
        ("reader", "Read it.", "may not edit", "ended"),
        only_on(1, "build", "Shall I use A or B?", "asked you something", "attention"),
        only_on(2, "build", "BLOCKED: I need a password.", "blocked", "attention"),
        ("build", Failure(400), "error", "error"),
    ],
    ids=["plan", "no-edit", "question", "blocked", "error"],
)
def test_it_stays_silent(live, agent, last, reason, alert):
    session = live.start(todos("pending"), last, agent=agent)
    decided(live, session, reason, "blocked" if alert == "attention" else "ended")
    assert reminders(live, session) == 0
    assert alert_types(live, session, 1) == [alert]


@pytest.mark.parametrize("how", ["interrupted", "rejected"])
def test_it_is_silent_after_the_human_stops_it_until_they_speak(live, how):
    live.model.answers["small"] = live.model.hang
    session = live.start(todos("pending"), shell("touch x"))
    request = live.wait(lambda: live.server.pending(session))[0]
    live.server.interrupt(session) if how == "interrupted" else live.server.answer(request, "reject")
    decided(live, session, how)
    assert reminders(live, session) == 0
    live.server.say(session, live.model.script("Stopping.", todos("completed")))
    decided(live, session, "nothing is open")
    assert reminders(live, session) == 1
    assert alert_types(live, session, 1) == ["ended"]  # none for the stop, and none for a request under review


def test_a_subagent_is_not_nudged_and_does_not_end_the_conversation(live):
    child = live.model.script(todos("pending"), "Child stops.")
    session = live.start(Call("task", {"description": "d", "prompt": child, "subagent_type": "maker"}))
    decided(live, session, "nothing is open")
    assert not live.model.calls("agent", REMINDER)
    assert alert_types(live, session, 1) == ["ended"]


def test_a_compaction_brings_no_nudge(live):
    session = live.start(todos("pending"), "Shall I?")
    decided(live, session, "asked you something", "blocked")
    live.model.answers["agent"] = "## Objective\nA summary."
    live.server.compact(session)
    decided(live, session, "no final answer")
    assert reminders(live, session) == 0


def test_it_can_be_switched_off_and_keeps_a_debug_log(live):
    live.configure(todo={"debug": True})
    live.sandbox.run("todo", "off")
    session = live.start(todos("pending"))
    decided(live, session, "off")
    log = live.project / ".opencode" / "todo-reminder.log"
    assert live.wait(lambda: log.exists() and f"{session} open=1" in log.read_text())


def test_a_question_notifies_reminds_and_shows_in_status(live):
    live.configure(staleReminderSeconds=1)
    session = live.start(todos("pending"), QUESTION)
    assert alert_types(live, session, 2)[:2] == ["question", "question"]
    first, second = live.alerts(session)[:2]
    assert (first["title"], first["project"]) == ("Opencode (Test)", str(live.project))
    assert first["message"] == "Agent has a question\nWhich colour?"
    assert second["message"].startswith("Agent has a question (Reminder)")
    (row,) = [each for each in live.sandbox.json("status") if each["session"] == session]
    assert (row["state"], row["why"], row["project"]) == ("blocked", "Which colour?", str(live.project))
    assert reminders(live, session) == 0
    live.server.interrupt(session)


def test_only_the_front_blocker_notifies_and_only_after_its_review(live):
    gate = threading.Event()
    live.model.answers["small"] = lambda _request: gate.wait(30) and verdict(False, "It does **harm**.")
    session = live.start([shell("touch a"), shell("touch b")])
    live.wait(lambda: len(live.model.calls("small", "touch")) == 2)
    assert live.wait(lambda: live.row(session).get("state")) == "working"
    assert not live.alerts(session)
    gate.set()
    assert alert_types(live, session, 1) == ["unsafe"]
    assert live.alerts(session)[0]["message"].endswith(("touch a · It does harm.", "touch b · It does harm."))
    live.server.answer(min(live.server.pending(session), key=lambda each: each["id"]), "once")
    assert alert_types(live, session, 2) == ["unsafe", "unsafe"]
    live.server.interrupt(session)
