"""A scripted committee, and a small change for it to review."""

import contextlib
import json
import os
import sqlite3
import subprocess
from pathlib import Path

from .model import text_of, transcript
from .programs import is_alive
from .sandbox import write

BEFORE = "def mean(values):\n    if not values:\n        return 0\n    return sum(values) / len(values)\n"
BUGGY = "def mean(values):\n    total = sum(values)\n    return total / len(values)\n"
MENDED = "def mean(values):\n    total = sum(values)\n    return total / max(1, len(values))\n"
QUOTE = "return total / len(values)"
ROLES = {
    "reviewer": "You are the only reviewer",
    "swe": "You are the engineer",
    "architect": "You are the architect",
    "tester": "You are the tester",
    "sre": "You are the reliability engineer",
    "chair": "You chair",
    "factcheck": "You fact-check",
    "extract": "holds a code review in prose",
    "verify": "Give each finding exactly one verdict",
}


def finding(title="Empty input divides by zero", **more):
    return {"title": title, "severity": "high", "path": "stats.py", "quote": QUOTE, "why": "mean([]) raises.", **more}


def ruling(*sources, status="confirmed", **more):
    return finding(**{"status": status, "from": list(sources), **more})


def findings(*entries):
    return json.dumps({"findings": list(entries)})


def drop(name="F1", quote="total = sum(values)"):
    return json.dumps({"drop": [{"id": name, "quote": quote, "reason": "Scripted reason."}]})


def verdicts(unrequested=(), **by_id):
    entries = [{"id": name, "verdict": verdict, "evidence": "Scripted evidence."} for name, verdict in by_id.items()]
    return json.dumps({"verdicts": entries, "unrequested": list(unrequested)})


def stage_of(request):
    """A stage's role ends its first question, so the last role that is named is its own."""
    asked = "\n".join(text_of(each) for each in request["messages"] if each["role"] in ("system", "user"))
    position, stage = max((asked.rfind(words), stage) for stage, words in ROLES.items())
    return stage if position >= 0 else "reviewer"


def tool_results(request):
    return [text_of(each) for each in request["messages"] if each["role"] == "tool"]


def shared_start(requests):
    """The share of the longest of these requests with which all of them start, in the order that providers cache."""
    texts = [json.dumps([each.get("tools"), each["messages"]]) for each in requests]
    return len(os.path.commonprefix(texts)) / max(map(len, texts))  # noqa: RUF071


class Gates:
    """A project with one commit. Every model answers as `says[stage]` does; seats find nothing unless told to."""

    def __init__(self, sandbox, model):
        self.sandbox, self.model, self.project = sandbox, model, sandbox.project
        self.git, self.commit = sandbox.git, sandbox.commit
        self.says = {"factcheck": '{"drop": []}', "verify": verdicts(F1="fixed")}
        model.answers.update(dict.fromkeys(("agent", "seat", "chair", "checker", "backup"), self.answer))
        if sandbox.major:
            sandbox.configure_opencode(model)
        else:
            self.configure()
        self.first = self.commit({"stats.py": BEFORE}, "first")

    def answer(self, request):
        return self.says.get(stage_of(request), findings())

    def configure(self, **options):
        endpoint = {} if self.sandbox.major else {"baseURL": self.model.url, "defaultModel": "seat"}
        self.sandbox.configure(review={**endpoint, **options})

    def write(self, name, content):
        return write(self.project / name, content)

    def plant_bug(self):
        """An uncommitted bug, which the engineer finds and the chair confirms."""
        self.write("stats.py", BUGGY)
        self.says.update(swe=findings(finding()), chair=findings(ruling("swe-1")))
        return self

    def ordinary_change(self):
        """A branch that alters the end of a function with a caller and a test. The committee confirms one finding."""
        steps = "".join(f"    total += fee(items, {number})\n" for number in range(20))
        billing = f"from money import to_cents\n\n\ndef invoice_total(items):\n    total = 0\n{steps}    return total\n"
        billing += "\n\ndef other():\n" + "    pass\n" * 5 + "    unrelated_body()\n"
        files = {
            "billing.py": billing,
            "money.py": "def to_cents(amount):\n    return round(amount * 100)\n",
            "shop.py": "def checkout(cart):\n    charge(invoice_total(cart))\n",
            "tests/test_billing.py": "def test_empty():\n    assert invoice_total([]) == 0\n",
            "NOTES.txt": "Prices are in euros.\n",
        }
        self.commit(files)
        self.git("checkout", "-qb", "cents")
        self.commit({"billing.py": billing.replace("return total", "return to_cents(total)")}, "Charge in whole cents")
        place = {"path": "billing.py", "quote": "return to_cents(total)"}
        self.says.update(swe=findings(finding(**place)), chair=findings(ruling("swe-1", **place)))
        return self

    @staticmethod
    def variables(**values):
        return {f"OPENCODE_REVIEW_{name}": str(value) for name, value in values.items()}

    def run(self, *arguments, cwd=None, **variables):
        """Forget the earlier requests. Keywords are variables, without their prefix."""
        self.model.requests.clear()
        done = self.sandbox.run(*arguments, cwd=cwd, env=self.variables(**variables))
        assert "This is a bug" not in done.stderr and "Traceback" not in done.stderr, done.stderr
        return done

    def json(self, *arguments, status=0, **options):
        done = self.run(*arguments, "--format", "json", **options)
        assert done.returncode == status, done.stdout + done.stderr
        return json.loads(done.stdout)

    def review(self, *arguments, **options):
        return self.json("review", *arguments, **options)

    def verify(self, *arguments, **options):
        return self.json("verify", *arguments, **options)

    def stages(self):
        return sorted(map(stage_of, self.model.requests))

    def requests(self, stage):
        return [each for each in self.model.requests if stage_of(each) == stage]

    def shown(self, stage="swe"):
        return "\n".join(map(transcript, self.requests(stage)))

    def processes(self):
        """The command lines of those that live with this sandbox's home."""
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                is_ours = f"HOME={self.sandbox.home}\0".encode() in (folder / "environ").read_bytes()
                if is_ours and is_alive(folder.name):
                    found.append((folder / "cmdline").read_text().replace("\0", " "))
        return found

    def history(self):
        """What reviews have left in the user's own database: rows of their sessions, and projects."""
        path = self.sandbox.home / ".local/share/opencode/opencode.db"
        if not path.exists():
            return [], []
        with contextlib.closing(sqlite3.connect(path)) as database:
            dump = [line for line in database.iterdump() if "[review]" in line or "total / len" in line]
            return dump, database.execute("SELECT worktree FROM project").fetchall()

    def conflict(self):
        """Leave stats.py in the middle of a merge."""
        self.git("checkout", "-qb", "other")
        self.commit({"stats.py": BUGGY})
        self.git("checkout", "-q", "main")
        self.commit({"stats.py": MENDED})
        with contextlib.suppress(subprocess.CalledProcessError):
            self.git("merge", "other")
