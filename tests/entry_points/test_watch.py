"""`watch` against servers that misbehave."""

import asyncio
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from harness.sandbox import write

import opencode_tools as tools


class Mute(BaseHTTPRequestHandler):
    """It has no projects, and its event stream greets and then says nothing."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        if self.path == "/api/event":
            self.wfile.write(b'data: {"type": "server.connected"}\n\n')
            self.rfile.read()
        else:
            self.wfile.write(json.dumps(self.server.info if self.path == "/api/info" else []).encode())


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Mute) as mute:
        mute.info, mute.url = {"version": "2.2.5"}, f"http://127.0.0.1:{mute.server_port}"
        threading.Thread(target=mute.serve_forever, args=(0.02,), daemon=True).start()
        yield mute
        mute.shutdown()


@pytest.mark.slow
def test_it_reconnects_after_30_seconds_of_silence(inside, server, monkeypatch):
    assert tools.SILENCE_SECONDS == 30
    monkeypatch.setattr(tools, "SILENCE_SECONDS", 1)
    said, watch = [], tools.WatchedServer(server.url, "")
    watch.say = lambda text: said.append(text) or (len(said) == 3 and watch.task.cancel())
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(watch.run())
    assert said[1] == f"lost {server.url} (it fell silent). Reconnecting."
    assert said[0] == said[2]


@pytest.mark.parametrize(
    ("info", "cause"), [({"version": "3.0.0"}, "OpenCode 3.0.0 is not supported"), ({}, "is not an OpenCode server")]
)
def test_another_kind_of_server_is_refused_in_a_line(sandbox, server, info, cause):
    server.info = info
    done = sandbox.run("watch", "--url", server.url)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert cause in done.stderr


def test_a_dead_server_or_service_gets_a_remedy(sandbox):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        write(sandbox.state.parent / "opencode" / "service.json", {"url": url})
        assert "(Connection refused). Check --url" in sandbox.run("watch", "--url", url).stderr
        assert "(Connection refused). Start `opencode`" in sandbox.run("watch").stderr


def test_a_cancellation_that_meets_the_end_of_a_wait_is_not_lost():
    async def race():
        work = asyncio.get_running_loop().create_future()
        waiting = asyncio.ensure_future(tools.with_deadline(work, 60))
        await asyncio.sleep(0)
        work.set_result("done")
        waiting.cancel()
        await asyncio.wait([waiting])
        return waiting.cancelled()

    assert asyncio.run(race())
