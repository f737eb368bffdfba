"""A model that did not read the request has not answered it, and a known context is not overfilled."""

import pytest
from harness.endpoint import Reviewer, ToolLoop, list_models, whole
from harness.gates import MENDED
from harness.model import Call, transcript, verdict
from harness.sandbox import write

import opencode_tools as tools

SAFE = verdict(True)
CODE = "".join(f"value_{n} = compute(value_{n - 1}, 'step {n}')\n" for n in range(1, 1500))  # about 70 KB
CONTEXT = 16384
ROOM = CONTEXT * tools.BYTES_IN_A_TOKEN


@pytest.fixture
def loop(inside, model, monkeypatch):
    return ToolLoop(inside, model, monkeypatch)


@pytest.fixture
def reviewer(inside, model, monkeypatch):
    return Reviewer(inside, model, monkeypatch)


def largest_request(model):
    return max(len(transcript(each)) for each in model.requests)


def test_an_answer_to_a_cut_request_is_not_taken_nor_asked_for_again(loop, model):
    model.tokens_read = 4096
    problem = loop.fails(Call("repo_glob", {"pattern": "*"}), question=CODE)
    assert (problem.kind, len(model.requests), loop.ran) == ("unread", 1, [])
    assert "read only 4,096 tokens" in problem.cause and "OLLAMA_CONTEXT_LENGTH" in problem.remedy


def test_the_results_of_tools_count_as_sent(loop, model):
    async def long_result(_name, _arguments):
        return CODE

    model.tokens_read, loop.run_tool = 4096, long_result
    assert loop.fails(Call("repo_glob", {"pattern": "*"}), "Done.").kind == "unread"


@pytest.mark.parametrize(
    "usage",
    [
        None,
        {"prompt_tokens": 0, "completion_tokens": 0},
        {"completion_tokens": 5},
        {"prompt_tokens": 9000},
        {"prompt_tokens": 17000, "prompt_tokens_details": {"cached_tokens": 16900}},
        {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 16900}},
        {"prompt_tokens": 100, "cache_read_input_tokens": 4000, "cache_creation_input_tokens": 6000},
    ],
    ids=str,
)
def test_cached_tokens_were_read_and_no_count_proves_nothing(loop, usage):
    assert loop.ask(whole(content="Done.", usage=usage), question=CODE) == "Done."


def test_cached_tokens_are_not_counted_twice(loop):
    usage = {"prompt_tokens": 4096, "prompt_tokens_details": {"cached_tokens": 4000}}
    assert "only 4,096 tokens" in str(loop.fails(whole(content="Done.", usage=usage), question=CODE))


def test_text_that_takes_few_tokens_is_not_taken_for_a_cut(loop, model):
    model.tokens_read = 1500
    assert loop.ask("Done.", question=("=" * 80 + "\n" + " " * 60 + "x\n") * 500) == "Done."


def test_the_reviewer_has_no_verdict_from_a_cut_request(reviewer, model, inside):
    model.tokens_read = 4096
    write(inside.project / "job.py", CODE[:50000])
    assert reviewer.fails(SAFE, command="python3 job.py").kind == "unread"


def test_neither_gate_passes_on_a_cut_request(gates, model):
    gates.plant_bug().review()
    gates.write("stats.py", MENDED + CODE)
    model.tokens_read = 4096
    verified, reviewed = gates.verify(status=3), gates.review(status=3)
    assert [each["verdict"] for each in verified["verdicts"]] != ["fixed"]
    for report in (verified, reviewed):
        assert report["degraded"] and "OLLAMA_CONTEXT_LENGTH" in report["failures"][0]


@pytest.mark.parametrize(
    "listed", [{"context_length": 8192}, {"max_model_len": 8192}, {"context_window": 8192}, {"meta": {"n_ctx": 8192}}]
)
def test_evidence_fits_a_listed_context_and_what_is_left_out_goes_to_the_person(
    reviewer, model, inside, monkeypatch, listed
):
    list_models(monkeypatch, {"id": "judge", **listed}, {"id": "other", "context_length": 10**6})
    write(inside.project / "job.py", CODE[:50000])
    reviewer.ask(SAFE, command="python3 job.py")
    assert largest_request(model) < 8192 * tools.BYTES_IN_A_TOKEN
    assert reviewer.evidence.referral and "job.py" in reviewer.evidence.omitted[0]


def test_a_request_that_alone_overfills_the_context_blames_the_context(reviewer, monkeypatch):
    list_models(monkeypatch, {"id": "judge", "context_length": 4096})
    assert "the model's context" in str(reviewer.fails(SAFE, command="deploy " + "word " * 4000))


def test_the_gates_fit_the_smallest_context_and_review_still_shows_every_line(gates, model, monkeypatch):
    list_models(monkeypatch, {"id": "seat", "context_length": 10**6}, {"id": "chair", "context_length": CONTEXT})
    gates.configure(seats=["swe"], chairModel="chair", verifyModel="chair")
    gates.plant_bug().write("long.py", CODE)
    gates.review()
    shown = {line.partition(": ")[2] for line in gates.shown().splitlines()}  # each follows its number
    assert largest_request(model) < ROOM and all("+" + line in shown for line in CODE.splitlines())
    gates.write("long.py", CODE.upper())
    notes = gates.verify()["notes"]
    assert largest_request(model) < ROOM and "the model's context" in "".join(notes)
