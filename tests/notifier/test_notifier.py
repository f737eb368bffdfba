"""When an alert is given, on a clock that only the test moves."""

from contextlib import closing

import pytest
from harness.sandbox import write
from harness.scene import Scene

import opencode_tools as tools

A_WHILE = 240  # seconds: enough for some reminders, and too few for a run to count as stalled


class Notifying(Scene):
    """The notifier is the only tool, and the test publishes what the reviewer would."""

    def publish(self, fact):
        self.project.publish(self.conversation, fact)
        self.passes(0)

    def approve(self, name):
        self.ask(name)
        self.publish(tools.InHand(name))
        self.answer(name, "once")
        self.publish(tools.Approved(f"bash: make {name}"))


@pytest.fixture
def scene(inside, monkeypatch):
    with closing(Notifying(inside, monkeypatch, [tools.Notifier])) as made:
        yield made


def test_a_request_notifies_after_half_a_second_with_the_conversations_name(scene):
    scene.ask("a", session="sub")
    assert (scene.passes(0.49), scene.passes(0.02)) == ([], ["attention"])
    expected = "attention", "Opencode (Root)", "Session needs attention\nbash: make a", str(scene.sandbox.project)
    assert scene.given[0].alert == (*expected, "root")


def test_a_request_answered_within_half_a_second_is_silent(scene):
    scene.ask("a")
    scene.passes(0.4)
    scene.send("replied", id="a", text="once")
    assert scene.passes(A_WHILE) == []


def test_a_review_and_its_countdown_are_silent_and_unsafe_names_the_command_and_the_reason(scene):
    scene.ask("a")
    scene.publish(tools.InHand("a"))
    assert scene.passes(999) == []
    scene.publish(tools.NeedsPerson("a", "unsafe", "It **erases** `work`."))
    assert scene.passes(1) == ["unsafe"]
    assert scene.messages() == ["Unsafe permission needs human approval\nbash: make a · It erases work."]
    scene.publish(tools.InHand("a"))
    assert scene.passes(999) == []


def test_a_long_command_leaves_room_for_the_reason_why_it_is_unsafe(scene):
    scene.ask("a", "make " + "target " * 200)
    scene.publish(tools.NeedsPerson("a", "unsafe", "It erases work."))
    assert scene.passes(1) == ["unsafe"]
    assert "make target" in scene.messages()[0]
    assert scene.messages()[0].endswith("It erases work.")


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
    assert [scene.passes(seconds) for seconds in (1, 59, 2, 121)] == [["attention"], [], ["attention"], ["attention"]]
    assert [each.replaces for each in scene.given] == ["", "1", "1"]
    assert scene.messages()[1] == "Session needs attention (Reminder)\nbash: make a"
    scene.send("replied", id="a", text="once")
    assert scene.passes(A_WHILE) == []


def test_reminders_back_off_but_never_cease(scene):
    scene.ask("a")
    minutes = [minute for minute in range(120) if scene.passes(60)]
    assert minutes == [0, 1, 3, 7, 15, 31, 63]
    assert len(scene.passes(10 * 3600)) == 10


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
    assert scene.passes(A_WHILE) == []


def test_each_conversation_notifies_and_reminds_by_itself(scene):
    scene.ask("a")
    scene.ask("b", session="other")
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
    assert scene.passes(A_WHILE) == []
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
    assert scene.messages() == ["Session error\nerror: Out of credit"]


def test_esc_is_silent(scene):
    scene.send("interrupted")
    scene.finish()
    assert scene.passes(999) == []


def test_our_own_sessions_are_silent(scene):
    scene.send("session", "own", info=tools.SessionInfo("own", "", "Review", str(scene.sandbox.project), owner="us"))
    scene.begin("own")
    scene.finish("own")
    assert scene.passes(A_WHILE) == []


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
    assert any('"viewer": "near", "select": "root"' in each.get("text", "") for each in scene.host.link.sent)
    assert "a" in scene.conversation.pending_by_id
