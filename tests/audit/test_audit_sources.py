"""What the audit reads: day files, our own log, and what it makes of each."""

import json
import subprocess
from contextlib import closing

import pytest
from harness import CACHED_CLI
from harness.answers import DAY, day_file, distinct_runs, entry, log, sidecar
from harness.sandbox import write

import opencode_tools as tools

CLEAN = json.dumps({"version": 1, "date": DAY, "entries": [entry("ls é", response="reject")]}, indent=2)


def scanned(report):
    return report["totals"]["entriesScanned"]


def test_each_entry_counts_once_however_often_the_audit_runs(inside, audit):
    first = [entry("ls"), entry("ls"), entry("pwd")]
    day_file(inside, first)
    assert [scanned(audit()), scanned(audit())] == [3, 3]
    day_file(inside, [*first, entry("ls")])
    assert scanned(audit()) == 4


def test_entries_that_the_plugin_drops_from_a_full_day_stay_counted(inside, audit):
    day_file(inside, distinct_runs(5))
    audit()
    day_file(inside, distinct_runs(7)[2:])
    assert scanned(audit()) == 7


def test_audits_at_once_import_each_entry_once(sandbox):
    for day in range(10, 20):
        day_file(sandbox, [entry(f"ls {n}", at=f"2026-03-{day}T10:00:00Z") for n in range(100)], f"2026-03-{day}")
    command = [*CACHED_CLI, "audit", "--format", "json"]
    running = [subprocess.Popen(command, cwd=sandbox.project, env=sandbox.env, stdout=subprocess.PIPE) for _ in "1234"]
    assert [scanned(json.loads(each.communicate()[0])) for each in running] == [1000] * 4


def test_a_long_import_is_announced_once_and_beside_the_result(sandbox):
    for number in range(50):
        at = tools.iso_time(tools.parse_time(DAY) - number * tools.DAY_MS)
        day_file(sandbox, [entry("ls", at=at)], at[:10])
    first, second = (sandbox.run("audit", "--format", "json") for _ in range(2))
    assert (first.stderr.startswith("Importing 50 day files."), second.stderr) == (True, "")
    assert scanned(json.loads(first.stdout)) == 50


def test_a_named_sidecar_replaces_the_usual_one(inside, audit):
    day_file(inside, distinct_runs(5))
    audit()
    other = write(inside.root / "other" / f"{DAY}.json", CLEAN).parent
    report = audit("--sidecar", other)
    assert (scanned(report), report["sidecarDir"]) == (1, str(other))


@pytest.mark.parametrize(
    "text",
    [CLEAN.replace("\n", "\r\n"), "\ufeff" + CLEAN, "// kept\n" + CLEAN, CLEAN.replace('"reject"', '"reject",')],
    ids=["CRLF", "byte-order mark", "comment", "trailing comma"],
)
def test_a_day_file_reads_the_same_as_people_save_it(inside, audit, text):
    write(sidecar(inside) / f"{DAY}.json", text)
    report = audit()
    denial = {"permission": "bash", "pattern": "ls é", "occurrences": 1, "lastSeen": f"{DAY}T10:00:00.000Z"}
    assert (report["denials"], report["notes"]) == ([denial], [])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        (CLEAN[:60], "not valid JSON"),
        ("[]", "one JSON object"),
        (CLEAN.replace('"version": 1', '"version": 2'), "not a version 1 day file"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("[" * 100000, "nested deeper"),
    ],
    ids=range(6),
)
def test_a_damaged_day_file_is_named_and_skipped_on_every_run(inside, audit, content, cause):
    day_file(inside, distinct_runs(2))
    write(sidecar(inside) / "2026-03-02.json", content)
    for report in (audit(), audit()):
        (note,) = report["notes"]
        assert "2026-03-02.json" in note and cause in note and scanned(report) == 2


def test_unreadable_entries_are_counted_in_a_note(inside, audit):
    changes = [{"response": "maybe"}, {"patterns": [1]}, {"patterns": {}}, {"timestamp": "noon"}, {"permission": 7}]
    changes += [{"timestamp": "0001-01-01"}, {"permission": "\ud800"}]
    day_file(inside, [entry("ls"), None, "text", {}, *({**entry("ls"), **change} for change in changes)])
    report = audit()
    assert scanned(report) == 1 and "Skipped 10 of the entries" in report["notes"][0]


def test_a_secret_in_a_day_file_reaches_neither_the_store_nor_a_suggestion(inside, audit):
    secret = "ghp_" + "a1" * 15
    write(inside.project / "opencode.json", {"permission": "ask"})
    day_file(inside, [entry(f"tool {secret}", response="always")] * 4)
    report = audit()
    assert not report["suggestions"] and "redacted" in report["loosening"][0]["reason"]
    assert not any(secret.encode() in path.read_bytes() for path in inside.state.iterdir())


def test_only_a_humans_answers_count(inside, audit):
    write(inside.project / "opencode.json", {"permission": "ask"})
    log(inside, [entry("ls")])
    for by in ("reviewer", "cascade", "client"):
        log(inside, [entry("pwd")] * 5 + [entry("id", response="reject")], by=by)
    for report in (audit(), audit("--since", "2026-01-01")):
        assert scanned(report) == 1
        assert report["suggestions"] == report["friction"] == report["denials"] == []


