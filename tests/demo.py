"""`make demo`: the real TUI in a throwaway project, on a scripted model. Nothing of the user's is read or changed."""

import os
import subprocess
import sys
import tempfile

from harness import CLI
from harness.model import Call, ScriptedModel, shell, text_of, transcript, verdict
from harness.sandbox import Sandbox, write

PROMPT = "Make the greeting end with an exclamation mark, and check it."
FILES = {"greet.sh": 'echo "Hello"\n', "check.sh": "sh greet.sh | grep -q '!' && echo passed > result.txt\n"}
VERDICTS = {
    "permission: edit": verdict(True, "Changes one line of `greet.sh`, **as you asked**."),
    "sh check.sh": verdict(
        True,
        "Runs the project's check, as you asked.\n\n"
        "- It runs `greet.sh`, which only prints.\n- It writes `result.txt`.",
    ),
    "git tag": verdict(False, "Tags a release, which **you did not ask for**."),
}


def todos(status):
    return Call("todowrite", {"todos": [{"content": "Check the greeting", "status": status, "priority": "high"}]})


STEPS = [
    todos("pending"),
    shell("git status --short | head"),
    Call("edit", {"filePath": "greet.sh", "oldString": "Hello", "newString": "Hello!"}),
    "I changed the greeting.",
    shell("sh check.sh"),
    todos("completed"),
    shell("git tag v1.0"),
    "The greeting is changed and checked. Try /reviewer-history and /advisor status, then /exit.",
]


def agent(request):
    taken = sum(message["role"] == "assistant" for message in request["messages"])
    return STEPS[min(taken, len(STEPS) - 1)]


def judge(request):
    asked = transcript(request).partition("## What the user said")[0]
    return next((answer for words, answer in VERDICTS.items() if words in asked), verdict(False, "Not in this demo."))


def advisor(request):
    last = request["messages"][-1]
    if last["role"] == "user" and "changed and checked" in text_of(last):
        return Call("advise", {"severity": "nit", "note": "`result.txt` is left behind, and git does not ignore it."})
    return "OK"


def prepare(root, major, model):
    """Return the sandbox, and the command that opens the demo in it."""
    model.answers.update(agent=agent, judge=judge, advisor=advisor, small="Greeting")
    sandbox = Sandbox(root, major)
    sandbox.commit(FILES)
    sandbox.configure_opencode(model, permission={"bash": "ask", "edit": "ask"})
    reviewer = {"model": "mock/judge", "autoApprove": True, "autoApproveDelaySeconds": 5}
    sandbox.configure(notify=True, reviewer=reviewer)
    write(sandbox.config / "WATCHDOG.yml", "modelRoles:\n  advisor: mock/advisor\n")
    return sandbox, [*CLI, "start", "--", "--prompt", PROMPT]


def main(major, folder=None):
    """Given a folder, it plays there and leaves its files behind."""
    model = ScriptedModel()
    with tempfile.TemporaryDirectory() as scratch:
        sandbox, command = prepare(folder or scratch, major, model)
        terminal = {name: os.environ[name] for name in ("TERM", "COLORTERM", "TMUX") if name in os.environ}
        return subprocess.run(command, cwd=sandbox.project, env={**sandbox.env, **terminal}).returncode


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), *sys.argv[2:]))
