"""Git's index is remembered between requests, and what is remembered never outlives a change that matters."""

import os

import pytest
from harness.sandbox import write

import opencode_tools as tools


def rating(command, *rules):
    return tools.rate_command(command, tools.Workspace(".", tools.Ruleset(rules))).rating


@pytest.fixture
def project(inside):
    inside.commit({"a.txt": "a\n", "b.txt": "b\n"})
    assert rating("git status") == rating("git diff") == rating("git grep a") == "safe"
    return inside


def add_submodule(project):
    inner = project.new_project("project/inner")
    project.git("commit", "-q", "--allow-empty", "-m", "First", cwd=inner)
    project.git("add", "inner")
    return inner


def test_an_unchanged_index_is_not_parsed_again(project, monkeypatch):
    monkeypatch.delattr(tools, "index_entries")
    assert rating("git status") == rating("git diff") == "safe"


def test_names_are_not_judged_again_when_only_contents_are_staged(project, monkeypatch):
    write(project.project / "a.txt", "changed\n")
    project.git("add", "a.txt")
    monkeypatch.delattr(tools.Workspace, "is_withheld_name")
    assert tools.Workspace(".").tracked_secrets(str(project.project)) == []


def test_a_rewrite_that_keeps_the_size_the_time_and_the_checksum_is_noticed(project):
    index = project.project / ".git/index"
    before = index.stat()
    index.write_bytes(index.read_bytes().replace(b"a.txt", b"a.pem"))
    os.utime(index, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert rating("git diff") == "unknown"


def test_a_new_submodule_and_a_change_to_its_settings_are_noticed(project):
    inner = add_submodule(project)
    assert rating("git status") == "safe"
    project.git("config", "core.fsmonitor", "./helper", cwd=inner)
    assert rating("git status") == "unknown"


def test_a_secret_that_is_staged_in_a_submodule_is_noticed(project):
    inner = add_submodule(project)
    assert rating("git diff") == "safe"
    write(inner / "a.pem", "x")
    project.git("add", "a.pem", cwd=inner)
    assert rating("git diff") == "unknown"


def test_a_submodule_that_is_no_repository_is_a_doubt(project):
    (add_submodule(project) / ".git/HEAD").unlink()
    assert rating("git status") == "unknown"


def test_changed_settings_and_a_split_index_are_noticed(project):
    project.git("config", "filter.own.clean", "./helper")
    assert rating("git status") == "unknown"
    project.git("config", "--remove-section", "filter.own")
    assert rating("git status") == "safe"
    project.git("update-index", "--split-index")
    assert rating("git status") == "unknown"


def test_a_new_read_rule_is_noticed(project):
    assert rating("git grep a", tools.Rule("read", "b.txt", "deny")) != "safe"
    assert rating("git grep a") == "safe"
