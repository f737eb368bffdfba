"""What `undo` does to the files of a project, and what it leaves alone."""

import os
import re
import shutil

import pytest
from harness.sandbox import write
from work_trees import WorkTree, files_in

import opencode_tools as tools

ODD_NAMES = ["with space", "new\nline", "-rf", ":(glob)*", "[a].txt", 'quo"te\\', "é́", os.fsdecode(b"\xff"), "x\x1b[2J"]


@pytest.fixture
def tree(inside):
    return WorkTree.with_a_commit(inside)


def oversized(tree, name):
    os.truncate(tree.write(name, ""), tools.MAX_CHECKPOINT_FILE_BYTES + 1)


def line_about(name, said):
    return next(line for line in said.splitlines() if name in line)


def test_changed_deleted_and_new_files_go_back_whether_tracked_or_not(tree):
    tree.write("a.txt", "the user's, not committed\n")
    tree.write("notes/draft.md", "never added\n")
    before = tree.state()
    tree.message()
    tree.write("a.txt", "the agent's\n")
    shutil.rmtree(tree.root / "src")
    shutil.rmtree(tree.root / "notes")
    tree.write("new/deep/c.txt", "three\n")
    tree.undo()
    assert tree.state() == before
    assert not tree.has("new")


def test_it_shows_each_change_and_makes_none_unless_told_to(tree):
    tree.message("Tidy up.")
    tree.write("a.txt", "changed\n")
    (tree.root / "src/b.txt").unlink()
    tree.write("c.txt", "new\n")
    before = tree.state()
    done = tree.sandbox.run("undo", stdin="y\n")  # which is no terminal
    assert done.returncode == 1 and "Tidy up." in done.stdout and "--yes" in done.stdout
    lines = [line_about(name, done.stdout).split() for name in ("a.txt", "src/b.txt", "c.txt")]
    assert lines == [["restore", "a.txt"], ["bring", "back", "src/b.txt"], ["remove", "c.txt"]]
    assert (tree.state(), tree.store.numbers()) == (before, [1])


def test_bytes_come_back_exactly_whatever_git_would_convert(tree):
    tree.git("config", "core.autocrlf", "true")
    tree.git("config", "--global", "core.safecrlf", "true")
    tree.git("config", "--global", "filter.upper.clean", "tr a-z A-Z")
    tree.git("config", "--global", "filter.upper.smudge", "tr a-z A-Z")
    attributes = "* text=auto\n*.bat eol=crlf\n*.up filter=upper\n*.c ident\n*.ps1 working-tree-encoding=UTF-16\n"
    contents = {
        "mixed.txt": b"one\r\ntwo\nthree\r",
        "unix.bat": b"one\ntwo\n",
        "quiet.up": b"lower case\n",
        "id.c": b"$Id: mine $\n$Id$\n",
        "wide.ps1": "text\n".encode("utf-16"),
        "binary": bytes(range(256)),
        "empty": b"",
    }
    for name, content in {".gitattributes": attributes, **contents}.items():
        tree.write(name, content)
    before = files_in(tree.root)
    tree.message()
    for name in contents:
        tree.write(name, "overwritten\n")
    tree.undo()
    assert files_in(tree.root) == before


def test_a_change_of_line_endings_alone_is_taken_back(tree):
    tree.git("config", "--global", "core.autocrlf", "input")
    tree.write("a.txt", b"one\r\n")
    tree.message()
    tree.write("a.txt", b"one\n")
    tree.undo()
    assert (tree.root / "a.txt").read_bytes() == b"one\r\n"


def test_an_edit_that_keeps_the_size_and_the_time_is_seen(tree):
    path = tree.root / "a.txt"
    tree.message()
    times = path.stat()
    path.write_text("ONE\n")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    tree.undo()
    assert tree.read("a.txt") == "one\n"


@pytest.mark.parametrize(("was", "becomes"), [(0o755, 0o644), (0o644, 0o755), (0o600, 0o600), (0o700, 0o700)], ids=oct)
def test_a_file_gets_its_mode_back(tree, was, becomes):
    tree.git("config", "core.fileMode", "false")
    (tree.root / "a.txt").chmod(was)
    tree.message()
    tree.write("a.txt", "changed\n").chmod(becomes)
    tree.undo()
    assert files_in(tree.root)["a.txt"] == (b"one\n", was)


