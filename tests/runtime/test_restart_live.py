"""What survives the death or the suspension of our process, on both real binaries.

The relay waits twice as long before each restart, so a test stages several conversations for one death.
"""

import json
import os
import signal
import threading
import time

from harness import until
from harness.live import ASKING
from harness.model import Call, shell, text_of, verdict
from harness.sandbox import write

OPENCODE = {"permission": {**ASKING, "bash": {"*": "ask", "sleep *": "allow"}, "todowrite": "allow"}}
OPEN_TODO = Call("todowrite", {"todos": [{"content": "x", "status": "pending", "priority": "high"}]})
CHOICES = [{"label": "A", "description": "a"}]
QUESTION = Call("question", {"questions": [{"question": "Which colour?", "header": "h", "options": CHOICES}]})


class Pause:
    """A step of the agent's that lasts until the test lets it go."""

    def __init__(self, reply):
        self.reply, self.reached, self.over = reply, threading.Event(), threading.Event()

    def __call__(self, _request):
        self.reached.set()
        self.over.wait(60)
        return self.reply


def restart(live, *sessions):
    """Kill our process, and return once its successor serves these conversations."""
    process = live.resident(sessions[0])
    os.kill(process, signal.SIGKILL)
    live.wait(lambda: all(live.resident(each) != process for each in sessions), sessions[0])


def reminders(live, session):
    return json.dumps(live.server.messages(session)).count('"text": "[Automatic reminder')


def test_blockers_alert_again_and_an_unsafe_request_gets_no_second_chance(live):
    live.approve(neverAutoApprove=["touch blocked"])
    live.model.answers["judge"] = lambda request: verdict("touch risky" not in text_of(request["messages"][-1]))
    sessions = prompt, risky, question = [
        live.start(step) for step in (shell("touch blocked"), shell("touch risky"), QUESTION)
    ]
    live.wait(lambda: all(map(live.alerts, sessions)))
    assert [live.alerts(each)[0]["type"] for each in sessions] == ["attention", "unsafe", "question"]
    live.model.answers["judge"] = verdict(True)
    restart(live, *sessions)
    live.wait(lambda: all(len(live.alerts(each)) == 2 for each in sessions), question)
    assert "bash: touch blocked · it matches" in live.alerts(prompt)[1]["message"]
    assert live.alerts(question)[1]["message"].endswith("Which colour?")
    assert live.stops(risky) == "bash: touch risky"
    assert not (live.project / "risky").exists()
    for session in sessions:
        live.server.interrupt(session)


def test_each_answer_around_a_death_is_in_the_log_exactly_once(live):
    live.sandbox.run("reviewer", "off")
    moments = {"recorded": "once", "just-before": "once", "unheard": "reject", "down": "once"}
    asked = {moment: live.request(f"touch {moment}") for moment in moments}
    sessions = [session for session, _ in asked.values()]
    for session in sessions:
        live.wait(lambda session=session: live.alerts(session))  # by now, an answer is a human's
    process = live.resident(sessions[0])

    def answer(moment):
        live.server.answer(asked[moment][1], moments[moment])

    answer("recorded")
    live.wait(lambda: live.log(sessions[0]))
    answer("just-before")
    os.kill(process, signal.SIGSTOP)
    answer("unheard")
    os.kill(process, signal.SIGKILL)
    answer("down")
    live.warm_up()
    live.wait(lambda: all(map(live.log, sessions)))
    logged = [row for row in live.sandbox.json("audit", "log") if row["session"] in sessions]
    assert sorted((row["patterns"], row["response"], row["by"]) for row in logged) == sorted(
        ([f"touch {moment}"], response, "human") for moment, response in moments.items()
    )
    for moment in moments:
        query = "SELECT once + always + reject AS count FROM tallies WHERE pattern = ?"
        assert live.rows(query, f"touch {moment}") == [{"count": 1}]


