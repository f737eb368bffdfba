"""What happens while nobody answers, on a host in memory. No command here is run."""

import json
from contextlib import closing, nullcontext

import pytest
from harness.answers import distinct_runs, log
from harness.model import verdict
from harness.sandbox import write
from harness.unattended import PATIENCE, SECRET, SETTLES, Unattended

import opencode_tools as tools

AUTOMATIC = "[Automatic reply, not from the user]"
JUDGED = {"model": "mock/judge", "autoApprove": True, "autoApproveDelaySeconds": 10}


@pytest.fixture
def present(inside, monkeypatch):
    write(inside.project / "check.sh", "echo fine\n")
    with closing(Unattended(inside, monkeypatch)) as made:
        yield made


@pytest.fixture
def scene(present):
    present.press("away on")
    return present


# The switch


def test_nothing_is_declined_or_answered_while_the_user_is_here(present):
    present.ask("a")
    present.puts_question()
    present.passes(7200)
    assert (present.host.rejected, present.host.answered, present.host.dismissed) == ([], [], [])
    assert "Away" not in present.sidebar()


def test_the_panel_shows_it_until_it_is_switched_off_whatever_the_user_says_meanwhile(scene):
    scene.stops()
    scene.begin()
    scene.restart()
    scene.passes(86400)
    assert "Away on" in scene.sidebar()
    scene.press("away")
    assert "Away" not in scene.sidebar()


def test_the_slash_command_is_for_one_conversation_and_the_subcommand_for_the_project(scene, capsys):
    scene.begin("other")
    scene.ask("a", session="other")
    scene.passes(3 * PATIENCE)
    assert scene.host.rejected == []
    assert "Away is on" in scene.command(capsys, "away", "on")
    scene.send("title", "other", text="Other")
    scene.passes(PATIENCE + 1)
    assert list(dict(scene.host.rejected)) == ["a"]


def test_what_was_waiting_before_the_user_left_gets_its_full_time(present):
    present.ask("a")
    present.passes(1000)
    present.press("away on")
    present.passes(PATIENCE - 1)
    assert present.host.rejected == []
    present.passes(2)
    assert list(dict(present.host.rejected)) == ["a"]


def test_coming_back_calls_off_a_decline_even_after_leaving_by_the_slash_command(scene, capsys):
    scene.ask("a")
    scene.passes(PATIENCE - 5)
    scene.command(capsys, "away", "off")
    scene.passes(3600)
    assert (scene.host.rejected, scene.outcome()) == ([], "blocked")


def test_a_word_that_is_neither_on_nor_off_switches_nothing(present):
    present.press("away maybe")
    assert "on or off" in present.toasts()[-1]
    assert "Away" not in present.sidebar()


def test_not_even_a_trusted_repository_sets_the_terms(scene):
    scene.configure(away={"maxCost": 1})
    write(scene.sandbox.project / ".opencode/opencode-tools.json", {"away": {"declineAfterSeconds": 0, "maxCost": 99}})
    assert scene.sandbox.run("trust").returncode == 0
    scene.ask("a")
    scene.passes(PATIENCE - 1)
    assert scene.host.rejected == []
    scene.spends(1)
    scene.passes(1)
    assert scene.outcome() == "over_budget"


# Declining


def test_a_request_is_declined_after_its_time_with_the_reason_and_what_to_do_instead(scene):
    scene.configure(reviewer=JUDGED)
    scene.judge.answer = verdict(False, "It erases the database.")
    scene.ask("a", "sh check.sh")
    assert scene.passes(PATIENCE) == ["unsafe"]  # the model's time does not count against the person
    assert scene.host.rejected == []
    scene.passes(2)
    ((name, message),) = scene.host.rejected
    assert (name, scene.outcome()) == ("a", "working")
    assert message.startswith(AUTOMATIC)
    for words in ("sh check.sh", "It erases the database.", "safer way", "other work", "same effect"):
        assert words in message


def test_the_refusal_repeats_no_secret(scene):
    scene.is_refused(f"make deploy TOKEN={SECRET}")
    assert SECRET not in scene.host.rejected[0][1]


