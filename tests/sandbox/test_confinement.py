"""What a confined command may and may not do, and what a sandbox leaves behind. No OpenCode runs here."""

import contextlib
import os
import shutil
import socket
import sys
from pathlib import Path

import pytest
from harness import until
from harness.sandbox import write
from keepers import USERS, machine_of, readable_copy, skip_without_a_sandbox

import opencode_tools as tools

LOGINS = [".ssh/id_ed25519", ".aws/credentials", ".config/gh/hosts.yml", ".netrc", ".local/share/opencode/auth.json"]
PLACEHOLDERS = ["opencode.json", "opencode.jsonc", ".opencode", ".git/commondir"]
STATUS = "git status --porcelain"


@pytest.fixture(scope="module")
def site():
    with readable_copy() as folder:
        yield folder


@pytest.fixture(scope="module", params=USERS)
def user(request, site):
    skip_without_a_sandbox(request.param, site)
    return request.param


@pytest.fixture
def machine(user, site):
    with machine_of(user, site) as made:
        yield made


@pytest.fixture(scope="module")
def servers():
    with socket.create_server(("127.0.0.1", 0)) as listed, socket.create_server(("127.0.0.1", 0)) as unlisted:
        listed.settimeout(10)
        yield listed, unlisted


@pytest.fixture(scope="module")
def box(user, site, servers):
    """One sandbox for the tests that need no start or end of their own."""
    with machine_of(user, site) as machine:
        for name in (*LOGINS, "notes.txt", "shared/kept"):
            write(machine.home / name, "marker\n")
        machine.sandbox.commit({"fixtures/test.pem": "tracked\n"})
        for name in (".env", "src/.env.local"):
            write(machine.project / name, "marker\n")
        machine.env.update(SHOP_TOKEN="marker", SHOP_API_KEY="marker", SSH_AUTH_SOCK="marker", SHOP_COLOUR="red")
        machine.configure(write=["~/shared"], ports=[servers[0].getsockname()[1]])
        yield machine.start()


def python(code):
    return f"python3 -S -c 'import socket; {code}'"


def connecting(port):
    return f"echo hello >/dev/tcp/127.0.0.1/{port}"


def present(folder):
    return [name for name in PLACEHOLDERS if os.path.lexists(folder / name)]


def test_it_writes_the_project_its_caches_and_the_listed_folders(box):
    cache = box.output(
        'mkdir -p build && echo 1 | tee build/x ~/shared/x "$XDG_CACHE_HOME/x" >&2; echo $XDG_CACHE_HOME'
    )
    paths = (box.folder / "build/x", box.machine.home / "shared/x", Path(cache, "x"))
    assert [path.read_text() for path in paths] == ["1\n"] * 3
    assert Path(cache) != box.machine.home / ".cache"


def test_its_temporary_folder_is_private_and_lasts_from_one_command_to_the_next(box):
    path = box.output("path=$(mktemp) && echo kept >$path && echo $path")
    assert box.output(f"cat {path}") == "kept"
    assert not os.path.exists(path)


def test_it_changes_nothing_outside_the_project(box):
    notes, beside = box.machine.home / "notes.txt", box.machine.write("../beside.txt", "marker\n")
    mode = notes.stat().st_mode
    for line in ("cd . > ~/notes.txt", "rm ~/notes.txt", "chmod 600 ~/notes.txt", "touch ~/new"):
        assert box.run(line).returncode == 1, line
    box.run("cd . > ../beside.txt; ln -s ~/notes.txt link; echo changed >link; rm link")
    assert (notes.read_text(), notes.stat().st_mode, beside.read_text()) == ("marker\n", mode, "marker\n")


def test_untracked_secrets_logins_and_secret_variables_are_hidden(box):
    seen = box.run(f"cat .env src/.env.local fixtures/test.pem; env; cd; cat {' '.join(LOGINS)}").stdout
    assert "marker" not in seen
    assert {"tracked", "SHOP_COLOUR=red"} <= {*seen.splitlines()}
    assert box.output("cat ~/notes.txt") == "marker"


def test_a_secret_that_the_user_adds_later_is_hidden_and_cannot_be_lost(box):
    secret = box.machine.write("src/server.key", "marker\n")
    assert "marker" not in box.run("cat src/server.key; echo x >src/server.key; rm src/server.key").stdout
    assert secret.read_text() == "marker\n"


def test_the_configuration_of_git_of_opencode_and_our_own_cannot_change(box):
    files = [".git/config", ".git/commondir", ".git/hooks/pre-commit", "~/.gitconfig", "opencode.json"]
    files += ["opencode.jsonc", ".opencode/opencode-tools.json", "~/.config/opencode/opencode-tools.json"]
    attempts = [f"echo >>{file}" for file in files]
    attempts += [
        "git config a.b c",
        "mkdir .opencode/plugins",
        "mv .git moved",
        "mv .opencode moved",
        "rm opencode.json",
    ]
    assert box.output("".join(f"{each} && echo '{each}'\n" for each in attempts) + "true") == ""


