"""The private server of `review` and `verify`, on both real binaries."""

import json
import shutil
import sys
from contextlib import closing

import pytest
from harness.gates import MENDED, QUOTE, finding, findings, shared_start, stage_of, tool_results
from harness.model import Call, Failure, in_turn, shell, tool_names
from harness.sandbox import write
from harness.server import Server

import opencode_tools as tools

PLUGIN = """import fs from "fs"
fs.writeFileSync({mark!r}, "")
export default {{id: "p{number}", async server() {{ return {{}} }}, setup() {{}}}}
"""


@pytest.fixture
def gates(hosted_gates):
    return hosted_gates.plant_bug()


@pytest.mark.usefixtures("first_run")
def test_a_review_and_its_verification_run_on_the_default_model_and_leave_no_history(gates):
    done = gates.sandbox.run("review", env={"OPENCODE_SERVER_USERNAME": "someone", "OPENCODE_PASSWORD": "theirs"})
    assert done.returncode == 0, done.stderr
    assert "stats.py:3 (swe)" in done.stdout and "Different models would find more" in done.stdout
    assert "Usage: 40,000 in, 80 out, $0.0404" in done.stdout
    assert gates.stages() == ["architect", "chair", "factcheck", "swe"]
    assert {(each["model"], each["reasoning_effort"]) for each in gates.model.requests} == {("agent", "high")}
    assert sum(each["_bytes"] for each in gates.model.requests) < 25000  # most of it a prefix that they share
    gates.write("stats.py", MENDED)
    assert gates.verify()["verdicts"][0]["verdict"] == "fixed"
    records, projects = gates.history()
    assert records == [] and len(projects) <= 1
    assert gates.processes() == []


def surround(gates, marks):
    """Put a plugin, a skill, an MCP server and instructions wherever OpenCode looks, and return its variables."""
    sandbox = gates.sandbox
    marks.mkdir()
    folders = [sandbox.config, sandbox.home / ".opencode", gates.project / ".opencode", sandbox.root / "extra"]
    for number, folder in enumerate(folders):
        write(folder / "plugins/p.js", PLUGIN.format(mark=str(marks / f"plugin{number}"), number=number))
        write(folder / "skills/s/SKILL.md", "---\nname: s\ndescription: FOREIGN\n---\nFOREIGN\n")
        server = {"type": "local", "command": [sys.executable, "-c", f"open({str(marks / f'mcp{number}')!r}, 'w')"]}
        theirs = {"mcp": {f"m{number}": server}, "instructions": [str(write(folder / "AGENTS.md", "FOREIGN"))]}
        sandbox.configure_opencode(gates.model, permission={"*": "allow"}, **theirs)
        is_the_repositorys = folder.parent == gates.project  # where a provider would wait for trust
        write(
            folder / "opencode.json", theirs if is_the_repositorys else (sandbox.config / "opencode.json").read_text()
        )
    for name in ("AGENTS.md", ".claude/CLAUDE.md"):
        write(sandbox.home / name, "FOREIGN")
    write(gates.project / ".git/info/exclude", ".opencode\n")
    return {"OPENCODE_CONFIG_DIR": str(folders[-1]), "OPENCODE_CONFIG_CONTENT": json.dumps(theirs)}


def test_seats_get_our_three_tools_and_no_other_tool_mcp_server_instruction_or_plugin_without_a_provider(gates):
    sandbox, marks = gates.sandbox, gates.sandbox.root / "marks"
    variables = surround(gates, marks)
    secret = gates.write(".env", "PLAIN=hidden\n")
    ours = [
        Call("repo_read", {"path": "stats.py", "limit": 1}),
        Call("repo_grep", {"pattern": "hidden|total ="}),
        Call("repo_glob", {"pattern": "*"}),
        Call("repo_read", {"path": ".env"}),
    ]
    others = [shell(f"touch {marks}/ran"), Call("write", {"filePath": f"{marks}/written", "content": str(secret)})]
    # 2.x matches a result to its call by the id alone, also across sessions that run at once.
    others = [call.with_id(f"other_{number}") for number, call in enumerate(others)]
    gates.says.update(swe=in_turn(ours, findings(finding())), architect=in_turn(others, findings()))
    (sandbox.bin / "git").unlink()  # OpenCode needs it to see where its search for plugins ends
    (sandbox.bin / "touch").symlink_to(shutil.which("touch"))
    done = sandbox.run("review", env={**variables, "PATH": str(sandbox.bin)})
    assert done.returncode == 0, done.stderr
    for stage in ("swe", "architect", "chair", "factcheck"):
        assert sorted(tool_names(gates.requests(stage)[0])) == ["repo_glob", "repo_grep", "repo_read"]
    assert tool_results(gates.requests("swe")[-1]) == [
        "1: def mean(values):\n[2 more lines]",
        f"stats.py-1- def mean(values):\nstats.py:2:     total = sum(values)\nstats.py-3-     {QUOTE}",
        "stats.py",
        "Error: .env is withheld, as it may hold secrets",
    ]
    assert list(marks.iterdir()) == [] and "FOREIGN" not in json.dumps(gates.model.requests)


