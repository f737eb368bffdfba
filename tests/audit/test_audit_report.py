"""The audit's report, its rule check, `audit explain`, and running it unattended."""

import json
import shutil
import sys

import pytest
from harness import CACHED_CLI, MODULE
from harness.answers import DAY, day_file, distinct_runs, entry, log
from harness.sandbox import write

import opencode_tools as tools

ASK = {"permission": {"bash": {"*": "ask"}}}


def test_the_json_keeps_the_old_reports_keys(inside, audit):
    own = write(inside.config / "opencode.json", {})
    project = write(inside.project / "opencode.json", ASK)
    day_file(
        inside,
        [entry("make", response="always"), entry("tool", "id", response="reject")]
        + [entry("pwd", "pwd"), entry("pwd"), entry("pwd", "who"), entry("who")]
        + [entry("*", permission="tracker_close", response="always")] * 2,
    )
    report = audit()
    change = {"file": str(project), "key": 'permission.bash["make"]', "from": "ask", "to": "allow"}
    assert tools.parse_time(report["generatedAt"]) and report["sidecarDir"].endswith("opencode-permission-log")
    assert report["configSources"] == {"global": str(own), "project": str(project)}
    assert report["totals"].items() >= {"entriesScanned": 8, "days": 1, "dateRange": {"from": DAY, "to": DAY}}.items()
    assert report["loosening"] == [
        {"permission": "bash", "pattern": "make", "occurrences": 1, "currentVerdict": "ask", "suggestedChange": change}
    ]
    assert [row["pattern"] for row in report["denials"]] == ["id", "tool"]
    assert [(row["pattern"], row["occurrences"]) for row in report["friction"]] == [("pwd", 3)]
    for name in ("policyConcerns", "ambiguous"):
        assert [(row["permission"], row["occurrences"]) for row in report[name]] == [("tracker_close", 2)]


def test_a_rejected_command_that_the_rules_now_allow_is_a_concern(inside, audit):
    log(inside, [entry("tool", response="reject")])
    assert [row["pattern"] for row in audit()["policyConcerns"]] == ["tool"]


def test_a_large_report_comes_whole_through_a_pipe(sandbox):
    day_file(sandbox, [entry(f"tool {n}", response="reject") for n in range(3000)])
    assert len(sandbox.json("audit", cli=CACHED_CLI)["denials"]) == 3000


def test_the_text_leads_with_what_to_do_fits_a_screen_and_charts_the_days(sandbox):
    path = write(sandbox.project / "opencode.json", {"permission": {"bash": {"*": "ask", "node *": "allow"}}})
    entries = [entry(f"tool {n}", response=reply) for n in range(30) for reply in ("once",) * 3 + ("always",)]
    entries += [entry(f"\x1b[2J{n}" + "x" * 300, response="reject") for n in range(30)]
    entries += [entry("*", permission="tracker_close", response="always"), entry("ls", at="2026-03-03T00:00:00Z")]
    day_file(sandbox, entries)
    lines = sandbox.run("audit").stdout.splitlines()
    assert lines[0].startswith("To do: add 10 rules to save 40 of 152 prompts") and "mend 1 rule" in lines[0]
    assert len(lines) <= 24 and max(map(len, lines[2:])) <= 120
    assert "  █·▁" in lines and "\x1b" not in "".join(lines)
    assert lines[1] == f"In {path}, after line 4, add:"
    old = path.read_text().splitlines()
    pasted = tools.parse_jsonc("\n".join(old[:4] + lines[2:12] + old[4:]))
    assert len(pasted["permission"]["bash"]) == 12


def test_the_text_shows_no_key_that_shares_a_line_with_the_rules(sandbox):
    write(sandbox.project / "opencode.json", json.dumps({**ASK, "apiKey": "sk-" + "A1" * 15}))
    day_file(sandbox, distinct_runs())
    text = sandbox.run("audit").stdout
    assert '"go test *": "allow"' in text and "A1A1" not in text


