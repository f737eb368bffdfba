"""Banners and sounds against a real notification daemon and a real sound server, both private to these tests."""

import json
import os
import signal
import tempfile
from array import array
from contextlib import closing

import pytest
from conftest import need
from harness import CACHED_CLI, ROOT, until
from harness.audio import levels, mp3
from harness.live import ASKING
from harness.model import shell, verdict
from harness.programs import Running
from harness.sandbox import Sandbox, write
from harness.terminal import Terminal

pytestmark = pytest.mark.slow
SESSION_VARIABLES = ("DISPLAY", "XAUTHORITY", "DBUS_SESSION_BUS_ADDRESS")
DUNSTRC = "[global]\nmarkup = full\nstack_duplicates = false\nhistory_length = 99\n[urgency_normal]\ntimeout = 0\n"


class Dunst:
    def __init__(self, sandbox):
        self.sandbox = sandbox
        script = f'printenv {" ".join(SESSION_VARIABLES)} > ../session; exec dunst -print -config "$0"'
        command = ["xvfb-run", "-a", "dbus-run-session", "sh", "-c", script, write(sandbox.root / "dunstrc", DUNSTRC)]
        self.running = Running(sandbox, command)
        session = sandbox.root / "session"
        until(lambda: session.exists() and session.read_text().count("\n") == 3, what=self.running.output)
        self.env = dict(zip(SESSION_VARIABLES, session.read_text().splitlines()))
        self.run("gdbus", "wait", "--session", "--timeout", "30", "org.freedesktop.Notifications")

    def run(self, *command):
        done = self.sandbox.run(cli=command, env=self.env)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def displayed(self):
        return int(self.run("dunstctl", "count", "displayed"))

    def take(self):
        """Close what is displayed, and return it, oldest first."""
        before = len(self.history())
        self.run("dunstctl", "close-all")
        return sorted(self.history(), key=lambda each: each["id"])[before:]

    def history(self):
        entries = json.loads(self.run("dunstctl", "history"))["data"][0]
        return [{key: value["data"] for key, value in entry.items()} for entry in entries]

    def close(self):
        os.killpg(self.running.process.pid, signal.SIGTERM)  # so that Xvfb removes its lock
        self.running.process.wait()


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    need("xvfb-run", "dbus-run-session", "dunst", "dunstctl", "notify-send", "gdbus")
    with closing(Dunst(Sandbox(tmp_path_factory.mktemp("desktop")))) as dunst:
        yield dunst


@pytest.fixture
def dunst(daemon):
    daemon.take()
    return daemon


