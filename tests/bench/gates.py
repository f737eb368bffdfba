"""`review` and `verify` with an instant model, beside four `opencode run` calls as the old skill made them."""

import contextlib
import json
import os
import statistics
import subprocess
import time

from harness import ROOT
from harness.gates import finding, findings, stage_of
from harness.model import ScriptedModel, transcript
from harness.programs import Running
from harness.sandbox import write

import opencode_tools as tools

from . import installed, ms, row, scratch_sandbox, timed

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


def numbered_code(name, lines):
    return "".join(f"{name}_{n} = compute({n}, 'some words to fill the line')\n" for n in range(lines))


def locating(megabytes):
    """Seconds to seek five quotes that are nowhere in each bundle, as a committee does."""
    with scratch_sandbox() as sandbox:
        for number in range(round(megabytes * 100)):
            write(sandbox.project / f"m{number}.py", numbered_code(f"value_{number}", 170))
        sandbox.git("add", "-A")
        bundles = tools.bundles_of(tools.parse_diff(sandbox.git("diff", "--cached")), 80000)
        repository, wholes = tools.RepositoryTools(str(sandbox.project)), {}

        def locate():
            for files in bundles:
                locator = tools.Locator(files, repository, wholes)
                for n in range(5):
                    locator.anchor(tools.Finding("", "", "high", "", files[0].path, 9, f"nowhere({n})", ""))

        return timed(locate)


@contextlib.contextmanager
def on_endpoint():
    with scratch_sandbox() as sandbox, contextlib.closing(ScriptedModel()) as model:
        sandbox.configure(review={"baseURL": model.url, "defaultModel": "agent", "diffMax": 10**8})
        yield sandbox, model, installed(sandbox)


def termination():
    """The longest wait from SIGTERM to the exit, at each step of a review of 5 MB whose seats misquote."""
    with on_endpoint() as (sandbox, model, ours):
        misquoted = findings(*(finding(path="big.py", line=9, quote=f"nowhere({n})") for n in range(50)))
        model.answers["agent"] = lambda request: model.hang() if stage_of(request) == "chair" else misquoted
        write(sandbox.project / "big.py", numbered_code("value", 60000))
        write(sandbox.project / "more.py", numbered_code("more", 25000))
        seconds = []
        for moment in ("scope: ", "models: ", ": done in"):
            with contextlib.closing(Running(sandbox, [*ours, "review"])) as running:
                running.says(moment).process.terminate()
                seconds.append(timed(running.process.wait))
        row("`review` of 5 MB: from SIGTERM to its exit, at worst", ms(max(seconds)), "1 s")


def large_repository(source):
    """The time before any model is asked, in a clone of this project or of the one in BENCH_REPOSITORY."""
    with on_endpoint() as (sandbox, model, ours):
        clone, asked = sandbox.root / "clone", []
        sandbox.git("clone", "-q", source, str(clone))
        model.answers["agent"] = lambda _: asked.append(time.perf_counter()) or findings()
        files = len(sandbox.git("ls-files", cwd=clone).splitlines())

        def review(*arguments):
            asked.clear()
            started = time.perf_counter()
            done = sandbox.run("review", *arguments, cli=ours, cwd=clone)
            assert done.returncode == 0, done.stderr
            return min(asked, default=time.perf_counter()) - started

        for name, target in (("one commit", "HEAD"), ("ten commits", "HEAD~10..")):
            dry, real = (statistics.median(review(target, *flags) for _ in range(3)) for flags in (["--dry-run"], []))
            row(f"`review`, {name} of {files:,} files: `--dry-run`; to the first request", f"{ms(dry)}; {ms(real)}")


def at_scale():
    small, large = locating(0.2), locating(2)
    row("Locating misquoted findings in 0.2 MB and 2 MB of diff", f"{ms(small)} and {ms(large)}", "linear")
    termination()
    large_repository(os.environ.get("BENCH_REPOSITORY", str(ROOT)))


def run(_corpus):
    at_scale()
    for major in (1, 2, None):
        on_host(major)
