"""One call of `register_tool` is all that a new tool needs."""

from contextlib import closing

import pytest
from harness.scene import Scene

import opencode_tools as tools


class Greeter(tools.Tool):
    """Draws a greeting for each message of the user's."""

    slash_commands = {"greeter-again": "Greeter: Once more"}

    def new_state(self):
        return []

    def greet(self, conversation):
        if self.project.is_on("greeter", conversation):
            self.state(conversation).append("hello" + "!" * self.project.settings["greeter.marks"])

    def on_event(self, conversation, event):
        if event.kind == "prompt":
            self.greet(conversation)

    async def on_control(self, conversation, control, argument, viewer):
        if control in self.slash_commands:
            self.greet(conversation)

    def view(self, conversation):
        return tools.View([[tools.Span(each)] for each in self.state(conversation)])


class RelayedGreeter(tools.Tool):
    pass


@pytest.fixture(autouse=True)
def registered(inside, monkeypatch):
    for table in ("TOOLS", "TOOL_SETTINGS", "OPTIONS", "COMMANDS"):
        monkeypatch.setattr(tools, table, dict(getattr(tools, table)))
    settings = tools.ToolSettings([tools.count_option("greeter.marks", 1, 0, 5, "Exclamation marks.")])
    tools.register_tool("greeter", settings, [Greeter], [RelayedGreeter], switch="greeting")


@pytest.fixture
def scene(registered, inside, monkeypatch):
    with closing(Scene(inside, monkeypatch, tools.listeners_for(tools.Link()))) as made:
        yield made


def test_its_options_have_defaults_are_read_and_are_checked(inside):
    assert tools.load_settings(".")["greeter.marks"] == 1
    inside.configure(greeter={"marks": 3})
    settings = tools.load_settings(".")
    assert (settings["greeter.marks"], settings.errors, list(settings.warnings)) == (3, {}, [])
    inside.configure(greeter={"marks": 9})
    assert list(tools.load_settings(".").errors) == ["greeter"]


def test_its_relay_listeners_run_only_behind_the_relay():
    watching, relayed = (set(tools.listeners_for(link)) for link in (tools.Link(), tools.RelayLink(print)))
    assert watching & {Greeter, RelayedGreeter} == {Greeter}
    assert relayed >= {Greeter, RelayedGreeter}


def test_it_hears_events_and_slash_commands_and_draws_beside_the_others(scene):
    assert scene.sidebar() == "Reviewer Level: advise\n\nhello!"
    scene.press("hello")
    assert any("Greeter: Once more" in each.get("text", "") for each in scene.host.link.sent)
    scene.configure(greeter={"marks": 3})
    scene.press("greeter-again")
    assert scene.sidebar() == "Reviewer Level: advise\n\nhello!\nhello!!!"


def test_its_switches_work_and_are_in_the_help(scene, capsys):
    for state, greetings in (("off", 1), ("on", 2)):
        assert tools.dispatch(["greeter", state]) == 0
        scene.begin()
        assert scene.sidebar().count("hello") == greetings
    assert tools.dispatch(["greeter", "--help"]) == 0
    assert "Switch greeting off" in capsys.readouterr().out
    assert tools.dispatch(["--help"]) == 0
    assert "greeter" in capsys.readouterr().out