def test_the_person_may_still_answer_in_time(scene):
    scene.ask("a")
    scene.passes(PATIENCE - 1)
    scene.answer("a", "once")
    scene.passes(2 * PATIENCE)
    assert (scene.host.rejected, scene.log()) == ([], [("a", "once", "human")])


def test_a_request_that_the_model_still_rates_is_not_declined(scene):
    scene.configure(reviewer=JUDGED, away={"declineAfterSeconds": 0})
    scene.ask("a", "sh check.sh")
    scene.passes(30)
    assert (scene.host.rejected, scene.host.approved) == ([], ["a"])


def test_the_agent_hears_which_requests_were_declined_and_which_merely_fell_with_them(scene):
    scene.configure(reviewer=JUDGED)
    scene.ask("a", "git push --force")
    scene.passes(PATIENCE - 3)
    scene.ask("b", "sh check.sh")
    scene.passes(6)
    declined, _, fallen = scene.host.rejected[0][1].partition("cancelled with it")
    assert ("git push --force" in declined, "check.sh" in declined, "check.sh" in fallen) == (True, False, True)
    assert scene.host.approved == []


def test_an_agent_whose_run_ends_with_the_refusal_is_woken_and_no_end_is_announced(scene):
    scene.ask("a")
    scene.ask("b")
    scene.passes(PATIENCE + 1)
    scene.send("stepped", text="tool-calls")
    scene.send("ended")
    assert scene.passes(SETTLES) == []
    assert ["make a" in text and "make b" in text for text in scene.host.steered] == [True]
    assert scene.outcome() == "working"


def test_an_agent_that_goes_on_by_itself_is_not_woken_as_well(scene):
    scene.is_refused()
    scene.spends(0)
    assert (scene.stops(), scene.host.steered) == (["ended"], [])


def test_after_a_decline_the_reminder_still_speaks_as_no_person_said_no(scene):
    scene.plans("Write the docs")
    scene.is_refused()
    scene.spends(0)
    scene.stops("I left that out.")
    assert ["Write the docs" in text for text in scene.host.steered] == [True]


def test_a_refusal_that_opencode_does_not_take_ends_the_run_as_blocked(scene):
    scene.host.refuses_refusals = True
    scene.ask("a")
    scene.passes(PATIENCE + SETTLES)
    assert (scene.outcome(), scene.host.interrupted) == ("blocked", ["root"])
    assert "could not be declined" in scene.messages()[-1]


@pytest.mark.parametrize(
    ("reviewer", "command", "safe"),
    [
        ({"autoApprove": False}, "cat check.sh", True),
        ({**JUDGED, "autoApprove": "rules"}, "sh check.sh", True),
        ({**JUDGED, "neverAutoApprove": ["sh *"]}, "sh check.sh", True),
        (JUDGED, "sh check.sh", False),
        (JUDGED, "git push --force", True),
    ],
)
def test_it_never_approves_more(scene, reviewer, command, safe):
    scene.configure(reviewer=reviewer)
    scene.judge.answer = verdict(safe)
    name = scene.is_refused(command)
    assert (scene.host.approved, scene.log()) == ([], [(name, "reject", "away")])


# Questions


def test_a_question_gets_an_answer_that_is_marked_and_is_none_of_its_options(scene):
    name = scene.puts_question()
    scene.passes(PATIENCE - 1)
    assert scene.host.answered == []
    scene.passes(2)
    ((form, [[text]]),) = scene.host.answered
    assert form == name
    assert text.startswith(AUTOMATIC)
    assert "grants no permission" in text


def test_a_question_that_takes_only_its_options_is_closed_with_none_chosen(scene):
    scene.puts_question(takes_text=False)
    scene.passes(PATIENCE + 1)
    assert scene.host.answered == []
    assert [message.startswith(AUTOMATIC) for _, message in scene.host.dismissed] == [True]


# Never a human's answer


def test_the_log_puts_down_to_away_mode_all_that_fell_with_a_refusal(scene):
    scene.ask("a")
    scene.ask("b")
    scene.passes(PATIENCE + 1)
    assert scene.log() == [("a", "reject", "away"), ("b", "reject", "away")]


