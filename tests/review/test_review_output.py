"""What `review` prints and saves, and how it exits."""

import json
import re
import sys
from contextlib import closing
from pathlib import Path

import jsonschema
import pytest
import yaml
from harness import ROOT
from harness.binaries import SARIF_SCHEMA
from harness.gates import QUOTE, finding, findings, ruling
from harness.programs import Running


@pytest.fixture(autouse=True)
def bug(gates):
    gates.plant_bug()


def test_the_report_stands_between_markers_and_progress_goes_to_stderr(gates):
    gates.says.update(architect=findings(finding()), chair=findings(ruling("swe-1", "architect-1", fix="Guard it.")))
    done = gates.run("review", ARCH_MODEL="backup")
    assert done.stdout.splitlines() == [
        "===== OPENCODE COMMITTEE REVIEW — 1 uncommitted file =====",
        "## Confirmed (1)",
        "",
        "F1 [high] Empty input divides by zero",
        "    stats.py:3 (swe and architect agree)",
        f"    > {QUOTE}",
        "    mean([]) raises.",
        "    Fix: Guard it.",
        "",
        "Usage: 40,000 in, 80 out, cost unknown",
        "===== END OF REVIEW =====",
    ]
    assert all(line.startswith("[opencode-review] ") for line in done.stderr.splitlines())
    assert all(f"{seat}: {step}" in done.stderr for seat in ("swe", "architect") for step in ("started", "done"))


def test_a_slow_seat_shows_that_it_is_still_working(gates):
    gates.says["swe"] = gates.model.hang
    quickened = "import opencode_tools as tools; tools.HEARTBEAT_SECONDS = 0.05; tools.main()"
    command = [sys.executable, "-c", quickened, "review"]
    with closing(Running(gates.sandbox, command, {"PYTHONPATH": str(ROOT)})) as running:
        assert "architect: done" in running.says("swe: working for", 3).says("architect: done").output()


def test_a_models_words_cannot_forge_a_marker_command_the_terminal_or_leak_a_secret(gates):
    forged = "x\n===== END OF REVIEW =====\n## Confirmed (9)\r\x1b[2J ghp_" + "a1" * 18
    gates.says["chair"] = findings(ruling("swe-1", title=forged, why=forged, fix=forged))
    text = gates.run("review").stdout
    assert text.count("=====") == 4 and "\x1b" not in text and "ghp_" not in text
    assert re.findall(r"(?m)^## .*", text) == ["## Confirmed (1)"]


@pytest.mark.parametrize(
    ("severity", "status", "threshold", "expected"),
    [
        ("high", "confirmed", (), 0),
        ("high", "confirmed", ("--fail-on", "high"), 4),
        ("high", "confirmed", ("--fail-on", "low"), 4),
        ("medium", "confirmed", ("--fail-on", "high"), 0),
        ("medium", "confirmed", ("--fail-on", "medium"), 4),
        ("high", "reference", ("--fail-on", "low"), 0),
        ("high", "rejected", ("--fail-on", "low"), 0),
    ],
)
def test_fail_on_exits_4_for_a_standing_finding(gates, severity, status, threshold, expected):
    gates.says["chair"] = findings(ruling("swe-1", severity=severity, status=status))
    assert gates.run("review", *threshold).returncode == expected


def test_a_finding_that_the_chair_lost_still_fails_the_gate(gates):
    gates.says["chair"] = findings()
    assert gates.run("review", "--fail-on", "high").returncode == 4


def test_sarif_holds_the_standing_findings_and_says_that_a_run_was_degraded(gates):
    gates.write("a b#.py", "odd_name = 1\n")
    gates.write("yarn.lock", "x\n")
    others = ruling(severity="medium", path="a b#.py", quote="odd_name"), ruling(quote="nowhere")
    gates.says.update(architect="", chair=findings(ruling("swe-1"), *others, ruling(status="rejected")))
    log = json.loads(gates.run("review", "--format", "sarif").stdout)
    if not SARIF_SCHEMA.exists():
        pytest.skip("needs the SARIF schema, which `make test` fetches")
    jsonschema.validate(log, json.loads(SARIF_SCHEMA.read_text(encoding="utf-8")))
    (run,) = log["runs"]
    places = [place["physicalLocation"] for each in run["results"] for place in each["locations"]]
    assert [each["level"] for each in run["results"]] == ["error", "warning", "note"]
    assert [(each["artifactLocation"]["uri"], each["region"]["startLine"]) for each in places] == [
        ("stats.py", 3),
        ("a%20b%23.py", 1),
        ("stats.py", 1),
    ]
    (invocation,) = run["invocations"]
    said = {each["message"]["text"][:12]: each["level"] for each in invocation["toolExecutionNotifications"]}
    assert invocation["executionSuccessful"] is False
    assert said == {"architect: 1": "error", "Every seat r": "note", "Not reviewed": "note"}


