"""`watch` and `status` on both real binaries, with nothing installed."""

import json
import signal
import subprocess
from contextlib import closing

import pytest
from harness import CACHED_CLI, until
from harness.live import ASKING, Live
from harness.model import Call, shell, verdict
from harness.programs import HANG, Running, is_alive, stand_in
from harness.sandbox import write
from harness.server import PASSWORD, Server

APPROVING = {"model": "mock/judge", "autoApprove": True, "autoApproveDelaySeconds": 0.2}


@pytest.fixture(scope="module")
def shared_live(major, tmp_path_factory):
    permission = {**ASKING, "todowrite": "allow"}
    with closing(Live(tmp_path_factory.mktemp("watched"), major, install=False, permission=permission)) as live:
        live.server.interrupt(live.request("touch warm")[0])
        yield live


@pytest.fixture
def live(live):
    if live.server.process.poll() is not None:
        restart(live)
    return live


@pytest.fixture
def watch(live):
    started = []

    def start(*arguments, ready="project: served."):
        command = [*CACHED_CLI, "watch", *(arguments or ["--url", live.server.url])]
        started.append(Running(live.sandbox, command, {"OPENCODE_SERVER_PASSWORD": PASSWORD}))
        return started[-1].says(ready)

    live.configure(reviewer=APPROVING)
    live.model.answers["judge"] = verdict(True, "Only makes a file.")
    yield start
    for each in started:
        each.close()
    for request in live.server.pending() if live.server.process.poll() is None else ():
        live.server.interrupt(request["sessionID"])


def is_approved(live, name):
    session = live.start(shell(f"touch {name}"))
    live.ended(session)
    return (live.server.directory / name).exists() and [each["by"] for each in live.log(session)] == ["reviewer"]


def restart(live):
    live.server.close()
    live.server = Server(live.sandbox, live.server.port)


def test_it_reviews_approves_logs_and_notifies_and_prints_as_it_goes(live, watch):
    running = watch()
    session = live.start(shell("touch one"))
    live.wait(lambda: len(live.alerts(session)) == 2, session)
    assert sorted(each["type"] for each in live.alerts(session)) == ["approved", "ended"]  # each has its own process
    live.ended(session)
    assert [(each["response"], each["by"]) for each in live.log(session)] == [("once", "reviewer")]
    assert (live.project / "one").exists()
    for text in ("Safe: bash: touch one", "Only makes a file.", "Approving in 0.2 s", "Approved once: bash: touch one"):
        assert text in running.output()
    running.process.send_signal(signal.SIGINT)
    assert running.process.wait(30) == 0


@pytest.mark.only_on(2)
def test_a_hanging_helper_delays_no_permission(live, watch):
    calls = stand_in(live.sandbox, "pager", HANG)
    live.configure(reviewer=APPROVING, notifyCommand=["pager"])
    running = watch()
    live.ended(live.start(shell("touch a"), shell("touch b")))
    until(lambda: len(calls()) == 3)
    assert (live.project / "b").exists()
    assert all(is_alive(call["pid"]) for call in calls())
    running.close()
    until(lambda: not any(is_alive(call["pid"]) for call in calls()))


def test_it_reminds_of_todos(live, watch):
    watch()
    lists = [{"todos": [{"content": "a", "status": each, "priority": "high"}]} for each in ("pending", "completed")]
    session = live.start(Call("todowrite", lists[0]), "Stopping.", Call("todowrite", lists[1]))
    live.wait(lambda: "nothing is open" in live.todo(session).get("reason", ""), session)
    assert live.todo(session)["reminders"] == 1


def test_it_catches_up_on_what_is_pending_and_alerts_for_what_still_blocks(live, watch):
    live.model.answers["judge"] = lambda request: verdict("early-safe" in json.dumps(request["messages"][-1]))
    safe, unsafe = live.request("touch early-safe")[0], live.request("touch early-unsafe")[0]
    watch().says("Unsafe: bash: touch early-unsafe")
    live.wait(lambda: "ended" in [each["type"] for each in live.alerts(safe)], safe)
    assert (live.project / "early-safe").exists()
    assert live.server.pending(unsafe)
    assert [each["type"] for each in live.wait(lambda: live.alerts(unsafe), unsafe)] == ["unsafe"]


