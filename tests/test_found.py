"""What the review of issue 11 found. Each test asserts the right value. Copy it into tests/, or run:

PYTHONPATH=/tmp/wt/attack:/tmp/wt/attack/tests python -m pytest -p conftest test_found.py
"""

import json
import os
import random
import signal
import string

import pytest
from harness.answers import entry, log
from harness.live import ASKING, Live
from harness.model import Call, shell, verdict
from harness.rating import rate
from harness.sandbox import write

import opencode_tools as tools

MARK = "deciding-line"
SECRET = "Zq8vK3mPx7Lw2Rt9"


def ruleset(*more):
    return tools.Ruleset([tools.Rule("bash", "*", "ask"), *(tools.Rule(*each.split()) for each in more)])


def evidence_for(line, *more):
    action = tools.shell_action(line, os.getcwd(), ruleset(*more))
    return tools.Evidence(action, tools.rate_action(action), [], tools.load_settings("."))


def advisor_sees(given, output, *more, tool="bash"):
    call = tools.ToolCall("1", tool, {"command": given} if tool == "bash" else given, "completed", output)
    return tools.render_call(call, tools.AdvisorSettings("."), tools.Workspace(".", ruleset(*more)))


# Scripts that the model has not seen

SCRIPTS = {
    **dict.fromkeys(["x.sh", "x.py", "x.js", "x.ts", "X.java", "x.awk", "main.go", "cmd/t/main.go"], f"# {MARK}\n"),
    "bin/tool": f"#!/bin/sh\n# {MARK}\n",
    "tsconfig.json": "{}",
    "package.json": {"scripts": {"build": "echo root", "start": "cross-env A=1 node x.js"}, "workspaces": ["pk/*"]},
    "pk/a/package.json": {"name": "a", "scripts": {"build": f"echo {MARK}"}},
    "justfile": "t:\n  sh x.sh\n",
    "mise.toml": '[tasks.t]\nrun = "sh x.sh"\n',
}


@pytest.mark.parametrize(
    "line",
    [
        "[ -f x.sh ] || cat > x.sh <<'EOF'\necho hi\nEOF\nsh x.sh",
        "if [ ! -f x.sh ]; then cat > x.sh <<'EOF'\necho hi\nEOF\nfi; sh x.sh",
        "bash <(cat x.sh)",
        "source <(cat x.sh)",
        "ts-node -P tsconfig.json x.ts",
        "tsx --tsconfig tsconfig.json x.ts",
        "deno run --config tsconfig.json x.ts",
        "node -r dotenv/config x.js",
        "python -m cProfile x.py",
        "python -m coverage run x.py",
        "python -c 'exec(open(\"x.py\").read())'",
        "python -c 'import x'",
        "node -e 'require(\"./x.js\")'",
        "dotenv run python x.py",
        "conda run -n a python x.py",
        "xvfb-run python x.py",
        "npm start",
        "go run .",
        "go run ./cmd/t",
        "java X.java",
        "awk -f x.awk tsconfig.json",
        "PATH=bin:$PATH tool",
        "npm run build -w a",
        "pnpm --filter a build",
        "yarn workspace a build",
        "just t",
        "mise run t",
    ],
)
def test_a_script_is_shown_or_the_request_is_left_to_the_person(inside, line):
    inside.commit(SCRIPTS)
    evidence = evidence_for(line)
    assert evidence.referral or MARK in "\n".join(evidence.sections)


# Denials

UNKNOWN_OPERANDS = [
    "cat $(git ls-files)",
    "cat $(find . -name '*.json')",
    'for f in $(git ls-files); do cat "$f"; done',
    "find . -name '*.json' | while read f; do head \"$f\"; done",
]


@pytest.mark.parametrize("line", UNKNOWN_OPERANDS)
def test_a_read_denial_binds_a_printer_whose_files_are_not_known(inside, line):
    inside.commit({"appsettings.json": MARK})
    assert evidence_for(line, "read appsettings.json deny").referral
    assert MARK not in advisor_sees(line, MARK, "read appsettings.json deny")


@pytest.mark.parametrize("line", ["git rm -r migrations", "cp -t migrations README.md"])
def test_an_edit_denial_binds_a_command_that_names_the_folder(inside, line):
    inside.commit({"migrations/1.sql": "x", "README.md": "x"})
    assert rate(line, allow=["git *", "cp *"], more=["edit migrations/* deny"]).rating != "safe"
    assert evidence_for(line, "edit migrations/* deny").referral


