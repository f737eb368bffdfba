"""The verdicts of `verify`, and what it takes to be the fix."""

import json
import shutil
from pathlib import Path

import pytest
from harness.gates import BUGGY, MENDED, finding, findings, ruling, verdicts
from harness.model import Failure, tool_names

SIX = ("fixed", "partial", "not_fixed", "regressed", "declined", "unverifiable")
THE_FIX = ["-    return total / len(values)", "+    return total / max(1, len(values))"]


@pytest.fixture
def reviewed(gates):
    """Uncommitted work on a branch, reviewed with one finding."""
    gates.git("checkout", "-qb", "feature")
    gates.plant_bug().write("extra.py", "reviewed_too = 1\n")
    gates.saved = Path(gates.review()["saved"])
    return gates


@pytest.fixture
def mended(reviewed):
    reviewed.write("stats.py", MENDED)
    return reviewed


def given(report):
    return [(each["id"], each["verdict"]) for each in report["verdicts"]]


def fix_lines(gates):
    lines = gates.shown("verify").partition("What has changed since the review:")[2].splitlines()
    return [line for line in lines if line.startswith(("+", "-")) and not line.startswith(("+++", "---"))]


def rebase(gates):
    gates.git("checkout", "-q", "main")
    gates.commit({"theirs.py": "base_work = 1\n"}, "their commit")
    gates.git("checkout", "-q", "feature")
    gates.git("rebase", "-q", "main")


def test_each_standing_finding_gets_one_of_six_verdicts(gates):
    gates.plant_bug().says["chair"] = findings(*[ruling("swe-1")] * 7, ruling(status="rejected"))
    gates.review()
    gates.write("stats.py", MENDED)
    answers = {f"F{n}": each for n, each in enumerate(SIX, 1)}
    gates.says["verify"] = verdicts(["Renamed a thing."], F8="fixed", F99="regressed", **answers)
    report = gates.verify()
    assert given(report) == [*answers.items(), ("F7", "unverifiable")]
    assert report["unrequested"] == ["Renamed a thing."] and all(each["evidence"] for each in report["verdicts"])
    assert gates.stages() == ["verify"] and len(tool_names(gates.model.requests[0])) == 3
    lines = gates.run("verify").stdout.splitlines()
    assert lines[0].startswith("===== OPENCODE VERIFY — saved review ") and lines[-1] == "===== END OF VERIFY ====="
    assert lines[1] == (
        "7 findings: 1 fixed, 1 partly fixed, 1 not fixed, 1 regressed, 1 declined with a reason, 2 cannot verify."
    )
    assert lines[lines.index("## Changes that no finding asked for") + 1] == "- Renamed a thing."


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ([("Not fixed", "x")], "not_fixed"),
        ([("partly_fixed", "x")], "partial"),
        ([("probably", "x")], "unverifiable"),
        ([("fixed", "")], "unverifiable"),
        ([("fixed", "x"), ("fixed", "y")], "fixed"),
        ([("fixed", "x"), ("not_fixed", "y"), ("fixed", "z")], "unverifiable"),
    ],
)
def test_a_doubtful_verdict_is_cannot_verify(mended, entries, expected):
    answer = [{"id": "F1", "verdict": verdict, "evidence": evidence} for verdict, evidence in entries]
    mended.says["verify"] = json.dumps({"verdicts": answer})
    assert given(mended.verify()) == [("F1", expected)]


def test_fail_on_open_passes_only_fixed_and_declined(mended):
    statuses = []
    for verdict in SIX:
        mended.says["verify"] = verdicts(F1=verdict)
        statuses.append(mended.run("verify", "--fail-on", "open").returncode)
    assert statuses == [0, 4, 4, 4, 0, 4]


@pytest.mark.parametrize(("reply", "status"), [("", 1), (Failure(402), 3)])
def test_a_failed_call_is_degraded_and_verifies_nothing(mended, reply, status):
    mended.says["verify"] = reply
    report = mended.verify("--fail-on", "open", status=status)
    assert report["degraded"] and given(report) == [("F1", "unverifiable")]


@pytest.mark.parametrize("then", ["nothing", "commit", "amend", "rebase", "prune"])
def test_only_what_followed_the_review_is_the_fix(mended, then):
    if then != "nothing":
        mended.commit({}, "mend the mean")
    if then == "amend":
        mended.git("commit", "-q", "--amend", "-m", "reworded")
    if then == "rebase":
        rebase(mended)
    if then == "prune":
        shutil.rmtree(mended.saved / "objects")
    assert given(mended.verify()) == [("F1", "fixed")]
    assert fix_lines(mended) == THE_FIX and "their commit" not in mended.shown("verify")


def test_an_amended_commit_verifies_after_git_has_forgotten_it(gates):
    gates.git("checkout", "-qb", "feature")
    gates.plant_bug().commit({})
    gates.review()
    gates.write("stats.py", MENDED)
    gates.git("commit", "-qa", "--amend", "-m", "amended")
    gates.git("reflog", "expire", "--expire=now", "--all")
    gates.git("gc", "-q", "--prune=now")
    gates.verify()
    assert fix_lines(gates) == THE_FIX


