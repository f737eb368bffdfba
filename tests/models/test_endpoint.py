"""The reviewer's call to an OpenAI-compatible endpoint, well behaved and not."""

import email.utils
import threading
import time

import pytest
from harness import until
from harness.endpoint import KEY, Reviewer, body, delta, events, stream, whole
from harness.model import USAGE, Call, Failure, Raw, ScriptedModel, transcript, verdict
from harness.sandbox import write

import opencode_tools as tools

SAFE, UNSAFE = verdict(True), verdict(False)


@pytest.fixture
def reviewer(inside, model, monkeypatch):
    return Reviewer(inside, model, monkeypatch)


@pytest.fixture
def other():
    """A second server, which must hear nothing unless the test says so."""
    server = ScriptedModel()
    server.answers["judge"] = SAFE
    yield server
    server.close()


def test_the_request_is_plain_enough_for_a_strict_server(reviewer, model):
    assert reviewer.ask(UNSAFE)[:3] == ("unsafe", "model", "Scripted verdict.")
    [request] = model.requests
    assert {key for key in request if key[0] != "_"} == {"model", "messages", "max_tokens"}
    assert (request["max_tokens"], request["_headers"]["Authorization"]) == (2048, f"Bearer {KEY}")
    assert request["_headers"]["User-Agent"].startswith("opencode-tools/")
    assert reviewer.chat.usage == (10000, 20, None)


@pytest.mark.parametrize(("ending", "query"), [("/", ""), ("/chat/completions", ""), ("?version=1", "?version=1")])
def test_the_address_as_people_write_it(reviewer, model, ending, query):
    reviewer.ask(SAFE, baseURL=model.url + ending)
    assert model.requests[0]["_path"] == "/v1/chat/completions" + query


def test_the_key_comes_from_its_variable(reviewer, model, monkeypatch):
    assert "not set" in str(reviewer.fails(SAFE, apiKey="", apiKeyEnv="MY_KEY"))
    assert "line break" in str(reviewer.fails(SAFE, apiKey="a\nb"))
    monkeypatch.setenv("MY_KEY", "from-variable\n")
    reviewer.ask(SAFE, apiKey="", apiKeyEnv="MY_KEY")
    reviewer.ask(SAFE, apiKey="")
    assert [each["_headers"].get("Authorization") for each in model.requests] == ["Bearer from-variable", None]


def test_a_stream_shows_a_provisional_rating_before_it_ends(reviewer):
    def in_two_parts(handler):
        handler.send(200, ": waiting\n\n" + events(delta(SAFE[:28])), "text/event-stream")
        until(lambda: reviewer.previews)
        handler.wfile.write(events(delta(SAFE[28:], "stop"), {"usage": {**USAGE, "cost": 0.5}}, "[DONE]").encode())

    assert reviewer.ask(Raw(in_two_parts), stream=True).rating == "safe"
    assert tools.provisional(reviewer.previews[0])[:3] == ("safe", "model", "Scri")
    assert reviewer.chat.usage == (10000, 20, 0.5)


@pytest.mark.parametrize(
    "reply",
    [
        whole(content=UNSAFE, reasoning_content=SAFE),
        whole(content=[{"type": "thinking", "text": SAFE}, {"type": "text", "text": UNSAFE}]),
        whole(content=UNSAFE, usage={"prompt_tokens": "many", "completion_tokens": 1e99, "cost": float("nan")}),
        stream(delta(reasoning=SAFE), delta(SAFE), delta("</th"), delta("ink>" + UNSAFE, "stop")),
        stream({"choices": []}, "", delta(UNSAFE), {"choices": None, "usage": None}, "[DONE]"),
    ],
)
def test_the_shapes_that_servers_give_an_answer(reviewer, reply):
    assert reviewer.ask(reply).rating == "unsafe"
    assert reviewer.chat.retries == 0
    assert reviewer.chat.usage in [(0, 0, None), (10000, 20, None)]


@pytest.mark.parametrize(
    ("refused", "left"),
    [
        (["max_tokens"], {"max_completion_tokens", "stream", "stream_options"}),
        (["stream_options"], {"max_tokens", "stream"}),
        (["max_tokens", "max_completion_tokens", "stream"], set()),
    ],
)
def test_a_refused_field_is_replaced_or_dropped_and_that_is_remembered(reviewer, model, refused, left):
    def strict(request):
        return next((Failure(400, f"Unsupported parameter: '{each}'") for each in refused if each in request), SAFE)

    assert [reviewer.ask(strict, stream=True).rating for _ in range(2)] == ["safe", "safe"]
    assert {key for key in model.requests[-1] if key[0] != "_"} == {"model", "messages", *left}
    assert len(model.requests) == len(refused) + 2


