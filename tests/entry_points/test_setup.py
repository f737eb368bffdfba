"""What `setup` asks and writes, and what `uninstall` takes out again. test_setup_live.py has OpenCode's own word."""

import json
import os
import pty
import sys
from contextlib import ExitStack

import pytest
from ask_rules import ASKED, CONFIGURATIONS, decisions, wrong_changes
from harness.pretended import pretend_opencode
from harness.programs import stand_in
from harness.sandbox import write

import opencode_tools as tools

COMMENTED = """\
{
  // my model
  "model": "p/big", /* for now */
  "permission": {
    "bash": {
      "git status": "allow", // harmless
      "rm *": "deny",
    },
  },
}
"""
LAYOUTS = {
    "comments": COMMENTED,
    "windows": "\ufeff" + COMMENTED.replace("\n", "\r\n"),
    "one line": '{"permission":{"edit":"allow"}}',
    "tabs": '{\n\t"model": "p/big"\n}\n',
}
PLACES = ("user", "project", "user, for a project")  # which file has the rules, and what `setup` is for
# 1.x puts the keys of a project's file behind those of the user's, and takes no patterns for webfetch.
REFUSED_ON_1 = {
    ("denials only", PLACES[2]): ["bash", "edit"],
    ("agents with rules", PLACES[2]): ["edit"],
    **{("denial for any tool", place): ["webfetch"] for place in PLACES},
}


@pytest.fixture(autouse=True)
def opencode(inside, monkeypatch):
    pretend_opencode(inside, monkeypatch)
    monkeypatch.setattr(tools, "sandbox_obstacle", lambda _folder: "")  # test_manual.py runs the real trial


@pytest.fixture
def run(capsys, monkeypatch):
    """Run a command, on a terminal if something is `typed`, and return what it printed."""

    def run(words, typed=None, status=0):
        with ExitStack() as stack, monkeypatch.context() as patch:
            if typed is not None:
                keyboard, terminal = pty.openpty()
                stack.callback(os.close, keyboard)
                os.write(keyboard, typed.encode() + b"\x04")  # so that one question too many does not wait for ever
                patch.setattr(sys, "stdin", stack.enter_context(open(terminal)))
            returned = tools.dispatch(words.split())
        said = capsys.readouterr().out
        assert returned == status, said
        return said

    return run


def chosen(folder="."):
    settings = tools.load_settings(str(folder))
    assert (settings.errors, list(settings.warnings)) == ({}, [])
    return tuple(settings["reviewer." + name] for name in ("autoApprove", "routine", "model"))


def decided(major=2, folder="."):
    config = tools.load_host_config(str(folder), major)
    rules = {agent: config.ruleset(agent) for agent in config.agent_names()}
    return decisions(rules, lambda agent, name, text: rules[agent].decide(name, text).action)


def asks(folder="."):
    return {decided(folder=folder)["build", name, "make"] for name in ASKED} == {"ask"}


def users_files(sandbox):
    paths = [*sandbox.config.rglob("*"), *sandbox.project.glob("*.json*")]
    return {path: path.read_bytes() for path in paths if path.is_file()}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", ("rules", False, "")),
        ("--level advise", (False, False, "")),
        ("--level advise --model p/small", (False, False, "p/small")),
        ("--level reads --model p/small", (True, False, "p/small")),
        ("--level routine", ("rules", True, "")),
        ("--level routine --model p/small", (True, True, "p/small")),
    ],
)
def test_the_flags_choose_what_is_approved_and_only_routine_comes_with_its_warning(run, flags, expected):
    said = run(f"setup --yes {flags}")
    assert chosen() == expected and asks()
    assert ("unread" in said) == ("routine" in flags)


