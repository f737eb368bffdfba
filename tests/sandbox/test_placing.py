"""Where a command is to run, and who decides. The commands are data: nothing here runs them."""

import builtins
import dis
import json
import os
import sys
import types
from pathlib import Path

import pytest
from harness.programs import stand_in
from harness.rating import rate_routine, rows, ruleset
from harness.sandbox import write

import opencode_tools as tools

OUTSIDE = """
    git push
    git -C src fetch origin
    git checkout --track origin/topic
    git config user.name Ann
    gh pr create --fill
    npm install
    npm owner ls shop
    python3 -m pip install requests
    timeout 60 docker compose up
    curl -d @a.json https://example.com/
    curl http://localhost.example.com/
    rsync -a src host:src
    psql shop
    cp src/a.py /opt/a.py
    echo a > /opt/a.txt
    pytest # outside: it needs the database
"""
INSIDE = """
    pytest -q 2>&1 | tail
    npm test
    npx tsc --noEmit
    npx @shop/linter src
    go test ./...
    cargo test > /tmp/log
    git rebase main
    git checkout -b topic
    curl -s localhost:3000/health
    curl http://127.0.0.1:$PORT/
    grep -r 'git push' src
    cp /opt/a.py src
"""
UNHELD = """
    rm -rf build
    rm *.log
    cd build && rm app.js
    find . -name '*.js' -delete
    rm -r $(cat list)
    rm large.bin
    rm -rf vendored
"""
OBSTACLE = "Its self-test failed. It needs user namespaces."


@pytest.fixture
def project(inside):
    inside.commit({".gitignore": "build/\n*.log\n", "src/a.py": "a = 1\n"})
    for name in ("build/app.js", "debug.log", "new.txt", ".env"):
        write(inside.project / name, "a\n")
    os.truncate(write(inside.project / "large.bin", ""), tools.MAX_CHECKPOINT_FILE_BYTES + 1)
    inside.new_project("project/vendored")
    return inside


def need_of(line):
    return tools.outside_need(line, rate_routine(line).calls, tools.load_settings("."))


def lost_by(line):
    return tools.unheld_deletion(rate_routine(line).calls, os.getcwd())


def placed(line, *rules):
    return tools.as_confined(rate_routine(line, more=rules), need_of(line), tools.Workspace(".", ruleset(*rules)))


@pytest.mark.parametrize("line", rows(OUTSIDE))
def test_a_line_that_plainly_needs_the_outside_is_not_approved_as_confined(project, line):
    assert need_of(line).reason and not need_of(line).must_split
    assert placed(line).rating != "safe"


def test_a_line_that_shows_no_such_need_is_approved(project):
    assert [line for line in rows(INSIDE) if need_of(line).reason or placed(line).rating != "safe"] == []
    assert placed("pytest").basis == "sandbox"


def test_project_code_beside_a_need_of_the_outside_must_be_split_or_go_to_the_person(project):
    assert need_of("pytest && git push").must_split
    assert not need_of("git add -A && git commit -m a && git push 2>&1 | tail").must_split
    for line in ("pytest && git push", "pytest # outside: it needs the database"):
        assert placed(line).referral.cause == tools.Cause.UNCONFINED


@pytest.mark.parametrize("name", ["FETCH_HEAD", "COMMIT_EDITMSG", "refs/hooks", "logs/refs/heads/new", "objects/zz"])
def test_git_leaves_only_on_the_persons_word_if_it_could_write_through_a_link(project, name):
    lines = ("git commit -am Work && gh pr view", "git push", "gh pr checkout 12")
    project.git("remote", "add", "origin", "git@github.com:acme/shop.git")
    (project.project / ".git/hooks/pre-push").symlink_to("../../src/a.py")
    assert [(placed(line).basis, placed(line).referral) for line in lines] == [("routine", None)] + [("none", None)] * 2
    link = project.project / ".git" / name
    link.unlink(missing_ok=True)
    link.symlink_to(project.home / "notes.txt")
    assert [placed(line).referral.cause for line in lines] == [tools.Cause.UNCONFINED] * 3
    assert placed("git log").rating == "safe"


