"""When an alert is given, on a clock that only the test moves."""

import asyncio
import time
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from harness.sandbox import write

import opencode_tools as tools

SESSIONS = {"root": "", "sub": "root", "other": ""}  # each with its parent


class Given(NamedTuple):
    alert: tools.Alert
    replaces: str
    quiet: bool
    desktop: tools.Desktop


class Scene:
    """A project with the notifier as its only tool, and a desktop that only takes notes."""

    def __init__(self, sandbox, monkeypatch):
        self.sandbox, self.given, self.told, self.cut_short = sandbox, [], [], []
        self.now, self.hangs = 1000.0, False
        self.loop = asyncio.new_event_loop()
        self.loop.time = self.clock
        asyncio.set_event_loop(self.loop)
        clocks = {"time": self.clock, "monotonic": self.clock}
        monkeypatch.setattr(tools, "time", SimpleNamespace(**{**vars(time), **clocks}))
        monkeypatch.setattr(tools.Desktop, "deliver", lambda *arguments: self.deliver(*arguments))
        self.configure()
        host = tools.Host(SimpleNamespace(relayed=True, send=self.told.append), str(sandbox.project))
        self.project = tools.Project(host, SimpleNamespace(put=dict, run=print, failure=""), [tools.Notifier])
        self.project.save = lambda *_, **__: None
        for name, parent in SESSIONS.items():
            self.send("session", name, info=tools.SessionInfo(name, parent, name.title(), str(sandbox.project)))
        self.conversation = self.project.conversations.by_root["root"]
        self.begin()

    def clock(self):
        return self.now

    async def deliver(self, desktop, alert, _settings, quiet):
        self.given.append(Given(alert, desktop.banner_id, quiet, desktop))
        desktop.banner_id = desktop.banner_id or str(len(self.given))
        if self.hangs:
            try:
                await asyncio.Event().wait()
            finally:
                self.cut_short.append(alert)

    def configure(self, **settings):
        self.sandbox.configure(**{"notify": True, **settings})

    def passes(self, seconds):
        """Return the types of the alerts that these seconds bring."""
        known = len(self.given)
        self.now += seconds
        for _ in range(20):
            self.loop.run_until_complete(asyncio.sleep(0))
        return [each.alert.type for each in self.given[known:]]

    def send(self, kind, session="root", **fields):
        self.project.inbox.put_nowait(tools.Event(kind, session, **{"at": self.now, **fields}))
        self.passes(0)

    def begin(self, session="root"):
        self.send("prompt", session, text="Go.")
        self.send("started", session)

    def finish(self, session="root"):
        self.send("stepped", session, text="stop")
        self.send("ended", session)

    def ask(self, name, session="root", **fields):
        self.send("asked", session, id=name, request=tools.Request(name, session, "bash", [f"make {name}"]), **fields)

    def rate(self, name, alert, reason=""):
        """As the reviewer does."""
        blocker = self.conversation.pending_by_id[name]
        blocker.alert, blocker.reason = alert, reason
        self.project.changed(self.conversation)
        self.passes(0)

    def approve(self, name):
        self.ask(name)
        self.rate(name, "")
        self.conversation.pending_by_id[name].alert = "approved"
        self.send("replied", id=name, text="once")

    def messages(self):
        return [each.alert.message for each in self.given]


@pytest.fixture
def scene(inside, monkeypatch):
    (inside.state).mkdir(parents=True)
    made = Scene(inside, monkeypatch)
    yield made
    made.loop.run_until_complete(made.project.close())
    made.loop.close()
    asyncio.set_event_loop(None)
    assert not (inside.state / "faults.log").exists()


def test_a_request_notifies_after_half_a_second_with_the_conversations_name(scene):
    scene.ask("a", "sub")
    assert (scene.passes(0.49), scene.passes(0.02)) == ([], ["attention"])
    expected = "attention", "Opencode (Root)", "Session needs attention\nbash: make a", str(scene.sandbox.project)
    assert scene.given[0].alert == (*expected, "root")


def test_a_request_answered_within_half_a_second_is_silent(scene):
    scene.ask("a")
    scene.passes(0.4)
    scene.send("replied", id="a", text="once")
    assert scene.passes(999) == []


def test_a_review_and_its_countdown_are_silent_and_unsafe_carries_the_reason(scene):
    scene.ask("a")
    scene.rate("a", "")
    assert scene.passes(999) == []
    scene.rate("a", "unsafe", "It **erases** `work`.")
    assert scene.passes(1) == ["unsafe"]
    assert scene.messages() == ["Unsafe permission needs human approval\nIt erases work."]
    scene.rate("a", "")
    assert scene.passes(999) == []


def test_only_the_front_notifies_and_permissions_come_before_questions(scene):
    scene.send("question", id="0", text="Which?")
    scene.ask("b")
    scene.ask("a")
    for name in "ab":
        assert scene.passes(1) == ["attention"]
        assert scene.messages()[-1].endswith(f"make {name}")
        scene.send("replied", id=name, text="once")
    assert scene.passes(1) == ["question"]


def test_reminders_replace_their_banner_until_the_answer(scene):
    scene.ask("a")
    assert [scene.passes(seconds) for seconds in (1, 59, 2, 61)] == [["attention"], [], ["attention"], ["attention"]]
    assert [each.replaces for each in scene.given] == ["", "1", "1"]
    assert scene.messages()[1] == "Session needs attention (Reminder)\nbash: make a"
    scene.send("replied", id="a", text="once")
    assert scene.passes(999) == []


def test_the_next_blocker_has_its_own_banner_and_waits_a_full_interval(scene):
    scene.ask("a")
    scene.ask("b")
    scene.passes(1)
    scene.passes(55)
    scene.send("replied", id="a", text="once")
    assert [scene.passes(seconds) for seconds in (1, 59, 2)] == [["attention"], [], ["attention"]]
    assert [each.replaces for each in scene.given] == ["", "", "2"]