@pytest.mark.parametrize(
    "malformed", ["Safe!", "", '{"safe": "true", "desc": "x"}', '{"safe": true}', whole(reasoning_content=SAFE)]
)
def test_a_malformed_answer_is_corrected_format_retries_times(reviewer, model, malformed):
    assert reviewer.ask(malformed, UNSAFE).rating == "unsafe"
    assert "could not be used" in model.requests[1]["messages"][-1]["content"]
    assert all(each["content"] for each in model.requests[1]["messages"])
    assert (reviewer.chat.retries, reviewer.chat.usage.input, reviewer.previews) == (1, 20000, [""])
    for retries in (0, 3):
        model.requests.clear()
        assert reviewer.fails(malformed, formatRetries=retries).kind == "format"
        assert len(model.requests) == retries + 1


@pytest.mark.parametrize(
    "fault",
    [
        *map(Failure, (408, 500, 502, 504, 529)),
        Failure(503, "The load balancer has no upstream"),
        Raw(lambda handler: None),
        Raw(lambda handler: handler.wfile.write(b"\x00\xffnot http\r\n")),
        body("{", **{"Content-Length": "99"}),
        whole("length", content=SAFE),
        whole("length", content=""),
        stream(delta(SAFE)),
    ],
)
def test_a_passing_fault_or_a_truncated_answer_gets_the_same_request_twice_more(reviewer, model, fault):
    assert reviewer.ask(fault, fault, UNSAFE, formatRetries=0).rating == "unsafe"
    assert model.requests[0] == model.requests[2]
    assert reviewer.fails(fault).kind in ("transient", "truncated")
    assert len(model.requests) == 6


@pytest.mark.parametrize(("header", "low", "high"), [("7", 7, 7), (None, 100, 120), ("soon", 0.1, 1), ("-5", 0.1, 1)])
def test_retry_after_is_honoured(reviewer, header, low, high):
    headers = {"Retry-After": header or email.utils.formatdate(time.time() + 120, usegmt=True)}
    reviewer.ask(Failure(429, headers=headers), SAFE, timeoutMs=600000)
    assert low <= reviewer.waits[0] <= high


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (Failure(429, "slow down", {"Retry-After": "3600"}), "429: slow down"),
        (Failure(429, "You exceeded your current quota"), "quota"),
        (Failure(401, f"Wrong key {KEY}."), "401: Wrong key [REDACTED]. Check apiKey"),
        (Failure(400, "max_tokens is too large"), "too large"),
        (body("<html>\x1b[2J", 404, "text/html"), "404: <html>\\x1b[2J"),
        (stream(delta(SAFE), {"error": {"message": f"bad {KEY}", "code": 400}}, "[DONE]"), "bad [REDACTED]"),
        (whole("content_filter", content=SAFE), "refused"),
        (whole(refusal="I cannot."), "I cannot"),
        (Call("approve", {}), "called a tool"),
        *((body(each), "not a chat completion") for each in ["<html>", "", "[1]", "[" * 10**5, '{"choices": [1]}']),
        (whole(content=[{"type": "text"}]), "not a chat completion"),
        (stream(delta(SAFE), "{garbage"), "not a chat completion"),
    ],
)
def test_a_lasting_fault_is_named_and_not_tried_again(reviewer, model, reply, message):
    assert message in str(reviewer.fails(reply))
    assert len(model.requests) == 1


def endless(opening, piece, pause):
    """A reply that goes on until the client hangs up, and the event that says it has."""
    hung_up = threading.Event()

    def reply(handler):
        try:
            handler.wfile.write(opening)
            while not handler.server.model.release.wait(pause):
                handler.wfile.write(piece)
        finally:
            hung_up.set()

    return Raw(reply), hung_up


STREAM_HEAD = b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"


def no_exchange_is_left():
    return not any(getattr(getattr(each, "_target", None), "__name__", "") == "pump" for each in threading.enumerate())


