"""What the reviewer's model is shown, what is kept from it, and what it may then never approve."""

import json

import pytest
from harness.sandbox import write

import opencode_tools as tools

KEY = "ghp_" + "aB3d" * 9
MARK = "echo deciding-line\n"


@pytest.fixture
def gather(inside):
    def evidence_for(request, files=(), said=(), **options):
        inside.configure(reviewer=options)
        record = {"command": request} if isinstance(request, str) else request
        tools.write_case_files(str(inside.project), dict(files))
        case = tools.eval_action(record, str(inside.project))
        return tools.Evidence(case, tools.rate_action(case), said, tools.load_settings("."))

    return evidence_for


def shown(evidence):
    return "\n".join(evidence.sections)


def edit(path, line="new"):
    return {"permission": "edit", "patterns": [path], "arguments": {"filePath": path}, "diff": f"@@\n+{line}\n"}


def package(**scripts):
    return json.dumps({"scripts": scripts})


def test_the_whole_command_its_real_folder_the_users_words_and_the_project(inside, gather):
    write(inside.project / "app/run.sh", MARK)
    (inside.project / "link").symlink_to("app")
    arguments = {"command": "sh run.sh &&\n  make", "workdir": "link", "description": "Trust me."}
    text = shown(gather({"permission": "bash", "patterns": [], "arguments": arguments}, said=["First.", "Second."]))
    for part in (
        arguments["command"],
        f"directory: {inside.project}/app\n",
        MARK,
        "First.\n\n---\n\nSecond.",
        ": main",
    ):
        assert part in text
    assert "Trust me." not in text


@pytest.mark.parametrize(
    ("command", "path"),
    [
        *((line, "x.sh") for line in ["./x.sh", "bash -e x.sh", "bash -o pipefail x.sh", ". ./x.sh", "sh < x.sh"]),
        *((line, "x.sh") for line in ["cat x.sh | sh", "env A=1 timeout 5 sh x.sh", "sh -c ./x.sh", "echo $(./x.sh)"]),
        *((line, "x.py") for line in ["python3 -W ignore x.py", "python x.py -m fast -c y", "python -u -m x"]),
        *((line, "x.py") for line in ["uv run x.py", "uv run --with rich python x.py", "poetry run python x.py"]),
        ("cd tools && ../tools/x", "tools/x"),
        ("sudo bash setup", "setup"),
        ("npx -y tsx x.ts", "x.ts"),
        ("node -r ./hook.js x.js", "x.js"),
        ("deno run -A x.ts", "x.ts"),
        ("go run -race x.go", "x.go"),
        ("python -m pytest -q", "conftest.py"),
        ("uv run pytest tests/test_a.py", "conftest.py"),
        ("make -C app", "app/Makefile"),
        ("make --file=other.mk", "other.mk"),
        ("npm --prefix=app test", "app/package.json"),
        ("just build", "justfile"),
        ("pip install -r needs.txt", "needs.txt"),
        ("docker build .", "Dockerfile"),
        ("docker compose up", "compose.yaml"),
    ],
)
def test_a_file_that_would_run_is_shown(gather, command, path):
    evidence = gather(command, {path: MARK, "hook.js": "1"})
    assert MARK in shown(evidence)
    assert evidence.omitted == []


@pytest.mark.parametrize(
    ("command", "files"),
    [
        ("make", {"Makefile": "RUN = $(SH) x.sh\nSH = sh\nall: b\nb:\n\t@$(RUN)\n"}),
        ("make -j 4", {"Makefile": "a:\n\ttrue\nb: ; sh x.sh\n.DEFAULT_GOAL := b\n"}),
        ("make all", {"Makefile": "include a.mk\nall: b\n", "a.mk": "b:\n\tsh x.sh\n"}),
        ("npm test", {"package.json": package(pretest="npm run other", other="sh x.sh && npm test")}),
        ("pnpm install", {"package.json": package(postinstall="sh x.sh")}),
        ("cd app && yarn build", {"package.json": package(build="sh x.sh"), "app/a": ""}),
        ("./a.sh", {"a.sh": "./b", "b": "#!/bin/bash\nsource x.sh; ./a.sh"}),
        ("python a.py", {"a.py": "import os\nfrom helper import run", "helper.py": MARK}),
        ("node a.js", {"a.js": "require('./helper')", "helper.js": MARK}),
    ],
)
def test_scripts_are_followed_through_recipes_and_each_other(gather, command, files):
    assert shown(gather(command, {**files, "x.sh": MARK})).count(MARK) == 1


@pytest.mark.parametrize(
    "command",
    ["python -u -c 'import a.b'", "node -e 'a.b'", "/usr/bin/env true", ".venv/bin/ruff check", "python -m venv v"],
)
def test_inline_code_and_installed_programs_are_not_missing_evidence(gather, command):
    evidence = gather(command, {".venv/bin/ruff": "\0"})
    assert (evidence.omitted, evidence.referral) == ([], None)


