"""The level at which we work, in the sidebar of a conversation with no request."""

from contextlib import closing

from harness.scene import Scene

import opencode_tools as tools


def test_the_sidebar_follows_the_level_and_the_switch(inside, monkeypatch):
    with closing(Scene(inside, monkeypatch, [tools.Reviewer])) as scene:
        scene.configure(reviewer={"autoApprove": "rules", "routine": True})
        scene.begin()
        assert scene.sidebar() == "Reviewer Level: routine"
        assert tools.dispatch(["reviewer", "off"]) == 0
        scene.begin()
        assert scene.sidebar() == "Reviewer Level: off"
