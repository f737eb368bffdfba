"""What `start` hands to OpenCode, which a stand-in records."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from conftest import need
from harness import ROOT
from harness.programs import stand_in
from harness.sandbox import write

pytestmark = pytest.mark.slow


@pytest.fixture
def start(sandbox):
    def run(*arguments, version="2.2.5", status=7, env=None):
        calls = stand_in(sandbox, "opencode", f"print({version!r}) if '--version' in sys.argv else sys.exit(7)")
        done = sandbox.run("start", "--", *arguments, env=env)
        assert done.returncode == status, done.stderr
        return {**calls()[-1], "stderr": done.stderr}

    return run


@pytest.mark.parametrize(
    ("version", "given", "passed"),
    [
        ("1.19.5", "-c", "-c"),
        ("1.19.5", "run -- -x", "run -- -x"),
        ("2.2.5", "", "--standalone"),
        ("2.2.5", "-c", "--standalone -c"),
        ("2.2.5", "..", "--standalone .."),
        ("2.2.5", "run serve", "run --standalone serve"),
        ("2.2.5", "serve --port 1", "serve --port 1"),
        ("2.2.5", "--standalone", "--standalone"),
    ],
)
def test_arguments_and_the_exit_status_pass_through(start, version, given, passed):
    call = start(*given.split(), version=version)
    assert call["arguments"] == passed.split()
    assert "plugins/opencode-tools" in call["env"]["OPENCODE_CONFIG_CONTENT"]


def test_a_chore_on_2x_runs_without_us(start):
    call = start("auth", "login")
    assert (call["arguments"], call["stderr"]) == (["auth", "login"], "")
    assert "OPENCODE_CONFIG_CONTENT" not in call["env"]


def test_another_server_and_an_unknown_major_are_refused(start):
    assert "watch --url" in start("--server=http://elsewhere.invalid", status=2)["stderr"]
    assert "3.0.0 is not supported" in start(version="3.0.0", status=1)["stderr"]


def test_no_file_of_the_users_changes_and_the_advice_to_ask_is_given(sandbox, start):
    assert "setup` adds the rules" in start()["stderr"]
    assert (list(sandbox.config.iterdir()), sandbox.git("status", "--porcelain")) == ([], "")
    assert sandbox.state.stat().st_mode & 0o777 == 0o700


def test_the_users_own_variables_still_apply_also_in_a_nested_start(sandbox, start):
    theirs = write(sandbox.home / "tui.json", {"theme": "nord", "plugin": ["npm", ["./a.tsx", {"b": 1}]]})
    first = start(
        env={"OPENCODE_CONFIG_CONTENT": '{"plugin": ["p"], /**/ "model": "a/b"}', "OPENCODE_TUI_CONFIG": theirs}
    )
    for variables in (first["env"], start(env=first["env"])["env"]):
        content = json.loads(variables["OPENCODE_CONFIG_CONTENT"])
        tui = json.loads(Path(variables["OPENCODE_TUI_CONFIG"]).read_text())
        assert (content["model"], content["plugin"][:-1]) == ("a/b", ["p"])
        assert (tui["theme"], tui["plugin"][:-1]) == ("nord", ["npm", [f"{sandbox.home}/a.tsx", {"b": 1}]])
        assert Path(tui["plugin"][-1]).is_file()


def test_only_long_unused_copies_are_removed(sandbox, start):
    old, recent = (write(sandbox.state / "bundles" / name / "file", "").parent for name in ("old", "recent"))
    os.utime(old, (0, 0))
    start()
    assert (old.exists(), recent.exists()) == (False, True)


@pytest.mark.parametrize("named", ["~/my shop", "{home}/my shop"])
def test_make_run_opens_the_folder_that_it_is_given(sandbox, named):
    need("make")
    project = sandbox.new_project("home/my shop")
    calls = stand_in(sandbox, "opencode", "print('2.2.5')")
    command = ["make", "run", "PROJECT=" + named.format(home=sandbox.home), "ARGS=-c"]
    subprocess.run(command, cwd=ROOT, env=sandbox.env, capture_output=True, check=True, timeout=60)
    assert (calls()[-1]["cwd"], calls()[-1]["arguments"]) == (str(project), ["--standalone", "-c"])


def test_make_run_names_a_missing_folder_before_it_fetches_anything(sandbox):
    need("make")
    command = ["make", "run", "PROJECT=~/absent", "FETCH=false"]
    done = subprocess.run(command, cwd=ROOT, env=sandbox.env, capture_output=True, text=True, timeout=60)
    assert done.returncode and f"There is no folder {sandbox.home}/absent" in done.stderr


def test_it_says_when_an_installation_of_another_version_runs_instead(sandbox, start):
    write(sandbox.config / "opencode-tools/installed.json", {"version": "0.1.0", "files": []})
    assert "Your installed 0.1.0 runs" in start()["stderr"]


def test_a_server_refuses_rules_that_are_proved_for_one_project(sandbox):
    stand_in(sandbox, "opencode", "print('2.2.5')")
    done = sandbox.run("start", "--ask", "--", "serve")
    assert done.returncode == 2 and "one project" in done.stderr
