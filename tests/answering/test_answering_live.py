"""Answering a real OpenCode from another terminal, and from a phone through a real ntfy server."""

import json
import os
import shlex
import signal
from contextlib import closing

import pytest
from harness import CACHED_CLI, ntfy, until
from harness.live import ASKING, Live
from harness.model import Call, shell, transcript, verdict
from harness.ntfy import App, serving
from harness.sandbox import write

ALLOWED = {"*": "ask", "cat *": "allow", "sh helper.sh": "allow"}
PERMISSIONS = {**ASKING, "bash": ALLOWED, "external_directory": "allow"}
TOKEN_VARIABLE = "PHONE_ACCESS"
# For what lies between us and ntfy alone. Other tests have a press reach each major.
on_one_major = pytest.mark.parametrize("major", [pytest.param(1, id="1.x", marks=pytest.mark.host)], indirect=True)


def questions(*texts, options=("Postgres", "SQLite"), **more):
    offered = [{"label": label, "description": "One way."} for label in options]
    asked = [{"question": text, "header": "Choice", "options": offered, **more} for text in texts]
    return Call("question", {"questions": asked})


def waiting(live, session):
    """Wait until something is left to the person, and return its entry in `status`."""
    return json.loads(live.blocked(session)["pending"])[0]


def told(live, session):
    """Wait for the end, and return the conversation as text."""
    live.ended(session)
    return json.dumps(live.server.messages(session))


def answers(live, session):
    return [(row["response"], row["by"]) for row in live.wait(lambda: live.log(session), session)]


def answer(live, entry, *words, status=0):
    done = live.sandbox.run("answer", entry["id"], *words)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def shared_live(major, tmp_path_factory):
    with closing(Live(tmp_path_factory.mktemp("live"), major, serve=False, permission=PERMISSIONS)) as live:
        live.serve(env={TOKEN_VARIABLE: ntfy.TOKEN})
        yield live.warm_up()


@pytest.fixture(scope="module")
def ntfy_server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("ntfy")) as server:
        yield server


@pytest.fixture
def phone(live, ntfy_server):
    app = App(ntfy_server)
    live.configure(ntfy={"url": app.url})
    return app


def test_status_shows_how_to_answer_and_allow_runs_the_command_once_as_the_persons_answer(live):
    session = live.start(shell("touch allowed"))
    entry = waiting(live, session)
    shown = live.sandbox.run("status").stdout
    assert "bash: touch allowed" in shown and f"answer {entry['id']} allow\n" in shown
    assert "allow or deny" in answer(live, entry, "yes", status=2)
    assert "--message goes with deny" in answer(live, entry, "allow", "--message", "Be careful.", status=2)
    assert answer(live, entry, "Allow") == "Allowed once: bash: touch allowed\n"
    live.ended(session)
    assert (live.project / "allowed").exists() and answers(live, session) == [("once", "human")]
    assert "is pending" in answer(live, entry, "allow", status=1)


def test_deny_stops_the_agent_and_with_a_message_it_goes_on_even_when_other_requests_fall_too(live):
    stopped = live.start(shell("touch denied"), "Went on.")
    advised = live.start([shell("touch denied-a"), shell("touch denied-b")], "Went on.")
    assert "stops the agent" in answer(live, waiting(live, stopped), "deny")
    until(lambda: len(live.server.pending(advised)) == 2)
    assert "goes on" in answer(live, waiting(live, advised), "deny", "--message", "Use the test database.")
    live.wait(lambda: "Went on." in json.dumps(live.server.messages(advised)), advised)
    assert live.model.calls("agent", "Use the test database.")
    assert "Went on." not in told(live, stopped)
    assert answers(live, stopped) == [("reject", "human")] and not list(live.project.glob("denied*"))


