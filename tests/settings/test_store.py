"""The store under faults, and `purge`."""

import os
import pty
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from harness import CACHED_CLI, ROOT, until
from harness.answers import day_file, distinct_runs, entry, log
from harness.sandbox import write

import opencode_tools as tools

RECORDING = """
import resource, sys
import opencode_tools as tools

recorder = tools.Recorder()

def record(name, number):
    recorder.put("requests", "id", id=f"{name}-{number}", at=number, project="p", session="s", agent="build",
                 permission="bash", patterns=f'["{number % 7}"]', always="[]", response="once", by="human")
"""


def recording(sandbox, script, *arguments):
    command = [sys.executable, "-u", "-c", RECORDING + script, *map(str, arguments)]
    env = {**sandbox.env, "PYTHONPATH": str(ROOT)}
    return subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def sound_count(sandbox):
    """How many requests there are, once the file is found whole and the running sums agree."""
    with closing(sqlite3.connect(sandbox.state / "state.db")) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        sums = ("count(*) FROM requests", "total(once + always + reject) FROM tallies", "total(answers) FROM days")
        (count,) = {connection.execute(f"SELECT {each}").fetchone()[0] for each in sums}
    return count


def test_the_store_is_private_and_in_wal_mode(inside):
    with closing(tools.Store()) as store:
        assert store.rows("PRAGMA journal_mode") == [("wal",)]
        assert {path.stat().st_mode & 0o777 for path in inside.state.glob("state.db*") if path.suffix != ".lock"} == {
            0o600
        }


def test_a_kill_during_a_write_loses_nothing_that_was_written_before(sandbox):
    script = """
for number in range(100):
    record(sys.argv[1], number)
recorder.flush(60)
with tools.Store().transaction() as connection:
    connection.execute("PRAGMA cache_size = 1")  # so that the unfinished write reaches the disk
    connection.execute("UPDATE requests SET always = zeroblob(20000)")
    connection.execute("DELETE FROM requests")
    print("writing")
    sys.stdin.read()
"""
    for turn in (1, 2, 3):
        with recording(sandbox, script, turn) as process:
            assert process.stdout.readline() == "writing\n"
            process.kill()
        assert sound_count(sandbox) == 100 * turn


@pytest.mark.slow
def test_eight_processes_create_and_share_one_store(sandbox):
    script = """
print("ready")
sys.stdin.readline()
for number in range(200):
    record(sys.argv[1], number)
    recorder.count("root", {"calls": 1})
    recorder.flush(60)
    assert not recorder.failure, recorder.failure
"""
    processes = [recording(sandbox, script, name) for name in range(8)]
    assert [each.stdout.readline() for each in processes] == ["ready\n"] * 8
    for each in processes:
        print(file=each.stdin, flush=True)
    assert [(each.communicate()[0], each.returncode) for each in processes] == [("", 0)] * 8
    assert sound_count(sandbox) == 1600
    with closing(tools.Store(str(sandbox.state / "state.db"))) as store:
        assert store.totals("root")["calls"] == 1600


@pytest.mark.slow
def test_records_wait_out_a_full_disk(sandbox):
    script = """
record("before", 0)
recorder.flush(60)
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
for number in range(300):
    record("during", number)
recorder.flush(60)
print(recorder.failure)
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
sys.stdin.read()
"""
    with recording(sandbox, script) as process:
        assert "is unavailable" in process.stdout.readline()
        until(lambda: sandbox.json("audit", "--all-projects")["totals"]["entriesScanned"] == 301)
    assert sound_count(sandbox) == 301 and not list(sandbox.state.glob("*damaged*"))


def test_a_store_with_no_room_is_unavailable_and_not_damaged(inside):
    with closing(tools.Store()) as store:
        store.rows("PRAGMA max_page_count = 1")
        with pytest.raises(tools.StoreProblem, match=r"unavailable \(database or disk is full"):
            store.rows("INSERT INTO imports VALUES ('a', zeroblob(100000), '')")
        assert store.rows("SELECT * FROM imports") == [] and not list(inside.state.glob("*damaged*"))


def test_a_value_that_cannot_be_stored_holds_back_no_other(sandbox):
    with recording(sandbox, "record('a', 1); record('b', 1 << 70); record('\\ud800', 2); recorder.flush(60)"):
        pass
    assert sound_count(sandbox) == 2