def test_it_shows_the_changes_installs_says_how_to_call_the_command_and_ends_with_the_doctor(inside, run):
    said = run("setup --yes --level reads")
    marks = (
        '"autoApprove": "rules"',
        '"bash": "ask"',
        "Installed in",
        "alias opencode-tools=",
        "the level here is reads",
    )
    assert sorted(marks, key=said.index) == list(marks)
    assert " and ~/.claude/skills/opencode-tools/SKILL.md." in said and "opencode service restart" in said
    assert said.splitlines()[-1].split()[:2] == ["ok", "notifications"]
    assert "almost nothing" not in said + run("install")
    assert (inside.config / "opencode-tools/opencode_tools.py").is_file()
    assert (inside.config / "opencode-tools.json").stat().st_mode & 0o777 == 0o600


def test_a_model_that_opencode_does_not_have_is_reported(run):
    assert "p/typo" in run("setup --yes --model p/typo", status=1).partition("failed")[2]


def test_a_second_run_changes_nothing_and_a_later_one_only_what_it_names(inside, run):
    run("setup --yes --level routine --model p/small")
    before = users_files(inside)
    run("setup --yes")
    assert users_files(inside) == before
    run("setup --yes --level reads")
    assert chosen() == (True, False, "p/small")
    run("setup --yes --model none")
    assert chosen()[:2] == ("rules", False)


def test_a_model_that_only_advised_does_not_come_to_approve_unasked(inside, run):
    inside.configure(reviewer={"model": "p/small"})
    run("setup --yes --level routine")
    assert chosen() == ("rules", True, "p/small")


def test_here_changes_this_project_only_and_its_level_is_in_the_users_own_file(inside, run, monkeypatch):
    other = inside.new_project("other")
    (inside.project / "src").mkdir()
    monkeypatch.chdir("src")
    run("setup --yes --here --level routine")
    assert (chosen(inside.project), chosen(other)) == (("rules", True, ""), (False, False, ""))
    assert (asks(inside.project), asks(other)) == (True, False)
    assert list(json.loads((inside.config / "opencode-tools.json").read_text())["projects"]) == [str(inside.project)]
    assert not list(inside.project.rglob("opencode-tools*"))
    run("setup --yes --level reads")
    assert (chosen(inside.project)[1], chosen(other)[:2]) == (True, ("rules", False))


def test_here_is_refused_in_the_home_folder(inside, run, monkeypatch):
    monkeypatch.chdir(inside.home)
    with pytest.raises(tools.UsageProblem, match="whole home"):
        run("setup --yes --here")
    assert not users_files(inside)


@pytest.mark.parametrize(
    ("typed", "here", "elsewhere"),
    [
        ("\n\n\ny\n", ("rules", False, ""), ("rules", False, "")),
        ("1\nn\ny\n", (False, False, ""), (False, False, "")),
        ("9\nRoutine\np/small\ny\nyes\n", (True, True, "p/small"), (False, False, "")),
        ("3\nhaiku\np/small\ny\ny\n", (True, True, "p/small"), (False, False, "")),
    ],
    ids=["the defaults", "advise, with no model", "a wrong answer, then routine here", "a bad model, asked again"],
)
def test_on_a_terminal_it_asks(inside, run, typed, here, elsewhere):
    run("setup", typed)
    assert (chosen(), chosen(inside.new_project("other"))) == (here, elsewhere)


@pytest.mark.parametrize("typed", [None, "3\n\n\n\n", "3\n\n\nn\n"], ids=["no terminal", "enter", "no"])
def test_without_a_yes_nothing_changes(inside, run, typed):
    said = run("setup", typed, status=1)
    assert '"bash": "ask"' in said and "Nothing was changed" in said
    assert not users_files(inside)


@pytest.mark.parametrize(
    ("flags", "files", "cause"),
    [
        ("--model haiku", {}, "provider/model"),
        ("", {"opencode.json": "{"}, "opencode.json"),
        ("", {"opencode-tools.json": "{"}, "opencode-tools.json"),
        ("--here", {"opencode-tools.json": '{"projects": []}'}, "projects"),
    ],
)
def test_bad_input_is_named_and_nothing_changes(inside, run, flags, files, cause):
    for name, content in files.items():
        write(inside.config / name, content)
    before = users_files(inside)
    with pytest.raises(tools.Problem, match=cause):
        run(f"setup --yes {flags}")
    assert users_files(inside) == before


