"""The audit and the reports, on a year of heavy use and on ten times that."""

import json
import random
import shutil
import sqlite3
from contextlib import closing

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


def write_day_files(folder, each_day, variety):
    chance = random.Random(1)
    for day in range(365):
        entries = [
            {
                "timestamp": tools.iso_time(FIRST_DAY + day * tools.DAY_MS + number * 10000),
                "sessionID": f"ses_{day}_{number // 50}",
                "permission": "bash",
                "patterns": [chance.choice(SHAPES).format(n=chance.randrange(variety // len(SHAPES)))]
                + (["tail -20"] if chance.random() < 0.3 else []),
                "response": chance.choices(["once", "always", "reject"], [96, 3, 1])[0],
            }
            for number in range(each_day)
        ]
        date = entries[0]["timestamp"][:10]
        write(folder / f"{date}.json", {"version": 1, "date": date, "entries": entries})


def audit(each_day, variety):
    with scratch_sandbox() as sandbox:
        write(sandbox.project / "opencode.json", {"permission": {"bash": {"*": "ask", "tail *": "allow"}}})
        folder = sandbox.root / "days"
        write_day_files(folder, each_day, variety)
        command = [*installed(sandbox), "audit", "--sidecar", folder]
        first = run_once(sandbox, command)
        commands = [command, [*command, "--format", "json"], [shutil.which("node"), "-e", PARSE_IN_NODE, folder]]
        text, as_json, node = compare(sandbox, commands, 5)
        label = f"{each_day:,} a day, drawn from {variety:,} commands"
        for name, result in (("`audit`", text), ("`audit --format json`", as_json)):
            measured = (
                f"{ms(result.seconds)}, {result.seconds / node.seconds:.2f} times Node; {result.megabytes:.0f} MB"
            )
            row(f"{name}, {label}", measured, "0.9 times; 55 MB" if each_day == 500 else "10 times the above")
        row("Node only parsing those files; our first import", f"{ms(node.seconds)}; {first.seconds:.1f} s")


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


def run(_corpus):
    for each_day, variety in ((500, 2000), (5000, 2000), (500, 100000)):
        audit(each_day, variety)
    for each_day in (500, 5000):
        reports(each_day)
