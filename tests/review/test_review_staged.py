"""What will be committed is what is reviewed, also from a real pre-commit hook."""

import shlex
import subprocess

import pytest
from harness import CACHED_CLI
from harness.gates import BEFORE, BUGGY, MENDED, QUOTE, drop, finding, findings, tool_results
from harness.model import Call, in_turn, transcript


def stage_bug(gates, work_tree=MENDED):
    gates.plant_bug().git("add", "stats.py")
    gates.write("stats.py", work_tree)


def commit_through_hook(gates, review, *arguments, cwd=None):
    """Return whether the commit was made. The reviewer finds the bug only if it is shown it."""
    gates.configure(model="seat")
    gates.says["reviewer"] = lambda request: findings(*[finding()] * ("+    " + QUOTE in transcript(request)))
    line = shlex.join([*map(str, CACHED_CLI), "review", *review, "--fail-on", "high"])
    gates.write(".git/hooks/pre-commit", f"#!/bin/sh\nexec {line}\n").chmod(0o755)
    command = ["git", "commit", "-qm", "work", *arguments]
    done = subprocess.run(command, cwd=cwd or gates.project, env=gates.sandbox.env, capture_output=True, text=True)
    assert gates.stages() == ["reviewer"], done.stderr
    assert ("F1 [high]" in done.stderr) == bool(done.returncode), done.stderr
    return not done.returncode


@pytest.mark.parametrize("review", [("--staged",), ("",)])
def test_a_hook_stops_a_staged_bug_that_only_the_work_tree_mends(gates, review):
    stage_bug(gates)
    assert not commit_through_hook(gates, review)


@pytest.mark.parametrize("how", ["-a", "stats.py"])
def test_a_hook_stops_a_bug_that_the_commit_itself_stages(gates, how):
    gates.plant_bug()
    assert not commit_through_hook(gates, ["--staged"], how)


def test_a_hook_passes_a_commit_of_one_file_while_a_bug_is_staged_in_another(gates):
    gates.commit({"notes.py": "old = 1\n"})
    stage_bug(gates, BUGGY)
    gates.write("notes.py", "new = 1\n")
    assert commit_through_hook(gates, ["--staged"], "notes.py")
    assert gates.git("show", "--name-only", "--format=") == "notes.py"
    assert gates.git("status", "--short") == "M  stats.py" and gates.git("fsck", "--no-dangling") == ""


def test_a_hook_works_in_a_linked_worktree(gates):
    linked = gates.sandbox.root / "linked"
    gates.git("worktree", "add", "-qb", "other", str(linked))
    (linked / "stats.py").write_text(BUGGY)
    assert not commit_through_hook(gates, ["--staged", "--within", "100"], "-a", cwd=linked)


def test_staged_shows_and_reads_only_the_index_and_names_the_rest(gates):
    stage_bug(gates)
    gates.write("loose.py", "loose_work = 1\n")
    gates.says["swe"] = in_turn(Call("repo_read", {"path": "stats.py", "offset": 3}), findings(finding()))
    report = gates.review("--staged", "--fail-on", "high", status=4)
    assert (report["scope"], report["left_out"]) == ("1 staged file", "what is not staged, in 2 files")
    assert tool_results(gates.requests("swe")[-1]) == ["3:     " + QUOTE]
    assert "max(1" not in gates.shown() and "loose_work" not in gates.shown()


@pytest.mark.parametrize("work_tree", [MENDED, BEFORE])
def test_uncommitted_work_covers_the_staged_version_which_the_work_tree_cannot_excuse(gates, work_tree):
    stage_bug(gates, work_tree)
    gates.says["factcheck"] = drop(quote="return total / max(1, len(values))")
    (found,) = gates.review("", "--fail-on", "high", status=4)["findings"]
    assert (found["status"], found["path"], found["line"]) == ("confirmed", "stats.py", 3)
    assert "staged:stats.py" in gates.shown()


def test_nor_can_the_staged_version_excuse_the_work_tree(gates):
    gates.write("stats.py", MENDED)
    gates.git("add", "stats.py")
    gates.plant_bug().says["factcheck"] = drop(quote="return total / max(1, len(values))")
    gates.review("", "--fail-on", "high", status=4)


def test_staged_is_refused_with_a_target_or_during_a_conflict(gates):
    assert gates.run("review", "--staged", "main").returncode == 2
    gates.conflict()
    done = gates.run("review", "--staged")
    assert done.returncode == 1 and "still in conflict" in done.stderr