def test_a_private_file_that_was_deleted_comes_back_private(tree):
    tree.write("diary.txt", "for my eyes\n").chmod(0o600)
    tree.message()
    (tree.root / "diary.txt").unlink()
    tree.undo()
    assert oct(files_in(tree.root)["diary.txt"][1]) == "0o600"


def test_files_folders_and_links_that_took_each_others_place_go_back(tree):
    (tree.root / "dangling").symlink_to("nowhere")
    (tree.root / "folder link").symlink_to("src")
    before = tree.state()
    tree.message()
    for name in ("dangling", "folder link", "a.txt"):
        (tree.root / name).unlink()
    shutil.rmtree(tree.root / "src")
    for name in ("dangling", "folder link/inner", "a.txt/inner", "src"):
        tree.write(name, "in its place\n")
    after = tree.state()
    tree.undo()
    assert tree.state() == before
    tree.undo()
    assert tree.state() == after


def test_nothing_is_read_written_or_removed_through_a_link(tree):
    outside = tree.sandbox.root / "outside"
    for name in ("b.txt", "target"):
        write(outside / name, "not the project's\n")
    before, theirs = tree.state(), files_in(outside)
    tree.message()
    shutil.rmtree(tree.root / "src")
    (tree.root / "a.txt").unlink()
    (tree.root / "src").symlink_to(outside)
    (tree.root / "a.txt").symlink_to(outside / "target")
    tree.undo()
    assert (tree.state(), files_in(outside)) == (before, theirs)
    assert b"not the project's" not in tree.stored_bytes()


def test_odd_names_come_back_and_go_and_are_shown_as_text(tree):
    for name in ODD_NAMES:
        tree.write(f"{name}", "was here\n")
    before = tree.state()
    tree.message()
    for name in ODD_NAMES:
        (tree.root / name).rename(tree.root / f"{name}.new")
    assert "\x1b" not in tree.undo()
    assert tree.state() == before


def test_an_undo_is_undone_by_the_next_or_by_the_command_that_it_names(tree):
    before = tree.state()
    tree.message()
    tree.commit("a.txt", "committed\n")
    tree.git("checkout", "-qb", "topic")
    tree.write("staged.txt", "staged\n")
    tree.git("add", "staged.txt")
    tree.write("loose.txt", "untracked\n")
    after = tree.state()
    number = re.search(r"undo --to (\d+)", tree.undo())[1]
    assert tree.state() == before
    tree.undo("--to", number)
    assert tree.state() == after
    tree.undo()
    assert tree.state() == before


def test_the_users_later_work_is_named_first_and_kept_in_a_copy(tree):
    tree.message()
    for number in range(100):
        tree.write(f"generated/{number}.txt", "the agent's\n")
    tree.stop()
    tree.write("src/b.txt", "the user's edit\n")
    tree.write("zebra.txt", "the user's new file\n")
    later = tree.state()
    said = tree.undo()
    assert all("your own work" in line_about(name, said) for name in ("src/b.txt", "zebra.txt"))
    assert "your own work" not in line_about("generated/", said)
    tree.undo()
    assert tree.state() == later


def test_nothing_is_undone_if_the_project_changes_while_the_question_is_open(tree, monkeypatch):
    tree.message()
    tree.write("a.txt", "the agent's\n")
    monkeypatch.setattr(tools, "is_confirmed", lambda _: tree.write("src/b.txt", "saved meanwhile\n"))
    with pytest.raises(tools.Problem, match="changed meanwhile"):
        tools.dispatch(["undo"])
    assert (tree.read("a.txt"), tree.read("src/b.txt")) == ("the agent's\n", "saved meanwhile\n")


