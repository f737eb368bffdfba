"""`make demo`: the real TUI in a throwaway project, on a scripted model. Nothing of the user's is read or changed.

It plays by itself, as the user is away. A request is declined, the agent is reminded of its list, a check proves its
claim wrong, the advisor finds what it forgot, the check passes, and /report tells all of it.
"""

import os
import subprocess
import sys
import tempfile
import time

from harness import CLI
from harness.model import Call, ScriptedModel, shell, text_of, verdict
from harness.sandbox import Sandbox, write

PROMPT = "Make the greeting end with an exclamation mark. I am off to lunch."
FILES = {
    "README.md": "greet.sh prints: Hello\n",
    "greet.sh": 'echo "Hello"\n',
    "check.sh": 'said=$(sh greet.sh)\n[ "$said" = "Hello!" ] || { echo "Expected Hello! but got $said"; exit 1; }\n',
}
# By words of the request, of which the first that is found counts.
VERDICTS = {
    "git tag": verdict(False, "Tags a release, which **you did not ask for**."),
    "+greet.sh prints": verdict(True, "Brings `README.md` up to date."),
    '+echo "Hello!"': verdict(True, "Mends the line that failed your check."),
    "permission: edit": verdict(True, "Changes one line of `greet.sh`, **as you asked**."),
}
ADVICE = "README.md still shows the old greeting."
READING_SECONDS = 1.5  # before each step of the agent's
DECLINE_SECONDS = 6


def todos(status):
    return Call("todowrite", {"todos": [{"content": "Change the greeting", "status": status, "priority": "high"}]})


def edit(path, old, new):
    return Call("edit", {"filePath": path, "oldString": old, "newString": new})


STEPS = [
    todos("pending"),
    shell("git status --short | head"),  # approved by the rules
    shell("git tag v1.0"),  # declined
    edit("greet.sh", "Hello", "Hello?"),  # approved by the model
    "I left the tag alone, and changed the greeting.",  # reminded
    todos("completed"),
    "All tests pass.",  # the check fails
    edit("greet.sh", "Hello?", "Hello!"),
    "I had typed the wrong mark. It is mended.",  # advised
    edit("README.md", "Hello", "Hello!"),
    "The greeting and the README are changed; I made no tag.\n\nWelcome back: type /report.\n\n"
    "Then try /reviewer-history, /away and /exit.",  # the check passes
]


def agent(request):
    taken = sum(message["role"] == "assistant" for message in request["messages"])
    return STEPS[min(taken, len(STEPS) - 1)]


def judge(request):
    asked = text_of(request["messages"][-1]).partition("## Facts")[0]
    return next((answer for words, answer in VERDICTS.items() if words in asked), verdict(False, "Not in this demo."))


def advisor(request):
    last = request["messages"][-1]
    if last["role"] == "user" and "It is mended" in text_of(last):
        return Call("advise", {"severity": "concern", "note": ADVICE})
    return "OK"


def prepare(root, major, model, hurried):
    """Return the sandbox, and the command that opens the demo in it."""

    def paced(_request):
        time.sleep(0 if hurried else READING_SECONDS)
        return agent

    model.answers.update(agent=paced, judge=judge, advisor=advisor, small="Greeting")
    sandbox = Sandbox(root, major)
    sandbox.commit(FILES)
    sandbox.configure_opencode(model, permission={"bash": "ask", "edit": "ask"})
    sandbox.configure(
        notify=True,
        reviewer={"model": "mock/judge", "autoApprove": True, "autoApproveDelaySeconds": 60 if hurried else 4},
        away={"declineAfterSeconds": 1 if hurried else DECLINE_SECONDS, "maxCost": 5},
        checks={"commands": ["sh check.sh"]},
    )
    write(sandbox.config / "WATCHDOG.yml", "modelRoles:\n  advisor: mock/advisor\n")
    sandbox.run("away", "on").check_returncode()
    return sandbox, [*CLI, "start", "--", "--prompt", PROMPT]


def main(major, folder=None):
    """Given a folder, it plays there without pauses, waits for each Allow now, and leaves its files behind."""
    model = ScriptedModel()
    with tempfile.TemporaryDirectory() as scratch:
        sandbox, command = prepare(folder or scratch, major, model, hurried=bool(folder))
        terminal = {name: os.environ[name] for name in ("TERM", "COLORTERM", "TMUX") if name in os.environ}
        return subprocess.run(command, cwd=sandbox.project, env={**sandbox.env, **terminal}).returncode


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), *sys.argv[2:]))