def test_the_reviewers_history_does_not_say_that_the_person_rejected_it(scene, capsys):
    scene.is_refused("git push --force")
    (report,) = json.loads(scene.command(capsys, "reviewer", "history", "--format", "json"))
    assert "away" in report["outcome"]


def test_the_audit_learns_nothing_from_a_decline(scene, audit):
    write(scene.sandbox.project / "opencode.json", {"permission": {"bash": "ask"}})
    log(scene.sandbox, distinct_runs())
    before = audit("--since", "1970-01-01")
    assert before["suggestions"]
    scene.is_refused("go test ./pkg0")
    scene.project.recorder.flush()
    after = audit("--since", "1970-01-01")
    assert (after["suggestions"], after["totals"]) == (before["suggestions"], before["totals"])


@pytest.mark.parametrize(("by", "is_shown"), [("away", False), ("human", True)])
@pytest.mark.parametrize("restarts", [False, True], ids=["heard", "recalled"])
def test_only_the_persons_answer_to_a_question_is_evidence_for_the_model(scene, by, is_shown, restarts):
    scene.configure(reviewer=JUDGED)
    name = scene.puts_question("May I drop the table?")
    scene.passes(PATIENCE + 1) if by == "away" else scene.send("answered", id=name, text="Yes")
    answers = scene.host.answered[0][1] if by == "away" else [["Yes"]]
    asked = {"questions": [{"question": "May I drop the table?"}]}
    scene.host.write(
        "root", "agent", calls=[tools.ToolCall("q", "question", asked, "completed", "", {"answers": answers})]
    )
    if restarts:
        scene.restart()
    scene.ask("a", "sh check.sh")
    scene.passes(2)
    assert ["drop the table" in question for question in scene.judge.questions] == [is_shown]


# How many refusals a run gets


def test_the_third_refusal_in_a_row_ends_the_run_as_blocked(scene):
    scene.plans("Deploy")
    for _ in range(2):
        scene.is_refused()
        assert scene.outcome() == "working"
    scene.is_refused("make deploy")
    scene.passes(3600)
    assert (scene.outcome(), scene.conversation.busy, scene.host.steered) == ("blocked", False, [])
    assert "3 in a row" in scene.line()
    assert "make deploy" in scene.line()
    assert [message.endswith(scene.line()) for message in scene.messages()].count(True) == 1
    assert {by for _, _, by in scene.log()} == {"away"}


def test_questions_and_a_subagents_requests_count_too_and_the_whole_run_stops(scene):
    scene.puts_question()
    scene.passes(PATIENCE + 1)
    scene.completes("question", {})
    scene.send("started", "sub")
    scene.is_refused(session="sub")
    scene.completes("todowrite", {})
    scene.is_refused(session="sub")
    assert (scene.outcome(), scene.conversation.busy) == ("blocked", False)


def test_work_in_between_starts_the_row_afresh_until_twenty_in_all(scene):
    for number in range(19):
        scene.is_refused()
        if number % 2:
            scene.runs("ls")
    scene.runs("ls")
    assert scene.outcome() == "working"
    scene.is_refused()
    assert scene.outcome() == "blocked"
    assert "20 in all" in scene.line()


def test_requests_that_fall_together_count_as_one(scene):
    for outcome in ("working", "working", "blocked"):
        for _ in range(4):
            scene.ask(scene.fresh_name())
        scene.passes(PATIENCE + 2)
        assert (scene.host.pending, scene.outcome()) == ({}, outcome)


def test_the_count_and_the_stop_survive_a_restart(scene):
    for _ in range(3):
        scene.restart()
        scene.is_refused()
    assert scene.outcome() == "blocked"
    scene.restart()
    assert scene.outcome() == "blocked"


def test_the_users_next_message_lifts_the_stop_and_starts_the_counts_afresh(scene):
    for _ in range(3):
        scene.is_refused()
    scene.begin()
    for _ in range(2):
        scene.spends(0)
        scene.is_refused()
    assert scene.outcome() == "working"


# The limit on cost