@pytest.mark.parametrize("how", ["deleted", "interrupted", "switched off"])
def test_reminders_stop(scene, how):
    scene.send("question", id="q", text="Which?")
    assert scene.passes(1) == ["question"]
    scene.configure(staleReminderSeconds=0) if how == "switched off" else scene.send(how)
    assert scene.passes(999) == []


def test_each_conversation_notifies_and_reminds_by_itself(scene):
    scene.ask("a")
    scene.ask("b", "other")
    assert scene.passes(1) == scene.passes(61) == ["attention", "attention"]
    assert {each.alert.session for each in scene.given} == {"root", "other"}


def test_what_was_pending_before_we_came_alerts_reminds_and_keeps_its_place(scene):
    scene.ask("a", at=0)
    scene.ask("b")
    assert scene.passes(1) == scene.passes(61) == ["attention"]
    scene.send("replied", id="a", text="once")
    assert scene.passes(1) == ["attention"]
    assert [each[-6:] for each in scene.messages()] == ["make a", "make a", "make b"]


def test_ended_comes_once_and_never_reminds(scene):
    for _ in range(2):
        scene.finish()
        assert scene.passes(1) == ["ended"]
        scene.send("ended")
        assert scene.passes(999) == []
        scene.begin()


def test_ended_waits_for_descendants(scene):
    scene.send("started", "sub")
    scene.finish()
    assert scene.passes(999) == []
    scene.finish("sub")
    assert scene.passes(1) == ["ended"]


@pytest.mark.parametrize(("woken", "alerts"), [(True, []), (False, ["ended"])])
def test_ended_waits_for_a_tool_that_may_wake_the_agent(scene, woken, alerts):
    scene.conversation.holds.add("advisor")
    scene.finish()
    assert scene.passes(999) == []
    scene.conversation.holds.clear()
    scene.send("started" if woken else "title")
    assert scene.passes(1) == alerts


def test_a_goal_silences_ended_but_not_an_error(scene):
    scene.send("goal", flag=True)
    scene.finish()
    assert scene.passes(999) == []
    scene.send("started")
    scene.send("failed", text="Out of credit")
    scene.send("ended")
    scene.send("ended")
    assert scene.passes(1) + scene.passes(999) == ["error"]
    assert scene.messages() == ["Session error\nOut of credit"]


def test_esc_is_silent(scene):
    scene.send("interrupted")
    scene.finish()
    assert scene.passes(999) == []


def test_our_own_sessions_are_silent(scene):
    scene.send("session", "own", info=tools.SessionInfo("own", "", "Review", str(scene.sandbox.project), owner="us"))
    scene.begin("own")
    scene.finish("own")
    assert scene.passes(999) == []


@pytest.mark.parametrize(("seconds", "failure", "alerts"), [(29, "", []), (30, "", ["ended"]), (1, "No", ["error"])])
def test_a_short_turn_earns_no_ended(scene, seconds, failure, alerts):
    scene.configure(notifyMinSeconds=30)
    scene.passes(seconds)
    scene.send("failed", text=failure)
    scene.finish()
    assert scene.passes(1) == alerts


def test_approvals_sound_at_most_once_in_two_seconds(scene):
    for name in "abcd":
        scene.approve(name)
        scene.passes(0.8)
    assert [(each.alert.type, each.quiet) for each in scene.given] == [("approved", n in (1, 2)) for n in range(4)]


def test_hanging_deliveries_hold_up_no_other_and_only_a_flood_ends_them(scene):
    scene.hangs = True
    for number in range(tools.MAX_DELIVERIES + 1):
        scene.approve(str(number))
    assert len(scene.given) == tools.MAX_DELIVERIES + 1
    assert scene.cut_short == [scene.given[0].alert]


@pytest.mark.parametrize("settings", [{"notify": False}, {"notifications": {"ended": {"sound": "yes"}}}])
def test_nothing_is_given_when_switched_off_or_misconfigured(scene, settings):
    scene.configure(**settings)
    scene.ask("a")
    assert scene.passes(1) + scene.passes(999) == []


@pytest.mark.parametrize("settings", [{"notify": False}, {"notifyMinSeconds": 600}])
@pytest.mark.parametrize(("trusted", "alerts"), [(False, ["ended"]), (True, [])])
def test_a_repository_silences_notifications_only_once_it_is_trusted(scene, settings, trusted, alerts):
    write(scene.sandbox.project / ".opencode/opencode-tools.json", settings)
    if trusted:
        scene.sandbox.run("trust")
    scene.finish()
    assert scene.passes(1) == alerts


@pytest.mark.parametrize("text", ['{"notify": "no"}', '{"notify": true, "notify": false}', "{"])
def test_a_mistake_in_an_untrusted_repository_silences_nothing(scene, text):
    write(scene.sandbox.project / ".opencode/opencode-tools.json", text)
    scene.ask("a")
    assert scene.passes(1) == ["attention"]


def test_the_terminal_that_shows_the_conversation_gets_the_alert_and_the_click(scene):
    async def clicked():
        return True

    scene.project.panel.viewers["near"] = tools.Viewer("root", {"TERM": "foot"})
    scene.project.panel.viewers["far"] = tools.Viewer("other", {"TERM": "xterm"})
    scene.ask("a")
    scene.passes(1)
    desktop = scene.given[0].desktop
    assert desktop.variables["TERM"] == "foot"
    desktop.clicked = clicked
    desktop.on_clickable()
    scene.passes(0)
    assert any('"viewer": "near", "select": "root"' in each.get("text", "") for each in scene.told)
    assert "a" in scene.conversation.pending_by_id
