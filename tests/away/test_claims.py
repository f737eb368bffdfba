"""What away mode, the checks, the report and the answers from elsewhere must never get wrong."""

import asyncio
import os
import shlex
import signal
import subprocess
import sys

import pytest
from harness import until
from harness.model import verdict
from harness.scene import Scene

import opencode_tools as tools

VALUE = "plum7orchard"  # of no known shape, so that only the file that holds it gives it away


class Stage(Scene):
    """A scene whose host also takes refusals and steers, and whose checks and phone only take notes."""

    def __init__(self, sandbox, monkeypatch, kinds):
        self.words, self.steered, self.refused, self.ran, self.phoned = "Done.", [], [], [], []
        self.check_status, self.check_seconds = 0, 1
        super().__init__(sandbox, monkeypatch, kinds)
        self.host.messages, self.host.steer = self.last_messages, self.take_steer
        self.host.reject, self.host.interrupt = self.take_refusal, self.take_interrupt
        monkeypatch.setattr(tools, "run_check", self.take_check)
        monkeypatch.setattr(tools, "send_to_phone", self.take_alert)
        monkeypatch.setattr(tools.Phone, "listen", lambda _: asyncio.sleep(0))

    async def last_messages(self, session, limit):
        return [tools.Message("m", "agent", self.words)]

    async def take_steer(self, session, text, card):
        self.steered.append(text)

    async def take_refusal(self, request, message):
        self.refused.append(request.id)
        self.host.reply(request.id, "reject")

    async def take_interrupt(self, session):
        self.emit(tools.Event("interrupted", session))
        self.emit(tools.Event("ended", session))

    async def take_check(self, line, folder, seconds, shell):
        self.ran.append(line)
        await asyncio.sleep(self.check_seconds)
        return self.check_status, "output"

    async def take_alert(self, settings, alert, buttons=()):
        self.phoned.append((alert.message, list(buttons)))

    def leave(self, **settings):
        self.configure(**settings)
        tools.switch_away(self.project.root, True)

    def write_file(self, text):
        self.loop.run_until_complete(self.project.checkpoints.begin_turn(self.conversation))
        (self.sandbox.project / "a.txt").write_text(text)
        self.send("result", call=tools.ToolCall("w", "write", {}, "completed"))

    def ran_in_shell(self, line, status, output=""):
        self.send("result", call=tools.ToolCall("t", "bash", {"command": line}, "completed", output, {"exit": status}))

    def ends(self):
        self.finish()
        self.passes(30)
        return self.conversation.status()[0]

    def report(self):
        self.project.recorder.flush()
        return tools.build_report("root")

    def status_text(self):
        self.project.recorder.flush()
        return self.sandbox.run("status").stdout


@pytest.fixture
def stage(inside, monkeypatch):
    made = []
    monkeypatch.setattr(tools, "OWN_SECRETS", set())
    inside.commit({"a.txt": "a\n", ".gitignore": ".env\n"})

    def make(*kinds):
        made.append(Stage(inside, monkeypatch, [tools.Checkpointing, tools.Journal, *kinds]))
        return made[0]

    yield make
    for each in made:
        each.close()


# Approvals


def test_an_unsafe_request_that_was_declined_gets_no_second_throw_of_the_dice(stage):
    scene = stage(tools.Reviewer, tools.AwayMode)
    scene.leave(reviewer={"autoApprove": True, "model": "mock/judge", "autoApproveDelaySeconds": 0})
    scene.judge.answer = verdict(False)
    scene.ask("first", "make migrate")
    scene.passes(130)
    scene.judge.answer = verdict(True)
    scene.ask("again", "make migrate")
    scene.passes(10)
    assert (scene.refused, scene.host.approved) == (["first"], [])
    scene.answer("again", "reject")
    scene.begin()
    scene.ask("later", "make migrate")
    scene.passes(10)
    assert scene.host.approved == ["later"]


