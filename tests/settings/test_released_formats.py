"""What each release left on its users' disks must open whole. The files come from real use: see their READMEs."""

import hashlib
import json
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from harness import ROOT
from harness.answers import distinct_runs, entry, log
from harness.gates import MENDED, Gates, verdicts
from harness.sandbox import write

import opencode_tools as tools

OLD_ROOT = "/tmp/example"


class Release:
    def __init__(self, version):
        self.folder = ROOT / f"tests/fixtures/released-{version}"
        self.printed = json.loads((self.folder / "expected.json").read_text(encoding="utf-8"))
        self.choices = {path.name: path.read_text(encoding="utf-8") for path in (self.folder / "choices").iterdir()}

    def conversation_with(self, tool, state):
        choices = map(json.loads, self.choices.values())
        return next(each["scope"] for each in choices if each.get(tool) is state and each["scope"].startswith("ses_"))


RELEASES = {version: Release(version) for version in ("0.1.0", "0.2.0")}


@pytest.fixture(params=RELEASES)
def release(request):
    return RELEASES[request.param]


def only(version):
    return pytest.mark.parametrize("release", [version], indirect=True)


def moved(text, sandbox):
    return text.replace(OLD_ROOT, str(sandbox.root))


def restore_store(sandbox, release):
    """With plain SQL, so that today's code is the first of ours to open it."""
    path = write(sandbox.state / "state.db", (release.folder / "state.db").read_bytes())
    with closing(sqlite3.connect(path)) as connection, connection:
        tables = "SELECT m.name FROM sqlite_master m, pragma_table_info(m.name) c WHERE c.name = 'project'"
        for (table,) in connection.execute(tables).fetchall():
            connection.execute(f"UPDATE {table} SET project = replace(project, ?, ?)", (OLD_ROOT, str(sandbox.root)))


def choices_name(scope):
    return hashlib.sha256(scope.encode()).hexdigest()[:32] + ".json"


def restore_choices(sandbox, release):
    for name, text in release.choices.items():
        scope = json.loads(text)["scope"]
        assert name == choices_name(scope)
        write(sandbox.state / "choices" / choices_name(moved(scope, sandbox)), moved(text, sandbox))
    write(sandbox.project / ".opencode/opencode-tools.json", (release.folder / "project-settings.json").read_bytes())


@pytest.fixture
def upgraded(inside, release):
    restore_store(inside, release)
    restore_choices(inside, release)
    return inside


