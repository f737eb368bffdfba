"""The manual's GitHub Actions workflow, run as GitHub would run its step."""

import re
import textwrap

import pytest
from harness import ROOT
from harness.gates import BUGGY, Gates, finding, findings, ruling
from harness.sandbox import Sandbox, write


def workflow_script():
    workflow = re.search(r"(?ms)^```yml\n(.*?)^```", (ROOT / "docs/review.md").read_text())[1]
    return textwrap.dedent(workflow.partition("run: |\n")[2])


@pytest.mark.parametrize(
    ("depth", "status"), [([], 4), (["--depth=1", "--no-single-branch"], 1)], ids=["whole", "shallow"]
)
def test_the_workflow_comments_and_fails_on_a_high_finding(tmp_path, model, depth, status):
    gates = Gates(Sandbox(tmp_path), model)
    sandbox = gates.sandbox
    assert sandbox.run("install", "--project").returncode == 0
    gates.git("add", "-A")
    gates.git("commit", "-qm", "Install")
    gates.git("checkout", "-qb", "feature")
    gates.commit({"stats.py": BUGGY}, "Simplify")
    gates.says.update(swe=findings(finding()), chair=findings(ruling("swe-1")))
    gates.git("clone", "-q", *depth, f"file://{gates.project}", str(tmp_path / "runner"))
    gates.git("-C", str(tmp_path / "runner"), "checkout", "-q", "--detach")
    write(sandbox.bin / "gh", f'#!/bin/sh\necho "$1 $2 $3" | cat - "$5" > "{tmp_path}/comment"\n').chmod(0o755)
    (sandbox.config / "opencode-tools.json").unlink()
    (tmp_path / "temp").mkdir()
    variables = {"GITHUB_ACTIONS": "true", "GITHUB_BASE_REF": "main", "RUNNER_TEMP": str(tmp_path / "temp")}
    variables.update(NUMBER="7", REVIEW_URL=model.url, REVIEW_MODEL="seat", REVIEW_KEY="a key")

    done = sandbox.run("-c", workflow_script(), cli=["bash", "-e"], cwd=tmp_path / "runner", env=variables)

    assert done.returncode == status, done.stderr
    if status == 4:
        comment = (tmp_path / "comment").read_text()
        assert comment.startswith("pr comment 7\n## Review of")
        assert "F1 (high): Empty input divides by zero" in comment
    else:
        assert "fetch-depth: 0" in done.stderr
        assert not (tmp_path / "comment").exists()
