"""One real server with the product installed, shared by the tests of a file, each in conversations of its own."""

import json
import shutil
import sqlite3
import time
import urllib.error
from contextlib import closing, suppress

from . import until
from .model import ScriptedModel, shell, verdict
from .programs import json_lines
from .sandbox import Sandbox, write
from .server import Server

ASKING = {"bash": "ask", "edit": "ask", "webfetch": "ask", "question": "allow"}
ALERT_RECORDER = ["/bin/sh", "-c", 'exec /bin/cat >> "$0"']


class Live:
    def __init__(self, root, major, install=True, serve=True, files=(), **opencode):
        self.major = major
        self.model = ScriptedModel()
        self.sandbox = Sandbox(root, major)
        self.project = self.sandbox.project
        self.alert_file = self.sandbox.root / "alerts.jsonl"
        self.sandbox.configure_opencode(self.model, **{"permission": ASKING, **opencode})
        for name, content in dict(files).items():
            write(self.sandbox.config / name, content)
        self.reset()
        if install:
            done = self.sandbox.run("install")
            assert done.returncode == 0, done.stderr
        self.server = Server(self.sandbox) if serve else None

    def serve(self, **options):
        self.server = Server(self.sandbox, **options)

    def warm_up(self):
        """Return once the relay has seen a conversation through."""
        session = self.start("Hello.")
        self.ended(session)
        return self

    def close(self):
        if self.server:
            self.server.close()
        self.model.close()

    def reset(self):
        self.model.answers.clear()
        self.model.requests.clear()
        self.configure()
        (self.sandbox.config / "WATCHDOG.yml").unlink(missing_ok=True)
        shutil.rmtree(self.sandbox.state / "choices", ignore_errors=True)

    def configure(self, **settings):
        """Alerts go to a file, through notifyCommand."""
        recorder = [*ALERT_RECORDER, str(self.alert_file)]
        self.sandbox.configure(**{"notify": True, "notifySound": False, "notifyCommand": recorder, **settings})

    def approve(self, **reviewer):
        """Let a model that calls everything Safe approve at once."""
        self.model.answers["judge"] = verdict(True)
        usual = {"baseURL": self.model.url, "model": "judge", "autoApprove": True, "autoApproveDelaySeconds": 0}
        self.configure(reviewer={**usual, **reviewer})

    def start(self, *steps, **options):
        return self.server.start(self.model.script(*steps), **options)

    def request(self, command, *more):
        """Start a conversation that asks to run this, and return its session and the pending request."""
        session = self.start(shell(command), *more)
        return session, until(lambda: self.server.pending(session), what="a pending request")[0]

    def answer_as_human(self, request, reply):
        """A human needs a moment; an answer that comes sooner is put down to a client."""
        asked = until(lambda: self.rows("SELECT at FROM requests WHERE id = ?", request["id"]))[0]["at"]
        until(lambda: time.time() > asked / 1000 + 0.3)
        self.server.answer(request, reply)

    def withdraw(self, session):
        """Reject what it waits for. After a mere interrupt, 1.x would list the requests for ever."""
        for row in self.rows("SELECT id FROM requests WHERE session = ? AND by IS NULL", session):
            with suppress(urllib.error.HTTPError):  # one rejection settles the others
                self.server.answer({**row, "sessionID": session}, "reject")

    def rows(self, query, *values):
        try:
            with closing(sqlite3.connect(f"file:{self.sandbox.state}/state.db?mode=ro", uri=True)) as connection:
                connection.row_factory = sqlite3.Row
                return [dict(row) for row in connection.execute(query, values)]
        except sqlite3.OperationalError:
            return []  # not created yet

    def row(self, session):
        return (self.rows("SELECT * FROM conversations WHERE root = ?", session) or [{}])[0]

    def wait(self, condition, session=None, timeout=30):
        return until(condition, timeout, lambda: f"{self.row(session)} {self.faults()}")

    def reaches(self, session, state):
        return self.wait(lambda: self.row(session).get("state") == state and self.row(session), session)

    def blocked(self, session):
        """Wait until the request has been left to the human."""
        return self.reaches(session, "blocked")

    def ended(self, session):
        return self.reaches(session, "ended")

    def ends_again(self, session, earlier):
        """Wait for an end after the one in this row, which the store goes on showing for a moment after a prompt."""
        self.wait(lambda: self.row(session)["since"] > earlier["since"], session)
        return self.ended(session)

    def all_end(self, sessions, timeout=30):
        """Wait until each has ended. Fail at once if one needs the human, or the server has died."""

        def unended():
            states = {row["root"]: row["state"] for row in self.rows("SELECT root, state FROM conversations")}
            return {each: states.get(each) for each in sessions if states.get(each) != "ended"}

        def have_ended():
            left = unended()
            assert "blocked" not in left.values() and self.server.process.poll() is None, self.account(left)
            return not left

        until(have_ended, timeout, lambda: self.account(unended()))

    def account(self, sessions):
        """How these conversations stand, by our records and by OpenCode's, for the message of a failure."""
        status = self.server.process.poll()
        lines = ["The server is running." if status is None else f"The server has ended with status {status}."]
        for session in sessions:
            row = self.row(session)
            lines.append(f"{session}: {[row.get(name) for name in ('state', 'why', 'owner')]}")
            lines.append(f"  answered by: {[each['by'] for each in self.log(session)]}")
            lines += [f"  last alert: {each['message']!r}" for each in self.alerts(session)[-1:]]
            if status is None:
                try:
                    lines.append(f"  pending: {self.server.pending(session)}")
                    lines.append(f"  last message: {json.dumps(self.server.messages(session)[-1:])[-600:]}")
                except OSError as error:
                    lines.append(f"  The server does not say: {error}")
                    status = "unknown"
        return "\n".join([*lines, self.server.last_errors(), self.faults()])

    def stops(self, session):
        """Wait until it has ended or needs the human. Return what it waits for, if anything."""
        row = self.wait(lambda: (row := self.row(session)).get("state") in ("blocked", "ended") and row, session)
        return row["why"] if row["state"] == "blocked" else ""

    def history(self, session):
        """The subject and the outcome of each saved report, oldest first."""
        reports = self.sandbox.json("reviewer", "history", "--session", session)
        return [(each["subject"], each["outcome"]) for each in reversed(reports)]

    def log(self, session):
        return self.rows("SELECT * FROM requests WHERE session = ? AND by NOT NULL ORDER BY at, rowid", session)

    def todo(self, session):
        return json.loads(self.row(session).get("todo") or "{}")

    def alerts(self, session):
        return [alert for alert in json_lines(self.alert_file) if alert["session"] == session]

    def resident(self, session):
        """The id of our process that served this conversation."""
        return int(self.row(session)["owner"].partition("x")[0])

    def faults(self):
        return "\n".join(self.sandbox.faults.new())
