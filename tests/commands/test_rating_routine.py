"""What the routine level approves, and what it never does. The commands are data: nothing here runs them."""

import os
import shutil
import sys

import pytest
from harness.rating import rate_routine, rows, ruleset
from harness.sandbox import write

import opencode_tools as tools

KEY = "ghp_" + "aB3d" * 9
FILES = {
    ".gitignore": "*.log\nbuild/\n.env\n",
    **dict.fromkeys(["README.md", "src/a.py", "src/b.py", "docs/guide.md", "pkg/AGENTS.md", "pkg/c.py"], "a = 1\n"),
    "scripts/ci.sh": "true\n",
    ".github/workflows/test.yml": "steps:\n  - run: sh scripts/ci.sh\n",
}


@pytest.fixture
def project(inside):
    """Published work on main, a changed and a new file, ignored ones, and a link that leads out."""
    (inside.project / "out").symlink_to("../outside")
    inside.commit(FILES)
    inside.git("remote", "add", "origin", "git@github.com:acme/shop.git")
    inside.git("update-ref", "refs/remotes/origin/main", "HEAD")
    for name in ("src/a.py", "new.txt", "debug.log", "build/app.js", ".env", "../outside/notes.txt"):
        write(inside.project / name, "a = 2\n")
    return inside


def refused(table, **options):
    """The rows that are not routine, each with the reason."""
    ratings = {line: rate_routine(line, **options) for line in rows(table)}
    return {line: got.reason for line, got in ratings.items() if (got.rating, got.basis) != ("safe", "routine")}


def approved(table, **options):
    return [line for line in rows(table) if rate_routine(line, **options).rating == "safe"]


def rate_edit(*paths, tool="write", more=(), routine=True):
    request = tools.Request("", "", "edit", paths, diff="@@\n+new\n")
    patch = "".join(f"*** Update File: {path}\n" for path in paths)
    call = tools.ToolCall("", tool, {"patchText": patch} if tool == "patch" else {"filePath": paths[0]})
    return tools.rate_action(tools.action_of(request, call, os.getcwd(), ruleset(*more)), routine)


def add_hook(project, name, folder=".git/hooks"):
    write(project.project / folder / name, "#!/bin/sh\ntrue\n").chmod(0o755)


