"""The user's checks, and the agent's own tests. The checks are real; the agent's commands are only reported."""

import asyncio
import time
from contextlib import closing

import pytest
from harness import until
from harness.programs import is_alive
from harness.sandbox import write
from harness.unattended import SECRET, SETTLES, Unattended

import opencode_tools as tools

CHECK = "echo >> ../runs; cat a.txt; grep -q good a.txt"


class Checking(Unattended):
    def configure(self, commands=(CHECK,), **checks):
        super().configure(checks={"commands": list(commands), **checks})

    def times_checked(self):
        runs = self.sandbox.root / "runs"
        return len(runs.read_text()) if runs.exists() else 0


@pytest.fixture
def scene(inside, monkeypatch):
    """It takes no checkpoints, so only the agent's calls tell of a change."""
    with closing(Checking(inside, monkeypatch)) as made:
        yield made


@pytest.fixture
def with_checkpoints(inside, monkeypatch):
    inside.commit({"a.txt": "first\n", ".gitignore": "build/\n"})
    with closing(Checking(inside, monkeypatch, [tools.Checkpointing])) as made:
        yield made


@pytest.fixture
def slow(monkeypatch):
    """Each check fails after a minute. The list says how each has ended."""
    ends = []

    async def run_check(*_):
        ends.append("cut short")
        await asyncio.sleep(60)
        ends[-1] = "failed"
        return 1, "no good"

    monkeypatch.setattr(tools, "run_check", run_check)
    return ends


def test_a_failure_goes_back_and_the_end_is_announced_only_after_the_fix(scene):
    scene.writes("a.txt", "it is bad\n")
    assert scene.stops("All tests pass.") == []
    (message,) = scene.host.steered
    assert all(words in message for words in ("not from the user", CHECK, "it is bad", "status 1"))
    scene.writes("a.txt", "good\n")
    assert scene.stops() == ["ended"]
    assert scene.conversation.status() == ("finished", "finished, and the checks passed")
    assert scene.messages()[0].endswith(scene.line())
    assert "Check passed" in scene.sidebar()


def test_they_run_in_order_up_to_the_first_failure(scene):
    scene.configure(["echo 1 >> order", "echo 2 >> order; false", "echo 3 >> order"])
    scene.writes("a.txt", "")
    scene.stops()
    assert (scene.sandbox.project / "order").read_text().split() == ["1", "2"]


@pytest.mark.parametrize(("rounds", "restarts"), [(0, False), (2, False), (2, True)])
def test_a_failure_goes_back_at_most_max_rounds_times_and_is_then_the_outcome(scene, rounds, restarts):
    scene.configure(maxRounds=rounds)
    for attempt in range(rounds + 1):
        if restarts:
            scene.restart()
        scene.writes("a.txt", f"bad {attempt}\n")
        scene.stops("All tests pass.")
    assert (len(scene.host.steered), scene.outcome(), scene.alerts()) == (rounds, "checks_failed", ["attention"])
    assert "checks failed" in scene.messages()[0]


def test_the_users_next_message_brings_new_rounds(scene):
    scene.configure(maxRounds=1)
    for attempt in range(2):
        scene.writes("a.txt", f"bad {attempt}\n")
        scene.stops()
    scene.begin()
    scene.writes("a.txt", "worse\n")
    scene.stops()
    assert len(scene.host.steered) == 2


def test_a_failure_and_a_reminder_are_one_message(scene):
    scene.plans("Write the docs")
    scene.writes("a.txt", "bad\n")
    scene.stops()
    assert len(scene.host.steered) == 1


@pytest.mark.parametrize("how", ["esc", "rejection", "error"])
def test_nothing_goes_back_to_an_agent_that_was_stopped(scene, how):
    scene.writes("a.txt", "bad\n")
    if how == "rejection":
        scene.ask("a")
        scene.passes(1)
        scene.answer("a", "reject")
        scene.finish()
    else:
        scene.is_escaped() if how == "esc" else scene.fails(400)
    scene.passes(SETTLES)
    assert scene.host.steered == []