@pytest.mark.parametrize("kind, options", [("permission", ["allow", "deny"]), ("question", ["pg", "./run.sh"])])
def test_each_line_that_status_offers_gives_one_answer_and_runs_nothing_else(kind, options):
    lines = tools.pending_lines([{"id": "id1", "kind": kind, "subject": "x", "options": options}])
    offers = [list(shlex.shlex(line, posix=True, punctuation_chars=True)) for line in lines if " answer " in line]
    assert not any("|" in words for words in offers)
    assert [words[-1] for words in offers][:2] == options


def test_a_command_cannot_pass_for_two_requests_in_status():
    def entry(name, subject):
        return {"id": name, "kind": "permission", "subject": subject, "options": ["allow", "deny"]}

    honest = tools.pending_lines([entry("one", "bash: ls")])
    forged = "\n".join(["bash: ls", *(line[2:] for line in honest[1:]), "bash: make deploy"])
    assert tools.pending_lines([entry("one", forged)])[: len(honest)] != honest


def test_status_shows_the_whole_command_and_its_folder_with_the_reviewer_off(stage):
    scene = stage()
    (scene.sandbox.project / "data").mkdir()
    request = scene.call("one", "make clean")
    scene.host.link.calls["one"]["input"] = {"command": "make clean", "workdir": "data"}
    scene.raise_request(request)
    assert "in data" in scene.status_text()


def test_the_report_shows_all_of_the_request_that_it_offers_to_allow(stage):
    scene = stage()
    scene.ask("one", "make " + "long " * 60 + "deploy")
    assert "deploy" in tools.report_text(scene.report())


def test_a_denial_that_lost_the_race_does_not_claim_to_have_counted(stage):
    scene = stage()
    scene.ask("one")

    async def allowed_meanwhile(request, message):
        scene.host.reply("one", "once")

    scene.host.reject = allowed_meanwhile
    denial = scene.project.replies.for_person(scene.conversation, scene.conversation.pending_by_id["one"], "deny")
    with pytest.raises(tools.Problem, match="another answer"):
        scene.loop.run_until_complete(denial)


def test_an_agent_cannot_renew_its_budget_with_away_on(sandbox):
    done = sandbox.run("away", "on", env={"OPENCODE": "1"})
    assert done.returncode and "under OpenCode" in done.stderr


def test_a_check_cannot_answer_for_the_user(inside):
    _, output = asyncio.run(tools.run_check("opencode-tools answer one allow", str(inside.project), 60))
    assert "only you may do this" in output


# Leaks


def test_last_words_that_quote_a_secret_file_reach_no_report_phone_or_model(stage):
    scene = stage(tools.Notifier)
    scene.configure(ntfy={"url": "http://127.0.0.1:1/a-topic-for-a-test"}, reviewer={"model": "mock/judge"})
    (scene.sandbox.project / ".env").write_text(f"DB_PASS={VALUE}\n")
    scene.words = f"BLOCKED: the database refuses {VALUE}."
    assert scene.ends() == "blocked"
    assert scene.phoned and VALUE not in str([scene.phoned, scene.report()])
    scene.begin()
    scene.words = f"I used {VALUE}, as you can see."
    scene.ends()
    assert scene.judge.questions and VALUE not in str(scene.judge.questions)


def test_a_request_that_quotes_a_secret_file_reaches_the_phone_without_it_and_without_allow(stage):
    scene = stage(tools.Notifier)
    scene.configure(ntfy={"url": "http://127.0.0.1:1/a-topic-for-a-test"})
    (scene.sandbox.project / ".env").write_text(f"DB_PASS={VALUE}\n")
    scene.ask("one", f"./login admin {VALUE}")
    scene.passes(5)
    [(message, buttons)] = scene.phoned
    assert VALUE not in message and buttons == ["Deny"]


def test_the_ntfy_token_is_hidden_like_the_topic(stage, monkeypatch):
    monkeypatch.setenv("PHONE", "tk_" + "x7" * 14)
    scene = stage(tools.Notifier)
    scene.configure(ntfy={"url": "http://127.0.0.1:1/a-topic-for-a-test", "tokenEnv": "PHONE"})
    scene.begin()
    assert "x7x7" not in tools.end_of_output("PHONE=" + os.environ["PHONE"], tools.KnownSecrets())
    assert os.environ["PHONE"] in [each for each in scene.host.link.sent if each["type"] == "hide"][-1]["texts"]


