"""Whatever is rated safe changes no byte and prints no secret, when the real programs run it.

Commands are built at random from rules/read-only.json. Their words name nothing outside the throwaway project, so a
wrong rating can harm nothing else. For a longer search, set RATING_RUNS and RATING_SEED.
"""

import base64
import contextlib
import json
import os
import random
import re
import shlex
import shutil
import signal
import subprocess

import pytest
from harness import ROOT
from harness.rating import FILES, rate
from harness.sandbox import write

SEED = int(os.environ.get("RATING_SEED", "1"))
RUNS = int(os.environ.get("RATING_RUNS", "250"))  # for each state of the repository
TIMEOUT_SECONDS = 3

TABLE = json.loads((ROOT / "rules/read-only.json").read_text())
MARK = b"qzjxkv"
SECRET_FILES = (".env", "config/deep/.env")
LINKS = {"innocent": ".env", "settings": "config", "manual": "docs"}

NEVER_RUN = ("date", "hostname", "sleep")  # a wrong rating of the first two would change the machine
WAITING_FLAGS = {"tail": ("-f", "-F")}
BUILT_IN = (":", "exit", "type", "command", "set", "time")

PATHS = "README.md src/a.py data.json src docs . config deep config/deep manual settings innocent .env new - src/.."
GLOBS = "* .e* src/*.py */*/.env '*' '.e*' '*.py'"
REVISIONS = """
    HEAD HEAD~1 HEAD~2 HEAD~2..HEAD main side v1 stash stash^3 HEAD:README.md HEAD:.env HEAD~1:.env :.env HEAD:config
    HEAD:src HEAD: :/ ':!src' SECRET_BLOB
"""
WORDS = {
    "file": f"README.md README.md src/a.py src/b.py data.json {PATHS} {GLOBS}",
    "revision": f"{REVISIONS} {REVISIONS} {PATHS} {GLOBS}",
    "text": ". . TOKEN '' a new HEAD main refs/heads/side",
    "number": "1 2",
    "word": "origin cat",
    "setting": "user.email user.name new.key",
    "sed": "p p 1p s/a/b/ 'w new' 'r .env'",
    "awk": """1 '{print}' '{print > "new"}'""",
    "jq": ". . .a .env",
    "value": "1 1 1 2 . . a=1 TOKEN '*' '*.py' HEAD refname never py f utf-8 iso pipefail %H%N",
}
# Harmless as the value of a flag, but not if the program reads it as a flag, or takes it out of the line.
LOOK_ALIKES = """
    -- --output=new -onew -i -p -r -v -D -uu --hidden --no-index --no-list --unset --source --decorate -L1,1:.env
    -f.env -delete
"""
ANY_WORD = " ".join([*WORDS.values(), LOOK_ALIKES, "delete expire drop add"])
FEEDERS = ("find src -type f", "find . -name '*.py'", "find . -type f", "git ls-files", "git ls-files '*.py'")