@pytest.mark.parametrize("words", ["Shall I use A or B?", "BLOCKED: I need a key.", "Awaiting your approval."])
def test_nothing_goes_back_while_the_agent_waits_for_the_user_but_the_failure_is_told(scene, words):
    scene.writes("a.txt", "bad\n")
    assert scene.stops(words) == ["attention"]
    assert (scene.host.steered, scene.outcome()) == ([], "blocked")
    assert scene.line().endswith("failed")


def test_status_names_the_check_that_runs_and_no_end_is_announced_meanwhile(scene, slow):
    scene.configure(["make test"])
    scene.writes("a.txt", "")
    assert scene.stops() == []
    assert scene.conversation.status() == ("working", "running the check `make test`")


@pytest.mark.parametrize(("event", "end"), [("prompt", "cut short"), ("deleted", "cut short"), ("interrupted", None)])
def test_nothing_goes_back_if_the_user_steps_in_during_a_check(scene, slow, event, end):
    scene.writes("a.txt", "")
    scene.stops()
    scene.send(event)
    scene.passes(120)
    assert (scene.host.steered, scene.conversation.holds) == ([], set())
    assert end in (None, *slow)


def test_a_subagents_end_starts_no_check(scene):
    scene.send("started", "sub")
    scene.writes("a.txt", "bad\n")
    scene.finish("sub")
    scene.passes(SETTLES)
    assert scene.times_checked() == 0


# Unchanged files


def test_an_agent_that_only_reads_is_not_checked(scene):
    scene.completes("read", {"path": "a.txt"})
    assert (scene.stops(), scene.times_checked(), scene.line()) == (["ended"], 0, "finished")


def test_a_command_that_changes_nothing_but_ignored_files_brings_no_check(with_checkpoints):
    scene = with_checkpoints
    scene.writes("build/out", "x")
    scene.runs("make")
    assert (scene.stops(), scene.times_checked()) == (["ended"], 0)


@pytest.mark.parametrize("restarts", [False, True], ids=["one process", "a restart"])
def test_an_agent_that_stops_again_with_the_same_files_is_not_checked_again_and_has_still_failed(
    with_checkpoints, restarts
):
    scene = with_checkpoints
    scene.configure([f"{CHECK}; status=$?; date +%N > written-by-the-check; exit $status"])
    scene.writes("a.txt", "bad\n")
    scene.stops()
    if restarts:
        scene.restart()
    scene.runs("cat a.txt")
    assert scene.stops("All is well now.") == ["attention"]
    assert (scene.times_checked(), len(scene.host.steered), scene.outcome()) == (1, 1, "checks_failed")


def test_taking_the_change_back_is_checked_too(with_checkpoints):
    scene = with_checkpoints
    scene.configure(["grep -q first a.txt"])
    scene.writes("a.txt", "bad\n")
    scene.stops()
    scene.writes("a.txt", "first\n")
    assert (scene.stops(), scene.outcome()) == (["ended"], "finished")


# What goes back


def test_only_the_end_of_the_output_goes_back_without_colours(scene):
    scene.configure([r"seq 100000; printf '\033[31mthe last %s\033[0m\n' line >&2; false"])
    scene.writes("a.txt", "")
    scene.stops()
    (message,) = scene.host.steered
    assert "100000\nthe last line\n" in message
    assert len(message) < 8000


def test_secrets_are_redacted_by_their_shape_and_by_their_value(scene):
    write(scene.sandbox.project / ".env", "DB_PASSWORD=plum-tractor-9071\n")
    scene.writes("a.txt", f"could not log in with plum-tractor-9071 or {SECRET}\n")
    scene.stops()
    kept = repr(scene.rows("SELECT * FROM journal")) + repr(scene.conversation.memory())
    for text in (scene.host.steered[0], kept):
        assert "could not log in" in text
        assert "plum-tractor" not in text
        assert SECRET not in text


# Whose checks they are


