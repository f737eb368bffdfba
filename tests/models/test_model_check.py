"""`doctor --models` at an endpoint."""

import json
import re
from contextlib import closing

import pytest
from harness.endpoint import KEY, refusal, whole
from harness.gates import tool_results
from harness.model import USAGE, Call, ScriptedModel, tool_names

import opencode_tools as tools


def obeys(request):
    results = tool_results(request)
    if not results:
        return Call("repo_glob", {"pattern": "*"})
    return whole(content=results[0], usage={**USAGE, "cost": 0.002})


@pytest.fixture
def doctor(inside, monkeypatch, capsys):
    """Run it with these settings and no OpenCode, and return the status and the detail of each model's check."""
    monkeypatch.setenv("PATH", str(inside.bin))
    monkeypatch.setattr(tools, "USUAL_PROGRAM_FOLDERS", ())
    tools.refused_fields.cache_clear()

    def run(**settings):
        inside.configure(**settings)
        tools.dispatch(["doctor", "--models", "--format", "json"])
        checks = json.loads(capsys.readouterr().out)["checks"]
        return [(each["status"], each["detail"]) for each in checks if each["part"] == "models"]

    return run


def test_each_model_is_called_once_with_a_tool_that_shows_nothing_of_the_project(doctor, inside, model):
    inside.commit({"private.py": ""})
    model.answers.update(judge=obeys, chair=obeys)
    checks = doctor(
        reviewer={"baseURL": model.url, "model": "judge"},
        review={"baseURL": model.url, "defaultModel": "judge", "chairModel": "chair"},
    )
    assert [status for status, _ in checks] == ["ok"] * 3
    assert re.fullmatch(r"reviewer: judge at the provider 127.0.0.1 answered in [\d.]+ s; .*\$0.0020", checks[0][1])
    assert [each["model"] for each in model.requests] == ["judge", "judge", "chair", "chair"]
    assert tool_names(model.requests[0]) == ["repo_glob"] and "private.py" not in json.dumps(model.requests)


def test_the_same_name_at_another_endpoint_is_another_model(doctor, model):
    with closing(ScriptedModel()) as other:
        model.answers["judge"], other.answers["judge"] = obeys, refusal(404, "No such model")
        checks = doctor(
            reviewer={"baseURL": model.url, "model": "judge"}, review={"baseURL": other.url, "defaultModel": "judge"}
        )
    assert [status for status, _ in checks] == ["ok", "failed"]


@pytest.mark.parametrize(
    ("reply", "status", "said"),
    [
        ("Hello.", "warning", "did not use its tool"),
        (refusal(401, f"Wrong key {KEY}"), "failed", "Wrong key [REDACTED]. Check apiKey"),
        (refusal(429, "Slow down", {"Retry-After": "600"}), "failed", "try again in 10m"),
        (Call("repo_glob", {"pattern": "*"}), "failed", "without answering"),
    ],
)
def test_a_model_that_does_not_work_is_told_apart(doctor, model, reply, status, said):
    model.answers["judge"] = reply
    [check] = doctor(reviewer={"baseURL": model.url, "model": "judge", "apiKey": KEY})
    assert check[0] == status and said in check[1]
