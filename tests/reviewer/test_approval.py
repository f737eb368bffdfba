"""From a request to its approval, or to the person: the real tools, on a host in memory. No command here is run."""

import itertools
import json
from contextlib import closing

import pytest
from harness.model import verdict
from harness.sandbox import write
from harness.scene import Scene

import opencode_tools as tools
from opencode_tools import Cause

TOOLS = (tools.RequestLog, tools.Reviewer, tools.Notifier)
APPROVING = {"model": "mock/judge", "autoApprove": True, "autoApproveDelaySeconds": 10}
SETTLED = "cat check.sh"
UNSETTLED = "sh check.sh"
ENOUGH = 30  # seconds for a review and its countdown, but not for a reminder


class Approving(Scene):
    """The model takes a second to call everything Safe, and the countdown takes eleven."""

    def __init__(self, sandbox, monkeypatch, kinds=TOOLS):
        write(sandbox.project / "check.sh", "echo fine\n")
        super().__init__(sandbox, monkeypatch, kinds)

    def configure(self, **reviewer):
        super().configure(reviewer={**APPROVING, **reviewer})

    def count_down(self):
        """Return about halfway through the countdown for the request "a"."""
        self.ask("a", UNSETTLED)
        assert self.passes(6.5) == []
        assert "Approving in 6 s" in self.sidebar()

    def is_left_to_the_person(self, alert="attention"):
        self.passes(ENOUGH)
        assert (self.host.approved, self.alerts(), self.conversation.status()[0]) == ([], [alert], "blocked")
        assert "Approving in" not in self.sidebar()
        return True

    def cause(self):
        assessment = self.tool(tools.Reviewer).state(self.conversation)["a"]
        return tools.find_referral(assessment, self.project.settings, self.conversation).cause


@pytest.fixture
def scene(inside, monkeypatch):
    with closing(Approving(inside, monkeypatch)) as made:
        yield made


# Ratings


def test_a_settled_command_is_approved_at_once_with_no_model_and_no_alert(scene):
    scene.ask("a", SETTLED)
    assert scene.host.approved == ["a"]
    scene.passes(ENOUGH)
    assert (scene.judge.questions, scene.alerts(), scene.log()) == ([], [], [("a", "once", "reviewer")])


def test_a_models_safe_is_approved_after_the_countdown_and_announced(scene):
    scene.count_down()
    assert scene.conversation.status() == ("working", f"reviewing bash: {UNSETTLED}")
    assert (scene.passes(5), scene.host.approved) == ([], [])
    assert (scene.passes(1), scene.host.approved) == (["approved"], ["a"])
    assert ["echo fine" in question for question in scene.judge.questions] == [True]
    assert scene.log() == [("a", "once", "reviewer")]


@pytest.mark.parametrize(
    ("settings", "command"),
    [
        ({"autoApprove": False}, SETTLED),
        ({"autoApprove": False}, UNSETTLED),
        ({"autoApprove": "rules"}, UNSETTLED),
        ({"model": ""}, UNSETTLED),
    ],
)
def test_safe_is_approved_only_as_far_as_the_user_has_agreed(scene, settings, command):
    scene.configure(**settings)
    scene.ask("a", command)
    assert scene.is_left_to_the_person()
    assert "Reviewer Safe" in scene.sidebar()


def test_unsafe_alerts_with_the_reason_and_the_persons_answer_is_logged(scene):
    scene.judge.answer = verdict(False, "It **erases** work.")
    scene.ask("a", UNSETTLED)
    assert scene.is_left_to_the_person("unsafe")
    assert scene.messages()[0].endswith(f"\nbash: {UNSETTLED} · It erases work.")
    scene.answer("a", "reject")
    assert scene.log() == [("a", "reject", "human")]


@pytest.mark.parametrize(
    ("answer", "seconds"),
    [
        (tools.ModelProblem("provider", "it is down"), 1),
        (tools.ModelProblem("unread", "the server cut the request"), 1),
        ("Looks fine to me.", 1),
        (verdict(True), 6),
    ],
    ids=["failure", "cut request", "no verdict", "too late"],
)
def test_with_no_usable_answer_the_analysis_is_unavailable(scene, answer, seconds):
    scene.configure(timeoutMs=5000)
    scene.judge.answer, scene.judge.seconds = answer, seconds
    scene.ask("a", UNSETTLED)
    assert scene.is_left_to_the_person()
    assert "Analysis unavailable" in scene.sidebar()


def test_a_doom_loop_goes_to_the_person_unreviewed(scene):
    scene.raise_request(tools.Request("a", "root", "doom_loop", ["bash"]))
    assert scene.is_left_to_the_person()
    assert (scene.judge.questions, scene.sidebar()) == ([], "Reviewer Level: reads, with mock/judge")


