"""The panel, in both real TUIs, driven through a terminal."""

import json
import re
import threading

import pytest
from conftest import need
from harness import CACHED_CLI, until
from harness.live import ASKING
from harness.model import Call, Raw, ScriptedModel, in_turn, shell, verdict
from harness.sandbox import Sandbox, write
from harness.terminal import Terminal

REASON = "Creates **one** empty file."
BANNER = re.compile(rb"\x1bPtmux;\x1b\x1b\]9;Opencode[^\x1b]*\x1b\x1b\\\x1b\\")
COMMAND_STRING = re.compile(rb"\x1b\][^\a\x1b]*\a")  # such as a title, whose closing BEL rings no bell


def prompt_on(terminal):
    """The permission prompt, without the sidebar beside it."""
    left = "\n".join(line[:110] for line in terminal.screen().split("\n"))
    return left.partition("Permission required")[2]


class Desk:
    """A person at one TUI, with the default notification settings and no desktop."""

    def __init__(self, root, major):
        need("tmux")
        self.model, self.sandbox = ScriptedModel(), Sandbox(root, major)
        self.sandbox.configure_opencode(self.model, permission=ASKING)
        self.configure()
        self.terminal = Terminal(self.sandbox, [*CACHED_CLI, "start"])
        self.files = (self.sandbox.project / f"file-{number}" for number in range(99))

    def close(self):
        self.terminal.close()
        self.model.close()

    def configure(self, **reviewer):
        self.model.answers["judge"] = verdict(True, REASON)
        usual = {"model": "mock/judge", "autoApprove": True, "autoApproveDelaySeconds": 600}
        write(self.sandbox.config / "opencode-tools.json", {"reviewer": {**usual, **reviewer}})

    def ask(self):
        """Have the agent ask to create a file, and return its path."""
        path = next(self.files)
        self.terminal.enter(self.model.script(shell(f"touch {path.name}"), f"Finished {path.name}."))
        self.terminal.shows("Permission required")
        return path

    def finishes(self, path):
        self.terminal.shows(f"Finished {path.name}.")
        assert path.exists()

    def who_answered(self, path):
        def answers():
            rows = self.sandbox.json("audit", "log")
            return [row["by"] for row in rows if row["by"] and row["patterns"] == [f"touch {path.name}"]]

        return until(answers)[0]

    def tabs(self):
        """The tabs of the statistics, with the colours that show which is chosen, or "" if they are not drawn."""
        found = re.search("Lifetime.*Conversation", self.terminal.screen(colours=True))
        return found[0] if found else ""

    def dismiss(self, title):
        self.terminal.press("Escape")
        self.terminal.hides(title)


@pytest.fixture(scope="module")
def shared_desk(major, tmp_path_factory):
    desk = Desk(tmp_path_factory.mktemp("desk"), major)
    try:
        desk.terminal.shows("Attached. Level: reads, with mock/judge.", 60)
        desk.terminal.shows("Build · agent")
        yield desk
    finally:
        desk.close()


@pytest.fixture
def desk(shared_desk):
    shared_desk.configure()
    shared_desk.terminal.resize(160)
    return shared_desk


def test_a_banner_and_a_bell_reach_the_terminal_and_leave_no_mark_on_the_screen(desk):
    terminal = desk.terminal
    written = terminal.record()
    desk.model.answers["judge"] = verdict(False, REASON)
    path = desk.ask()
    until(lambda: any(b"Creates one empty file." in each for each in BANNER.findall(written())), what="the banner")
    until(lambda: b"\a" in COMMAND_STRING.sub(b"", written()), what="the bell")
    terminal.shows("Reviewer Unsafe")
    assert f"touch {path.name}" in prompt_on(terminal)
    assert "Opencode (" not in terminal.screen()
    terminal.press("Enter")
    desk.finishes(path)


def test_after_the_alert_of_an_approval_the_next_prompt_replaces_the_answered_one(desk):
    """An exception in a listener would cost 2.x the events that follow it, and Enter would answer an unseen request."""
    terminal = desk.terminal
    desk.configure(autoApproveDelaySeconds=1)
    desk.model.answers["judge"] = in_turn(verdict(True), verdict(False))
    terminal.enter(desk.model.script(shell("touch answered"), shell("touch following"), "Made both."))
    until(lambda: "touch following" in prompt_on(terminal), what=terminal.screen)
    assert "touch answered" not in prompt_on(terminal)
    terminal.shows("Reviewer Unsafe")
    terminal.press("Enter")
    terminal.shows("Made both.")


@pytest.mark.parametrize(("width", "by"), [(160, "key"), (80, "mouse")])
def test_it_shows_the_verdict_and_obeys_cancel(desk, width, by):
    terminal = desk.terminal
    terminal.resize(width)
    path = desk.ask()
    terminal.shows("Reviewer Safe")
    terminal.shows("pproving in ")
    if width == 160:
        terminal.shows("Creates one empty file.")
        terminal.shows("10,000 in, 20 out, $0.0101")
    terminal.press("C-n") if by == "key" else terminal.click("[Cancel")
    terminal.shows("Cancelled.")
    assert "Permission required" in terminal.screen()
    assert "pproving in " not in terminal.screen()
    assert not path.exists()
    terminal.press("Enter")
    desk.finishes(path)
    assert desk.who_answered(path) != "reviewer"


def test_a_click_allows_now(desk):
    path = desk.ask()
    desk.terminal.shows("[Allow now")
    desk.terminal.click("[Allow now")
    desk.finishes(path)
    assert desk.who_answered(path) == "reviewer"


