"""The audit and the reports, on a year of heavy use and on ten times that."""

import json
import random
import shutil
import sqlite3
from contextlib import closing
from types import SimpleNamespace
from typing import NamedTuple

from harness.answers import entry, log
from harness.sandbox import write

import opencode_tools as tools

from . import compare, installed, ms, row, run_once, scratch_sandbox

PARSE_IN_NODE = (
    "const fs = require('fs'), folder = process.argv[1];"
    "globalThis.days = fs.readdirSync(folder).map((name) => JSON.parse(fs.readFileSync(folder + '/' + name, 'utf8')))"
)
SHAPES = (
    "git diff src/m{n}.go",
    "go test ./pkg/p{n}/...",
    "sed -n {n},900p main.go",
    "grep -rn name{n} .",
    "python3 scripts/s{n}.py",
    "rm out{n}.txt",
    "gh pr view {n}",
    "npm run task{n}",
)
FIRST_DAY = tools.parse_time("2025-01-01")


class Year(NamedTuple):
    label: str
    requests: list  # each a list of patterns, with a place for what makes it differ
    new: float = 0.7  # the share of requests that never come again
    rejected: int = 1  # in a hundred
    each_day: int = 500


def made_up_requests():
    return [[shape, *rest] for shape in SHAPES for rest in ([], [], ["tail -20"])]


def real_requests(corpus, name):
    """The patterns of each command in a corpus file, with a place for one more argument in the longest."""
    requests = []
    for line in (corpus / "commands" / name).read_text().splitlines():
        arguments = {"command": json.loads(line)["command"]}
        patterns = tools.inferred_patterns(SimpleNamespace(permission="bash", arguments=arguments))
        if patterns:
            patterns[patterns.index(max(patterns, key=len))] += "{more}"
            requests.append(patterns)
    return requests


def write_day_files(folder, year):
    """Each request is new, or else one of 2,000 that come again and again. Only risky ones are rejected."""
    chance = random.Random(1)
    risky = [request for request in year.requests if any(map(tools.command_risk, request))]
    for day in range(365):
        entries = []
        for number in range(year.each_day):
            response = chance.choices(["once", "always", "reject"], [97 - year.rejected, 3, year.rejected])[0]
            is_new = chance.random() < year.new
            serial = day * year.each_day + number + 2000 if is_new else chance.randrange(2000)
            requests = risky if response == "reject" else year.requests
            request = requests[serial * 7919 % len(requests)]
            more = f" file{serial}" if is_new else ""
            entries.append(
                {
                    "timestamp": tools.iso_time(FIRST_DAY + day * tools.DAY_MS + number * 10000),
                    "sessionID": f"ses_{day}_{number // 50}",
                    "permission": "bash",
                    "patterns": [each.replace("{n}", str(serial)).replace("{more}", more) for each in request],
                    "response": response,
                }
            )
        date = entries[0]["timestamp"][:10]
        write(folder / f"{date}.json", {"version": 1, "date": date, "entries": entries})


def audit(year):
    with scratch_sandbox() as sandbox:
        write(sandbox.project / "opencode.json", {"permission": {"bash": {"*": "ask", "tail *": "allow"}}})
        folder = sandbox.root / "days"
        write_day_files(folder, year)
        command = [*installed(sandbox), "audit", "--sidecar", folder]
        first = run_once(sandbox, command)
        commands = [command, [*command, "--format", "json"], [shutil.which("node"), "-e", PARSE_IN_NODE, folder]]
        *ours, node = compare(sandbox, commands, 5)
        ratios = " and ".join(f"{each.seconds / node.seconds:.2f}" for each in ours)
        memory = max(each.megabytes for each in ours)
        measured = f"{ratios} times Node's {ms(node.seconds)}; {memory:.0f} MB; first import {first.seconds:.0f} s"
        row(f"`audit` and its JSON: {year.label}", measured, "0.9 times; 55 MB")


def listings(count):
    """The commands that write out every record."""
    with scratch_sandbox() as sandbox:
        times = (tools.iso_time(FIRST_DAY + number * tools.DAY_MS // 500) for number in range(count))
        log(sandbox, [entry(f"go test ./pkg/p{number}/...", at=at) for number, at in enumerate(times)])
        ours = [*installed(sandbox), "audit"]
        commands = [["log"], ["log", "--format", "json"], ["export", "--sidecar", sandbox.root / "exported"]]
        runs = [run_once(sandbox, [*ours, *words]) for words in commands]
        measured = "; ".join(f"{each.megabytes:.0f} MB, {ms(each.seconds)}" for each in runs)
        row(f"`audit log`, its JSON, and `audit export`: {count:,} records", measured, "flat memory")


def fill_store(sandbox, each_day):
    """A report for each request, and a conversation for each fifty."""
    sandbox.run("status")
    sandbox.run("reviewer", "stats")
    project, usage = str(sandbox.project), {"input": 900, "output": 80, "cost": 0.001}
    body = {"time": "2025-01-01T00:00:00.000Z", "subject": "bash: ls", "outcome": "Auto approved", "rating": "safe"}
    body = json.dumps(
        {**body, "basis": "model", "report": "Fine. " * 40, "provider": "p", "model": "m", "usage": usage}
    )
    roots = [f"ses_{number}" for number in range(365 * each_day // 50)]
    with closing(sqlite3.connect(sandbox.state / "state.db")) as connection, connection:
        reports = ((f"per_{n}", n, project, roots[n // 50], roots[n // 50], body) for n in range(365 * each_day))
        connection.executemany(
            "INSERT INTO reports (id, at, project, root, session, body) VALUES (?, ?, ?, ?, ?, ?)", reports
        )
        connection.executemany(
            "INSERT INTO conversations (root, at, project, owner, title, state, why, since) "
            "VALUES (?, ?, ?, ?, 't', 'ended', '', 1)",
            ((root, at, project, "live" if at > len(roots) - 20 else "gone") for at, root in enumerate(roots)),
        )
        names = ("reviews", "safe", "input", "output", "cost")
        connection.executemany(
            "INSERT INTO totals VALUES (?, ?, 5)", ((root, name) for root in [*roots, ""] for name in names)
        )
    tools.take_lock(str(sandbox.state / "owners" / "live"))


def reports(each_day):
    with scratch_sandbox() as sandbox:
        fill_store(sandbox, each_day)
        ours, names = (
            installed(sandbox),
            ("reviewer history", "reviewer stats", "status", "todo status", "advisor status"),
        )
        baseline, *runs = compare(sandbox, [[*ours, *name.split()] for name in ("--help", *names)])
        measured = ", ".join(ms(each.seconds - baseline.seconds) for each in runs)
        row(f"{', '.join(f'`{name}`' for name in names)}, over `--help`, at {each_day:,} a day", measured, "100 ms")


def run(corpus):
    made_up = made_up_requests()
    years = [
        Year("2,000 commands, again and again", made_up, new=0),
        Year("the same, 5,000 a day", made_up, new=0, each_day=5000),
        Year("seven commands in ten differ", made_up),
        Year("the same, and a fifth are rejected", made_up, rejected=20),
    ]
    if corpus:
        for name in ("agent_commands.jsonl", "agent_commands_by_need.jsonl"):
            years.append(Year(f"seven in ten differ, shaped as in `{name}`", real_requests(corpus, name)))
    for year in years:
        audit(year)
    for count in (10000, 100000):
        listings(count)
    for each_day in (500, 5000):
        reports(each_day)