def test_there_is_no_limit_unless_one_is_set(scene):
    scene.spends(10_000)
    assert (scene.outcome(), scene.host.interrupted) == ("working", [])


def test_at_the_limit_the_agent_and_its_subagents_are_stopped_and_it_is_said_once(scene):
    scene.configure(away={"maxCost": 3})
    scene.plans("More")
    scene.send("started", "sub")
    scene.spends(1)
    scene.spends(1.5, "sub")
    assert "$2.50 of $3.00" in scene.sidebar()
    assert scene.outcome() == "working"
    scene.spends(0.5, "sub")
    assert scene.passes(3600) == ["attention"]
    assert (scene.outcome(), set(scene.host.interrupted), scene.host.steered) == ("over_budget", {"root", "sub"}, [])
    assert scene.messages()[0].endswith("over budget: $3.00 is spent, and away.maxCost is $3.00")


def test_our_own_model_calls_and_compactions_count(scene):
    scene.configure(reviewer=JUDGED, away={"maxCost": 3})
    scene.send("charged", usage=tools.Usage(1000, 10, 1))
    scene.project.publish(scene.conversation, tools.Spent("advisor", 1))
    scene.judge.usage = tools.Usage(1000, 10, 1)
    scene.ask("a", "sh check.sh")
    scene.passes(30)
    assert (scene.outcome(), scene.host.approved) == ("over_budget", [])


def test_only_this_conversations_cost_since_the_user_left_counts(present, capsys):
    present.configure(away={"maxCost": 3})
    present.spends(50)
    present.command(capsys, "away", "on")
    present.begin("other")
    present.spends(2, "other")
    present.spends(2)
    assert (present.outcome(), present.host.interrupted) == ("working", [])


def test_the_cost_survives_a_restart_and_a_message_but_not_a_new_absence(scene):
    scene.configure(away={"maxCost": 3})
    scene.spends(2)
    scene.restart()
    scene.stops()
    scene.begin()
    scene.spends(1)
    assert scene.outcome() == "over_budget"
    scene.press("away off")
    scene.passes(1)
    scene.press("away on")
    scene.begin()
    scene.spends(2)
    assert scene.outcome() == "working"


def test_a_run_that_starts_by_itself_past_the_limit_is_stopped_again(scene):
    scene.configure(away={"maxCost": 1})
    scene.spends(1)
    scene.send("started")
    scene.send("step")
    assert (scene.host.interrupted, scene.outcome()) == (["root", "root"], "over_budget")


def test_a_limit_that_cannot_be_read_stops_the_run(scene):
    scene.configure(away={"maxCost": "five"})
    scene.spends(0.01)
    assert scene.outcome() == "error"
    assert "maxCost" in scene.line()


# Errors of the provider's


def wait_for_resume(scene):
    """Return the seconds until the agent is woken, or None if it is not within an hour."""
    known, start = len(scene.host.steered), scene.clock.time()
    woken = scene.project.tasks.until(lambda: len(scene.host.steered) > known, 3600)
    return round(scene.clock.time() - start) if scene.loop.run_until_complete(woken) else None


@pytest.mark.parametrize("restarts", [False, True], ids=["one process", "restarts"])
def test_a_passing_error_is_resumed_after_ever_longer_waits_and_then_reported_once(scene, restarts):
    waits = []
    while None not in waits and len(waits) < 20:
        if restarts:
            scene.restart()
        scene.fails(503)
        waits.append(wait_for_resume(scene))
    assert waits == [5, 30, 120, 300, 900, None]
    assert all("not from the user" in text for text in scene.host.steered)
    assert (scene.alerts(), scene.outcome()) == (["error"], "error")


def test_status_says_that_it_will_be_resumed(scene):
    scene.fails(503, "Overloaded")
    assert scene.conversation.status() == ("working", "resuming after 5s: Overloaded")


def test_a_step_that_succeeds_shortens_the_wait_again_but_not_for_ever(scene):
    waits = []
    while None not in waits and len(waits) < 50:
        scene.spends(0)
        scene.fails(503)
        waits.append(wait_for_resume(scene))
    assert waits == [*[5] * 15, None]