def test_an_approval_that_opencode_refuses_is_left_to_the_person(scene):
    scene.host.refuses_approvals = True
    scene.ask("a", SETTLED)
    assert scene.is_left_to_the_person()
    assert scene.log() == [("a", None, None)]


@pytest.mark.parametrize(("action", "toast"), [("ask", "Attached. Level: reads"), ("allow", "asks nothing here")])
def test_the_first_toast_gives_the_level_only_if_opencode_asks(scene, monkeypatch, action, toast):
    toasts = []
    monkeypatch.setattr(scene.project.notices, "toast", toasts.append)
    scene.host.rules[:] = [tools.Rule("*", "*", action)]
    scene.attach_tui()
    scene.passes(1)
    assert [toast in each for each in toasts] == [True]


# Referrals


@pytest.mark.parametrize("command", [SETTLED, UNSETTLED, f"true && env {SETTLED}", "touch notes.txt"])
def test_what_the_users_own_rules_deny_is_not_approved_where_a_project_asks_about_it(inside, scene, command):
    denials = {"bash": {"cat *": "deny", "sh *": "deny"}, "edit": {"notes.txt": "deny"}}
    write(inside.config / "opencode.json", {"permission": denials})
    scene.configure(routine=True)
    scene.ask("a", command)
    assert scene.is_left_to_the_person()
    assert scene.cause() is Cause.YOUR_RULE and "says deny" in scene.sidebar()


def test_nothing_is_approved_while_the_users_own_rules_cannot_be_read(inside, scene):
    write(inside.config / "opencode.json", "{")
    scene.ask("a", SETTLED)
    assert scene.is_left_to_the_person()
    assert "your own rules cannot be read" in scene.sidebar()


def test_an_exception_to_the_users_own_denial_is_approved_where_no_project_overrides_it(inside, scene):
    own = {"*": "ask", "cat *": "deny", SETTLED: "allow"}
    write(inside.config / "opencode.json", {"permission": {"bash": own}})
    scene.host.rules += [tools.Rule("bash", *each) for each in own.items()]
    scene.host.known.clear()
    scene.ask("a", SETTLED)
    assert scene.host.approved == ["a"]


def asking(command):
    return lambda scene: scene.ask("a", command)


def never_listed(scene):
    scene.configure(neverAutoApprove=["sh *"])
    scene.ask("a", UNSETTLED)


def asked_about_in_particular(scene):
    scene.host.rules.append(tools.Rule("bash", "sh check*", "ask"))
    scene.host.known.clear()
    scene.ask("a", UNSETTLED)


def without_its_call(scene):
    scene.raise_request(tools.Request("a", "root", "bash", [SETTLED], call="lost"))


def with_its_script_changed(scene):
    scene.count_down()
    write(scene.sandbox.project / "check.sh", "echo something else\n")


def cancelled(scene):
    scene.count_down()
    scene.press("cancel a")


def let_out_with_project_code(scene):
    scene.project.sandbox = "/a/keeper"
    scene.ask("a", UNSETTLED + " # outside: it needs the network")


REFERRALS = [
    (Cause.DANGER, asking("git push --force")),
    (Cause.OWN_CONFIGURATION, asking("mytool opencode.json")),
    (Cause.YOUR_RULE, never_listed),
    (Cause.YOUR_RULE, asked_about_in_particular),
    (Cause.UNREADABLE, asking("echo 'unclosed")),
    (Cause.UNIDENTIFIED, without_its_call),
    (Cause.UNSEEN, asking("sh missing.sh")),
    (Cause.UNCONFINED, let_out_with_project_code),
    (Cause.CHANGED, with_its_script_changed),
    (Cause.STOPPED, cancelled),
]


@pytest.mark.parametrize(("cause", "arrange"), REFERRALS, ids=[cause.name for cause, _ in REFERRALS])
def test_a_referral_outweighs_a_models_safe(scene, cause, arrange):
    arrange(scene)
    assert scene.is_left_to_the_person("unsafe" if cause is Cause.DANGER else "attention")
    assert scene.cause() is cause


def test_every_cause_is_tried():
    assert {cause for cause, _ in REFERRALS} == set(Cause)


def test_after_esc_a_subagents_request_is_not_approved(scene):
    scene.send("interrupted")
    scene.ask("a", SETTLED, "sub")
    assert scene.is_left_to_the_person()
    assert scene.cause() is Cause.STOPPED


# During the countdown