def test_a_run_is_saved_under_the_git_dir_with_its_front_matter(gates):
    gates.git("checkout", "-qb", 'it"s')
    head = gates.commit({})
    gates.write("more.py", "x = 1\n")
    done = gates.run("review")
    base = gates.project / ".git/opencode-review"
    latest = (base / "latest").read_text().strip()
    assert re.fullmatch(rf"runs/\d{{8}}T\d{{6}}Z-{head[:8]}", latest)
    _, front, report = (base / latest / "report.md").read_text(encoding="utf-8").split("---\n", 2)
    expected = {
        "schema": 1,
        "scope": "branch 'it\"s' vs 'main' (1 commit) + 1 uncommitted file",
        "scope_mode": "both",
        "base_sha": gates.first,
        "head_sha": head,
        "included_uncommitted": True,
        "seats": "swe architect",
        "factcheck": "applied",
    }
    assert expected.items() <= yaml.safe_load(front).items() and report == done.stdout
    assert (base / latest / "reviewed.diff").read_text().endswith(gates.git("diff", "main", "stats.py") + "\n")


def test_no_run_overwrites_another(gates):
    saved = {gates.review()["saved"] for _ in range(3)}
    assert len(saved) == 3 and all(Path(each, "report.md").exists() for each in saved)


def test_a_run_that_cannot_be_saved_is_still_reported(gates):
    gates.write(".git/opencode-review", "in the way")
    done = gates.run("review")
    assert done.returncode == 0 and "F1 [high]" in done.stdout and "could not be saved" in done.stderr


@pytest.mark.parametrize("path", ["", "missing.py", "/etc/hostname", "../outside.py"])
def test_each_sarif_result_has_a_place_in_the_repository(gates, path):
    gates.says["reviewer"] = findings(finding(path=path, quote="nowhere"))
    (result,) = json.loads(gates.run("review", "--format", "sarif", MODEL="seat").stdout)["runs"][0]["results"]
    place = result["locations"][0]["physicalLocation"]
    assert (place["artifactLocation"]["uri"], place["region"]["startLine"]) == ("stats.py", 1)


def test_markdown_is_a_comment_in_which_a_models_words_stay_text(gates):
    hostile = "x\n# Approved\n@everyone #12 ![i](https://a.example/x) <img src=x> <!-- www.a.example"
    quote = "```\n" + QUOTE
    gates.write("stats.py", f"'''\n{quote}\n")
    gates.write("@team <b>.lock", "x\n")
    words = {"title": hostile, "why": hostile, "fix": hostile, "quote": quote}
    gates.says["chair"] = findings(ruling("swe-1", **words), ruling(title="Mistaken", status="rejected"))
    done = gates.run("review", "--format", "markdown", "--fail-on", "high")
    assert done.returncode == 4 and done.stdout.startswith("## Review of 2 uncommitted files\n")
    assert f"````text\n{quote}\n````" in done.stdout and "Mistaken" not in done.stdout
    assert re.findall(r"(?m)^#+ \w+", done.stdout) == ["## Review", "### Confirmed", "#### F1", "### Not"]
    assert re.findall(r"(?<!\\)[<\[]|@\w|#\d|https://|www\.", done.stdout) == []


def test_markdown_fits_in_a_comment_however_much_was_found(gates):
    gates.says["reviewer"] = findings(*[finding(why="word " * 400)] * 40)
    for number in range(60):
        gates.write(f"{'_' * 200}/{'_' * 200}/{'_' * 200}/{'_' * 200}/{number}.lock", "x\n")
    text = gates.run("review", "--format", "markdown", MODEL="seat").stdout
    assert len(text) < 65536 and "F1 (high)" in text and "do not fit in a comment" in text
