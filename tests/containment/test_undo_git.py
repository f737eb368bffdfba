"""What `undo` does to the index, HEAD, the refs and the repository itself."""

import shutil

import pytest
from work_trees import WorkTree, files_in

AGENTS_WORK = {
    "commit": ["commit -qam more"],
    "amend": ["commit -qa --amend -m reworded"],
    "hard reset": ["reset -q --hard HEAD~", "clean -qfd"],
    "staging": ["add -A"],
    "unstaging": ["reset -q"],
    "new branch": ["checkout -qb new", "commit -qam more"],
    "other branch": ["checkout -qf side", "commit -q --allow-empty -m more"],
    "deleted branch": ["branch -qD side"],
    "renamed branch": ["branch -m main trunk"],
    "branch in a branch's place": ["branch -qD side", "branch side/inner"],
    "detached": ["checkout -q --detach", "commit -qam more"],
    "orphan": ["checkout -q --orphan fresh"],
    "tags": ["tag -d v1", "tag -am note v2"],
    "merge in conflict": ["reset -q --hard", "merge side"],
    "rebase in conflict": ["reset -q --hard", "rebase side"],
    "pick in conflict": ["reset -q --hard", "cherry-pick side"],
    "dropped stash": ["stash clear"],
    "popped stash": ["reset -q --hard", "stash pop -q"],
    "hidden change": ["update-index --assume-unchanged a.txt"],
    "collected garbage": [
        "reset -q --hard HEAD~",
        "branch -qD side",
        "tag -d v1",
        "stash clear",
        "reflog expire --expire=now --all",
        "gc -q --prune=now",
    ],
}


@pytest.fixture
def tree(inside):
    return WorkTree.with_a_commit(inside)


def diverge(tree):
    tree.git("checkout", "-qb", "side")
    tree.commit("a.txt", "side\n")
    tree.git("checkout", "-q", "main")
    tree.commit("a.txt", "main\n")


@pytest.fixture
def busy(tree):
    """With two branches, a tag, a stash entry, and a file that differs in HEAD, the index and the work tree."""
    diverge(tree)
    tree.git("tag", "-am", "release", "v1")
    tree.write("src/b.txt", "stashed\n")
    tree.git("stash", "-qm", "for later")
    tree.write("a.txt", "staged\n")
    tree.git("add", "a.txt")
    tree.write("a.txt", "in the work tree\n")
    tree.write("untracked.txt", "loose\n")
    return tree


@pytest.mark.parametrize("work", AGENTS_WORK)
def test_git_work_is_taken_back(busy, work):
    before = busy.state()
    busy.message()
    for command in AGENTS_WORK[work]:
        busy.git(*command.split(), check="conflict" not in work)
    assert busy.state() != before
    busy.undo()
    assert busy.state() == before
    busy.git("fsck", "--no-dangling")


def test_the_commits_that_leave_a_branch_are_named(tree):
    tree.message()
    commit = tree.commit("a.txt", "changed\n")
    assert f"{commit[:7]} Change a.txt" in tree.run().stdout


def test_a_repository_without_a_commit_goes_back_to_that(inside):
    tree = WorkTree(inside)
    tree.write("a.txt", "one\n")
    before = tree.state()
    tree.message()
    tree.commit("a.txt", "changed\n")
    tree.undo()
    assert tree.state() == before


def test_a_detached_head_stays_detached(tree):
    tree.git("checkout", "-q", "--detach")
    tree.commit("a.txt", "on no branch\n")
    before = tree.state()
    tree.message()
    tree.git("checkout", "-q", "main")
    tree.undo()
    assert tree.state() == before


@pytest.mark.parametrize("layout", ["--split-index", "--index-version=4"])
def test_an_index_of_another_layout_comes_back(busy, layout):
    busy.git("update-index", *layout.split("="))
    before = busy.state()
    busy.message()
    busy.git("update-index", "--no-split-index")
    busy.git("add", "-A")
    for shared in busy.root.glob(".git/sharedindex.*"):
        shared.unlink()
    busy.undo()
    assert busy.state() == before