@pytest.mark.parametrize("kept_bytes", [0, 4096], ids=["header", "pages"])
def test_a_damaged_store_is_kept_aside_and_a_new_one_starts(sandbox, kept_bytes):
    log(sandbox, distinct_runs(50))
    whole = (sandbox.state / "state.db").read_bytes()
    damaged = write(sandbox.state / "state.db", whole[:kept_bytes].ljust(len(whole), b"x")).read_bytes()
    day_file(sandbox, distinct_runs(3))
    report = sandbox.json("audit")
    (kept,) = sandbox.state.glob("state.db.damaged-*[0-9]")
    assert kept.read_bytes() == damaged and kept.name in report["notes"][0] and not report["logAvailable"]
    assert sandbox.json("audit")["notes"] == [] and sound_count(sandbox) == 3


def test_recorders_that_meet_a_damaged_store_keep_it_once_and_lose_nothing(sandbox):
    write(sandbox.state / "state.db", "damaged" * 1000)
    script = "record(sys.argv[1], 1)\nrecorder.flush(60)\nwhile recorder.failure: recorder.flush(60)"
    for process in [recording(sandbox, script, name) for name in range(4)]:
        process.communicate(timeout=60)
    assert [path.read_text() for path in sandbox.state.glob("*damaged*")] == ["damaged" * 1000]
    assert sound_count(sandbox) == 4


def test_an_open_connection_follows_the_store_when_another_sets_it_aside(inside):
    with closing(tools.Store()) as first, closing(tools.Store()) as second:
        for store in (first, second):
            store.rows("INSERT OR REPLACE INTO imports VALUES ('old', '', '')")
        assert second.set_aside()
        second.rows("INSERT INTO imports VALUES ('a', '', '')")
        first.rows("INSERT INTO imports VALUES ('b', '', '')")
    with closing(tools.Store()) as store:
        assert store.rows("SELECT path FROM imports") == [("a",), ("b",)]


def test_a_newer_store_is_refused_and_untouched(inside):
    log(inside, distinct_runs())
    with closing(tools.Store()) as store:
        store.rows(f"PRAGMA user_version = {len(tools.MIGRATIONS) + 1}")
        with pytest.raises(tools.StoreProblem, match="newer"):
            store.totals()
    before = (inside.state / "state.db").read_bytes()
    for arguments in (["purge"], ["audit", "log"]):
        done = inside.run(*arguments)
        assert done.returncode == 1 and "from a newer opencode-tools. Upgrade" in done.stderr
    text = inside.run("audit", "--quiet").stdout
    assert text.startswith("The log is unavailable") and "newer" in text
    assert (inside.state / "state.db").read_bytes() == before


def test_purge_says_what_it_deletes_and_keeps_what_is_newer(inside, audit):
    log(inside, [entry("old-command", at="2020-01-01T00:00:00Z", response="reject")] * 2 + [entry("new")])
    assert audit()["totals"]["entriesScanned"] == 3
    assert inside.run("purge", "--before", "2021-01-01").stdout.startswith("This deletes 2 requests, 0 reports")
    assert audit()["denials"] == [] and sound_count(inside) == 1
    assert not any(b"old-command" in path.read_bytes() for path in inside.state.iterdir())


def test_purged_records_leave_no_bytes_while_another_process_has_the_store_open(inside):
    with closing(tools.Store()) as store:
        with store.transaction() as connection:
            for size in (1, 5000):  # a long record spills into pages of its own
                connection.execute("INSERT INTO advice VALUES (1, '', 'root', '', 'said', ?)", ("swordfish " * size,))
        assert b"swordfish" in (inside.state / "state.db-wal").read_bytes()
        assert inside.run("purge", "--yes").returncode == 0
        assert [path.name for path in inside.state.glob("state.db*") if b"swordfish" in path.read_bytes()] == []


def test_purged_entries_do_not_return_from_day_files_which_stay(inside, audit):
    path = day_file(inside, [*distinct_runs(), None])
    audit()
    assert inside.run("purge").returncode == 0
    assert audit()["totals"]["entriesScanned"] == 0 and path.exists()


@pytest.mark.parametrize(("typed", "left"), [(b"y\n", 0), (b"\n", 5), (b"\x04", 5)])
def test_on_a_terminal_purge_asks_first(sandbox, typed, left):
    log(sandbox, distinct_runs(5))
    keyboard, terminal = pty.openpty()
    os.write(keyboard, typed)
    done = subprocess.run([*CACHED_CLI, "purge"], env=sandbox.env, stdin=terminal, capture_output=True, timeout=60)
    os.close(keyboard)
    os.close(terminal)
    assert (b"[y/N]" in done.stdout, done.returncode, sound_count(sandbox)) == (True, int(left > 0), left)