@pytest.mark.parametrize("by", [".gitignore", ".git/info/exclude", "the user's file", "core.excludesFile"])
def test_ignored_files_are_neither_copied_nor_touched(tree, by):
    places = {"the user's file": tree.sandbox.home / ".config/git/ignore", "core.excludesFile": tree.sandbox.home / "i"}
    tree.write(places.get(by, by), "*.tmp\n")
    if by == "core.excludesFile":
        tree.git("config", "--global", by, str(places[by]))
    tree.write("old.tmp", "ignored bytes\n")
    tree.message()
    tree.write("old.tmp", "changed\n")
    tree.write("made/new.tmp", "new\n")
    tree.write("made/new.txt", "new\n")
    tree.undo()
    assert (tree.read("old.tmp"), tree.has("made/new.tmp"), tree.has("made/new.txt")) == ("changed\n", True, False)
    assert b"ignored bytes" not in tree.stored_bytes()


def test_a_tracked_file_is_held_though_it_is_ignored_or_secret(tree):
    for name in ("kept.log", ".env"):
        tree.write(name, "committed\n")
        tree.git("add", "-f", name)
    before = tree.state()
    tree.message()
    tree.write("kept.log", "changed\n")
    (tree.root / ".env").unlink()
    tree.undo()
    assert tree.state() == before


def test_removing_the_gitignore_does_not_make_ignored_files_look_new(tree):
    tree.write("build/out.bin", "took hours\n")
    tree.write("run.log", "kept\n")
    before = tree.state()
    tree.message()
    (tree.root / ".gitignore").unlink()
    assert "leave" in line_about("build/out.bin", tree.undo())
    assert tree.state() == before


def test_emptying_gits_own_list_of_excludes_does_not_make_ignored_files_look_new(tree):
    tree.write(".git/info/exclude", "scratch.txt\n")
    tree.write("scratch.txt", "the user's\n")
    tree.message()
    tree.write(".git/info/exclude", "")
    tree.write("a.txt", "changed\n")
    tree.undo()
    assert tree.has("scratch.txt")


def test_a_file_that_the_agent_hid_by_a_new_ignore_rule_is_still_restored(tree):
    tree.write("notes.txt", "the user's\n")
    before = tree.state()
    tree.message()
    tree.write(".gitignore", "notes.txt\n")
    tree.write("notes.txt", "the agent's\n")
    tree.undo()
    assert tree.state() == before


@pytest.mark.parametrize("name", [".env", "deploy/id_rsa", "certs/server.key"])
def test_an_untracked_secret_file_is_never_copied_or_removed(tree, name):
    tree.write(name, "first-secret\n")
    tree.write("old/.env.local", "gone-secret\n")
    tree.message()
    tree.write(name, "second-secret\n")
    tree.write("new/.env", "third-secret\n")
    (tree.root / "old/.env.local").unlink()
    tree.write("a.txt", "changed\n")
    said = tree.undo()
    assert (tree.read(name), tree.read("new/.env")) == ("second-secret\n", "third-secret\n")
    assert "leave" in line_about(name, said) and "gone" in line_about("old/.env.local", said)
    assert not re.search(rb"\w+-secret", tree.stored_bytes())


def test_a_secret_file_that_the_agent_staged_is_not_removed(tree):
    tree.write(".env", "KEY=1\n")
    before = tree.state()
    tree.message()
    tree.git("add", "-A")
    tree.undo()
    assert tree.state() == before


def test_an_oversized_file_is_named_and_left(tree):
    oversized(tree, "big.bin")
    oversized(tree, "shrinks.bin")
    tree.message()
    oversized(tree, "new.bin")
    tree.write("shrinks.bin", "small now\n")
    tree.write("a.txt", "changed\n")
    said = tree.undo()
    assert all(tree.has(name) and "leave" in line_about(name, said) for name in ("big.bin", "shrinks.bin", "new.bin"))


def test_a_file_that_grew_too_large_to_copy_is_set_aside_and_not_overwritten(tree):
    tree.write("a.txt.bak", "an older one\n")
    tree.message()
    oversized(tree, "a.txt")
    assert "set aside" in tree.undo()
    assert (tree.read("a.txt"), tree.read("a.txt.bak")) == ("one\n", "an older one\n")
    assert max(path.stat().st_size for path in tree.root.glob("a.txt.*")) > tools.MAX_CHECKPOINT_FILE_BYTES