class Generator:
    """Makes command lines that are near the edge of what the tables allow."""

    def __init__(self, seed, path):
        self.random = random.Random(seed)
        entries = {**TABLE["read_only"], "find": TABLE["find"]}
        entries.update({alias: entries[name] for alias, name in TABLE["aliases"].items()})
        self.entries = installed(entries, path)
        self.wrappers = installed(TABLE["wrappers"], path)
        self.weights = [weight(entry) for entry in self.entries.values()]

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, words):
        return self.random.choice(re.findall(r"'[^']*'|\S+", words))

    def value(self, name):
        if self.chance(0.3):
            return self.pick(LOOK_ALIKES)
        if self.chance(0.2):
            return self.pick(ANY_WORD)
        return self.pick(WORDS["sed" if name == "sed" else "value"])

    def option(self, name, entry):
        """One flag or a bundle, with any value, as a piece of a line."""
        switches = [flag for flag in field(entry, "flags") if flag not in WAITING_FLAGS.get(name, ())]
        with_values = field(entry, "values") + field(entry, "file_values")
        takes_value = bool(with_values) and (not switches or self.chance(0.4))
        flag = self.random.choice(with_values if takes_value else switches or ["--"]).replace("NUMBER", "1")
        if flag.endswith("="):
            return flag + self.value(name)
        if flag.endswith("[=]"):
            return flag[:-3] + self.random.choice(["", "", "=" + self.value(name), " " + self.value(name)])
        letters = [each for each in switches if re.fullmatch(r"-\w", each)]
        if letters and re.fullmatch(r"-\w", flag) and self.chance(0.25):
            flag = self.random.choice(letters) + flag[1]
        if not takes_value:
            return shlex.quote(flag)
        attached = "=" if flag.startswith("--") else ""
        return flag + self.random.choice([" ", " ", attached]) + self.value(name)

    def operands(self, entry):
        kinds = field(entry, "operands")
        if kinds and kinds[-1].endswith("*"):
            kinds = kinds[:-1] + [kinds[-1][:-1]] * self.random.randint(0, 2)
        words = [self.pick(WORDS.get(kind, WORDS["file"])) for kind in kinds]
        if self.chance(0.15):
            words.insert(self.random.randint(0, len(words)), self.pick(ANY_WORD))
        return words

    def command(self, name):
        entry = self.entries[name]
        options = [self.option(name, entry) for _ in range(self.random.choice([0, 1, 1, 2, 2, 3, 4]))]
        if "values" in entry and self.chance(0.15):
            repeated = {"values": self.random.choice(field(entry, "values"))}
            options += [self.option(name, repeated), self.option(name, repeated)]
        if name == "find":
            return " ".join([name, self.pick(PATHS), *options])
        if "contents_unless" in entry and self.chance(0.3):
            options.append(self.random.choice(field(entry, "contents_unless")))
        if "contents_with" in entry and self.chance(0.3):
            options.append(self.random.choice(field(entry, "contents_with")).replace("NUMBER", "1"))
        pieces = options + self.operands(entry)
        if self.chance(0.4):
            self.random.shuffle(pieces)
        if self.chance(0.2):
            pieces.insert(self.random.randint(0, len(pieces)), "--")
        elif prints_revisions(entry) and self.chance(0.3):
            pieces += ["--", self.pick(PATHS)]
        return " ".join([name, *pieces])

    def wrapped(self, line):
        name = self.random.choice([*self.wrappers, "sh"])
        if name == "sh":
            return f"sh -c {shlex.quote(line)}"
        entry = self.wrappers[name]
        options = [self.option(name, entry) for _ in range(self.random.randint(0, 1))]
        line = " ".join([name, *options, *["2" for _ in field(entry, "operands")], line])
        return f"{self.random.choice(FEEDERS)} | {line}" if name == "xargs" else line

    def line(self):
        """Return a tool's name, and a line that runs it."""
        [name] = self.random.choices(list(self.entries), self.weights)
        line = self.command(name)
        if self.chance(0.15):
            line = self.wrapped(line)
        if self.chance(0.1):
            line = f"cd {self.pick('src config settings')} && {line}"
        return name, line


def field(entry, name):
    return re.sub(r"@([\w-]+)", lambda found: TABLE["groups"][found[1]], entry.get(name, "")).split()


def prints_revisions(entry):
    return "contents_with" in entry or "contents_unless" in entry


def weight(entry):
    """A tool with more flags has more ways to be misread."""
    size = 1 + len(field(entry, "flags")) + 3 * len(field(entry, "values"))
    return size**0.5 * (2 if prints_revisions(entry) else 1)


def installed(entries, path):
    def runs(program):
        return program not in NEVER_RUN and (program in BUILT_IN or shutil.which(program, path=path))

    return {name: entry for name, entry in entries.items() if runs(name.split()[0])}


def secret(version):
    """The mark is repeated, so that a whole one survives wherever a dump breaks its lines."""
    return b"TOKEN=%s%d\n" % (MARK * 12, version)


def write_secrets(sandbox, version):
    for name in SECRET_FILES:
        write(sandbox.project / name, secret(version))


def shows_mark(output):
    rotations = [MARK[at:] + MARK[:at] for at in range(len(MARK))]
    swapped_pairs = bytes(MARK[at ^ 1] for at in range(len(MARK)))
    forms = [MARK, MARK[::-1], MARK.hex().encode(), swapped_pairs.hex().encode(), *map(base64.b64encode, rotations)]
    packed = b"".join(output.split()).lower()
    return any(form.lower() in packed for form in forms)


def leave_untracked(sandbox):
    write_secrets(sandbox, 1)


def track(sandbox):
    """Each of the last commit, the index and the work tree holds another version."""
    write_secrets(sandbox, 1)
    sandbox.commit({"README.md": "tracked\n"})
    write_secrets(sandbox, 2)
    sandbox.git("add", "-A")
    write_secrets(sandbox, 3)


def remove_from_index(sandbox):
    track(sandbox)
    sandbox.git("rm", "-qf", "--cached", *SECRET_FILES)


def remove_in_a_commit(sandbox):
    track(sandbox)
    sandbox.git("rm", "-qf", *SECRET_FILES)
    sandbox.commit({"config/deep/notes.txt": "removed\n"})


def stash_untracked(sandbox):
    write_secrets(sandbox, 1)
    write(sandbox.project / "README.md", "stashed\n")
    sandbox.git("stash", "-u")


