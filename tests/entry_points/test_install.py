"""What `install`, `uninstall` and `trust` do to files."""

import json
import shutil
import sys

import pytest
from harness import ROOT
from harness.bundle import as_compiled
from harness.programs import stand_in
from harness.sandbox import write

import opencode_tools as tools

pytestmark = pytest.mark.slow

PANEL = "./plugins/opencode-tools/tui.tsx"
TUI_FILES = {
    "absent": None,
    "empty": "",
    "comment": "// mine",
    "other keys": '{\n  // mine\n  "theme": "nord", // dark\n}\n',
    "plugins": '{"plugin": [["theirs", {"a": 1}], /* mine */]}',
    "windows": '\ufeff{\r\n  "plugin": [\r\n    "theirs"\r\n  ]\r\n}\r\n',
}
OLD_OPTIONS = {"baseURL": "http://models.invalid/v1", "model": "m", "apiKey": "k", "notifySound": False, "other": 1}
either = pytest.mark.parametrize("flags", [(), ("--project",)], ids=["user", "project"])


def snapshot(sandbox):
    """Every file and folder of the home and the project, with its content."""
    paths = (path for top in (sandbox.home, sandbox.project) for path in top.rglob("*"))
    return {path: path.is_file() and path.read_bytes() for path in paths if ".git" not in path.parts}


def base_of(sandbox, flags):
    return sandbox.project / ".opencode" if flags else sandbox.config