def known_part(new, old):
    """A later release may print further keys."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {key: known_part(value, old[key]) for key, value in new.items() if key in old}
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return list(map(known_part, new, old))
    return new


@pytest.mark.parametrize(
    ("release", "command"),
    [(version, command) for version, each in RELEASES.items() for command in each.printed],
    indirect=["release"],
)
def test_a_command_prints_the_same_data(upgraded, release, command):
    expected = json.loads(moved(json.dumps(release.printed[command]), upgraded))
    for _ in ("the run that may upgrade the store", "the next"):
        assert known_part(upgraded.json(*command.split()), expected) == expected
    assert not list(upgraded.state.glob("state.db.damaged-*"))


@pytest.mark.parametrize(("release", "approvals"), [("0.1.0", 2), ("0.2.0", 5)], indirect=["release"])
def test_the_audit_counts_the_old_answers(upgraded, audit, approvals):
    report = audit()
    assert [(day["human"], day["reviewer"]) for day in report["promptsPerDay"]] == [(3, approvals)]
    assert [each["pattern"] for each in report["denials"]] == ["touch other.txt"]


def test_an_old_store_ends_with_the_same_tables_and_triggers_as_a_new_one(upgraded):
    """It would not if a released step had been edited."""

    def schema(path):
        with closing(tools.Store(path)) as store:
            return sorted(" ".join(sql.split()) for (sql,) in store.rows("SELECT sql FROM sqlite_master") if sql)

    assert schema(str(upgraded.state / "state.db")) == schema(":memory:")


@only("0.1.0")
def test_the_first_format_keeps_every_record_and_learns_which_approvals_were_the_models(upgraded, audit):
    before = records(upgraded)
    assert dump(upgraded)[0] == 1
    rows = upgraded.json("audit", "log")
    assert dump(upgraded)[0] == len(tools.MIGRATIONS)
    assert known_part(records(upgraded), before) == before
    bases = {report["id"]: json.loads(report["body"])["basis"] for report in before["reports"]}
    by_the_model = [row["id"] for row in rows if row["by"] == "reviewer" and bases.get(row["id"]) == "model"]
    assert by_the_model and [row["id"] for row in rows if row["basis"]] == by_the_model
    assert audit()["totals"]["modelApprovals"] == len(by_the_model)


def test_a_store_of_the_second_format_gives_the_same_audit_as_a_new_one(inside, audit, monkeypatch):
    write(inside.project / "opencode.json", {"permission": {"bash": "ask"}})

    def fill():
        log(inside, [*distinct_runs(4), entry("rm a", "ls", response="reject"), entry("make", response="always")])
        for agent in ("build", "plan", "general"):
            log(inside, [entry("make lint")], agent=agent)
        log(inside, distinct_runs(5, "go vet"), by="reviewer", basis="model")
        log(inside, [entry("pwd")], by="reviewer", basis="read-only")

    with monkeypatch.context() as patch:
        patch.setattr(tools, "MIGRATIONS", tools.MIGRATIONS[:2])
        fill()
    assert dump(inside)[0] == 2
    migrated = audit()
    inside.run("purge", "--yes")
    fill()
    assert {**audit(), "generatedAt": ""} == {**migrated, "generatedAt": ""}
    assert [(each["pattern"], each["saves"]) for each in migrated["suggestions"]] == [
        ("go test *", 4),
        ("make lint", 3),
    ]
    assert [(day["human"], day["reviewer"]) for day in migrated["promptsPerDay"]] == [(9, 6)]


def test_the_switches_hold(upgraded, release):
    root = str(upgraded.project)
    assert tools.choice_in_force("reviewer", root, "ses_new") is False
    assert tools.choice_in_force("reviewer", root, release.conversation_with("reviewer", True)) is True
    for tool in ("todo", "advisor"):
        assert tools.choice_in_force(tool, root, release.conversation_with(tool, False)) is False
        assert tools.choice_in_force(tool, root, "ses_new") is True


@only("0.2.0")
def test_away_mode_and_the_switch_for_checkpoints_hold(upgraded):
    assert tools.choice_in_force("checkpoints", str(upgraded.project), "") is False
    assert "Away is on" in upgraded.run("status").stdout


def test_trust_holds_until_the_file_changes(upgraded):
    assert tools.load_settings(str(upgraded.project))["reviewer.model"] == "mock/backup"
    write(upgraded.project / ".opencode/opencode-tools.json", {"reviewer": {"model": "mock/other"}})
    assert not tools.load_settings(str(upgraded.project))["reviewer.model"]


def test_a_new_switch_keeps_the_old_choices(upgraded):
    assert upgraded.run("todo", "off").returncode == 0
    root = str(upgraded.project)
    assert [tools.choice_in_force(tool, root, "") for tool in ("reviewer", "todo")] == [False, False]
    assert tools.load_settings(root)["reviewer.model"] == "mock/backup"


@only("0.1.0")
def test_verify_uses_the_saved_review(sandbox, model, release):
    gates = Gates(sandbox, model)
    gates.git("fetch", "-q", "--update-head-ok", str(release.folder / "project.bundle"), "+refs/heads/*:refs/heads/*")
    gates.git("checkout", "-qf", "feature")
    shutil.copytree(release.folder / "opencode-review", gates.project / ".git/opencode-review")
    gates.write("stats.py", MENDED)
    gates.write("report.py", "def last(rows):\n    return rows[-1]\n")
    gates.says["verify"] = verdicts(F1="fixed", F2="fixed")
    report = gates.verify()
    run = (release.folder / "opencode-review/latest").read_text().strip().removeprefix("runs/")
    assert (report["source"], report["notes"], report["degraded"]) == (f"saved review {run}", [], False)
    assert [(each["id"], each["severity"], each["path"], each["line"]) for each in report["verdicts"]] == [
        ("F1", "high", "stats.py", 3),
        ("F2", "medium", "report.py", 2),
    ]
    assert gates.stages() == ["verify"]
    # report.py was never committed, so only the saved objects hold its old line.
    assert "-    return rows[len(rows)]\n+    return rows[-1]\n" in gates.shown("verify")


# A further format

FURTHER_STEP = "ALTER TABLE reports ADD COLUMN note TEXT; CREATE TABLE steps (n); INSERT INTO steps VALUES (1)"


def dump(sandbox):
    """The store's format and all that it holds, as SQL."""
    with closing(sqlite3.connect(sandbox.state / "state.db")) as connection:
        return tools.format_of(connection), list(connection.iterdump())


