"""Every command in the manual runs, every example parses, and every link leads somewhere."""

import ast
import contextlib
import json
import os
import re
import shlex
import sys
from typing import get_args

import pytest
from conftest import need
from harness import CACHED_CLI, MODULE, ROOT, binaries, ntfy
from harness.model import transcript, verdict
from harness.sandbox import Sandbox, write

import opencode_tools as tools

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CHANGELOG = ROOT / "CHANGELOG.md"
GUIDE = ROOT / "docs/guide.md"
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


def transcripts(page):
    """Each of our commands that a page shows behind a `$`, with the output below it."""
    shown = r"(?m)^\$ (opencode-tools .*)\n((?:(?!\$ ).*\n)*)"
    return [each for block in blocks(page, "text") for each in re.findall(shown, block)]


def readers_sandbox(tmp_path, model):
    """A project in ~/shop with one commit, OpenCode 2.x, scripted models and the command on PATH."""
    if not binaries.location(2).exists():
        pytest.skip("needs OpenCode 2.x, which `make test` fetches")
    sandbox = Sandbox(tmp_path, 2)
    sandbox.project = sandbox.new_project("home/shop")
    model.answers["judge"] = answer
    sandbox.configure_opencode(model, permission={"bash": "ask"})
    endpoint = {"baseURL": model.url}
    sandbox.configure(
        reviewer={**endpoint, "model": "judge"},
        review={**endpoint, "defaultModel": "judge"},
        notify=True,
        notifyCommand=["true"],
    )
    write(sandbox.bin / "opencode-tools", f'#!/bin/sh\nexec {shlex.join(CACHED_CLI)} "$@"\n').chmod(0o755)
    sandbox.commit({"a.py": "x = 1\n"})
    return sandbox


def take_checkpoint(sandbox):
    assert sandbox.run("-c", TAKE_CHECKPOINT, str(ROOT), cli=[sys.executable]).returncode == 0


def end_conversation(sandbox):
    assert sandbox.run("-c", RUN_STATEMENT, str(ROOT), ENDED_CONVERSATION, cli=[sys.executable]).returncode == 0


@pytest.mark.host
@pytest.mark.parametrize("page", [page for page in PAGES[1:] if blocks(page, "sh")], ids=lambda page: page.name)
def test_each_command_of_a_page_runs(page, tmp_path, model):
    sandbox = readers_sandbox(tmp_path, model)
    if page.name == "undo.md":
        take_checkpoint(sandbox)
    if page.name == "away.md":
        end_conversation(sandbox)
    write(sandbox.project / "a.py", "x = 2\n")
    for block in blocks(page, "sh"):
        for line in filter(None, block.replace("\\\n", "").split("\n")):
            done = sandbox.run("-c", line, cli=["bash", "-o", "pipefail"])
            assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"


@pytest.mark.host
def test_the_guides_commands_run_in_order_and_print_what_it_shows(tmp_path, model):
    """Flags stand in for what the reader types at a prompt. Output is compared where no agent's run shapes it."""
    typed = {"setup": "setup --level routine --model judge --yes", "undo": "undo --yes"}
    sandbox = readers_sandbox(tmp_path, model)
    take_checkpoint(sandbox)
    end_conversation(sandbox)
    steps = [(line.removeprefix("opencode-tools "), shown) for line, shown in transcripts(GUIDE)]
    assert {"setup", "away on", "status", "report", "undo", "review", "verify"} <= dict(steps).keys()
    with ntfy.serving(tmp_path / "ntfy") as server:
        for line, shown in steps:
            write(sandbox.project / "a.py", "x = 3\n" if line == "verify" else "x = 2\n")
            done = sandbox.run(*shlex.split(re.sub(r"https?://\S+", server.url, typed.get(line, line))))
            assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
            if line.startswith(("reviewer check", "away", "setup --phone")):
                assert re.fullmatch(".*".join(map(re.escape, shown.split("…"))), done.stdout, re.S), done.stdout


def test_the_readme_shows_the_guides_report():
    [report] = transcripts(PAGES[0])
    assert report in transcripts(GUIDE)


@pytest.mark.parametrize("level", ["reads", "routine", "sandbox"])
def test_each_level_treats_the_examples_as_the_page_on_protection_says(level, inside, monkeypatch, capsys):
    def treatment(command):
        assert tools.dispatch(["reviewer", "check", "--local", command]) == 0
        printed = capsys.readouterr().out
        if printed.startswith("unsafe") or "never approved automatically" in printed:
            return "only you"
        return "approved" if printed.startswith("safe") else "asked"

    monkeypatch.setattr(tools, "sandbox_obstacle", lambda _folder: "")  # the commands are only rated
    inside.commit({"cart.py": "x = 1\n", "Makefile": "test:\n\ttrue\n", ".gitignore": "data/\n.env\n"})
    inside.git("remote", "add", "origin", "git@example.com:acme/shop.git")
    for name in ("data/dev.db", ".env"):
        write(inside.project / name, "text\n")
    inside.configure(
        reviewer={"autoApprove": "rules", "routine": level != "reads"}, sandbox={"enabled": level == "sandbox"}
    )
    text = (ROOT / "docs/protection.md").read_text()
    heading, *rows = (row.split(" | ") for row in re.findall(r"(?m)^\| (.*) \|$", text))
    said = {row[1].strip("`"): row[heading.index(f"`{level}`")] for row in rows}
    assert said
    assert {command: treatment(command) for command in said} == said


def test_the_messages_that_troubleshooting_quotes_are_the_products():
    nodes = ast.walk(ast.parse(MODULE.read_text()))
    texts = "\0".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    symptoms = re.findall(r"(?m)^\| (.*?) \|", (ROOT / "docs/troubleshooting.md").read_text())
    quoted = [part for cell in symptoms for quote in re.findall(r'"(.*?)"', cell) for part in quote.split(" … ")]
    assert quoted
    assert [each for each in quoted if each not in texts] == []


def test_the_readmes_commands_are_ours_or_makes(sandbox):
    """`make test` runs this test. `make run`, the demo, pipx and `setup` each have tests that really run them."""
    need("make")
    lines = [shlex.split(line, comments=True) for block in blocks(PAGES[0], "sh") for line in block.splitlines()]
    assert lines
    for words in lines:
        if words[0] == "make":
            done = sandbox.run("--dry-run", *words[1:], cli=["make"], cwd=ROOT)
        elif words == ["pipx", "install", "."]:
            continue
        else:
            done = sandbox.run(*words[words.index("opencode-tools") + 1 :], "--help")
        assert done.returncode == 0, words


@pytest.mark.parametrize("page", [*PAGES, CHANGELOG], ids=lambda page: page.name)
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


@pytest.mark.parametrize("page", [*PAGES, CHANGELOG], ids=lambda page: page.name)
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
