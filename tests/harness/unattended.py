"""The scene in memory, with every tool that has a say in how a run ends, and more that an agent can do."""

import json

import opencode_tools as tools

from .sandbox import write
from .scene import Scene

TOOLS = (
    tools.RequestLog,
    tools.Reviewer,
    tools.TodoReminder,
    tools.AwayMode,
    tools.Checks,
    tools.Journal,
    tools.Notifier,
)
PATIENCE = 60  # seconds, after which away mode declines
SETTLES = 10  # seconds in which every tool has had its say about the end of a run
SECRET = "ghp_" + "a1B2c3D4e5F6" * 3


class Unattended(Scene):
    """Unless a test says otherwise, the local rules approve what they can prove, and no model is named."""

    def __init__(self, sandbox, monkeypatch, more=()):
        self.serial = 0
        super().__init__(sandbox, monkeypatch, (*more, *TOOLS))
        self.judge.seconds = 0.1

    def configure(self, away=(), **settings):
        usual = {"reviewer": {"autoApprove": "rules"}, "away": {"declineAfterSeconds": PATIENCE, **dict(away)}}
        super().configure(**{**usual, **settings})

    def fresh_name(self):
        self.serial += 1
        return f"n{self.serial:02}"

    # The agent

    def completes(self, tool, arguments, output="", session="root", **metadata):
        call = tools.ToolCall(self.fresh_name(), tool, arguments, "completed", output, metadata)
        self.send("result", session, call=call)

    def runs(self, command, status=0, output="", session="root"):
        """Report that a shell call has ended in this way."""
        self.completes("bash", {"command": command}, output, session, exit=status)

    def leaves_running(self, command):
        """Report that a command went into the background, and return its id."""
        job = self.fresh_name()
        self.completes("bash", {"command": command, "background": True}, status="running", shellID=job)
        return job

    def writes(self, name, content):
        """Change a file, after the hook by which the relay announces the call."""
        data = {"session": "root", "tool": "write", "hook": self.fresh_name()}
        self.loop.run_until_complete(self.project.dispatcher.hook("call", data))
        write(self.sandbox.project / name, content)
        self.completes("write", {"path": name})

    def spends(self, dollars, session="root"):
        self.send("step", session)
        self.send("stepped", session, text="tool-calls", usage=tools.Usage(1000, 10, dollars))

    def plans(self, *open_todos):
        self.send("todos", todos=[tools.Todo("Read it", "completed"), *(tools.Todo(x, "pending") for x in open_todos)])

    def puts_question(self, text="May I drop the table?", options=("Yes", "No"), **more):
        name = self.fresh_name()
        self.send("question", id=name, text=text, questions=[tools.Question(text, options, **more)])
        return name

    def is_refused(self, command="", session="root"):
        """Ask for something that is left to the person, and wait until away mode has dealt with it."""
        name = self.fresh_name()
        self.ask(name, command, session)
        self.passes(PATIENCE + 2)
        assert name not in self.host.pending
        return name

    def stops(self, words="Done."):
        """End the run with a final answer, and return the types of the alerts that follow."""
        self.finish(words=words)
        return self.passes(SETTLES)

    def fails(self, status=503, message="Overloaded", **more):
        self.send("step")
        self.send("failed", text=message, refusal=tools.Refusal(message, status, **more))
        self.send("ended")

    def is_escaped(self):
        self.send("interrupted")
        self.send("ended")

    # What can be seen

    def outcome(self):
        return self.conversation.status()[0]

    def line(self):
        return self.conversation.status()[1]

    def toasts(self):
        texts = [each["text"] for each in self.host.link.sent if each["type"] == "panel"]
        said = [json.loads(text.removeprefix(tools.PANEL_PREFIX)) for text in texts]
        return [each["toast"]["message"] for each in said if "toast" in each]

    def command(self, capsys, *words):
        """Run a subcommand on the scene's clock, and return what it prints."""
        self.project.recorder.flush()
        capsys.readouterr()
        assert tools.dispatch(list(words)) == 0
        return capsys.readouterr().out
