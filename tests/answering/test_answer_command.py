"""How a typed answer is read, and who may give one. The commands that are rated here are never run."""

import pytest
from harness.rating import rate

import opencode_tools as tools

FREE = tools.Question("Which?", ("Postgres", "SQLite", "Both, for now"))
SEVERAL = FREE._replace(takes_several=True)
CLOSED = tools.Question("Trust it?", ("Yes", "No"), takes_text=False)
CALLERS = ("opencode-tools", "python3 opencode_tools.py", "python3 -m opencode_tools", "env -i opencode-tools")


@pytest.mark.parametrize(
    ("questions", "text", "expected"),
    [
        ([FREE], "sqlite", [["SQLite"]]),
        ([FREE], "this; then that", [["this; then that"]]),
        ([FREE], "postgres, sqlite", [["postgres, sqlite"]]),
        ([SEVERAL], "postgres, sqlite", [["Postgres", "SQLite"]]),
        ([SEVERAL], "both, for now", [["Both, for now"]]),
        ([SEVERAL], "postgres, if it is there", [["postgres, if it is there"]]),
        ([FREE, CLOSED], "sqlite ; no", [["SQLite"], ["No"]]),
        ([FREE, FREE], "you decide", [["you decide"], ["you decide"]]),
    ],
)
def test_a_typed_answer_is_shared_out_and_matched_to_the_options(questions, text, expected):
    assert [list(chosen) for _, chosen in tools.parse_answers(questions, text)] == expected


def test_a_question_that_takes_no_text_names_its_options():
    with pytest.raises(tools.UsageProblem, match=r"Yes.*No"):
        tools.parse_answers([CLOSED], "perhaps")


@pytest.mark.parametrize("words", ["answer per_1 allow", "away on", "away off", "undo", "setup --yes"])
def test_an_agent_calling_what_is_for_the_user_is_a_danger_whatever_is_allowed(inside, words):
    lines = [*(f"{caller} {words}" for caller in CALLERS), f"sh -c 'opencode-tools {words}'"]
    causes = {line: getattr(rate(line, allow=["*"]).referral, "cause", None) for line in lines}
    assert [line for line, cause in causes.items() if cause != tools.Cause.DANGER] == []


@pytest.mark.parametrize("words", ["status", "report", "undo --list"])
def test_only_looking_is_no_danger(inside, words):
    assert rate(f"opencode-tools {words}").rating != "unsafe"


@pytest.mark.parametrize(
    ("words", "env", "status", "message"),
    [
        (["per_1", "allow"], {"OPENCODE": "1"}, 1, "runs under OpenCode"),
        (["per_1", "allow"], {}, 1, "`status` lists"),
        (["per_1", " "], {}, 2, "empty"),
    ],
)
def test_answer_says_why_it_does_nothing(sandbox, words, env, status, message):
    done = sandbox.run("answer", *words, env=env)
    assert done.returncode == status and message in done.stderr
