"""No plugin can answer a question on 2.x, so each way of running it has its own route. `serve --port` is elsewhere."""

import json
from contextlib import closing

import pytest
from conftest import need
from harness import CACHED_CLI
from harness.live import Live
from harness.model import Call
from harness.terminal import Terminal

pytestmark = pytest.mark.parametrize("major", [pytest.param(2, id="2.x", marks=pytest.mark.host)], indirect=True)

OPTIONS = [{"label": label, "description": "One way."} for label in ("Postgres", "SQLite")]
STEPS = [
    Call("question", {"questions": [{"question": text, "header": "Choice", "options": OPTIONS}]})
    for text in ("Which first?", "Which second?")
]


def answer_one_and_close_the_other(live):
    for text, words in (("Which first?", ["sqlite"]), ("Which second?", ["deny", "--message", "Decide for yourself."])):
        query = "SELECT pending FROM conversations WHERE state = 'blocked' AND instr(pending, ?)"
        row = live.wait(lambda query=query, text=text: live.rows(query, text), timeout=60)[0]
        done = live.sandbox.run("answer", json.loads(row["pending"])[0]["id"], *words)
        assert done.returncode == 0, done.stderr
    assert live.wait(lambda: live.model.calls("agent", "Decide for yourself."))
    assert live.model.calls("agent", '"Which first?"="SQLite"')


def test_the_background_service_is_answered_with_no_tui_attached(major, tmp_path):
    with closing(Live(tmp_path, major, serve=False)) as live:
        live.serve(service=True)
        live.start(*STEPS)
        answer_one_and_close_the_other(live)


def test_the_tui_that_start_opens_is_answered_through_the_panel(major, tmp_path):
    need("tmux")
    with closing(Live(tmp_path, major, install=False, serve=False)) as live:
        command = [*CACHED_CLI, "start", "--", "--prompt", live.model.script(*STEPS, "Both are settled.")]
        with closing(Terminal(live.sandbox, command)) as terminal:
            answer_one_and_close_the_other(live)
            terminal.shows("Both are settled.")
