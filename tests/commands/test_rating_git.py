"""Git is read-only only where its configuration starts no helper and it prints no secret."""

import pytest
from harness.rating import misrated, rate
from harness.sandbox import write


def append(path, text):
    write(path, path.read_bytes() + text.encode())


@pytest.mark.parametrize(
    "settings",
    [
        "[core]\nfsmonitor = ./x\n",
        "[core] FsMonitor = ./x\n",
        "[core]\npager = ./x\n",
        "[core]\nworktree = /\n",
        '[diff "a"]\ntextconv = ./x\n',
        '[filter "a"]\nclean = ./x\n',
        '[lfs "extension.a"]\nclean = ./x\n',
        '[remote "a"]\npromisor = true\n',
        "[include]\npath = ../more\n",
        "[core]\neditor = a\\\n[color]\nfsmonitor = ./x\n",
        "[core]\neditor = a\r[color]\nfsmonitor = ./x\n",
        "[color][core]\nfsmonitor = ./x\n",
    ],
)
def test_a_repository_that_may_run_a_helper_is_not_settled(inside, settings):
    write(inside.project / "more", "[diff]\nexternal = ./x\n")
    assert rate("git status").rating == "safe"
    append(inside.project / ".git/config", settings)
    assert rate("git status").rating == "unknown"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("[diff]\nexternal = x\n", "unknown"),
        ('[filter "a"]\nclean = x\n', "unknown"),
        ('[filter "lfs"]\nclean = git-lfs clean -- %f\n', "safe"),
        ("[core]\r\nfsmonitor = false\r\npager = less\r\n[alias]\r\nl = log \\\r\n  --oneline\r\n", "safe"),
    ],
)
def test_the_users_own_settings_count_when_they_name_a_helper(inside, settings, expected):
    append(inside.home / ".gitconfig", settings)
    assert rate("git diff").rating == expected


def test_a_hook_that_status_would_run_unsettles_it(inside):
    write(inside.project / ".git/hooks/post-index-change", "")
    assert rate("git status").rating == "unknown"


def test_a_false_repository_does_not_hide_the_real_one_above_it(inside):
    write(inside.project / "sub/.git/HEAD", "ref: refs/heads/main\n")
    append(inside.project / ".git/config", "[core]\nfsmonitor = ./x\n")
    assert rate("cd sub && git status").rating == "unknown"


def test_a_bare_repository_inside_the_project_is_not_entered(inside):
    inside.git("init", "-q", "--bare", "bare")
    assert rate("git -C bare log").rating == "unknown"


def test_the_settings_of_a_submodule_count(inside):
    inner = inside.new_project("project/inner")
    inside.git("commit", "--allow-empty", "-m", "x", cwd=inner)
    inside.commit({})
    assert rate("git status").rating == "safe"
    append(inner / ".git/config", "[core]\nfsmonitor = ./x\n")
    assert misrated(["git status", "git diff --stat", "git diff-files"], "unknown") == {}


def test_a_linked_worktree_is_read_like_any_other(inside, monkeypatch):
    inside.commit({"a": ""})
    inside.git("worktree", "add", "../linked")
    monkeypatch.chdir(inside.root / "linked")
    assert rate("git diff").rating == "safe"
    append(inside.project / ".git/config", "[diff]\nexternal = ./x\n")
    assert rate("git diff").rating == "unknown"


def test_a_tracked_secret_file_is_never_printed(inside):
    inside.commit({"config/.env": "x", "src/a.py": ""})
    names_only = ["git status", "git diff --stat", "git log", "git diff -- src", "git show HEAD:src/a.py"]
    assert misrated([*names_only, "git ls-files '*.py' | xargs cat"], "safe") == {}
    contents = """
        git diff
        git show
        git log -p
        git diff --stat -U1
        git diff -- config
        git grep x
        git status -v -- src
        git diff HEAD:config HEAD~1:config
        git cat-file -p 0123abc
        git ls-files | xargs cat
    """
    assert misrated(contents, "unknown") == {}


def test_a_diff_of_folders_outside_the_repository_is_a_search(inside):
    inside.new_project("project/inner")
    write(inside.project / "a/.env", "x")
    assert rate("cd inner && git diff ../a ../b").rating == "unknown"


def test_xargs_is_not_given_a_tracked_link_or_an_odd_name(inside):
    (inside.project / "link.txt").symlink_to("/etc/hostname")
    inside.commit({"a .py": ""})
    assert misrated(["git ls-files '*.txt' | xargs cat", "git ls-files '*.py' | xargs cat"], "unknown") == {}


def test_credentials_in_the_configuration_are_not_printed(inside):
    lines = ["git remote -v", "git config --list", "cat .git/config", "grep -r url ."]
    assert misrated(lines, "safe") == {}
    inside.git("remote", "add", "origin", "https://me:letmein@example.com/a.git")
    assert misrated(lines, "unknown") == {}


def test_a_doubt_is_in_words(inside):
    inside.commit({"a": "a"})
    assert "GitQuestion" not in rate("git -C missing diff HEAD").reason