ROUTINE = {
    "files": """
        mkdir -p src/deep/er
        touch src/c.py
        rm src/b.py new.txt
        rm -rf docs
        rm src/*.py
        rm -f missing.txt
        mv src/a.py src/c.py
        mv new.txt docs/
        cp -r src lib
        chmod +x src/a.py
        sed -i.bak 's/a/b/g' src/a.py
        echo hello > new.txt
        printf 'x\\n' >> README.md
        sort README.md | tee sorted.txt
        cat > src/c.py <<'EOF'⏎print("$(not run)")⏎EOF
    """,
    "git": """
        git add src/a.py
        git add -A
        git add .
        git commit -m 'Mend the total'
        git commit -am "Mend it" -m "And say why."
        git -C src add a.py
        git rm src/b.py
        git mv src/b.py src/c.py
        git restore --staged src/a.py
        git reset HEAD src/a.py
        git checkout -b feature
        git switch -c feature
        git branch feature
        git tag -a v1 -m 'The first'
        git stash
        rtk git add -A
    """,
    "messages": """
        git commit -m "$(cat <<'EOF'⏎Mend the total⏎⏎It's `rm -rf` that $HOME (sic) feared.⏎EOF⏎)"
        git add -A && git commit -m "$(cat <<'EOF'⏎Mend the total⏎EOF⏎)" && git status
        git commit -F - <<'EOF'⏎Mend the total⏎EOF
        git commit -m 'Stop git push --force; mention .env'
    """,
    "sequences": """
        mkdir -p lib && mv src/a.py lib/ && ls lib
        cd src && touch c.py && rm b.py
        git status; git add -A && git commit -m Work && git log --oneline -3
        git checkout -b feature && git add . && git commit -m Work
        echo x > notes.txt && git add notes.txt && git commit -m Notes
        for name in a b; do touch "src/$name.txt"; done
    """,
    "fetch": """
        git fetch
        git fetch origin main feature/cart 2>&1 | tail -3
        git fetch --all --prune --tags
        git fetch origin && git status -sb && git log --oneline HEAD..origin/main
    """,
    "gh": """
        gh pr view 12
        gh pr list --state open --json number,title --jq '.[].title'
        gh pr checks
        gh pr diff 12 | head -50
        gh issue view 3 --comments
        gh issue list -R acme/shop
        gh pr view https://github.com/acme/shop/pull/12
        gh run view 99 --log-failed
        gh api repos/acme/shop/pulls/12/comments
        gh api 'repos/{owner}/{repo}/issues'
    """,
}
NEVER = {
    "outside": """
        touch ../x
        rm ../outside/notes.txt
        echo x > out/notes.txt
        cp README.md out
        mv src/a.py /tmp/a.py
        cp ../outside/notes.txt here.txt
        cd .. && touch x
        touch ~/x
        git -C ../outside add .
        rm -rf .
    """,
    "secret": f"""
        rm .env
        echo A=1 >> .env
        cp .env copy.txt
        cat .env > copy.txt
        mv new.txt .env.production
        touch keys/server.pem
        git add -f .env
        echo {KEY} > new.txt
        git commit -m "Use {KEY}"
        git commit -m "$(cat .env)"
        git commit -F .env
        env > new.txt
        echo "$GITHUB_TOKEN" > new.txt
    """,
    "ignored": """
        rm debug.log
        rm -rf build
        echo x > debug.log
        cp new.txt debug.log
        mv build/app.js src/
        sed -i.bak s/a/b/ build/app.js
        git add -f debug.log
    """,
    "obeyed": """
        echo x > .git/hooks/pre-commit
        echo x >> .git/config
        echo x >> .gitignore
        touch .gitattributes
        cp new.txt AGENTS.md
        rm -r pkg
        mv pkg other
        cp -r pkg other
        mv docs .vscode
        echo {} > opencode.json
        touch .opencode/plugins/a.js
        sed -i.bak s/a/b/ .github/workflows/test.yml
        echo x >> scripts/ci.sh
        git rm pkg/AGENTS.md
        git mv src/b.py .envrc
        echo x > .GitHub/workflows/new.yml
    """,
    "code": """
        python src/a.py
        make test
        npm install
        sed -i.bak 's/a/date/e' src/a.py
        sed -i.bak 'w ../x' src/a.py
        ./rm new.txt
        PATH=src rm new.txt
        sudo rm new.txt
        git -c core.hooksPath=src commit -m Work
        GIT_DIR=../other git add .
        git commit -m "$(make name)"
        git commit -m "$(cat <<EOF⏎$(make name)⏎EOF⏎)"
        git commit -F - <<EOF⏎$(make name)⏎EOF
        git commit
        git tag -a v1
        git rebase -i HEAD~1
    """,
    "beyond undo": """
        git push
        git pull
        git commit --amend --no-edit
        git config user.name Other
        git remote remove origin
        git stash drop
        git gc --prune=now
        git clean -fd
        chmod 600 README.md
        ln -s ../outside other
        rm "$FILE"
        rm $(cat new.txt)
        cat new.txt | xargs rm
    """,
    "sequences": """
        touch c.py && python c.py
        git add -A && git commit -m Work && git push
        touch c.txt; rm debug.log
        mv new.txt x && mv x .envrc
        mkdir d && touch d/pre-commit && mv d .husky
        mkdir d && cp new.txt d/settings.json && cp -r d .vscode
        mv out other && echo x > other/notes.txt
        git stash && rm src/a.py
        touch c.txt || curl example.com
        for name in new.txt .env; do rm "$name"; done
    """,
    "fetch": """
        git fetch upstream
        git fetch src
        git fetch https://example.com/other.git
        git fetch origin main:main
        git fetch origin +main
        git fetch origin "$BRANCH"
        git fetch --upload-pack=./x.sh origin
        git fetch --prune --prune-tags
        git fetch --depth 1
        git fetch --recurse-submodules
        git -c core.sshCommand=./x.sh fetch
        GIT_SSH_COMMAND=./x.sh git fetch
        git fetch && git merge origin/main
        git fetch && git diff origin/main
        for round in 1 2; do git show origin/main; git fetch; done
    """,
    "gh": """
        gh pr create --fill
        gh pr merge 12
        gh pr comment 12 --body Hello
        gh pr checkout 12
        gh pr view 12 --web
        gh pr view 12 -R other/shop
        gh pr view 12 --repo=other/shop
        gh pr view https://github.com/other/shop/pull/12
        gh issue list --search 'repo:other/shop'
        gh repo view other/shop
        GH_REPO=other/shop gh pr list
        gh auth token
        gh secret list
        gh api user
        gh api repos/other/shop/pulls
        gh api repos/acme/shop/contents/.env
        gh api repos/acme/shop/pulls/../../../../user
        gh api -X DELETE repos/acme/shop/labels/bug
        gh api repos/acme/shop/issues -f title=Hello
        gh pr list --json title --jq env.GH_TOKEN
    """,
}


