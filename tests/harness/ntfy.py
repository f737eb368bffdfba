"""A real ntfy server on loopback, and what its app does on a phone."""

import json
import os
import shutil
import subprocess
import urllib.request
import uuid
from contextlib import closing
from pathlib import Path

import pytest

from . import ROOT, until
from .server import OPENER, free_port

TOKEN = "tk_" + "t3st" * 7 + "0"
NO_PASSWORD = "$2a$10$" + "." * 53  # a well-formed hash, as the user signs in by token alone


def program():
    return shutil.which("ntfy", path=os.pathsep.join([str(ROOT / ".cache/ntfy/bin"), *os.get_exec_path()]))


class Ntfy:
    """It knows no upstream server, and keeps its messages over a restart. With `token`, it serves nobody else."""

    def __init__(self, folder, token=""):
        self.folder, self.token = Path(folder), token
        self.folder.mkdir(parents=True, exist_ok=True)
        self.address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{self.address}"
        config = {
            "listen-http": self.address,
            "cache-file": str(self.folder / "cache.db"),
            "visitor-request-limit-exempt-hosts": "127.0.0.1",
            "web-root": "disable",
        }
        if token:
            config["auth-file"] = str(self.folder / "users.db")
            config["auth-default-access"] = "deny-all"
            config["auth-users"] = [f"me:{NO_PASSWORD}:admin"]
            config["auth-tokens"] = [f"me:{token}"]
        (self.folder / "server.yml").write_text(json.dumps(config))
        self.start()

    def start(self):
        log = self.folder / "server.log"
        with open(log, "w") as output:
            command = [program(), "serve", "--config", self.folder / "server.yml"]
            self.process = subprocess.Popen(command, env={}, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        until(self.is_up, what=log.read_text)

    def is_up(self):
        try:
            return json.loads(self.call("GET", f"{self.url}/v1/health"))["healthy"]
        except OSError:
            return False

    def close(self):
        self.process.kill()
        self.process.wait()

    def call(self, method, url, body=None, headers=None):
        assert url.startswith(self.url + "/"), f"{url} is not on this server"
        if headers is None:
            headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        request = urllib.request.Request(url, body and body.encode(), headers, method=method)
        with OPENER.open(request, timeout=10) as response:
            return response.read().decode()


def serving(folder, token=""):
    if not program():
        pytest.skip("needs ntfy, which .ci/run fetches")
    return closing(Ntfy(folder, token))


class App:
    """A phone that has subscribed to one topic, by default a new one."""

    def __init__(self, server, url=""):
        self.server = server
        self.url = url or f"{server.url}/topic-{uuid.uuid4().hex}"
        self.topic = self.url.rpartition("/")[2]

    def messages(self):
        return list(map(json.loads, self.server.call("GET", f"{self.url}/json?poll=1").splitlines()))

    def alerts(self, containing=""):
        """The messages that would ring, oldest first, each with its buttons by label."""
        loud = [each for each in self.messages() if each.get("priority", 3) > 1 and containing in each["message"]]
        return [{**each, "buttons": {button["label"]: button for button in each.get("actions", ())}} for each in loud]

    def alert(self, containing):
        return until(lambda: self.alerts(containing), what=lambda: f"{containing!r} in {self.messages()}")[0]

    def press(self, alert, label):
        """Make the button's request, with no headers but its own."""
        button = alert["buttons"][label]
        self.server.call(button["method"], button["url"], button["body"], button.get("headers", {}))
