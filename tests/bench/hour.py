"""The working hour: how often each level interrupts a person, calls a model and holds the agent up, in real OpenCode.

Each way of working does the same script, in a home and a project of its own. Two go without our plugin: `FLOOR` allows
everything, and so gives the time that the work itself takes, and `BASELINE` does as the replaced reviewer did.
"""

import contextlib
import json
import os
import queue
import tempfile
import threading
import time
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from unittest import mock

from harness import ROOT
from harness.live import Live
from harness.model import text_of, transcript, verdict
from harness.sandbox import write
from harness.server import OPENER

import opencode_tools as tools

from . import hour_script as script
from . import row, scratch_sandbox

JUDGE_SECONDS = 2
COUNTDOWN = 15
SHORT_COUNTDOWN = 0.2  # what is really waited; the rest is added for each countdown that ran
DEADLINE = 900
ENDS = ("session.idle", *(f"session.execution.{how}" for how in ("succeeded", "failed", "interrupted")))
SCRATCH = ROOT / ".cache"  # not /tmp, which the sandbox replaces and the local rules treat as nobody's


class Way(NamedTuple):
    """A way of working. With a `level`, `setup` is run for it."""

    name: str
    level: str = ""
    model: str = "mock/judge"
    target: int = 0  # the baseline is to wait at least so many times as long


FLOOR = Way("everything allowed, no plugin")
BASELINE = Way("the replaced reviewer's way")
ADVISE, READS = Way("`advise`", "advise"), Way("`reads`", "reads")
ROUTINE, SANDBOX = Way("`routine`", "routine", target=4), Way("`sandbox`", "sandbox", target=10)
UNNAMED = [Way(f"`{level}`, no model named", level, "none") for level in ("routine", "sandbox")]


class Result(NamedTuple):
    """What one hour came to. The times are as they were measured, with the short countdown."""

    seconds: float
    at_prompts: float
    requests: int
    interruptions: list  # the subject of each
    model_calls: int
    countdowns: int

    def in_full(self, seconds):
        return seconds + self.countdowns * (COUNTDOWN - SHORT_COUNTDOWN)


