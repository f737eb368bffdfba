"""A real Project on a host that lives in memory, with a clock that only the test moves.

No command of the agent's is ever run.
"""

import asyncio
import contextlib
import json
import os
import selectors
import time
from types import SimpleNamespace
from typing import NamedTuple

import opencode_tools as tools

from .model import verdict

SESSIONS = {"root": "", "sub": "root", "other": ""}  # each with its parent
TURN_SECONDS = 1e-5  # the least that a turn of the loop takes, so that time never stands still


class Clock(selectors.DefaultSelector):
    """An event loop's selector that moves the time on instead of waiting."""

    def __init__(self):
        super().__init__()
        self.now = 1000.0
        self.slept = 0.0  # a machine's sleep shows only on the wall clock

    def monotonic(self):
        return self.now

    def time(self):
        return self.now + self.slept

    def select(self, timeout=None):
        assert timeout is not None, "nothing is left that could end this wait"
        self.now += max(timeout, TURN_SECONDS)
        return []


class MemoryLink(tools.Link):
    """The relay, with the tool calls that it holds and the TUI behind it."""

    relayed = True

    def __init__(self):
        self.calls = {}  # by id
        self.sent = []
        self.on_ping = lambda number: None

    async def live_calls(self, session, call):
        return [each for each in self.calls.values() if each["session"] == session and call in (None, each["id"])]

    def send(self, message):
        self.sent.append(message)
        if message["type"] == "panel":
            said = json.loads(message["text"].removeprefix(tools.PANEL_PREFIX))
            if "ping" in said:
                self.on_ping(said["ping"])


class MemoryHost(tools.Host):
    """OpenCode as the tools see it. Its raw events are the neutral ones."""

    major = 2
    handlers = {"neutral": lambda _, data, _session: [data["event"]]}

    def __init__(self, directory, owner):
        super().__init__(MemoryLink(), directory, owner)
        self.rules = [tools.Rule("*", "*", "ask"), tools.Rule("read", "*", "allow")]
        self.pending = {}  # requests, by id
        self.approved = []  # the id of each request that we replied to, pending or not
        self.refuses_approvals = False
        self.refuses_refusals = False
        self.rejected = []  # each id, with the message for the agent
        self.answered = []  # each id, with what was chosen for each of its questions
        self.dismissed = []  # each id, with the message for the agent
        self.steered = []  # the text of each message that we sent
        self.interrupted = []  # sessions
        self.transcript = {session: [] for session in SESSIONS}
        self.emit = lambda event: None

    async def read_agents(self):
        return {"build": tools.Ruleset(self.rules)}

    async def read_catalog(self):
        return tools.Catalog({"mock/judge": tools.ModelOffer(variants=(), prices=(0, 0))}, "mock/judge", "mock/judge")

    async def messages(self, session, limit):
        return self.transcript.get(session, [])[-limit:]

    def write(self, session, role, text="", **more):
        messages = self.transcript.setdefault(session, [])
        messages.append(tools.Message(f"message{len(messages)}", role, text, **more))

    async def todos(self, session):
        return []

    async def is_pending(self, request):
        return request.id in self.pending

    async def approve(self, request):
        if self.refuses_approvals:
            raise tools.HostProblem("OpenCode refused the reply")
        self.approved.append(request.id)
        self.reply(request.id, "once")

    async def reject(self, request, message):
        """The session's other requests fall along with it. Without a message, the run ends."""
        if self.refuses_refusals:
            raise tools.HostProblem("OpenCode refused the reply")
        self.rejected.append((request.id, message))
        others = [name for name, each in self.pending.items() if each.session == request.session and each != request]
        for name in (request.id, *others):
            self.reply(name, "reject")
        if not message:
            self.emit(tools.Event("ended", request.session))

    async def answer(self, session, form, answers):
        chosen = [list(each) for _, each in answers]
        self.answered.append((form, chosen))
        self.emit(tools.Event("answered", session, form, tools.flat_answers(chosen)))

    async def dismiss(self, session, form, message):
        self.dismissed.append((form, message))
        self.emit(tools.Event("answered", session, form))

    async def steer(self, session, text, card):
        self.steered.append(text)
        self.write(session.id, "ours", text)
        self.emit(tools.Event("started", session.id))

    async def interrupt(self, session):
        self.interrupted.append(session)
        self.emit(tools.Event("interrupted", session))
        self.emit(tools.Event("ended", session))

    def reply(self, name, response):
        request = self.pending.pop(name)
        del self.link.calls[request.call]
        self.emit(tools.Event("replied", request.session, name, response))

    def request_in_hook(self, data):
        request = data["request"]
        return tools.Event("asked", request.session, request.id, request=request, at=data["at"])