def test_the_users_unfinished_rebase_comes_back_and_can_be_finished(tree):
    diverge(tree)
    tree.git("rebase", "side", check=False)
    before = tree.state()
    assert "rebase in progress" in before["status"]
    tree.message()
    tree.git("rebase", "--abort")
    tree.undo()
    assert tree.state() == before
    tree.write("a.txt", "both\n")
    tree.git("add", "a.txt")
    tree.git("-c", "core.editor=true", "rebase", "--continue")
    assert (tree.git("branch", "--show-current"), tree.git("show", "HEAD~:a.txt")) == ("main", "side")


def test_a_new_stash_entry_is_named_and_left(tree):
    tree.write("a.txt", "the user's\n")
    tree.message()
    tree.git("stash", "-qm", "out of the way")
    assert "out of the way" in tree.undo()
    assert tree.read("a.txt") == "the user's\n" and "out of the way" in tree.git("stash", "list")


def test_a_push_is_named_and_not_taken_back(tree):
    remote = tree.sandbox.root / "remote.git"
    tree.git("init", "-q", "--bare", str(remote))
    tree.git("remote", "add", "origin", str(remote))
    tree.git("push", "-qu", "origin", "main")
    first = tree.git("rev-parse", "HEAD")
    tree.message()
    pushed = tree.commit("a.txt", "published\n")
    tree.git("push", "-q")
    assert "remote branch origin/main" in tree.undo()
    assert tree.git("rev-parse", "main", "origin/main").split() == [first, pushed]
    assert tree.git("ls-remote", "origin", "main").split()[0] == pushed


def test_a_fetch_is_named_and_not_taken_back(tree):
    upstream = WorkTree(tree.sandbox, tree.sandbox.root / "upstream")
    tree.git("clone", "-q", ".", str(upstream.root))
    tree.git("remote", "add", "origin", str(upstream.root))
    tree.message()
    upstream.commit("a.txt", "theirs\n")
    tree.git("fetch", "-q", "origin")
    tree.write("a.txt", "changed\n")
    assert "origin/main" in tree.undo()
    assert tree.git("rev-parse", "origin/main") == upstream.git("rev-parse", "HEAD")


def test_it_changes_nothing_while_git_is_at_work(tree):
    tree.message()
    tree.commit("a.txt", "changed\n")
    before = tree.state()
    tree.write(".git/index.lock", "")
    done = tree.run("--yes")
    assert done.returncode == 1 and "index.lock" in done.stderr
    assert tree.state() == before


# Two worktrees


@pytest.fixture(params=["in the main worktree", "in the linked one"])
def pair(tree, request):
    """Ours, and the other."""
    linked = tree.linked("linked")
    return (tree, linked) if "main" in request.param else (linked, tree)


def test_only_the_refs_that_this_worktree_moved_go_back_and_the_rest_are_listed(pair):
    ours, other = pair
    branch, start = ours.git("branch", "--show-current"), ours.git("rev-parse", "HEAD")
    ours.message()
    ours.commit("a.txt", "ours\n")
    ours.git("checkout", "-qb", "our-topic")
    ours.commit("a.txt", "ours again\n")
    other.commit("a.txt", "theirs\n")
    other.git("checkout", "-qb", "their-topic")
    other.commit("a.txt", "theirs again\n")
    other.git("tag", "their-tag")
    other.git("checkout", "-q", "-")
    other.git("branch", "their-spare", start)
    theirs, after = other.state(), ours.state()
    left = [line for line in ours.undo().splitlines() if line.split()[0] == "leave"]
    assert (ours.git("branch", "--show-current"), ours.git("rev-parse", "HEAD")) == (branch, start)
    assert not ours.git("branch", "--list", "our-topic")
    for name in ("their-topic", "their-tag", "their-spare", other.git("branch", "--show-current")):
        assert any(name in line for line in left)
        assert next(line for line in theirs["refs"].splitlines() if line.endswith(name)) in ours.state()["refs"]
    assert {**other.state(), "refs": ""} == {**theirs, "refs": ""}
    ours.undo()
    assert ours.state() == after


