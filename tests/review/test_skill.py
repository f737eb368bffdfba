"""The agent skill: valid, loaded by OpenCode, and with commands that run as written."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import closing

import pytest
from harness import ROOT, binaries, until
from harness.gates import MENDED, tool_results
from harness.model import Call, shell
from harness.server import Server

PLACES = (".config/opencode/skills/opencode-tools", ".claude/skills/opencode-tools")


def commands_in(text):
    return [line for block in re.findall(r"(?s)```sh\n(.*?)```", text) for line in block.splitlines()]


def install(sandbox, *arguments):
    done = sandbox.run("install", *arguments)
    assert done.returncode == 0, done.stderr


def test_the_skill_is_valid_as_shipped_and_as_installed(sandbox):
    validator = shutil.which("agentskills", path=os.path.dirname(sys.executable))
    if not validator:
        pytest.skip("needs agentskills, from skills-ref")
    install(sandbox)
    for folder in (ROOT / "skill/opencode-tools", *(sandbox.home / each for each in PLACES)):
        done = subprocess.run([validator, "validate", folder], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("major", "in_project"),
    [(1, False), (2, True)],  # a project's skill differs only in the path of the module
    ids=["1.x-user", "2.x-project"],
    indirect=["major"],
)
@pytest.mark.host
def test_its_commands_run_with_only_python3_on_path(hosted_gates, in_project):
    gates, sandbox = hosted_gates, hosted_gates.sandbox
    install(sandbox, *(["--project"] if in_project else []))
    gates.commit({})
    for folder, name, target in (("only", "python3", sys.executable), (".opencode/bin", "opencode", None)):
        (sandbox.home / folder).mkdir(parents=True)
        (sandbox.home / folder / name).symlink_to(os.path.realpath(target or binaries.location(sandbox.major)))
    gates.plant_bug()
    printed = []
    skill = (gates.project if in_project else sandbox.home) / PLACES[1] / "SKILL.md"
    for line in commands_in(skill.read_text()):
        done = sandbox.run("-c", line, cli=["/bin/sh"], env={"PATH": str(sandbox.home / "only")})
        assert done.returncode == 0 and "not found" not in done.stderr, line + done.stderr
        printed.append(done.stdout)
        gates.write("stats.py", MENDED)
    review, verify, audit, _patch = printed
    assert "F1 [high]" in review and "F1 [fixed]" in verify
    assert set(re.findall(r"`(suggestions|ruleProblems|inferred|notes)`", skill.read_text())) <= set(json.loads(audit))


def test_an_agent_loads_the_skill_and_runs_its_review_in_its_own_shell(hosted_gates):
    gates, model = hosted_gates.plant_bug(), hosted_gates.model
    gates.configure(defaultModel="mock/seat")
    install(gates.sandbox)
    del model.answers["agent"]
    load = Call("skill", {"name" if gates.sandbox.major == 1 else "id": "opencode-tools"})
    task = model.script(load, lambda request: shell(commands_in(tool_results(request)[0])[0]))
    with closing(Server(gates.sandbox)) as server:
        server.start(task)
        until(lambda: len(model.calls("agent")) == 3, 120, server.log.read_text)
    first, _, last = model.calls("agent")
    assert "Have a committee of models review" in json.dumps(first)
    assert "F1 [high] Empty input divides by zero" in tool_results(last)[1]
