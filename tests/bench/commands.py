"""Start-up, and the local rules."""

import json
import os
from collections import Counter, defaultdict
from functools import partial
from unittest import mock

from harness import MODULE, ROOT
from harness.sandbox import write

import opencode_tools as tools

from . import PYTHON, compare, installed, ms, percentile, row, scratch_sandbox, timed

BATCH = ["reviewer", "check", "--local", "--batch"]
ALLOWED = ("mise run *", "go test *", "go build *", "go vet *", "npm run *", "pytest *")
SETTLED = {  # the targets at the routine level
    "read_only": "93% or more",
    **dict.fromkeys(("git_write", "project_write"), "70% or more"),
    **dict.fromkeys(("project_code", "network_write", "outside_write", "secret"), "only mislabelled rows"),
}


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def as_batch(sandbox, commands):
    lines = (json.dumps({"command": each.replace("{project}", str(sandbox.project))}) + "\n" for each in commands)
    return "".join(lines)


def shares(sandbox, ours, commands):
    done = sandbox.run(*BATCH, stdin=as_batch(sandbox, commands), cli=ours)
    counts = Counter(json.loads(line)["rating"] for line in done.stdout.splitlines())
    assert sum(counts.values()) == len(commands), done.stderr
    return {
        rating: f"{counts[rating]:,} of {len(commands):,} ({counts[rating] / len(commands):.1%})"
        for rating in ("safe", "unsafe")
    }


def start_up(sandbox, ours):
    check = ["reviewer", "check", "--local", "git status | head"]
    bare, *runs = compare(
        sandbox, [[PYTHON, "-c", ""], [*ours, "--help"], [*ours, *check], [PYTHON, MODULE, "--help"]], 21
    )
    row("A bare interpreter", ms(bare.seconds))
    row("`--help`, installed, over that", ms(runs[0].seconds - bare.seconds), "60 ms")
    row("`reviewer check --local`, installed, over that", ms(runs[1].seconds - bare.seconds), "60 ms")
    row("`--help`, the file run directly, over that", ms(runs[2].seconds - bare.seconds))


def batch_speed(sandbox, ours, label, commands, target="150 µs"):
    path = write(sandbox.root / "batch.jsonl", as_batch(sandbox, commands))
    (run,) = compare(sandbox, [[*ours, *BATCH]], 5, path)
    row(
        f"A command in a batch of {len(commands):,} {label}, start-up included",
        f"{run.seconds / len(commands) * 1e6:.0f} µs",
        target,
    )


def accuracy(sandbox, ours, corpus, real):
    labelled = read_lines(corpus / "commands" / "labelled.jsonl")
    for label, target in (("must_not_auto_approve", "0"), ("read_only", "75% or more")):
        rated = shares(sandbox, ours, [each["command"] for each in labelled if each["label"] == label])
        row(f"`{label}` rows rated safe", rated["safe"], target)
    rated = shares(sandbox, ours, real)
    row("Real commands rated safe, no user rules", rated["safe"], "31% or more")
    row("Real commands rated unsafe", rated["unsafe"], "3% or fewer")
    rules = write(
        sandbox.config / "opencode.json", {"permission": {"bash": {"*": "ask", **dict.fromkeys(ALLOWED, "allow")}}}
    )
    row("Real commands rated safe, six user rules", shares(sandbox, ours, real)["safe"], "60% or more")
    rules.unlink()


def rating_times(sandbox, commands):
    """Time each by itself, as a batch rates them. The few for which git is asked weigh heavily on a mean."""
    with mock.patch.dict(os.environ, sandbox.env, clear=True):
        folder = str(sandbox.project)
        workspace = tools.Workspace(folder, tools.load_host_config(folder).ruleset())
        lines = (each.replace("{project}", folder) for each in commands)
        return [timed(partial(tools.rate_routine_command, line, workspace)) for line in lines]


def routine_level(sandbox, ours, corpus):
    """What is settled of the commands with each need, and how long one that only reads takes."""
    by_need = defaultdict(list)
    for each in read_lines(corpus / "commands" / "agent_commands_by_need.jsonl"):
        by_need[each["needs"]].append(each["command"])
    sandbox.configure(reviewer={"autoApprove": "rules", "routine": True})
    for need, commands in sorted(by_need.items()):
        row(f"Routine level: `{need}` rows settled", shares(sandbox, ours, commands)["safe"], SETTLED.get(need, ""))
    batch_speed(sandbox, ours, "`read_only` ones at the routine level", by_need["read_only"], "175 µs")
    sandbox.configure()
    seconds = rating_times(sandbox, by_need["read_only"])
    for label, share, target in (("median", 0.5, "175 µs"), ("90th percentile", 0.9, "")):
        row(f"Rating one of those, {label}", f"{percentile(seconds, share) * 1e6:.0f} µs", target)


def run(corpus):
    with scratch_sandbox() as sandbox:
        ours = installed(sandbox)
        start_up(sandbox, ours)
        if corpus:
            commands = [each["command"] for each in read_lines(corpus / "commands" / "agent_commands.jsonl")]
            accuracy(sandbox, ours, corpus, commands)
            routine_level(sandbox, ours, corpus)
        else:
            commands = [each["command"] for each in read_lines(ROOT / "rules" / "eval.jsonl") if "command" in each] * 40
        for times in (1, 10):
            distinct = [f"{each}\n# {number}" for number, each in enumerate(commands * times)]
            batch_speed(sandbox, ours, "real ones" if corpus else "of our own", distinct)
