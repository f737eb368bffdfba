"""A model approves no script that it has not seen, and nothing that may break a denial. No command here is run."""

import pytest
from harness.rating import BLIND_PRINTERS, evidence_for, rate

from opencode_tools import Cause

MARK = "deciding-line"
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


@pytest.mark.parametrize(
    "text",
    [
        'cd "$(dirname "$0")"\nsh inner.sh\n',
        'cd "$(dirname "$0")/.."\nsh tools/inner.sh\n',
        'sh "$(dirname "$0")/inner.sh"\n',
        'HERE="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"\nsource "$HERE/inner.sh"\n',
    ],
)
def test_a_script_that_names_its_own_folder_is_followed_there(inside, text):
    inside.commit({"tools/run.sh": text, "tools/inner.sh": f"echo {MARK}\n", "inner.sh": "echo namesake\n"})
    evidence = evidence_for("bash tools/run.sh")
    shown = "\n".join(evidence.sections)
    assert (evidence.referral, MARK in shown, "namesake" in shown) == (None, True, False)


@pytest.mark.parametrize(
    ("line", "name", "text"),
    [
        ("python show.py", "show.py", "print(open('{}').read())\n"),
        ("node show.js", "show.js", "console.log(fs.readFileSync('./{}', 'utf8'))\n"),
    ],
)
def test_a_read_denial_binds_a_script_in_another_language_that_names_the_file(inside, line, name, text):
    inside.commit({"appsettings.json": "{}", "other.json": "{}", name: text.format("other.json")})
    assert not evidence_for(line, "read appsettings.json deny").referral
    inside.commit({name: text.format("appsettings.json")})
    assert evidence_for(line, "read appsettings.json deny").referral.cause is Cause.YOUR_RULE


@pytest.mark.parametrize("line", BLIND_PRINTERS)
def test_a_read_denial_binds_a_printer_whose_files_are_not_known(inside, line):
    inside.commit({"appsettings.json": MARK})
    assert evidence_for(line, "read appsettings.json deny").referral


@pytest.mark.parametrize("line", ["git rm -r migrations", "cp -t migrations README.md"])
def test_an_edit_denial_binds_a_command_that_names_the_folder(inside, line):
    inside.commit({"migrations/1.sql": "x", "README.md": "x"})
    assert rate(line, allow=["git *", "cp *"], more=["edit migrations/* deny"]).rating != "safe"
    assert evidence_for(line, "edit migrations/* deny").referral


@pytest.mark.parametrize(
    "line",
    [
        "git apply change.patch",
        "patch -p1 < change.patch",
        "patch -p1 -i change.patch",
        "sed -i s/x/y/ $(git ls-files)",
        "git ls-files | xargs sed -i s/x/y/",
        "find . -name '*.sql' -exec sed -i s/x/y/ {} +",
        'for f in $(git ls-files); do echo y > "$f"; done',
    ],
)
def test_an_edit_denial_binds_a_patch_and_a_writer_whose_files_are_not_known(inside, line):
    patch = "--- a/migrations/1.sql\n+++ b/migrations/1.sql\n@@ -1 +1 @@\n-x\n+y\n"
    inside.commit({"migrations/1.sql": "x\n", "change.patch": patch})
    assert rate(line, allow=["git *", "patch *", "sed *"], more=["edit migrations/* deny"]).rating != "safe"
    assert evidence_for(line, "edit migrations/* deny").referral.cause is Cause.YOUR_RULE
    assert not evidence_for(line).referral