def test_our_own_settings_keep_their_comments_and_no_key_is_shown(inside, run):
    key = "sk-" + "a1B2c3D4" * 5
    ours = write(inside.config / "opencode-tools.jsonc", '{\n  // quiet\n  "notify": false,\n}\n')
    write(inside.config / "opencode.json", json.dumps({"provider": {"p": {"options": {"apiKey": key}}}}))
    assert key not in run("setup --yes")
    assert '// quiet\n  "notify": false,' in ours.read_text() and chosen()[0] == "rules"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_users_file_keeps_its_comments_and_uninstall_gives_back_its_bytes(inside, run, layout):
    path = write(inside.config / "opencode.jsonc", LAYOUTS[layout])
    run("setup --yes")
    comments = [each for each in ("// my model", "/* for now */", "// harmless") if each in LAYOUTS[layout]]
    assert asks() and all(each in path.read_text() for each in comments)
    run("uninstall --yes")
    assert path.read_bytes().decode() == LAYOUTS[layout]


@pytest.mark.parametrize("text", ["", "{}", "{\n  // nothing yet\n}\n"])
def test_a_file_without_settings_gets_the_rules_and_outlives_uninstall(inside, run, text):
    path = write(inside.config / "opencode.jsonc", text)
    run("setup --yes")
    assert asks()
    run("uninstall --yes")
    assert "".join(path.read_text().split()) == "".join((text or "{}").split())


def test_a_linked_file_stays_a_link_with_its_mode(inside, run):
    real = write(inside.home / "dotfiles/opencode.json", "{}\n")
    real.chmod(0o600)
    (inside.config / "opencode.json").symlink_to(real)
    run("setup --yes")
    assert '"ask"' in real.read_text() and real.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("major", "name"), [(major, name) for major, each in CONFIGURATIONS.items() for name in each])
def test_the_rules_make_opencode_ask_loosen_nothing_and_can_be_taken_out(inside, major, name, place):
    write((inside.project if place == "project" else inside.config) / "opencode.json", CONFIGURATIONS[major][name])
    before = decided(major)
    draft = tools.AskRules(str(inside.project), major, for_project=place != "user")
    write(draft.path, draft.text)
    refused = REFUSED_ON_1.get((name, place), []) if major == 1 else []
    assert (draft.refused, list(wrong_changes(before, decided(major)))) == (refused, refused)
    assert not tools.AskRules(str(inside.project), major, for_project=place != "user").edits
    record = {"edits": [[edit._asdict() for edit in group] for group in draft.edits]}
    restored = tools.without_added_rules(draft.path, record).after
    empty = {"$schema": "https://opencode.ai/config.json"} if draft.before is None else {}
    assert json.loads(restored) == empty if draft.before in (None, "{}") else restored == draft.before


@pytest.mark.parametrize(("major", "name"), [(major, name) for major, each in CONFIGURATIONS.items() for name in each])
def test_the_rules_for_one_run_make_opencode_ask_and_loosen_nothing(inside, monkeypatch, name, major):
    write(inside.config / "opencode.json", CONFIGURATIONS[major][name])
    before = decided(major)
    draft = tools.AskRules(str(inside.project), major, for_project=True, for_one_run=True)
    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", draft.text)
    assert list(wrong_changes(before, decided(major))) == draft.refused
    assert "bash" not in draft.refused


@pytest.mark.parametrize("arguments", ["{}", "--continue {}", "run --dir {} hi", "run --dir={} hi"])
def test_the_rules_for_one_run_loosen_nothing_in_the_folder_that_opencode_opens(inside, monkeypatch, run, arguments):
    other = write(inside.home / "other/opencode.json", {"permission": {"bash": "deny", "edit": "deny"}}).parent
    write(inside.project / "opencode.json", {"permission": {"bash": {"rm *": "allow"}}})
    variable = "OPENCODE_CONFIG_CONTENT"
    monkeypatch.setattr(tools.signal, "signal", lambda *_: None)
    monkeypatch.setattr(os, "execve", lambda _program, _words, given: monkeypatch.setenv(variable, given[variable]))
    run("start --ask -- " + arguments.format(other))
    after = decided(folder=other)
    assert [after["build", "bash", "rm -rf x"], after["build", "edit", "src/a.py"]] == ["deny", "deny"]
    assert after["build", "webfetch", "make"] == "ask"