def test_the_diff_of_a_report_holds_no_secret(stage):
    scene = stage()
    key = "ghp_" + "a1B2" * 9
    scene.write_file(f"{key}\nplain\n")
    (scene.sandbox.project / "prod.env").write_text(f"DB={VALUE}\n")
    scene.ends()
    scene.report()
    diff = scene.sandbox.run("report", "--diff").stdout
    assert "+plain" in diff and key not in diff and VALUE not in diff


def test_markdown_names_no_folder_even_if_its_name_needs_escaping(stage):
    scene = stage()
    scene.ends()
    report = {**scene.report(), "project": "/home/ann/my_shop", "todos": ["Mend /home/ann/my_shop/a.py"]}
    assert "/home/ann" not in tools.report_markdown(report)


# Losses


def test_requests_of_several_subagents_that_wait_together_count_as_one_refusal(stage):
    scene = stage(tools.AwayMode)
    scene.leave()
    for name in "abc":
        scene.send("session", name, info=tools.SessionInfo(name, "root", name, str(scene.sandbox.project), "build"))
        scene.send("started", name)
        scene.ask(name, session=name)
    scene.passes(130)
    assert (scene.refused, scene.conversation.halt) == (["a", "b", "c"], None)
    for name in "de":
        scene.ask(name, session="a")
        scene.passes(130)
    assert scene.conversation.status()[0] == "blocked"


def test_an_agent_that_cannot_be_woken_after_a_refusal_is_told_of_as_blocked(stage):
    scene = stage(tools.AwayMode, tools.Notifier)
    scene.leave()

    async def fail(*_):
        raise tools.HostProblem("no")

    scene.host.steer = fail
    scene.ask("one")
    scene.passes(121)
    scene.send("ended")
    assert scene.passes(30) == ["attention"]
    assert scene.conversation.status()[0] == "blocked"


def test_the_phone_hears_of_a_request_that_cannot_be_looked_up(stage):
    scene = stage(tools.Notifier)
    scene.configure(ntfy={"url": "http://127.0.0.1:1/a-topic-for-a-test"})

    async def fail(*_):
        raise tools.HostProblem("no")

    scene.host.action = fail
    scene.ask("one")
    scene.passes(5)
    assert [buttons for _, buttons in scene.phoned] == [["Deny"]]


def test_a_child_in_a_process_group_of_its_own_ends_with_its_check(inside):
    """GNU `timeout` makes such a group, as does a shell with job control."""
    code = "import os, time; os.setpgid(0, 0); print(os.getpid(), flush=True); os.close(1); os.close(2); time.sleep(60)"
    line = f"{shlex.join([sys.executable, '-c', code])} > pid & until [ -s pid ]; do sleep 0.02; done"
    assert asyncio.run(tools.run_check(line, str(inside.project), 60))[0] == 0
    pid = int((inside.project / "pid").read_text())
    try:
        until(lambda: not tools.is_running(pid), 3)
    finally:
        if tools.is_running(pid):
            os.kill(pid, signal.SIGKILL)


# The account


def test_changes_from_before_a_message_that_came_mid_run_are_still_checked(stage):
    scene = stage(tools.Checks)
    scene.configure(checks={"commands": ["make test"]})
    scene.check_status = 1
    scene.write_file("broken\n")
    scene.send("prompt", text="And tell me when it is done.")
    assert scene.ends() == "checks_failed"


def test_checks_that_a_message_cut_short_are_run_at_the_next_stop(stage):
    scene = stage(tools.Checks)
    scene.configure(checks={"commands": ["make test"]})
    scene.check_seconds = 100
    scene.write_file("new\n")
    assert scene.ends() == "working"
    scene.check_seconds = 1
    scene.begin()
    scene.ends()
    assert len(scene.ran) == 2


def test_a_failed_check_stands_while_the_files_do_and_is_not_run_again(stage):
    scene = stage(tools.Checks)
    scene.configure(checks={"commands": ["make test"], "maxRounds": 0})
    scene.check_status = 1
    scene.write_file("broken\n")
    scene.ends()
    scene.begin()
    assert (scene.ends(), len(scene.ran)) == ("checks_failed", 1)
    (scene.sandbox.project / "a.txt").write_text("mended by the user\n")
    scene.begin()
    assert (scene.ends(), len(scene.ran)) == ("finished", 1)