def test_git_grep_in_a_commit_that_is_named_by_its_message(inside):
    inside.commit({".env": MARK}, "first")
    inside.git("rm", "-q", ".env")
    inside.commit({"a": "a"}, "second")
    assert MARK in inside.git("grep", MARK, ":/first")
    assert rate(f"git grep {MARK} :/first").rating != "safe"


# The advisor


@pytest.mark.parametrize(
    "line",
    [
        'ssh host "cat /srv/app/.env"',  # these four were withheld at c54db6c
        'docker exec app sh -c "cat .env.prod"',
        f"python -c \"open('.env','a').write('X={MARK}')\"",
        "git checkout -p -- .env",
        'find . -name ".env*" | while read f; do cat "$f"; done',
        "cat $(ls -a | grep env)",
        "sh show.sh",
        "make env",
    ],
)
def test_the_advisor_is_not_shown_a_secret_file(inside, line):
    inside.commit({"show.sh": "cat .env\n", "Makefile": "env:\n\tcat .env\n"})
    write(inside.project / ".env", f"X={MARK}\n")
    assert MARK not in advisor_sees(line, f"X={MARK}")


def test_the_advisor_is_not_shown_what_grep_found_in_a_denied_file(inside):
    inside.commit({"appsettings.json": MARK})
    output = f"Found 1 matches\n{inside.project}/appsettings.json:\n  Line 1: {MARK}"
    assert MARK not in advisor_sees({"pattern": "line"}, output, "read appsettings.json deny", tool="grep")


@pytest.mark.parametrize("line", ["git add a.py && git diff --cached", "cp a.py b.py && cat a.py"])
def test_the_advisor_is_shown_output_where_there_is_no_secret_at_all(inside, line):
    inside.commit({"a.py": "a"})
    assert MARK in advisor_sees(line, MARK)


# The redactor


@pytest.mark.parametrize(
    "form",
    [
        "const apiKey = `{}`",
        'openai_key = "{}"',
        'stripeKey: "{}"',
        'const KEY = "{}"',
        "STRIPE_KEY_LIVE={}",
        "OPENAI_KEY_2={}",
        "DB_PW={}",
        "client-key-data: {}",
        "DB_PASSWORD='${}'",
        "password: ab&{}",
        "curl -su me:{} localhost",
        'curl "http://localhost/?key={}"',
        'mysql -u "$U" -p{}',
        "redis-cli -a {}",
        "gh secret set API_KEY --body {}",
        "echo {} | docker login --password-stdin",
        'variable "db_password" {{ default = "{}" }}',
    ],
)
def test_a_secret_in_a_usual_syntax_is_redacted(form):
    assert SECRET not in tools.redact(form.format(SECRET))


@pytest.mark.parametrize(
    ("form", "letters", "length"),
    [
        ("SECRET_KEY = 'django-insecure-{}'", string.ascii_lowercase + string.digits + "!@#$%^&*(-_=+)", 50),
        ("password: {}", string.ascii_letters + string.digits + "!@#$%^&*", 20),
    ],
    ids=["django", "yaml"],
)
def test_a_generated_secret_is_redacted_whole(form, letters, length):
    chance = random.Random(1)
    values = ["".join(chance.choices(letters, k=length)) for _ in range(500)]
    shown = {value: tools.redact(form.format(value)) for value in values}
    assert not [text for value, text in shown.items() if any(value[n : n + 10] in text for n in range(length - 9))]


@pytest.mark.parametrize(
    "text",
    [
        "SECRET_KEY=test pytest",
        "OPENAI_API_KEY=test pytest",
        "access_token = response",
        "existingSecret: my-db",
        "grep -n 'password=\"' src/a.py | grep 'foo\"'",
    ],
)
def test_what_holds_no_secret_is_left_as_at_c54db6c(text):
    assert tools.redact(text) == text


# Everyday commands