def test_work_that_the_review_left_out_is_not_the_fix(gates):
    gates.git("checkout", "-qb", "feature")
    gates.plant_bug().commit({})
    gates.write("loose.py", "left_out = 1\n")
    gates.review("main")
    gates.commit({"stats.py": MENDED})
    gates.verify()
    assert fix_lines(gates) == THE_FIX


def test_the_fix_of_an_older_commit_starts_at_that_commit(gates):
    buggy = gates.plant_bug().commit({})
    gates.commit({"stats.py": MENDED})
    gates.review(buggy)
    assert gates.verify()["since"] == buggy and fix_lines(gates) == THE_FIX


def test_a_fix_that_was_pushed_to_the_base_branch_is_still_seen(gates):
    gates.plant_bug().review()
    gates.git("update-ref", "refs/remotes/origin/main", gates.commit({"guard.py": "guarded = 1\n"}))
    gates.git("symbolic-ref", "refs/remotes/origin/HEAD", "refs/remotes/origin/main")
    gates.commit({})
    gates.verify()
    assert fix_lines(gates) == ["+guarded = 1"]


@pytest.mark.parametrize("then", ["nothing", "commit", "rebase"])
def test_if_nothing_changed_no_call_is_spent(reviewed, then):
    if then != "nothing":
        reviewed.commit({})
    if then == "rebase":
        rebase(reviewed)
    done = reviewed.run("verify", "--fail-on", "open")
    assert (done.returncode, reviewed.stages()) == (4, [])
    assert "Nothing has changed since the review" in done.stdout and "F1 [not fixed]" in done.stdout


def test_a_commit_message_alone_can_decline_a_finding(reviewed):
    reviewed.commit({}, "Add mean\n\nF1: callers never pass an empty list.")
    reviewed.says["verify"] = verdicts(F1="declined")
    assert given(reviewed.verify()) == [("F1", "declined")] and "callers never pass" in reviewed.shown("verify")


def test_an_empty_commit_can_decline_a_finding_without_its_id(gates):
    gates.plant_bug().commit({})
    gates.review("HEAD")
    gates.commit({}, "Callers never pass an empty list.")
    assert gates.verify()["changed"] and "Callers never pass" in gates.shown("verify")


def test_a_cut_is_told_and_spares_the_findings_files(mended):
    mended.write("aaa.py", "filler = 1\n" * 500)
    assert "only the first 600 bytes" in mended.verify(VERIFY_DIFF_MAX=600)["notes"][0]
    assert "The diff is cut here" in mended.shown("verify") and fix_lines(mended)[:2] == THE_FIX


def test_secret_files_in_the_fix_are_named_and_not_sent(mended):
    mended.write(".env", "PLAIN=hidden\n")
    mended.verify()
    assert "not in the diff: .env" in mended.shown("verify") and "hidden" not in mended.shown("verify")


def test_a_dry_run_verifies_nothing(mended):
    assert "DRY RUN: nothing was verified" in mended.run("verify", DRY_RUN=1).stdout and mended.stages() == []


def test_verify_has_its_own_model_and_variant(mended):
    mended.verify(VERIFY_MODEL="checker", VERIFY_VARIANT="low")
    assert [(each["model"], each["reasoning_effort"]) for each in mended.model.requests] == [("checker", "low")]


def test_each_branch_is_verified_against_its_own_review(gates):
    saved = {}
    for name in ("one", "two"):
        gates.git("checkout", "-qb", name, "main")
        gates.plant_bug().commit({f"{name}.py": "x = 1\n"})
        saved[name] = Path(gates.review()["saved"]).name
    gates.git("checkout", "-q", "one")
    gates.write("stats.py", MENDED)
    assert gates.verify()["source"] == "saved review " + saved["one"] and fix_lines(gates) == THE_FIX
    assert "that review was of the branch 'two'" in gates.run("verify", VERIFY_RUN=saved["two"]).stderr
    gates.git("checkout", "-qfb", "three", "main")
    done = gates.run("verify", "--fail-on", "open")
    assert (done.returncode, gates.stages()) == (1, []) and "no saved review of this branch" in done.stderr


def test_a_review_follows_its_branch_to_a_new_name(mended):
    mended.git("branch", "-m", "renamed")
    assert given(mended.verify()) == [("F1", "fixed")]


def test_an_open_finding_is_shown_with_its_severity_and_place(mended):
    mended.says["verify"] = verdicts(F1="partial")
    assert "divides by zero\n    high, in stats.py:3\n" in mended.run("verify").stdout


def test_a_degraded_review_is_pointed_out(gates):
    gates.plant_bug().says["architect"] = ""
    gates.review(status=1)
    assert "That review did not finish" in gates.run("verify").stdout


def test_a_review_from_before_the_first_commit(gates):
    gates.git("update-ref", "-d", "HEAD")
    gates.says.update(swe=findings(finding()), chair=findings(ruling("swe-1")))
    gates.write("stats.py", BUGGY)
    gates.review()
    gates.commit({"stats.py": MENDED})
    gates.verify()
    assert fix_lines(gates) == THE_FIX
