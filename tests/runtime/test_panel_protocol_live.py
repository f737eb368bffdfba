"""What the panel says to Python, and how it bears what it should never be told. The test plays Python's part."""

import socket
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest
from conftest import need
from harness import until
from harness.model import ScriptedModel
from harness.puppet import Puppet
from harness.sandbox import Sandbox
from harness.server import Server
from harness.terminal import Terminal

WELCOME = {"commands": {}, "variables": ["TERM"], "forms": []}
# Put into the installed panel, this stands for a host whose interface has changed.
BREAK_HOST = """
  const { color } = host
  host.color = (tone) => (tone === "warning" ? host.lostColor() : color(tone))
  const { send: deliver } = host
  let resets = 2
  const reset = Object.assign(new Error("closed"), { code: "ECONNRESET" })
  host.send = (text) => (text.includes('"ping":-3') && resets-- > 0 ? Promise.reject(reset) : deliver(text))
  host.select = async () => host.lostRouter()
  queueMicrotask(() =>
    host.renderer.keyInput.prependListener("keypress", (key) => {
      if (key.ctrl && key.name === "t") key.stopPropagation = undefined
    }),
  )
"""


class Scene(NamedTuple):
    terminal: Terminal
    puppet: Puppet
    session: str

    def view(self, *sidebar, **more):
        self.puppet.tell(view={"session": self.session, "sidebar": sidebar, "strip": [], "keys": {}, **more})

    def still_draws(self, text):
        self.view([[text, "text"]])
        self.terminal.shows(text)


@contextmanager
def opened(root, major, service=False):
    """A TUI that shows a conversation. It is a job of an interactive shell, so that it can be suspended."""
    need("tmux")
    with ExitStack() as stack:
        model, sandbox = stack.enter_context(closing(ScriptedModel())), Sandbox(root, major)
        sandbox.configure_opencode(model)
        sandbox.run("install")
        panel, opening = sandbox.config / "plugins/opencode-tools/tui.tsx", "function createLink(host) {"
        panel.write_text(panel.read_text().replace(opening, opening + BREAK_HOST))
        puppet = Puppet(sandbox)
        if service:
            stack.enter_context(closing(Server(sandbox, service=True)))
        terminal = stack.enter_context(closing(Terminal(sandbox, ["bash", "--norc", "-i"])))
        terminal.press("opencode --standalone" if major == 2 and not service else "opencode", "Enter")
        terminal.shows("Build · agent", 60)
        terminal.enter(model.script("Ready."))
        terminal.shows("Ready.")
        puppet.tell(welcome=WELCOME)
        yield Scene(terminal, puppet, puppet.hears("looking", "ses_")["session"])


@pytest.fixture(scope="module")
def scene(major, tmp_path_factory):
    with opened(tmp_path_factory.mktemp("protocol"), major) as scene:
        yield scene


def is_stopped(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def test_it_names_its_process_and_answers_a_ping_meant_for_it(scene):
    looking = scene.puppet.hears("looking")
    assert looking["machine"] == socket.gethostname()
    assert Path(f"/proc/{looking['pid']}/exe").resolve().name == "opencode"
    scene.puppet.tell(viewer="another", ping=-1)
    scene.puppet.tell(viewer=looking["viewer"], ping=-2)
    scene.puppet.ping()
    assert [each["ping"] for each in scene.puppet.heard("pong") if each["ping"] < 0] == [-2]


def test_a_message_is_sent_again_when_its_connection_is_closed(scene):
    scene.puppet.tell(ping=-3)
    until(lambda: -3 in [each["ping"] for each in scene.puppet.heard("pong")])


@pytest.mark.parametrize(
    ("part", "value"),
    [
        ("ping", "1"),
        ("welcome", {"commands": None}),
        ("view", {"sidebar": [[None]], "strip": [], "keys": {}}),
        ("toast", {"title": "t", "message": {"not": "text"}}),
        ("write", 7),
        ("select", {}),
        ("dialog", None),
    ],
)
def test_a_malformed_part_is_a_fault(scene, part, value):
    scene.puppet.tell(**{part: value})
    scene.puppet.hears("fault", f"{part}: malformed")
    scene.still_draws(f"After a bad {part}.")


def test_broken_json_is_a_fault_that_is_told_once(scene):
    for _ in range(3):
        scene.puppet.tell_raw('{"to":"panel",')
    scene.puppet.ping()
    assert len([each for each in scene.puppet.heard("fault") if each["text"].startswith("message: JSON")]) == 1


def test_an_unknown_tone_is_drawn_plainly(scene):
    scene.view([["In no known tone.", "mauve"]])
    scene.terminal.shows("In no known tone.")
    scene.puppet.hears("fault", "mauve")
    scene.puppet.tell(toast={"title": "Odd", "message": "A mauve toast.", "variant": "mauve"})
    scene.terminal.shows("A mauve toast.")


def test_a_failed_drawing_says_so_and_the_next_view_is_drawn(scene):
    scene.view([["Never drawn.", "warning"]])
    scene.puppet.hears("fault", "drawing the sidebar: host.lostColor")
    scene.terminal.shows("failed: see faults.log")
    scene.still_draws("Drawn again.")
    assert "faults.log" not in scene.terminal.screen()


def test_a_failed_host_call_spoils_no_other_part(scene):
    scene.puppet.tell(select=scene.session, dialog={"title": "Still opened", "lines": [], "keys": {}})
    scene.puppet.hears("fault", "select: host.lostRouter")
    scene.terminal.shows("Still opened")
    scene.terminal.press("Escape")
    scene.terminal.hides("Still opened")


def test_a_failure_at_a_key_is_a_fault(scene):
    scene.view(keys={"ctrl+t": "pressed"})
    scene.puppet.ping()
    scene.terminal.press("C-t")
    scene.puppet.hears("fault", "key: key.stopPropagation")
    scene.still_draws("After a key.")


@pytest.mark.parametrize(
    ("major", "service"),
    [(1, False), (2, False), (2, True)],
    ids=["1.x", "2.x standalone", "2.x with its service"],
    indirect=["major"],
)
@pytest.mark.host
def test_ctrl_z_silences_the_panel_until_fg_and_it_says_goodbye_at_exit(major, tmp_path, service):
    """On 1.x the server is the TUI's own process, and Python stops with it. On 2.x both go on."""
    with opened(tmp_path, major, service) as (terminal, puppet, _):
        tui, python = puppet.hears("looking")["pid"], puppet.starts()[-1]["pid"]
        server = parent_of(python)
        written = terminal.record()
        terminal.press("C-z")
        terminal.shows("Stopped")
        until(lambda: [is_stopped(pid) for pid in (tui, server, python)] == [True, major == 1, major == 1])
        assert (server == tui) == (major == 1)
        puppet.tell(ping=1, write="\x1b]9;While away\x1b\\")
        assert not puppet.heard("pong")
        terminal.press("fg", "Enter")
        puppet.hears("pong")
        until(lambda: b"\x1b]9;While away" in written(), what=lambda: puppet.heard("fault"))
        terminal.shows("Ready.")
        terminal.enter("/exit")
        puppet.hears("goodbye")
        assert not puppet.heard("fault")
