"""A run that nobody watches, on both real binaries."""

import json
import sys

import pytest
from harness import ROOT
from harness.live import ASKING
from harness.model import Call, Failure, in_turn, shell, transcript, verdict

AUTOMATIC = "[Automatic reply, not from the user]"
OPENCODE = {"permission": {**ASKING, "bash": {"*": "allow", "touch *": "ask"}, "todowrite": "allow"}}
OPTIONS = [{"label": label, "description": label} for label in ("Yes", "No")]
QUESTION = Call("question", {"questions": [{"question": "May I drop it?", "header": "h", "options": OPTIONS}]})


@pytest.fixture
def away(live):
    live.model.answers["small"] = verdict(False, "It does harm.")
    live.configure(away={"declineAfterSeconds": 0.2})
    assert live.sandbox.run("away", "on").returncode == 0
    return live


def alerts(live, session, until):
    """Wait for an alert with these words, and return the type of each so far."""
    live.wait(lambda: any(until in each["message"] for each in live.alerts(session)), session)
    return [each["type"] for each in live.alerts(session)]


def report(live, session):
    return live.sandbox.json("report", "--session", session)


def rejections_by_the_user(live):
    """Those that the audit finds in OpenCode's own database."""
    code = (
        "import sys; sys.path.append(sys.argv[1]); import opencode_tools as tools\n"
        "log = tools.inferred_log(tools.load_host_config('.'), None, 0, [])\n"
        "print(log.rows('SELECT patterns FROM requests WHERE response = ?', 'reject'))"
    )
    return live.sandbox.run(ROOT, cli=[sys.executable, "-c", code]).stdout.strip()


def test_the_agent_goes_on_after_a_decline_with_another_request_pending_and_after_a_question(away):
    session = away.start([shell("touch a"), shell("touch b")], QUESTION, shell("echo > went-on"))
    assert alerts(away, session, "finished").count("ended") == 1
    away.ended(session)
    assert [(away.project / name).exists() for name in ("a", "b", "went-on")] == [False, False, True]
    after_decline, after_question = (transcript(each) for each in away.model.calls("agent")[1:3])
    assert all(words in after_decline for words in (AUTOMATIC, "It does harm.", "safer way"))
    assert "has not seen this question" in after_question
    assert [(each["response"], each["by"]) for each in away.log(session)] == [("reject", "away")] * 2
    assert [each["by"] for each in report(away, session)["declined"]] == ["away"] * 3


def test_the_third_refusal_ends_the_run_as_blocked_and_none_passes_for_the_users(away):
    session = away.start(*(shell(f"touch {name}") for name in "cdef"))
    assert "ended" not in alerts(away, session, "3 in a row")
    away.wait(lambda: not away.blocked(session)["running"], session)  # a request that waits is blocked too
    assert len(away.model.calls("agent")) == 3
    assert [each["by"] for each in away.log(session)] == ["away"] * 3
    assert rejections_by_the_user(away) == "[]"


def test_a_run_is_stopped_at_the_limit_on_cost(away):
    away.configure(away={"maxCost": 0.015})  # a step costs about a cent
    session = away.start(shell("echo 1"), shell("echo 2"), away.model.hang)
    assert alerts(away, session, "over budget") == ["attention"]
    assert away.ended(session)["outcome"] == "over_budget"
    assert report(away, session)["cost"] == pytest.approx(0.0202)


def test_the_agent_is_resumed_after_an_error_that_opencode_has_given_up_on(away):
    """1.x soon runs out of tries with the first header, and 2.x makes none with the second."""

    def provider(request):
        is_resumed = "passing error" in transcript(request)
        return "Done." if is_resumed else Failure(503, "Overloaded", {"Retry-After-Ms": "1", "X-Should-Retry": "false"})

    away.model.answers["agent"] = provider
    session = away.start()
    assert alerts(away, session, "finished") == ["ended"]
    assert len(away.model.calls("agent", "passing error")) == 1


def test_a_failed_check_is_mended_and_the_report_tells_of_it(live):
    live.sandbox.commit({"a.txt": "first\n"})
    live.configure(checks={"commands": ["cat a.txt; grep -q good a.txt"]})
    mend = shell("echo good > a.txt && git commit -qam 'Mend it'")
    session = live.start(shell("echo b''ad > a.txt"), "All tests pass.", mend, "Mended.")
    assert alerts(live, session, "the checks passed") == ["ended"]
    live.ended(session)
    assert "\nbad\n" in transcript(live.model.calls("agent")[2])
    told = report(live, session)
    assert (told["said"], [each["passed"] for each in told["checks"]]) == ("Mended.", [True])
    assert ([each["path"] for each in told["files"]], told["commits"][0]["subject"]) == (["a.txt"], "Mend it")


def test_the_agents_failed_tests_outrank_its_words(live):
    session = live.start(shell("echo 'exit 1' > test.sh; sh test.sh"), "All tests pass.")
    assert alerts(live, session, "last test run") == ["attention"]
    assert live.ended(session)["outcome"] == "checks_failed"


def test_a_long_retry_after_brings_one_alert(live):
    live.model.answers["agent"] = in_turn(Failure(429, "Slow down", {"Retry-After": str(69 * 3600)}), "Done.")
    session = live.start()
    assert alerts(live, session, "Slow down") == ["attention"]
    assert "the provider has it wait" in live.blocked(session)["why"]
    live.server.interrupt(session)
    live.ended(session)
    assert len(live.alerts(session)) == 1


def test_a_command_in_the_background_is_waited_for(live):
    if live.major == 1:
        return  # it has no such commands
    item = {"content": "Read the result", "status": "pending", "priority": "high"}
    plan, done = (Call("todowrite", {"todos": [{**item, "status": each}]}) for each in ("pending", "completed"))
    live.configure(todo={"idleDelayMs": 0})
    job = shell("until test -e go; do sleep 0.05; done", background=True)
    session = live.start(plan, job, "It is running.", done)
    live.wait(lambda: live.row(session).get("why", "").startswith("waiting for `until"), session)
    (live.project / "go").touch()
    assert alerts(live, session, "finished") == ["ended"]
    assert len(live.model.calls("agent")) == 5
    assert "Automatic reminder" not in json.dumps(live.server.messages(session))


def test_killing_opencode_brings_one_alert_and_the_report_still_works(live):
    """It is the last in this file, as it ends the shared server."""
    session = live.start(live.model.hang)
    live.reaches(session, "working")
    live.wait(lambda: live.model.calls("agent"))
    live.server.close()
    assert alerts(live, session, "OpenCode ended unexpectedly") == ["error"]
    assert report(live, session)["outcome"] == "error"