@pytest.mark.parametrize(
    ("permission", "expected"),
    [
        ({"bash": {"git push *": "deny", "*": "ask"}}, [("shadowed", "git push *")]),
        ({"bash": {"git": "deny", "git *": "ask"}}, [("shadowed", "git")]),
        ({"bash": "deny", "*": "ask"}, [("shadowed", "*")]),
        ({"bash": {"*": "ask", "git *": "ask", "git push *": "deny", "go test *": "allow"}}, []),
        ({"edit": {"**/*.md": "allow"}}, [("double-star", "**/*.md")]),
        ({"edit": {"/srv/*": "deny"}, "external_directory": {"/srv/*": "deny"}}, [("absolute", "/srv/*")]),
        ({"edits": "deny"}, [("never", "*")]),
        ({"edits": {"migrations/*": "deny"}, "tracker_close": "deny"}, [("never", "migrations/*")]),
        ({"bash": "allow"}, [("arbitrary-code", "*")]),
        ({"bash": {"python3 -c *": "allow", "python3 tool.py *": "allow"}}, [("arbitrary-code", "python3 -c *")]),
        ({"bash": {"uv *": "allow", "xargs *": "deny"}}, [("arbitrary-code", "uv *")]),
        ({"bash": {"* --help": "allow"}}, [("arbitrary-code", "* --help")]),
    ],
)
def test_the_rule_check_finds_rules_that_do_not_mean_what_they_say(inside, audit, permission, expected):
    write(inside.project / "opencode.json", {"permission": permission})
    assert [(each["kind"], each["pattern"]) for each in audit()["ruleProblems"]] == expected


def test_the_rule_check_knows_that_a_list_of_rules_has_no_bash(inside, audit):
    write(inside.project / "opencode.json", {"permissions": [{"action": "bash", "resource": "*", "effect": "deny"}]})
    assert [each["kind"] for each in audit()["ruleProblems"]] == ["never"]


@pytest.mark.parametrize(
    ("arguments", "action", "pattern", "file"),
    [
        (["bash", "git push origin"], "deny", "git push *", "opencode.json"),
        (["shell", "ls"], "ask", "*", "opencode.json"),
        (["bash", "git push", "--agent", "helper"], "allow", "git *", ".opencode/agent/helper.md"),
        (["write", "a.py", "--agent", "plan"], "deny", "*", None),
    ],
)
def test_explain_names_the_action_the_rule_and_the_file(inside, audit, arguments, action, pattern, file):
    write(inside.project / "opencode.json", {"permission": {"bash": {"*": "ask", "git push *": "deny"}}})
    write(inside.project / ".opencode/agent/helper.md", '---\npermission:\n  bash:\n    "git *": allow\n---\n')
    answer = audit("explain", *arguments)
    assert (answer["action"], answer["rule"]["pattern"]) == (action, pattern)
    assert answer["file"] == (file and str(inside.project / file))


def test_explain_says_when_opencode_skips_a_rule(sandbox):
    write(sandbox.project / "opencode.json", {"permission": {"bash": "never"}})
    assert "permission.bash must be allow, ask or deny" in sandbox.run("audit", "explain", "bash", "ls").stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["explain", "bash", "ls", "--agent", "biuld"], "did you mean build"),
        (["--project", "missing"], "not a folder"),
        (["--sidecar", "missing"], "not a folder"),
        (["--since", "lately"], "30d"),
    ],
)
def test_a_bad_argument_is_a_usage_error(sandbox, arguments, cause):
    done = sandbox.run("audit", *arguments)
    assert done.returncode == 2 and cause in done.stderr


@pytest.mark.slow
def test_the_lone_file_serves_cron_with_no_environment_but_home(sandbox):
    lone = shutil.copy(MODULE, sandbox.root / "lone é.py")
    sandbox.env = {"HOME": str(sandbox.home)}

    def cron(*flags):
        done = sandbox.run("audit", "--project", sandbox.project, *flags, cwd="/", cli=[sys.executable, lone])
        assert not done.stderr
        return done.returncode, done.stdout

    write(sandbox.project / "opencode.json", ASK)
    assert cron("--quiet", "--check") == (0, "")
    day_file(sandbox, distinct_runs())
    status, text = cron("--quiet", "--check")
    assert status == 1 and '"go test *": "allow"' in text and "█" in text
    assert cron("--quiet")[0] == 0 and cron("--patch")[1].startswith("--- a/opencode.json")


def test_the_audit_loads_neither_asyncio_nor_the_network(sandbox):
    day_file(sandbox, distinct_runs())
    script = "import sys, opencode_tools; opencode_tools.dispatch(['audit']); print(*sys.modules)"
    done = sandbox.run(cli=[sys.executable, "-S", "-c", script], env={"PYTHONPATH": str(MODULE.parent)})
    loaded = set(done.stdout.splitlines()[-1].split())
    assert "sqlite3" in loaded and not loaded & {"asyncio", "socket", "ssl", "urllib.request"}


def test_a_file_that_does_not_exist_yet_is_called_new(sandbox):
    write(sandbox.home / ".config/opencode/opencode.json", ASK)
    day_file(sandbox, distinct_runs())
    assert sandbox.run("audit").stdout.splitlines()[1].endswith("opencode.json, a new file, write:")
