"""Run `review` on real commits that a later commit had to fix, with an agent in the model's place.

    python tests/evals/review_run.py PROGRAM CLONES EXCHANGE [CASE ...]

The cases are in review_cases.json. CLONES has a clone of each repository, named `owner+name`. Each request appears as
EXCHANGE/CASE/N.request.json and waits for N.answer.json, which must be renamed into place. An answer is
{"text": "..."} or {"calls": [{"name": "...", "arguments": {...}}]}. The report and its cost end up in result.json.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

CASES = json.loads(Path(__file__).with_name("review_cases.json").read_text(encoding="utf-8"))["cases"]
HISTORY = 50  # commits up to the reviewed one
QUIET_SECONDS = 2  # a round is complete once no request has come for this long


def publish(path, value):
    """Write JSON so that no reader sees half of it."""
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(value, indent=1), encoding="utf-8")
    draft.replace(path)


def cacheable(body):
    """A request in the order in which providers cache it."""
    return json.dumps([body.get("tools", []), body["messages"]], ensure_ascii=False).encode()


def shared_bytes(*texts):
    return len(os.path.commonprefix(texts))  # noqa: RUF071 (these are not paths)


def cost_of(requests):
    """The figures for a run's (round, body) pairs. Each request of the first round is a seat's."""
    texts = [cacheable(body) for _, body in requests]
    cached = [max((shared_bytes(text, each) for each in texts[:at]), default=0) for at, text in enumerate(texts)]
    first = [text for text, (turn, _) in zip(texts, requests) if turn == 1]
    return {
        "requests": len(requests),
        "rounds": max((turn for turn, _ in requests), default=0),
        "request_bytes": sum(map(len, texts)),
        "uncached_bytes": sum(map(len, texts)) - sum(cached),
        "seat_prefix_share": shared_bytes(*first) / max(map(len, first)) if len(first) > 1 else None,
    }


def completion(number, answer):
    calls = [
        {
            "id": f"call_{number}_{at}",
            "type": "function",
            "function": {"name": call["name"], "arguments": json.dumps(call["arguments"])},
        }
        for at, call in enumerate(answer.get("calls", []))
    ]
    message = {"role": "assistant", "content": answer.get("text", ""), **({"tool_calls": calls} if calls else {})}
    return {"choices": [{"message": message, "finish_reason": "tool_calls" if calls else "stop"}]}


class Bridge(ThreadingHTTPServer):
    """An endpoint that answers from files. It releases a round's answers together, so their order changes no figure."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.lock = folder, threading.Lock()
        self.requests, self.round, self.last_arrival = [], 1, 0.0

    def ask(self, body):
        with self.lock:
            turn, self.last_arrival = self.round, time.monotonic()
            if (turn, body) not in self.requests:  # a program that has waited for an hour asks again
                self.requests.append((turn, body))
                publish(self.folder / f"{len(self.requests)}.request.json", body)
            number = self.requests.index((turn, body)) + 1
        while not self.has_ended(turn):
            time.sleep(0.1)
        return completion(number, json.loads(self.answer_file(number).read_text(encoding="utf-8")))

    def answer_file(self, number):
        return self.folder / f"{number}.answer.json"

    def has_ended(self, turn):
        with self.lock:
            if self.round == turn and time.monotonic() - self.last_arrival > QUIET_SECONDS:
                self.round += all(self.answer_file(at + 1).exists() for at in range(len(self.requests)))
            return self.round > turn


class Handler(BaseHTTPRequestHandler):
    """Takes one chat completion to the bridge."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = json.dumps(self.server.ask(body)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def do_GET(self):
        self.send_error(404)

    def log_message(self, *_):
        pass


def check_out(case, clones, tree, environment):
    """Make a repository that ends at the case's commit, and return the size of that commit's diff."""

    def git(*words):
        return subprocess.run(["git", *words], cwd=tree, env=environment, check=True, stdout=subprocess.PIPE).stdout

    tree.mkdir()
    git("init", "-q", "-b", "main")
    clone = (clones / case["repository"].replace("/", "+")).resolve()
    git("fetch", "-q", "--no-tags", f"--depth={HISTORY}", clone.as_uri(), case["commit"])
    git("reset", "-q", "--hard", case["commit"])
    return len(git("diff", "HEAD^", "HEAD"))


def isolate(home, port):
    """An environment whose only settings point `review` at the bridge."""
    settings = home / ".config" / "opencode" / "opencode-tools.json"
    settings.parent.mkdir(parents=True)
    publish(settings, {"review": {"baseURL": f"http://127.0.0.1:{port}/v1", "defaultModel": "agent", "timeout": 86400}})
    return {"PATH": os.environ["PATH"], "HOME": str(home), "LANG": "C.UTF-8", "GIT_CONFIG_NOSYSTEM": "1"}


def run_case(case, program, clones, folder):
    folder.mkdir(parents=True)  # the answers of an earlier run must not be taken for this one's
    with tempfile.TemporaryDirectory() as scratch, Bridge(folder) as bridge:
        tree, environment = Path(scratch, "project"), isolate(Path(scratch, "home"), bridge.server_port)
        diff_bytes = check_out(case, clones, tree, environment)
        threading.Thread(target=bridge.serve_forever, daemon=True).start()
        command = [sys.executable, str(program.resolve()), "review", case["commit"], "--format", "json"]
        done = subprocess.run(command, cwd=tree, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
        bridge.shutdown()
    result = {
        "exit": done.returncode,
        "report": json.loads(done.stdout) if done.stdout.startswith(b"{") else None,
        "stderr": done.stderr.decode(errors="replace"),
        "cost": {**cost_of(bridge.requests), "diff_bytes": diff_bytes},
    }
    publish(folder / "result.json", result)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program", type=Path, help="an opencode_tools.py with prompts/ and rules/ beside it")
    parser.add_argument("clones", type=Path, help="the folder of clones")
    parser.add_argument("exchange", type=Path, help="the folder for requests, answers and results")
    parser.add_argument("cases", nargs="*", help="the ids of the cases to run; by default, all")
    options = parser.parse_args()
    cases = {case["id"]: case for case in CASES}
    if unknown := set(options.cases) - cases.keys():
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    for name in options.cases or cases:
        run_case(cases[name], options.program, options.clones, options.exchange / name)


if __name__ == "__main__":
    main()