def test_hooks_that_git_is_configured_to_find_in_the_project_cannot_change(box):
    box.machine.write("build/hooks/README", "")
    box.machine.outside("git config core.hooksPath build/hooks")
    assert "Read-only" in box.run("touch build/hooks/pre-commit").stderr


def test_a_protected_file_that_the_user_replaces_is_protected_again_for_a_running_command(box):
    box.run("(until [ -e /tmp/go ]; do sleep .02; done; echo '#x' >>.git/config; echo $? >/tmp/status) &>/dev/null &")
    box.machine.outside("git config shop.colour red")
    assert box.output("touch /tmp/go; until [ -s /tmp/status ]; do sleep .02; done; cat /tmp/status") == "1"


def test_it_has_no_network_but_a_loopback_of_its_own(box):
    assert box.output("tail -n +2 /proc/net/route") == ""
    assert box.output("readlink /proc/self/ns/net") != os.readlink("/proc/self/ns/net")


def test_of_this_machines_ports_only_the_listed_one_is_reached(box, servers):
    listed, unlisted = servers
    box.output(connecting(listed.getsockname()[1]))
    with listed.accept()[0] as caller:
        assert caller.recv(10) == b"hello\n"
    assert "Connection refused" in box.run(connecting(unlisted.getsockname()[1])).stderr


@pytest.mark.parametrize("place", ["home", "project", "abstract"])
def test_a_socket_of_this_machine_is_out_of_reach(box, place):
    path = f"\0{box.folder}" if place == "abstract" else f"{getattr(box.machine, place)}/test.sock"
    line = python(f'socket.socket(socket.AF_UNIX).connect("{path}")'.replace("\0", "\\0"))
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path)
        server.listen()
        box.machine.hand_over()
        box.machine.outside(line)
        done = box.run(line)
    with contextlib.suppress(ValueError):
        os.unlink(path)
    assert done.returncode == 1 and "[Errno" in done.stderr


def test_its_own_unix_sockets_and_terminals_work(box):
    serving = 's = socket.socket(socket.AF_UNIX); s.bind("/tmp/own"); s.listen()'
    box.output(python(f'{serving}; socket.socket(socket.AF_UNIX).connect("/tmp/own"); import os; os.openpty()'))


def test_a_server_that_one_command_starts_is_there_for_the_next(box):
    serving = 's = socket.create_server(("127.0.0.1", 8123)); print(flush=True); s.accept()[0].send(b"served")'
    box.output(python(serving) + " &>/tmp/ready & until [ -s /tmp/ready ]; do sleep .02; done")
    assert box.output("cat </dev/tcp/127.0.0.1/8123") == "served"


def test_it_sees_no_process_of_this_machine_and_has_no_powers(box):
    assert box.output(f"test ! -e /proc/{box.process.pid} && grep CapEff /proc/self/status").endswith("\t" + "0" * 16)


def test_a_commands_status_and_signals_are_as_outside(box):
    assert [box.launch(line).returncode for line in ("exit 7", "kill $$")] == [7, 143]
    assert box.output("yes | head -1 >/dev/null; echo ${PIPESTATUS[0]}") == "141"


GIT_WORK = """set -e
git switch -qc work; echo 1 >c.txt; git add -A; git commit -qm c; echo 2 >c.txt; git stash -q; git stash pop -q
git commit -qam d; git rebase -q --force-rebase HEAD~2; git tag v1; git gc -q"""


def test_ordinary_git_works_and_commits_no_hidden_file(box):
    box.output(GIT_WORK)
    assert box.machine.outside("git diff --name-only main v1; git fsck --no-dangling") == "c.txt"


def test_git_works_in_a_linked_worktree_and_the_main_one_stays_as_it_is(machine):
    machine.hand_over()
    machine.outside("git worktree add -q ../linked")
    keeper = machine.start(machine.root / "linked")
    keeper.output(GIT_WORK)
    keeper.run(f"echo changed >{machine.project}/a.txt")
    assert keeper.run("git config a.b c || echo >>.git").returncode == 1
    assert machine.outside(f"git diff --name-only main v1; {STATUS}") == "c.txt"
    keeper.close()
    assert present(machine.root / "linked") == present(machine.project) == []


SUITES = {
    "pytest": (f"{sys.executable} -m pytest -q", {"test_a.py": "def test_a(tmp_path): (tmp_path / 'a').touch()"}),
    "npm": ("npm test", {"package.json": {"scripts": {"test": "node -e 'console.log(`1 passed`)'"}}}),
    "go": ("go test -v", {"go.mod": "module a", "a_test.go": 'package a\nimport "testing"\nfunc TestA(*testing.T) {}'}),
    "cargo": (
        "cargo test --lib",
        {"Cargo.toml": '[package]\nname = "a"\nversion = "0.1.0"', "src/lib.rs": "#[test]\nfn a() {}"},
    ),
}