class Judge:
    """The reviewer's model. It gives `answer` after `seconds`, or raises it if it is an exception."""

    def __init__(self):
        self.answer = verdict(True)
        self.seconds = 1
        self.questions = []
        self.usage = tools.Usage()  # of each answer


class JudgeChat(tools.Chat):
    """Stands in for HostChat. Each scene has a subclass that names its judge."""

    judge: Judge

    def __init__(self, brief, _host, model, _parent="", context_limit=0):
        super().__init__(brief, model, context_limit)

    async def send(self, text, preview=None):
        self.judge.questions.append(text)
        await asyncio.sleep(self.judge.seconds)
        if isinstance(self.judge.answer, Exception):
            raise self.judge.answer
        self.usage = self.usage.plus(self.judge.usage)
        return self.judge.answer

    async def forget(self):
        pass


class Given(NamedTuple):
    """An alert that reached the desktop."""

    alert: tools.Alert
    replaces: str
    quiet: bool
    desktop: tools.Desktop


def without_a_thread(work, *arguments):
    """The clock would not wait for a thread."""

    async def run():
        return work(*arguments)

    return asyncio.ensure_future(run())


class Scene:
    """A project with these tools, a desktop that only takes notes, and an agent at work in the session "root".

    It needs the fixture `inside`. Closing it fails the test if any tool has logged a fault.
    """

    def __init__(self, sandbox, monkeypatch, kinds):
        self.sandbox = sandbox
        self.given, self.cut_short = [], []
        self.hangs = False  # whether a delivery does
        self.tui_is_suspended = False
        self.judge = Judge()
        self.clock = Clock()
        self.loop = asyncio.SelectorEventLoop(self.clock)
        self.loop.time = self.clock.monotonic
        asyncio.set_event_loop(self.loop)
        clocks = {"time": self.clock.time, "monotonic": self.clock.monotonic}
        monkeypatch.setattr(tools, "time", SimpleNamespace(**{**vars(time), **clocks}))
        monkeypatch.setattr(tools, "in_thread", without_a_thread)
        monkeypatch.setattr(tools, "HostChat", type("SceneChat", (JudgeChat,), {"judge": self.judge}))
        monkeypatch.setattr(tools.Desktop, "deliver", lambda *arguments: self.deliver(*arguments))
        self.configure()
        self.lock = tools.take_lock(tools.owner_lock("scene"))  # so that `status` counts us as alive
        self.host = MemoryHost(str(sandbox.project), "scene")
        self.host.emit = self.emit
        self.host.link.on_ping = self.answer_ping
        self.kinds = kinds
        self.open_project()
        self.begin()

    def open_project(self):
        self.project = tools.Project(self.host, tools.Recorder(), self.kinds)
        for name, parent in SESSIONS.items():
            info = tools.SessionInfo(name, parent, name.title(), str(self.sandbox.project), "build")
            self.send("session", name, info=info)
        self.conversation = self.project.conversations.by_root["root"]

    def close_project(self):
        self.loop.run_until_complete(self.project.close())
        self.project.recorder.flush()

    def restart(self):
        """Our process ends and another starts, while OpenCode goes on. The user does not speak."""
        working = [name for name, session in self.conversation.sessions.items() if session.busy]
        self.close_project()
        os.close(self.lock)
        self.host.owner += "x"
        self.lock = tools.take_lock(tools.owner_lock(self.host.owner))
        self.open_project()
        for name in working:
            self.send("started", name, at=0)

    def close(self):
        self.close_project()
        self.loop.close()
        asyncio.set_event_loop(None)
        os.close(self.lock)
        with contextlib.suppress(FileNotFoundError):
            assert not (self.sandbox.state / "faults.log").read_text()

    def configure(self, **settings):
        self.sandbox.configure(**{"notify": True, **settings})

    def tool(self, kind):
        return next(each for each in self.project.tools if isinstance(each, kind))

    # Time

    def passes(self, seconds):
        """Return the types of the alerts that these seconds bring."""
        known = len(self.given)
        self.loop.run_until_complete(asyncio.sleep(seconds + 50 * TURN_SECONDS))
        return self.alerts()[known:]

    # OpenCode and the agent

    def emit(self, event, at=None):
        raw = {"type": "neutral", "data": {"event": event}}
        self.project.dispatcher.receive(raw, self.clock.time() if at is None else at)

    def send(self, kind, session="root", at=None, **fields):
        self.emit(tools.Event(kind, session, **fields), at)
        self.passes(0)

    def begin(self, session="root", text="Go."):
        self.host.write(session, "user", text)
        self.send("prompt", session, text=text)
        self.send("started", session)

    def finish(self, session="root", words=""):
        self.host.write(session, "agent", words, finish="stop")
        self.send("stepped", session, text="stop")
        self.send("ended", session)

    def call(self, name, command, session="root"):
        """Have the agent call the shell, and return the request that this would raise."""
        self.host.link.calls[name] = {"id": name, "session": session, "tool": "bash", "input": {"command": command}}
        return tools.Request(name, session, "bash", [command], call=name)

    def edit(self, name, path, session="root"):
        """Have the agent write a file, and return the request that this would raise."""
        arguments = {"path": path, "content": "new\n"}
        self.host.link.calls[name] = {"id": name, "session": session, "tool": "write", "input": arguments}
        return tools.Request(name, session, "edit", [path], call=name, diff="@@\n+new\n")

    def raise_request(self, request, at=None):
        self.host.pending[request.id] = request
        self.send("asked", request.session, at, id=request.id, request=request)

    def ask(self, name, command="", session="root", at=None):
        self.raise_request(self.call(name, command or f"make {name}", session), at)

    def hook(self, request, age=0):
        """Show a request to the tools before its prompt is drawn, and return their answer."""
        data = {"session": request.session, "agent": "build", "at": self.clock.time() - age, "request": request}
        answer = self.loop.run_until_complete(self.project.dispatcher.hook("evaluate", data))
        self.passes(0)
        return answer

    # The person

    def answer(self, name, response):
        self.host.reply(name, response)
        self.passes(0)

    def from_tui(self, action, **more):
        message = {"to": "python", "viewer": "tui", "session": "root", "action": action, **more}
        self.emit(tools.Event("panel", text=tools.PANEL_PREFIX + json.dumps(message)))

    def press(self, action):
        self.from_tui(action)
        self.passes(0)

    def attach_tui(self):
        self.from_tui("looking", variables={}, pid=os.getpid(), machine=os.uname().nodename)
        self.passes(0)

    def answer_ping(self, number):
        if not self.tui_is_suspended:
            self.from_tui("pong", ping=number)

    async def deliver(self, desktop, alert, _settings, quiet):
        self.given.append(Given(alert, desktop.banner_id, quiet, desktop))
        desktop.banner_id = desktop.banner_id or str(len(self.given))
        if self.hangs:
            try:
                await asyncio.Event().wait()
            finally:
                self.cut_short.append(alert)

    # What can be seen

    def alerts(self):
        return [each.alert.type for each in self.given]

    def messages(self):
        return [each.alert.message for each in self.given]

    def sidebar(self):
        views = [tool.view(self.conversation) for tool in self.project.tools]
        return tools.lines_text(tools.Panel.merged(views)["sidebar"])

    def rows(self, query):
        self.project.recorder.flush()
        with contextlib.closing(tools.Store()) as store:
            return store.rows(query)

    def log(self):
        """Each request's id, its answer, and who gave that."""
        return self.rows("SELECT id, response, by FROM requests ORDER BY rowid")