def records(sandbox):
    """Every row but those of the running sums, which are worked out from `requests`."""
    with closing(sqlite3.connect(sandbox.state / "state.db")) as connection:
        connection.row_factory = sqlite3.Row
        tables = [row["name"] for row in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        tables = set(tables) - {"answers", "days", "tallies"}
        return {table: list(map(dict, connection.execute(f"SELECT * FROM {table}"))) for table in tables}


def open_store():
    with closing(tools.Store()) as store:
        return store.rows("SELECT n FROM steps")


def test_every_record_survives_a_further_step_which_is_taken_once(upgraded, monkeypatch):
    before = records(upgraded)
    assert all(before[table] for table in ("requests", "reports", "totals", "conversations"))
    monkeypatch.setattr(tools, "MIGRATIONS", [*tools.MIGRATIONS, FURTHER_STEP])
    assert open_store() == open_store() == [(1,)]
    assert known_part(records(upgraded), before) == before
    assert dump(upgraded)[0] == len(tools.MIGRATIONS)


def test_a_step_that_fails_leaves_the_store_as_it_was(upgraded, monkeypatch):
    with closing(tools.Store()) as store:
        store.connect()  # today's own steps
    before, steps = dump(upgraded), tools.MIGRATIONS
    monkeypatch.setattr(tools, "MIGRATIONS", [*steps, f"DELETE FROM requests; {FURTHER_STEP}; DROP TABLE missing"])
    with pytest.raises(tools.StoreProblem, match="no such table: missing"):
        open_store()
    assert dump(upgraded) == before
    assert not list(upgraded.state.glob("state.db.damaged-*"))
    monkeypatch.setattr(tools, "MIGRATIONS", [*steps, FURTHER_STEP])
    assert open_store() == [(1,)]


def test_two_that_find_the_old_format_at_once_both_succeed(upgraded, monkeypatch):
    before = records(upgraded)
    both_have_looked, exclusively = threading.Barrier(2, timeout=30), tools.Store.exclusively

    def together(store):
        both_have_looked.wait()
        return exclusively(store)

    monkeypatch.setattr(tools, "MIGRATIONS", [*tools.MIGRATIONS, FURTHER_STEP])
    monkeypatch.setattr(tools.Store, "exclusively", together)
    with ThreadPoolExecutor(2) as threads:
        openings = [threads.submit(open_store) for _ in range(2)]
    assert [each.result() for each in openings] == [[(1,)], [(1,)]]
    assert known_part(records(upgraded), before) == before


@pytest.mark.parametrize("patterns", ["[", "", "null", "[null]", '{"a": "b"}', '["make", 1]'])
def test_an_odd_record_does_not_hold_up_the_migration(inside, audit, monkeypatch, patterns):
    with monkeypatch.context() as patch:
        patch.setattr(tools, "MIGRATIONS", tools.MIGRATIONS[:2])
        log(inside, [*[entry("make")] * 3, entry("pwd", permission="odd")])
    with closing(sqlite3.connect(inside.state / "state.db")) as connection, connection:
        connection.execute("UPDATE requests SET patterns = ? WHERE rowid = 1", (patterns,))
        connection.execute("UPDATE requests SET permission = NULL WHERE permission = 'odd'")
    assert audit()["totals"]["entriesScanned"] == 4


@only("0.1.0")
def test_the_format_stays_while_an_older_plugin_is_installed(upgraded):
    write(upgraded.config / tools.MANIFEST, {"version": "0.1.0", "files": []})
    done = upgraded.run("audit", "log")
    assert (done.returncode, dump(upgraded)[0]) == (1, 1) and "the installed plugin is still 0.1.0" in done.stderr
    assert upgraded.run("install").returncode == 0
    assert upgraded.json("audit", "log") and dump(upgraded)[0] == len(tools.MIGRATIONS)


@only("0.1.0")
def test_the_format_stays_while_an_older_process_runs(upgraded):
    with open(tools.take_lock(tools.owner_lock("old"))):
        done = upgraded.run("audit", "log")
        assert (done.returncode, dump(upgraded)[0]) == (1, 1) and "OpenCode still runs an older" in done.stderr
    assert upgraded.json("audit", "log")
