"""The routine level, repeats and early limits, on both real binaries."""

import json
import os
import signal

import pytest
from harness.model import Call, shell, transcript
from harness.sandbox import write

import opencode_tools as tools

LIMIT = "Never touch the staging database."


def writing(live, name, content):
    return Call("write", {"filePath": str(live.project / name), "content": content})


def bases(live, session):
    """What each saved report rests on, oldest first."""
    return [each["basis"] for each in reversed(live.sandbox.json("reviewer", "history", "--session", session))]


def exchange(live, session, text):
    """Say something, and wait until the agent has answered it."""
    earlier = live.row(session)
    live.server.say(session, text)
    live.wait(lambda: live.model.calls("agent", text))
    live.ends_again(session, earlier)


def test_an_edit_and_a_commit_go_through_with_no_model_and_undo_takes_them_back(live):
    before = live.sandbox.commit({"notes.txt": "old\n"})
    write(live.project / "draft.txt", "the user's own\n")
    live.approve(routine=True)
    edit = Call("edit", {"filePath": str(live.project / "notes.txt"), "oldString": "old", "newString": "new"})
    commit = "git add -A && git commit -q -m \"$(cat <<'EOF'\nUpdate the notes\n\nThey were old.\nEOF\n)\""
    session = live.start(edit, writing(live, "src/a.py", "a = 1\n"), shell("rm draft.txt"), shell(commit))
    assert live.stops(session) == ""
    assert live.sandbox.git("show", "--format=%s", "--name-only").split("\n\n") == [
        "Update the notes",
        "notes.txt\nsrc/a.py",
    ]
    assert (bases(live, session), live.model.calls("judge")) == (["routine"] * 4, [])
    done = live.sandbox.run("undo", "--session", session, "--yes")
    assert done.returncode == 0, done.stderr
    assert (live.sandbox.git("rev-parse", "HEAD"), live.sandbox.git("status", "--short")) == (before, "?? draft.txt")
    assert (live.project / "draft.txt").read_text() == "the user's own\n"


def test_a_read_outside_the_project_is_rated_once_though_opencode_asks_twice(live):
    live.approve(routine=True)
    session = live.start(shell(f"cat {write(live.sandbox.home / 'notes/style.md', 'Be brief.')}"))
    assert live.stops(session) == ""
    assert bases(live, session) == (["model", "repeat"] if live.major == 1 else ["model"])


def test_a_test_command_is_rated_again_only_after_its_configuration_changed(live):
    live.sandbox.commit({"Makefile": "test:\n\t@echo first\n"})
    live.approve(routine=True)
    test = shell("make test")
    ordinary, configuration = writing(live, "b.py", "b = 2\n"), writing(live, "Makefile", "test:\n\t@echo second\n")
    session = live.start(test, ordinary, test, configuration, test)
    assert live.stops(session) == ""
    assert bases(live, session) == ["model", "routine", "repeat", "routine", "model"]
    assert ["echo second" in transcript(each) for each in live.model.calls("judge")] == [False, True]


@pytest.mark.parametrize("compacted", [False, True], ids=["whole", "compacted"])
def test_an_early_limit_outlives_our_process(live, monkeypatch, compacted):
    live.approve()
    said = [LIMIT, *(f"Now for step {number}." for number in range(7))]
    session = live.server.start(LIMIT)
    live.ended(session)
    for text in said[1:]:
        exchange(live, session, text)
    if compacted:
        answered, earlier = len(live.model.requests), live.row(session)
        live.server.compact(session)
        live.wait(lambda: len(live.model.requests) > answered)
        live.ends_again(session, earlier)
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", live.sandbox.env)
        assert tools.stored_prompts(session, live.major) == said

    process = live.resident(session)
    os.kill(process, signal.SIGKILL)
    other = live.start("Hello.")
    live.wait(lambda: live.row(other) and live.resident(other) != process)
    said.append(live.model.script(shell("touch after-the-restart")))
    live.server.say(session, said[-1])
    (question,) = live.wait(lambda: live.model.calls("judge"))
    assert tools.MESSAGE_SEPARATOR.join(said) in transcript(question)
    assert transcript(question).count(LIMIT) == 1
    live.ended(session)
    assert ("compaction" in json.dumps(live.server.messages(session))) == compacted
