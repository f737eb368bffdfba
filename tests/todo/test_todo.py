"""When the reminder stays silent, and what it says."""

from types import SimpleNamespace

import pytest
from harness.events import ANSWERED, ENDED, after, asked

import opencode_tools as tools
from opencode_tools import Event, Rule, Ruleset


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
    assert bool(tools.asks_the_user(text)) == asks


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


def test_switching_the_reminder_off_releases_a_hold_whose_task_has_not_started(inside):
    conversation = after(*ANSWERED, ENDED)
    project = SimpleNamespace(host=None, tasks=tools.Tasks(), changed=id, notices=SimpleNamespace(toast=id))

    async def switch_off():
        reminder = tools.TodoReminder(project)
        reminder.on_event(conversation, ENDED)
        assert conversation.holds == {"todo"}
        await reminder.on_control(conversation, "todo-disable", "", "")

    tools.run_async(switch_off())
    assert not conversation.holds