@pytest.fixture
def speakers(sandbox):
    """A null sink. Returns a function that gives the peak of what it has been sent."""
    need("pulseaudio", "paplay", "parec")
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        sandbox.env.update(PULSE_SERVER=f"unix:{folder}/socket", XDG_RUNTIME_DIR=folder)
        modules = ["-L", "module-null-sink norewinds=1", "-L", f"module-native-protocol-unix socket={folder}/socket"]
        flags = ["-n", "--exit-idle-time=-1", "--realtime=no", "--high-priority=no", "--log-level=info"]
        with closing(Running(sandbox, ["pulseaudio", *flags, *modules]).says("Daemon startup complete")) as server:
            record = ["parec", "--device=null.monitor", "--format=s16le", "--channels=1", "--latency-msec=20"]
            with closing(Running(sandbox, record)) as recorder:
                server.says("Created output")

                def peak():
                    heard = recorder.log.read_bytes()
                    return max(map(abs, array("h", heard[: len(heard) // 2 * 2])), default=0) / 32768

                yield peak


@pytest.fixture
def tui(tmp_path, major, model, dunst):
    """Opens the real TUI through `start`, on the desktop, with the prompt of this script."""
    need("tmux")
    sandbox, opened = Sandbox(tmp_path, major), []
    sandbox.env.update(dunst.env, LC_ALL="C")
    sandbox.configure_opencode(model, permission=ASKING)

    def open_tui(*steps, **settings):
        sandbox.configure(notify=True, notifySound=False, **settings)
        opened.append(Terminal(sandbox, [*CACHED_CLI, "start"]))
        opened[0].shows("Build · agent", 90)
        opened[0].enter(model.script(*steps))
        return opened[0]

    yield open_tui
    for terminal in opened:
        terminal.close()


def peak_of(path):
    return 10 ** (levels(path)[1] / 20)


def test_each_type_shows_a_banner_with_its_icon(sandbox, dunst):
    sandbox.configure(notify=True, notifySound=False)
    results = sandbox.json("notify", "test", env=dunst.env)
    assert {each["banner"] for each in results} == {"notify-send"}
    banners = dunst.take()
    assert {(each["appname"], each["summary"]) for each in banners} == {("Opencode", "Opencode (Test)")}
    assert [each["icon_path"].rpartition("icon-")[2] for each in banners] == [each["type"] + ".svg" for each in results]
    assert banners[-1]["body"] == "Session ended\nThis is a test."


def test_our_sound_reaches_the_sink_at_the_chosen_volume(sandbox, speakers):
    sandbox.configure(notify=True, notifyVolume=0.25, notifications={"ended": {"banner": False}})
    full = peak_of(ROOT / "sounds" / "ended.wav")
    assert speakers() == 0
    assert sandbox.json("notify", "test", "ended") == [{"type": "ended", "sound": "paplay"}]
    until(lambda: speakers() == pytest.approx(full / 4, rel=0.15), what=speakers)


def test_an_mp3_reaches_the_sink(sandbox, speakers):
    need("mpg123")
    write(sandbox.config / "sounds" / "ended.mp3", mp3())
    sandbox.configure(notify=True, notificationSoundDirectory="sounds", notifications={"ended": {"banner": False}})
    done = sandbox.run("notify", "test", "ended")
    assert (done.stdout.split(), done.stderr) == (["ended", "sound:", "paplay"], "")
    (decoded,) = (sandbox.home / ".cache" / "opencode-tools").glob("sound-*.wav")
    until(lambda: speakers() == pytest.approx(peak_of(decoded), rel=0.05), what=speakers)


@pytest.mark.only_on(2)
def test_an_unsafe_banner_keeps_markup_as_text_is_replaced_by_reminders_and_approves_nothing(tui, model, dunst):
    model.answers["small"] = verdict(False, "Läuft `<a href='x'>a</a> &amp; C:\\new`")
    terminal = tui(shell("touch made"), "All over.", staleReminderSeconds=1)
    dunst.running.says("(Reminder)", dunst.running.output().count("(Reminder)") + 4)
    assert dunst.displayed() == 1
    pane = terminal.run("display-message", "-p", "#{pane_id}")
    terminal.run("new-window")
    assert terminal.run("display-message", "-p", "#{pane_id}") != pane

    def clicked():  # a click is lost when it meets the moment of a replacement
        dunst.sandbox.run(cli=["dunstctl", "action"], env=dunst.env)
        return terminal.run("display-message", "-p", "#{pane_id}") == pane

    until(clicked)
    until(dunst.displayed)
    assert dunst.take()[-1]["body"].splitlines() == [
        "Unsafe permission needs human approval (Reminder)",
        "bash: touch made · Läuft &lt;a href='x'&gt;a&lt;/a&gt; &amp;amp; C:\\new",
    ]
    assert "Allow once" in terminal.screen()
    assert "All over." not in terminal.screen()


def test_a_click_selects_the_conversation(tui, dunst):
    terminal = tui("The very last words.")
    terminal.shows("The very last words.")
    until(dunst.displayed)
    terminal.press("C-x", "n")
    terminal.hides("The very last words.")
    dunst.run("dunstctl", "action")
    terminal.shows("The very last words.")