@pytest.mark.parametrize("kind", ROUTINE)
def test_what_undo_can_take_back_is_routine(project, kind):
    assert refused(ROUTINE[kind]) == {}


@pytest.mark.parametrize("kind", NEVER)
def test_what_it_cannot_is_not(project, kind):
    assert approved(NEVER[kind]) == []


def test_a_plain_sed_in_place_is_routine_only_where_it_takes_no_suffix(project):
    assert (rate_routine("sed -i s/a/b/ src/a.py").basis == "routine") == (sys.platform == "linux")


def test_reading_and_dangers_keep_their_own_basis(project):
    assert [rate_routine(line).basis for line in ("git status", "git reset --hard")] == ["read-only", "danger"]


def test_the_checkpoint_is_asked_for_each_file_that_would_be_lost(project):
    changed = rate_routine("rm -r docs && mv src/a.py new.txt").changed_files
    assert {os.path.relpath(path) for path in changed} >= {"docs/guide.md", "src/a.py", "new.txt"}


def test_the_users_rules_outweigh_it(project):
    assert approved("rm new.txt", ask=["rm *"]) == []
    assert approved("touch docs/new.md \n rm -r docs", more=["edit docs/* deny"]) == []
    assert approved("cp docs/guide.md copy.md", more=["read docs/* deny"]) == []
    assert approved("touch c.py \n git add -A", more=["edit * deny"]) == []
    assert rate_edit("docs/guide.md", more=["edit * ask", "edit docs/* ask"]).rating != "safe"


def test_nothing_is_routine_outside_git(project):
    shutil.rmtree(project.project / ".git")
    assert (approved("touch c.py"), rate_edit("c.py").rating) == ([], "unknown")


# Edits


def test_an_edit_in_the_project_is_routine_at_that_level_only(project):
    for tool, paths in [("edit", ["src/a.py"]), ("write", ["new/deep/c.py"]), ("patch", ["README.md", "new.txt"])]:
        assert rate_edit(*paths, tool=tool)[:2] == ("safe", "routine")
        assert rate_edit(*paths, tool=tool, routine=False).rating == "unknown"


@pytest.mark.parametrize(
    "paths",
    [
        "../outside/notes.txt out/notes.txt ~/.bashrc",
        ".env config/.env.local keys/server.pem id_rsa .npmrc",
        "debug.log build/app.js build/new.js",
        "opencode.json .opencode/agents/a.md AGENTS.md pkg/AGENTS.md CLAUDE.md .claude/skills/a/SKILL.md WATCHDOG.yml",
        ".git/config .git/hooks/pre-push .gitattributes .gitmodules .husky/pre-commit .pre-commit-config.yaml",
        ".vscode/tasks.json .idea/workspace.xml .envrc .devcontainer/devcontainer.json eslint.config.js",
        ".github/workflows/test.yml .gitlab-ci.yml Jenkinsfile .circleci/config.yml scripts/ci.sh",
    ],
    ids=["outside", "secret", "ignored", "host", "git", "editor", "ci"],
)
def test_an_edit_is_never_routine_there_nor_is_a_patch_that_includes_it(project, paths):
    assert [path for path in paths.split() if rate_edit(path).rating == "safe"] == []
    assert [path for path in paths.split() if rate_edit("src/a.py", path, tool="patch").rating == "safe"] == []


