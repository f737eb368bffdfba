"""Which rules the audit suggests, and that each is safe and takes effect where it is put."""

import random
import subprocess

import pytest
from harness import CACHED_CLI
from harness.answers import day_file, distinct_runs, entry, log
from harness.sandbox import write

import opencode_tools as tools

ASK = {"permission": {"bash": "ask", "edit": "ask", "webfetch": "ask"}}
RULE_LIST = [{"action": "shell", "resource": "*", "effect": "ask"}]


@pytest.fixture
def suggested(inside, audit):
    def run(entries, config=ASK, major=2):
        write(inside.project / "opencode.json", config)
        log(inside, entries)
        return [(each["pattern"], each["saves"]) for each in audit("--opencode", major)["suggestions"]]

    return run


def apply_patch(sandbox, major, *flags, scope=()):
    command = ["audit", "--patch", "--opencode", str(major), *scope]
    patch = subprocess.run([*CACHED_CLI, *command], capture_output=True, check=True)
    subprocess.run(["git", "apply", *flags], input=patch.stdout, cwd=sandbox.project, check=True)
    return patch.stderr.decode()


def edits(*paths):
    return [entry(path, permission="edit") for path in paths]


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        (distinct_runs(40), [("go test *", 40)]),
        (distinct_runs(2), []),
        ([entry("go test ./...")] * 3, [("go test ./...", 3)]),
        (distinct_runs(3, "go test -race"), [("go test -race *", 3)]),
        ([entry("go test"), *distinct_runs(2)], [("go test *", 3)]),
        (distinct_runs(3) + distinct_runs(9, "git diff"), [("git diff *", 9), ("go test *", 3)]),
        (distinct_runs(3, "npm run lint"), [("npm run lint *", 3)]),
        ([entry("make test")] * 3 + distinct_runs(3, "make test"), [("make test", 3)]),
        (edits("src/a/x.py", "src/a/y.py", "src/a/b/z.py"), [("src/a/*", 3)]),
        (edits("a.py", "b.py", "c.py", ".github/a", ".github/b", ".github/c"), []),
        ([entry(f"go test ./{n}", "tail -5") for n in range(4)], [("go test *", 4), ("tail -5", 4)]),
        ([entry(f"go test ./{n}", f"tool {n}") for n in range(4)], []),
        ([entry("cat .env")] * 5, []),
        ([entry("say {env:HOME}"), entry("say a\nb"), entry("say \x1b")] * 5, []),
    ],
)
def test_the_narrowest_rules_are_ranked_by_the_prompts_they_save(suggested, entries, expected):
    assert suggested(entries) == expected


@pytest.mark.parametrize(
    "command",
    "python3|python -m pytest|node|bash -c|env|sudo|xargs|npx|uv run|rm|/bin/rm -r|git clean|git push|npm publish|"
    "curl|ssh|npm run deploy|CI=1 node|make|echo|git|unknown".split("|"),
)
def test_a_risky_command_gets_a_reason_and_no_wildcard(suggested, audit, command):
    assert suggested(distinct_runs(9, command) + [entry(f"{command} *", response="always")] * 3) == []
    (row,) = audit()["loosening"]
    assert row["reason"] and "suggestedChange" not in row


@pytest.mark.parametrize("permission", ["bash", "edit", "webfetch", "external_directory", "tracker_close"])
def test_a_bare_star_is_never_suggested(suggested, audit, permission):
    assert suggested([entry("*", permission=permission, response="always")] * 9, {"permission": "ask"}) == []
    assert not any("suggestedChange" in row for row in audit()["loosening"])


@pytest.mark.parametrize("project", [None, "/elsewhere"])
def test_a_rejection_of_any_age_or_project_rules_out_the_wildcard(inside, audit, project):
    write(inside.project / "opencode.json", ASK)
    log(inside, [entry("go test -exec x", response="reject", at="2020-01-01T00:00:00Z")], project=project)
    log(inside, distinct_runs(9) + [entry("go test ./pkg0")] * 3)
    assert [each["pattern"] for each in audit("--since", "2026-01-01")["suggestions"]] == ["go test ./pkg0"]


