"""Every command in the manual runs, every example parses, and every link leads somewhere."""

import contextlib
import json
import os
import re
import shlex
import sys
from typing import get_args

import pytest
from conftest import need
from harness import CLI, ROOT, binaries
from harness.model import transcript, verdict
from harness.sandbox import Sandbox, write

import opencode_tools as tools

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FINDING = {"title": "Off by one", "severity": "low", "path": "a.py", "quote": "x = 2", "why": "It was 1."}
ANSWERS = {
    '"safe"': json.loads(verdict(True)),
    '"verdicts"': {"verdicts": [{"id": "F1", "verdict": "fixed", "evidence": "Gone."}], "unrequested": []},
    '"drop"': {"drop": []},
    '"from"': {"findings": [{**FINDING, "status": "confirmed", "from": ["swe-1", "architect-1"]}]},
    "": {"findings": [FINDING]},
}
TAKE_CHECKPOINT = (
    "import os, sys; sys.path.insert(0, sys.argv[1]); import opencode_tools as tools; "
    "tools.Checkpoints(os.getcwd()).take('message')"
)

ENDED_CONVERSATION = (
    "INSERT INTO conversations (root, at, project, owner, state, why, since) "
    "VALUES ('ses_1', 1, ?, 'gone', 'ended', 'finished', 1)"
)
RUN_STATEMENT = (
    "import os, sys; sys.path.insert(0, sys.argv[1]); import opencode_tools as tools; "
    "tools.Store().rows(sys.argv[2], os.getcwd())"
)


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def answer(request):
    """The form of the answer is given in the system prompt, or for a stage of a review at the end of its question."""
    asked = transcript({"messages": request["messages"][:2]})
    return json.dumps(next(reply for mark, reply in ANSWERS.items() if mark in asked))


@pytest.mark.host
@pytest.mark.parametrize("page", [page for page in PAGES[1:] if blocks(page, "sh")], ids=lambda page: page.name)
def test_each_command_of_a_page_runs(page, tmp_path, model):
    if not binaries.location(2).exists():
        pytest.skip("needs OpenCode 2.x, which `make test` fetches")
    sandbox = Sandbox(tmp_path, 2)
    model.answers["judge"] = answer
    sandbox.configure_opencode(model, permission={"bash": "ask"})
    endpoint = {"baseURL": model.url}
    sandbox.configure(
        reviewer={**endpoint, "model": "judge"},
        review={**endpoint, "defaultModel": "judge"},
        notify=True,
        notifyCommand=["true"],
    )
    write(sandbox.bin / "opencode-tools", f'#!/bin/sh\nexec {shlex.join(CLI)} "$@"\n').chmod(0o755)
    sandbox.commit({"a.py": "x = 1\n"})
    if page.name == "undo.md":
        assert sandbox.run("-c", TAKE_CHECKPOINT, str(ROOT), cli=[sys.executable]).returncode == 0
    if page.name == "away.md":
        assert sandbox.run("-c", RUN_STATEMENT, str(ROOT), ENDED_CONVERSATION, cli=[sys.executable]).returncode == 0
    write(sandbox.project / "a.py", "x = 2\n")
    for block in blocks(page, "sh"):
        for line in filter(None, block.replace("\\\n", "").split("\n")):
            done = sandbox.run("-c", line, cli=["bash", "-o", "pipefail"])
            assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"


def test_the_readmes_commands_are_ours_or_makes(sandbox):
    """`make test` runs this test, and `start`, `install` and the demo each have tests in a terminal."""
    need("make")
    lines = [shlex.split(line, comments=True) for block in blocks(PAGES[0], "sh") for line in block.splitlines()]
    assert lines
    for words in lines:
        if words[0] == "make":
            done = sandbox.run("--dry-run", *words[1:], cli=["make"], cwd=ROOT)
        else:
            assert words[:2] == ["python3", "opencode_tools.py"]
            done = sandbox.run(*words[2:], "--help")
        assert done.returncode == 0, words


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_examples_are_valid(page, inside):
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", re.sub(r"(?ms)^```.*?^```", "", page.read_text())):
        assert os.path.exists(page.parent / target), target
    for block in blocks(page, "jsonc?"):
        if re.match(r'\{\s*(?://.*\s*)*"(?:projects|reviewer|todo|away|checks|review|notif\w+)":', block):
            write(inside.config / "opencode-tools.jsonc", block)
            settings = tools.load_settings(".")
            assert (settings.errors, [each for each in settings.warnings if "unknown" in each]) == ({}, [])
    for block in blocks(page, "yaml"):
        write(inside.config / "WATCHDOG.yml", block)
        assert [each for each in tools.AdvisorSettings(".").warnings if "imported" not in each] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_name_headings_that_exist(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text()):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / (target or page.name)).read_text())
        assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], target


def test_the_example_cases_for_eval_can_be_built(tmp_path, inside):
    lines = [line for block in blocks(ROOT / "docs/reviewer.md", "json") for line in block.splitlines()]
    cases = [json.loads(line) for line in lines if line.startswith('{"name"')]
    assert cases
    for case in cases:
        assert tools.eval_record_fault(case) == ""
        assert tools.eval_evidence(case, str(tmp_path / case["name"]), tools.load_settings(".")).referral is None


def names_in_tables(heading):
    """The names in the first column of the tables under one heading of away.md."""
    section = (ROOT / "docs/away.md").read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return {name for cell in re.findall(r"(?m)^\| (.*?) \|", section) for name in re.findall(r"`(\w+)`", cell)}


def test_each_field_of_the_report_is_explained(inside):
    with contextlib.closing(tools.Store()) as store:
        store.rows(ENDED_CONVERSATION, os.getcwd())
    assert names_in_tables("The report") == set(tools.build_report("ses_1"))


def test_each_outcome_and_each_field_of_the_endings_is_explained():
    assert names_in_tables("Outcomes") == set(get_args(tools.Outcome))
    assert names_in_tables("rules/endings.json") == set(tools.rule_table("endings")) - {"about"}


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []
