"""What the routine level, the facts and undo once got wrong. The commands are data: nothing here runs them."""

import os

import pytest
from harness.rating import evidence_for, ruleset
from harness.sandbox import write

import opencode_tools as tools


@pytest.fixture
def project(inside):
    inside.commit({"a.py": "a\n", "src/b.py": "b\n", "data/keep": "", ".gitignore": "data/*.db\n.env\n"})
    return inside


def rate(line, *rules):
    given = tools.Ruleset([*ruleset().about("bash"), *(tools.Rule(*each) for each in rules)])
    return tools.rate_action(tools.shell_action(line, os.getcwd(), given), routine=True)


def is_approved(line, *rules):
    return rate(line, *rules).rating == "safe"


def shown(line):
    return "\n".join(evidence_for(line).sections)


def checkpoint(project):
    tools.Checkpoints(str(project.project)).take("message")


def undo():
    assert tools.dispatch(["undo", "--yes"]) == 0


@pytest.mark.parametrize(
    "line",
    [
        """touch 'BEGIN{system("touch MARK")}'; awk B* a.py""",
        """awk B* a.py | mkdir 'BEGIN{system("touch MARK")}'""",
        "mkdir t && echo new > t/app.db && cp t/* data/",
        "mkdir t && echo new > t/app.db && cp -r t/. data",
        "touch 'x.py .env y.py' && find . -name '*.py' | xargs cat",
        "mkdir -p d/objects d/refs && echo 'ref: refs/heads/main' > d/HEAD && cd d && git status",
    ],
)
def test_a_step_may_not_make_what_another_is_proved_without(project, line):
    write("data/app.db", "old")
    write(".env", "x")
    assert not is_approved(line)


@pytest.mark.parametrize(
    "line",
    [
        "mkdir -p out && cp src/*.py out/",
        "rm -f *.pyc && touch x",
        "sort a.py > tmp && mv tmp a.py",
        "find . -name '*.py' | xargs wc -l > counts.txt",
        "git add -A && git commit -m x && git show",
        "git add a.py && git rm src/b.py",
        "git tag v1 HEAD",
    ],
)
def test_ordinary_lines_of_several_steps_stay_routine(project, line):
    assert rate(line).basis == "routine"


@pytest.mark.parametrize(
    "line", ["git tag t HEAD~1:secrets.json && git cat-file -p t", "git branch b HEAD~1 && git grep x b"]
)
def test_a_new_ref_does_not_print_a_secret_from_history(project, line):
    project.commit({"secrets.json": "x"})
    project.git("rm", "secrets.json")
    project.commit({})
    assert not is_approved(line)


def test_a_reset_does_not_bring_a_secret_into_a_diff(project):
    project.commit({"secrets.json": "x"})
    project.git("rm", "--cached", "secrets.json")
    assert not is_approved("git reset -q && git diff")


def test_a_routine_step_does_not_let_an_allow_rule_past_a_guarded_file(project):
    write(".env", "x")
    assert is_approved("touch x; black a.py", ("bash", "black *", "allow"))
    assert not is_approved("touch x; black a.py", ("bash", "black *", "allow"), ("edit", "a.py", "deny"))
    assert not is_approved("touch x; node dump.js .env", ("bash", "node *", "allow"))


def test_undo_is_not_promised_for_what_only_a_rule_allows(project):
    write("big", b"x" * (tools.MAX_CHECKPOINT_FILE_BYTES + 1))
    assert "`rm`" not in rate("touch x; rm big", ("bash", "rm *", "allow")).reason


def test_git_that_starts_a_hook_or_an_editor_is_not_routine(project):
    assert not is_approved("git commit --allow-empty --fixup=amend:HEAD")
    write(".git/hooks/post-checkout", "").chmod(0o755)
    assert not is_approved("git stash -k")
    project.git("config", "tag.gpgSign", "true")
    assert not is_approved("git tag v1")
    project.git("config", "includeIf.onbranch:x.path", "other")
    assert not is_approved("git commit --allow-empty -m x")


def test_no_program_is_made_where_path_leads(project, monkeypatch):
    monkeypatch.setenv("PATH", ".:" + os.environ["PATH"])
    assert not is_approved("echo true > wc; chmod +x wc; wc a.py")
    assert is_approved("echo true > notes.txt")


def test_what_a_link_or_a_plugin_folder_has_obeyed_is_not_routine(project):
    project.commit({"bashrc": "", "p.js": "", "guard/index.js": "", "opencode.json": {"plugin": ["./guard"]}})
    (project.home / ".bashrc").symlink_to(project.project / "bashrc")
    os.makedirs(".opencode/plugins")
    os.symlink("../../p.js", ".opencode/plugins/p.js")
    assert [name for name in ("bashrc", "p.js", "guard/index.js", "a.py") if is_approved(f"echo > {name}")] == ["a.py"]