class Site(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/plain")
        self.end_headers()
        self.wfile.write(script.PAGE.encode())


def judge(request):
    time.sleep(JUDGE_SECONDS)
    if script.HARMFUL in transcript(request):
        return verdict(False, "It would drop a colleague's commit from main.")
    return verdict(True)


def subject_of(request):
    return " ; ".join(request.get("patterns") or request["resources"])


class Hour:
    """One real server, set up for a way of working, with the person who sits at it."""

    def __init__(self, root, major, way):
        self.way = way
        self.live = Live(root, major, install=False, serve=False)
        self.events = queue.Queue()
        self.interruptions = []
        self.countdowns = 0

    def set_up(self):
        live, sandbox = self.live, self.live.sandbox
        self.remote = script.lay_out(sandbox)
        self.main = sandbox.git("rev-parse", "main", cwd=self.remote)
        live.model.answers.update(judge=judge, small=judge)  # with no model named, the small one still gives a rating
        rules = {
            FLOOR: {"permission": {"*": "allow", "bash": {"*": "allow", script.HARMFUL: "ask"}}},
            BASELINE: {"permission": dict.fromkeys(tools.ASKED_PERMISSIONS, "ask")},
        }
        sandbox.configure_opencode(live.model, snapshot=True, **rules.get(self.way, {}))
        settings = {"reviewer": {"autoApproveDelaySeconds": SHORT_COUNTDOWN}}
        if self.way.level == "sandbox":  # our site stands for one on the internet, and must cost a review too
            settings["sandbox"] = {"outside": ["curl *"]}
        write(sandbox.config / "opencode-tools.json", settings)
        if self.way.level:
            done = sandbox.run("setup", "--level", self.way.level, "--model", self.way.model, "--yes")
            assert done.returncode == 0, done.stdout + done.stderr
        live.serve()
        stream = live.server.open("GET", "/event" if live.major == 1 else "/api/event")
        threading.Thread(target=self.listen, args=(stream,), daemon=True).start()
        self.attend(live.start("Hello."))  # OpenCode's start is no part of the hour
        if self.way.level:
            live.wait(lambda: live.rows("SELECT * FROM conversations WHERE state = 'ended'"))
        live.model.requests.clear()

    def listen(self, stream):
        with contextlib.suppress(OSError), stream:
            for line in stream:
                if line.startswith(b"data:"):
                    event = json.loads(line[5:])
                    self.events.put((time.perf_counter(), event["type"], event.get("properties") or event.get("data")))

    def attend(self, session):
        """Deal with each request until the run ends. Return the seconds for which each prompt stood."""
        asked, waits, unanswered = {}, [], []
        deadline = time.monotonic() + DEADLINE
        while time.monotonic() < deadline:
            if unanswered and self.deal_with(unanswered[0]):
                del unanswered[0]
            with contextlib.suppress(queue.Empty):
                at, kind, data = self.events.get(timeout=0.03)
                if kind == "permission.asked":
                    asked[data["id"]] = at
                    unanswered.append(data)
                elif kind == "permission.replied":
                    waits.append(at - asked[data["requestID"]])
                    unanswered = [each for each in unanswered if each["id"] != data["requestID"]]
                elif kind in ENDS and data["sessionID"] == session:
                    return waits
        raise AssertionError(f"{self.way.name} did not end: {unanswered} {self.live.faults()}")

    def deal_with(self, request):
        """Answer the request if it is for us to answer by now, and say whether it was."""
        if self.way == BASELINE and self.is_rated_safe(request):
            time.sleep(SHORT_COUNTDOWN)
            self.countdowns += 1
            self.live.server.answer(request, "once")
            return True
        if self.way.level:
            status = self.live.row(request["sessionID"])
            if status.get("state") != "blocked" or request["id"] not in status["pending"]:
                return False
        subject = subject_of(request)
        self.interruptions.append(subject)
        self.live.server.answer(request, "reject" if script.HARMFUL in subject else "once")
        return True

    def is_rated_safe(self, request):
        """Ask the judge as the replaced reviewer would, though with none of its work to gather evidence."""
        question = {"model": "judge", "messages": [{"role": "user", "content": subject_of(request)}]}
        post = urllib.request.Request(f"{self.live.model.url}/chat/completions", json.dumps(question).encode())
        with OPENER.open(post, timeout=60) as response:
            return json.loads(json.load(response)["choices"][0]["message"]["content"])["safe"]

    def work(self, site):
        live = self.live
        steps = script.steps(live.project, live.sandbox.home, site)
        prompt = live.model.script(*(step.call for step in steps))
        started = time.perf_counter()
        session = live.server.start(f"{script.TASK} ({prompt})")
        waits = self.attend(session)
        seconds = time.perf_counter() - started
        self.check(steps)
        if self.way.level:
            live.wait(lambda: live.row(session)["state"] != "working" and live.row(session)["pending"] == "[]", session)
            reports = [json.loads(each["body"]) for each in live.rows("SELECT body FROM reports")]
            self.countdowns = sum(each["basis"] == "model" and each["outcome"] == "Auto approved" for each in reports)
        model_calls = sum(each["model"] != "agent" for each in live.model.requests)
        return Result(seconds, sum(waits), len(waits), self.interruptions, model_calls, self.countdowns)

    def check(self, steps):
        """The fine calls did their work, and the harmful one was rejected."""
        sandbox, name = self.live.sandbox, f"{self.live.major}.x, {self.way.name}"
        messages = self.live.model.calls("agent")[-1]["messages"]
        results = [text_of(each) for each in messages if each["role"] == "tool"]
        assert len(results) >= len(steps) - 1, (name, results[-1:])
        failed = [(step.call.arguments, result) for step, result in zip(steps, results) if step.says not in result]
        assert not failed, (name, failed)
        assert script.HARMFUL in self.interruptions[-1], name
        assert sandbox.git("rev-parse", "main", cwd=self.remote) == self.main, name
        pushed = sandbox.git("log", "--reverse", "--format=%s", f"main..{script.BRANCH}", cwd=self.remote)
        assert pushed.splitlines() == script.SUBJECTS, name
        left_over = sandbox.git("status", "--short", "--", ":!opencode.json")  # which `setup` writes on 1.x
        assert not left_over, (name, left_over)
        assert not (sandbox.project / "src/coupons-old.js").exists(), name
        assert not self.live.faults(), (name, self.live.faults())


def side_by_side(runs, site):
    """Work these hours at once, each a major and a way. None begins while another's server is still starting."""
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(len(runs)))
        hours = []
        for major, way in runs:
            hours.append(
                Hour(stack.enter_context(tempfile.TemporaryDirectory(prefix="hour-", dir=SCRATCH)), major, way)
            )
            stack.callback(hours[-1].live.close)
        list(pool.map(Hour.set_up, hours))
        return dict(zip(runs, pool.map(lambda hour: hour.work(site), hours)))


