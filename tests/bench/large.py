"""Large repositories: the models' tools beside git's own commands, and the rating of commands that only read."""

import asyncio
import os
import statistics
import subprocess
import tempfile
from functools import partial
from unittest import mock

from harness.model import shell
from harness.sandbox import write

import opencode_tools as tools

from . import PYTHON, compare, installed, ms, row, scratch_sandbox, timed
from .checkpoints import let_files_age, name_of
from .resident import measured_host, megabytes

ROUNDS = 3
SIZES = (30_000, 100_000)
PATTERNS = {"rare": r"def rare_\w+\(", "absent": "nowhere_at_all", "very common": "compute"}
COMMANDS = ("git status", "git diff", "git diff HEAD", "git log -5", "git show", "rg x", "grep -r x .")


def grow(sandbox, numbers):
    """Commit a file of about a kilobyte for each number, and then one small change."""
    for number in numbers:
        code = "".join(f"value_{number}_{n} = compute({n}, 'some words to fill the line')\n" for n in range(20))
        write(sandbox.project / name_of(number), code + ("def rare_name(x): ...\n" if number % 9973 == 5000 else ""))
    let_files_age()
    sandbox.git("-c", "core.bigFileThreshold=1", "add", "-A")  # which writes one pack, and no loose objects
    sandbox.git("-c", "gc.auto=0", "commit", "-qm", "Grow")
    write(sandbox.project / name_of(0), f"last = {numbers[-1]}\n")
    let_files_age()
    sandbox.git("-c", "gc.auto=0", "commit", "-qam", "Change")


def beside_git(repository, tool, arguments, baseline):
    """The medians of a call as the advisor and the review make it, and of git's command, in turns."""

    def ours():
        answer = asyncio.run(repository.look(tool, arguments))
        failures.append(answer.startswith("Error: "))

    failures, rounds = [], []
    theirs = partial(subprocess.run, ["git", *baseline], cwd=repository.root, stdout=subprocess.DEVNULL)
    for _ in range(ROUNDS):
        rounds.append((timed(ours), timed(theirs)))
        if any(failures):
            return f"failed after {ms(rounds[-1][0])}"
    seconds, base = map(statistics.median, zip(*rounds))
    return f"{ms(seconds)}, {seconds / base:.1f} times `git {baseline[0]}` ({ms(base)})"


def searches(on_disk, in_git, label):
    for place, repository, path, revision in (
        ("work tree", on_disk, "", []),
        ("revision", in_git, "", ["HEAD"]),
        ("base", in_git, tools.BASE, ["HEAD"]),
    ):
        for kind, pattern in PATTERNS.items():
            if place != "base" or kind == "rare":  # the base is read as any revision is
                arguments = {"pattern": pattern, "path": path}
                result = beside_git(repository, "repo_grep", arguments, ["grep", "-nP", pattern, *revision])
                row(f"{label}, {place}: a search, {kind}", result, "2 times")


def other_tools(on_disk, in_git, label):
    for place, repository in (("work tree", on_disk), ("revision", in_git)):
        for job, tool, arguments in (
            ("a glob for a name", "repo_glob", {"pattern": "**/file77.py"}),
            ("a glob for a folder", "repo_glob", {"pattern": "module77/**"}),
            ("listing the root", "repo_read", {"path": "."}),
            ("reading a file", "repo_read", {"path": name_of(77)}),
        ):
            result = beside_git(repository, tool, arguments, ["ls-files", "-co", "--exclude-standard"])
            row(f"{label}, {place}: {job}", result)


def both_tools(project, scratch):
    """The advisor's tools, which read the work tree, and the review's, which read git's trees."""
    checkout = tools.Checkout(str(project), scratch)
    trees = {"": checkout.snapshot(), tools.BASE: checkout.head}
    return tools.RepositoryTools(str(project)), checkout.tools(trees, [])


def ratings(sandbox, label):
    """Each request has a new workspace, as in the resident process."""

    def rate(command):
        return tools.rate_command(command, tools.Workspace(str(sandbox.project))).rating

    for command in COMMANDS:
        rating = rate(command)
        seconds = statistics.median(timed(partial(rate, command)) for _ in range(5))
        target = "25 ms" if command == "git status" else ""
        row(f"{label}: rating `{command}` again", f"{ms(seconds)} ({rating})", target)
    for command in COMMANDS[:2]:
        for change, name in (("a changed file", name_of(1)), ("a new file", f"new{len(command)}.py")):
            write(sandbox.project / name, f"# {command}\n")
            sandbox.git("add", name)
            row(f"{label}: rating `{command}` once {change} is staged", ms(timed(partial(rate, command))))
        rate("git diff")
    ours = [*installed(sandbox), "reviewer", "check", "--local"]
    bare, *runs = compare(sandbox, [[PYTHON, "-c", ""], *([*ours, each] for each in COMMANDS[:2])], ROUNDS)
    for command, each in zip(COMMANDS, runs):
        row(f"{label}: `reviewer check --local '{command}'`, over a bare interpreter", ms(each.seconds - bare.seconds))


def in_opencode(project, label):
    """How long OpenCode 2.x waits for the resident process, while the agent really runs the command."""
    with measured_host(2) as (live, take):
        (live.project / ".git").rename(live.sandbox.root / "unused.git")
        for entry in project.iterdir():
            entry.rename(live.project / entry.name)
        live.configure(reviewer={"autoApprove": "rules"})
        take("evaluate")
        session = live.start(*[shell("git status") for _ in range(12)])
        live.wait(lambda: live.row(session).get("state") == "ended", session, 120)
        first, *later = take("evaluate")
        result = f"{ms(first)}; {ms(statistics.median(later))}"
        row(f"{label}: `git status` allowed in 2.x, the first time; later", result, "25 ms, later")
        row(f"{label}: resident memory after that", f"{megabytes(live.resident(session)):.0f} MB", "40 MB")


def run(_corpus):
    with scratch_sandbox() as sandbox:
        with mock.patch.dict(os.environ, sandbox.env, clear=True):
            for before, size in zip((0, *SIZES), SIZES):
                grow(sandbox, range(before, size))
                label = f"{size:,} files"
                repositories = both_tools(sandbox.project, tempfile.mkdtemp(dir=sandbox.root))
                searches(*repositories, label)
            other_tools(*repositories, label)
            ratings(sandbox, label)
        in_opencode(sandbox.project, label)