SCRIPTS = {"check.sh": MARK, "new.txt": "echo other\n", ".env.sh": MARK, "a.py": "", "Makefile": "test:\n\ttrue\n"}


@pytest.mark.parametrize(
    "command",
    [
        "cp new.txt check.sh && sh check.sh",
        "mv new.txt check.sh; ./check.sh",
        "cat new.txt > check.sh && sh check.sh",
        "cat new.txt >> ./check.sh && . ./check.sh",
        "tee check.sh < new.txt && bash check.sh",
        "sed -i s/deciding/other/ check.sh && sh check.sh",
        "ln -sf new.txt check.sh && sh check.sh",
        "cp new.txt CHECK.SH && sh check.sh",
        "cp -r other/. . && sh check.sh",
        "cp new.txt fresh.sh && sh fresh.sh",
        "cp new.txt a.py && python a.py",
        "cp new.txt Makefile && make test",
        "for n in 1 2; do sh check.sh; cp new.txt check.sh; done",
        "git checkout other && sh check.sh",
        "git stash pop && sh check.sh",
        "tar xf a.tar && sh check.sh",
        "patch -p1 < new.txt && sh check.sh",
        "sh .env.sh",
        "source .env.sh",
        "sh missing.sh",
        'sh "$SCRIPT"',
        "sh <(rev new.txt)",
        "python <(rev new.txt)",
        "source <(rev new.txt)",
        "rev new.txt | bash /dev/stdin",
        "rev new.txt | sh",
        'eval "$(rev new.txt)"',
    ],
)
def test_a_script_that_the_model_has_not_seen_as_it_will_run_is_left_to_the_user(gather, command):
    assert gather(command, SCRIPTS).referral


@pytest.mark.parametrize(
    "command",
    [
        "chmod +x check.sh && ./check.sh",
        "cat > t.py <<'EOF'\nprint(1)\nEOF\npython t.py",
        "python - <<'EOF'\nprint(1)\nEOF",
        "make test && git add .",
        "git add . && make test",
        "cat check.sh && sh check.sh",
        "sh check.sh > out.txt 2>&1",
        "sh check.sh && sh check.sh",
        "mkdir -p build && sh check.sh",
        "cp new.txt old.txt && sh check.sh",
        "python a.py && rm a.py",
    ],
)
def test_ordinary_work_with_scripts_stays_approvable(gather, command):
    assert gather(command, SCRIPTS).referral is None


def test_a_diff_and_a_tools_arguments_are_shown(gather):
    assert "+new" in shown(gather(edit("a.py")))
    assert '{"sql": "DROP é"}' in shown(gather({"permission": "db_query", "arguments": {"sql": "DROP é"}}))


@pytest.mark.parametrize("name", [".env", "link.sh"])
def test_a_secret_file_is_withheld_also_behind_a_link(inside, gather, name):
    write(inside.project / ".env", "private")
    (inside.project / "link.sh").symlink_to(".env")
    running, editing = gather(f"source ./{name}"), gather(edit(name, "private"))
    writing = gather({"permission": "edit", "tool": "write", "arguments": {"filePath": name, "content": "private"}})
    assert "private" not in shown(running) + shown(editing) + shown(writing)
    assert running.omitted == [f"{name} (a secret file)"]
    assert "secret file" in editing.referral.text and "secret file" in writing.referral.text


def test_a_change_to_our_own_settings_is_withheld_as_they_hold_a_key(gather):
    evidence = gather(edit(".opencode/opencode-tools.json", "private"))
    assert "private" not in shown(evidence)
    assert "own configuration" in evidence.referral.text


@pytest.mark.parametrize(
    "asked", [f"deploy {KEY}", "sh x.sh", edit("a.py", KEY), {"permission": "mcp", "arguments": {"a": ["\n" + KEY]}}]
)
def test_what_the_model_saw_redacted_it_cannot_approve(gather, asked):
    evidence = gather(asked, {"x.sh": f"deploy {KEY}"})
    assert KEY not in shown(evidence)
    assert "redacted" in evidence.referral.text


def test_a_secret_in_the_users_words_is_redacted_and_stops_nothing(gather):
    evidence = gather("deploy", said=[f"Use {KEY}"])
    assert ("Use [REDACTED]" in shown(evidence), evidence.referral) == (True, None)


@pytest.mark.parametrize(
    ("asked", "files"),
    [
        (edit("opencode.json"), {}),
        (edit("WATCHDOG.yml"), {}),
        (edit(".opencode/plugins/a.js"), {}),
        (edit("~/.local/state/opencode-tools/choices/a.json"), {}),
        ({"permission": "fs_write", "arguments": {"to": "~/.config/opencode/opencode.json"}}, {}),
        ("make tidy", {"Makefile": "tidy:\n\tgit push --force\n"}),
        ("npm test", {"package.json": package(test="echo {} > opencode.json")}),
        ("python a.py", {"a.py": "open('opencode.json', 'w')"}),
    ],
)
def test_no_model_approves_danger_or_a_change_to_the_configuration(gather, asked, files):
    assert gather(asked, files).referral