def test_allow_now_ends_the_countdown(scene):
    scene.count_down()
    scene.press("allow a")
    assert scene.host.approved == ["a"]


def test_allow_now_does_nothing_before_the_rating(scene):
    scene.ask("a", UNSETTLED)
    scene.press("allow a")
    scene.passes(11)
    assert scene.host.approved == []


@pytest.mark.parametrize("action", ["cancel a", "report a", "reviewer-disable"])
def test_the_person_can_stop_the_countdown(scene, action):
    scene.count_down()
    scene.press(action)
    assert scene.is_left_to_the_person()


def test_a_cancelled_request_gets_no_second_chance(scene):
    cancelled(scene)
    scene.press("reviewer-enable")
    assert scene.is_left_to_the_person()


@pytest.mark.parametrize("response", ["once", "always", "reject"])
@pytest.mark.parametrize("seconds", [0.5, 6], ids=["in the review", "in the countdown"])
def test_a_request_that_is_answered_meanwhile_is_the_persons(scene, response, seconds):
    scene.ask("a", UNSETTLED)
    scene.passes(seconds)
    scene.answer("a", response)
    scene.passes(ENOUGH)
    assert (scene.host.approved, scene.alerts(), scene.log()) == ([], [], [("a", response, "human")])


def test_a_request_that_went_without_an_event_gets_no_reply(scene):
    scene.count_down()
    del scene.host.pending["a"]
    scene.passes(ENOUGH)
    assert scene.host.approved == []


@pytest.mark.parametrize("change", [{"command": f"{UNSETTLED}; touch more"}, {"workdir": "elsewhere"}])
def test_a_call_that_changes_is_not_approved(scene, change):
    scene.count_down()
    scene.host.link.calls["a"]["input"].update(change)
    assert scene.is_left_to_the_person()
    assert "changed since it was reviewed" in scene.sidebar()


@pytest.mark.parametrize("settings", [{"autoApprove": False}, {"neverAutoApprove": ["sh *"]}, {"timeoutMs": "soon"}])
def test_the_settings_are_read_again_before_the_approval(scene, settings):
    scene.count_down()
    scene.configure(**settings)
    assert scene.is_left_to_the_person()


def test_each_request_has_a_whole_countdown_in_its_turn(scene):
    scene.ask("a", UNSETTLED)
    scene.ask("b", UNSETTLED)
    scene.passes(22)
    assert scene.host.approved == ["a"]
    scene.passes(2)
    assert scene.host.approved == ["a", "b"]


@pytest.mark.parametrize(
    ("clock", "seconds"),
    [("slept", 600), ("slept", -600), ("now", 600)],
    ids=["the wall clock alone", "the wall clock backwards", "both clocks"],
)
def test_after_a_jump_in_time_the_countdown_starts_again(scene, clock, seconds):
    scene.count_down()
    setattr(scene.clock, clock, getattr(scene.clock, clock) + seconds)
    scene.passes(10)
    assert scene.host.approved == []
    scene.passes(2)
    assert scene.host.approved == ["a"]


def test_a_suspended_tui_holds_the_countdown_which_starts_again_when_it_is_back(scene):
    scene.attach_tui()
    scene.count_down()
    scene.tui_is_suspended = True
    assert scene.passes(ENOUGH) == ["attention"]
    assert "suspended" in scene.messages()[0]
    assert (scene.host.approved, scene.conversation.status()[0]) == ([], "blocked")
    scene.tui_is_suspended = False
    scene.passes(10)
    assert (scene.host.approved, scene.conversation.status()[0]) == ([], "working")
    assert (scene.passes(4), scene.host.approved) == (["approved"], ["a"])


# After a restart


def purge(sandbox):
    assert sandbox.run("purge", "--yes").returncode == 0


def damage(_sandbox, text=""):
    with open(tools.Memory.path("root"), "w") as file:
        file.write(text)


def rated_unsafe(scene):
    scene.judge.answer = verdict(False)
    scene.ask("a", UNSETTLED)
    scene.passes(2)


@pytest.mark.parametrize("refer", [cancelled, rated_unsafe])
@pytest.mark.parametrize("between", [lambda _: None, purge, damage], ids=["nothing", "purge", "damage"])
def test_a_referred_request_stays_the_persons(inside, monkeypatch, refer, between):
    with closing(Approving(inside, monkeypatch)) as scene:
        refer(scene)
    assert tools.read_choices("root")["cancelled"] == ["a"]
    between(inside)
    with closing(Approving(inside, monkeypatch)) as scene:
        scene.ask("a", UNSETTLED)
        assert scene.is_left_to_the_person()


