"""Which change `review` takes, in repositories of every shape, and that it leaves them as they were."""

import os
import shutil

import pytest
from harness.gates import BEFORE, BUGGY, finding, findings
from harness.sandbox import write


@pytest.fixture
def branch(gates):
    """Two commits ahead of main, which has moved on too."""
    gates.git("checkout", "-qb", "feature")
    gates.commit({"one.py": "first_commit = 1\n"})
    gates.commit({"two.py": "second_commit = 1\n"})
    gates.git("checkout", "-q", "main")
    gates.commit({"later.py": "base_work = 1\n"})
    gates.git("checkout", "-q", "feature")
    return gates


def seen(gates):
    return [word for word in ("first_commit", "second_commit", "loose_work", "base_work") if word in gates.shown()]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("target", "dirty", "mode", "expected", "left_out"),
    [
        ((), False, "branch", ["first_commit", "second_commit"], None),
        ((), True, "both", ["first_commit", "second_commit", "loose_work"], None),
        (("",), True, "uncommitted", ["loose_work"], "branch 'feature' vs 'main' (2 commits)"),
        (("main",), True, "branch", ["first_commit", "second_commit"], "1 uncommitted file"),
        (("HEAD",), True, "commit", ["second_commit"], "1 uncommitted file"),
        (("HEAD~1",), False, "commit", ["first_commit"], None),
        (("HEAD~1..",), False, "branch", ["second_commit"], None),
        (("feature...main",), False, "branch", ["base_work"], None),
    ],
)
def test_the_target_chooses_the_scope(branch, target, dirty, mode, expected, left_out):
    if dirty:
        branch.write("loose.py", "loose_work = 1\n")
    report = branch.review(*target)
    assert (report["scope_mode"], seen(branch), report["left_out"]) == (mode, expected, left_out)


def test_the_log_and_the_report_say_what_was_included_and_left_out(branch):
    branch.write("loose.py", "loose_work = 1\n")
    assert "'main' (2 commits) + 1 uncommitted file, BOTH included" in branch.run("review").stderr
    done = branch.run("review", "main")
    assert "[opencode-review] left out: 1 uncommitted file" in done.stderr
    assert "## Not reviewed\n- 1 uncommitted file" in done.stdout


def test_staged_unstaged_and_untracked_work_is_one_diff_without_ignored_files(gates):
    gates.commit({".gitignore": "build/\n", "gone.py": "deleted_line = 1\n"})
    gates.write("staged.py", "staged_line = 1\n")
    gates.git("add", "staged.py")
    for name, text in {"stats.py": BUGGY, "new/deep.py": "untracked_line\n", "build/x.py": "ignored_line\n"}.items():
        gates.write(name, text)
    (gates.project / "gone.py").unlink()
    assert gates.review()["scope"] == "4 uncommitted files"
    assert all(each in gates.shown() for each in ("+staged_line", "+untracked_line", "-deleted_line", "+    total"))
    assert "ignored_line" not in gates.shown()


def test_the_index_the_objects_and_the_work_tree_are_untouched(branch):
    branch.write("loose.py", "loose_work = 1\n")
    os.utime(branch.project / "one.py", (1, 1))
    before = contents(branch.project)
    branch.review(SAVE=0)
    assert contents(branch.project) == before


def test_the_diff_is_taken_once_before_any_model_runs(gates):
    gates.plant_bug()
    gates.says["swe"] = lambda _: gates.write("stats.py", "edited_meanwhile\n") and findings(finding())
    assert gates.review()["findings"][0]["line"] == 3
    assert "edited_meanwhile" not in gates.shown("chair") + gates.shown("factcheck")


def test_a_clean_tree_says_that_nothing_was_reviewed(gates):
    done = gates.run("review")
    assert (done.returncode, gates.stages()) == (0, [])
    assert "Nothing was reviewed" in done.stdout and "No findings" not in done.stdout


@pytest.mark.parametrize("how", [("push", "-qu", "origin", "feature"), ("push", "-q", "origin", "feature")])
def test_a_pushed_branch_is_warned_of_and_the_model_is_not_told(branch, how):
    branch.git("init", "-q", "--bare", "../remote")
    branch.git("remote", "add", "origin", "../remote")
    assert "been pushed" not in branch.run("review").stderr
    branch.git(*how)
    assert "'feature' has been pushed" in branch.run("review").stderr
    assert "pull request" not in branch.shown()


def test_a_repository_with_no_commit(gates):
    fresh = gates.sandbox.new_project("fresh")
    write(fresh / "a.py", "loose_work = 1\n")
    report = gates.review(cwd=fresh)
    assert (report["scope"], report["left_out"], seen(gates)) == ("1 uncommitted file", None, ["loose_work"])


