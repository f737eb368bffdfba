"""Tool loops with providers that add to the protocol, or depart from it."""

import json

import pytest
from harness.endpoint import Reviewer, ToolLoop, delta, list_models, refusal, stream, whole
from harness.model import Call, verdict

LOOK = Call("repo_glob", {"pattern": "*"})
SIGNATURE = {"google": {"thought_signature": "c2lnbmVk"}}
FIRST, SECOND = {"pattern": "a"}, {"pattern": "b"}


@pytest.fixture
def loop(inside, model, monkeypatch):
    return ToolLoop(inside, model, monkeypatch)


def call(arguments, **fields):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {"type": "function", "function": {"name": "repo_glob", "arguments": text}, **fields}


def more(arguments, **fields):
    return {"function": {"arguments": arguments}, **fields}


def calls_in_chunks(*parts):
    return stream(*(delta(tool_calls=[part]) for part in parts), delta(finish="stop"), "[DONE]")


@pytest.mark.parametrize("send", [calls_in_chunks, lambda *parts: whole(tool_calls=parts)], ids=["stream", "whole"])
def test_gemini_gets_its_thought_signature_back_on_the_call_that_had_it(loop, send):
    calls = [call(FIRST, id="one", extra_content=SIGNATURE), call(SECOND, id="two")]
    assert loop.ask(send(*calls), "Done.") == "Done."
    assert loop.sent_back()["tool_calls"] == calls


PARALLEL = {
    "no index": [call(FIRST, id="x"), call(SECOND, id="y")],
    "no index and no id": [call(FIRST, id=""), call(SECOND, id="")],
    "the same index": [call(FIRST, index=0, id="x"), call(SECOND, index=0, id="y")],
    "no index, in pieces": [
        call("", id="x"),
        more('{"pattern"'),
        more(': "a"}'),
        call("", id="y"),
        more(json.dumps(SECOND)),
    ],
    "interleaved": [
        call('{"pattern":', index=0, id="x"),
        call('{"pattern":', index=1, id="y"),
        more('"a"}', index=0),
        more('"b"}', index=1),
    ],
    "the name in every piece": [
        *(call(piece, index=0, id="x") for piece in ('{"pattern":', '"a"}', "")),
        call(SECOND, index=1, id="y"),
    ],
}


@pytest.mark.parametrize("name", PARALLEL)
def test_parallel_calls_are_kept_apart(loop, model, name):
    loop.ask(calls_in_chunks(*PARALLEL[name]), "Done.")
    ids = [each["id"] for each in loop.sent_back()["tool_calls"]]
    assert (loop.ran, len(set(ids))) == ([FIRST, SECOND], 2)
    assert [each["tool_call_id"] for each in model.requests[-1]["messages"][-2:]] == ids


def test_so_is_one_that_follows_a_call_with_no_arguments(loop):
    loop.ask(calls_in_chunks(call({}), call(SECOND)), "Done.")
    assert loop.ran == [{}, SECOND]


@pytest.mark.parametrize("pieces", [["", "Let me", " look."], [""]])
def test_deepseek_gets_its_reasoning_back_even_if_it_is_empty(loop, pieces):
    thinking = [delta(role="assistant", reasoning_content=piece) for piece in pieces]
    acting = delta("", "tool_calls", reasoning_content=None, tool_calls=[call(FIRST, index=0, id="x")])
    assert loop.ask(stream(*thinking, acting), whole(content="Done.", reasoning_content="So.")) == "Done."
    assert loop.sent_back()["reasoning_content"] == "".join(pieces)


def test_openrouter_gets_each_block_of_reasoning_back_whole(loop):
    """A signature covers its whole block, so Anthropic refuses the pieces in which that was streamed."""
    text = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}
    summary = {"type": "reasoning.summary", "index": 0}
    sealed = [{"type": "reasoning.encrypted", "data": data, "index": 0} for data in ("b25l", "dHdv")]
    pieces = [
        {**text, "text": "Let me", "signature": ""},
        {**text, "text": " look.", "signature": None},
        {**text, "signature": "c2ln"},
        {**text, "text": "Again.", "index": 1},
        {**summary, "summary": "Loo"},
        {**summary, "summary": "king"},
        *sealed,
    ]
    chunks = [delta(reasoning=piece.get("text"), reasoning_details=[piece]) for piece in pieces]
    acting = delta(finish="tool_calls", reasoning_details=[], tool_calls=[call(FIRST, index=0, id="x")])
    loop.ask(stream(*chunks, acting), "Done.")
    assert loop.sent_back()["reasoning_details"] == [
        {**text, "text": "Let me look.", "signature": "c2ln"},
        {**text, "text": "Again.", "index": 1},
        {**summary, "summary": "Looking"},
        *sealed,
    ]


def test_blocks_that_come_whole_go_back_as_they_came(loop):
    blocks = [{"type": "reasoning.text", "text": text} for text in ("One.", "Two.")]
    loop.ask(whole(reasoning_details=blocks, tool_calls=[call(FIRST, id="x")]), "Done.")
    assert loop.sent_back()["reasoning_details"] == blocks


def test_a_server_that_refuses_its_own_field_does_not_get_it_again(loop, model):
    acting = whole(reasoning="Hm.", tool_calls=[call(FIRST, id="x")])
    assert loop.ask(acting, refusal(400, "messages.2: property 'reasoning' is unsupported"), acting, "Done.") == "Done."
    assert "reasoning" not in json.dumps(model.requests[-1]["messages"])


NO_TOOLS_WHILE_REASONING = refusal(
    400,
    "Function tools with reasoning_effort are not supported for gpt-5.6 in /v1/chat/completions. "
    "To use function tools, use /v1/responses or set reasoning_effort to 'none'.",
    type="invalid_request_error",
    param="reasoning_effort",
)


@pytest.mark.parametrize("variant", ["", "high"])
def test_gpt_is_asked_as_its_refusal_says_and_that_is_remembered(loop, model, variant):
    def gpt(request):
        if request.get("reasoning_effort") != "none":
            return NO_TOOLS_WHILE_REASONING
        return "Done." if request["messages"][-1]["role"] == "tool" else LOOK

    assert [loop.ask(gpt, variant=variant) for _ in range(2)] == ["Done."] * 2
    assert [each.get("reasoning_effort", "") for each in model.requests] == [variant, *["none"] * 4]


def test_a_remedy_that_does_not_help_is_tried_once(loop, model):
    assert "Function tools" in str(loop.fails(NO_TOOLS_WHILE_REASONING))
    assert len(model.requests) == 2


@pytest.mark.parametrize(("status", "listed"), [(200, ["gpt-a", "gpt-b"]), (200, [None, 7]), (401, [])])
def test_a_model_that_the_list_omits_is_still_called(inside, model, monkeypatch, status, listed):
    asked = list_models(monkeypatch, *listed, status=status)
    reviewer = Reviewer(inside, model, monkeypatch)
    for _ in range(2):
        assert reviewer.ask(verdict(False), baseURL=model.url + "?api-version=1").rating == "unsafe"
    assert asked == ["/v1/models?api-version=1"]
