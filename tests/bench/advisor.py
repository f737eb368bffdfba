"""What the advisor sends to its model inside both real binaries, how much of it a provider can cache, and its cost.

The agent waits for each review, as one that is slower than its advisor would seem to, so no two reviews are merged. Its
conversation is never compacted. A token is taken to be four bytes of a request's JSON.
"""

import collections
import contextlib
import dataclasses
import hashlib
import itertools
import json
import random
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

from harness.live import Live
from harness.model import USAGE, Call, Raw, shell, text_of
from harness.sandbox import write

from . import row

CONVERSATIONS, CONVERSATION_STEPS = 4, 500
HOURS = (45, 200)  # steps in a calm hour, and in a busy one
LOOK_EVERY, NOTE_EVERY = 5, 20  # reviews
BYTES_IN_A_TOKEN = 4
DOLLARS = {"input": 1.00, "written": 1.25, "cached": 0.10, "output": 5.00}  # for a million tokens
SHORTEST_CACHED = 4096  # tokens
LOOK_BACK = 20  # blocks before a mark, among which Anthropic looks for an earlier one
MODULES = 10
WORDS = (
    "account amount basket batch charge coupon invoice ledger line order price refund region stock tax total".split()
)


# ---- The work that is watched


def source(seed, lines):
    """Text that has the shape of code, at about 55 bytes a line."""
    pick = random.Random(seed).sample
    return "".join("    {}_{} = {}.{}({}, {})  # {n}\n".format(*pick(WORDS, 6), n=n) for n in range(lines))


def project_files():
    files = {f"src/part{n}.py": source(n, 100) for n in range(MODULES)}
    return {**files, "results.txt": "".join(f"tests/test_{word}.py ........ passed\n" for word in WORDS * 3)}


def agent_step(number, project):
    """Of ten steps, three edit, two read a file of 5 KB, two print test results, and three search or ask git."""
    module = f"src/part{number // 10 % MODULES}.py"
    seed = number - number % 10
    latest = f"{project}/src/new{seed + 2}.py"
    first, second = source(f"{seed}a", 8), source(f"{seed}b", 8)
    return [
        shell(f"grep -n {WORDS[number // 10 % len(WORDS)]} {module} | head -15"),
        Call("read", {"filePath": f"{project}/{module}"}),
        Call("write", {"filePath": latest, "content": first + source(seed, 24) + second}),
        shell("cat results.txt"),
        shell(f"sed -n '1,100p' {module}"),
        Call("edit", {"filePath": latest, "oldString": first, "newString": source(f"{seed}c", 12)}),
        Call("edit", {"filePath": latest, "oldString": second, "newString": source(f"{seed}d", 12)}),
        shell("tail -n 12 results.txt"),
        shell("git status --short | tail -n 5"),
        shell("git log --oneline -5"),
    ][number % 10]


# ---- Requests as a provider reads them


def encoded(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def blocks_of(request):
    """The tools, the system prompt and the messages, in that order, each with whether it has a cache mark."""
    found = [*request["tools"], *request.get("system", ())]
    for message in request["messages"]:
        parts = message["content"] if is_anthropic(request) else [message]
        found += [{"role": message["role"], **part} for part in parts]
    return [(encoded({**block, "cache_control": None}), "cache_control" in block) for block in found]


def is_anthropic(request):
    return request["_path"].endswith("/messages")


class RepeatedStart:
    """A cache that holds the previous request. A block that differs anywhere counts as new, with all that follows."""

    def __init__(self):
        self.previous = []

    def serve(self, blocks):
        """Return how many of this request's bytes were known."""
        texts = [text for text, _ in blocks]
        same = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(self.previous, texts))
        self.previous = texts
        return sum(len(text) for text, _ in same)


class MarkedStart:
    """A cache of Anthropic's kind, which keeps a request's start only where a mark ends it."""

    def __init__(self):
        self.kept = set()

    def serve(self, blocks):
        digest, size, starts = hashlib.sha256(), 0, []
        for text, _ in blocks:
            digest.update(text)
            size += len(text)
            starts.append((size, digest.digest()))
        marks = [at for at, (_, is_marked) in enumerate(blocks) if is_marked]
        near = (start for at in marks for start in starts[max(0, at - LOOK_BACK + 1) : at + 1])
        known = max((start[0] for start in near if start in self.kept), default=0)
        self.kept.update(starts[at] for at in marks if starts[at][0] >= SHORTEST_CACHED * BYTES_IN_A_TOKEN)
        return known


