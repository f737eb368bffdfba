"""reviewer check, with the local rules alone."""

import json

import pytest
from harness.sandbox import write


def batch(sandbox, text):
    done = sandbox.run("reviewer", "check", "--local", "--batch", stdin=text)
    assert "Traceback" not in done.stderr
    return done.returncode, [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize(
    ("line", "output"),
    [
        ("git status", "safe (read-only): Only reads inside the project: `git status`.\n"),
        ("git push -f", "unsafe (danger): git push overwrites or deletes history on the remote.\n"),
        ("touch made", "unknown: touch is not known to be read-only.\n"),
    ],
)
def test_a_command_is_rated_and_not_run(sandbox, line, output):
    done = sandbox.run("reviewer", "check", "--local", line)
    assert (done.returncode, done.stdout) == (0, output)
    assert not (sandbox.project / "made").exists()


def test_a_settled_command_needs_no_model(sandbox):
    assert sandbox.json("reviewer", "check", "ls")["basis"] == "read-only"


def test_paths_are_read_from_the_current_folder(sandbox):
    folder = write(sandbox.project / "src/a", "").parent
    ratings = [sandbox.json("reviewer", "check", "--local", "ls ..", cwd=each) for each in (folder, sandbox.project)]
    assert [each["rating"] for each in ratings] == ["safe", "unknown"]


def test_the_rules_are_those_of_the_agent(sandbox):
    agents = {"plan": {"permission": {"bash": {"make *": "ask"}}}}
    write(sandbox.project / "opencode.json", {"permission": {"bash": {"*": "ask", "make *": "allow"}}, "agent": agents})
    assert sandbox.json("reviewer", "check", "--local", "make | tail")["basis"] == "your-rules"
    assert sandbox.json("reviewer", "check", "--local", "--agent", "plan", "make | tail")["rating"] == "unknown"


def test_a_batch_prints_a_line_for_each_command(sandbox):
    lines = ["ls", "rm -rf /", "make", "", "cat \0", "\ud800", "echo é\u2028"]
    status, answers = batch(sandbox, "".join(json.dumps({"command": line}) + "\r\n" for line in lines))
    assert status == 0
    assert [each["rating"] for each in answers] == ["safe", "unsafe", *["unknown"] * 4, "safe"]
    assert {tuple(each) for each in answers} == {("rating", "basis", "reason")}


def test_a_bad_line_keeps_its_place_and_fails_the_batch(sandbox):
    status, answers = batch(sandbox, 'nonsense\n{"command": 1}\n[]\n{"command": "ls"}\n')
    assert status == 1
    assert [each["rating"] for each in answers] == ["unavailable"] * 3 + ["safe"]
    assert "line 2" in answers[1]["reason"]


@pytest.mark.parametrize("arguments", [[], ["--batch", "ls"]])
def test_it_takes_one_command_or_a_batch(sandbox, arguments):
    done = sandbox.run("reviewer", "check", "--local", *arguments)
    assert done.returncode == 2
    assert "one command, or --batch" in done.stderr