def test_status_puts_who_needs_you_first_and_takes_no_run_of_a_dead_process_for_live(live, watch):
    running = watch()
    ended = live.start("Hello.")
    live.ended(ended)
    live.model.answers["judge"] = verdict(False)
    blocked = live.start(shell("touch two"))
    live.blocked(blocked)
    working = live.start(live.model.hang)
    live.wait(lambda: "build" in live.row(working).get("why", ""), working)
    rows = [row for row in live.sandbox.json("status") if row["session"] in (ended, blocked, working)]
    assert [(row["session"], row["state"], row["why"], row["tokens"]) for row in rows] == [
        (blocked, "blocked", "bash: touch two", 10020),
        (ended, "ended", "finished", 0),
        (working, "working", "the build agent is at work", 0),
    ]
    assert rows[0]["cost"] == pytest.approx(0.0101)
    assert "10,020 tokens, $0.0101" in live.sandbox.run("status").stdout
    live.server.interrupt(working)
    running.close()
    assert {row["state"] for row in live.sandbox.json("status")} == {"ended"}


def test_each_project_has_its_own_settings(live, watch, monkeypatch):
    strict = live.sandbox.new_project("strict ü")
    write(strict / ".opencode/opencode-tools.json", {"reviewer": {"autoApprove": False}})
    running = watch()
    assert is_approved(live, "three")
    monkeypatch.setattr(live.server, "directory", strict)
    session = live.start(shell("touch three"))
    assert live.blocked(session)["project"] == str(strict)
    running.says("[strict ü] Safe: bash: touch three")
    assert live.server.pending(session)
    live.server.interrupt(session)


@pytest.mark.only_on(2)
def test_a_second_watch_leaves_the_project_to_the_first_until_that_ends(live, watch):
    first = watch()
    second = watch("--url", live.server.url + "/", ready="project: left alone, as another watch already serves it.")
    assert is_approved(live, "four")
    assert len(live.model.calls("judge", "touch four")) == 1
    first.close()
    assert is_approved(live, "five")
    second.says("Approved once: bash: touch five")


@pytest.mark.only_on(1)
def test_it_ends_when_nobody_reads_its_output(live, watch):
    live.approve(autoApproveDelaySeconds=600)  # at an endpoint, so that it leaves no session of its own to a later test
    command = [*CACHED_CLI, "watch", "--url", live.server.url, "--password", PASSWORD]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=live.sandbox.env, **pipes) as process:
        try:
            next(line for line in process.stdout if b"project: served" in line)
            process.stdout.close()
            session, _ = live.request("touch six")
            assert (process.wait(30), process.stderr.read()) == (0, b"")
        finally:
            process.kill()
    assert live.server.pending(session)


def test_the_service_is_found_by_itself_also_at_its_next_address(live, watch):
    done = live.sandbox.run("watch")
    assert done.returncode == 1
    assert "no OpenCode 2.x service is running. Start `opencode`, or pass --url" in done.stderr
    running = None
    for name in ("found", "again") if live.major == 2 else ():
        with closing(Server(live.sandbox, service=True)) as service:
            running = (running or watch("--password", "unused", ready="Watching")).says(f"at {service.url}.")
            live.ended(service.start(live.model.script(shell(f"touch {name}"))))
            running.says(f"Approved once: bash: touch {name}")


def test_a_wrong_password_is_named(live):
    done = live.sandbox.run("watch", "--url", live.server.url, "--password", "wrong")
    assert done.returncode == 1
    assert done.stderr.endswith("refused the password. Set OPENCODE_SERVER_PASSWORD to the server's.\n")


def test_it_reconnects_after_a_restart_and_meanwhile_claims_nothing_is_live(live, watch):
    running = watch()
    live.model.answers["judge"] = verdict(False)
    live.blocked(live.start(shell("touch never")))
    live.server.close()
    running.says("Reconnecting.")
    until(lambda: {row["state"] for row in live.sandbox.json("status")} == {"ended"})
    restart(live)
    running.says("Watching OpenCode", 2)
    live.model.answers["judge"] = verdict(True)
    assert is_approved(live, "seven")
    assert not (live.project / "never").exists()


def test_it_leaves_alone_what_the_relay_serves(live, watch):
    running = watch()
    live.sandbox.run("install")
    try:
        restart(live)
        running.says("Watching OpenCode", 2)
        assert is_approved(live, "eight")
        running.says("project: left alone, as the relay already serves it.")
        assert len(live.model.calls("judge", "touch eight")) == 1
        assert "touch eight" not in running.output()
    finally:
        live.sandbox.run("uninstall")
        live.server.close()  # it has the relay loaded