@pytest.mark.parametrize("trust", ["none", "given", "outdated"])
def test_a_repositorys_checks_run_only_as_the_user_trusted_them(scene, trust):
    path = scene.sandbox.project / ".opencode/opencode-tools.json"
    scene.sandbox.configure()
    write(path, {"checks": {"commands": ["true" if trust == "outdated" else CHECK]}})
    if trust != "none":
        assert scene.sandbox.run("trust").returncode == 0
    write(path, {"checks": {"commands": [CHECK]}})
    scene.writes("a.txt", "good\n")
    scene.stops()
    assert scene.times_checked() == (trust == "given")


def test_checks_that_cannot_be_read_do_not_pass_for_a_clean_finish(scene):
    scene.configure(maxRounds="many")
    scene.writes("a.txt", "good\n")
    assert (scene.stops(), scene.outcome(), scene.host.steered) == (["attention"], "checks_failed", [])


# The deadline


def test_a_check_past_its_deadline_has_failed_and_the_agent_hears_why(scene, monkeypatch):
    async def run_check(_line, _folder, seconds, _shell):
        await asyncio.sleep(seconds)
        return None, "so far"

    monkeypatch.setattr(tools, "run_check", run_check)
    scene.configure(timeoutSeconds=4)
    scene.writes("a.txt", "")
    scene.stops()
    assert ["4 s" in text and "so far" in text for text in scene.host.steered] == [True]


@pytest.mark.parametrize(("rest", "seconds", "status"), [("wait", 0.5, None), ("exit 3", 30, 3)])
def test_a_checks_children_end_with_it(inside, rest, seconds, status):
    started = time.monotonic()
    line = f"(trap '' TERM; exec sleep 60) & echo $!; {rest}"
    ended, output = tools.run_async(tools.run_check(line, str(inside.project), seconds))
    assert ended == status
    assert time.monotonic() - started < 20
    until(lambda: not is_alive(int(output)), 5)


def test_a_check_that_reads_its_input_does_not_hang_and_can_call_us_by_name(inside):
    status, output = tools.run_async(tools.run_check("cat; opencode-tools --version", str(inside.project), 30))
    assert (status, output) == (0, f"opencode-tools {tools.__version__}\n")


# The agent's own tests


def test_with_no_check_the_agents_last_test_run_outranks_its_words(scene):
    scene.configure([])
    scene.runs("pytest -q", 1, "1 failed, 3 passed")
    scene.runs("git status")
    assert scene.stops("All tests pass.") == ["attention"]
    assert (scene.outcome(), scene.host.steered) == ("checks_failed", [])
    assert scene.messages()[0].endswith("the agent's last test run `pytest -q` failed")


def test_a_failed_test_run_is_not_forgotten_in_a_restart(scene):
    scene.configure([])
    scene.runs("pytest -q", 1, "1 failed")
    scene.restart()
    scene.stops("All tests pass.")
    assert scene.outcome() == "checks_failed"


@pytest.mark.parametrize("since", ["a run that passes", "a message", "a check that passes"])
def test_a_failed_test_run_is_overtaken(scene, since):
    scene.runs("pytest", 1, "1 failed")
    scene.configure([CHECK] if since == "a check that passes" else [])
    if since == "a message":
        scene.begin()
    elif since == "a run that passes":
        scene.runs("pytest -x", 0, "4 passed")
    else:
        scene.writes("a.txt", "good\n")
    scene.stops()
    assert scene.outcome() == "finished"


