"""Delivering one alert, with stand-ins for each system's helper programs."""

import asyncio
import json
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from conftest import need
from harness import CLI, until
from harness.programs import HANG, is_alive, stand_in
from harness.sandbox import write
from harness.terminal import Terminal

import opencode_tools as tools

DESKTOP = {"DISPLAY": "stand-in"}
AWKWARD = '"; $(echo hi) <b>&amp; \\n'
SHOWN, FAIL = "print(7)", "sys.exit(1)"


@pytest.fixture(autouse=True)
def only_stand_ins(inside, monkeypatch):
    inside.env["PATH"] = str(inside.bin)
    monkeypatch.setenv("PATH", str(inside.bin))


@pytest.fixture
def terminal():
    return []


@pytest.fixture
def deliver(inside, terminal):
    def run(variables=DESKTOP, kind="unsafe", detail="Why.", **settings):
        inside.configure(**{"notify": True, **settings})
        desktop = tools.Desktop(variables, lambda text: terminal.append(text) or True)
        alert = tools.Alert.about(kind, "Name", detail, "/project", "ses_1")
        return asyncio.run(desktop.deliver(alert, tools.load_settings(".")))

    return run


def test_an_alert_has_the_conversations_name_and_neither_secrets_nor_escapes():
    secret = "ghp_" + "a1B2" * 9
    alert = tools.Alert.about("unsafe", f"Fix\n{secret}", f"\x1b[2J {secret} " + "x" * 999, "/p", again=True)
    assert alert.title.startswith("Opencode (Fix ")
    assert alert.message.startswith("Unsafe permission needs human approval (Reminder)\n\\x1b[2J ")
    assert secret not in alert.title + alert.message
    assert len(alert.message) < 300
    assert tools.Alert.about("ended", "", "", "/p")[1:3] == ("Opencode", "Session ended")


def test_each_type_has_its_own_text_icon_and_sound(inside, deliver):
    banners, sounds = stand_in(inside, "notify-send", SHOWN), stand_in(inside, "paplay")
    for kind in tools.ALERT_TYPES:
        assert deliver(kind=kind) == {"banner": "notify-send", "sound": "paplay"}
    icons = [word[7:] for call in banners() for word in call["arguments"] if word.startswith("--icon=")]
    assert len({ElementTree.tostring(ElementTree.parse(icon).getroot()) for icon in icons}) == 6
    assert len({call["arguments"][-1] for call in banners()}) == 6
    assert [Path(call["arguments"][0]).stem for call in sounds()] == list(tools.ALERT_TYPES)


@pytest.mark.parametrize(
    ("settings", "channels"),
    [
        ({}, "banner sound command"),
        ({"notifySound": False}, "banner command"),
        ({"notifyVolume": 0}, "banner command"),
        ({"notifications": {"unsafe": {"banner": False}}}, "sound command"),
        ({"notifications": {"unsafe": {"sound": False}}}, "banner command"),
        ({"notifications": {"unsafe": {"banner": False, "sound": False}}}, ""),
        ({"notifications": {"ended": {"banner": False, "sound": False}}}, "banner sound command"),
    ],
)
def test_each_channel_has_its_switch(deliver, settings, channels):
    assert list(deliver(notifyCommand=["/bin/true"], **settings)) == channels.split()


def test_an_old_notify_send_gets_only_the_flags_that_it_knows(inside, deliver):
    calls = stand_in(inside, "notify-send", "sys.exit('--print-id' in sys.argv)")
    assert deliver()["banner"] == "notify-send"
    assert len(calls()) == 2


def test_a_player_that_fails_gives_way_to_the_next_and_then_the_bell(inside, deliver, terminal):
    stand_in(inside, "paplay", FAIL)
    stand_in(inside, "pw-play")
    assert deliver()["sound"] == "pw-play"
    stand_in(inside, "pw-play", FAIL)
    assert deliver()["sound"] == "bell"
    assert terminal[-1] == "\a"


def test_macos_gets_the_text_as_arguments_and_never_as_script(inside, deliver, monkeypatch):
    calls = stand_in(inside, "osascript")
    stand_in(inside, "afplay")
    monkeypatch.setattr(sys, "platform", "darwin")
    assert deliver({}, detail=AWKWARD) == {"banner": "osascript", "sound": "afplay"}
    *script, title, message = calls()[0]["arguments"]
    assert (title, message.splitlines()[1]) == ("Opencode (Name)", AWKWARD)
    assert "echo" not in " ".join(script)
    assert script[:2] == ["-e", "on run argv"]  # AppleScript reserves many plainer names, such as `words`
    assert "display notification (item 2 of argv) with title (item 1 of argv)" in script


def test_wsl_gets_the_text_in_variables(inside, deliver):
    calls = stand_in(inside, "powershell.exe")
    assert set(deliver({"WSL_DISTRO_NAME": "Debian"}, detail=AWKWARD).values()) == {"powershell.exe"}
    shared = {call["env"]["WSLENV"]: call["env"] for call in calls()}
    assert shared["ALERT_TITLE:ALERT_MESSAGE"]["ALERT_MESSAGE"].endswith(AWKWARD)
    assert shared["ALERT_SOUND/p"]["ALERT_SOUND"].endswith("unsafe.wav")
    assert "echo" not in json.dumps([call["arguments"] for call in calls()])


