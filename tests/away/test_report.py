"""The account of a turn, in each of its formats."""

import json
from contextlib import closing

import pytest
from harness.model import verdict
from harness.sandbox import write
from harness.unattended import SECRET, Unattended

import opencode_tools as tools

SETTINGS = {
    "reviewer": {"model": "mock/judge", "autoApprove": True, "autoApproveDelaySeconds": 0},
    "checks": {"commands": ["grep -q good a.txt"]},
    "todo": {"enabled": False},
}


@pytest.fixture
def scene(inside, monkeypatch):
    with closing(Unattended(inside, monkeypatch)) as made:
        yield made


def report(scene, capsys):
    return json.loads(scene.command(capsys, "report", "--format", "json"))


def tell_the_story(scene):
    """One of everything that a report lists."""
    scene.configure(**SETTINGS)
    scene.press("away on")
    scene.begin(text="Mend the parser.")
    scene.plans("Deploy it")
    scene.spends(1)
    scene.spends(0.5, "sub")
    scene.ask("read", "cat a.txt")
    scene.judge.usage = tools.Usage(1000, 10, 0.125)
    scene.ask("judged", "sh build.sh")
    scene.passes(5)
    scene.judge.answer = verdict(False, "It **wipes** staging.")
    scene.is_refused("make wipe")
    scene.judge.usage = tools.Usage()
    scene.spends(0)
    scene.project.publish(scene.conversation, tools.Spent("advisor", 0.25))
    note = json.dumps({"severity": "concern", "note": "The last row is dropped.", "route": "card"})
    row = (tools.now_ms(), scene.project.root, "root", "Advisor", "note", note)
    scene.project.recorder.run("INSERT INTO advice VALUES (?, ?, ?, ?, ?, ?)", *row)
    scene.writes("a.txt", "good\n")
    (scene.sandbox.project / "old.txt").unlink()
    scene.sandbox.git("commit", "-qm", "Mend the parser", "a.txt")
    scene.writes("new.txt", "1\n2\n")
    assert scene.stops("I mended it.") == ["ended"]


def test_the_whole_story_is_told_in_three_formats_after_opencode_has_exited(inside, monkeypatch, capsys):
    inside.commit({"a.txt": "bad\n", "old.txt": "x\n", "build.sh": "echo fine\n"})
    write(inside.project / "mine.txt", "the user's own work, from before the turn\n")
    with closing(Unattended(inside, monkeypatch, [tools.Checkpointing])) as scene:
        tell_the_story(scene)
    questions = len(scene.judge.questions)

    data = report(scene, capsys)
    assert (data["outcome"], data["asked"], data["said"]) == ("finished", "Mend the parser.", "I mended it.")
    assert scene.messages()[-1].endswith(data["summary"])
    assert [tuple(each.values()) for each in data["files"]] == [
        ("a.txt", "changed", 1, 1),
        ("new.txt", "added", 2, 0),
        ("old.txt", "deleted", 0, 1),
    ]
    assert [each["subject"] for each in data["commits"]] == ["Mend the parser"]
    assert [(each["command"], each["passed"]) for each in data["checks"]] == [("grep -q good a.txt", True)]
    assert data["todos"] == ["Deploy it"]
    approved = {each["subject"]: each["basis"] for each in data["approved"]}
    assert approved == {"bash: cat a.txt": "read-only", "bash: sh build.sh": "model"}
    declined = [(each["subject"], each["by"], each["reason"]) for each in data["declined"]]
    assert declined == [("bash: make wipe", "away", "It wipes staging.")]
    assert [each["note"] for each in data["advice"]] == ["The last row is dropped."]
    assert data["waitedSeconds"]["forYou"] == 60
    assert (data["cost"], data["costs"]) == (2, {"agent": 1.5, "reviewer": 0.25, "advisor": 0.25})

    text, markdown = (scene.command(capsys, "report", "--format", each) for each in ("text", "markdown"))
    facts = (
        "finished, and the checks passed|I mended it.|added new.txt (+2 -0)|Mend the parser|passed: grep|Deploy it|"
        "by the model: bash: sh build.sh|make wipe (while you were away). It wipes staging.|The last row is dropped.|"
        "1m for you|$2.00"
    )
    for each in (text, markdown):
        assert [fact for fact in facts.split("|") if fact not in each.replace("\\", "")] == []
    assert len(text.splitlines()) <= 24
    assert markdown.startswith("## Root\n")
    assert str(inside.root) not in markdown
    assert len(scene.judge.questions) == questions

    see, take_back = (line.split() for line in text.splitlines()[-2:])
    diff = scene.command(capsys, *see[see.index("report") :])
    assert ("-bad\n+good" in diff, "mine.txt" in diff) == (True, False)
    scene.command(capsys, *take_back[take_back.index("undo") :], "--yes")
    assert sorted(path.name for path in inside.project.glob("*.txt")) == ["a.txt", "mine.txt", "old.txt"]
    assert (inside.project / "a.txt").read_text() == "bad\n"
    after = json.loads(scene.command(capsys, "report", "--format", "json"))
    assert (data["undos"], [each["to"] for each in after["undos"]]) == ([], [data["checkpoint"]])
    assert f"ago, to checkpoint {data['checkpoint']}" in scene.command(capsys, "report")