@pytest.mark.parametrize("name", ["lfs/out", "annex/out", "objects/zz/out", "modules/lib/hooks/out"])
def test_a_link_that_only_a_symbolic_ref_would_lead_git_through_counts_too(project, name):
    link = project.project / ".git" / name
    link.parent.mkdir(parents=True)
    link.symlink_to(project.home)
    assert placed("git push").referral.cause == tools.Cause.UNCONFINED


def test_a_routine_fetch_is_rated_before_it_leaves_the_sandbox(project):
    project.git("remote", "add", "origin", "git@github.com:acme/shop.git")
    lines = ["git fetch", "rtk git -C src fetch origin && git status"]
    assert [(rate_routine(line).basis, placed(line).rating) for line in lines] == [("routine", "unknown")] * 2


def test_a_linked_hook_of_a_submodule_in_a_folder_is_no_reason_to_refer(project):
    hooks = project.project / ".git/modules/vendor/lib/hooks"
    hooks.mkdir(parents=True)
    (hooks / "pre-commit").symlink_to(project.project / "src/a.py")
    assert placed("git push").referral is None


def test_the_users_lists_change_what_needs_the_outside(project):
    project.configure(sandbox={"outside": ["make deploy*"], "write": ["/opt/shop"], "ports": [5432]})
    assert need_of("make deploy | tail").is_listed
    assert not any(need_of(line).is_listed for line in ("make deploy && pytest", "make deploy; git push"))
    assert need_of("touch /opt/shop/a").reason == need_of("psql shop").reason == ""


def test_deleting_what_no_checkpoint_holds_goes_to_the_person(project):
    assert [line for line in rows(UNHELD) if not lost_by(line) or placed(line).rating == "safe"] == []
    assert "build/, which git ignores" in lost_by("rm -rf build")
    assert [line for line in ("rm -r src new.txt", "rm missing.log", "rm -rf /tmp/scratch") if lost_by(line)] == []


@pytest.mark.parametrize(
    "line",
    [
        "pytest > build/app.js",
        "cp src/a.py build/app.js",
        "cp src/app.js build",
        "mv new.txt build/app.js",
        "cp -t build src/app.js",
        "mv --target-directory=build src/app.js",
        "ln -sf ../src/app.js build",
        "cp -r other/build src",
        "cp -r other/. src",
        "rsync -a other/ src",
        "sed -i d build/app.js",
        "dd if=new.txt of=build/app.js",
        "sort -o build/app.js new.txt",
        "pytest | tee large.bin",
        "echo obey >> AGENTS.md",
        "echo {} > package.json",
        "echo A=1 > .env",
    ],
)
def test_a_plain_write_to_an_unheld_or_obeyed_file_is_not_approved_as_confined(project, line):
    write(project.project / "other/build/app.js", "b\n")
    write(project.project / "src/build/app.js", "a\n")
    assert placed(line).rating != "safe"


@pytest.mark.parametrize(
    "line", ["pytest > debug.log", "pytest >> build/app.js", "pytest > build/new.js", "pytest > new.txt", "cp a build"]
)
def test_a_plain_write_that_loses_nothing_is_approved(project, line):
    assert placed(line).rating == "safe"


@pytest.mark.parametrize(
    "text", ['{"sandbox": {"enabled": false}}', '{"sandbox": {"ports": "x"}}', '{"sandbox": 1}', "{"]
)
def test_a_repository_cannot_switch_the_sandbox_off(project, text):
    project.configure(sandbox={"enabled": True})
    write(project.project / ".opencode/opencode-tools.json", text)
    assert tools.load_settings(".").require("sandbox")["sandbox.enabled"] is True