def test_over_ssh_the_terminal_gets_its_escape_and_then_the_bell(inside, deliver, terminal):
    helpers = stand_in(inside, "notify-send", SHOWN), stand_in(inside, "paplay")
    assert deliver({**DESKTOP, "SSH_TTY": "/dev/pts/1"}) == {"banner": "terminal", "sound": "bell"}
    assert terminal == ["\x1b]9;Opencode (Name): Unsafe permission needs human approval: Why.\x1b\\", "\a"]
    assert not any(calls() for calls in helpers)


@pytest.mark.parametrize(("variables", "body"), [({}, SHOWN), (DESKTOP, FAIL)], ids=["no desktop", "no daemon"])
def test_with_no_desktop_the_terminal_is_used(inside, deliver, variables, body):
    stand_in(inside, "notify-send", body)
    assert deliver(variables)["banner"] == "terminal"


def test_a_helper_in_the_current_folder_is_never_run(inside, deliver, monkeypatch):
    stand_in(inside, "notify-send", SHOWN)
    monkeypatch.chdir(inside.bin)
    assert deliver({**DESKTOP, "PATH": ".:"})["banner"] == "terminal"


@pytest.mark.parametrize(
    ("variables", "escape"),
    [
        ({"TERM": "xterm"}, "\x1b]9;T,: a,\\x07: b\x1b\\"),
        ({"TERM": "foot"}, "\x1b]777;notify;T,;a,\\x07: b\x1b\\"),
        ({"KITTY_WINDOW_ID": "1"}, "\x1b]99;;T,: a,\\x07: b\x1b\\"),
        ({"TMUX": "yes"}, "\x1bPtmux;\x1b\x1b]9;T,: a,\\x07: b\x1b\x1b\\\x1b\\"),
    ],
)
def test_each_terminal_gets_its_own_escape_which_the_text_cannot_end(variables, escape):
    assert tools.terminal_escape(tools.Alert("ended", "T;", "a;\a\nb", "/p"), variables) == escape


def test_notify_command_reads_the_event_as_json_in_the_home_folder(inside, deliver):
    calls = stand_in(inside, "pager", "open('event', 'w').write(sys.stdin.read())")
    assert deliver(notifyCommand=["pager", "$HOME; x"])["command"] == "pager"
    assert calls()[0]["arguments"] == ["$HOME; x"]
    assert json.loads((inside.home / "event").read_text()) == {
        "type": "unsafe",
        "title": "Opencode (Name)",
        "message": "Unsafe permission needs human approval\nWhy.",
        "project": "/project",
        "session": "ses_1",
    }


@pytest.mark.slow
def test_hanging_helpers_are_ended_and_cost_only_their_own_channel(inside, deliver, monkeypatch):
    monkeypatch.setattr(tools, "HELPER_SECONDS", 2)
    helpers = [stand_in(inside, name, HANG) for name in ("notify-send", "paplay", "pager")]
    assert deliver(notifyCommand=["pager"]) == {"banner": "terminal", "sound": "bell", "command": ""}
    assert not [call for calls in helpers for call in calls() if is_alive(call["pid"])]


def test_a_click_activates_the_gnome_terminal_tab(inside):
    calls = stand_in(inside, "gdbus")
    asyncio.run(tools.Desktop({"GNOME_TERMINAL_SCREEN": "/org/gnome/Terminal/screen/ab_cd"}).focus())
    assert calls()[0]["arguments"][-4:] == ["org.gnome.Shell.SearchProvider2.ActivateResult", '"ab-cd"', "[]", "0"]


def test_notify_test_tries_each_type_and_names_the_back_end(inside):
    stand_in(inside, "notify-send", SHOWN)
    stand_in(inside, "pw-play")
    inside.configure(notify=True, notifications={"error": {"banner": False, "sound": False}})
    lines = [line.split() for line in inside.run("notify", "test", env=DESKTOP).stdout.splitlines()]
    assert [line[0] for line in lines] == list(tools.ALERT_TYPES)
    assert (lines[0][1:], lines[4][1:]) == (["banner:", "notify-send", "sound:", "pw-play"], ["switched", "off"])
    only = inside.json("notify", "test", "ended", env=DESKTOP)
    assert only == [{"type": "ended", "banner": "notify-send", "sound": "pw-play"}]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"notify": False}, "notify is false in ~/.config"),
        ({"notify": True, "notifyVolume": 3}, "notifyVolume must be a number from 0 to 1"),
        ({"notify": True, "notifySound": False, "notifyCommand": ["absent"]}, "notifyCommand was not found"),
    ],
)
def test_notify_test_fails_with_the_cause(inside, settings, cause):
    stand_in(inside, "notify-send", SHOWN)
    inside.configure(**settings)
    done = inside.run("notify", "test", "ended", env=DESKTOP)
    assert done.returncode == 1
    assert cause in done.stderr


def test_a_real_tmux_pane_gets_the_wrapped_escape_and_the_bell(inside):
    need("tmux")
    inside.configure(notify=True)
    raw = write(inside.root / "raw", "")
    pane = Terminal(inside, ["/bin/sh", "-c", 'read go; "$@"; read done', "sh", *CLI, "notify", "test", "ended"])
    try:
        pane.run("pipe-pane", f"/bin/cat > '{raw}'")
        pane.press("Enter")
        pane.shows("banner: terminal  sound: bell")
        assert until(lambda: b"Session ended: This is a test.\x1b\x1b\\\x1b\\\a" in raw.read_bytes())
    finally:
        pane.close()
