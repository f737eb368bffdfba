"""`review` and `verify` with an instant model, beside four `opencode run` calls as the old skill made them."""

import contextlib
import json
import statistics
import subprocess
import time

from harness.model import ScriptedModel, transcript
from harness.sandbox import write

from . import installed, row, scratch_sandbox, timed

LINE = "total = price * count + 1"
FINDING = {"title": "Off by one", "severity": "high", "path": "m0.py", "quote": LINE, "why": "It adds one."}
ANSWERS = {
    '"verdicts"': {"verdicts": [{"id": "F1", "verdict": "fixed", "evidence": "Gone."}], "unrequested": []},
    '"drop"': {"drop": []},
    '"from"': {"findings": [{**FINDING, "status": "confirmed", "from": ["swe-1", "architect-1"]}]},
    "": {"findings": [FINDING]},
}


def answer(request):
    return json.dumps(next(reply for mark, reply in ANSWERS.items() if mark in transcript(request)))


def old_way(sandbox):
    """Two seats three seconds apart, then the chair, then the fact-check. Each is given only the diff."""
    message = "Review this change:\n" + sandbox.git("diff")
    command = ["opencode", "run", "--pure" if sandbox.major == 1 else "--standalone", "--model", "mock/agent", message]

    def start():
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        return subprocess.Popen(command, cwd=sandbox.project, env=sandbox.env, **quiet)

    first = start()
    time.sleep(3)
    assert (start().wait(), first.wait(), start().wait(), start().wait()) == (0, 0, 0, 0)


def measure(model, work, rounds=3):
    """Median seconds, with the calls and the bytes of one run."""
    seconds = []
    for _ in range(rounds):
        model.requests.clear()
        seconds.append(timed(work))
    return statistics.median(seconds), len(model.requests), sum(request["_bytes"] for request in model.requests)


def describe(seconds, calls, size):
    return f"{seconds:.1f} s, {calls} {'call' if calls == 1 else 'calls'}, {size / 1000:,.0f} KB"


def on_host(major):
    name = f"{major}.x" if major else "An endpoint"
    with scratch_sandbox(major) as sandbox, contextlib.closing(ScriptedModel()) as model:
        model.answers["agent"] = answer
        sandbox.configure_opencode(model)
        sandbox.configure(review={} if major else {"baseURL": model.url, "defaultModel": "agent"})
        ours = installed(sandbox)

        def gate(verb):
            done = sandbox.run(verb, cli=ours)
            assert done.returncode == 0, done.stderr

        sandbox.commit({"m0.py": "total = 0\n"})
        write(sandbox.project / "m0.py", LINE + "\n")
        gate("review")  # so that neither side pays for OpenCode's first start
        new = measure(model, lambda: gate("review"))
        if major:
            old = measure(model, lambda: old_way(sandbox))
            row(f"{name}: the old way, one line", describe(*old))
            ratios = f"{new[0] / old[0]:.2f} of its time, {new[2] / old[2]:.2f} of its bytes"
            row(f"{name}: `review`, one line", f"{describe(*new)}: {ratios}", "0.33, 0.25" if major == 1 else "")
        else:
            row(f"{name}: `review`, one line", describe(*new))
        write(sandbox.project / "m0.py", "total = price * count\n")
        row(f"{name}: `verify`", describe(*measure(model, lambda: gate("verify"))))
        for number in range(200):
            write(
                sandbox.project / f"m{number}.py",
                LINE + "\n" + "".join(f"value_{n} = compute({n}, {number})\n" for n in range(130)),
            )
        row(f"{name}: `review`, 200 files and 26,000 lines", describe(*measure(model, lambda: gate("review"), 1)))


def run(_corpus):
    for major in (1, 2, None):
        on_host(major)