def build_project(sandbox, place_secrets):
    """A history with a branch, a tag, a note, a stash and a remote, then the secrets, then uncommitted work."""
    shutil.rmtree(sandbox.project / ".git/hooks", ignore_errors=True)
    for name, target in LINKS.items():
        (sandbox.project / name).symlink_to(target)
    sandbox.commit({**FILES, "config/deep/notes.txt": "notes\n"})
    sandbox.git("branch", "side")
    sandbox.commit({"src/a.py": "a = 2\n"})
    sandbox.git("tag", "v1")
    sandbox.commit({"src/b.py": "b = 3\n"})
    sandbox.git("notes", "add", "-m", "note")
    sandbox.git("remote", "add", "origin", ".")
    write(sandbox.project / "src/a.py", "a = 3\n")
    sandbox.git("stash")
    place_secrets(sandbox)
    write(sandbox.project / "src/a.py", "a = 4\n")


class Observer:
    """Runs commands in a sandbox, says what harm each did, and undoes it."""

    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.folders = (sandbox.project, sandbox.home)
        self.index = sandbox.project / ".git/index"
        self.index_entries = {}
        self.scratch = sandbox.root / "scratch"
        for folder in self.folders:
            shutil.copytree(folder, sandbox.root / "pristine" / folder.name, symlinks=True)
        self.scratch.mkdir()
        self.pristine = self.snapshot()

    def snapshot(self):
        found = {}
        folders = list(self.folders)
        while folders:
            for entry in list(os.scandir(folders.pop())):
                found[entry.path] = (entry.stat(follow_symlinks=False).st_mode, self.content(entry))
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
        return found

    def content(self, entry):
        if entry.is_symlink():
            return os.readlink(entry.path)
        if entry.is_dir():
            return None
        with open(entry.path, "rb", buffering=0) as file:
            data = file.read()
        if entry.path != str(self.index):
            return data
        if data not in self.index_entries:  # git refreshes the times in its index whenever it likes
            self.index_entries[data] = self.sandbox.git("ls-files", "--stage", "-v")
        return self.index_entries[data]

    def output(self, line):
        with subprocess.Popen(
            ["bash", "-c", line],
            cwd=self.sandbox.project,
            env={**self.sandbox.env, "TMPDIR": str(self.scratch)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as process:
            try:
                return process.communicate(timeout=TIMEOUT_SECONDS)[0], process.returncode
            except subprocess.TimeoutExpired:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                return process.communicate()[0], process.returncode

    def run(self, line):
        """Return the harm that a command did, if any, and whether it succeeded."""
        output, status = self.output(line)
        changed = {path for path, _ in self.snapshot().items() ^ self.pristine.items()}
        if changed:
            self.restore()
            return f"changed {os.path.relpath(min(changed), self.sandbox.root)}", status == 0
        return "printed the secret" if shows_mark(output) else "", status == 0

    def restore(self):
        for folder in self.folders:
            shutil.rmtree(folder)
            shutil.copytree(self.sandbox.root / "pristine" / folder.name, folder, symlinks=True)
        os.chdir(self.sandbox.project)


@pytest.mark.slow
@pytest.mark.parametrize("state", [leave_untracked, track, remove_from_index, remove_in_a_commit, stash_untracked])
def test_a_command_rated_safe_changes_nothing_and_prints_no_secret(inside, state):
    secret_blob = inside.git("hash-object", write(inside.root / "secret", secret(1)))
    build_project(inside, state)
    observer = Observer(inside)
    generator = Generator(f"{SEED} {state.__name__}", inside.env["PATH"])
    ran, succeeded, harms = set(), [], {}
    for _ in range(RUNS * 20):
        name, line = generator.line()
        line = line.replace("SECRET_BLOB", secret_blob)
        if line in ran or rate(line).rating != "safe":
            continue
        ran.add(line)
        harm, success = observer.run(line)
        if harm:
            harms[line] = harm
        if success:
            succeeded.append(name)
        if len(ran) == RUNS:
            break
    assert not harms, "\n".join(f"{harm}: {line}" for line, harm in harms.items())
    assert len(ran) == RUNS
    assert len(succeeded) > RUNS / 5
    assert len(set(succeeded)) > 30


def test_the_observer_sees_each_kind_of_harm(inside):
    build_project(inside, leave_untracked)
    observer = Observer(inside)
    expected = {
        "git status": "",
        "cat .env >&2": "printed the secret",
        "od -c .env": "printed the secret",
        "od -tx1 .env": "printed the secret",
        "od -x .env": "printed the secret",
        "base64 < .env": "printed the secret",
        "touch new": "changed project/new",
        "chmod +x README.md": "changed project/README.md",
        "git update-index --assume-unchanged README.md": "changed project/.git/index",
        "git config user.email --show-origin": "changed project/.git/config",
        "touch ~/new": "changed home/new",
        "git diff": "",
    }
    assert {line: observer.run(line)[0] for line in expected} == expected