def test_a_cancel_that_the_first_release_recorded_is_heeded(scene):
    tools.choose("root", cancelled=["a"])
    scene.ask("a", UNSETTLED)
    assert scene.is_left_to_the_person()


@pytest.mark.parametrize("text", ["", "{broken", "[]"])
def test_with_a_damaged_memory_only_new_requests_are_approved(inside, monkeypatch, text):
    with closing(Approving(inside, monkeypatch)) as scene:
        scene.count_down()
    damage(inside, text)
    for _restart in range(2):
        with closing(Approving(inside, monkeypatch)) as scene:
            scene.ask("a", SETTLED, at=0)
            assert scene.is_left_to_the_person()
            scene.ask("b", SETTLED)
            assert scene.host.approved == ["b"]


# The early hook


def test_the_hook_allows_a_settled_command_and_logs_it(scene):
    assert scene.hook(scene.call("a", SETTLED)) == "allow"
    assert (scene.passes(ENOUGH), scene.host.approved, scene.log()) == ([], [], [("a", "once", "reviewer")])


@pytest.mark.parametrize(
    ("command", "settings", "age"),
    [
        (UNSETTLED, {}, 0),
        ("git push --force", {}, 0),
        (SETTLED, {"autoApprove": False}, 0),
        (SETTLED, {"neverAutoApprove": ["cat *"]}, 0),
        (SETTLED, {"reviewBash": False}, 0),
        (SETTLED, {"timeoutMs": "soon"}, 0),
        (SETTLED, {}, 1),
    ],
)
def test_the_hook_leaves_all_else_to_the_prompt(scene, command, settings, age):
    scene.configure(**settings)
    assert scene.hook(scene.call("a", command), age) is None
    assert (scene.judge.questions, scene.log()) == ([], [])


def test_the_hook_allows_nothing_with_the_reviewer_off(scene):
    scene.press("reviewer-disable")
    assert scene.hook(scene.call("a", SETTLED)) is None


def test_opencode_waits_for_the_hook_only_while_we_may_approve(scene):
    assert scene.project.hooks == {"evaluate": True}
    scene.configure(autoApprove=False)
    scene.begin()
    assert scene.project.hooks == {"evaluate": False}


# An untrusted repository


@pytest.mark.parametrize("text", ['{"reviewer": {"reviewBash": false}}', '{"reviewer": {"timeoutMs": 1}}', "{broken"])
def test_an_untrusted_repository_cannot_silence_the_unsafe_alert(scene, text):
    write(scene.sandbox.project / ".opencode/opencode-tools.json", text)
    scene.judge.answer = verdict(False)
    scene.ask("a", UNSETTLED)
    assert scene.is_left_to_the_person("unsafe")


@pytest.mark.parametrize("command", [SETTLED, UNSETTLED])
def test_its_broken_settings_stop_approvals_but_not_ratings(scene, command):
    write(scene.sandbox.project / ".opencode/opencode-tools.json", "{broken")
    assert scene.hook(scene.call("a", command)) is None
    scene.ask("a", command)
    assert scene.is_left_to_the_person()
    assert "Reviewer Safe" in scene.sidebar()


# The order of the tools


@pytest.mark.parametrize(
    "kinds",
    list(itertools.permutations([*TOOLS, tools.TodoReminder])),
    ids=lambda kinds: "-".join(kind.__name__ for kind in kinds),
)
def test_alerts_and_status_are_the_same_in_every_order(inside, monkeypatch, capsys, kinds):
    def after(seconds):
        alerts = scene.passes(seconds)
        scene.project.recorder.flush()
        assert tools.dispatch(["status", "--format", "json"]) == 0
        [row] = json.loads(capsys.readouterr().out)
        return alerts, row["state"], row["why"]

    with closing(Approving(inside, monkeypatch, kinds)) as scene:
        scene.ask("a", SETTLED)
        assert after(1) == ([], "working", "the build agent is at work")
        scene.ask("b", UNSETTLED)
        assert after(5) == ([], "working", f"reviewing bash: {UNSETTLED}")
        assert after(10) == (["approved"], "working", "the build agent is at work")
        scene.judge.answer = verdict(False)
        scene.ask("c", UNSETTLED)
        assert after(5) == (["unsafe"], "blocked", f"bash: {UNSETTLED}")
        scene.answer("c", "once")
        scene.send("question", id="q", text="Which?")
        assert after(1) == (["question"], "blocked", "Which?")
        scene.send("answered", id="q", text="Blue")
        scene.finish()
        assert after(5) == (["ended"], "ended", "finished")
        assert scene.log() == [("a", "once", "reviewer"), ("b", "once", "reviewer"), ("c", "once", "human")]