def test_an_endpoint_that_stalls_meets_the_deadline(reviewer, model):
    assert "no answer within 0.2 s" in str(reviewer.fails(model.hang, timeoutMs=200))
    until(no_exchange_is_left)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("opening", "piece"),
    [
        (b"HTTP/1.0 200 OK\r\nX-Slow: ", b"x"),
        (b"HTTP/1.0 200 OK\r\n\r\n", b" "),
        (b"HTTP/1.0 500 Oops\r\n\r\n", b" "),
        (STREAM_HEAD + events(delta(SAFE)).encode(), b": keep-alive\n\n"),
    ],
)
def test_an_endpoint_that_trickles_meets_the_deadline_and_is_hung_up_on(reviewer, opening, piece):
    reply, hung_up = endless(opening, piece, 0.01)
    assert reviewer.fails(reply, timeoutMs=500).kind == "timeout"
    until(hung_up.is_set)


@pytest.mark.parametrize(
    ("opening", "piece"),
    [(b"HTTP/1.0 200 OK\r\n\r\n", b" "), (STREAM_HEAD, b"x"), (STREAM_HEAD, events(delta("x" * 999)).encode())],
    ids=["body", "line", "events"],
)
def test_an_endpoint_that_floods_is_cut_off(reviewer, opening, piece):
    reply, hung_up = endless(opening, piece * (500_000 // len(piece)), 0)
    assert "larger than" in str(reviewer.fails(reply))
    until(hung_up.is_set)
    until(no_exchange_is_left)


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_a_key_never_follows_a_redirect_to_another_server(reviewer, other, status):
    problem = reviewer.fails(Failure(status, headers={"Location": other.url + "/chat/completions"}))
    assert f"redirects to {other.url}" in str(problem)
    assert other.requests == []


def test_a_redirect_on_the_same_server_is_followed_but_not_for_ever(reviewer, model):
    moved = Failure(307, headers={"Location": "/v2/chat"})
    assert reviewer.ask(moved, SAFE).rating == "safe"
    assert model.requests[1]["_path"] == "/v2/chat"
    assert "in a circle" in str(reviewer.fails(moved))
    assert "redirects to" in str(reviewer.fails(Failure(307, headers={"Location": "http://["})))


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "127.1"])
def test_loopback_never_goes_through_a_proxy(reviewer, model, other, monkeypatch, host):
    monkeypatch.setenv("http_proxy", other.url.removesuffix("/v1"))
    assert reviewer.ask(UNSAFE, baseURL=model.url.replace("127.0.0.1", host)).rating == "unsafe"
    assert other.requests == []


def test_any_other_address_does(reviewer, model, other, monkeypatch):
    monkeypatch.setenv("http_proxy", other.url.removesuffix("/v1"))
    monkeypatch.setattr(tools, "is_loopback", lambda _url: False)
    assert reviewer.ask(UNSAFE).rating == "safe"
    assert other.requests[0]["_path"] == model.url + "/chat/completions"


def test_which_addresses_are_loopback():
    local = ["[::1]:8080", "[::ffff:127.0.0.1]", "LOCALHOST.", "app.localhost", "127.8.9.1", "0.0.0.0"]
    remote = ["localhost.example.com", "127.0.0.1.example.com", "192.0.2.1"]
    assert [host for host in local + remote if tools.is_loopback(f"http://{host}/v1")] == local


@pytest.mark.parametrize(
    ("options", "careful"),
    [({}, False), ({"autoApprove": True}, True), ({"autoApprove": True, "extraCareful": False}, False)],
)
def test_the_model_is_told_when_nobody_checks_its_answer(reviewer, model, options, careful):
    reviewer.ask(SAFE, **options)
    assert (tools.prompt("permission-careful") in transcript(model.requests[0])) == careful


def test_instructions_replace_only_the_prompts_that_they_hold(reviewer, model, inside):
    assert "not a folder" in str(reviewer.fails(SAFE, instructions="prompts"))
    write(inside.config / "prompts/permission.md", "\ufeffMy own\r\nrules.")
    reviewer.ask(SAFE, instructions="prompts")
    system, question = (each["content"] for each in model.requests[0]["messages"])
    assert (system, "command:\ndeploy" in question) == ("My own\nrules.", True)
    for template, cause in (("Safe?", "lacks {{evidence}}"), ("{{evidence}} {{typo}}", "unknown placeholder {{typo}}")):
        write(inside.config / "prompts/permission-request.md", template)
        assert cause in str(reviewer.fails(SAFE, instructions="prompts"))
