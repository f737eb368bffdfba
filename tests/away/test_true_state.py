"""Whether `status` and the alerts say how a run really stands, on a host in memory."""

import json
from contextlib import closing

import pytest
from harness.unattended import SECRET, SETTLES, Unattended

import opencode_tools as tools

NAMED = {"model": "mock/judge"}
FINNISH = "Jatkan toiseen vaiheeseen heti kun annat luvan."  # it waits, in a language for which there is no rule


@pytest.fixture
def scene(inside, monkeypatch):
    with closing(Unattended(inside, monkeypatch)) as made:
        yield made


# Last words


@pytest.mark.parametrize(
    "words",
    [
        "Awaiting your approval before phase 2.",
        "Reply go and I will run it.",
        "Phase 1 is done.\n\n**Awaiting your approval before phase 2.**",
        'The migration is ready. Say "go" and I\'ll apply it.',
        "I will continue once you confirm the schema.",
        "Let me know which one to keep.",
        "Should I delete the old table?\n\n- yes\n- no",
        "**BLOCKED:** I need the staging password.",
        "Ich warte auf deine Freigabe für Phase 2.",
        "Antworte mit „los“, dann führe ich es aus.",
        "J’attends votre accord avant la phase 2.",
        "Répondez « go » et je le lance.",
        "Espero tu aprobación antes de la fase 2.",
        "Responde «go» y lo ejecuto.",
        "Aguardo sua aprovação antes da fase 2.",
        "Attendo la tua approvazione prima della fase 2.",
        "Жду вашего подтверждения перед вторым этапом.",
        "等待您的批准后再开始第二阶段。",
        "フェーズ2の前に承認をお待ちしています。",
        "2단계 전에 승인을 기다리고 있습니다.",
        "هل أتابع؟",
    ],
)
def test_words_that_wait_for_the_user(words):
    assert tools.asks_the_user(words)


@pytest.mark.parametrize(
    "words",
    [
        "Phase 1 is done. Next I will do phase 2.",
        "All done. Is there anything else you would like?",
        "The request was blocked by CORS, so I added the header.",
        "Blocked users no longer see the feed.",
        "The log now says:\n```\nBLOCKED: 10.0.0.1\nAwaiting your approval\n```",
        "I added a dialog that asks before deleting.",
        "The form now requires user authentication.",
        "New orders start as pending approval, and the tests pass.",
        "Phase 1 ist fertig, alle Tests laufen.",
        "第一阶段已完成，所有测试均通过。",
    ],
)
def test_words_that_do_not(words):
    assert not tools.asks_the_user(words)


@pytest.mark.parametrize(
    ("words", "line"),
    [
        ("I tried twice.\n\nBLOCKED: I need the staging password", "blocked: I need the staging password"),
        ("I read it all.\n\nWhich database do you want?", "blocked: Which database do you want?"),
        ("Reply go and I will run it.", "blocked: Reply go and I will run it."),
    ],
)
def test_an_agent_that_waits_is_blocked_with_its_words_and_is_not_reminded(scene, capsys, words, line):
    scene.plans("Phase 2")
    assert scene.stops(words) + scene.passes(7200) == ["attention"]
    assert (scene.messages(), scene.host.steered) == ([f"Session needs attention\n{line}"], [])
    (row,) = json.loads(scene.command(capsys, "status", "--format", "json"))
    assert (row["state"], row["outcome"], row["why"]) == ("blocked", "blocked", line)


def test_a_short_turn_that_ends_blocked_still_alerts_and_shows_no_secret(scene):
    scene.configure(notifyMinSeconds=600)
    assert scene.stops(f"BLOCKED: {SECRET} is refused.") == ["attention"]
    assert SECRET not in scene.messages()[0] + scene.line()


def test_a_question_of_an_earlier_turn_blocks_nothing(scene):
    scene.stops("Shall I?")
    scene.begin(text="Yes.")
    assert (scene.outcome(), scene.stops(""), scene.outcome()) == ("working", ["ended"], "finished")


@pytest.mark.parametrize(
    ("answer", "waits"),
    [
        ('{"waiting": true}', True),
        ('{"waiting": false}', False),
        ("Hard to say.", False),
        (tools.ModelProblem("provider", "it is down"), False),
    ],
    ids=["yes", "no", "prose", "down"],
)
def test_in_doubt_the_named_model_decides_and_without_its_answer_the_rules_stand(scene, answer, waits):
    scene.configure(reviewer=NAMED)
    scene.judge.answer = answer
    scene.plans("Phase 2")
    scene.stops(f"Avain on {SECRET}\n\n{FINNISH}")
    assert [FINNISH in each and SECRET not in each for each in scene.judge.questions] == [True]
    assert (scene.outcome(), len(scene.host.steered)) == (("blocked", 0) if waits else ("working", 1))


def test_a_model_that_hangs_does_not_keep_the_end_from_being_told(scene):
    scene.configure(reviewer=NAMED)
    scene.judge.seconds = 86400
    assert scene.stops(FINNISH) + scene.passes(600) == ["ended"]


@pytest.mark.parametrize(
    ("reviewer", "words"),
    [({}, FINNISH), (NAMED, "Shall I go on?"), (NAMED, "I fixed the parser and all tests pass."), (NAMED, "Done.")],
    ids=["none is named", "plainly waiting", "plainly finished", "brief"],
)
def test_no_model_is_asked(scene, reviewer, words):
    scene.configure(reviewer=reviewer)
    scene.stops(words)
    assert scene.judge.questions == []