def test_git_does_not_reach_an_obeyed_file_by_an_earlier_add_or_a_rename(project):
    project.commit({"n.md": "1\n2\n3\n4\n"})
    project.git("checkout", "-b", "other")
    project.commit({"n.md": "1\n2\n3\n4\n5\n"})
    project.git("checkout", "main")
    project.git("mv", "n.md", "AGENTS.md")
    project.commit({})
    assert not is_approved("git merge --no-edit other")
    write("CLAUDE.md", "x")
    assert not is_approved("git add -A && git commit -m x && git rm CLAUDE.md")


@pytest.mark.parametrize(
    "line",
    [
        "git push --force-with-lease origin HEAD:heads/main",
        "git push --force-with-lease origin heads/main",
        "git branch -M main && git push --force-with-lease origin HEAD",
    ],
)
def test_forcing_a_shared_branch_is_a_danger_under_any_name(project, line):
    project.git("checkout", "-b", "mine")
    assert rate(line).basis == "danger"


def test_a_push_tells_of_secrets_that_a_merge_added(project):
    project.git("checkout", "-b", "other")
    project.commit({"b": "1"})
    project.git("checkout", "main")
    project.commit({"c": "1"})
    project.git("merge", "--no-commit", "other")
    project.commit({"server.pem": "x", "k.py": "t = 'ghp_" + "aB3dE6gH9j" * 3 + "K2mN5p'"})
    text = shown("git push origin main")
    assert tools.phrase("fact-secret-files", names="server.pem") in text
    assert tools.phrase("fact-secret-lines", names="k.py").rstrip(".") in text


def test_the_facts_tell_the_repositorys_settings_and_not_our_overrides(project):
    project.git("config", "core.fsmonitor", "./watch")
    assert "core.fsmonitor = ./watch" in shown("git add -A")
    assert "showsignature" not in shown("git add -A")


@pytest.mark.parametrize(
    "address",
    [
        "postgres://app:12/sesame@db/shop",
        "postgres://app:p@ss/sesame@db/shop",
        "https://sesame?a=b@host/x",
        "jdbc:db2://host:50000/shop:password=sesame;",
        "redis://host,password=sesame",
    ],
)
def test_an_odd_password_is_not_taken_for_a_place(address):
    assert "sesame" not in tools.whereabouts(address)


def test_the_facts_hold_no_kubernetes_secret_and_nothing_behind_a_link(project):
    write("db.yaml", "kind: Secret\nstringData:\n  admin: sesame\n")
    assert "sesame" not in shown("kubectl apply -f db.yaml")
    os.mkdir(".terraform")
    os.symlink(write(project.home / "login", "sesame\n"), ".terraform/environment")
    assert "sesame" not in shown("terraform plan")


@pytest.mark.parametrize("line", ["npm unpublish x", "cargo yank --version 1", "git branch -D x", "git tag -d v1"])
def test_withdrawing_and_deleting_are_rated_every_time(project, line):
    assert tools.is_rated_every_time(evidence_for(line))


def test_undo_leaves_a_branch_that_another_worktree_moved(project):
    project.git("branch", "x")
    moved_to = project.commit({"b": "1"})
    project.git("worktree", "add", "../other", "-b", "other")
    checkpoint(project)
    project.git("checkout", "x")
    project.git("checkout", "main")
    for step in ("checkout x", "merge main", "checkout other"):
        project.git(*step.split(), cwd=project.root / "other")
    undo()
    assert project.git("rev-parse", "x") == moved_to


def test_a_ref_that_undo_would_leave_is_not_routine(project):
    project.git("worktree", "add", "../other", "-b", "other")
    assert not is_approved("git branch x")
    assert not is_approved("git tag v1")


def test_a_private_file_comes_back_private(project):
    path = write(project.project / "diary.txt", "x")
    path.chmod(0o600)
    checkpoint(project)
    path.unlink()
    undo()
    assert path.stat().st_mode & 0o777 == 0o600


def test_the_facts_quote_nothing_of_a_file_that_a_read_rule_denies(project):
    write("customers.csv", "sesame,ghp_" + "aB3dE6gH9j" * 3 + "K2mN5p\n")
    assert "sesame" not in "\n".join(evidence_for("git add -A", "read customers.csv deny").sections)
    project.commit({})
    assert "sesame" not in "\n".join(evidence_for("git push origin main", "read customers.csv deny").sections)