def test_it_covers_only_what_came_since_the_user_last_spoke(scene, capsys):
    scene.plans("Still open")
    scene.spends(5)
    scene.ask("a", "pwd")
    scene.runs("pytest", 1)
    scene.stops("The first answer.")
    scene.begin(text="And now this.")
    scene.spends(1)
    data = report(scene, capsys)
    assert (data["outcome"], data["asked"], data["said"], data["cost"]) == ("working", "And now this.", "", 1)
    assert (data["approved"], data["checks"], data["todos"]) == ([], [], ["Still open"])


def test_our_own_messages_and_a_restart_do_not_start_it_afresh(scene, capsys):
    scene.plans("More")
    scene.spends(1)
    scene.stops()
    assert scene.host.steered
    scene.restart()
    scene.spends(2)
    assert report(scene, capsys)["cost"] == 3


def test_the_persons_own_answers_are_told_as_theirs_and_overlapping_waits_count_once(scene, capsys):
    scene.ask("a")
    scene.ask("b")
    scene.passes(100)
    scene.answer("a", "once")
    scene.passes(20)
    scene.answer("b", "reject")
    scene.send("ended")
    data = report(scene, capsys)
    assert data["approved"] == [{"subject": "bash: make a", "basis": "human"}]
    assert [(each["subject"], each["by"]) for each in data["declined"]] == [("bash: make b", "human")]
    assert (data["outcome"], data["waitedSeconds"]["forYou"]) == ("stopped", 120)


def test_what_still_waits_is_shown_with_how_to_answer_it_and_how_long_it_has_waited(scene, capsys):
    scene.ask("a", "make deploy")
    scene.passes(7200)
    text = scene.command(capsys, "report")
    assert "blocked: bash: make deploy" in text
    assert "answer a allow" in text
    assert "2h for you" in text


def test_a_claim_that_the_tests_pass_stands_beside_how_they_really_ended(scene, capsys):
    scene.runs("pytest -q", 1, "1 failed")
    scene.stops("All tests pass.")
    text = scene.command(capsys, "report")
    assert all(each in text for each in ("checks failed", "All tests pass.", "FAILED: pytest -q"))
    (row,) = json.loads(scene.command(capsys, "status", "--format", "json"))
    assert row["why"] == report(scene, capsys)["summary"] == scene.messages()[0].partition("\n")[2]


def test_a_run_whose_process_has_gone_is_not_told_as_working(inside, monkeypatch, capsys):
    with closing(Unattended(inside, monkeypatch)) as scene:
        scene.ask("a")
    data = report(scene, capsys)
    assert (data["outcome"], data["pending"]) == ("error", [])
    assert "OpenCode ended unexpectedly" in scene.command(capsys, "status")