def test_a_checkout_that_takes_opencodes_rules_away_is_left_to_the_person(inside):
    inside.commit({"AGENTS.md": "a\n"})
    inside.git("switch", "-qc", "topic")
    inside.commit({"AGENTS.md": "b\n", "opencode.json": '{"permission": "ask"}'})
    for rating in (rate_routine("git checkout main"), placed("git switch main")):
        assert (rating.rating, rating.referral.cause) == ("unknown", tools.Cause.OWN_CONFIGURATION)


def test_dangers_secrets_and_the_users_denials_are_not_approved_as_confined(project):
    assert placed("pytest; git reset --hard").rating == "unsafe"
    assert placed("pytest; cat .env").rating != "safe"
    assert placed("pytest", "edit * deny").rating != "safe"
    assert placed("black src/a.py", "edit src/* deny").rating != "safe"


def test_where_no_checkpoint_can_be_taken_nothing_is_approved_as_confined(inside):
    (inside.project / ".git").rename(inside.root / "moved")
    assert placed("pytest").rating != "safe"


def global_names(code):
    names = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    return names.union(*(global_names(each) for each in code.co_consts if isinstance(each, types.CodeType)))


def test_the_launcher_uses_nothing_from_the_rest_of_the_module(tmp_path):
    tools.write_launcher(str(tmp_path))
    source = Path(tmp_path, "launcher.py").read_text().rpartition("\n")[0]  # without the call that starts it
    code, defined = compile(source, "launcher", "exec"), dict(vars(builtins))
    exec(code, defined)
    assert "make_mounts" in global_names(code)
    assert global_names(code) - set(defined) == set()


class TestCommandLine:
    @pytest.fixture(autouse=True)
    def opencode(self, inside, monkeypatch):
        stand_in(inside, "opencode", "print('2.2.5')")
        monkeypatch.setattr(tools.Doctor, "check_models", lambda _: iter(()))

    @pytest.fixture
    def failing_self_test(self, monkeypatch):
        monkeypatch.setattr(tools, "sandbox_obstacle", lambda _: OBSTACLE)

    def test_setup_turns_the_level_on_after_a_warning_and_off_again(self, monkeypatch, capsys):
        monkeypatch.setattr(tools, "sandbox_obstacle", lambda _: "")
        for level in ("sandbox", "routine"):
            assert tools.dispatch(["setup", "--yes", "--level", level]) == 0
            assert (tools.SANDBOX_WARNING in capsys.readouterr().out) == (level == "sandbox")
            assert tools.level_of(tools.load_settings(".")) == level

    def test_where_the_self_test_fails_setup_says_why_and_changes_nothing(self, inside, failing_self_test):
        with pytest.raises(tools.Problem, match=OBSTACLE):
            tools.dispatch(["setup", "--yes", "--level", "sandbox"])
        assert os.listdir(inside.config) == []

    @pytest.mark.parametrize(("enabled", "status"), [(True, "warning"), (False, "ok")])
    def test_where_the_self_test_fails_doctor_says_why(self, inside, failing_self_test, enabled, status):
        inside.configure(sandbox={"enabled": enabled})
        (found,) = (each for each in tools.Doctor().examine() if each[0] == "sandbox")
        assert found[1] == status and OBSTACLE in found.detail

    def test_where_the_self_test_fails_commands_are_rated_as_without_it(self, inside, failing_self_test, capsys):
        inside.configure(sandbox={"enabled": True}, reviewer={"autoApprove": "rules", "routine": True})
        tools.dispatch(["reviewer", "check", "--local", "--format", "json", "pytest"])
        assert json.loads(capsys.readouterr().out)["basis"] == "none"


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_launcher_that_does_not_confine_fails_the_self_test(inside):
    keeper = tools.SandboxKeeper(os.getcwd(), tools.load_settings("."), lambda: None)
    keeper.layout.furnish()
    keeper.launch = ["/bin/sh", "-c", 'exec "$@"']  # the view's name becomes $0
    with pytest.raises(tools.Problem, match="did not confine"):
        keeper.test()