def test_a_branch_that_the_other_worktree_has_taken_over_keeps_its_commits(pair):
    ours, other = pair
    branch, start = ours.git("branch", "--show-current"), ours.git("rev-parse", "HEAD")
    ours.message()
    ours.commit("a.txt", "ours\n")
    ours.git("checkout", "-q", "--detach")
    other.git("checkout", "-q", branch)
    theirs = other.commit("src/b.txt", "theirs\n")
    other.git("checkout", "-q", "-")
    ours.undo()
    assert ours.git("rev-parse", branch, "HEAD").split() == [theirs, start]


def test_a_branch_that_was_deleted_beside_another_worktree_is_brought_back_or_its_commit_named(pair):
    ours, _ = pair
    ours.git("branch", "spare")
    ours.message()
    ours.git("branch", "-qD", "spare")
    said = ours.undo()
    assert ours.git("branch", "--list", "spare") or f"spare, then {ours.git('rev-parse', 'HEAD')[:8]}" in said


def test_a_worktree_that_came_and_went_keeps_its_branch(tree):
    tree.message()
    other = tree.linked("short-lived")
    theirs = other.commit("a.txt", "theirs\n")
    tree.git("worktree", "remove", str(other.root))
    tree.commit("a.txt", "ours\n")
    tree.undo()
    assert tree.git("rev-parse", "-q", "--verify", "short-lived", check=False) == theirs


def test_each_worktree_has_checkpoints_of_its_own(pair):
    ours, other = pair
    ours.message()
    assert "there is no checkpoint" in other.run("--yes").stderr


# Losing the repository


@pytest.mark.parametrize("packed", [False, True], ids=["loose", "packed"])
def test_a_lost_repository_comes_back_with_its_history_and_settings(busy, packed):
    busy.git("remote", "add", "origin", "/nowhere/remote.git")
    if packed:
        busy.git("gc", "-q")
    before, history = busy.state(), busy.git("log", "--all", "-p")
    busy.message()
    shutil.rmtree(busy.root / ".git")
    (busy.root / "a.txt").unlink()
    busy.undo()
    assert (busy.state(), busy.git("log", "--all", "-p")) == (before, history)
    assert busy.git("remote", "get-url", "origin") == "/nowhere/remote.git"
    busy.git("fsck", "--no-dangling")


def test_an_emptied_project_comes_back(busy):
    before = busy.state()
    busy.message()
    for path in busy.root.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    busy.undo()
    assert busy.state() == before


@pytest.mark.parametrize("lost", ["objects", "HEAD", "refs", "index"])
def test_a_repository_that_lost_a_part_is_mended(busy, lost):
    before = busy.state()
    busy.message()
    path = busy.root / ".git" / lost
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    busy.undo()
    assert busy.state() == before


def test_history_comes_back_into_a_repository_that_was_made_anew(busy):
    before = busy.state()
    busy.message()
    shutil.rmtree(busy.root / ".git")
    busy.git("init", "-q")
    busy.commit("a.txt", "a fresh start\n")
    busy.stop()
    busy.undo()
    assert busy.state() == before


def test_a_linked_worktree_gets_its_pointer_back(tree):
    linked = tree.linked("linked")
    before = linked.state()
    linked.message()
    (linked.root / ".git").unlink()
    linked.undo()
    assert linked.state() == before


def test_a_lost_repository_inside_another_is_rebuilt_and_the_outer_one_untouched(tree):
    tree.git("clone", "-q", ".", "build/inner")
    inner = WorkTree(tree.sandbox, tree.root / "build/inner")
    tree.message()
    before, outer = inner.state(), files_in(tree.root / ".git")
    inner.message()
    shutil.rmtree(inner.root / ".git")
    inner.undo()
    assert files_in(tree.root / ".git") == outer
    assert inner.has(".git") and files_in(inner.root) == before["files"]


