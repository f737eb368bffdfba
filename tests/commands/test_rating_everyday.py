"""Harmless commands and repositories that must not cost a prompt, each beside a look-alike that must."""

import pytest
from harness.rating import misrated, rate
from harness.sandbox import write

SETTLED = """
    export CI=true GIT_PAGER=cat; git status
    export CI=true GIT_TERMINAL_PROMPT=0 PAGER=cat NO_COLOR=1 && git diff
    GIT_PAGER=cat git log -3
    rtk git status
    rtk ls src
    python3 --version
    node --version && npm --version
    git --version
    cargo --help
    docker --version 2>&1 | head -1
"""
UNSETTLED = """
    export GIT_PAGER=./x; git log
    export CI=true PATH=src; git status
    export GIT_EXTERNAL_DIFF=cat; git diff
    export CI=$(make name); git status
    rtk make test
    rtk git commit -m Work
    mytool --version
    ./python3 --version
    python3 src/a.py --help
    python3 -v
    npm run build --help
    npx mytool --version
"""


@pytest.fixture
def project(inside):
    inside.commit({"src/a.py": "a = 1\n", ".gitignore": "node_modules\n"})
    return inside


def test_harmless_variables_wrappers_and_versions_are_settled(project):
    assert misrated(SETTLED, "safe") == {}
    assert misrated(UNSETTLED, "unknown") == {}


def test_a_search_is_settled_beside_a_large_ignored_folder(project):
    for package in range(30):
        folder = write(project.project / f"node_modules/p{package}/test/key.pem", "").parent
        for number in range(1000):
            (folder / f"{number}.js").touch()
    assert misrated(["rg x", "rg -n x ."], "safe") == {}
    assert misrated(["rg --no-ignore x", "rg -u x", "rg x node_modules", "grep -r x ."], "unknown") == {}


def test_an_index_of_format_4_is_read(project):
    project.git("update-index", "--index-version", "4")
    assert misrated(["git status", "git diff"], "safe") == {}
    project.commit({"src/a.pem": "x"})  # stored as what it adds to the name before it
    assert (project.project / ".git/index").read_bytes()[7] == 4
    assert rate("git diff").rating == "unknown"


def test_harmless_git_settings_unsettle_nothing(project):
    settings = "pull.rebase=true push.autoSetupRemote=true rerere.enabled=true diff.algorithm=histogram gc.auto=0"
    settings += " merge.conflictStyle=zdiff3 fetch.prune=true core.autocrlf=input feature.manyFiles=true"
    settings += " branch.main.vscode-merge-base=origin/main core.hooksPath=.husky/_ core.fsmonitor=false"
    for setting in settings.split():
        project.git("config", *setting.split("="))
        assert misrated(["git status", "git diff", "git log -3"], "safe") == {}, setting


def test_our_committed_settings_unsettle_a_diff_only_if_it_would_print_them(project):
    project.commit({".opencode/opencode-tools.json": {"todo": {"enabled": False}}})
    project.commit({"src/a.py": "a = 2\n"})
    write(project.project / "src/a.py", "a = 3\n")
    assert misrated(["git diff", "git diff HEAD~1", "git diff --cached", "git show"], "safe") == {}
    write(project.project / ".opencode/opencode-tools.json", {"reviewer": {"apiKey": "correct-horse-battery"}})
    assert rate("git diff").rating == "unknown"
