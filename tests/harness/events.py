"""Conversations that are made of neutral events alone."""

import opencode_tools as tools
from opencode_tools import Event, Request, SessionInfo

ANSWERED = [Event("prompt", "root", text="Go."), Event("started", "root"), Event("stepped", "root", text="stop")]
ENDED = Event("ended", "root")


def asked(name, session="root", at=1.0, patterns=("ls",)):
    return Event("asked", session, name, request=Request(name, session, "bash", patterns, ["ls *"]), at=at)


def after(*events):
    conversation = tools.Conversation(SessionInfo("root", agent="build"))
    conversation.sessions["child"] = tools.Session(SessionInfo("child", "root"))
    for event in events:
        conversation.apply(event)
    return conversation