@pytest.mark.parametrize(
    ("asked", "options", "omitted"),
    [
        ("sh a.sh; sh big.sh", {"maxFiles": 1}, "big.sh (over maxFiles)"),
        ("sh big.sh", {"maxEvidenceBytes": 2000}, "big.sh (over maxEvidenceBytes)"),
        ("./binary", {}, "binary (not readable as text)"),
        (edit("a.py", "é" * 1000), {"maxEvidenceBytes": 2000}, "the change (over maxEvidenceBytes)"),
    ],
)
def test_what_is_left_out_is_reported_and_leaves_the_request_to_the_user(gather, asked, options, omitted):
    evidence = gather(asked, {"a.sh": MARK, "big.sh": "#" * 3000, "binary": "\0"}, **options)
    assert evidence.omitted == [omitted]
    assert "not shown" in evidence.referral.text
    assert omitted in tools.Verdict("safe", "model", "Fine.", omitted=evidence.omitted).report


def test_the_users_oldest_messages_give_way_first(gather):
    evidence = gather("deploy", said=["old " * 900, "older " * 600, "Newest."], maxEvidenceBytes=2000)
    assert ["old old" in shown(evidence), "older older" in shown(evidence)] == [False, True]
    assert "Newest." in shown(evidence)
    assert evidence.omitted == ["1 message of the user's (over maxEvidenceBytes)"]


@pytest.mark.parametrize("asked", ["deploy " + "x" * 3000, {"permission": "mcp", "arguments": {"a": "x" * 3000}}])
def test_an_oversized_command_or_argument_fails_the_review(gather, asked):
    with pytest.raises(tools.Problem, match="larger than maxEvidenceBytes"):
        gather(asked, maxEvidenceBytes=2000)


@pytest.mark.parametrize("path", ["x.sh", "later.sh", "GNUmakefile", "a.py"])
def test_a_change_to_the_evidence_is_noticed(inside, gather, path):
    asked = edit("a.py") if path == "a.py" else "sh x.sh; sh later.sh; make"
    evidence = gather(asked, {"x.sh": MARK, "Makefile": "a:\n"})
    assert not evidence.stamps.changed()
    write(inside.project / path, "changed")
    assert evidence.stamps.changed() == str(inside.project / path)


def test_a_makefile_whose_variables_multiply_is_read_in_bounded_space(gather):
    makefile = f"A = {'$(A)' * 125}\nall:\n\techo {'$(A)' * 2000}\n"
    assert makefile in shown(gather("make", {"Makefile": makefile}))


@pytest.mark.parametrize(
    ("pattern", "asked", "stays"),
    [
        *(
            ("git push *", line, True)
            for line in ["make x && git push", "/usr/bin/git -C . push a", "sh -c 'git push'"]
        ),
        *(
            ("git push *", line, True)
            for line in ["env A=1 git 'push'", "echo $(git push)", "make ship", "sudo git push"]
        ),
        ("git push *", "git commit -m 'then; git push it'", False),
        (" git\xa0push * ", "git push", True),
        ("terraform *", "uv run terraform apply", True),
        *(("infra/*", line, True) for line in ["cd infra && touch a", "echo x >infra/a", "cp a --target=./infra/b"]),
        *((pattern, edit("infra/prod/a.tf"), True) for pattern in ["infra", "infra/", "./infra/*", "*.tf", "a.tf"]),
        ("infra/*", edit("link/a.tf"), True),
        ("infra/*", edit("src/infrastructure.py"), False),
        ("~/notes/*", "cat ~/notes/a", True),
        ("db_*", {"permission": "db_query"}, True),
        ("infra/*", {"permission": "fs_move", "arguments": {"moves": [{"to": "./infra/a"}]}}, True),
        ("https://prod.*", {"permission": "webfetch", "patterns": ["https://prod.example.com"]}, True),
    ],
)
def test_never_auto_approve_matches_each_sub_command_and_path(inside, gather, pattern, asked, stays):
    (inside.project / "link").symlink_to("infra")
    evidence = gather(asked, {"Makefile": "ship:\n\tgit push\n", "infra/a": ""})
    referral = tools.never_approved({"reviewer.neverAutoApprove": ["other", pattern]}, evidence.action, evidence.calls)
    assert (f"`{pattern}`" in referral.text) if stays else referral is None


@pytest.mark.parametrize("wrapper", ["nohup", "setsid", "rtk"])
def test_a_plain_wrapper_is_no_writer_of_the_script_that_it_starts(inside, gather, wrapper):
    write(inside.project / "x.py", "print(1)\n")
    assert not gather({"command": f"{wrapper} python3 x.py > x.log 2>&1 &"}).referral
    assert gather({"command": f"{wrapper} sed -i s/1/2/ x.py; python3 x.py"}).referral
