"""An OpenAI-compatible model on loopback that says what the test tells it to."""

import json
import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

USAGE = {"prompt_tokens": 10000, "completion_tokens": 20, "total_tokens": 10020}


class Call(NamedTuple):
    """A reply that calls a tool. A list of them calls several at once.

    Unless `id` is given, calls are numbered afresh in each answer, as Kimi does, so ids repeat in a conversation.
    """

    name: str
    arguments: dict
    id: str = ""

    def with_id(self, call_id):
        return self._replace(id=call_id)


class Failure(NamedTuple):
    status: int
    message: str = "scripted failure"
    headers: dict = {}


class Raw(NamedTuple):
    """A reply that `write(handler)` puts on the wire itself."""

    write: object


def shell(command, **more):
    return Call("bash", {"command": command, "description": "run", **more})


def verdict(safe, desc="Scripted verdict."):
    return json.dumps({"safe": safe, "desc": desc})


def text_of(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)


def transcript(request):
    return "\n".join(map(text_of, request["messages"]))


def tool_names(request):
    return [tool["function"]["name"] for tool in request.get("tools", [])]


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if len(body) < int(self.headers["Content-Length"]):  # the caller was ended while it sent this
            return
        request = {**json.loads(body), "_bytes": len(body), "_headers": dict(self.headers), "_path": self.path}
        reply = self.server.model.reply(request)
        try:
            if isinstance(reply, Raw):
                reply.write(self)
            elif isinstance(reply, Failure):
                self.send(reply.status, json.dumps({"error": {"message": reply.message}}), headers=reply.headers)
            else:
                self.answer(request, reply)
        except OSError:
            pass  # the client gave up, which some tests intend

    def send(self, status, body, kind="application/json", headers=()):
        self.send_response(status)
        for name, value in {"Content-Type": kind, **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def answer(self, request, reply):
        if isinstance(reply, str):
            message, finish = {"role": "assistant", "content": reply}, "stop"
        else:
            calls = [reply] if isinstance(reply, Call) else reply
            wire = [self.wire_call(request, index, call) for index, call in enumerate(calls)]
            message, finish = {"role": "assistant", "tool_calls": wire}, "tool_calls"
        usage = self.server.model.usage_of(request)
        if not request.get("stream"):
            choice = {"index": 0, "message": message, "finish_reason": finish}
            return self.send(200, json.dumps({"choices": [choice], "usage": usage}))
        chunks = [
            {"choices": [{"index": 0, "delta": message}]},
            {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]},
            {"choices": [], "usage": usage},
        ]
        events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
        return self.send(200, events + "data: [DONE]\n\n", "text/event-stream")

    @staticmethod
    def wire_call(request, index, call):
        """Scripts name tools as 1.x does; use whatever name this request offers for the same tool."""
        name, arguments = call.name, call.arguments
        offered = tool_names(request)
        if name == "bash" and "shell" in offered:
            name = "shell"
        elif name == "task" and "subagent" in offered:
            name, arguments = "subagent", {**arguments, "agent": arguments["subagent_type"]}
        elif name not in offered:
            name = next((each for each in offered if each.endswith("_" + name)), name)
        if "shell" in offered and "filePath" in arguments:
            arguments = {("path" if key == "filePath" else key): value for key, value in arguments.items()}
        function = {"name": name, "arguments": json.dumps(arguments)}
        return {"index": index, "id": call.id or f"call_{index}", "type": "function", "function": function}


class Server(ThreadingHTTPServer):
    request_queue_size = 256


class ScriptedModel:
    """The model `agent` follows scripts; any other answers as `answers[name]` says.

    A reply is text, a Call, a list of Calls, a Failure, a Raw, or a function from the request to one.
    """

    def __init__(self):
        self.requests = []
        self.scripts = {}
        self.answers = {}
        self.tokens_read = None  # a number makes it cut every request there in silence, as Ollama does
        self.release = threading.Event()
        self.server = Server(("127.0.0.1", 0), Handler)
        self.server.model = self
        self.url = f"http://127.0.0.1:{self.server.server_port}/v1"
        threading.Thread(target=self.server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.release.set()
        self.server.shutdown()
        self.server.server_close()

    def script(self, *steps):
        """Return the prompt that makes the agent take these steps, and then say "Done."."""
        prompt = "task-" + uuid.uuid4().hex[:8]
        self.scripts[prompt] = steps
        return prompt

    def hang(self, _request=None):
        """A reply that does not come while the test runs."""
        self.release.wait(120)
        return "Too late."

    def calls(self, name, containing=""):
        return [each for each in self.requests if each["model"] == name and containing in transcript(each)]

    def usage_of(self, request):
        """The same figures for every request of a usual size, so that tests can name them, and more for a large one."""
        tokens = max(USAGE["prompt_tokens"], request["_bytes"] // 4) if self.tokens_read is None else self.tokens_read
        return {**USAGE, "prompt_tokens": tokens, "total_tokens": tokens + USAGE["completion_tokens"]}

    def reply(self, request):
        self.requests.append(request)
        reply = self.answers.get(request["model"], self.next_step if request["model"] == "agent" else "A title")
        while callable(reply):
            reply = reply(request)
        return reply

    def next_step(self, request):
        steps, taken = (), 0
        for message in request["messages"]:
            named = re.search(r"task-[0-9a-f]{8}", text_of(message)) if message["role"] == "user" else None
            if named and self.scripts.get(named[0], steps) is not steps:
                steps, taken = self.scripts[named[0]], 0
            taken += message["role"] == "assistant"
        return steps[taken] if taken < len(steps) else "Done."


def in_turn(*replies):
    """Give each reply once, then the last for ever."""
    waiting = list(replies)
    return lambda _request: waiting.pop(0) if len(waiting) > 1 else waiting[0]
