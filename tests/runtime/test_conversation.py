"""Decisions that are pure functions of a conversation's events."""

import asyncio
from types import SimpleNamespace

import pytest

import opencode_tools as tools
from opencode_tools import Event, Request, Rule, Ruleset, SessionInfo

ANSWERED = [Event("prompt", "root", text="Go."), Event("started", "root"), Event("stepped", "root", text="stop")]
ENDED = Event("ended", "root")


def asked(name, session="root", at=1.0, patterns=("ls",)):
    return Event("asked", session, name, request=Request(name, session, "bash", patterns, ["ls *"]), at=at)


def after(*events):
    conversation = tools.Conversation(SessionInfo("root", agent="build"))
    conversation.sessions["child"] = tools.Session(SessionInfo("child", "root"))
    for event in events:
        conversation.apply(event)
    return conversation


@pytest.mark.parametrize(
    ("events", "reason"),
    [
        ([ENDED], ""),
        ([], "the agent is working"),
        ([Event("interrupted", "root"), ENDED], "you interrupted it"),
        ([asked("a"), Event("replied", "root", "a", "reject"), ENDED], "you rejected a permission"),
        ([Event("replied", "child", "a", "reject"), ENDED, Event("started", "root"), ENDED], "you rejected"),
        ([Event("interrupted", "root"), ENDED, *ANSWERED, ENDED], ""),
        ([Event("interrupted", "root"), ENDED, Event("prompt", "child", text="From the agent.")], "you interrupted"),
        ([Event("failed", "root", text="boom"), ENDED], "error"),
        ([ENDED, asked("a", "child")], "pending"),
        ([ENDED, Event("question", "child", "q", "Which?")], "pending"),
        ([Event("compacting", "root", flag=True)], "compacted"),
        ([Event("retrying", "root")], "retrying"),
        ([Event("started", "child"), ENDED], "a subagent is working"),
        ([Event("started", "child"), ENDED, Event("ended", "child")], ""),
        ([Event("goal", "root", flag=True), ENDED], "/goal"),
        ([Event("goal", "root", flag=True), Event("goal", "root"), ENDED], ""),
    ],
)
def test_why_the_reminder_stays_silent(events, reason):
    found = tools.reason_for_silence(after(*ANSWERED, *events))
    assert reason in found
    assert bool(found) == bool(reason)


@pytest.mark.parametrize(
    ("text", "asks"),
    [
        ("Done with step one. Shall I go on?", True),
        ("**Which do you prefer?**", True),
        ("Which database should it use?\n\n1. SQLite\n2. Postgres", True),
        ("Do you want tests too? I can add them.", True),
        ("Please confirm the path.", True),
        ("BLOCKED: no credentials.\n\nEverything else is done.", True),
        ("続けますか？", True),
        ("Why did it fail? The path was wrong.\n\nI fixed it.", False),
        ("I changed it to:\n```js\nconst a = b?\n```", False),
        ("Step one is done. Let me know if you need anything else.", False),
        ("Changes:\n\n- blocked users are filtered\n- tests pass", False),
        ("", False),
    ],
)
def test_last_words_that_ask_the_user(text, asks):
    assert tools.asks_the_user(text) == asks


@pytest.mark.parametrize(
    ("rules", "edits"),
    [
        ([("edit", "*", "ask")], True),
        ([("*", "*", "deny")], False),
        ([("edit", "*", "deny"), ("edit", "src/*", "allow")], True),
        ([("edit", "*", "deny"), ("edit", ".opencode/plans/*.md", "allow")], False),
    ],
)
def test_who_may_edit(rules, edits):
    assert tools.may_edit("custom", Ruleset(Rule(*each) for each in rules)) == edits


def test_placeholders():
    todos = [tools.Todo("a", status) for status in ("completed", "cancelled", "pending", "in_progress", "other")]
    assert tools.reminder_text("{completed}/{total} {pending} {remaining} {x}", todos, todos[2:4]) == "2/5 2 2 {x}"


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


@pytest.mark.parametrize("version", ["1.17.9", "3.0.0", "0.15.2", "local"])
def test_an_unknown_major_is_refused_in_a_line(version):
    with pytest.raises(tools.Problem, match=r"^OpenCode [^\n]* is not supported[^\n]*$"):
        tools.host_class(version)


def test_a_doom_loop_goes_to_the_human(inside):
    class Project:
        host = None

    conversation = after(Event("asked", "root", "a", request=Request("a", "root", "doom_loop", ["bash"]), at=1))

    async def arrive():
        tools.Reviewer(Project()).on_event(conversation, Event("asked", "root", "a"))

    tools.run_async(arrive())
    assert (conversation.status()[0], conversation.states) == ("blocked", {})


@pytest.mark.parametrize(("kind", "closed"), [("deleted", 1), ("moved", 1), ("ended", 0)])
def test_a_subagents_requests_go_with_the_conversation(kind, closed):
    assert len(after(asked("a", "child")).apply(Event(kind, "root"))) == closed


def test_a_secret_in_a_question_is_redacted_before_the_question_is_cut():
    assert "ghp_" not in tools.answer_to_question("word " * 56 + "ghp_" + "a1B2" * 9, "Yes")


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


def test_switching_the_reminder_off_releases_a_hold_whose_task_has_not_started(inside):
    conversation = after(*ANSWERED, ENDED)
    project = SimpleNamespace(host=None, spawn=asyncio.ensure_future, changed=id, toast=id)

    async def switch_off():
        reminder = tools.TodoReminder(project)
        reminder.on_event(conversation, ENDED)
        assert conversation.holds == {"todo"}
        await reminder.on_action(conversation, "todo-disable", "", "")

    tools.run_async(switch_off())
    assert not conversation.holds