def test_what_is_allowed_or_denied_already_is_not_suggested(suggested):
    config = {"permission": {"bash": {"*": "ask", "go test *": "allow", "git diff *": "deny"}}}
    assert suggested(distinct_runs(5) + distinct_runs(5, "git diff"), config) == []


def test_no_rule_is_suggested_where_a_later_one_would_cover_it(suggested):
    assert suggested(distinct_runs(5), {"permission": {"bash": {"ls *": "allow"}, "*": "ask"}}) == []


@pytest.mark.parametrize(("major", "expected"), [(1, []), (2, [("https://docs.example/a/*", 3)])])
def test_patterns_for_webfetch_are_suggested_only_where_opencode_takes_them(suggested, major, expected):
    entries = [entry(f"https://docs.example/a/{n}", permission="webfetch") for n in range(3)]
    assert suggested(entries, major=major) == expected


@pytest.mark.slow
@pytest.mark.parametrize("guard", ["deny", "ask"])
def test_a_long_log_is_counted_exactly(suggested, guard):
    config = {"permission": {"bash": {"*": "ask", "go test ./pkg17*": guard}}}
    entries = distinct_runs(3000) + distinct_runs(3000, "git show") + distinct_runs(3000, "git switch")
    assert suggested(entries, config)[:2] == [("git show *", 3000), ("go test *", 3000 - 111)]


@pytest.mark.slow
@pytest.mark.parametrize("major", [1, 2])
@pytest.mark.parametrize(
    "text",
    [
        '{"permission":"ask"}',
        '{\n  "permission": {\n    "bash": "ask"\n  }\n}\n',
        '{\n\t"permission": {"*": "ask"} // kept\n}',
        '\ufeff{\r\n  "permission": {\r\n    "bash": {\r\n      "*": "ask", // kept\r\n    },\r\n  },\r\n}\r\n',
        '{"permission": {"bash": {"*": "allow", "go test *": "ask", "tool *": "ask"}}}',
        '{"permission": {"*": "ask", "bash": {"other *": "deny"}}}',
        '{"agent": {"build": {"permission": {"bash": "ask"}}}}',
    ],
)
def test_the_patch_applies_and_takes_effect(inside, audit, major, text):
    path = write(inside.project / "opencode.jsonc", text)
    day_file(inside, distinct_runs(5))
    assert audit("--opencode", major)["suggestions"] and path.read_bytes() == text.encode()
    apply_patch(inside, major)
    actions = [audit("explain", "bash", each, "--opencode", major)["action"] for each in ("go test ./new", "tool x")]
    assert actions == ["allow", "ask"] and not audit("--opencode", major)["suggestions"]
    patched = path.read_bytes().decode()
    assert patched.count("// kept") == text.count("// kept")
    assert patched.count("\r\n") == (patched.count("\n") if "\r" in text else 0)


def test_a_file_with_a_list_of_rules_gets_a_list_entry_before_its_denials(inside, audit):
    denial = {"action": "shell", "resource": "* -exec *", "effect": "deny"}
    path = write(inside.project / "opencode.json", {"permissions": [*RULE_LIST, denial]})
    day_file(inside, distinct_runs(5))
    apply_patch(inside, 2)
    added = {"action": "shell", "resource": "go test *", "effect": "allow"}
    assert tools.parse_jsonc(path.read_text()) == {"permissions": [*RULE_LIST, added, denial]}


def test_a_patch_for_the_users_own_file_says_how_to_apply_it(inside, audit):
    write(inside.config / "opencode.json", ASK)
    for name in ("one", "two"):
        log(inside, distinct_runs(5), project=inside.new_project(name))
    assert "git apply --unsafe-paths" in apply_patch(inside, 2, "--unsafe-paths", scope=["--all-projects"])
    assert audit("explain", "bash", "go test")["action"] == "allow"