# Stalls


def retries(scene, status, **more):
    scene.send("retrying", text="Try later", refusal=tools.Refusal("Try later", status, **more))
    scene.send("started")


def test_a_provider_that_parks_the_agent_for_days_brings_one_alert_at_once(scene):
    retries(scene, 429, wait=69 * 3600)
    assert (scene.passes(1), scene.passes(69 * 3600), scene.outcome()) == (["attention"], [], "blocked")
    assert scene.messages()[0].endswith("the provider has it wait for 2d: Try later")
    scene.spends(0)
    assert (scene.outcome(), scene.stops()) == ("working", ["ended"])


def test_short_retries_are_silent_until_they_have_gone_on_for_long(scene):
    for number in range(60):
        retries(scene, 503, wait=30)
        scene.passes(30)
        assert number > 8 or not scene.alerts()
    assert scene.alerts() == ["attention"]
    assert "the provider has been failing" in scene.line()


@pytest.mark.parametrize("session", ["root", "sub"])
def test_a_command_that_hangs_brings_one_alert_that_names_it(scene, session):
    scene.send("started", session)
    scene.host.write("root", "agent", calls=[tools.ToolCall("t", "task", {})])
    scene.host.write(session, "agent", calls=[tools.ToolCall("c", "bash", {"command": f"npm login {SECRET}"})])
    if session == "root":
        del scene.host.transcript["root"][1]
    assert (scene.passes(290), scene.passes(20), scene.passes(7200)) == ([], ["attention"], [])
    assert scene.outcome() == "blocked"
    assert "npm login" in scene.messages()[0]
    assert SECRET not in scene.messages()[0]
    assert scene.host.interrupted == []


def test_each_stall_has_its_own_alert(scene):
    for _ in range(2):
        assert scene.passes(3600) == ["attention"]
        assert "the model has not answered" in scene.line()
        scene.spends(0)
        assert scene.outcome() == "working"


def test_a_long_run_that_makes_progress_has_not_stalled(scene):
    scene.send("started", "sub")
    for _ in range(30):
        assert scene.passes(240) == []
        scene.runs("make", session="sub")


def test_waiting_for_the_person_is_no_stall(scene):
    scene.configure(staleReminderSeconds=0)
    scene.ask("a")
    assert scene.passes(7200) == ["attention"]
    scene.answer("a", "once")
    assert (scene.passes(240), scene.outcome()) == ([], "working")


# Commands in the background


def test_a_background_command_is_waited_for_with_no_reminder_and_no_early_end(scene):
    scene.plans("Read the results")
    job = scene.leaves_running("make benchmark")
    assert (scene.stops("It is running.") + scene.passes(400), scene.host.steered) == ([], [])
    assert scene.conversation.status() == ("working", "waiting for `make benchmark`")
    scene.send("job_ended", id=job)
    scene.send("started")
    scene.plans()
    assert (scene.stops(), scene.host.steered) == (["ended"], [])


@pytest.mark.parametrize(
    ("command", "seconds"),
    [("npm run dev", 15), ("python3 -m http.server 8000", 15), ("docker compose up", 15), ("./unknown", 610)],
)
def test_one_that_never_ends_is_not_waited_for_for_ever_nor_again(scene, command, seconds):
    scene.leaves_running(command)
    scene.finish(words="It is running.")
    assert scene.passes(seconds) == ["ended"]
    scene.begin()
    scene.finish(words="Done.")
    assert scene.passes(1) == ["ended"]


@pytest.mark.parametrize(
    "command", ["pytest tests/server", "pip install -r requirements-dev.txt", "cd server && cargo build --release"]
)
def test_a_name_that_sounds_like_a_server_does_not_end_the_wait(scene, command):
    scene.leaves_running(command)
    assert scene.stops("It is running.") + scene.passes(120) == []


def test_a_question_does_not_wait_for_a_background_command(scene):
    scene.leaves_running("make benchmark")
    assert scene.stops("Meanwhile, which database do you want?") == ["attention"]


def test_a_background_command_whose_end_wakes_nobody_ends_the_wait(scene):
    job = scene.leaves_running("make benchmark")
    scene.stops()
    scene.send("job_ended", id=job)
    assert scene.passes(SETTLES) == ["ended"]


# Giving up, and offering more

GAVE_UP = "I could not complete the task: the database credentials are missing."
OFFER = "Done, and all tests pass.\n\nWould you like me to also update the changelog?"


@pytest.mark.parametrize(
    ("words", "line"),
    [
        (GAVE_UP, f"blocked: {GAVE_UP}"),
        (f"{GAVE_UP}\n\nThe rest is done.", f"blocked: {GAVE_UP}"),
        (OFFER, "finished"),
        ("Phase 1 is done.\n\nDo you want me to proceed?", "blocked: Do you want me to proceed?"),
        ("I read it.\n\nWould you like me to drop it?", "blocked: Would you like me to drop it?"),
    ],
)
def test_giving_up_is_blocked_and_an_offer_after_finished_work_is_not(scene, words, line):
    scene.stops(words)
    assert scene.line() == line


def test_with_open_todos_an_offer_still_waits_and_brings_no_reminder(scene):
    scene.plans("Update the changelog")
    scene.stops(OFFER)
    assert (scene.outcome(), scene.host.steered) == ("blocked", [])