def test_since_and_all_projects_choose_the_answers(inside, audit):
    log(inside, [entry("old"), entry("new", at=tools.iso_time(tools.now_ms()))])
    log(inside, distinct_runs(4), project="/elsewhere")
    counts = [scanned(audit(*flags)) for flags in ([], ["--since", "1d"], ["--all-projects"], ["--since", DAY])]
    assert counts == [2, 1, 6, 2]


def test_the_log_lists_every_answer_and_who_gave_it(inside, audit):
    log(inside, [entry("ls \x1b[2J")])
    log(inside, [entry("pwd")], by="reviewer")
    assert [(row["patterns"], row["by"]) for row in audit("log")] == [(["ls \x1b[2J"], "human"), (["pwd"], "reviewer")]
    assert inside.run("audit", "log").stdout.splitlines()[0].split()[2:] == ["once", "human", "bash", "ls", r"\x1b[2J"]


def test_export_writes_day_files_that_are_not_counted_again(inside, audit):
    ours, theirs = [entry("ls"), entry("ls"), entry("id", response="reject")], [entry("from the plugin")]
    path = day_file(inside, theirs)
    log(inside, ours)
    log(inside, [entry("pwd")], by="reviewer")
    for _ in range(2):
        audit("export", "--sidecar", sidecar(inside))
        assert json.loads(path.read_text()) == {"version": 1, "date": DAY, "entries": theirs + ours}
    assert scanned(audit()) == 4


def test_export_leaves_a_damaged_day_file_alone(sandbox):
    log(sandbox, [entry("ls")])
    path = write(sidecar(sandbox) / f"{DAY}.json", "{")
    done = sandbox.run("audit", "export", "--sidecar", path.parent)
    assert (done.returncode, path.read_text()) == (1, "{") and path.name in done.stderr


@pytest.mark.parametrize("schema", ["CREATE TABLE other (x)", "CREATE TABLE part (x); CREATE TABLE session (y)", None])
def test_an_unknown_host_database_is_a_note(inside, audit, schema):
    path = write(inside.home / ".local/share/opencode/opencode.db", "" if schema else "not a database" * 100)
    if schema:
        connection = tools.sqlite3.connect(path)
        connection.executescript(schema)
        connection.close()
    report = audit()
    assert not report["inferred"] and "OpenCode's database" in report["notes"][0]


def test_the_log_shows_a_command_as_it_was_typed_where_a_report_has_it(inside):
    typed = "cd src && make | tail"
    log(inside, [{**entry(""), "patterns": ["make", "tail"]}] * 2)
    body = json.dumps({"subject": f"bash: {typed}"})
    with closing(tools.Store()) as store:
        store.rows("INSERT INTO reports (id, body) SELECT id, ? FROM requests WHERE rowid = 1", body)
    assert [line.partition("bash")[2].strip() for line in inside.run("audit", "log").stdout.splitlines()] == [
        typed,
        "make · tail",
    ]


def test_the_log_takes_no_command_from_a_report_that_names_another(inside):
    log(inside, [entry("git tag v9", response="reject")])
    with closing(tools.Store()) as store:
        store.rows("INSERT INTO reports (id, body) SELECT id, ? FROM requests", '{"subject": "bash: git log -1"}')
    assert inside.run("audit", "log").stdout.split()[-3:] == ["git", "tag", "v9"]
    assert inside.json("audit", "log")[0]["command"] is None


@pytest.mark.parametrize("count", [0, 1, tools.LOG_PAGE_ROWS, tools.LOG_PAGE_ROWS + 1])
def test_the_log_is_whole_however_it_falls_into_pages(inside, count):
    entries = distinct_runs(count)
    log(inside, entries)
    assert [row["patterns"] for row in inside.json("audit", "log")] == [each["patterns"] for each in entries]
    assert len(inside.run("audit", "log").stdout.splitlines()) == max(1, count)


def test_a_lone_surrogate_in_a_rejected_command_is_counted(inside, audit):
    log(inside, [entry("rm caf\udce9", response="reject")])
    assert [row["pattern"] for row in audit()["denials"]] == ["rm caf\udce9"]


def test_a_rejection_is_held_against_the_rules_of_the_agent_that_asked(inside, audit):
    rules = {"permission": {"bash": {"*": "ask", "make": "allow"}}, "agent": {"plan": {"permission": {"bash": "ask"}}}}
    write(inside.project / "opencode.json", rules)
    log(inside, [entry("make")] * 3)
    log(inside, [entry("make", response="reject")], agent="plan")
    assert audit()["policyConcerns"] == []


def test_an_exact_pattern_is_not_credited_with_others_of_its_task(inside, audit):
    write(inside.project / "opencode.json", {"permission": {"bash": "ask"}})
    log(inside, [*[entry("npm run deploy ")] * 3, *distinct_runs(4, "npm run deploy")])
    assert audit()["totals"]["promptsSaved"] == 3
