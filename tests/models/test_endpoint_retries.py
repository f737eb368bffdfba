"""Which refusals of an endpoint are waited out, for how long, and what is then repeated."""

import re
import time

import pytest
from harness.endpoint import ToolLoop, body, delta, refusal, stream
from harness.gates import findings
from harness.model import Call, Failure, in_turn

import opencode_tools as tools

LOOK = Call("repo_glob", {"pattern": "*"})
PER_MINUTE = (
    "Rate limit reached for gpt on tokens per min (TPM). Please try again in {}. Visit https://a.example/billing"
)
SPENT = "You exceeded your current quota, please check your plan and billing details."


@pytest.fixture
def loop(inside, model, monkeypatch):
    return ToolLoop(inside, model, monkeypatch)


def gemini(message, *quotas):
    """Gemini words every limit as a spent quota, names the one that was hit in the details, and sends a list."""
    details = [{"@type": "google.rpc.Help"}, {"violations": [{"quotaId": each} for each in quotas]}]
    return body([{"error": {"code": 429, "message": message, "status": "RESOURCE_EXHAUSTED", "details": details}}], 429)


ORDINARY = {
    "openai": (refusal(429, PER_MINUTE.format("1s"), code="rate_limit_exceeded", type="tokens"), 1),
    "groq": (refusal(429, PER_MINUTE.format("1m3.5s"), code="rate_limit_exceeded"), 63.5),
    "milliseconds": (refusal(429, PER_MINUTE.format("820ms")), 0.82),
    "azure": (
        refusal(429, "Exceeded token rate limit. Please retry after 6 seconds. Raise your quota.", code="429"),
        6,
    ),
    "header before wording": (refusal(429, SPENT + " Try again in 9s.", {"Retry-After": "2"}), 2),
    "header in milliseconds": (refusal(429, "Slow", {"Retry-After": "2", "retry-after-ms": "1500"}), 1.5),
    "senseless header": (refusal(429, "Slow", {"retry-after-ms": "nan"}), 0.25),
    "code before wording": (refusal(429, SPENT, type="rate_limit_error"), 0.25),
    "code at the top": (body({"object": "error", "message": "Over quota", "type": "rate_limited"}, 429), 0.25),
    "gemini": (gemini(SPENT + " Please retry in 11.5s.", "GenerateRequestsPerMinutePerProject-FreeTier"), 11.5),
    "vertex": (gemini("Resource has been exhausted (e.g. check quota)."), 0.25),
    "no words": (body("", 429), 0.25),
    "in a stream": (stream({"error": {"code": 429, "message": "Provider returned error"}}), 0.25),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_rate_limit_is_waited_out(loop, name):
    reply, seconds = ORDINARY[name]
    assert loop.ask(reply, reply, reply, "Done.") == "Done."
    assert loop.waits[0] == pytest.approx(seconds)


QUOTAS = {
    "openai": refusal(429, SPENT, code="insufficient_quota"),
    "code before wording": refusal(429, PER_MINUTE.format("1s"), {"Retry-After": "1"}, code="insufficient_quota"),
    "status before wording": refusal(402, PER_MINUTE.format("1s")),
    "anthropic": refusal(400, "Your credit balance is too low.", type="invalid_request_error"),
    "gemini for a day": gemini(SPENT + " Please retry in 11.5s.", "GenerateRequestsPerDayPerProject-FreeTier"),
    "gemini with only a link": gemini(SPENT + " Head to: https://a.example/docs/rate-limits."),
    "openrouter for a day": refusal(429, "Rate limit exceeded: free-models-per-day", code=429),
    "in a stream": stream(delta("Hm"), {"error": {"code": 402, "message": "No more"}}),
}


@pytest.mark.parametrize("name", QUOTAS)
def test_a_spent_quota_is_not(loop, model, name):
    assert loop.fails(QUOTAS[name], "Done.").kind == "quota"
    assert len(model.requests) == 1


@pytest.mark.parametrize(
    "reply",
    [
        refusal(401, "You have insufficient permissions for this operation.", code="insufficient_permissions"),
        refusal(413, "Request too large. Upgrade at https://a.example/settings/billing", code="rate_limit_exceeded"),
        refusal(404, "The load balancer has no such route"),
        stream({"error": {"type": "invalid_request_error", "message": "No."}}),
    ],
)
def test_another_lasting_refusal_is_not_taken_for_a_quota_which_would_stop_every_stage(loop, model, reply):
    assert loop.fails(reply, "Done.").kind == "provider"
    assert len(model.requests) == 1


@pytest.mark.parametrize(
    ("reply", "seconds", "kind"),
    [
        (refusal(429, "Slow down", {"Retry-After": "90"}), 90, "busy"),
        (refusal(503, "Down for repair", {"Retry-After": "90"}), 90, "transient"),
        (refusal(429, "Rate limit reached on tokens per day (TPD). Please try again in 2h5m3s."), 7503, "quota"),
        (refusal(429, "No more today", {"Retry-After": "7200"}, type="usage_limit_reached"), 7200, "quota"),
    ],
)
def test_a_wait_beyond_the_deadline_fails_at_once_and_says_when_to_try_again(loop, reply, seconds, kind):
    problem = loop.fails(reply, seconds=60)
    stated = re.search(r"try again .*after (\d{4}-[\d-]+ [\d:]+)", str(problem), re.I)[1]
    assert time.mktime(time.strptime(stated, "%Y-%m-%d %H:%M:%S")) == pytest.approx(time.time() + seconds, abs=30)
    assert (problem.kind, loop.waits) == (kind, [])


def test_a_rate_limit_that_never_lifts_is_given_up_after_growing_waits(loop):
    assert loop.fails(Failure(429)).kind == "busy"
    assert len(loop.waits) == tools.RATE_LIMIT_RETRIES and loop.waits == sorted(loop.waits)
    assert loop.waits[-1] == tools.LONGEST_BACKOFF_SECONDS


def test_waiting_out_a_rate_limit_does_not_use_up_the_retries_for_a_fault(loop):
    assert loop.ask(*[Failure(429)] * 3, Failure(529), Failure(529), "Done.") == "Done."


BROKEN_LOOK = delta("Half", tool_calls=[{"index": 0, "id": "a", "function": {"name": "repo_glob", "arguments": "{"}}])
FAULTS = {
    "529": refusal(529, "Overloaded", type="overloaded_error"),
    "anthropic's stream": stream(BROKEN_LOOK, {"error": {"type": "overloaded_error", "message": "Overloaded"}}),
    "openrouter's stream": stream(BROKEN_LOOK, {**delta("", "error"), "error": {"code": 502, "message": "Gone"}}),
    "a bare error": stream(BROKEN_LOOK, {"error": "Something broke"}, "[DONE]"),
    "deepseek's stream": stream(BROKEN_LOOK, delta("", "insufficient_system_resource"), "[DONE]"),
    "a whole answer": refusal(200, "Upstream failed", code=500),
}


@pytest.mark.parametrize("name", FAULTS)
def test_each_call_of_a_loop_has_its_own_retries_and_only_that_call_is_repeated(loop, model, name):
    twice = [FAULTS[name]] * 2
    assert loop.ask(*twice, LOOK, *twice, LOOK, *twice, "Done.") == "Done."
    assert [len(each["messages"]) for each in model.requests] == [2, 2, 2, 4, 4, 4, 6, 6, 6]
    assert (loop.ran, loop.chat.retries, loop.chat.usage.input) == ([LOOK.arguments] * 2, 6, 30000)
    assert loop.fails(FAULTS[name]).kind == "transient"


def test_a_review_outlasts_an_ordinary_rate_limit(gates):
    limited = refusal(429, PER_MINUTE.format("1ms"), code="rate_limit_exceeded")
    gates.plant_bug().says["architect"] = in_turn(limited, findings())
    report = gates.review()
    assert (report["degraded"], len(report["findings"]), len(gates.requests("architect"))) == (False, 1, 2)
