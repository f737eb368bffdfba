"""Decisions that are pure functions of a conversation's events."""

from types import SimpleNamespace

import pytest
from harness.events import ANSWERED, after, asked

import opencode_tools as tools
from opencode_tools import Event, SessionInfo


def answered(request, response, at):
    return after(request).apply(Event("replied", request.session, request.id, response, at=at))[0]


@pytest.mark.parametrize(
    ("before", "request_", "response", "at", "by"),
    [
        (None, asked("b"), "once", 1.01, "client"),
        (None, asked("b"), "once", 3, "human"),
        (None, asked("b", at=0), "once", 3, "human"),
        ("reject", asked("b"), "reject", 5.01, "cascade"),
        ("reject", asked("b"), "reject", 7, "human"),
        ("reject", asked("b", "child"), "reject", 5.01, "human"),
        ("always", asked("b", patterns=["ls -l"]), "always", 5.01, "cascade"),
        ("always", asked("b", patterns=["rm x"]), "always", 5.01, "human"),
    ],
)
def test_who_answered(before, request_, response, at, by):
    previous = answered(asked("a"), before, 5) if before else None
    assert tools.who_answered(answered(request_, response, at), previous) == by


def test_the_humans_words_include_answers_but_not_a_parents_prompt():
    question = [Event("question", "root", "q", "Which?"), Event("answered", "root", "q", "Blue")]
    said = list(after(*ANSWERED, Event("prompt", "child", text="From the agent."), *question).said)
    assert said == ["Go.", '(Answering the agent\'s question "Which?") Blue']


def test_permissions_come_before_questions_and_an_interrupt_closes_them():
    conversation = after(Event("question", "root", "a", "Which?"), asked("c"), asked("b"))
    assert [each.id for each in conversation.queue()] == ["b", "c", "a"]
    assert len(conversation.apply(Event("interrupted", "root"))) == 3


def test_markdown_becomes_spans_and_links_stay_text():
    lines = tools.markdown_lines("# Risk\n- `rm` is **bad** [x](http://e) \x1b[2J")
    assert tools.lines_text(lines) == "Risk\n• rm is bad [x](http://e) \\x1b[2J"
    assert [(span.text, span.tone) for span in lines[1] if span.bold or span.tone != "text"] == [
        ("rm", "accent"),
        ("bad", "text"),
    ]


@pytest.mark.parametrize(("kind", "closed"), [("deleted", 1), ("moved", 1), ("ended", 0)])
def test_a_subagents_requests_go_with_the_conversation(kind, closed):
    assert len(after(asked("a", "child")).apply(Event(kind, "root"))) == closed


def test_a_subagent_is_found_after_one_failed_look_up_of_its_parent():
    answers = [None, SessionInfo("root", directory=".")]

    async def session(_):
        if info := answers.pop(0):
            return info
        raise tools.HostProblem("no answer")

    conversations = tools.Conversations(SimpleNamespace(session=session, directory="."))
    child = SessionInfo("child", "root")
    assert tools.run_async(conversations.find("child", child)) is None
    assert tools.run_async(conversations.find("child", child)).id == "root"


@pytest.mark.parametrize("is_backlog", [False, True])
def test_the_steps_that_are_copied_into_a_fork_start_no_run(is_backlog):
    conversation = after()
    conversation.apply(Event("stepped", "root", text="stop"), is_backlog)
    assert conversation.status() == ("finished", "finished")
    assert conversation.root.missed_start == is_backlog


def test_a_run_whose_start_we_missed_keeps_its_answer():
    conversation = after()
    for event in (Event("stepped", "root", text="stop"), Event("started", "root"), Event("ended", "root")):
        conversation.apply(event, is_backlog=True)
    assert (conversation.root.runs, conversation.ending) == (1, tools.Stopped("finished"))


def test_a_prompt_that_fails_before_its_run_shows_as_an_error_until_the_next_run():
    conversation = after(*ANSWERED, Event("ended", "root"), Event("failed", "root", text="No such agent"))
    assert conversation.status() == ("error", "error: No such agent")
    for event in (*ANSWERED, Event("ended", "root")):
        conversation.apply(event)
    assert conversation.status() == ("finished", "finished")