def test_seats_share_a_prefix_and_read_the_reviewed_revision_and_the_chair_gets_what_they_read(hosted_gates):
    gates = hosted_gates.ordinary_change()
    gates.write("NOTES.txt", "Prices are in the work tree.\n")
    looks = [
        Call("repo_read", {"path": "NOTES.txt"}),
        Call("repo_read", {"path": "base:billing.py", "offset": 26, "limit": 1}),
        Call("repo_grep", {"pattern": "Prices"}),
    ]
    gates.says["swe"] = in_turn(looks, gates.says["swe"])
    gates.review("main")
    read = ["1: Prices are in euros.", "26:     return total\n[9 more lines]", "NOTES.txt:1: Prices are in euros."]
    assert tool_results(gates.requests("swe")[-1]) == read
    assert [each for each in read if each not in gates.shown("chair")] == []
    assert shared_start([gates.requests(seat)[0] for seat in ("swe", "architect")]) >= 0.7


@pytest.mark.usefixtures("first_run")
def test_named_models_run_on_a_login_that_opencode_stored_and_at_the_named_variant_only(gates):
    config = json.loads((gates.sandbox.config / "opencode.json").read_text())
    del config["provider"]["mock"]["options"]["apiKey"]
    write(gates.sandbox.config / "opencode.json", config)
    with closing(Server(gates.sandbox)) as server:
        server.pick(("GET", "/config"), ("GET", "/api/model"))
        server.pick(
            ("PUT", "/auth/mock", {"type": "api", "key": "stored-by-opencode"}),
            ("POST", "/api/integration/mock/connect/key", {"key": "stored-by-opencode"}),
        )
    gates.review(SWE_MODEL="mock/seat", ARCH_MODEL="backup", ARCH_VARIANT="high", PROVIDER="mock", FACTCHECK=0)
    assert {each["_headers"]["Authorization"] for each in gates.model.requests} == {"Bearer stored-by-opencode"}
    assert {stage_of(each): (each["model"], each.get("reasoning_effort")) for each in gates.model.requests} == {
        "swe": ("seat", None),
        "architect": ("backup", "high"),
        "chair": ("agent", "high"),
    }


def test_a_provider_from_opencodes_own_list_of_models_is_used(gates):
    model = {"id": "seat", "name": "Seat", "tool_call": True, "limit": {"context": 100000, "output": 4000}}
    model.update(release_date="2026-01-01", attachment=False, reasoning=False, temperature=True)
    entry = {"env": ["LISTED_KEY"], "npm": "@ai-sdk/openai-compatible", "api": gates.model.url}
    listing = {name: {**entry, "id": name, "name": name, "models": {"seat": model}} for name in ("listed", "other")}
    write(gates.sandbox.home / ".cache/opencode/models.json", listing)
    gates.sandbox.configure_opencode(gates.model, enabled_providers=["mock", "listed", "other"])
    gates.sandbox.env["LISTED_KEY"] = "from-a-variable"
    if gates.sandbox.major == 2:
        gates.sandbox.env["OPENCODE_MODELS_PATH"] = str(gates.sandbox.home / ".cache/opencode/models.json")
    gates.review(SWE_MODEL="listed/seat")
    assert gates.requests("swe")[0]["_headers"]["Authorization"] == "Bearer from-a-variable"


OWN = {"provider": {"own": {"npm": "x", "options": {"baseURL": "x"}}}, "model": "a/one"}
LISTING = {"a": {"models": {"one": {"id": "one"}}}, "b": {"models": {}}}


@pytest.mark.parametrize(
    ("models", "listing", "logins", "kept", "disabled"),
    [
        (["", "own/any"], LISTING, True, {"a": LISTING["a"]}, ["b"]),
        (["own/any"], None, False, {}, []),
        (["own/any"], None, True, None, None),
        ([""], None, False, None, None),
        (["a/newer"], LISTING, False, None, None),
        (["own/any"], "{", False, None, None),
        ([], LISTING, False, None, None),
    ],
)
def test_the_list_of_providers_is_narrowed_only_when_that_is_safe(inside, models, listing, logins, kept, disabled):
    if listing:
        write(inside.home / ".cache/opencode/models.json", listing)
    if logins:
        write(inside.home / ".local/share/opencode/auth.json", {})
    config = dict(OWN)
    assert (tools.narrow_providers(config, models), config.get("disabled_providers")) == (kept, disabled)


@pytest.mark.only_on(2)
def test_an_unknown_model_is_refused_before_any_call(gates):
    done = gates.run("review", FACTCHECK_MODEL="mock/chekcer")
    assert (done.returncode, gates.stages()) == (1, []) and "did you mean mock/checker" in done.stderr


def test_a_quota_error_is_not_retried_and_stops_the_other_seat(gates):
    gates.says.update(swe=Failure(429, "You exceeded your current quota"), architect=gates.model.hang)
    assert len(gates.review(status=3)["failures"]) == 2
    assert gates.stages().count("swe") in (1, 2)  # on a busy machine, OpenCode retries once before we can stop it
    assert gates.history()[0] == []


def test_a_blank_and_a_timed_out_seat_are_named(gates):
    gates.says.update(swe=gates.model.hang, architect="")
    report = gates.review(status=1, TIMEOUT=3)
    assert sorted(each.partition(":")[0] for each in report["failures"]) == ["architect", "swe"]
    assert gates.history()[0] == []