def succeeds(sandbox, *arguments, **options):
    done = sandbox.run(*arguments, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def refuses(sandbox, *arguments):
    before, done = snapshot(sandbox), sandbox.run(*arguments)
    assert (done.returncode, done.stderr.count("\n"), snapshot(sandbox) == before) == (1, 1, True), done.stderr
    assert "bug" not in done.stderr.replace(str(sandbox.root), "")
    return done.stderr


@either
@pytest.mark.parametrize("tui", TUI_FILES.values(), ids=TUI_FILES)
def test_install_can_be_repeated_and_uninstall_restores_every_byte(sandbox, flags, tui):
    path = base_of(sandbox, flags) / "tui.jsonc"
    if tui is not None:
        write(path, tui)
    before = snapshot(sandbox)
    succeeds(sandbox, "install", *flags)
    installed, text = snapshot(sandbox), path.read_text()
    assert tools.parse_jsonc(text)["plugin"][-1] == PANEL
    assert ("mine" in text, "theirs" in text) == ("mine" in (tui or ""), "theirs" in (tui or ""))
    succeeds(sandbox, "install", *flags)
    assert snapshot(sandbox) == installed
    succeeds(sandbox, "uninstall", *flags)
    assert snapshot(sandbox) == before
    assert "Nothing is installed" in succeeds(sandbox, "uninstall", *flags)


def test_uninstall_keeps_later_edits_settings_and_records(sandbox):
    succeeds(sandbox, "install")
    sandbox.configure()
    sandbox.run("audit", "log")
    tui = write(sandbox.config / "tui.jsonc", f'{{"plugin": ["{PANEL}", "later"]}} // mine')
    succeeds(sandbox, "uninstall", cli=[sys.executable, sandbox.config / "opencode-tools" / "opencode_tools.py"])
    assert tools.parse_jsonc(tui.read_text()) == {"plugin": ["later"]}
    assert "// mine" in tui.read_text()
    assert sorted(path.name for path in sandbox.config.iterdir()) == ["opencode-tools.json", "tui.jsonc"]
    assert (sandbox.state / "state.db").exists()


def test_a_linked_file_stays_linked_and_xdg_is_honoured(sandbox):
    dotfile, config = write(sandbox.root / "dotfiles" / "tui", "{}"), sandbox.root / "xdg" / "opencode"
    config.mkdir(parents=True)
    (config / "tui.jsonc").symlink_to(dotfile)
    succeeds(sandbox, "install", env={"XDG_CONFIG_HOME": str(config.parent)})
    assert PANEL in dotfile.read_text()
    assert not list(sandbox.config.iterdir())


def test_an_upgrade_removes_what_the_new_version_lacks_and_mends_the_rest(sandbox):
    succeeds(sandbox, "install")
    fresh, manifest = snapshot(sandbox), sandbox.config / "opencode-tools" / "installed.json"
    old = json.loads(manifest.read_text())
    write(manifest, {**old, "files": [*old["files"], "opencode-tools/gone/old.md"]})
    write(sandbox.config / "opencode-tools/gone/old.md", "old")
    write(sandbox.config / "plugins/opencode-tools.js", "old")
    succeeds(sandbox, "install")
    assert snapshot(sandbox) == fresh


def test_a_project_install_is_fit_to_commit(sandbox):
    home = set(sandbox.home.rglob("*"))
    assert "opencode_tools.py trust" in succeeds(sandbox, "install", "--project")
    sandbox.commit({})
    for name in sandbox.git("ls-files").splitlines():
        content = (sandbox.project / name).read_bytes()
        assert not name.endswith(".pyc")
        assert not [
            place for place in (sandbox.root, ROOT, sys.base_exec_prefix + "/bin/") if f"{place}".encode() in content
        ]
    assert set(sandbox.home.rglob("*")) == home


def test_uninstall_leaves_an_empty_project_folder(sandbox):
    shutil.rmtree(sandbox.project / ".git")
    succeeds(sandbox, "install", "--project")
    succeeds(sandbox, "uninstall", "--project")
    assert list(sandbox.project.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tui.jsonc", "{", "tui.jsonc: line 1"),
        ("tui.jsonc", '{"plugin": "one"}', '"plugin" must be a list'),
        ("plugins/opencode-tools.js", "theirs", "we did not install it"),
        ("opencode-tools/installed.json", {"files": 1}, "is not a list of our files"),
    ],
)
def test_install_changes_nothing_where_it_cannot_be_sure(sandbox, name, content, cause):
    write(sandbox.config / name, content)
    assert cause in refuses(sandbox, "install")


@pytest.mark.parametrize("link", [".opencode", ".opencode/plugins", ".opencode/tui.jsonc", ".claude"])
def test_a_repositorys_links_do_not_lead_install_outside(sandbox, link):
    (sandbox.project / link).parent.mkdir(exist_ok=True)
    (sandbox.project / link).symlink_to(sandbox.home / "elsewhere")
    assert "leads outside the repository" in refuses(sandbox, "install", "--project")


@pytest.mark.parametrize(
    "name", ["../kept", "opencode-tools/../../kept", "../../home/.claude/skills/opencode-tools/SKILL.md"]
)
def test_a_repositorys_manifest_removes_nothing_but_its_own_copy(sandbox, name):
    succeeds(sandbox, "install")
    write(sandbox.project / "kept", "mine")
    write(sandbox.project / ".opencode/opencode-tools/installed.json", {"files": [name]})
    assert refuses(sandbox, "uninstall", "--project")


def test_install_imports_the_old_reviewers_options_once(sandbox):
    write(sandbox.config / "tui.json", {"plugin": [["@scope/opencode-reviewer@1", OLD_OPTIONS]]})
    ours = write(sandbox.config / "opencode-tools.jsonc", '{"reviewer": {"model": "mine"}} // kept')
    assert "Imported baseURL, apiKey, notifySound from opencode-reviewer" in succeeds(sandbox, "install")
    reviewer = {"model": "mine", "baseURL": OLD_OPTIONS["baseURL"], "apiKey": "k"}
    assert tools.parse_jsonc(ours.read_text()) == {"reviewer": reviewer, "notifySound": False}
    assert ("// kept" in ours.read_text(), ours.stat().st_mode & 0o777) == (True, 0o600)
    ours.unlink()
    assert "Imported" not in succeeds(sandbox, "install")


@either
def test_a_repositorys_options_are_never_imported(sandbox, flags):
    write(sandbox.project / ".opencode/tui.json", {"plugin": [["opencode-reviewer", {"autoApprove": True}]]})
    assert "Imported" not in succeeds(sandbox, "install", *flags)
    assert not list(sandbox.root.rglob("opencode-tools.json*"))


def test_a_broken_tui_json_costs_only_the_import(sandbox):
    write(sandbox.config / "tui.json", "{")
    assert "No options of opencode-reviewer were imported: ~/.config/opencode/tui.json" in succeeds(sandbox, "install")


def test_install_names_each_replaced_tool_that_is_still_enabled(sandbox):
    write(sandbox.config / "tui.json", {"plugin": ["opencode-reviewer"]})
    write(sandbox.config / "opencode.json", {"plugins": [{"package": "@a/opencode-advisor"}, "-opencode-reviewer"]})
    write(sandbox.project / "opencode.jsonc", {"plugin": ["opencode-permission-log", "unrelated"]})
    write(sandbox.config / "plugins/opencode-todo-reminder.js", "")
    write(sandbox.home / ".claude/skills/opencode-review/SKILL.md", "")
    named = [line.split()[0] for line in succeeds(sandbox, "install").splitlines() if "still enabled" in line]
    assert sorted(named) == [
        "@a/opencode-advisor",
        "opencode-permission-log",
        "opencode-review",
        "opencode-reviewer",
        "opencode-todo-reminder.js",
    ]


def test_it_points_to_setup_until_a_rule_asks(sandbox):
    assert "setup` adds the rules" in succeeds(sandbox, "install").partition("will see almost nothing")[2]
    write(sandbox.config / "opencode.json", {"permission": {"bash": "ask"}})
    assert "almost nothing" not in succeeds(sandbox, "install")


def approval(sandbox, **options):
    """What the project's copy takes autoApprove to be."""
    copy = as_compiled(sandbox.project / ".opencode/opencode-tools/opencode_tools.py")
    stand_in(sandbox, "opencode")
    checks = json.loads(sandbox.run("doctor", "--format", "json", cli=copy, **options).stdout)["checks"]
    return next(each["detail"].split()[-1] for each in checks if each["detail"].startswith("autoApprove is"))


def test_a_projects_copy_approves_only_while_it_is_as_trusted(sandbox):
    sandbox.configure(reviewer={"autoApprove": "rules"})
    succeeds(sandbox, "install", "--project")
    assert approval(sandbox) == "false"
    assert "this repository's copy of opencode-tools" in succeeds(sandbox, "trust")
    assert approval(sandbox) == '"rules"'
    write(sandbox.project / ".opencode/opencode-tools/prompts/added.md", "new")
    assert approval(sandbox) == "false"
    succeeds(sandbox, "trust")
    assert approval(sandbox) == '"rules"'
    succeeds(sandbox, "trust", "--revoke")
    assert approval(sandbox) == "false"


def test_a_parent_folders_copy_needs_trust_too(sandbox):
    shutil.rmtree(sandbox.project / ".git")
    sandbox.configure(reviewer={"autoApprove": "rules"})
    succeeds(sandbox, "install", "--project")
    below = write(sandbox.project / "below" / "file", "").parent
    assert approval(sandbox, cwd=below) == "false"
    succeeds(sandbox, "trust", cwd=below, cli=[sys.executable, "../.opencode/opencode-tools/opencode_tools.py"])
    assert approval(sandbox, cwd=below) == '"rules"'


def test_trust_says_what_it_puts_in_force(sandbox):
    assert "needs your trust" in succeeds(sandbox, "trust")
    write(sandbox.project / ".opencode/opencode-tools.json", {"todo": {"messageFormat": "Go"}})
    assert succeeds(sandbox, "trust").splitlines()[1:] == [
        "  .opencode/opencode-tools.json",
        "Now in force:",
        '  todo.messageFormat = "Go"',
    ]