def test_hiding_the_sidebar_cancels_nothing_and_a_key_allows_now(desk):
    path = desk.ask()
    desk.terminal.shows("Approving in ")
    desk.terminal.resize(80)
    desk.terminal.shows("Reviewer Safe approving in ")
    desk.terminal.press("C-y")
    desk.finishes(path)
    assert desk.who_answered(path) == "reviewer"


def test_opening_a_native_form_cancels(desk):
    """1.x has a form behind Allow always. 2.x has one only for rejecting a subagent's request."""
    terminal = desk.terminal
    inner = desk.model.script(shell("mkdir by-child"))
    task = Call("task", {"description": "d", "prompt": inner, "subagent_type": "general"})
    terminal.enter(desk.model.script(task, "Parent is finished."))
    terminal.shows("Approving in ")
    terminal.shows("Allow once")
    terminal.press(*["Right"] * desk.sandbox.major, "Enter")
    terminal.shows("Cancelled.")
    terminal.press("Enter")
    terminal.hides("Cancelled.") if desk.sandbox.major == 1 else terminal.shows("Rejected")
    terminal.shows("Parent is finished.")


def test_a_streamed_rating_is_provisional_and_the_text_stays_text(desk):
    rest = threading.Event()

    def stream(handler):
        def piece(text, **more):
            chunk = {"choices": [{"index": 0, "delta": {"content": text}, **more}]}
            handler.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

        handler.send(200, "", "text/event-stream")
        piece('{"safe": false, "desc": "First half \\u001b[2J')
        rest.wait(30)
        piece(' and second half."}', finish_reason="stop")

    desk.configure(stream=True)
    desk.model.answers["judge"] = Raw(stream)
    path = desk.ask()
    desk.terminal.shows("Unsafe (provisional)")
    desk.terminal.shows(r"First half \x1b[2J")
    rest.set()
    desk.terminal.hides("(provisional)")
    desk.terminal.press("Enter")
    desk.finishes(path)


def test_a_long_report_scrolls_and_a_failure_says_why(desk):
    terminal = desk.terminal
    long_report = verdict(False, "\n".join(f"- point {number}." for number in range(60)))
    desk.model.answers["judge"] = in_turn(long_report, "No idea.")
    path = desk.ask()
    terminal.shows("point 0.")
    terminal.press("C-o")
    terminal.shows("Reviewer: Report")
    terminal.press(*["NPage"] * 6)
    terminal.shows("point 59.")
    desk.dismiss("Reviewer: Report")
    terminal.press("Enter")
    desk.finishes(path)
    path = desk.ask()
    terminal.shows("Analysis unavailable")
    terminal.shows("gave no usable answer")
    terminal.press("Enter")
    desk.finishes(path)


def test_history_and_statistics(desk):
    terminal = desk.terminal
    desk.configure(autoApproveDelaySeconds=0)
    for name in ("older", "newer"):
        terminal.enter(desk.model.script(shell(f"touch {name}"), f"Made {name}."))
        terminal.shows(f"Made {name}.")
    calls = len(desk.model.requests)
    terminal.resize(80)
    terminal.enter("/reviewer-history")
    terminal.shows("enter opens")
    terminal.shows("bash: touch older")
    terminal.press("Enter")
    terminal.shows("← Older")
    terminal.hides("bash: touch older")
    terminal.press("Left")
    terminal.shows("bash: touch older")
    terminal.click("Newer →")
    terminal.hides("bash: touch older")
    terminal.shows("bash: touch newer")
    desk.dismiss("Report history")
    terminal.takes_keys()
    terminal.enter("/reviewer-stats")
    terminal.shows("Settled locally")
    lifetime = until(desk.tabs)
    terminal.press("Tab")
    until(lambda: desk.tabs() not in ("", lifetime))  # an answer that came after Escape would open the dialog again
    desk.dismiss("Statistics")
    terminal.takes_keys()
    assert len(desk.model.requests) == calls


def test_switches_cost_no_model_call_and_are_remembered(desk):
    terminal = desk.terminal
    desk.model.requests.clear()
    terminal.enter("/reviewer-disable")
    terminal.shows("The reviewer is off")
    terminal.enter("/todo-disable")
    terminal.shows("The todo reminder is off")
    assert not desk.model.requests
    saved = [json.loads(path.read_text()) for path in (desk.sandbox.state / "choices").iterdir()]
    assert [(each["reviewer"], each["todo"], each["scope"][:4]) for each in saved] == [(False, False, "ses_")]
    path = desk.ask()
    until(lambda: desk.sandbox.json("status")[0]["state"] == "blocked")
    assert not desk.model.calls("judge")
    terminal.press("C-p")
    terminal.shows("Suggested")
    terminal.takes_keys()
    terminal.enter("Reviewer: Enable")
    terminal.shows("Approving in ")
    terminal.press("C-y")
    desk.finishes(path)


def test_the_advisor_is_set_up_from_the_prompt_and_shows_a_card(desk):
    terminal = desk.terminal
    desk.model.requests.clear()
    terminal.enter("/advisor setup mock/advisr")
    terminal.shows("did you mean")
    terminal.enter("/advisor setup mock/advisor")
    terminal.shows("model is now")
    assert not desk.model.requests
    desk.model.answers["advisor"] = in_turn(Call("advise", {"severity": "nit", "note": "A name is misspelt."}), "OK")
    terminal.enter(desk.model.script("Wrote it."))
    terminal.shows("Advisor nit default")
    terminal.enter("/advisor inbox")
    terminal.shows("default, nit (card): A name is misspelt.")
    desk.dismiss("Advisor: inbox")
    terminal.takes_keys()
    terminal.enter("/advisor")
    terminal.shows("The advisor is off")
    assert len(desk.model.calls("agent")) == 1
