"""What a failing provider does to a review that goes through OpenCode, on both real binaries."""

import json
import threading

import pytest
from harness.gates import finding, findings, tool_results
from harness.model import Call, Failure, Raw, in_turn
from harness.sandbox import write

RATE_LIMIT = Failure(429, "Rate limit reached for requests. Please try again in 1s.", {"retry-after-ms": "20"})
READ = Call("repo_read", {"path": "stats.py", "limit": 1})


@pytest.fixture
def gates(hosted_gates):
    return hosted_gates.plant_bug()


def error_in_a_stream(handler):
    chunks = [{"choices": [{"index": 0, "delta": {"content": "{"}}]}, {"error": {"message": "It broke", "code": 502}}]
    handler.send(200, "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks), "text/event-stream")


def test_rate_limits_at_different_steps_and_an_error_inside_a_stream_are_retried_and_no_paid_step_is_repeated(gates):
    overloaded = Failure(529, "Overloaded", {"retry-after-ms": "20"})
    steps = (RATE_LIMIT, READ, RATE_LIMIT, overloaded, READ, overloaded, overloaded, READ, RATE_LIMIT)
    gates.says["swe"] = in_turn(*steps, findings(finding()))
    # 2.x matches a result to its call by the id alone, also across sessions that run at once.
    gates.says["architect"] = in_turn(READ.with_id("other"), Raw(error_in_a_stream), findings())
    report = gates.review(FACTCHECK=0)
    assert len(report["findings"]) == 1 and report["failures"] == []
    assert [len(tool_results(each)) for each in gates.requests("swe")] == [0, 0, 1, 1, 1, 2, 2, 2, 3, 3]
    assert [len(tool_results(each)) for each in gates.requests("architect")] == [0, 1, 1]


def test_a_wait_that_outlasts_the_deadline_fails_at_once_and_says_when(gates):
    gates.says["swe"] = Failure(429, "Rate limit reached for requests.", {"retry-after": "600"})
    done = gates.run("review", TIMEOUT=100)
    assert done.returncode != 0 and "try again in 10" in done.stdout + done.stderr
    assert len(gates.requests("swe")) == 1


def test_a_review_that_the_model_did_not_read_is_no_review(gates):
    gates.write("table.py", "".join(f"value_{number} = compute({number}, 'row')\n" for number in range(1000)))
    gates.model.tokens_read = 2048
    is_over = threading.Event()
    gates.says["swe"] = in_turn(READ, Raw(lambda _handler: is_over.wait()))  # so the first step alone must show it
    try:
        done = gates.run("review")
    finally:
        is_over.set()
    assert done.returncode == 3 and "read only 2,048 tokens" in done.stdout + done.stderr


@pytest.mark.usefixtures("first_run")
@pytest.mark.only_on(2)
def test_a_403_of_the_keyless_tier_is_explained(gates):
    config = json.loads((gates.sandbox.config / "opencode.json").read_text())
    at_the_scripted_model = {"opencode": config["provider"]["mock"]}
    config.update(provider=at_the_scripted_model, enabled_providers=["opencode"], model="opencode/agent")
    write(gates.sandbox.config / "opencode.json", config)
    gates.says.update(swe=Failure(403, "Forbidden"), architect=Failure(403, "Forbidden"))
    done = gates.run("review")
    assert done.returncode == 3 and "without a shell tool" in done.stdout + done.stderr


def test_a_provider_that_is_not_running_gets_two_retries_and_a_remedy(gates):
    gates.model.close()
    done = gates.run("review")
    assert done.returncode == 3 and "Check that the provider mock is running" in done.stdout