def test_ignored_files_in_a_folder_that_must_give_way_are_kept(tree):
    tree.message()
    (tree.root / "a.txt").unlink()
    tree.write("a.txt/only-copy.log", "precious\n")
    tree.write("a.txt/other.txt", "held\n")
    tree.undo()
    assert tree.read("a.txt") == "one\n"
    assert [path.read_text() for path in tree.root.rglob("only-copy.log")] == ["precious\n"]


def test_a_repository_inside_the_project_is_named_and_left(tree):
    tree.message()
    tree.git("clone", "-q", ".", "vendor/lib")
    tree.write("a.txt", "changed\n")
    theirs = files_in(tree.root / "vendor", skipping=())
    assert "leave" in line_about("vendor/lib", tree.undo())
    assert files_in(tree.root / "vendor", skipping=()) == theirs


def test_a_plain_undo_passes_over_a_message_that_changed_nothing(tree):
    for text in ("first", "second"):
        tree.message(f"Write {text}.")
        tree.write("a.txt", text)
        tree.stop()
    tree.message("Run the tests.")
    tree.stop()
    assert "Write second." in tree.undo()
    assert tree.read("a.txt") == "first"


def test_a_checkpoint_is_chosen_by_number_or_by_conversation_from_any_folder(tree):
    for session in ("ses_1", "ses_2", "ses_3"):
        tree.message(f"From {session}.", session)
        tree.write("a.txt", session)
    listed = tree.sandbox.run("undo", "--list", cwd=tree.root / "src").stdout.splitlines()
    assert [line.split()[:2] for line in listed] == [["3", "ses_3"], ["2", "ses_2"], ["1", "ses_1"]]
    tree.undo("--session", "ses_2")
    assert tree.read("a.txt") == "ses_1"
    tree.undo("--to", 1)
    assert tree.read("a.txt") == "one\n"


@pytest.mark.parametrize("words", ["--to 9", "--to 0", "--to -1", "--to x", "--session ses_typo"])
def test_a_checkpoint_that_does_not_exist_is_a_mistake_of_usage(tree, words):
    tree.message()
    tree.write("a.txt", "changed\n")
    assert (tree.run("--yes", *words.split()).returncode, tree.read("a.txt")) == (2, "changed\n")


def test_with_no_checkpoint_or_no_change_it_says_so(tree):
    done = tree.run("--yes")
    assert done.returncode == 1 and "there is no checkpoint" in done.stderr
    tree.message()
    assert "already as it was" in tree.undo()
    assert tree.store.numbers() == [1]


def test_an_unknown_session_is_called_unknown(tree):
    tree.message()
    assert "the session nope is unknown" in tree.run("--session", "nope").stderr


def test_a_redo_says_so_and_marks_what_was_edited_since_the_undo(tree):
    tree.message()
    tree.write("a.txt", "the agent's\n")
    tree.stop()
    assert "is a redo" not in tree.undo()
    tree.write("src/b.txt", "the user's\n")
    said = tree.run().stdout
    assert said.startswith("This is a redo")
    assert "your own work" in line_about("src/b.txt", said) and "your own work" not in line_about("a.txt", said)


@pytest.mark.parametrize("ignored", [False, True])
def test_a_secret_file_that_is_untracked_again_is_no_longer_held_and_stays_as_it_is(tree, ignored):
    tree.write(".git/info/exclude", ".env\n" * ignored)
    oldest = tree.message()
    tree.write(".env", "KEY=1\n")
    tree.message()
    tree.git("add", "-f", ".env")
    tree.git("commit", "-qm", "Add everything")
    committed = tree.stop()
    tree.undo()
    later = tree.store.get(tree.message())
    assert ".env" not in tree.store.copy.names("ls-tree", "-z", "--name-only", later.state.tree)
    tree.undo("--to", oldest)
    assert tree.read(".env") == "KEY=1\n"
    tree.write(".env", "KEY=2\n")
    for number in (committed, oldest):
        assert any(line.split()[:2] == ["leave", ".env"] for line in tree.undo("--to", number).splitlines())
        assert (tree.read(".env"), tree.has(".env.bak")) == ("KEY=2\n", False)