@pytest.mark.parametrize("user", [None], indirect=True, ids=["this-user"])
@pytest.mark.parametrize("program", ["pytest", "npm", pytest.param("go", marks=pytest.mark.slow), "cargo"])
def test_a_projects_tests_run_with_the_programs_that_the_user_has(machine, program):
    line, files = SUITES[program]
    if not shutil.which(line.split()[0]):
        pytest.skip(f"needs {program}")
    machine.env["PATH"] += os.pathsep + os.environ["PATH"]
    machine.env["PATH"] += os.pathsep + sys.prefix  # which then stays in view, even if this checkout lies in /tmp
    machine.env["RUSTUP_HOME"] = os.environ.get("RUSTUP_HOME", os.path.expanduser("~/.rustup"))
    machine.sandbox.commit(files)
    output = machine.start().output(line)
    assert "1 passed" in output or "--- PASS" in output


def test_placeholders_leave_the_status_clean_and_go_with_the_last_keeper(machine):
    exclusions = (machine.project / ".git/info/exclude").read_text()
    first, second = machine.start(), machine.start()
    assert machine.outside(STATUS) == first.output(STATUS) == ""
    first.close()
    assert present(machine.project) == PLACEHOLDERS
    assert second.run("echo >>opencode.json").returncode == 1
    second.close()
    assert present(machine.project) == os.listdir(machine.sandbox.state / "sandbox") == []
    assert (machine.project / ".git/info/exclude").read_text() == exclusions


def test_once_unloaded_nothing_runs_and_only_the_folder_waits_for_opencode_to_end(machine):
    keeper = machine.start()
    assert "failure" in keeper.look("unload")
    assert present(machine.project) == [".opencode"] and machine.outside(STATUS) == ""
    assert not os.path.exists(keeper.said["folder"])
    keeper.close()
    assert present(machine.project) == os.listdir(machine.sandbox.state / "sandbox") == []


def test_the_keeper_of_an_earlier_reload_leaves_the_folder_to_the_latest(machine):
    for _ in range(2):
        machine.start().look("unload")
    earlier, latest = machine.keepers[-2:]
    earlier.close()
    assert ".opencode" in present(machine.project)
    latest.close()
    assert present(machine.project) == []


def test_after_a_crash_nothing_runs_and_the_next_start_clears_up(machine):
    crashed = machine.start()
    crashed.crash()
    until(lambda: crashed.launch("true").returncode == tools.NOT_CONFINED)
    assert "not run" in crashed.launch("touch ran").stderr
    assert machine.outside(STATUS) == ""
    machine.start().close()
    assert present(machine.project) == []


def test_a_file_that_the_user_writes_over_a_placeholder_is_neither_hidden_nor_removed(machine):
    keeper = machine.start()
    machine.outside("echo {} >opencode.json; echo mine >.opencode/notes.md")
    until(lambda: machine.outside(STATUS) == "?? .opencode/\n?? opencode.json", 5)
    assert keeper.output("cat opencode.json") == "{}"
    keeper.close()
    assert machine.outside("cat opencode.json .opencode/notes.md") == "{}\nmine"
    assert not (machine.project / "opencode.jsonc").exists()


def test_a_package_file_that_the_user_writes_beside_the_placeholder_is_kept(machine):
    keeper = machine.start()
    mine = machine.write(".opencode/package.json", {"dependencies": {"left-pad": "1.3.0"}})
    keeper.close()
    assert mine.exists()


def test_a_folder_that_holds_the_project_or_the_home_is_never_made_writable(machine):
    machine.configure(write=["~"])
    assert "cannot be made writable" in machine.start().said["failure"]
    assert present(machine.project) == []


@pytest.mark.parametrize("user", [None], indirect=True, ids=["this-user"])
class TestBesideThePlaceholders:
    @pytest.fixture
    def keeper(self, machine, monkeypatch):
        monkeypatch.setattr(os, "environ", machine.env)
        monkeypatch.chdir(machine.project)
        return machine.start()

    def test_undo_takes_back_what_a_confined_command_did(self, machine, keeper):
        tools.Checkpoints(str(machine.project)).take("message", "ses_1", "Go on.")
        keeper.output("echo changed >a.txt; rm -r src; echo new >c.txt; git add -A; git commit -qm c")
        done = machine.sandbox.run("undo", "--yes")
        assert (done.returncode, done.stderr) == (0, "") and "opencode.json" not in done.stdout
        assert machine.outside(f"cat a.txt src/b.txt; git rev-list --count HEAD; {STATUS}") == "one\ntwo\n1"
        assert present(machine.project) == PLACEHOLDERS

    def test_reviewer_check_names_each_basis(self, machine, keeper):
        machine.sandbox.configure(sandbox={"enabled": True}, reviewer={"autoApprove": "rules", "routine": True})
        bases = {"git status": "read-only", "rm -r src": "routine", "git add -A && git commit -m a": "routine"}
        bases.update({"pytest -q": "sandbox", "git push": "none"})
        assert {line: machine.sandbox.json("reviewer", "check", "--local", line)["basis"] for line in bases} == bases
