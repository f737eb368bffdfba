"""What `doctor` finds, and the remedy that it gives. test_install_live.py has it examine a sound installation."""

import json
import socket
import sqlite3
from contextlib import closing

import pytest
from harness.endpoint import list_models
from harness.pretended import pretend_opencode
from harness.programs import stand_in
from harness.sandbox import write

import opencode_tools as tools


@pytest.fixture(autouse=True)
def opencode(inside, monkeypatch):
    pretend_opencode(inside, monkeypatch)
    monkeypatch.setattr(tools, "sandbox_obstacle", lambda _folder: "")  # test_manual.py runs the real trial


def findings(part, status):
    return "\n".join(each.detail for each in tools.Doctor().examine() if each[:2] == (part, status))


def test_a_new_user_gets_every_part_and_only_warnings(capsys):
    assert tools.dispatch(["doctor", "--format", "json"]) == 0
    report = json.loads(capsys.readouterr().out)
    parts = list(dict.fromkeys(each["part"] for each in report["checks"]))
    assert (report["ok"], parts) == (True, "opencode relay settings rules sandbox models store notifications".split())
    assert findings("opencode", "ok").startswith("2.2.5, at ")
    assert "`install`" in findings("relay", "warning")
    assert "setup` adds the rules" in findings("rules", "warning")
    assert '"experimental": {"todo": true}' in findings("rules", "warning")
    assert findings("models", "ok") == "reviewer: p/small\nreview: p/big"
    assert "no event has come yet" in findings("store", "warning")


def test_the_advice_ends_once_it_is_followed(inside):
    write(inside.config / "opencode.json", {"permission": "ask", "experimental": {"todo": True}})
    assert findings("rules", "warning") == ""


@pytest.mark.parametrize(("asked", "unseen"), [("bash", "edits"), ("edit", "shell commands")])
def test_commands_and_edits_that_never_reach_the_reviewer_are_each_warned_of(inside, asked, unseen):
    write(inside.config / "opencode.json", {"permission": {asked: "ask"}})
    said = findings("rules", "warning")
    assert f"{unseen} are allowed by a catch-all" in said and said.count("catch-all") == 1


@pytest.mark.parametrize("action", ["ask", "allow", "deny"])
def test_a_denial_of_the_users_that_a_project_overrides_is_warned_of(inside, action):
    write(inside.config / "opencode.json", {"permission": {"bash": {"terraform *": "deny"}}})
    write(inside.project / "opencode.json", {"permission": {"bash": action}})
    assert findings("rules", "warning").count("your denial of bash `terraform *`") == (action != "deny")