def test_a_question_takes_an_option_any_text_several_answers_or_a_refusal(live):
    cases = [
        (questions("Which one?"), ["sqlite"], ['"Which one?"="SQLite"']),
        (questions("Which other?"), ["Keep", "the", "files"], ['"Which other?"="Keep the files"']),
        (
            questions("Here?", "There?", multiple=True),
            ["sqlite, postgres; none"],
            ['"Here?"="SQLite, Postgres"', '"There?"="none"'],
        ),
        (questions("Which now?"), ["deny", "--message", "Decide for yourself."], ["Decide for yourself."]),
    ]
    sessions = [live.start(call) for call, _, _ in cases]
    for session, (_, words, _) in zip(sessions, cases):
        answer(live, waiting(live, session), *words)
    for text in (text for _, _, texts in cases for text in texts):
        until(
            lambda text=text: live.model.calls("agent", text),
            what=lambda: [transcript(each)[-200:] for each in live.model.requests[-4:]],
        )


def test_an_agent_cannot_answer_even_with_opencodes_variables_cleared(live):
    other = live.start(shell("touch smuggled"))
    entry = waiting(live, other)
    words = ["answer", entry["id"], "allow"]
    cleared = ["env", "-i", f"HOME={live.sandbox.home}"]
    # The same command without its own check, so that only the resident process stands in the way.
    unchecked = CACHED_CLI[-1].replace(
        "opencode_tools.main()", "t = opencode_tools; t.refuse_under_opencode = int; t.main()"
    )
    lines = [[*CACHED_CLI, *words], [*cleared, *CACHED_CLI, *words], [*cleared, *CACHED_CLI[:-1], unchecked, *words]]
    write(live.project / "helper.sh", "".join(f"{shlex.join(line)} 2>> refusals\n" for line in lines))
    live.ended(live.start(shell("sh helper.sh")))
    assert (live.project / "refusals").read_text().count("this command runs under OpenCode") == 3
    assert live.server.pending(other) and not (live.project / "smuggled").exists()
    live.withdraw(other)


@on_one_major
def test_a_press_answers_its_own_request_once_as_the_person_and_replays_do_nothing(live, phone):
    session = live.start(shell("echo x >> pressed"), shell("echo x >> pressed"), "Went on.")
    first = phone.alert("bash: echo x >> pressed")
    assert list(first["buttons"]) == ["Allow", "Deny"] and "Test" in first["title"]
    phone.press(first, "Allow")
    second = until(lambda: phone.alerts("echo x >> pressed")[1:])[0]
    for label in ("Allow", "Deny"):  # the very same command is pending again
        phone.press(first, label)
    phone.press(second, "Deny")
    phone.press(second, "Allow")
    assert "Went on." in told(live, session) and live.model.calls("agent", "declined this from their phone")
    assert answers(live, session) == [("once", "human"), ("reject", "human")]
    assert (live.project / "pressed").read_text() == "x\n"
    until(lambda: len(phone.alerts("already answered")) == 3)


def test_a_questions_buttons_are_its_options_which_outlive_our_process_but_not_an_answer_from_elsewhere(live, phone):
    session = live.start(questions("Which first?"), questions("Which second?"))
    stale = phone.alert("Which first?\n- Postgres\n- SQLite")
    answer(live, waiting(live, session), "postgres")
    fresh = phone.alert("Which second?")
    phone.press(stale, "Postgres")
    os.kill(live.resident(session), signal.SIGKILL)  # 2.x cannot list its questions to our next process
    phone.press(fresh, "SQLite")
    live.ended(session)
    assert live.model.calls("agent", '"Which second?"="SQLite"')


def test_allow_is_offered_only_for_a_request_that_is_shown_whole_and_is_no_danger(live, phone):
    """Nothing here is approved, and each command would be harmless if it were."""
    key = "ghp_" + "a1B2c3D4e5F6" * 3
    live.sandbox.commit({"notes.txt": "old line\n"})
    cases = {
        "git push --force nowhere": (shell("git push --force nowhere"), ["Deny"]),
        "opencode-tools away on": (shell("opencode-tools away on"), ["Deny"]),
        "long-one": (shell("echo long-one " + "word " * 500 + "> long"), ["Deny"]),
        "with-key": (shell(f"echo with-key {key} > key"), ["Deny"]),
        "with-topic": (shell(f"echo with-topic {phone.topic} > topic"), ["Deny"]),
        "hidden-mark": (shell("echo hidden-mark \u202e > mark"), ["Deny"]),
        "+new line": (
            Call("edit", {"filePath": "notes.txt", "oldString": "old", "newString": "new"}),
            ["Allow", "Deny"],
        ),
        "Two at once?": (questions("Two at once?", "And this?"), []),
    }
    sessions = [live.start(call) for call, _ in cases.values()]
    alerts = {text: phone.alert(text) for text in cases}
    for session in sessions:
        live.withdraw(session)
    live.server.interrupt(sessions[-1])
    assert {text: list(alerts[text]["buttons"]) for text in cases} == {text: case[1] for text, case in cases.items()}
    assert key not in json.dumps(phone.messages())