def anthropic_answer(reply, usage):
    if isinstance(reply, Call):
        block = {"type": "tool_use", "id": reply.id, "name": reply.name, "input": {}}
        delta, reason = {"type": "input_json_delta", "partial_json": json.dumps(reply.arguments)}, "tool_use"
    else:
        block, delta, reason = {"type": "text", "text": ""}, {"type": "text_delta", "text": reply}, "end_turn"
    tokens = {"input_tokens": usage["prompt_tokens"], "output_tokens": usage["completion_tokens"]}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "claude", "content": [], "usage": tokens}
    events = [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": reason, "stop_sequence": None}, "usage": tokens},
        {"type": "message_stop"},
    ]
    stream = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    return Raw(lambda handler: handler.send(200, stream, "text/event-stream"))


# ---- A watched conversation


@dataclasses.dataclass
class Bill:
    """Counts, and sizes in bytes."""

    reviews: int = 0
    calls: int = 0
    chats: int = 0
    transcript: int = 0
    sent: int = 0
    repeated: int = 0
    marked: int = 0
    output: int = 0

    def __add__(self, other):
        return Bill(*map(sum, zip(dataclasses.astuple(self), dataclasses.astuple(other))))

    def cost(self):
        sizes = (self.sent - self.repeated, self.repeated, self.output)
        new, cached, output = (size // BYTES_IN_A_TOKEN for size in sizes)
        with_cache = new * DOLLARS["written"] + cached * DOLLARS["cached"] + output * DOLLARS["output"]
        without = (new + cached) * DOLLARS["input"] + output * DOLLARS["output"]
        tokens = f"{new:,} new, {cached:,} cached and {output:,} output tokens"
        return f"{self.calls} calls; {tokens}; ${with_cache / 1e6:.2f}, or ${without / 1e6:.2f} with no cache"


class Watched:
    """Plays both models of one conversation, and adds up the advisor's requests without keeping them."""

    def __init__(self, live, steps, look_every, interval):
        self.live, self.steps, self.look_every, self.interval = live, steps, look_every, interval
        self.bill, self.bill_after = Bill(), {}  # by the number of steps
        self.starts = set()  # the tools, system prompts and parameters that were seen
        self.repeats, self.marks = RepeatedStart(), MarkedStart()
        self.taken = self.reviewed = 0
        self.progress = threading.Condition()

    def agent(self, request):
        results = [message for message in request["messages"][-2:] if message["role"] == "tool"]
        assert not any("rror" in text_of(result)[:200] for result in results), results
        with self.progress:
            assert self.progress.wait_for(lambda: self.reviewed >= self.taken // self.interval, 60), self.bill
        self.bill_after[self.taken] = dataclasses.replace(self.bill)
        self.taken += 1
        if self.taken >= self.steps:
            return "The discounts are in, and the tests pass."
        return agent_step(self.taken - 1, self.live.project).with_id(f"call_{self.taken}")

    def advisor(self, request):
        blocks, last = blocks_of(request), request["messages"][-1]
        is_update = last["role"] == "user" and bool(text_of(last).strip())
        size = sum(len(text) for text, _ in blocks)
        reply = self.first_reply(self.bill.reviews + 1) if is_update else "OK"
        self.bill += Bill(
            reviews=is_update,
            calls=1,
            chats=not any(message["role"] == "assistant" for message in request["messages"]),
            transcript=len(text_of(last).encode()) * is_update,
            sent=size,
            repeated=self.repeats.serve(blocks),
            marked=self.marks.serve(blocks) if is_anthropic(request) else 0,
            output=len(encoded(reply)),
        )
        system = [message for message in request["messages"] if message["role"] == "system"]
        fixed = {key: value for key, value in request.items() if key != "messages" and not key.startswith("_")}
        self.starts.add(encoded([fixed, system]))
        request["_usage"] = {"prompt_tokens": size // BYTES_IN_A_TOKEN, "completion_tokens": 20}
        with self.progress:
            self.reviewed += reply == "OK"
            self.progress.notify()
        return anthropic_answer(reply, request["_usage"]) if is_anthropic(request) else reply

    def first_reply(self, review):
        call_id = f"call_{review}"
        if review % self.look_every == 0:
            return Call("repo_read", {"path": f"src/part{review // self.look_every % MODULES}.py"}, call_id)
        if review % NOTE_EVERY == 3:
            words = random.Random(review).sample(WORDS, 5)
            note = "In src/new{n}.py, {}_{} is read before {}_{} sets it, so the {} is stale.".format(*words, n=review)
            return Call("advise", {"severity": "nit", "note": note}, call_id)
        return "OK"


def watch(live, steps, model="mock/advisor", look_every=LOOK_EVERY, **settings):
    """See one conversation through, with these settings for the advisor."""
    watched = Watched(live, steps, look_every, settings.get("reviewInterval", 1))
    live.sandbox.git("clean", "-qfd")
    write(live.sandbox.config / "WATCHDOG.yml", f"modelRoles: {{advisor: {model}}}\nadvisor: {json.dumps(settings)}\n")
    live.model.answers.update({"agent": watched.agent, model.partition("/")[2]: watched.advisor})
    session = live.server.start("Add discounts to the shop, with tests.")
    live.wait(lambda: watched.taken >= steps, session, timeout=3 * steps + 60)
    live.ended(session)
    live.server.delete(session)
    assert watched.bill.reviews == steps // watched.interval, watched.bill
    watched.bill_after[steps] = watched.bill
    return watched


@contextlib.contextmanager
def host(major):
    """A server with a second provider on the same scripted model, which it calls through its Anthropic package."""
    options = {"serve": False, "permission": {"bash": "allow", "edit": "allow"}}
    with tempfile.TemporaryDirectory() as root, contextlib.closing(Live(root, major, **options)) as live:
        config = json.loads((live.sandbox.config / "opencode.json").read_text())
        mock = config["provider"]["mock"]
        models = {"claude": {**mock["models"]["advisor"], "name": "claude"}}
        config["provider"]["marking"] = {**mock, "npm": "@ai-sdk/anthropic", "models": models}
        write(live.sandbox.config / "opencode.json", {**config, "enabled_providers": ["mock", "marking"]})
        live.sandbox.commit(project_files())
        live.model.requests = collections.deque(maxlen=0)
        live.model.usage_of = lambda request: request.get("_usage", USAGE)
        live.serve()
        yield live.warm_up()


# ---- The rows


def hours(name, watched):
    return [(f"{name}: an hour of {steps} steps", watched.bill_after[steps].cost()) for steps in HOURS]


def long_run(live):
    runs = [watch(live, CONVERSATION_STEPS) for _ in range(CONVERSATIONS)]
    bill = sum((each.bill for each in runs), Bill())
    starts = set().union(*(each.starts for each in runs))
    name = f"{live.major}.x, {CONVERSATIONS} conversations of {CONVERSATION_STEPS} steps"
    sizes = f"{bill.sent / 1e6:.0f} MB for {bill.transcript / 1e6:.1f} MB of transcript"
    return [
        (f"{name}: sent", f"{sizes}, in {bill.calls:,} calls, with {bill.chats - CONVERSATIONS} fresh starts"),
        (f"{name}: bytes that repeat the previous request's start", f"{bill.repeated / bill.sent:.1%}", "95%"),
        (f"{name}: different sets of tools, system prompt and parameters", len(starts), "1"),
        *hours(f"{live.major}.x, default settings", runs[0]),
    ]


def cache_marks(live):
    bill = watch(live, HOURS[0], "marking/claude").bill
    name = f"{live.major}.x, Anthropic's API, {HOURS[0]} steps: bytes that its cache marks cover, and that repeat"
    return [(name, f"{bill.marked / bill.sent:.1%} and {bill.repeated / bill.sent:.1%}")]


def with_defaults(major):
    with host(major) as live:
        return long_run(live) + cache_marks(live)


def with_other_settings(major):
    cases = {
        "every review reads a file": {"look_every": 1},
        "`reviewInterval: 5`": {"reviewInterval": 5},
        "`contextTokenBudget: 40000`": {"contextTokenBudget": 40000},
    }
    rows = []
    with host(major) as live:
        for name, case in cases.items():
            rows += hours(f"{major}.x, {name}", watch(live, HOURS[-1], **case))
    return rows


def run(_corpus):
    with ThreadPoolExecutor() as pool:  # nothing here is timed, so the servers can work side by side
        jobs = [pool.submit(with_defaults, 1), pool.submit(with_defaults, 2), pool.submit(with_other_settings, 2)]
        for job in jobs:
            for cells in job.result():
                row(*cells)
