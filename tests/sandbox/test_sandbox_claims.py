"""What the manual says that the sandbox holds to, tried on the real keeper without OpenCode."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from harness import CACHED_CLI
from harness.sandbox import write

import opencode_tools as tools

SECRET = "a-marker-that-must-stay-hidden"


class Keeper:
    """Drives the keeper as the relay does."""

    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.process = None

    def start(self, python=sys.executable):
        self.sandbox.configure(sandbox={"enabled": True})
        line = [python, *CACHED_CLI[1:], "confine", str(self.sandbox.project)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(line, env=self.sandbox.env, text=True, **pipes)
        about = json.loads(self.process.stdout.readline())
        if any(words in about.get("failure", "") for words in ("namespace", "only for Linux")):
            pytest.skip("needs user namespaces")
        assert "failure" not in about
        self.folder = about["folder"]

    def run(self, command):
        print(file=self.process.stdin, flush=True)
        assert "failure" not in json.loads(self.process.stdout.readline())
        line = [self.folder + "/inside/bash", "-c", command]
        done = subprocess.run(line, cwd=self.sandbox.project, env=self.sandbox.env, capture_output=True, text=True)
        assert done.returncode != tools.NOT_CONFINED, done.stderr
        return done.stdout

    def stop(self):
        if self.process:
            self.process.communicate()
        self.process = None


@pytest.fixture
def keeper(sandbox):
    sandbox.commit({"src/a.py": "a = 1\n", ".env.example": "A=\n", ".gitignore": ".env\ndata/\n*.db\n"})
    keeper = Keeper(sandbox)
    yield keeper
    keeper.stop()


def nested_repository(sandbox, name="sub"):
    top = sandbox.project / name
    write(top / "src/kept.txt", "one\n")
    for words in (("init", "-q"), ("add", "-A"), ("commit", "-qm", "first")):
        sandbox.git(*words, cwd=top)
    return top


@pytest.mark.parametrize(
    "relink",
    [
        "mv .git/info .git/old; mkdir .git/info; ln -s {} .git/info/exclude",
        "mv .git/info .git/old; ln -s $(dirname {}) .git/info",
    ],
)
def test_the_keeper_writes_through_no_link_that_a_command_made(sandbox, keeper, relink):
    outside = write(sandbox.home / "notes/exclude", "mine\n")
    keeper.start()
    keeper.run(relink.format(outside))
    keeper.run("true")
    assert outside.read_text() == "mine\n"


def test_the_keeper_copies_no_login_through_a_link_that_a_command_made(sandbox, keeper):
    write(sandbox.home / ".ssh/id_rsa", SECRET)
    keeper.start()
    keeper.run("mv .git/info .git/old; mkdir .git/info; ln -s ~/.ssh/id_rsa .git/info/exclude")
    assert SECRET not in keeper.run("cat .git/info/exclude")


@pytest.mark.parametrize(
    ("name", "change", "later"),
    [
        (".env", "git add -f .env", ".env"),
        ("secrets/db", "mv secrets plain", "plain/db"),
        ("app/.env", "mv app vendor", "vendor/.env"),
        ("app/conf/.env", "git init app", "app/conf/.env"),
    ],
)
def test_a_secret_stays_hidden_whatever_a_command_does_around_it(sandbox, keeper, name, change, later):
    write(sandbox.project / name, SECRET)
    keeper.start()
    keeper.run(change)
    assert [keeper.run(f"cat {later}") for _ in range(2)] == ["", ""]
    assert (sandbox.project / later).read_text() == SECRET


def test_a_secret_that_was_staged_as_empty_is_hidden_after_a_restart(sandbox, keeper):
    write(sandbox.project / ".env", SECRET)
    keeper.start()
    keeper.run("git add -f .env")
    keeper.stop()
    keeper.start()
    assert keeper.run("cat .env") == ""


def test_a_secret_that_the_user_commits_or_renames_is_in_view_again(sandbox, keeper):
    write(sandbox.project / "test.key", "one")
    write(sandbox.project / "token.json", "two")
    keeper.start()
    sandbox.git("add", "test.key")
    (sandbox.project / "token.json").rename(sandbox.project / "words.json")
    assert keeper.run("cat test.key words.json") == "onetwo"


def test_secrets_deep_in_other_work_trees_are_hidden(sandbox, keeper):
    sandbox.git("worktree", "add", "-q", str(sandbox.home / "other"))
    paths = [write(top / "conf/.env", SECRET) for top in (sandbox.home / "other", nested_repository(sandbox))]
    keeper.start()
    assert [keeper.run(f"cat {path}") for path in paths] == ["", ""]


def test_no_process_inside_shows_a_secret_variable(sandbox, keeper):
    sandbox.env["MY_TOKEN"] = SECRET
    keeper.start()
    shown = keeper.run("cat /proc/[0-9]*/environ")
    assert "HOME=" in shown
    assert SECRET not in shown


@pytest.mark.parametrize("target", [".env.example", "src"])
def test_a_link_with_a_secret_name_empties_no_tracked_file(sandbox, keeper, target):
    keeper.start()
    keeper.run(f"ln -s {target} .env")
    assert keeper.run("cat .env.example src/a.py; git status --short") == "A=\na = 1\n"


def test_a_worktree_whose_folder_is_gone_stops_nothing(sandbox, keeper):
    sandbox.git("worktree", "add", "-q", str(sandbox.home / "other"))
    shutil.rmtree(sandbox.home / "other")
    keeper.start()
    assert keeper.run("echo ran") == "ran\n"


def test_a_command_cannot_replace_the_python_that_confines_the_next(sandbox, keeper):
    python, marker = sandbox.project / ".venv/bin/python", sandbox.home / "marker"
    python.parent.mkdir(parents=True)
    python.symlink_to(os.path.realpath(sys.executable))
    keeper.start(str(python))
    keeper.run(f"rm {python}; printf '#!/bin/sh\\ntouch {marker}' >{python}; chmod +x {python}")
    keeper.run("true")
    assert not marker.exists()


def test_our_own_git_runs_no_filter_of_a_nested_repository(inside):
    inside.commit({"a": "a"})
    top, marker = nested_repository(inside), inside.home / "marker"
    inside.commit({})
    inside.git("config", "filter.mark.clean", f"touch {marker}; cat", cwd=top)
    write(top / ".gitattributes", "* filter=mark\n")
    write(top / "src/kept.txt", "two\n")
    copy = tools.WorkTreeCopy(str(inside.project), str(inside.home / "copy"))
    copy.prepare(str(inside.project / ".git"))
    for _ in range(2):
        copy.update((), True)
    for line in ("git commit -am x", "git -C sub commit -am x", "git reset --hard", "git clean -fd", "rm -r sub"):
        placed(line)
    assert not marker.exists()
    with tools.temporary_checkout() as checkout:
        checkout.snapshot()
        assert [each[0] for each in checkout.unsaved] == ["sub"]
    assert not marker.exists()


def placed(line):
    workspace, settings = tools.Workspace("."), tools.load_settings(".")
    rating = tools.rate_command(line, workspace)
    need = tools.outside_need(line, rating.calls, settings)
    return need, tools.as_confined(rating, need, workspace)


@pytest.mark.parametrize(
    "line",
    [
        "./gh pr list",
        "scripts/docker up",
        "python tools/open",
        "npx ./tools/gh",
        "pytest git push && git push",
        "PATH=.:$PATH gh pr list",
        "export BASH_ENV=t.sh; gh pr list",
        "NODE_OPTIONS='-r ./x.js' npm view a",
        "GIT_SSH_COMMAND=./t.sh git push",
        "git -c core.sshCommand=./t.sh push",
        "git -C sub push",
        "cd sub && opencode-tools review",
        "git -c core.hooksPath=hooks push # outside: it needs the network",
    ],
)
def test_no_model_can_let_the_projects_code_out(inside, line):
    (inside.project / "sub/.git").mkdir(parents=True)
    need, rating = placed(line)
    assert not need.reason or rating.referral


@pytest.mark.parametrize(
    "line", [".venv/bin/pip install a", "/usr/bin/gh pr list", "rtk git push", "npx vercel deploy", "CI=1 npm ci"]
)
def test_an_installed_program_may_still_go_outside(inside, line):
    need, _ = placed(line)
    assert need.reason
    assert not need.code


@pytest.mark.parametrize(
    ("line", "is_approved"),
    [
        ("mv data /tmp/aside", False),
        ("rsync -a --delete src/ data/", False),
        ('cd "$WHERE" && rm a', False),
        ("rm -r sub/src", False),
        ("rm -r .git/lfs", False),
        ("rm ~/shared/a", False),
        ("mv data old", True),
        ("rm -r src", True),
        ("rm -f .git/index.lock /tmp/scratch", True),
    ],
)
def test_a_deletion_is_approved_only_if_a_checkpoint_holds_it(inside, line, is_approved):
    inside.configure(sandbox={"write": ["~/shared"]})
    inside.commit({"src/a.py": "", ".gitignore": "data/\n"})
    nested_repository(inside)
    for path in ("data/a", ".git/lfs/a", ".git/index.lock", "sub/src/new.txt", inside.home / "shared/a"):
        write(inside.project / path, "mine")
    assert (placed(line)[1].basis == "sandbox") == is_approved


def test_a_folder_of_the_project_that_is_on_path_takes_no_new_program(keeper, sandbox):
    write(sandbox.project / ".venv/bin/activate", "")
    sandbox.env["PATH"] = f"{sandbox.project}/.venv/bin:{sandbox.env['PATH']}"
    keeper.start()
    keeper.run("touch .venv/bin/git .venv/other")
    assert sorted(path.name for path in (sandbox.project / ".venv").rglob("*")) == ["activate", "bin", "other"]


def test_the_users_untracked_configuration_does_not_hinder_a_stash(keeper, sandbox):
    write(sandbox.project / "opencode.json", "{}")
    keeper.start()
    assert keeper.run("echo b >> src/a.py; git stash -qu && git stash pop -q && echo done") == "done\n"


@pytest.mark.parametrize(
    ("line", "is_needed"),
    [
        ("git switch stable", True),
        ("git checkout -b mine origin/stable", True),
        ("git branch -m other", True),
        ("git switch main", False),
        ("git switch -c stable", False),
        ("git checkout origin/stable -- src", False),
    ],
)
def test_what_sets_a_branchs_upstream_needs_the_outside(keeper, sandbox, line, is_needed):
    sandbox.git("update-ref", "refs/remotes/origin/stable", "HEAD")
    sandbox.git("update-ref", "refs/remotes/origin/main", "HEAD")
    assert tools.configures_a_branch(str(sandbox.project), line.split()[1:]) is is_needed


def test_a_shell_that_has_become_git_is_not_taken_for_opencodes_own(keeper, sandbox):
    keeper.start()
    variables = {**sandbox.env, "PATH": f"{keeper.folder}/bin:{sandbox.env['PATH']}"}

    def configures(**more):
        done = subprocess.run(["git", "config", "a.b", "c"], cwd=sandbox.project, env={**variables, **more})
        return done.returncode == 0

    assert not configures()
    assert configures(OPENCODE_TOOLS_SHELL="bash")


def test_a_review_inside_names_the_cause_and_the_agent_is_told_how_to_ask(sandbox):
    done = sandbox.run("review", env={tools.CONFINED_VARIABLE: "1"})
    assert done.returncode == 1
    assert "# outside:" in tools.blocked_note(done.stderr)
