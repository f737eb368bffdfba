"""Replies as an endpoint puts them on the wire, and two callers of the scripted model in this process."""

import asyncio
import json

import pytest

import opencode_tools as tools

from .model import USAGE, Handler, Raw, in_turn

KEY = "plain-words-as-a-key"


def body(content, status=200, kind="application/json", **headers):
    text = content if isinstance(content, str) else json.dumps(content)
    return Raw(lambda handler: handler.send(status, text, kind, headers))


def refusal(status, message, headers=(), **fields):
    return body({"error": {"message": message, **fields}}, status, **dict(headers))


def whole(finish="stop", usage=USAGE, **message):
    return body({"choices": [{"message": message, "finish_reason": finish}], "usage": usage})


def delta(content=None, finish=None, **more):
    return {"choices": [{"delta": {"content": content, **more}, "finish_reason": finish}]}


def events(*chunks):
    return "".join(f"data: {each if isinstance(each, str) else json.dumps(each)}\n\n" for each in chunks)


def stream(*chunks):
    return body(events(*chunks), kind="text/event-stream")


def list_models(monkeypatch, *entries, status=200):
    """Have every scripted model answer /models with these entries, or names. Return the paths that are asked for."""
    listing = json.dumps({"data": [{"id": each} if isinstance(each, str) else each for each in entries]})
    asked = []

    def answer(handler):
        asked.append(handler.path)
        handler.send(status, listing)

    monkeypatch.setattr(Handler, "do_GET", answer, raising=False)
    return asked


class Caller:
    """Calls the model `judge` with nothing remembered of it. The waits between attempts are recorded, not waited."""

    def __init__(self, sandbox, model, monkeypatch):
        self.sandbox, self.model = sandbox, model
        self.previews, self.waits = [], []
        tools.refused_fields.cache_clear()
        tools.LISTED_CONTEXTS.clear()
        monkeypatch.setattr(tools.asyncio, "sleep", self.record)

    async def record(self, seconds):
        self.waits.append(seconds)

    def fails(self, *replies, **options):
        with pytest.raises(tools.Problem) as caught:
            self.ask(*replies, **options)
        return caught.value


class Reviewer(Caller):
    """Asks for a verdict on a command. Keywords are the reviewer's options."""

    def ask(self, *replies, command="deploy", **options):
        self.model.answers["judge"] = in_turn(*replies)
        self.sandbox.configure(reviewer={"baseURL": self.model.url, "model": "judge", "apiKey": KEY, **options})
        return asyncio.run(self.review(command, tools.load_settings(".").require("reviewer")))

    async def review(self, command, settings):
        case = tools.shell_action(command, str(self.sandbox.project), tools.Ruleset())
        self.chat = await tools.reviewer_chat(settings, None)
        room = tools.evidence_room(settings, self.chat)
        self.evidence = tools.Evidence(case, tools.rate_action(case), [], settings, (), room)
        return await tools.judge(self.chat, self.evidence, settings, self.previews.append)


class ToolLoop(Caller):
    """Asks as a stage of a gate does. `ran` has the arguments of each tool call that was run."""

    def ask(self, *replies, seconds=600, variant="", question="Look, then answer."):
        self.model.answers["judge"] = in_turn(*replies)
        self.ran = []
        brief = tools.Brief("[test]", "You have tools.", ["repo_glob"], self.run_tool, max_calls=10)
        endpoint = tools.Endpoint(self.model.url + "/chat/completions", KEY, stream=True)
        self.chat = tools.EndpointChat(brief, endpoint, "judge", variant)
        return asyncio.run(self.chat.ask(question, str, seconds))

    async def run_tool(self, _name, arguments):
        self.ran.append(arguments)
        return f"result {len(self.ran)}"

    def sent_back(self):
        """The model's own first message, as the last request had it."""
        return next(each for each in self.model.requests[-1]["messages"] if each["role"] == "assistant")
