"""A real `opencode serve`, driven over HTTP as a user's client would."""

import base64
import json
import os
import re
import signal
import socket
import subprocess
import urllib.error
import urllib.parse
import urllib.request
import uuid

from . import until

PASSWORD = "test-password"
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    """Given port 0, 1.x tries its usual one first, where a restarted server could meet somebody else's."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    def __init__(self, sandbox, port=0, env=None, service=False, program=("opencode",)):
        """As a service, a 2.x server makes up its password and registers in the sandbox."""
        self.sandbox = sandbox
        self.major = sandbox.major
        self.directory = sandbox.project
        self.log = sandbox.root / f"server-{uuid.uuid4().hex[:8]}.log"
        passwords = {"OPENCODE_SERVER_PASSWORD": PASSWORD, "OPENCODE_PASSWORD": PASSWORD}
        flags = ["--service"] if service else []
        for _ in range(3):
            chosen = port or free_port()
            with open(self.log, "w") as log:
                self.process = subprocess.Popen(
                    [*program, "serve", "--hostname", "127.0.0.1", "--port", str(chosen), *flags],
                    cwd=sandbox.project,
                    env={**sandbox.env, **passwords, **(env or {})},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            until(lambda: self.address() or self.process.poll() is not None, 60, self.log.read_text)
            if self.address():  # else another test may have taken the port while OpenCode was loading
                break
        found = self.address()
        assert found, self.log.read_text()
        self.url, self.port = found[1], int(found[2])
        self.password = PASSWORD
        if service:
            registration = sandbox.state.parent / "opencode" / "service.json"
            until(lambda: registration.exists() and self.url in registration.read_text())
            self.password = json.loads(registration.read_text())["password"]

    def address(self):
        return re.search(r"listening on (http://127\.0\.0\.1:(\d+))", self.log.read_text())

    def close(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def last_errors(self):
        logs = (self.sandbox.home / ".local/share/opencode/log").glob("*.log")
        errors = [line for log in logs for line in log.read_text(errors="replace").splitlines() if "ERROR" in line]
        return "\n".join(line[:1000] for line in errors[-3:])

    def open(self, method, path, body=None):
        headers = {
            "Authorization": "Basic " + base64.b64encode(f"opencode:{self.password}".encode()).decode(),
            "x-opencode-directory": urllib.parse.quote(str(self.directory)),
            "Content-Type": "application/json",
        }
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        for _ in range(10):
            try:
                return OPENER.open(request, timeout=60)
            except urllib.error.HTTPError as error:
                if error.code == 500:  # its body only refers to the log
                    print(self.last_errors())
                if error.code != 503:  # 2.x has waited some seconds for its plugins, and they are still loading
                    raise
            except OSError:
                print(f"The server's exit status is {self.process.poll()}.", self.log.read_text()[-2000:])
                raise
        return OPENER.open(request, timeout=60)

    def call(self, method, path, body=None):
        with self.open(method, path, body) as response:
            answer = json.loads(response.read() or "null")
        return answer.get("data", answer) if self.major == 2 and isinstance(answer, dict) else answer

    def pick(self, first, second):
        return self.call(*(first if self.major == 1 else second))

    def start(self, text, agent="build", **options):
        """Open a conversation with this prompt, and return its id."""
        second = {"title": "Test", "agent": agent, "location": {"directory": str(self.directory)}}
        if options:
            second["model"] = {"providerID": "mock", "id": "agent", **options}
        session = self.pick(("POST", "/session", {"title": "Test"}), ("POST", "/api/session", second))["id"]
        self.say(session, text, agent, **options)
        return session

    def say(self, session, text, agent="build", **options):
        first = {"agent": agent, "parts": [{"type": "text", "text": text}], **options}
        self.pick(
            ("POST", f"/session/{session}/prompt_async", first),
            ("POST", f"/api/session/{session}/prompt", {"text": text}),
        )

    def pending(self, session=None):
        requests = self.pick(("GET", "/permission"), ("GET", "/api/permission/request"))
        return [each for each in requests if session in (None, each["sessionID"])]

    def answer(self, request, reply):
        self.pick(
            ("POST", f"/permission/{request['id']}/reply", {"reply": reply}),
            ("POST", f"/api/session/{request['sessionID']}/permission/{request['id']}/reply", {"decision": reply}),
        )

    def interrupt(self, session):
        self.pick(("POST", f"/session/{session}/abort", {}), ("POST", f"/api/session/{session}/interrupt", {}))

    def delete(self, session):
        self.pick(("DELETE", f"/session/{session}"), ("DELETE", f"/api/session/{session}"))

    def compact(self, session):
        self.pick(
            ("POST", f"/session/{session}/summarize", {"providerID": "mock", "modelID": "agent"}),
            ("POST", f"/api/session/{session}/compact", {}),
        )

    def sessions(self):
        return self.pick(("GET", "/session"), ("GET", "/api/session"))

    def messages(self, session):
        return self.pick(
            ("GET", f"/session/{session}/message"), ("GET", f"/api/session/{session}/message?order=asc&limit=200")
        )
