"""What a person waits for on leaving, answering and coming back, in a small project and in a large one."""

import itertools
import json
import os
import statistics
import tempfile
import threading
import time
from contextlib import closing
from typing import NamedTuple
from unittest import mock

from harness import ntfy, until
from harness.gates import findings
from harness.live import ASKING, Live
from harness.model import Call, shell
from harness.sandbox import write

import opencode_tools as tools

from . import compare, installed, ms, row
from .checkpoints import let_files_age, name_of

ROUNDS = 4  # an even number, so that each undo is taken back
ANSWERS = 3  # in each way
EDITS = 10
PERMISSIONS = {**ASKING, "edit": {"*": "ask", "*allowed.txt": "allow"}}


class Size(NamedTuple):
    files: int
    tags: int
    pending: int  # requests, each in a conversation of its own
    approvals: int  # each with a checkpoint
    reported: int  # changed files
    undone: int  # changed files


SMALL = Size(files=100, tags=1, pending=1, approvals=EDITS, reported=10, undone=10)
LARGE = Size(files=50_000, tags=1000, pending=20, approvals=2000, reported=500, undone=1000)


def code(number, change=""):
    """A function that calls the one in the next file, so that a review's briefing has callers to find."""
    steps = "".join(f"    total += {n} * price\n" for n in range(10))
    return f"def cost_{number}(price):\n    total = cost_{number + 1}(price)\n{steps}    return total{change}\n"


def fill(sandbox, size):
    for number in range(size.files):
        write(sandbox.project / name_of(number), code(number))
    let_files_age()
    sandbox.git("-c", "core.bigFileThreshold=1", "add", "-A")  # which writes one pack, and no loose objects
    sandbox.git("-c", "gc.auto=0", "commit", "-qm", "Start")
    commit = sandbox.git("rev-parse", "HEAD")
    write(sandbox.project / ".git/packed-refs", "".join(f"{commit} refs/tags/v{n}\n" for n in range(size.tags)))
    checkpoints = tools.Checkpoints(str(sandbox.project))
    checkpoints.warm_up()  # the part "checkpoints" times the first one
    checkpoints.prune()