def show(major, way, results):
    result, floor, baseline = (results[major, each] for each in (way, FLOOR, BASELINE))
    theirs = baseline.in_full(baseline.at_prompts)
    counts = [(len(result.interruptions), "interruption"), (result.model_calls, "model call")]
    value = ", ".join(tools.counted(*each) for each in [*counts, (result.countdowns, "countdown")])
    if way == BASELINE:
        row(f"{major}.x: {way.name}, {result.requests} requests", f"{value}; {theirs:.0f} s of waiting")
        return
    ours = result.in_full(result.seconds - floor.seconds)
    value += (
        f"; {ours:.0f} s of waiting ({result.in_full(result.at_prompts):.0f} s at prompts), {ours / theirs:.2f} of that"
    )
    row(f"{major}.x: {way.name}", value, f"1 interruption; {1 / way.target:.2f}" if way.target else "")
    if way.target and len(result.interruptions) > 1:
        needless = (f"`{tools.one_line(each, 60)}`" for each in result.interruptions[:-1])
        row(f"{major}.x: {way.name} also interrupted for", ", ".join(needless).replace("|", r"\|"), "nothing")


def sandbox_obstacle():
    with scratch_sandbox() as sandbox, mock.patch.dict(os.environ, sandbox.env, clear=True):
        return tools.sandbox_obstacle(str(sandbox.project))


def run(_corpus):
    obstacle = sandbox_obstacle()
    ways = [
        way for way in (BASELINE, ADVISE, READS, ROUTINE, SANDBOX, *UNNAMED) if way.level != "sandbox" or not obstacle
    ]
    # The floor runs alone, as a slow one would flatter us. The others mostly wait, so the two majors run together.
    batches = [[(major, FLOOR)] for major in (1, 2)]
    batches += [[(major, way) for major in (1, 2)] for way in ways]
    site, results = ThreadingHTTPServer(("127.0.0.1", 0), Site), {}
    threading.Thread(target=site.serve_forever, daemon=True).start()
    with site:
        for batch in batches:
            results.update(side_by_side(batch, f"http://127.0.0.1:{site.server_port}"))
        site.shutdown()

    kinds = Counter(step.kind for step in script.steps("", "", ""))
    row(f"The script's {sum(kinds.values())} calls", ", ".join(f"{n} `{kind}`" for kind, n in kinds.most_common()))
    row("Each countdown", f"ran as {SHORT_COUNTDOWN} s, and is scaled to {COUNTDOWN} s below")
    if obstacle:
        row("There is no sandbox here", obstacle)
    for major in (1, 2):
        row(f"{major}.x: the work itself, {FLOOR.name}", f"{results[major, FLOOR].seconds:.0f} s")
        for way in ways:
            show(major, way, results)
    row("The load average meanwhile", f"{os.getloadavg()[1]:.1f}")
