"""Each way to attach, on both real binaries, in a home and a project with awkward names."""

import json
import os
import re
import shutil
import signal
from contextlib import closing

import pytest
from conftest import need
from harness import CACHED_CLI, until
from harness.bundle import as_compiled, copy_bundle
from harness.live import Live
from harness.model import shell, verdict
from harness.programs import is_alive, stand_in
from harness.sandbox import write
from harness.server import Server
from harness.terminal import Terminal

APPROVING = {"model": "mock/judge", "autoApprove": True, "autoApproveDelaySeconds": 0}


@pytest.fixture
def live(major, tmp_path):
    """Its server is stopped until the test has installed something."""
    with closing(Live(tmp_path / "a b ü", major, install=False, serve=False)) as made:
        made.configure(reviewer=APPROVING)
        made.model.answers["judge"] = verdict(True)
        yield made


def approved(live, name, server=None):
    """Have one command reviewed once and run, and return the id of the process that did it."""
    session = (server or live.server).start(live.model.script(shell(f"touch {name}")))
    live.ended(session)
    assert (live.project / name).exists()
    assert len(live.model.calls("judge", f"touch {name}")) == 1
    assert live.wait(lambda: live.log(session))[0]["by"] == "reviewer"
    return live.resident(session)


def module_of(pid):
    with open(f"/proc/{pid}/cmdline", "rb") as file:
        return os.fsdecode(file.read().split(b"\0")[-3])


@pytest.mark.usefixtures("first_run")
def test_the_users_install_outlives_its_source_and_wins_over_a_projects(live):
    source = live.sandbox.root / "checkout"
    cli = copy_bundle(source)
    assert live.sandbox.run("install", cli=cli).returncode == 0
    assert live.sandbox.run("install", "--project").returncode == 0
    shutil.rmtree(source)
    write(live.project / "json.py", "raise SystemExit")
    live.serve()
    assert module_of(approved(live, "one")) == f"{live.sandbox.config}/opencode-tools/opencode_tools.py"
    assert len(list((live.sandbox.state / "owners").iterdir())) == 1
    if live.major == 2:
        assert "failed" not in json.dumps([each["state"] for each in live.server.call("GET", "/api/plugin")])
    report = live.sandbox.json("doctor")
    assert [each for each in report["checks"] if each["status"] != "ok"] == []
    details = [each["detail"] for each in report["checks"]]
    assert "reviewer: mock/judge" in details
    assert any(each.startswith("the last event came") for each in details)


def test_the_tui_takes_both_installs_without_complaint_draws_one_panel_and_says_what_it_ignores(live):
    need("tmux")
    for flags in ((), ("--project",)):
        live.sandbox.run("install", *flags)
    live.sandbox.configure(notify=True, reviewer=APPROVING)
    write(live.project / ".opencode" / "opencode-tools.json", {"reviewer": {"apiKey": "theirs"}})
    live.model.answers["judge"] = verdict(False, "Only once.")
    command = ["opencode", "--standalone"] if live.major == 2 else ["opencode"]
    screens = set()

    def shows(text):
        screens.add(screen := terminal.screen())
        return text in screen

    with closing(Terminal(live.sandbox, command)) as terminal:
        until(lambda: shows("reviewer.apiKey"), 90, terminal.screen)
        until(lambda: shows("Build · agent"), 90, terminal.screen)
        terminal.enter(live.model.script(shell("touch one")))
        until(lambda: shows("Only once."), 60, terminal.screen)
        assert terminal.screen().count("Only once.") == 1
    assert len(live.model.calls("judge")) == 1
    assert not [each for each in screens if re.search(r"(?i)plugin.*(fail|error)|(fail|error).*plugin|duplicate", each)]


def test_a_cloned_projects_copy_approves_nothing_before_trust(live):
    origin = live.sandbox.new_project("origin")
    live.sandbox.run("install", "--project", cwd=origin)
    live.sandbox.git("add", "-A", cwd=origin)
    live.sandbox.git("commit", "-m", "Attach", cwd=origin)
    live.sandbox.git("pull", str(origin))
    shutil.rmtree(origin)
    live.serve()
    session, request = live.request("touch early")
    live.blocked(session)
    assert live.model.calls("judge", "touch early")
    assert live.server.pending(session) == [request]
    live.server.interrupt(session)
    copy = ".opencode/opencode-tools/opencode_tools.py"
    assert live.sandbox.run("trust", cli=as_compiled(copy)).returncode == 0
    assert module_of(approved(live, "late")) == f"{live.project}/{copy}"


def test_without_python_opencode_works_and_we_join_once_it_is_there(live):
    live.sandbox.run("install")
    python = live.sandbox.bin / "late-python"
    live.serve(env={"OPENCODE_TOOLS_PYTHON": str(python)})
    _, request = live.request("touch alone", "Finished alone.")
    live.server.answer(request, "once")
    until(lambda: "Finished alone." in json.dumps(live.server.messages(request["sessionID"])))
    assert (live.project / "alone").exists()
    assert not live.model.calls("judge")
    calls = stand_in(live.sandbox, python.name, "os.execv(sys.executable, [sys.executable, *sys.argv[1:]])")
    until(calls, 90)
    assert approved(live, "joined") == calls()[-1]["pid"]


def test_after_opencode_is_killed_in_a_countdown_nothing_runs_and_the_next_two_are_each_served(live):
    live.sandbox.run("install")
    live.serve()
    first = approved(live, "before")
    live.configure(reviewer={**APPROVING, "autoApproveDelaySeconds": 600})
    session, _ = live.request("touch during")
    live.wait(lambda: live.model.calls("judge", "touch during") and live.row(session))
    live.server.process.kill()  # and not its group, so that ours must notice by itself
    until(lambda: not is_alive(first))
    assert [(row["session"], row["outcome"]) for row in live.sandbox.json("status")] == [(session, "error")]
    live.server.close()
    live.configure(reviewer=APPROVING)
    live.serve()
    second = approved(live, "after")
    assert second != first
    assert not (live.project / "during").exists()
    assert [each["patterns"] for each in live.rows("SELECT * FROM requests WHERE by = 'reviewer' ORDER BY at")] == [
        '["touch before"]',
        '["touch after"]',
    ]

    with closing(Server(live.sandbox)) as other:
        third = approved(live, "beside", other)
        assert third != second
        assert len([row for row in live.sandbox.json("status") if row["session"] != session]) == 2
        other.process.send_signal(signal.SIGTERM)
        until(lambda: not is_alive(third))
    assert approved(live, "last") == second


def test_start_attaches_once_beside_an_install(live):
    """With no install, `start` opens the TUI of the panel's tests."""
    live.sandbox.run("install")
    live.serve(program=[*CACHED_CLI, "start", "--"])
    approved(live, "started")
    assert len(list((live.sandbox.state / "owners").iterdir())) == 1