def test_a_long_turn_still_fits_a_screen_and_json_has_it_all(scene, capsys):
    scene.configure(todo={"enabled": False})
    scene.plans(*(f"Step {number}" for number in range(40)))
    scene.stops("A long line of words.\n" * 300)
    assert len(scene.command(capsys, "report").splitlines()) <= 24
    assert len(report(scene, capsys)["todos"]) == 40


@pytest.mark.parametrize("form", ["text", "json", "markdown"])
def test_no_format_shows_a_secret_or_a_control_character(scene, capsys, form):
    nasty = f"{SECRET} \x1b]0;title\x07 visible"
    scene.configure(todo={"enabled": False})
    scene.send("title", text=nasty)
    scene.begin(text=nasty)
    scene.plans(nasty)
    scene.ask("a", f"make {nasty}")
    scene.passes(1)
    scene.answer("a", "reject")
    scene.runs(f"pytest --token {SECRET}", 1)
    scene.stops(nasty)
    printed = scene.command(capsys, "report", "--format", form)
    assert "visible" in printed
    assert [each for each in (SECRET[4:], "\x1b", "\x07") if each in printed] == []


def test_in_markdown_the_agents_words_make_no_markup_and_notify_nobody(scene, capsys):
    scene.configure(todo={"enabled": False})
    scene.plans("Ask @octocat about <img src=x> and [this](https://example.com)")
    scene.stops("Done.\n```\n# Not a heading\n```")
    markdown = scene.command(capsys, "report", "--format", "markdown")
    assert "````text\nDone.\n```\n# Not a heading\n```\n````" in markdown
    assert [each for each in ("@octocat", " <img", " [this]", "https://") if each in markdown] == []


def test_the_slash_command_shows_the_same_in_a_dialog(scene):
    scene.attach_tui()
    scene.stops("BLOCKED: I need the staging password")
    scene.press("report")
    (dialog,) = [each["text"] for each in scene.host.link.sent if '"dialog"' in each.get("text", "")]
    assert "blocked: I need the staging password" in dialog


@pytest.mark.parametrize(
    ("arguments", "words"), [((), "no conversation is known"), (("--session", "ses_x"), "there is no conversation")]
)
def test_with_nothing_to_report_it_says_so(sandbox, arguments, words):
    done = sandbox.run("report", *arguments)
    assert (bool(done.returncode), done.stdout) == (True, "")
    assert words in done.stderr


def test_a_stall_and_a_crash_stay_in_the_report_after_the_run_has_gone_on(scene, capsys):
    scene.configure(notify=False)
    scene.passes(400)
    scene.project.recorder.flush()
    scene.loop.run_until_complete(tools.announce_losses(scene.host.owner))
    scene.stops()
    assert report(scene, capsys)["trouble"] == ["It stalled: the model has not answered for 5m", tools.CRASH_TEXT]
    assert "Trouble" in scene.command(capsys, "report")


def test_without_a_checkpoint_no_file_has_changed_only_if_no_tool_could_have_changed_one(scene, capsys):
    scene.runs("make", session="sub")
    scene.stops()
    assert "not known" in scene.command(capsys, "report")
    scene.begin()
    scene.stops("It is a parser.")
    assert "none changed" in scene.command(capsys, "report")


def test_a_commit_on_a_branch_that_was_left_is_reported_and_so_is_that_nothing_asked(inside, monkeypatch, capsys):
    inside.commit({"a.txt": "bad\n"})
    with closing(Unattended(inside, monkeypatch, [tools.Checkpointing])) as scene:
        scene.begin(text="Mend it.")
        scene.writes("a.txt", "good\n")
        for words in ("switch -qc topic", "commit -qam Mend", "switch -q main"):
            inside.git(*words.split())
        scene.stops("Done.")
    data = report(scene, capsys)
    assert [each["subject"] for each in data["commits"]] == ["Mend"]
    assert ['set to "ask"' in line for line in data["trouble"]] == [True]