def test_a_file_that_no_checkpoint_would_restore_is_not_changed(project):
    os.truncate(write(project.project / "big/data.bin", ""), tools.MAX_CHECKPOINT_FILE_BYTES + 1)
    os.link(project.root / "outside/notes.txt", project.project / "shared.txt")
    (project.project / "innocent").symlink_to(".env")
    write(project.new_project("project/vendor") / "lib.py", "")
    paths = ["big/data.bin", "shared.txt", "innocent", "vendor/lib.py"]
    assert [path for path in paths if rate_edit(path).rating == "safe"] == []
    assert approved("rm -r big \n echo x > shared.txt \n echo x > innocent \n rm -rf vendor") == []


def test_a_file_is_obeyed_once_something_names_it(project):
    paths = ["tools/hooks/pre-commit", "src/b.py", "docs/guide.md", "README.md"]
    assert [rate_edit(path).basis for path in paths] == ["routine"] * 4
    project.git("config", "core.hooksPath", "tools/hooks")
    write(project.project / "tools/hooks/pre-push", "#!/bin/sh\npython src/b.py\n")
    write(project.project / "opencode.json", {"instructions": ["docs/*.md"]})
    (project.project / "AGENTS.md").symlink_to("README.md")
    assert [path for path in paths if rate_edit(path).rating == "safe"] == []


# Git


def test_a_fetch_is_routine_with_the_usual_logins_and_addresses(project):
    project.git("config", "--global", "credential.https://github.com.helper", "")
    project.git(
        "config", "--global", "--add", "credential.https://github.com.helper", "!/usr/bin/gh auth git-credential"
    )
    project.git("config", "--global", "url.git@github.com:.insteadOf", "https://github.com/")
    project.git("remote", "add", "upstream", "https://github.com/other/shop")
    project.git("config", "branch.theirs.remote", "https://github.com/fork/shop.git")
    project.git("remote", "add", "backup", str(project.root / "backup.git"))
    assert rate_routine("git fetch upstream").reason == "Only reads from the project's own forge: `git fetch`."


@pytest.mark.parametrize(
    "setting",
    [
        "remote.origin.fetch +refs/heads/*:refs/heads/*",
        "remote.origin.fetch +refs/tags/*:refs/tags/*",
        "remote.origin.uploadpack ./x.sh",
        "remote.other.url ext::./x.sh",
        "remote.other.url helper://example.com",
        "remote.other.url src",
        "remote.other.url PROJECT/src",
        "remote.src.prune true",
        "remotes.origin src",
        "branch.main.remote src",
        "url.ext::./x.sh.insteadOf git@github.com:",
        "credential.helper !./x.sh",
        "credential.helper !PROJECT/gh auth git-credential",
        "core.sshCommand ./x.sh",
        "fetch.pruneTags true",
        "submodule.vendor.url git@github.com:acme/vendor.git",
    ],
)
def test_a_fetch_is_not_routine_with_a_setting_that_runs_or_moves_more(project, setting):
    project.git("config", "--global", *setting.replace("PROJECT", str(project.project)).split(" ", 1))
    assert approved("git fetch origin") == []


def test_a_fetch_is_not_routine_with_a_submodule_that_is_not_checked_out(project):
    write(project.project / ".git/modules/vendor/config", "")
    assert approved("git fetch") == []


def test_a_fetch_is_not_routine_beside_a_hook_or_a_submodule(project):
    add_hook(project, "reference-transaction")
    assert approved("git fetch") == []
    os.unlink(project.project / ".git/hooks/reference-transaction")
    project.git("commit", "--allow-empty", "-m", "One", cwd=project.new_project("project/vendor"))
    project.git("add", "vendor")
    assert approved("git fetch") == []