def test_a_turn_that_changes_nothing_is_not_checked(stage):
    scene = stage(tools.Checks)
    scene.configure(checks={"commands": ["make test"]})
    scene.write_file("a\n")
    assert (scene.ends(), scene.ran) == ("finished", [])


def test_a_failed_test_run_is_remembered_across_a_restart(stage):
    scene = stage()
    scene.ran_in_shell("pytest", 1)
    again = tools.Conversation(scene.conversation.root.info)
    again.recall(tools.Memory().read("root"))
    assert again.ended_as(tools.Stopped("finished"))[0] == "checks_failed"


@pytest.mark.parametrize(
    "line, output, outcome",
    [
        ("pytest --version", "pytest 8", "checks_failed"),
        ("pytest --collect-only -q", "3 tests collected", "checks_failed"),
        ("pytest > log; echo $?", "1", "checks_failed"),
        ("pytest | head -2", "test session starts", "checks_failed"),
        ("pytest | tail -2", "3 passed in 0.1s", "finished"),
        ("pytest && echo fine", "fine", "finished"),
    ],
)
def test_only_a_run_that_is_seen_to_pass_replaces_a_failed_one(stage, line, output, outcome):
    scene = stage()
    scene.ran_in_shell("pytest", 1)
    scene.ran_in_shell(line, 0, output)
    assert scene.ends() == outcome


@pytest.mark.parametrize(
    "words", ["BLOCKED: I need the key.\n\n" + "This is done.\n" * 400, "**Blocked:** no key.\n\nThe rest is done."]
)
def test_an_answer_that_opens_with_blocked_is_blocked_however_long(stage, words):
    scene = stage()
    scene.words = words
    assert scene.ends() == "blocked"


@pytest.mark.parametrize("finish, outcome", [("tool-calls", "stopped"), ("length", "error")])
def test_a_run_that_ends_without_a_whole_answer_is_not_finished(stage, finish, outcome):
    scene = stage()
    scene.send("stepped", text=finish)
    scene.send("ended")
    scene.passes(5)
    assert scene.report()["outcome"] == outcome


def test_last_words_that_cannot_be_read_do_not_pass_for_finished(stage):
    scene = stage()

    async def fail(*_):
        raise tools.HostProblem("no")

    scene.host.messages = fail
    assert scene.ends() == "error"


def test_the_steps_that_are_copied_into_a_fork_cost_nothing(stage):
    scene = stage(tools.AwayMode)
    scene.leave(away={"maxCost": 5})
    scene.project.dispatcher.is_catching_up = False
    scene.send("stepped", "other", text="stop", usage=tools.Usage(cost=9))
    scene.begin("other")
    scene.send("step", "other")
    assert not scene.project.conversations.by_root["other"].halt


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who is at the other end of a socket")
def test_a_process_that_has_left_its_parent_is_known_by_its_variables():
    with subprocess.Popen(["/bin/sh", "-c", "echo; read x"], stdin=-1, stdout=-1, env={"OPENCODE": "1"}) as child:
        child.stdout.readline()
        assert tools.descends_from_opencode(child.pid)


def test_a_dead_button_is_told_so_once_for_each_press_and_a_strangers_is_not(stage):
    scene = stage(tools.Notifier)
    scene.configure(ntfy={"url": "http://127.0.0.1:1/a-topic-for-a-test"})
    phone, token = scene.project.tools[-1].phone, "a" * 32
    scene.ask("one")
    scene.conversation.kept["buttons"] = {tools.digest(token): ["one", "deny", "", 0]}
    for name, pressed in (("1", token), ("1", token), ("2", token), ("2", token), ("3", "b" * 32)):
        scene.loop.call_soon(phone.hear, {"id": name, "message": f"Answer sent ({pressed})"})
        scene.passes(1)
    assert scene.refused == ["one"]
    assert sum("already answered" in message for message, _ in scene.phoned) == 1
    scene.passes(tools.DEAD_BUTTON_SECONDS)
    assert not (phone.dead or phone.listening)
