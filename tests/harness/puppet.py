"""A stand-in for our Python process, through which a test speaks to the real panel."""

import json
import os

from opencode_tools import PANEL_PREFIX

from . import until
from .programs import json_lines, stand_in

# It passes on what the test writes to the pipe, notes what the relay says, and answers so as not to be restarted.
PROGRAM = """
import threading
def speak():
    for line in open(os.open({pipe!r}, os.O_RDWR)):
        os.write(1, line.encode())
threading.Thread(target=speak, daemon=True).start()
with open({heard!r}, "a", buffering=1) as heard:
    for line in sys.stdin:
        heard.write(line)
        os.write(1, b'{{"type": "pong"}}\\n')
        if json.loads(line)["type"] == "stop":
            break
"""


class Puppet:
    def __init__(self, sandbox):
        self.pipe, self.log = sandbox.root / "puppet.pipe", sandbox.root / "puppet.heard"
        os.mkfifo(self.pipe)
        self.starts = stand_in(sandbox, "puppet", PROGRAM.format(pipe=str(self.pipe), heard=str(self.log)))
        sandbox.env["OPENCODE_TOOLS_PYTHON"] = str(sandbox.bin / "puppet")

    def tell_raw(self, text):
        with open(os.open(self.pipe, os.O_RDWR), "w") as pipe:
            pipe.write(json.dumps({"type": "panel", "text": PANEL_PREFIX + text}) + "\n")

    def tell(self, **parts):
        self.tell_raw(json.dumps({"to": "panel", **parts}, separators=(",", ":")))

    def heard(self, action):
        """What the panel has sent with this action. On 1.x it comes inside an event."""
        lines = json_lines(self.log)
        texts = [each.get("text") or each.get("event", {}).get("properties", {}).get("command") for each in lines]
        ours = [text.removeprefix(PANEL_PREFIX) for text in texts if str(text).startswith(PANEL_PREFIX + '{"to":"py')]
        return [message for message in map(json.loads, ours) if message["action"] == action]

    def hears(self, action, containing=""):
        return until(lambda: [each for each in self.heard(action) if containing in json.dumps(each)], what=action)[-1]

    def ping(self):
        """Return once the panel has dealt with all that it was told."""
        number = len(self.heard("pong"))
        self.tell(ping=number)
        until(lambda: number in [each["ping"] for each in self.heard("pong")], what="a pong")