def test_the_providers_own_wait_is_kept(scene):
    scene.fails(429, "Slow down", wait=45)
    assert wait_for_resume(scene) == 45


@pytest.mark.parametrize(
    "refusal",
    [{"status": 401}, {"status": 400}, {"status": 402}, {"status": 429, "wait": 69 * 3600}],
    ids=["key", "request", "credit", "69 hours"],
)
def test_an_error_that_will_not_pass_is_reported_at_once(scene, refusal):
    scene.fails(message="No", **refusal)
    assert (scene.passes(1), wait_for_resume(scene)) == (["error"], None)


def test_nothing_is_resumed_while_the_user_is_here(present):
    present.fails(503)
    assert (present.passes(1), wait_for_resume(present)) == (["error"], None)


@pytest.mark.parametrize("how", ["back", "speaks"])
def test_a_planned_resume_is_called_off(scene, how):
    scene.fails(503)
    scene.press("away off") if how == "back" else scene.begin()
    assert scene.passes(60) == (["error"] if how == "back" else [])
    assert scene.host.steered == []


def test_nothing_is_resumed_after_esc(scene):
    scene.send("interrupted")
    scene.fails(503)
    assert wait_for_resume(scene) is None


# A question in the last words

PROSE = "Should I change the default digest, or keep it?"


def test_a_question_in_prose_gets_the_automatic_reply_in_time_and_is_in_the_report(scene, capsys):
    assert (scene.stops(PROSE), scene.outcome(), scene.host.steered) == (["attention"], "blocked", [])
    scene.passes(PATIENCE)
    assert (scene.host.steered, scene.outcome()) == ([tools.prompt("away-answer")], "working")
    assert f"{PROSE} (while you were away)" in scene.command(capsys, "report")


def test_the_third_question_in_a_row_ends_the_run(scene):
    for _ in range(3):
        scene.stops(PROSE)
        scene.passes(PATIENCE)
    assert (len(scene.host.steered), scene.outcome()) == (2, "blocked")
    assert "3 in a row" in scene.line()


@pytest.mark.parametrize(
    "words",
    [
        "BLOCKED: which digest do you want?",
        "What is the staging password?",
        "The API key is missing. Can you add it?",
        "Awaiting your approval before phase 2.",
    ],
)
def test_an_agent_that_cannot_go_on_gets_no_reply(scene, words):
    scene.stops(words)
    scene.passes(10 * PATIENCE)
    assert (scene.host.steered, scene.outcome()) == ([], "blocked")


def test_a_question_in_prose_waits_for_a_user_who_is_here_and_for_its_time_once_they_leave(present):
    present.stops(PROSE)
    present.passes(10 * PATIENCE)
    present.press("away on")
    present.passes(PATIENCE - 5)
    assert present.host.steered == []
    present.passes(SETTLES)
    assert len(present.host.steered) == 1


def test_a_question_that_the_user_has_answered_gets_no_reply(scene):
    scene.stops(PROSE)
    scene.begin(text="Keep it.")
    scene.stops()
    scene.passes(2 * PATIENCE)
    assert scene.host.steered == []


def test_status_says_when_away_is_on_and_what_the_agent_does(present, capsys):
    assert "(away)" not in present.command(capsys, "status")
    tools.switch_away(present.project.root, True)
    shown = present.command(capsys, "status")
    assert "working (away)" in shown and "Away is on for" in shown and "agent is at work" in shown


def test_a_rejection_in_opencodes_database_is_not_the_users_if_our_log_has_it_as_ours(scene, monkeypatch):
    scene.is_refused("make wipe")
    scene.project.recorder.flush()
    ours = tools.PastCall(scene.project.root, "build", 1, "bash", {"command": "make wipe"}, False, True, "root")
    theirs = ours._replace(arguments={"command": "make other"})
    monkeypatch.setattr(tools, "host_database", lambda _: nullcontext())
    monkeypatch.setattr(tools, "past_calls", lambda _: [ours, theirs])
    log = tools.inferred_log(tools.load_host_config(scene.project.root, 1), None, 0, [])
    assert log.rows("SELECT patterns, response FROM requests") == [('["make other"]', "reject")]
