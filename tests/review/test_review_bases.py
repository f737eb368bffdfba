"""Which commits `review` takes in clones, forks and CI jobs. It finds the base, or it does not pass."""

import json

import pytest
from harness.gates import BUGGY, finding, findings
from harness.sandbox import write

GATE = ("review", "--fail-on", "high")


@pytest.fixture(autouse=True)
def one_reviewer(gates):
    gates.configure(model="seat", save=False)
    gates.says["reviewer"] = findings(finding())


@pytest.fixture
def feature(gates):
    """A branch whose first commit has the bug, so that its last commit alone looks sound."""
    gates.git("checkout", "-qb", "feature")
    gates.commit({"stats.py": BUGGY})
    gates.commit({"notes.py": "harmless = 1\n"})
    return gates


def clone(gates, *flags):
    """Go on in a clone of the project."""
    gates.git("clone", "-q", *flags, gates.project.as_uri(), "../clone")
    gates.project = gates.sandbox.project = gates.sandbox.root / "clone"


def caught(gates, *target):
    return gates.review(*target, "--fail-on", "high", status=4)["scope"]


def refused(gates, *target):
    done = gates.run(*GATE, *target)
    assert (done.returncode, done.stdout, gates.stages()) == (1, "", []), done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("flags", "variables"),
    [
        ((), {}),
        ((), {"GITHUB_ACTIONS": "true", "GITHUB_BASE_REF": "main"}),
        (("--no-single-branch",), {"GITLAB_CI": "true", "CI_MERGE_REQUEST_TARGET_BRANCH_NAME": "main"}),
    ],
)
def test_a_clone_of_depth_1_is_refused_with_a_remedy_that_works(feature, flags, variables):
    feature.git("checkout", "-q", "main")
    clone(feature, "--depth=1", "--branch=feature", *flags)
    feature.git("checkout", "-q", "--detach")
    feature.sandbox.env.update(variables)
    assert "git fetch --unshallow origin '+refs/heads/*:refs/remotes/origin/*'" in refused(feature)
    feature.git("fetch", "-q", "--unshallow", "origin", "+refs/heads/*:refs/remotes/origin/*")
    assert caught(feature).endswith("vs 'origin/main' (2 commits)")


def test_a_file_that_a_shallow_job_wrote_does_not_stand_in_for_its_commits(feature):
    clone(feature, "--depth=1")
    feature.write("coverage.txt", "100%\n")
    assert "shallow" in refused(feature)
    assert "any commits, as this clone is shallow" in feature.review()["left_out"]
    assert feature.review("", "--fail-on", "high", status=4)["scope"] == "1 uncommitted file"


def test_a_shallow_clone_that_reaches_its_base_is_reviewed(feature):
    feature.git("checkout", "-q", "main")
    clone(feature, "--depth=3", "--no-single-branch", "--branch=feature")
    assert caught(feature) == "branch 'feature' vs 'origin/main' (2 commits)"


@pytest.mark.parametrize("name", ["develop", "trunk"])
def test_a_base_of_another_usual_name_is_found(feature, name):
    feature.git("branch", "-m", "main", name)
    assert caught(feature) == f"branch 'feature' vs '{name}' (2 commits)"


def test_a_base_of_an_unusual_name_is_asked_for_unless_it_is_the_upstream(feature):
    feature.git("branch", "-m", "main", "stable")
    assert "Name the base" in refused(feature)
    feature.git("branch", "-q", "--set-upstream-to", "stable")
    assert caught(feature) == "branch 'feature' vs 'stable' (2 commits)"


@pytest.mark.parametrize(
    "variables", [{"GITHUB_BASE_REF": "release/2"}, {"SYSTEM_PULLREQUEST_TARGETBRANCH": "refs/heads/release/2"}]
)
def test_ci_names_the_base_of_a_pull_request(feature, variables):
    feature.git("update-ref", "refs/remotes/origin/release/2", "main")
    feature.git("branch", "-f", "main", "HEAD~1")
    feature.sandbox.env.update(variables)
    assert caught(feature) == "branch 'feature' vs 'origin/release/2' (2 commits)"


@pytest.mark.parametrize("service", ["GITHUB_ACTIONS", "GITLAB_CI"])
def test_a_push_to_main_is_reviewed_from_where_main_stood(gates, service):
    gates.commit({"stats.py": BUGGY})
    gates.commit({"notes.py": "harmless = 1\n"})
    clone(gates)
    gates.sandbox.env[service] = "true"
    assert "no commit that its base lacks" in refused(gates)
    event = write(gates.sandbox.root / "event.json", json.dumps({"before": gates.first}))
    github = {"GITHUB_EVENT_NAME": "push", "GITHUB_EVENT_PATH": str(event)}
    gates.sandbox.env.update(github if service == "GITHUB_ACTIONS" else {"CI_COMMIT_BEFORE_SHA": gates.first})
    assert caught(gates).endswith("(2 commits)")


@pytest.mark.parametrize("target", [(), ("main",)])
def test_unpushed_commits_on_main_are_reviewed(gates, target):
    clone(gates)
    gates.commit({"stats.py": BUGGY})
    assert caught(gates, *target) == "branch 'main' vs 'origin/main' (1 commit)"


@pytest.mark.parametrize(("fresh", "target"), [("origin", ()), ("origin", ("main",)), ("upstream", ())])
def test_a_stale_main_or_fork_brings_in_nobody_elses_commits(gates, fresh, target):
    original = gates.project
    clone(gates)
    write(original / "theirs.py", "other_peoples_work = 1\n")
    gates.git("add", "-A", cwd=original)
    gates.git("commit", "-qm", "theirs", cwd=original)
    gates.git("fetch", "-q", str(original), f"main:refs/remotes/{fresh}/main")
    gates.git("checkout", "-q", "--no-track", "-b", "feature", f"{fresh}/main")
    gates.commit({"stats.py": BUGGY})
    assert caught(gates, *target) == f"branch 'feature' vs '{fresh}/main' (1 commit)"
    assert "other_peoples_work" not in gates.shown("reviewer")


def test_a_branch_that_was_pushed_is_still_reviewed_whole(feature):
    feature.git("checkout", "-q", "main")
    clone(feature, "--branch=feature")
    assert caught(feature) == "branch 'feature' vs 'origin/main' (2 commits)"