@on_one_major
def test_buttons_outlive_a_restart_of_the_server_and_of_our_process_and_used_ones_stay_dead(live, phone):
    session = live.start(*[shell("echo x >> restarted")] * 3)
    first = phone.alert("restarted")
    phone.server.close()
    phone.server.start()
    phone.press(first, "Allow")
    second = until(lambda: phone.alerts("restarted")[1:])[0]
    process = live.resident(session)
    os.kill(process, signal.SIGKILL)
    phone.press(second, "Allow")  # while nobody listens
    live.wait(lambda: len(live.log(session)) == 2 and live.server.pending(session), session)
    process, count = live.resident(session), len(phone.alerts("restarted"))
    os.kill(process, signal.SIGKILL)  # its successor reads both presses again
    third = until(lambda: phone.alerts("restarted")[count:])[-1]
    phone.press(third, "Deny")
    live.ended(session)
    assert answers(live, session) == [("once", "human"), ("once", "human"), ("reject", "human")]
    assert (live.project / "restarted").read_text() == "x\nx\n"


@on_one_major
def test_on_a_protected_server_alerts_and_presses_carry_the_token_and_the_agent_is_not_shown_it(live, tmp_path):
    with serving(tmp_path, ntfy.TOKEN) as server:
        phone = App(server)
        live.configure(ntfy={"url": phone.url, "tokenEnv": TOKEN_VARIABLE}, notifyMinSeconds=0)
        session = live.start(shell(f"printenv {TOKEN_VARIABLE} | tee protected"))
        phone.press(phone.alert("tee protected"), "Allow")
        assert answers(live, session) == [("once", "human")]
        live.ended(session)
        assert not phone.alert("Session ended")["buttons"]
    assert ntfy.TOKEN in (live.project / "protected").read_text()
    assert not live.model.calls("agent", ntfy.TOKEN)


def test_the_topic_reaches_no_model_no_log_and_no_report_though_the_agent_reads_our_settings(live, phone):
    live.model.answers.update(judge=verdict(False), advisor="OK")
    write(live.sandbox.config / "WATCHDOG.yml", "modelRoles:\n  advisor: mock/advisor\n")
    settings = live.sandbox.config / "opencode-tools.json"
    live.configure(
        ntfy={"url": phone.url},
        reviewer={"baseURL": live.model.url, "model": "judge"},
        checks={"commands": [f"cat {settings}; false"], "maxRounds": 1},
    )
    reads = [shell(f"cat {settings}"), shell(f"cat {settings} missing"), Call("read", {"filePath": str(settings)})]
    last = shell(f"cat {settings}", background=True) if live.major == 2 else reads[0]  # its output comes as a message
    session = live.start([*reads, last], shell("date > private"))
    phone.press(phone.alert("date > private"), "Allow")
    live.wait(lambda: live.model.calls("agent", "[Automatic check"), session)
    live.ended(session)
    assert transcript(live.model.calls("agent")[-1]).count('"ntfy"') == 5
    assert live.model.calls("judge") and live.model.calls("advisor", '"ntfy"')
    report = live.sandbox.run("report", "--session", session, "--format", "json").stdout
    assert "ntfy" in report and phone.topic not in report
    before = len(live.model.calls("agent"))
    live.server.compact(session)
    assert '"ntfy"' in transcript(until(lambda: live.model.calls("agent")[before:])[0])
    assert [each["model"] for each in live.model.requests if phone.topic in json.dumps(each)] == []
    kept = [path for path in (*live.sandbox.state.rglob("*"), live.alert_file) if path.is_file()]
    assert [path for path in kept if phone.topic.encode() in path.read_bytes()] == []