@pytest.mark.slow
@pytest.mark.parametrize("scope", [[], ["--all-projects"]], ids=["here", "all"])
@pytest.mark.parametrize(
    ("major", "users"),
    [
        *((major, ASK) for major in (1, 2)),
        *((major, {"permission": "ask"}) for major in (1, 2)),
        *((major, {"permission": {"bash": {"*": "ask", "git push *": "deny"}}}) for major in (1, 2)),
        *((major, {"agent": {"build": ASK}}) for major in (1, 2)),
        (2, {"permissions": RULE_LIST}),
        (2, {"agents": {"build": {"permissions": RULE_LIST}}}),
    ],
)
def test_answers_in_one_project_make_a_rule_for_that_project_alone(inside, audit, major, users, scope):
    def action(command, project):
        return tools.load_host_config(str(project), major).ruleset("build").decide("bash", command).action

    path, other = write(inside.config / "opencode.json", users), inside.new_project("other")
    before = path.read_text(), [action(each, inside.project) for each in ("make deploy", "git push")]
    log(inside, [entry("make test")] * 3)
    (suggestion,) = audit("--opencode", major, *scope)["suggestions"]
    assert suggestion["file"] == str(inside.project / "opencode.json")
    apply_patch(inside, major, scope=scope)
    assert [action("make test", each) for each in (inside.project, other)] == ["allow", "ask"]
    assert (path.read_text(), [action(each, inside.project) for each in ("make deploy", "git push")]) == before


def test_only_all_projects_makes_a_global_rule_and_only_from_answers_in_several(inside, audit):
    def suggested_files(*scope):
        return {each["pattern"]: each["file"] for each in audit(*scope)["suggestions"]}

    users, other = write(inside.config / "opencode.json", ASK), inside.new_project("other")
    log(inside, [entry("make test")] * 3)
    log(inside, [entry("make test"), entry("make lint")] * 3, project=other)
    assert suggested_files() == {"make test": str(inside.project / "opencode.json")}
    assert suggested_files("--all-projects") == {"make test": str(users), "make lint": str(other / "opencode.json")}


def test_day_files_name_no_project_and_so_never_make_a_global_rule(inside, audit):
    write(inside.config / "opencode.json", ASK)
    log(inside, [entry("make test")])
    day_file(inside, [entry("make test", at=f"2026-03-01T10:00:0{n}.000Z") for n in range(3)])
    assert [each["file"] for each in audit("--all-projects")["suggestions"]] == [str(inside.project / "opencode.json")]


@pytest.mark.parametrize(
    ("permission", "pattern"),
    [
        *(("bash", f"cat {name}") for name in (".pgpass", "~/.pgpass", "kubeconfig", "secrets/db_password", ".ENV")),
        *(("bash", f"cat {name}") for name in ("'.pg'pass", ".env*", ".en?", "prod.tfvars", "~/.kube/config")),
        *(("bash", line) for line in ("grep x < .netrc", "git show HEAD:.env", "tool --file=.pgpass", "printenv")),
        *((permission, name) for permission in ("read", "edit") for name in ("kubeconfig", "deploy/prod.tfvars")),
        *(("bash", f"cat {name}") for name in ("prod.env.bak", "tls/server.key.old", "a.pem.2024", "id_work")),
        *(("read", name) for name in ("keys/id_github", "deploy/id_work", "tls/a.key.1")),
        ("external_directory", "/home/me/.aws/*"),
    ],
)
def test_a_secret_file_is_never_suggested(suggested, audit, permission, pattern):
    entries = [entry(pattern, permission=permission, response=each) for each in ("once", "always") * 4]
    assert suggested(entries, {"permission": "ask"}) == []
    assert not any("suggestedChange" in row for row in audit()["loosening"])


def test_a_project_rule_does_not_wipe_out_the_users_plain_ask(inside, audit):
    write(inside.config / "opencode.json", ASK)
    write(inside.project / "opencode.json", {"share": "disabled"})
    day_file(inside, distinct_runs(5))
    apply_patch(inside, 1)
    assert [audit("explain", "bash", each, "--opencode", 1)["action"] for each in ("go test", "id")] == ["allow", "ask"]


