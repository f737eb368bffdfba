"""The resident process inside both real binaries, with all tools on. It reads /proc, so it needs Linux."""

import contextlib
import json
import os
import signal
import statistics
import subprocess
import tempfile
import threading
import time
from pathlib import Path

from harness import CLI, ntfy, until
from harness.live import Live
from harness.model import shell, text_of, verdict
from harness.sandbox import write
from harness.server import PASSWORD, Server

import opencode_tools as tools

from . import PYTHON, installed, ms, percentile, row, scratch_sandbox

STEPS = 200
ADVISOR = "modelRoles: {advisor: mock/advisor}\n"


def cpu_seconds(process):
    return sum(map(int, Path(f"/proc/{process}/stat").read_text().split()[13:15])) / os.sysconf("SC_CLK_TCK")


def megabytes(process):
    return int(Path(f"/proc/{process}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


@contextlib.contextmanager
def measured_host(major):
    """A server that loads the relay through the stopwatch, with a function that takes the times written so far."""
    with tempfile.TemporaryDirectory() as root:
        live = Live(
            root,
            major,
            install=False,
            files={"plugins/stopwatch.js": Path(__file__).with_name("stopwatch.js").read_text()},
        )
        live.server.close()
        tools.lay_out(f"{root}/ours", tools.plugin_files(True))
        times = Path(root, "times")
        live.sandbox.env.update(BENCH_RELAY=f"{root}/ours/plugins/opencode-tools/index.js", BENCH_TIMES=str(times))
        live.server = Server(live.sandbox)

        def take(name):
            lines = [line.split() for line in times.read_text().splitlines()]
            times.write_text("")
            return [float(seconds) for kind, seconds in lines if kind == name]

        try:
            yield live.warm_up(), take
        finally:
            live.close()


def run_steps(live, count):
    session = live.start(*[shell(f"echo step {number} | head") for number in range(count)])
    live.wait(lambda: live.row(session).get("state") == "ended", session, 600)
    return session


def approval_delays(live, count):
    """From permission.asked to permission.replied, as any client of the server sees them."""
    asked, delays = {}, []

    def listen(stream):
        for line in stream:
            event = json.loads(line[5:]) if line.startswith(b"data:") else {"type": ""}
            data = event.get("properties") or event.get("data")
            if event["type"] == "permission.asked":
                asked[data["id"]] = time.perf_counter()
            elif event["type"] == "permission.replied":
                delays.append(time.perf_counter() - asked[data["requestID"]])
            if len(delays) == count:
                return

    stream = live.server.open("GET", "/event" if live.major == 1 else "/api/event")
    threading.Thread(target=listen, args=(stream,), daemon=True).start()
    run_steps(live, count)
    return delays


def spread(values):
    return f"median {ms(statistics.median(values))}, 95th percentile {ms(percentile(values, 0.95))}"


def through_the_relay(major):
    starts = []
    for _ in range(4):
        with measured_host(major) as (_, take):
            starts.append(sum(take("start")))
    with measured_host(major) as (live, take):
        row(
            f"{major}.x: our plugin's share of OpenCode's start",
            ms(statistics.median([*starts, sum(take("start"))])),
            "20 ms",
        )
        live.configure(reviewer={"autoApprove": "rules"})
        if major == 1:
            row("1.x: from asked to approved, relay", spread(approval_delays(live, 100)), "25 ms, 50 ms")
        else:
            run_steps(live, 100)
            row("2.x: allowed before any prompt, relay", spread(take("evaluate")), "25 ms, 50 ms")
        process = live.resident(run_steps(live, 1))
        before = cpu_seconds(process)
        run_steps(live, STEPS)
        row(f"{major}.x: our CPU for a step with one approval, no advisor", ms((cpu_seconds(process) - before) / STEPS))
        write(live.sandbox.config / "WATCHDOG.yml", ADVISOR + "advisor: {syncBacklog: 5}")
        live.model.answers["advisor"] = "OK"
        take("hook")
        before = cpu_seconds(process)
        run_steps(live, STEPS)
        updates = [len(text_of(call["messages"][-1])) for call in live.model.calls("advisor")]
        measured = f"{ms((cpu_seconds(process) - before) / STEPS)} ({len(updates)} reviews in {STEPS} steps)"
        row(f"{major}.x: our CPU for a step, all tools on", measured, "3 ms")
        sizes = [f"{statistics.median(each):.0f}" for each in (updates[1:21], updates[-21:-1])]
        row(f"{major}.x: bytes added for a review, first and last twenty", " and ".join(sizes), "flat")
        row(f"{major}.x: a hook holds the agent, `syncBacklog: 5`, median", ms(statistics.median(take("hook"))), "2 ms")
        write(live.sandbox.config / "WATCHDOG.yml", ADVISOR + "advisor: {syncBacklog: strict, reviewMode: agent-end}")
        run_steps(live, STEPS)
        row(f"{major}.x: the same when each call asks Python (`strict`)", ms(statistics.median(take("hook"))), "2 ms")
        time.sleep(12)  # past the last alert, and the relay's ping after it
        before = cpu_seconds(process)
        time.sleep(15)
        row(
            f"{major}.x: resident memory; CPU in 15 idle seconds",
            f"{megabytes(process):.0f} MB; {ms(cpu_seconds(process) - before)}",
            "40 MB; none",
        )


def with_every_tool(major):
    """The sandbox level with a model, the advisor, the reminder, away mode, a check and the phone, all at work."""
    with (
        tempfile.TemporaryDirectory() as root,
        contextlib.closing(ntfy.Ntfy(f"{root}/ntfy")) as phone,
        contextlib.closing(Live(root, major, serve=False)) as live,
    ):
        live.sandbox.commit({"a.txt": "a\n"})
        live.configure(
            reviewer={"autoApprove": True, "routine": True, "model": "mock/judge", "autoApproveDelaySeconds": 0},
            sandbox={"enabled": True, "outside": ["make *"]},
            checks={"commands": ["true"]},
            ntfy={"url": ntfy.App(phone).url},
            notify=True,
        )
        write(live.sandbox.config / "WATCHDOG.yml", ADVISOR)
        live.model.answers.update(advisor="OK", judge=verdict(True))
        live.sandbox.run("away", "on")
        live.serve()
        lines = ("echo {} > a.txt", "git status", "sh -c 'seq {}'", "make -q target{}")
        session = live.start(*[shell(lines[number % 4].format(number)) for number in range(STEPS)])
        live.wait(lambda: live.row(session).get("state") == "ended", session, 600)
        assert live.model.calls("judge") and live.model.calls("advisor") and not live.faults()
        row(f"{major}.x: resident memory with every tool on", f"{megabytes(live.resident(session)):.0f} MB", "40 MB")


def through_watch(major):
    with tempfile.TemporaryDirectory() as root, contextlib.closing(Live(root, major, install=False)) as live:
        live.configure(reviewer={"autoApprove": "rules"})
        output = Path(root, "watch.log")
        with open(output, "w") as log:
            command = [*CLI, "watch", "--url", live.server.url, "--password", PASSWORD]
            watch = subprocess.Popen(command, env=live.sandbox.env, stdout=log)
        try:
            until(lambda: "Watching" in output.read_text())
            run_steps(live, 2)
            row(f"{major}.x: from asked to approved, `watch`", spread(approval_delays(live, 100)), "25 ms, 50 ms")
        finally:
            watch.send_signal(signal.SIGINT)
            watch.wait()


def conversation_events(number, directory):
    """A short conversation as 2.x tells it."""
    session = {"sessionID": f"ses_{number}"}
    yield "session.created", {**session, "location": {"directory": directory}, "title": "t", "agent": "build"}
    yield (
        "session.inbox.enqueued",
        {**session, "inboxID": "m", "item": {"type": "user", "payload": {"text": "x" * 300}}},
    )
    yield "session.execution.started", session
    for step in range(9):
        call = {**session, "id": f"call_{number}_{step}"}
        yield "session.step.started", {**session, "agent": "build"}
        yield "session.tool.input.started", {**call, "name": "read"}
        yield "session.tool.called", {**call, "input": {"path": "a"}}
        yield "session.tool.success", call
        yield "session.step.ended", {**session, "finish": "tool-calls" if step < 8 else "stop"}
    yield "session.execution.succeeded", session


def after_many_events():
    """No host is this fast, so the events are replayed down the relay's pipe."""
    with scratch_sandbox() as sandbox:
        sandbox.configure()
        directory = str(sandbox.project)
        command = [PYTHON, "-S", installed(sandbox)[1], "relay"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        child = subprocess.Popen(command, env=sandbox.env, text=True, **pipes)

        def send(**message):
            child.stdin.write(json.dumps(message) + "\n")

        def settle():
            send(type="ping")
            child.stdin.flush()
            while (message := json.loads(child.stdout.readline()))["type"] != "pong":
                if message["type"] == "call":
                    send(type="result", id=message["id"], value=[])

        send(type="hello", version="2.2.5", directory=directory)
        sent, sizes = 0, {}
        for number in range(4100):
            for kind, data in conversation_events(number, directory):
                send(type="event", at=time.time() * 1000, event={"type": kind, "data": data})
                sent += 1
            settle()
            sizes[sent // 20000 * 20000] = sizes.get(sent // 20000 * 20000) or megabytes(child.pid)
        child.stdin.close()
        child.wait()
        row(
            "Memory after 20,000, 100,000 and 200,000 replayed events",
            ", ".join(f"{sizes[n]:.1f} MB" for n in (20000, 100000, 200000)),
            "flat",
        )


def run(_corpus):
    for major in (1, 2):
        through_the_relay(major)
        with_every_tool(major)
        through_watch(major)
    after_many_events()