def test_a_missing_or_unknown_opencode_fails_and_the_rest_is_still_checked(inside, capsys):
    stand_in(inside, "opencode", "print('1.2.0')")
    assert "1.2.0 is not supported" in findings("opencode", "failed")
    (inside.bin / "opencode").unlink()
    assert tools.dispatch(["doctor"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].split()[:6] == ["failed", "opencode", "OpenCode", "was", "not", "found."]
    assert lines[-1].split()[:2] == ["ok", "notifications"]


@pytest.mark.parametrize(
    ("name", "content", "status", "said"),
    [
        ("plugins/opencode-tools.js", None, "failed", "plugins/opencode-tools.js is missing"),
        ("opencode-tools/python", "/bin/false", "failed", "/bin/false, which is not Python 3.9"),
        ("opencode-tools/python", "/since/deleted", "ok", "bin/python3"),
        ("opencode-tools/opencode_tools.py", "older", "warning", "differs from this one"),
        ("tui.jsonc", "{}", "warning", "does not list the panel"),
    ],
)
def test_a_damaged_installation(inside, monkeypatch, name, content, status, said):
    monkeypatch.setattr(tools.compileall, "compile_file", lambda *_, **__: None)
    tools.dispatch(["install"])
    (inside.config / name).unlink() if content is None else write(inside.config / name, content)
    assert said in findings("relay", status)


def test_a_repository_cannot_name_a_program_for_the_doctor_to_run(inside):
    tools.dispatch(["install", "--project"])
    calls = stand_in(inside, "theirs")
    write(inside.project / ".opencode/opencode-tools/python", str(inside.bin / "theirs"))
    assert "bin/python3" in findings("relay", "ok")
    assert not calls()


@pytest.mark.parametrize(
    ("name", "content", "part", "status", "said"),
    [
        ("opencode-tools.json", "{", "settings", "failed", "opencode-tools.json: line 1"),
        ("opencode-tools.json", {"todo": {"debug": 1}}, "settings", "failed", "mended: todo)"),
        ("opencode-tools.json", {"notfy": True}, "settings", "warning", "did you mean notify?"),
        ("todo-reminder.json", {}, "settings", "ok", "read ~/.config/opencode/todo-reminder.json"),
        ("WATCHDOG.yml", "a: [", "settings", "failed", "WATCHDOG.yml"),
        ("opencode.json", "{", "rules", "failed", "opencode.json: line 1"),
        ("tui.json", {"plugin": ["opencode-reviewer"]}, "opencode", "warning", "opencode-reviewer is still enabled"),
        ("opencode-tools.json", {"reviewer": {"model": "p/bug"}}, "models", "failed", "did you mean p/big?"),
        ("opencode-tools.json", {"notifyCommand": ["curl -d @-"]}, "notifications", "failed", "was not found"),
        ("opencode-tools.json", {"notificationSoundDirectory": "x"}, "notifications", "warning", "not a folder"),
        ("opencode-tools.json", {}, "notifications", "ok", "banners through the terminal, sounds through the bell"),
    ],
)
def test_each_file_is_checked(inside, name, content, part, status, said):
    write(inside.config / name, content)
    assert findings(part, status).count(said) == 1


def test_it_says_why_a_sound_is_not_used(inside):
    inside.configure(notify=True, notificationSoundDirectory=".")
    write(inside.config / "error.wav", "words")
    assert findings("notifications", "warning") == "~/.config/opencode/error.wav is not used: it is not a WAV file"


def test_it_recalls_a_tool_that_was_switched_off():
    tools.dispatch(["reviewer", "off"])
    assert "reviewer on` undoes that" in findings("settings", "warning")


@pytest.mark.parametrize(
    ("code", "offered", "status", "said"),
    [
        (200, ["judge", "other"], "ok", "its endpoint answers"),
        (200, ["fudge", "other"], "warning", "did you mean fudge?"),
        (401, [], "warning", "lists no models"),
    ],
)
def test_an_endpoint_is_asked_for_its_models_and_no_model_is_called(
    inside, model, monkeypatch, code, offered, status, said
):
    list_models(monkeypatch, *offered, status=code)
    inside.configure(reviewer={"baseURL": model.url, "model": "judge"})
    assert said in findings("models", status)
    assert not model.requests


def test_a_dead_endpoint_fails(inside):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        inside.configure(reviewer={"baseURL": f"http://127.0.0.1:{deaf.getsockname()[1]}", "model": "judge"})
        assert "cannot be reached (Connection refused)" in findings("models", "failed")


def test_a_damaged_store_fails_once_and_is_remembered(inside):
    write(inside.state / "state.db", "not a database" * 99)
    assert "the store was damaged" in findings("store", "failed")
    assert "a damaged store is kept as" in findings("store", "warning")


def test_a_newer_store_fails(inside):
    with closing(sqlite3.connect(write(inside.state / "state.db", ""))) as connection:
        connection.execute("PRAGMA user_version = 999")
    assert "from a newer" in findings("store", "failed")


def test_the_last_event_and_the_latest_fault_are_shown():
    tools.Store().rows("INSERT INTO conversations (root, at) VALUES ('s', ?)", tools.now_ms() - 7300000)
    tools.log_fault("first")
    tools.log_fault("second")
    assert "the last event came 2h ago" in findings("store", "ok")
    assert findings("store", "warning").endswith(" second")