def test_the_first_commit_is_compared_with_nothing(gates):
    gates.review(gates.first[:10])
    assert "+def mean" in gates.shown()


def test_a_detached_head(branch):
    branch.git("checkout", "-q", "--detach")
    assert branch.review()["scope"].startswith("detached ")
    assert seen(branch) == ["first_commit", "second_commit"]


def test_a_linked_worktree_keeps_its_own_reviews(branch):
    linked = branch.sandbox.root / 'a: "linked" tree'
    branch.git("worktree", "add", "-qb", "third", str(linked))
    write(linked / "loose.py", "loose_work = 1\n")
    assert "/.git/worktrees/" in branch.review(cwd=linked)["saved"]
    assert seen(branch) == ["first_commit", "second_commit", "loose_work"]


@pytest.mark.parametrize("target", [(), ("main",)])
def test_a_base_that_exists_only_on_the_remote(branch, target):
    branch.git("clone", "-q", ".", "../clone")
    clone = branch.sandbox.root / "clone"
    branch.git("remote", "set-head", "origin", "-d", cwd=clone)
    assert branch.review(*target, cwd=clone)["scope"] == "branch 'feature' vs 'origin/main' (2 commits)"


def test_the_remotes_head_wins_over_main(branch):
    branch.git("update-ref", "refs/remotes/origin/develop", "HEAD~1")
    branch.git("symbolic-ref", "refs/remotes/origin/HEAD", "refs/remotes/origin/develop")
    branch.review()
    assert seen(branch) == ["second_commit"]


def test_with_no_base_branch_the_commits_are_said_to_be_left_out(branch):
    branch.git("branch", "-m", "main", "stable")
    branch.write("loose.py", "loose_work = 1\n")
    assert "no base branch was found" in branch.run("review").stdout


def test_a_tag_with_the_name_of_the_base_does_not_make_it_one_commit(branch):
    branch.git("tag", "main", "refs/heads/main")
    assert branch.review("main")["scope_mode"] == "branch"


def test_a_shallow_clone_does_not_pass_off_the_whole_tree_as_one_commit(branch):
    branch.git("clone", "-q", "--depth=1", branch.project.as_uri(), "../shallow")
    done = branch.run("review", "HEAD", cwd=branch.sandbox.root / "shallow")
    assert done.returncode == 1 and "lacks the parent" in done.stderr


def test_a_call_from_a_subfolder_takes_the_whole_repository(gates):
    gates.plant_bug().write("sub/x.py", "loose_work = 1\n")
    assert gates.review(cwd=gates.project / "sub")["findings"][0]["path"] == "stats.py"
    assert "b/sub/x.py" in gates.shown()


def test_an_unstaged_rename_is_shown_as_one(gates):
    (gates.project / "stats.py").rename(gates.project / "maths.py")
    gates.review()
    assert "rename to maths.py" in gates.shown() and "def mean" not in gates.shown()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["a b.py", "é ü.py", 'q"uo\\te.py', "new\nline.py", "-rf.py", ":(glob)*.py", "a b/c b/d.py", "\udcff.py"]
)
def test_a_finding_is_anchored_in_a_file_with_an_odd_name(gates, name):
    gates.write(name, "pass\nloose_work = 1\n")
    gates.says["reviewer"] = findings(finding(path=name, quote="loose_work = 1"))
    assert [(each["path"], each["line"]) for each in gates.review(MODEL="seat")["findings"]] == [(name, 2)]
    assert gates.run("review", "--format", "sarif", MODEL="seat").returncode == 0


def test_what_is_skipped_is_named_and_never_sent(gates):
    gates.commit({"app.min.js": "old\n", "vendor/other.go": "old\n"})
    gates.commit({"old.pem": "hidden\n", "made.go": "// Code generated by x. DO NOT EDIT.\n" + "\n" * 20})
    files = {
        ".env": ("hidden", "secret file"),
        "old.pem": ("hidden again", "secret file"),
        "logo.png": (b"\0hidden", "binary"),
        "web/package-lock.json": ("hidden", "lock file"),
        "app.min.js": ("hidden", "generated"),
        "made.go": ("// Code generated by x. DO NOT EDIT.\n" + "\n" * 20 + "hidden\n", "generated"),
        "vendor/lib.go": ("hidden", "vendored"),
    }
    for name, (content, _) in files.items():
        gates.write(name, content)
    gates.git("init", "-q", "inner")
    gates.write("stats.py", BUGGY + 'KEY = "ghp_' + "a1" * 18 + '"\n')
    skipped = {each["path"]: each["reason"] for each in gates.review()["skipped"]}
    assert skipped == {"inner/": "another repository", **{name: why for name, (_, why) in files.items()}}
    assert "hidden\n" not in gates.shown() and "ghp_" not in gates.shown()
    assert "- logo.png (binary)" in gates.run("review").stdout