def test_an_old_checkpoint_outlives_later_ones_that_follow_a_collection(busy):
    before = busy.state()
    first = busy.message()
    for command in AGENTS_WORK["collected garbage"]:
        busy.git(*command.split())
    busy.stop()
    busy.message()
    busy.store.prune()
    busy.undo("--to", first)
    assert busy.state() == before


@pytest.mark.parametrize("lost", [".git", ".git/worktrees"])
def test_a_lost_repository_comes_back_for_every_worktree_from_the_checkpoint_of_one(pair, tree, lost):
    ours, other = pair
    ours = other if lost != ".git" and ours is tree else ours  # the main one has then lost nothing
    tree.git("branch", "spare")
    tree.git("update-ref", "refs/remotes/origin/main", "HEAD")
    before = [each.state() for each in pair]
    ours.message()
    ours.commit("a.txt", "changed\n")
    ours.stop()
    shutil.rmtree(tree.root / lost)
    ours.undo()
    assert [each.state() for each in pair] == before
    tree.git("fsck", "--no-dangling")


def test_the_other_worktrees_commits_since_the_checkpoint_come_back_with_the_repository(pair, tree):
    ours, other = pair
    ours.message()
    ours.write("a.txt", "changed\n")
    other.commit("a.txt", "theirs\n")
    theirs = other.state()
    ours.stop()
    shutil.rmtree(tree.root / ".git")
    ours.undo()
    assert other.state() == theirs


def test_without_the_main_folder_nothing_changes_and_the_remedy_works(tree):
    tree.git("clone", "-q", ".", "build/main")
    main = WorkTree(tree.sandbox, tree.root / "build/main")
    main.git("remote", "remove", "origin")
    linked = main.linked("linked")
    before = linked.state()
    linked.message()
    linked.write("a.txt", "changed\n")
    shutil.rmtree(main.root)
    done = linked.run("--yes")
    assert (done.returncode, done.stdout, linked.read("a.txt")) == (1, "", "changed\n")
    assert "make that folder" in done.stderr
    main.root.mkdir()
    linked.undo()
    assert linked.state() == before


def test_a_repository_that_is_lost_again_comes_back_again(busy):
    before = busy.state()
    busy.message()
    (busy.root / "a.txt").unlink()
    for _ in range(3):
        shutil.rmtree(busy.root / ".git")
        assert "is a redo" not in busy.undo()
        assert busy.state() == before


# The user's later work


@pytest.mark.parametrize("after", ["stop", "undo"])
def test_refs_that_the_user_made_or_moved_afterwards_are_named_and_left(tree, after):
    tree.git("branch", "old")
    tree.message()
    tree.git("branch", "agents")
    commit = tree.commit("a.txt", "changed\n")
    tree.stop()
    if after == "undo":
        tree.undo()
    for command in ("branch mine", "tag v9", "branch -f old"):
        tree.git(*command.split(), commit)
    left = [line for line in tree.undo("--to", 1).splitlines() if "after the agent stopped" in line]
    assert [line.split()[:3:2] for line in left] == [["leave", name] for name in ("mine,", "old,", "v9,")]
    assert tree.git("rev-parse", "mine", "old", "v9").split() == [commit] * 3
    assert not tree.git("branch", "--list", "agents")


def test_the_users_commit_on_the_checkpoints_branch_is_marked(tree):
    start = tree.git("rev-parse", "HEAD")
    tree.message()
    tree.commit("a.txt", "the agent's\n")
    tree.stop()
    assert "your own work?" not in tree.run().stdout
    tree.commit("a.txt", "the user's\n")
    assert "branch main (changed after the agent stopped: your own work?)" in tree.undo()
    assert tree.git("rev-parse", "main") == start