def change(sandbox, size, count):
    for number in range(0, size.files, size.files // count):
        write(sandbox.project / name_of(number), code(number, " + 1"))
    let_files_age()


class Timer:
    """Times the installed command in one sandbox."""

    def __init__(self, sandbox, label):
        self.sandbox, self.label = sandbox, label
        self.ours = installed(sandbox)

    def line(self, command):
        words = command.split()
        return words if words[0] in ("git", "opencode") else [*self.ours, *words]

    def seconds(self, *commands, rounds=ROUNDS):
        return [each.seconds for each in compare(self.sandbox, list(map(self.line, commands)), rounds)]

    def show(self, measure, seconds, base, baseline):
        row(f"{self.label}: {measure}", f"{ms(seconds)}, {seconds / base:.1f} times {baseline} ({ms(base)})")

    def beside(self, baseline, *commands, note="", rounds=ROUNDS):
        base, *results = self.seconds(baseline, *commands, rounds=rounds)
        for command, seconds in zip(commands, results):
            self.show(f"`{command}`{note}", seconds, base, f"`{baseline}`")


def reply_times(live):
    """Return a dictionary that gains the time of each permission.replied, as any client of the server sees it."""
    times = {}

    def listen(stream):
        for line in stream:
            event = json.loads(line[5:]) if line.startswith(b"data:") else {"type": ""}
            if event["type"] == "permission.replied":
                times[(event.get("properties") or event["data"])["requestID"]] = time.perf_counter()
            if len(times) == 3 * ANSWERS:
                return

    stream = live.server.open("GET", "/event" if live.major == 1 else "/api/event")
    threading.Thread(target=listen, args=(stream,), daemon=True).start()
    return times


def answering(live, timer, size, phone):
    live.configure(ntfy={"url": phone.url})
    live.sandbox.run("checkpoints", "off")  # or those of many conversations would still be under way afterwards
    replied, serial = reply_times(live), itertools.count()

    def delay(answer):
        command = f"mkdir empty-{next(serial)}-folder"
        session, request = live.request(command)
        alert = phone.alert(command)
        started = time.perf_counter()
        answer(request, alert)
        seconds = until(lambda: replied.get(request["id"])) - started
        live.ended(session)
        return seconds

    ways = {
        "direct": lambda request, _: live.server.answer(request, "once"),
        "`answer ID allow`": lambda request, _: live.sandbox.run("answer", request["id"], "allow", cli=timer.ours),
        "a phone's button": lambda _, alert: phone.press(alert, "Allow"),
    }
    delays = {name: statistics.median(delay(answer) for _ in range(ANSWERS)) for name, answer in ways.items()}
    direct = delays.pop("direct")
    for name, seconds in delays.items():
        timer.show(f"from {name} until OpenCode has the reply", seconds, direct, "a call to its API")
    live.configure()
    sessions = [live.start(shell("mkdir never")) for _ in range(size.pending)]
    for session in sessions:
        live.blocked(session)
    timer.beside("--help", "status", "away on", "away off", note=f", {size.pending} pending")
    for session in sessions:
        live.withdraw(session)
        live.ended(session)
    live.sandbox.run("checkpoints", "on")


def edits(live, name):
    """Have the agent write one file again and again. Return the session, and the median time of a step."""
    times = []

    def step(_request):
        times.append(time.perf_counter())
        return Call("write", {"filePath": str(live.project / name), "content": f"{len(times)}\n"})

    session = live.start(*[step] * EDITS)
    live.wait(lambda: live.row(session).get("state") == "ended", session, 120)
    return session, statistics.median(later - earlier for earlier, later in zip(times, times[1:]))


def routine_edits(live, timer):
    live.configure(reviewer={"autoApprove": "rules", "routine": True})
    _, base = edits(live, "allowed.txt")
    session, seconds = edits(live, "routine.txt")
    journal = live.rows("SELECT body FROM journal WHERE root = ? AND kind = 'closed'", session)
    closed = [json.loads(each["body"]) for each in journal]
    assert [each["basis"] for each in closed] == ["routine"] * EDITS, closed
    waits = [each["times"][2] - each["times"][0] for each in closed]
    row(f"{timer.label}: a routine edit, from its request to its approval", ms(statistics.median(waits)))
    timer.show("that edit's whole step", seconds, base, "one that OpenCode allows")
    return session


def lengthen(session, size, project):
    """Make a real run into a long one, by repeating its approvals and their checkpoints."""
    with closing(tools.Store()) as store, store.transaction() as connection:
        query = "SELECT * FROM journal WHERE root = ? AND kind = 'closed'"
        rows = connection.execute(query, [session]).fetchall()
        connection.executemany("INSERT INTO journal VALUES (?, ?, ?, ?)", rows * (size.approvals // EDITS - 1))
    checkpoints = tools.Checkpoints(str(project))
    state = checkpoints.present()
    for _ in range(size.approvals - EDITS):
        checkpoints.record(state, "change", session, "edit: routine.txt")
    checkpoints.take("stop", session)
    return len(checkpoints.numbers())


def coming_back(live, timer, size, session):
    """With an instant model, what a `review` takes beyond its dry run is mostly the writing of its briefing."""
    sandbox = live.sandbox
    live.model.answers["seat"] = findings()
    live.configure(review={"baseURL": live.model.url, "defaultModel": "seat", "diffMax": 10**8})
    change(sandbox, size, size.reported)
    count = lengthen(session, size, sandbox.project)
    report = sandbox.json("report")
    assert len(report["approved"]) == size.approvals and len(report["files"]) >= size.reported
    note = f", {size.approvals:,} approvals and {size.reported} files"
    timer.beside("git diff --stat", "report", "report --format json", note=note)
    timer.beside("--help", "undo --list", note=f", {count:,} checkpoints")
    change(sandbox, size, size.undone)
    timer.beside("git diff --stat", "review --dry-run", "review", note=f", {size.undone:,} files", rounds=1)
    (seconds,) = timer.seconds("undo --yes")
    sandbox.git("checkout", "-qb", "changed")
    sandbox.commit({})
    (base,) = timer.seconds("git checkout -")
    timer.show(f"`undo --yes`, {size.undone:,} files", seconds, base, "`git checkout`")
    sandbox.git("checkout", "-q", "main")
    write(sandbox.project / name_of(1), code(1, " + 2"))
    timer.beside("git diff --stat", "review --dry-run", "review", note=", one line", rounds=1)


def measure(live, size, phone):
    fill(live.sandbox, size)
    timer = Timer(live.sandbox, f"{size.files:,} files, {live.major}.x")
    timer.beside("opencode --version", "setup --yes", "doctor", rounds=1)
    live.serve()
    answering(live.warm_up(), timer, size, phone)
    session = routine_edits(live, timer)
    live.server.close()
    if live.major == 2:  # the rest needs no OpenCode, so once is enough
        timer.label = f"{size.files:,} files"
        coming_back(live, timer, size, session)


def run(_corpus):
    for size, major in ((SMALL, 1), (SMALL, 2), (LARGE, 2)):
        with (
            tempfile.TemporaryDirectory() as root,
            closing(ntfy.Ntfy(f"{root}/ntfy")) as server,
            closing(Live(root, major, install=False, serve=False, permission=PERMISSIONS)) as live,
            mock.patch.dict(os.environ, live.sandbox.env, clear=True),
        ):
            measure(live, size, ntfy.App(server))