def test_a_committed_secret_stays_hidden_when_it_is_renamed(gates):
    gates.commit({".env": "".join(f"line{n}\n" for n in range(9))})
    gates.git("mv", ".env", "settings.txt")
    gates.commit({"settings.txt": "".join(f"line{n}\n" for n in range(10))})
    assert gates.review("HEAD")["skipped"] == [{"path": "settings.txt", "reason": "secret file"}]


def test_a_file_that_a_read_rule_guards_is_named_and_not_shown(gates):
    write(gates.sandbox.config / "opencode.json", {"permission": {"read": {"appsettings.json": "deny"}}})
    gates.plant_bug().write("appsettings.json", '{"customer": "PRIVATE"}\n')
    assert gates.review()["skipped"] == [{"path": "appsettings.json", "reason": "guarded by a read rule"}]
    assert "PRIVATE" not in gates.shown()
    gates.write("stats.py", "def mean(values):\n    return 0\n")
    gates.commit({"appsettings.json": '{"customer": "STILL PRIVATE"}\n'})
    gates.verify()
    assert "PRIVATE" not in gates.shown("verify")


def test_files_that_become_folders_links_or_pipes(gates):
    gates.commit({"was_file": "x\n", "was_folder/inner.py": "y\n", "pipe": "z\n", "moved/outside.txt": "w\n"})
    for name in ("was_file", "stats.py", "pipe"):
        (gates.project / name).unlink()
    shutil.rmtree(gates.project / "was_folder")
    gates.write("was_file/inner.py", "first_commit\n")
    gates.write("was_folder", "loose_work\n")
    (gates.project / "stats.py").symlink_to(write(gates.sandbox.home / "outside.txt", "base_work\n"))
    shutil.rmtree(gates.project / "moved")
    (gates.project / "moved").symlink_to(gates.sandbox.home)
    os.mkfifo(gates.project / "pipe")
    assert gates.review()["skipped"] == [{"path": "pipe", "reason": "unreadable"}]
    assert seen(gates) == ["first_commit", "loose_work"]


def test_a_merge_conflict_is_reviewed_as_it_stands(gates):
    gates.conflict()
    gates.review()
    assert "+<<<<<<< HEAD" in gates.shown()


def test_a_sparse_checkout_shows_no_deletions(gates):
    gates.commit({"in/a.py": "a\n", "out/b.py": "b\n"})
    gates.git("sparse-checkout", "set", "--sparse-index", "in")
    gates.write("in/a.py", "loose_work\n")
    assert gates.review()["scope"] == "1 uncommitted file"


def test_the_users_git_configuration_changes_nothing(gates):
    gates.commit({"stats.py": BEFORE + "\n", "é.py": "a\n"})
    gates.plant_bug().write("é.py", "b\n")
    gates.write("new.py", "c\n")
    gates.review()
    plain = gates.shown()
    ran = gates.sandbox.root / "ran"
    program = write(gates.sandbox.root / "hooks" / "post-index-change", f"#!/bin/sh\n: >{ran}\n")
    program.chmod(0o755)
    write(gates.project / ".git/info/attributes", "*.py diff=odd\n")
    gates.git("update-index", "--split-index")
    settings = (
        "diff.noprefix=true diff.mnemonicPrefix=true color.ui=always color.diff=always diff.context=0 "
        "diff.relative=true diff.suppressBlankEmpty=true core.quotePath=true status.showUntrackedFiles=no "
        f"diff.external={program} diff.odd.textconv={program} core.pager={program} core.fsmonitor={program} "
        f"core.hooksPath={program.parent} core.splitIndex=true core.bigFileThreshold=1 diff.orderFile=/missing "
        "core.autocrlf=true core.safecrlf=true"
    )
    for setting in settings.split():
        gates.git("config", "--global", *setting.split("="))
    gates.review()
    assert gates.shown() == plain and not ran.exists()


@pytest.mark.parametrize("target", ["nosuch", "main..nosuch", "main..--output=x", "..main"])
def test_an_unknown_target_is_a_usage_error(gates, target):
    done = gates.run("review", target)
    assert done.returncode == 2 and "neither a ref nor a commit" in done.stderr


@pytest.mark.parametrize("gate", ["review", "verify"])
def test_outside_a_repository(gates, gate):
    done = gates.run(gate, cwd=gates.sandbox.home)
    assert done.returncode == 1 and "not in a git work tree" in done.stderr
