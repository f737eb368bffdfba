"""Taking checkpoints: it shows nowhere, runs nothing of the repository's, and keeps a private store of bounded size."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from work_trees import WorkTree, files_in

import opencode_tools as tools

TOKEN = "ghp_" + "a1B2c3D4e5" * 3 + "f6G7h8"
DAY_MS = 86_400_000


@pytest.fixture
def tree(inside):
    return WorkTree.with_a_commit(inside)


def test_a_checkpoint_changes_no_byte_of_the_project_or_its_repository(tree):
    tree.write("a.txt", "staged\n")
    tree.git("add", "a.txt")
    tree.write("untracked.txt", "loose\n")
    os.utime(tree.root / "src/b.txt", (1, 1))  # `git status` would write the index anew
    before = files_in(tree.root, skipping=())
    tree.message()
    tree.stop()
    tree.store.prune()
    tree.run("--list")
    tree.run()
    assert files_in(tree.root, skipping=()) == before


def test_neither_a_checkpoint_nor_an_undo_runs_a_program_that_the_repository_names(tree):
    ran = tree.sandbox.root / "ran"
    program = tree.write(".git/program", f'#!/bin/sh\necho "$0 $*" >> {ran}\n')
    program.chmod(0o755)
    tree.write(".gitattributes", "* filter=f diff=f\n")
    tree.write("src/b.txt", "stashed\n")
    tree.git("stash", "-q")
    before = files_in(tree.root)
    settings = (tree.root / ".git/config").read_text()
    keys = "core.fsmonitor core.pager filter.f.clean filter.f.smudge diff.f.textconv diff.external gpg.program"

    def arm():
        for hook in ("reference-transaction", "post-index-change", "post-checkout", "pre-auto-gc"):
            shutil.copy(program, tree.root / ".git/hooks" / hook)
        for key in keys.split():
            tree.git("config", key, str(program))
        tree.git("config", "log.showSignature", "true")

    arm()
    tree.message()
    tree.write(".git/config", settings)
    for hook in (tree.root / ".git/hooks").iterdir():
        hook.unlink()
    tree.commit("a.txt", "changed\n")
    arm()
    tree.undo()
    assert files_in(tree.root) == before
    assert not ran.exists(), ran.read_text()


@pytest.mark.parametrize(("name", "path"), [("DIR", ""), ("INDEX_FILE", "index"), ("OBJECT_DIRECTORY", "objects")])
def test_gits_variables_in_the_environment_never_lead_it_into_another_repository(tree, monkeypatch, name, path):
    other = tree.sandbox.root / "other"
    tree.git("clone", "-q", "--no-hardlinks", ".", str(other))
    theirs = files_in(other, skipping=())
    tree.message()
    tree.commit("a.txt", "changed\n")
    monkeypatch.setenv(f"GIT_{name}", str(other / ".git" / path))
    for work in (tree.stop, lambda: tools.dispatch(["undo", "--yes"])):
        with suppress(tools.Problem):
            work()
    assert files_in(other, skipping=()) == theirs
    assert tree.git("status", "--porcelain") == ""


def test_only_the_user_can_enter_the_store(tree):
    tree.sandbox.state.mkdir(parents=True, mode=0o755)
    tree.message()
    assert (tree.sandbox.state / "checkpoints").stat().st_mode & 0o777 == 0o700
    assert tools.inside(tree.store.folder, str(tree.sandbox.state / "checkpoints"))


def test_no_credential_of_a_message_or_a_remote_is_stored(tree):
    tree.git("remote", "add", "origin", f"https://me:{TOKEN}@forge.invalid/a.git")
    tree.git("config", "http.extraHeader", f"Authorization: Bearer {TOKEN}")
    tree.message(f"Use {TOKEN} to push.")
    assert TOKEN.encode() not in tree.stored_bytes()
    assert "to push." in tree.run("--list").stdout


def test_a_folder_that_is_no_repository_or_holds_the_home_gets_no_checkpoint(inside):
    plain = inside.root / "plain"
    plain.mkdir()
    inside.git("init", "-q", str(inside.home))
    for folder, why in ((plain, "not a git repository"), (inside.home, "home folder")):
        with pytest.raises(tools.Problem, match=why):
            WorkTree(inside, folder).message()
        assert why in inside.run("undo", cwd=folder).stderr
    assert not (inside.state / "checkpoints").exists()


def test_a_file_that_is_about_to_change_is_held_with_its_present_bytes(tree):
    path = str(tree.root / "a.txt")
    first = tree.message()
    assert tree.store.take("change", holding=[path]).number == first
    tree.write("a.txt", "saved meanwhile\n")
    second = tree.store.take("change", holding=[path, str(tree.root / "not yet there")]).number
    tree.write("a.txt", "the agent's\n")
    tree.undo("--to", second)
    assert tree.read("a.txt") == "saved meanwhile\n"


@pytest.mark.parametrize(("name", "size"), [("run.log", 1), (".env", 1), ("big", tools.MAX_CHECKPOINT_FILE_BYTES + 1)])
def test_it_does_not_claim_to_hold_a_file_that_it_leaves_out(tree, name, size):
    os.truncate(tree.write(name, ""), size)
    with pytest.raises(tools.Problem, match=f"no checkpoint holds {name}"):
        tree.store.take("change", holding=[str(tree.root / name)])


def test_a_pipe_in_the_project_does_not_hold_it_up(tree):
    tree.message()
    (tree.root / "a.txt").unlink()
    for name in ("a.txt", "pipe"):
        os.mkfifo(tree.root / name)
    tree.stop()
    tree.undo()
    assert (tree.root / "a.txt").is_file() and (tree.root / "pipe").is_fifo()


def test_checkpoints_that_are_taken_at_once_each_get_a_number(tree):
    with ThreadPoolExecutor(4) as threads:
        numbers = threads.map(lambda n: WorkTree(tree.sandbox).message(session=f"ses_{n}"), range(4))
    assert sorted(numbers) == [1, 2, 3, 4]


@pytest.mark.parametrize("name", ["files/index.lock", "files/index", "notes.json", "taken/2/checkpoint.json"])
def test_a_damaged_file_in_the_store_stops_neither_undo_nor_the_next_checkpoint(tree, name):
    tree.message()
    tree.write("a.txt", "changed\n")
    tree.stop()
    with open(f"{tree.store.folder}/{name}", "w") as file:
        file.write("{")
    tree.store.take("change")
    tree.undo("--to", 1)
    assert tree.read("a.txt") == "one\n"


def test_refs_that_stay_as_they_are_take_no_more_space_and_are_read_once(tree):
    commit = tree.git("rev-parse", "HEAD")
    tree.write(".git/packed-refs", "".join(f"{commit} refs/tags/v{number}\n" for number in range(2000)))
    tree.message()
    first = tree.store.own_bytes()
    for number in range(10):
        tree.write("a.txt", f"{number}\n")
        tree.store.take("change")
    assert tree.store.own_bytes() - first < 400_000  # the refs come to 130,000 bytes
    tree.git("tag", "new")
    tree.stop()
    *same, last = (each.state.refs for each in tools.Checkpoints(str(tree.root)).all())
    assert len(same) == 11 and all(refs is same[0] for refs in same)
    assert last.keys() - same[0].keys() == {"refs/tags/new"}


def test_a_checkpoint_whose_refs_are_lost_is_not_taken_for_one_with_none_and_spoils_no_later_one(tree):
    tree.message()
    with open(tree.store.folder_of(1) + "/shared.json", "w"):
        tree.stop()
    assert [(each.number, list(each.state.refs)) for each in tree.store.all()] == [(2, ["refs/heads/main"])]


def test_undo_leaves_no_record_of_ours_in_the_repository(tree):
    tree.message()
    tree.commit("a.txt", "changed\n")
    tree.undo()
    assert not list(tree.root.glob(".git/*.json"))


# Pruning


def age(monkeypatch, days):
    now = tools.now_ms
    monkeypatch.setattr(tools, "now_ms", lambda: now() + days * DAY_MS)


def turns(tree, count, content):
    for number in range(count):
        tree.write("data", content(number))
        tree.message()
        tree.stop()


def test_old_checkpoints_go_with_the_bytes_that_only_they_held(tree, monkeypatch):
    turns(tree, 2, "old draft {}".format)
    age(monkeypatch, 29)
    tree.store.prune()
    assert tree.store.numbers() == [1, 2, 3, 4]
    turns(tree, 2, "new draft {}".format)
    age(monkeypatch, 2)
    tree.store.prune()
    assert tree.store.numbers() == [5, 6, 7, 8]
    assert b"old draft" not in tree.stored_bytes()
    tree.undo("--to", 5)
    assert tree.read("data") == "new draft 0"


def test_the_oldest_go_until_the_store_is_within_its_size(tree, monkeypatch):
    monkeypatch.setattr(tools, "MAX_CHECKPOINT_STORE_BYTES", 1_500_000)
    contents = [os.urandom(300_000) for _ in range(7)]
    turns(tree, 7, contents.__getitem__)
    tree.store.prune()
    assert sum(len(each[0]) for each in files_in(tree.store.folder).values()) <= 1_500_000
    oldest, *_, newest = tree.store.numbers()
    assert 1 < oldest < 13 and newest == 14
    tree.undo("--to", oldest)
    assert (tree.root / "data").read_bytes() == contents[(oldest - 1) // 2]


def test_the_checkpoint_of_the_latest_message_outlives_any_pruning(tree, monkeypatch):
    before = tree.state()
    tree.message()
    for number in range(4):
        tree.commit("a.txt", f"{number}\n")
        tree.store.take("change", "ses_1")
    age(monkeypatch, 99)
    monkeypatch.setattr(tools, "MAX_CHECKPOINT_STORE_BYTES", 1000)
    tree.store.prune()
    tree.undo()
    assert tree.state() == before


def test_a_project_too_large_for_the_store_gets_no_checkpoint(tree, monkeypatch):
    monkeypatch.setattr(tools, "MAX_CHECKPOINT_STORE_BYTES", 100_000)
    tree.write("data", os.urandom(200_000))
    with pytest.raises(tools.Problem, match="larger than"):
        tree.message()
    assert tree.store.numbers() == []


def test_purge_deletes_the_checkpoints_and_says_so_and_leaves_the_repository_whole(tree):
    tree.write("notes.txt", "only in the store\n")
    tree.message()
    before = files_in(tree.root, skipping=())
    assert "checkpoints" not in tree.sandbox.run("purge", "--before", "1d").stdout
    assert tree.store.numbers() == [1]
    assert "the checkpoints of 1 project" in tree.sandbox.run("purge").stdout
    assert b"only in the store" not in tree.stored_bytes()
    assert files_in(tree.root, skipping=()) == before
    assert tree.message() == 1


def test_an_older_plugin_can_read_the_checkpoint_that_takes_an_undo_back(tree):
    tree.message()
    tree.write("work.txt", "mine\n")
    tree.undo()
    record = tools.parse_file(tree.store.folder_of(2) + "/checkpoint.json", tools.parse_json_object)
    assert tools.ProjectState(**record["state"]) == tree.store.get(2).state
    tree.undo("--to", 2)
    assert tree.read("work.txt") == "mine\n"


def test_the_commits_of_a_worktree_that_has_gone_are_not_the_agents(tree):
    other = tree.linked("other")
    checkpoint = tree.store.get(tree.message())
    other.commit("a.txt", "theirs\n")
    tree.git("worktree", "remove", str(other.root))
    assert tools.changes_since(tree.store, checkpoint)["commits"] == []
