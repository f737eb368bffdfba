"""Options for single projects, and what linked worktrees share with their project."""

import shutil

import pytest
from harness.answers import distinct_runs, log
from harness.sandbox import write

import opencode_tools as tools

ROUTINE = {"reviewer": {"autoApprove": "rules", "routine": True}}


@pytest.fixture
def linked(inside):
    inside.commit({"src/a.py": ""})
    inside.git("worktree", "add", "-q", str(inside.root / "linked"))
    return inside.root / "linked"


def level(folder):
    return tools.level_of(tools.load_settings(str(folder)))


def is_on(folder, tool="reviewer"):
    return tools.choice_in_force(tool, str(folder), "")


def test_an_entry_holds_in_its_folder_below_it_and_in_its_worktrees_only(inside, linked):
    inside.configure(projects={str(inside.project): ROUTINE})
    assert {level(each) for each in (inside.project, inside.project / "src", linked, linked / "src")} == {"routine"}
    assert {level(each) for each in (inside.root, inside.new_project("project-two"))} == {"advise"}


@pytest.mark.parametrize("name", ["~/shop", "~/shop/", "~/link"])
def test_a_folder_may_be_named_from_the_home_or_by_a_link(inside, name):
    shop = inside.new_project("home/shop")
    (inside.home / "link").symlink_to(shop)
    inside.configure(projects={name: ROUTINE})
    assert level(shop) == "routine"


def test_the_innermost_entry_wins_and_the_repository_can_still_tighten(inside):
    inner = {str(inside.project): {"review": {"timeout": 300}, **ROUTINE}}
    inside.configure(review={"timeout": 500}, projects={**inner, str(inside.root): {"review": {"timeout": 400}}})
    assert [tools.load_settings(str(each))["review.timeout"] for each in (inside.project, inside.home)] == [300, 400]
    write(inside.project / ".opencode/opencode-tools.json", {"reviewer": {"routine": False}})
    assert level(inside.project) == "reads"


def test_a_repository_cannot_give_itself_an_entry_even_when_trusted(inside):
    write(inside.project / ".opencode/opencode-tools.json", {"projects": {str(inside.project): ROUTINE}})
    inside.run("trust")
    assert level(inside.project) == "advise"
    assert "projects" in " ".join(tools.load_settings(".").warnings)


@pytest.mark.parametrize("entries", [[], {"project": {}}, {"/a": True}, {"/a\0": {}}], ids=str)
def test_a_faulty_entry_is_named_and_nothing_is_approved(inside, entries):
    inside.configure(**ROUTINE, projects=entries)
    assert "projects" in tools.load_settings(".").errors["reviewer"]
    assert level(inside.project) == "advise"


def test_a_switch_holds_for_the_project_and_its_worktrees_wherever_it_is_given(inside, linked):
    assert inside.run("reviewer", "off", cwd=linked).returncode == 0
    assert (is_on(inside.project), is_on(linked), is_on(inside.new_project("other"))) == (False, False, True)
    assert inside.run("reviewer", "on").returncode == 0
    assert (is_on(inside.project), is_on(linked)) == (True, True)


def test_a_switch_that_an_earlier_release_saved_for_a_worktree_holds_until_it_is_given_again(inside, linked):
    tools.choose(str(linked), reviewer=False, todo=False)
    assert (is_on(inside.project), is_on(linked)) == (True, False)
    inside.run("reviewer", "on")
    assert (is_on(linked), is_on(linked, "todo")) == (True, False)


def test_the_worktrees_of_a_bare_repository_share_their_switches(inside, linked):
    bare, first, second = (inside.root / name for name in ("bare.git", "first", "second"))
    inside.git("clone", "-q", "--bare", ".", str(bare))
    for folder in (first, second):
        inside.git("worktree", "add", "-q", str(folder), cwd=bare)
    inside.run("reviewer", "off", cwd=first)
    assert (is_on(second), is_on(inside.project)) == (False, True)


def test_a_folder_that_only_points_at_a_project_gets_none_of_its_choices(inside, linked):
    inside.configure(projects={str(inside.project): ROUTINE})
    copy = shutil.copytree(linked, inside.root / "copy")
    assert level(copy) == "advise"
    inside.run("reviewer", "off", cwd=copy)
    assert (is_on(copy), is_on(inside.project), is_on(linked)) == (False, True, True)


def test_a_project_and_its_worktrees_have_one_log(inside, linked):
    for project in (inside.project, linked, inside.new_project("other")):
        log(inside, distinct_runs(1), project=project)
    for folder in (inside.project, linked):
        rows = inside.json("audit", "log", cwd=folder)
        assert [row["project"] for row in rows] == [str(inside.project), str(linked)]