def test_what_the_user_allowed_by_name_stays_allowed_and_plan_mode_still_cannot_edit(inside, run):
    write(inside.config / "opencode.jsonc", COMMENTED)
    run("setup --yes")
    after = decided()
    assert [after["build", "bash", each] for each in ("git status", "make", "rm -rf x")] == ["allow", "ask", "deny"]
    assert [after[agent, "edit", "src/a.py"] for agent in ("build", "plan", "explore")] == ["ask", "deny", "deny"]


def test_a_rule_that_would_override_the_users_is_left_out_and_named(inside, run):
    write(
        inside.config / "opencode.json", {"permission": {"edit": "deny"}, "agent": {"build": {"tools": {"edit": True}}}}
    )
    said = run("setup --yes")
    assert "No rule is added for edit" in said and "under agent.build.permission.edit" in said
    assert [decided()["general", name, "make"] for name in ASKED] == ["ask", "deny", "ask"]


@pytest.mark.parametrize("theirs", [{"*": "deny"}, {"*": "allow", "bash": {"rm *": "deny"}}], ids=["all", "rm"])
@pytest.mark.parametrize("major", [1, 2])
def test_rules_for_every_project_do_not_lift_the_denials_of_another_project(inside, run, major, theirs):
    stand_in(inside, "opencode", f"print({('1.19.5', '2.2.5')[major - 1]!r})")
    other = inside.new_project("other")
    write(other / "opencode.json", {"permission": theirs})
    before = decided(major, other)
    run("setup --yes")
    after = decided(major, other)
    assert [key for key, action in before.items() if action == "deny" != after[key]] == []


@pytest.mark.parametrize("mark", [".git", "opencode.json"])
def test_on_1_the_rules_go_into_this_project_and_the_level_holds_everywhere(inside, run, monkeypatch, mark):
    stand_in(inside, "opencode", "print('1.19.5')")
    here = inside.project if mark == ".git" else write(inside.home / "plain" / mark, "{}\n").parent
    other = inside.new_project("other")
    monkeypatch.chdir(here)
    assert "run `setup` in each project" in run("setup --yes --level routine")
    assert [decided(1, folder)["build", "bash", "make"] for folder in (here, other)] == ["ask", "allow"]
    assert chosen(other) == ("rules", True, "") and not (inside.config / "opencode.json").exists()
    run("uninstall --yes")
    assert decided(1, here)["build", "bash", "make"] == "allow"


@pytest.mark.parametrize("flags", ["", "--here"])
def test_on_1_the_users_own_map_gains_a_catch_all_in_front_until_uninstall(inside, run, flags):
    stand_in(inside, "opencode", "print('1.19.5')")
    path = write(inside.config / "opencode.jsonc", COMMENTED)
    said = run(f"setup --yes {flags}")
    assert "goes first among your own rules" in said and "No rule is added" not in said and "catch-all" not in said
    assert [decided(1)["build", "bash", each] for each in ("git status", "make", "rm -rf x")] == [
        "allow",
        "ask",
        "deny",
    ]
    assert "bash" not in (inside.project / "opencode.json").read_text()
    run("uninstall --yes")
    assert path.read_text() == COMMENTED


@pytest.mark.parametrize(
    ("own", "theirs"),
    [({"edit": {".env": "deny"}}, {}), ({"bash": {"git status": "allow"}}, {"bash": {"*": "deny"}})],
    ids=["plan mode's ban", "this project's denial"],
)
def test_on_1_the_users_own_map_is_left_alone_if_a_catch_all_there_would_lift_a_denial(inside, run, own, theirs):
    stand_in(inside, "opencode", "print('1.19.5')")
    path = write(inside.config / "opencode.json", {"permission": own})
    write(inside.project / "opencode.json", {"permission": theirs})
    run("setup --yes")
    assert json.loads(path.read_text()) == {"permission": own}