@pytest.mark.parametrize(
    ("command", "status", "output", "passed"),
    [
        ("pytest", 0, "4 passed", True),
        ("pytest", None, "", False),
        ("cd api && CI=1 uv run python -m pytest -x", 1, "", False),
        ("timeout 60 npm run test:unit", 1, "", False),
        (".venv/bin/pytest -q 2>&1 | tail -5", 0, "1 failed, 3 passed", False),
        ("pytest | tail", 0, "4 passed", True),
        ("pytest | grep FAILED", 1, "", True),
        ("go test ./... || true", 0, "--- FAIL: TestA", False),
        ("cargo test; echo done", 0, "test result: FAILED. 1 passed; 1 failed", False),
        ("cargo test; echo done", 0, "test result: ok. 2 passed; 0 failed", True),
        ("make test && git commit -m x", 2, "", False),
        ("./gradlew test", 0, "", True),
        ("npx vitest run", 1, "", False),
        ("cat tests/test_a.py", 1, "", None),
        ("grep -r pytest .", 1, "", None),
        ("test -f a.txt", 1, "", None),
        ("pip install pytest", 0, "", None),
        ("git commit -m 'make test pass'", 0, "", None),
        ("pytest --version", 0, "pytest 8.0.0", None),
        ("pytest --collect-only -q", 0, "4 tests collected", None),
    ],
)
def test_how_a_test_run_is_read(command, status, output, passed):
    run = tools.test_run_of(tools.ToolCall("c", "bash", {"command": command}, "completed", output, {"exit": status}))
    assert (run and run.passed) == passed


@pytest.mark.parametrize(
    ("command", "output"), [("pytest > log 2>&1; echo $?", "1"), ("pytest -q >/dev/null || echo broken", "broken")]
)
def test_a_run_whose_end_cannot_be_seen_is_not_said_to_have_passed(command, output):
    run = tools.test_run_of(tools.ToolCall("c", "bash", {"command": command}, "completed", output, {"exit": 0}))
    assert not (run and run.passed)


@pytest.mark.parametrize(
    ("files", "command"),
    [
        ({"Makefile": "all:\n\ntest: all\n", "pytest.ini": ""}, "make test"),
        ({"Makefile": "all:\n", "go.mod": ""}, "go test ./..."),
        ({"package.json": {"scripts": {"test": "jest"}}, "pnpm-lock.yaml": ""}, "pnpm test"),
        ({"package.json": {"scripts": {"test": 'echo "Error: no test specified" && exit 1'}}}, ""),
        ({"pyproject.toml": "[tool.pytest.ini_options]\n"}, "pytest"),
        ({}, ""),
    ],
)
def test_the_usual_test_command_of_a_project(inside, monkeypatch, files, command):
    monkeypatch.setattr(tools, "missing_program", lambda *_: "")
    for name, content in files.items():
        write(inside.project / name, content)
    assert tools.usual_check(str(inside.project)) == command


@pytest.mark.parametrize("remaining", [[], ["true"]])
def test_a_check_that_was_removed_during_the_turn_no_longer_decides(scene, capsys, remaining):
    scene.writes("a.txt", "bad\n")
    scene.stops()
    assert scene.host.steered
    scene.configure(remaining)
    scene.stops()
    assert scene.outcome() == "finished"
    assert "(no longer configured)" in scene.command(capsys, "report")


def test_a_check_that_was_removed_while_it_ran_does_not_wake_the_agent(scene, slow):
    scene.writes("a.txt", "bad\n")
    scene.stops()
    scene.configure([])
    scene.passes(120)
    assert (scene.outcome(), scene.host.steered) == ("finished", [])


def test_only_a_command_that_can_run_is_proposed(inside, monkeypatch):
    for name in ("Cargo.toml", "gradlew"):
        write(inside.project / name, "")
    monkeypatch.setenv("PATH", str(inside.project / "nothing"))
    assert tools.usual_check(str(inside.project)) == ""
    (inside.project / "gradlew").chmod(0o755)
    assert tools.usual_check(str(inside.project)) == "./gradlew test"


def test_doctor_warns_of_a_check_whose_program_is_missing(inside):
    inside.configure(checks={"commands": ["no-such-runner -q", "cd a && sh b", "A=1 sh b", "opencode-tools review"]})
    warnings = [text for status, text in tools.Doctor().check_settings() if status == "warning"]
    assert warnings == ["the check `no-such-runner -q` will fail, as no-such-runner was not found"]