def test_an_agent_with_rules_of_its_own_does_not_hold_back_the_others(inside, suggested):
    write(inside.project / ".opencode/agent/helper.md", "---\npermission:\n  bash: ask\n---\n")
    log(inside, distinct_runs(9), agent="helper")
    assert suggested(distinct_runs(4)) == [("go test *", 4)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_replaying_a_random_log_shows_the_suggestions_safe_and_their_savings_true(inside, seed):
    pick, major = random.Random(seed), 1 + seed % 2
    patterns = ["go *", "go test *", "* -x*", "git diff *", "git * b", "tool a", "*c"]
    commands = [f"{head} {tail}" for head in ("go test", "git diff", "tool") for tail in ("a", "b", "c", "-x", "a -x")]

    def rules():
        chosen = {pattern: pick.choice(tools.EFFECTS) for pattern in pick.sample(patterns, 2)}
        return {"permission": {"bash": pick.choice(["ask", {"*": "ask", **chosen}, {"*": "ask", **chosen}, chosen])}}

    write(inside.config / "opencode.json", rules())
    write(inside.project / "opencode.json", pick.choice([{}, rules(), {"agent": {"plan": rules()}}]))
    approved, rejected = [pick.sample(commands, pick.choice([1, 1, 2])) for _ in range(60)], pick.choice(commands)
    log(inside, [entry(*each) for each in approved] + [entry(rejected, response="reject")])
    options = tools.parser_for(tools.COMMANDS["audit"]).parse_args(["--opencode", str(major)])
    report, draft = tools.build_audit(tools.Store(), options)
    before = tools.load_host_config(str(inside.project), major)
    for agent in ("build", "plan"):
        for text in [*commands, "go test new -x", "git diff new b", "other"]:
            old, new = (config.ruleset(agent).decide("bash", text).action for config in (before, draft.config))
            covered = any(tools.matches(each["pattern"], text) for each in report["suggestions"])
            assert old == new or ((old, new) == ("ask", "allow") and covered and text != rejected), (agent, text)

    def unasked(config):
        return sum(all(config.ruleset().decide("bash", text).action == "allow" for text in each) for each in approved)

    assert unasked(draft.config) - unasked(before) >= report["totals"]["promptsSaved"]


@pytest.mark.parametrize(
    "line",
    ["kubectl get secret db -o yaml", "vault read secret/db", "git credential fill", "cat aws_credentials"],
)
def test_a_command_that_prints_a_secret_is_never_suggested(inside, audit, line):
    write(inside.project / "opencode.json", {"permission": {"bash": "ask"}})
    log(inside, [entry(line)] * 4)
    assert [each["pattern"] for each in audit("--opencode", 2)["suggestions"]] == []


@pytest.mark.parametrize("action", ["deny", "ask"])
@pytest.mark.parametrize(("permission", "line"), [("read", "cat {}"), ("read", "jq . {}"), ("edit", "touch {}")])
def test_a_command_that_names_a_guarded_file_is_never_suggested(inside, suggested, permission, line, action):
    inside.commit({"appsettings.json": "{}"})
    entries = [entry(line.format("appsettings.json"))] * 4
    assert suggested(entries, {"permission": {"bash": "ask"}}) != []
    assert suggested([], {"permission": {"bash": "ask", permission: {"appsettings.json": action}}}) == []


def test_each_task_of_a_runner_is_counted_by_itself(suggested):
    entries = [*distinct_runs(5, "npm run lint"), *distinct_runs(3, "npm run lint:fix"), entry("npm run lint")]
    entries += [*distinct_runs(2, "npm run test"), *distinct_runs(9, "npm run deploy")]
    assert suggested(entries, ASK) == [("npm run lint *", 6), ("npm run lint:fix *", 3)]


def test_a_request_counts_whichever_of_its_patterns_is_the_longest(suggested):
    rules = {"permission": {"bash": {"*": "ask", "echo *": "allow"}}}
    entries = [entry("ls", f"echo a long text {number}") for number in range(2)]
    entries += [entry("echo", "ls some/long/path", "echo"), entry("ls", "an unknown program")]
    assert suggested(entries, rules) == [("ls *", 3)]
