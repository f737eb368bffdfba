"""A review that is interrupted, killed, or outlasts its caller."""

import os
import signal
import threading
from contextlib import closing, suppress
from pathlib import Path

import pytest
from harness import CACHED_CLI, until
from harness.gates import BUGGY, MENDED, finding, findings
from harness.model import transcript
from harness.programs import Running, stand_in


def start_stalled(gates, *arguments):
    """A review whose two seats are waiting for their model."""
    gates.plant_bug().says.update(swe=gates.model.hang, architect=gates.model.hang)
    running = Running(gates.sandbox, [*CACHED_CLI, "review", *arguments])
    until(lambda: len(gates.model.requests) == 2, 90, running.output)
    return closing(running)


def all_ended(gates):
    return until(lambda: not gates.processes(), what=gates.processes)


def test_ctrl_c_leaves_no_process_no_session_and_no_file(hosted_gates):
    gates, temporary = hosted_gates, hosted_gates.sandbox.root / "tmp"
    temporary.mkdir()
    gates.sandbox.env["TMPDIR"] = str(temporary)
    with start_stalled(gates) as running:
        assert any("serve" in each for each in gates.processes())
        os.killpg(running.process.pid, signal.SIGINT)
        assert running.process.wait(60) == 130 and "Traceback" not in running.output()
    assert all_ended(gates) and list(temporary.glob("opencode-tools-*")) == []
    assert gates.history()[0] == [] and not (gates.project / ".git/opencode-review").exists()


def test_kill_9_leaves_no_process_and_a_review_clears_its_sessions_but_not_those_of_a_running_one(hosted_gates):
    gates = hosted_gates
    with start_stalled(gates) as running:
        gates.says.update(reviewer=findings())
        gates.review(MODEL="mock/backup")
        assert running.process.poll() is None and "FAILED" not in running.output()
        running.process.kill()
        assert all_ended(gates)
    assert bool(gates.history()[0]) == (gates.sandbox.major == 2)  # 1.x has kept them in memory
    gates.says.update(swe=findings(), architect=findings())
    gates.review()
    assert gates.stages() == ["architect", "swe"] and gates.history()[0] == []


def test_an_opencode_that_does_not_start_is_reported(gates):
    stand_in(gates.sandbox, "opencode", "print('1.19.5' if '--version' in sys.argv else 'bad configuration')")
    gates.plant_bug().sandbox.configure()
    done = gates.run("review")
    assert (done.returncode, done.stdout) == (1, "") and "did not start: bad configuration" in done.stderr


@pytest.fixture
def slow(gates):
    """The engineer answers once `gates.go` is set."""
    gates.go = threading.Event()
    gates.plant_bug().says["swe"] = lambda _: gates.go.wait(120) and findings(finding())
    yield gates
    gates.go.set()
    all_ended(gates)


def test_within_goes_on_in_the_background_and_is_paid_for_once(slow):
    command = ("review", "", "--fail-on", "high", "--within")
    for _ in range(2):
        waiting = slow.sandbox.run(*command, 0.1)
        assert (waiting.returncode, waiting.stdout) == (75, "") and "Run the same command again" in waiting.stderr
    slow.go.set()
    done = slow.sandbox.run(*command, 100)
    assert done.returncode == 4 and "F1 [high]" in done.stdout and "has changed" not in done.stderr
    assert slow.stages() == ["architect", "chair", "factcheck", "swe"]
    assert list(slow.sandbox.state.glob("jobs/*/*/out")) == []


@pytest.mark.parametrize("has_ended", [False, True])
def test_within_starts_anew_once_the_code_has_changed(slow, has_ended):
    command = ("review", "--fail-on", "high", "--within")
    slow.write("stats.py", MENDED)
    slow.says["swe"] = lambda asked: slow.go.wait(120) and findings(*[finding()] * ("max(" not in transcript(asked)))
    assert slow.sandbox.run(*command, 0).returncode == 75
    until(lambda: slow.model.requests)
    if has_ended:
        slow.go.set()
        all_ended(slow)
    slow.write("stats.py", BUGGY)
    assert "the code has changed" in slow.sandbox.run(*command, 0).stderr
    slow.go.set()
    assert slow.sandbox.run(*command, 100).returncode == 4


def test_within_does_not_pass_code_that_changed_while_it_waited(gates):
    gates.plant_bug().write("stats.py", MENDED)

    def swe(request):
        gates.write("stats.py", BUGGY)
        return findings(*[finding()] * ("max(" not in transcript(request)))

    gates.says["swe"] = swe
    assert gates.run("review", "--fail-on", "high", "--within", 100).returncode == 4


def test_two_waiters_both_get_the_result_of_one_job(slow):
    command = [*CACHED_CLI, "review", "--fail-on", "high", "--within", 100]
    with closing(Running(slow.sandbox, command)) as first, closing(Running(slow.sandbox, command)) as second:
        until(lambda: is_waiting(first) and is_waiting(second), 60)
        slow.go.set()
        assert [(each.process.wait(60), "F1 [high]" in each.output()) for each in (first, second)] == [(4, True)] * 2
    assert slow.stages() == ["architect", "chair", "factcheck", "swe"]


def is_waiting(running):
    with suppress(OSError):
        return any(each.readlink().name == "waiters" for each in Path(f"/proc/{running.process.pid}/fd").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["scope: ", "models: ", ": done in"])
def test_sigterm_is_heard_at_once_on_a_huge_diff(gates, moment):
    gates.write("big.py", "".join(f"name_{n} = compute({n})\n" for n in range(20000)))
    gates.says["swe"] = findings(*(finding(quote=f"nowhere({n})") for n in range(300)))
    gates.says["chair"] = gates.model.hang
    temporary = gates.sandbox.root / "tmp"
    temporary.mkdir()
    variables = {"TMPDIR": str(temporary), **gates.variables(DIFF_MAX=10**8)}
    with closing(Running(gates.sandbox, [*CACHED_CLI, "review"], variables)) as running:
        running.says(moment).process.terminate()
        assert running.process.wait(5) == 130 and "Traceback" not in running.output()
    assert list(temporary.iterdir()) == []


def test_ctrl_c_ends_the_background_run_too(gates):
    with start_stalled(gates, "--within", 100) as running:
        os.killpg(running.process.pid, signal.SIGINT)
        assert running.process.wait(60) == 130
    assert all_ended(gates)


def test_a_background_run_that_was_killed_starts_again(slow):
    slow.sandbox.run("review", "--within", 0)
    until(lambda: slow.model.requests)
    os.killpg(int(next(slow.sandbox.state.glob("jobs/*/*/pid")).read_text()), signal.SIGKILL)
    all_ended(slow)
    slow.go.set()
    assert "F1 [high]" in slow.sandbox.run("review", "--within", 100).stdout