@pytest.mark.parametrize(
    ("name", "content"), [("server.pem", "x"), ("new.txt", f"token = {KEY}\n"), ("src/a.py", f"token = {KEY}\n")]
)
def test_git_records_no_secret_as_routine(project, name, content):
    write(project.project / name, content)
    assert approved(f"git add -A \n git add {name} \n git add . && git commit -m Work") == []
    assert refused("git add README.md \n git commit -m Work") == {}
    project.git("add", name)
    assert approved("git commit -m Work") == []


def test_a_secret_cannot_reach_a_commit_by_an_earlier_step_of_the_line(project):
    project.commit({"docs/old.md": f"token = {KEY}\n"})
    write(project.project / "src/a.py", f"token = {KEY}\n")
    table = """
        git commit -am Work
        git commit -m Work src/a.py
        cp src/a.py README.md && git add README.md
        cat src/a.py > README.md && git add README.md
        git reset --soft HEAD~1 && git commit -m Work
    """
    assert approved(table) == []


@pytest.mark.parametrize("folder", [".git/hooks", ".husky/_"])
@pytest.mark.parametrize(
    ("hook", "line"),
    [
        ("pre-commit", "git commit -m Work"),
        ("commit-msg", "git add -A && git commit -m Work"),
        ("post-commit", "git commit --no-verify -m Work"),
        ("post-checkout", "git switch -c feature"),
        ("reference-transaction", "git tag v1"),
    ],
)
def test_git_work_that_runs_a_hook_is_not_routine(project, hook, line, folder):
    project.git("config", "core.hooksPath", folder)
    add_hook(project, hook, folder)
    assert approved(line) == []


def test_a_hook_that_would_not_run_is_no_obstacle(project):
    add_hook(project, "pre-commit.sample")
    add_hook(project, "pre-push")
    assert refused("git add -A && git commit -m Work") == {}


@pytest.mark.parametrize("key", ["filter.a.clean", "core.fsmonitor", "gpg.program"])
def test_git_work_that_may_start_a_helper_is_not_routine(project, key):
    project.git("config", key, "./helper")
    assert approved("git add -A && git commit -m Work") == []


def test_an_amend_is_routine_until_the_commit_is_published(project):
    project.commit({})
    assert refused("git commit --amend --no-edit \n git commit --amend -m Better \n git reset --soft HEAD~1") == {}
    assert approved("git reset --soft HEAD~1 && git commit --amend --no-edit") == []
    project.git("update-ref", "refs/remotes/origin/main", "HEAD")
    assert approved("git commit --amend --no-edit") == []


@pytest.mark.parametrize(("name", "count"), [("src/b.py", 3), (".github/workflows/test.yml", 0), ("debug.log", 0)])
def test_moving_to_another_branch_is_as_routine_as_the_files_that_it_changes(project, name, count):
    project.git("switch", "-c", "other")
    write(project.project / name, "other\n")
    project.git("add", "-f", name)
    project.git("commit", "-m", "Other")
    project.git("switch", "main")
    assert len(approved("git switch other \n git checkout other \n git merge --no-edit other")) == count
    assert approved("git switch other && cat README.md \n git switch other && touch c.py") == []


# The command line


def test_check_has_the_basis_only_where_the_user_turned_it_on(project):
    def check():
        answer = project.json("reviewer", "check", "--local", "rm new.txt")
        return answer["rating"], answer["basis"]

    write(project.project / ".opencode/opencode-tools.json", {"reviewer": {"routine": True}})
    assert check() == ("unknown", "none")
    project.configure(projects={str(project.root / "outside"): {"reviewer": {"routine": True}}})
    assert check() == ("unknown", "none")
    project.configure(projects={str(project.project): {"reviewer": {"routine": True}}})
    assert check() == ("safe", "routine")
    project.configure(reviewer={"routine": True})
    assert check() == ("safe", "routine")
    assert "git ignores debug.log" in project.run("reviewer", "check", "--local", "rm debug.log").stdout
    assert (project.project / "new.txt").exists()
