"""The commands `on` and `off`: what they apply to, and that none is lost."""

import subprocess
import sys
from contextlib import closing

import pytest
from harness import ROOT

import opencode_tools as tools

TOOLS = ("reviewer", "todo", "advisor")


@pytest.fixture
def known_session(inside):
    with closing(tools.Store()) as store, store.transaction() as connection:
        connection.execute("INSERT INTO conversations (root, project) VALUES ('ses_known', ?)", (str(inside.project),))
    return "ses_known"


@pytest.mark.parametrize("words", ["reviewer off", "reviewer on", "todo off", "advisor off", "advisor pause"])
@pytest.mark.parametrize("session", ["TYPO", "ses_know", ""])
def test_a_session_that_names_no_conversation_is_an_error(inside, known_session, words, session):
    done = inside.run(*words.split(), "--session", session)
    assert (done.returncode, done.stdout) == (2, "")
    assert "there is no conversation" in done.stderr
    assert not list(inside.state.glob("choices/*.json"))


def test_a_known_session_is_switched_by_itself(inside, known_session):
    assert inside.run("reviewer", "off", "--session", known_session).returncode == 0
    assert tools.read_choices(known_session)["reviewer"] is False
    assert "reviewer" not in tools.read_choices(str(inside.project))


@pytest.mark.slow
def test_switches_that_are_given_at_once_all_hold(inside):
    """Each process is loaded first and then waits for its input to close, so that they write at the same moment."""
    program = "import sys, opencode_tools as t; print(flush=True); sys.stdin.read(); sys.exit(t.dispatch(sys.argv[1:]))"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    env = {**inside.env, "PYTHONPATH": str(ROOT)}
    for number in range(4):
        project = inside.new_project(f"round{number}")
        commands = [[sys.executable, "-c", program, tool, "off"] for tool in TOOLS]
        processes = [subprocess.Popen(command, cwd=project, env=env, **pipes) for command in commands]
        for process in processes:
            process.stdout.readline()
        for process in processes:
            process.stdin.close()
        assert [process.wait(60) for process in processes] == [0] * len(TOOLS)
        for process in processes:
            process.stdout.close()
        choices = tools.read_choices(str(project))
        assert [choices.get(tool) for tool in TOOLS] == [False] * len(TOOLS)
