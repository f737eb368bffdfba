"""Answers to permission requests, as the old plugin's day files and as rows of our own log."""

import json
import uuid
from contextlib import closing

import opencode_tools as tools

from .sandbox import write

DAY = "2026-03-01"


def entry(*patterns, response="once", permission="bash", at=f"{DAY}T10:00:00.000Z"):
    return {
        "timestamp": at,
        "sessionID": "ses_1",
        "permission": permission,
        "patterns": list(patterns),
        "response": response,
    }


def distinct_runs(count=5, command="go test"):
    return [entry(f"{command} ./pkg{number}") for number in range(count)]


def sidecar(sandbox):
    return sandbox.home / ".local/share/opencode/storage/plugin/opencode-permission-log"


def day_file(sandbox, entries, date=DAY):
    return write(sidecar(sandbox) / f"{date}.json", {"version": 1, "date": date, "entries": entries})


def log(sandbox, entries, by="human", agent="build", project=None, basis=None):
    with closing(tools.Store(str(sandbox.state / "state.db"))) as store, store.transaction() as connection:
        for each in entries:
            at, patterns = tools.parse_time(each["timestamp"]), json.dumps(each["patterns"])
            where = (uuid.uuid4().hex, at, str(project or sandbox.project), each["sessionID"], agent)
            connection.execute(
                "INSERT INTO requests VALUES (?, ?, ?, ?, ?, ?, ?, '[]', ?, ?, ?)",
                (*where, each["permission"], patterns, each["response"], by, basis),
            )