def test_here_copies_the_users_denials_and_none_of_their_allows(inside, run):
    own = {"ls *": "allow", "git *": "deny", "git status": "allow"}
    write(inside.config / "opencode.json", {"permission": {"bash": own}})
    assert "become ask: bash `git status`, bash `ls *`." in run("setup --yes --here")
    copied = json.loads((inside.project / "opencode.json").read_text())["permission"]["bash"]
    assert list(copied.items()) == [("*", "ask"), ("git *", "deny"), ("git status", "ask")]


def test_on_1_nothing_is_copied_where_the_users_map_has_a_catch_all(inside, run):
    stand_in(inside, "opencode", "print('1.19.5')")
    write(inside.config / "opencode.json", {"permission": {"bash": {"*": "allow", "git status": "allow"}}})
    run("setup --yes --here")
    assert json.loads((inside.project / "opencode.json").read_text())["permission"]["bash"] == {"*": "ask"}
    assert decided(1)["build", "bash", "git status"] == "allow"


@pytest.mark.parametrize("major", [1, 2])
def test_the_audit_finds_no_fault_with_what_setup_wrote(inside, run, major):
    stand_in(inside, "opencode", f"print({('1.19.5', '2.2.5')[major - 1]!r})")
    run("setup --yes")
    assert "plan/" not in run(f"audit --check --opencode {major}")


@pytest.mark.parametrize("place", ["home", "plain folder", "configuration"])
def test_on_1_no_rule_is_added_outside_a_project(inside, run, monkeypatch, place):
    stand_in(inside, "opencode", "print('1.19.5')")
    files = [write(folder / "opencode.json", "{}\n") for folder in (inside.home, inside.config)]
    folder = {"home": inside.home, "configuration": inside.config}.get(place, inside.home / "plain")
    folder.mkdir(exist_ok=True)
    monkeypatch.chdir(folder)
    assert "not a project, so no rule is added" in run("setup --yes")
    assert [path.read_text() for path in files] == ["{}\n", "{}\n"] and not list(inside.home.glob("plain/*"))
    assert chosen(inside.project)[0] == "rules"


@pytest.mark.parametrize("typed", [None, "\n"], ids=["no terminal", "enter"])
def test_uninstall_offers_to_take_the_rules_out_and_leaves_them_without_a_yes(inside, run, typed):
    run("setup --yes")
    run("setup --yes --here")
    assert '"bash": "ask"' in run("uninstall", typed) and asks()
    run("uninstall", "y\n")
    assert list(users_files(inside)) == [inside.config / "opencode-tools.json"]


def test_uninstall_removes_the_file_that_here_made_from_any_folder(inside, run, monkeypatch):
    run("setup --yes --here")
    assert "$schema" in json.loads((inside.project / "opencode.json").read_text())  # or 1.x would add it
    monkeypatch.chdir(inside.home)
    assert "opencode.json is then deleted" in run("uninstall --yes")
    assert inside.git("status", "--porcelain") == ""


def test_uninstall_keeps_what_the_user_has_changed_or_had_before(inside, run):
    path = write(inside.config / "opencode.json", {"permission": {"webfetch": "ask"}})
    run("setup --yes")
    config = json.loads(path.read_text())
    write(path, {**config, "model": "p/big", "permission": {**config["permission"], "bash": "deny"}})
    run("uninstall --yes")
    config = json.loads(path.read_text())
    assert (config["model"], config["permission"]) == ("p/big", {"webfetch": "ask", "bash": "deny"})


def test_uninstall_does_not_loosen_plan_mode_when_the_user_has_built_on_the_rule_for_edits(inside, run):
    path = inside.config / "opencode.json"
    run("setup --yes")
    config = json.loads(path.read_text())
    config["permission"]["edit"] = {"*": "ask", "docs/*": "allow"}
    write(path, config)
    run("uninstall --yes")
    assert decided()["plan", "edit", "src/a.py"] == "deny"