def test_a_rejection_a_goal_and_the_count_of_reminders_survive(live):
    live.configure(todo={"idleDelayMs": 0})
    live.sandbox.run("reviewer", "off")
    pauses = [Pause("Stopping."), Pause("Stopping.")]
    reminded = live.start(OPEN_TODO, "Stopping.", "Stopping.", pauses[0])
    rejected = live.start(OPEN_TODO, shell("touch x"), pauses[1])
    request = live.wait(lambda: live.server.pending(rejected))[0]
    live.server.pick(  # after a rejection with a message, the agent goes on
        ("POST", f"/permission/{request['id']}/reply", {"reply": "reject", "message": "No."}),
        ("POST", f"/api/session/{rejected}/permission/{request['id']}/reply", {"decision": "reject", "message": "No."}),
    )
    live.wait(lambda: live.log(rejected))
    reasons = {reminded: "3 reminders brought no progress", rejected: "you rejected a permission"}
    if live.major == 2:
        pauses.append(Pause(OPEN_TODO))
        awaited = shell("sleep 60", background=True)  # a goal stays active across a stop only to wait for such work
        objective = live.model.script(awaited, pauses[2], "Stopping.", json.dumps({"verdict": "wait", "reason": "No."}))
        pursuing = live.start()
        live.ended(pursuing)
        live.server.call("POST", f"/api/session/{pursuing}/command", {"name": "goal", "text": objective})
        reasons[pursuing] = "/goal is active"
    live.wait(lambda: all(pause.reached.is_set() for pause in pauses))
    live.warm_up()  # so that the relay has no event left to tell again
    restart(live, *reasons)
    for pause in pauses:
        pause.over.set()
    for session, reason in reasons.items():
        live.wait(lambda session=session, reason=reason: reason in live.todo(session).get("reason", ""), session)
    assert [reminders(live, session) for session in reasons] == [3, 0, 0][: len(reasons)]


def test_the_count_of_steers_survives(live):
    write(live.sandbox.config / "WATCHDOG.yml", "modelRoles: {advisor: mock/advisor}\nadvisor: {maxSteersPerPrompt: 2}")
    notes = iter(f"File part{n}.py is wrong{n}." for n in range(99))

    def advisor(request):
        is_update = request["messages"][-1]["role"] == "user"
        return Call("advise", {"severity": "blocker", "note": next(notes)}) if is_update else "OK"

    def routes():
        rows = live.rows("SELECT body FROM advice WHERE root = ? AND kind = 'note' ORDER BY rowid", session)
        return [json.loads(row["body"])["route"] for row in rows]

    live.model.answers["advisor"] = advisor
    pause = Pause("Done.")
    session = live.start("Done.", pause)
    live.wait(lambda: pause.reached.is_set() and routes() == ["wake"], session)
    restart(live, session)
    pause.over.set()
    live.wait(lambda: "card" in routes(), session)
    assert routes() == ["wake", "wake", "card"]


def test_a_prompt_alerts_again_although_opencode_cannot_list_it(live):
    """1.x answers 400 for its list of requests while one of them lacks an optional argument."""
    live.sandbox.run("reviewer", "off")
    session = live.start(Call("webfetch", {"url": live.model.url, "format": "text"}))
    try:
        live.wait(lambda: live.alerts(session), session)
        restart(live, session)
        live.wait(lambda: len(live.alerts(session)) == 2, session)
    finally:
        live.withdraw(session)


def test_a_countdown_starts_again_after_our_process_was_suspended(live):
    seconds = 3  # the delay, and the extra second of its first number
    live.approve(autoApproveDelaySeconds=seconds - 1)
    session, _ = live.request("touch counted")
    live.wait(lambda: live.rows("SELECT 1 FROM totals WHERE root = ? AND name = 'safe'", session), session)
    process, overdue = live.resident(session), time.time() + seconds
    os.kill(process, signal.SIGSTOP)
    try:
        until(lambda: time.time() > overdue)
        assert live.server.pending(session)
    finally:
        resumed = time.time()
        os.kill(process, signal.SIGCONT)
    (row,) = live.wait(lambda: live.log(session), session)
    assert row["by"] == "reviewer"
    assert row["at"] / 1000 - resumed >= seconds - 0.01