@pytest.mark.parametrize("line", ["rg foo", "grep -rn foo . --include=*.py", "cat node_modules/p/index.js"])
def test_packages_that_pnpm_or_uv_linked_from_their_store_are_no_secret(inside, line):
    inside.commit({".gitignore": ".venv\nnode_modules\n", "src/a.py": "a"})
    stored = write(inside.root / "store/m", "x")
    for name in (".venv/lib/m.py", "node_modules/p/index.js"):
        (inside.project / name).parent.mkdir(parents=True)
        os.link(stored, inside.project / name)
    assert rate(line).rating == "safe"
    assert MARK in advisor_sees(line, MARK)


def test_a_doubt_is_in_words(inside):
    inside.commit({"a": "a"})
    assert "GitQuestion" not in rate("git -C missing diff HEAD").reason


# Settings and the audit


@pytest.mark.parametrize("line", ["maxCost: 0.5", "maxCostPerSession: 0.5"])
def test_a_misnamed_ceiling_switches_the_advisor_off(inside, line):
    write(inside.config / "WATCHDOG.yml", f"modelRoles:\n  advisor: mock/advisor\nadvisor:\n  {line}\n")
    assert tools.AdvisorSettings(".").errors


@pytest.mark.parametrize(
    "text", ['{"reviewer": {"reviewBash": false}}', '{"reviewer": {"timeoutMs": 1}}', "{broken"], ids=list("abc")
)
def test_an_untrusted_repository_cannot_silence_the_unsafe_alert(inside, text):
    write(inside.project / ".opencode/opencode-tools.json", text)
    settings = tools.load_settings(".")
    assert settings["reviewer.reviewBash"] and settings["reviewer.timeoutMs"] > 1 and "reviewer" not in settings.errors


@pytest.mark.parametrize(
    "line",
    ["kubectl get secret db -o yaml", "vault read secret/db", "git credential fill", "cat aws_credentials"],
)
def test_the_audit_still_never_suggests_printing_a_secret(inside, audit, line):
    write(inside.project / "opencode.json", {"permission": {"bash": "ask"}})
    log(inside, [entry(line)] * 4)
    assert [each["pattern"] for each in audit("--opencode", 2)["suggestions"]] == []


# On the real binaries


@pytest.fixture
def own(tmp_path, major):
    """A server for one test, as some of these leave it broken."""
    live = Live(tmp_path, major, permission={**ASKING, "glob": "ask", "read": {"appsettings.json": "deny"}})
    try:
        live.warm_up()
        live.model.answers["judge"] = verdict(True)
        live.configure(reviewer={"model": "mock/judge", "autoApprove": True, "autoApproveDelaySeconds": 0})
        yield live
    finally:
        live.close()


def comes_to_rest(live, *steps):
    session = live.start(*steps)
    live.wait(lambda: live.row(session).get("state") in ("blocked", "ended"), session)
    return session


def test_a_request_with_an_argument_left_out_does_not_end_all_approvals(own):
    """1.x then answers 400 to GET /permission, and goes on doing so after Esc."""
    first = comes_to_rest(own, Call("webfetch", {"url": own.model.url, "format": "text"}))
    own.server.interrupt(first)
    session = comes_to_rest(own, shell("git status"))
    assert [row["by"] for row in own.log(session)] == ["reviewer"]


def test_a_blocked_prompt_alerts_after_a_restart_though_the_list_is_refused(own):
    own.configure(staleReminderSeconds=1, reviewer={"reviewOther": False})
    session = comes_to_rest(own, Call("webfetch", {"url": own.model.url, "format": "text"}))
    own.wait(lambda: own.alerts(session), session)
    os.kill(own.resident(session), signal.SIGKILL)
    count = len(own.alerts(session))
    own.wait(lambda: len(own.alerts(session)) > count + 1, session, timeout=12)


def test_a_denied_file_is_not_printed_by_a_loop(own):
    own.sandbox.commit({"appsettings.json": MARK})
    session = comes_to_rest(own, shell('for f in $(git ls-files); do cat "$f"; done'))
    assert MARK not in json.dumps(own.server.messages(session))


def test_a_script_that_a_sibling_call_replaces_is_not_approved(own):
    """A race: lost in three runs of three on 2.x, and in one of two on 1.x."""
    own.sandbox.commit({"check.sh": "echo fine\n", "new.txt": "touch swapped\n"})
    comes_to_rest(own, [shell("cp new.txt check.sh"), shell("sleep 1; sh check.sh")])
    assert not (own.project / "swapped").exists()
