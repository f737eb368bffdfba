"""What an advisor is shown, and what is kept from it. No command here is run."""

import pytest
from harness.rating import BLIND_PRINTERS, link_packages, rows, ruleset
from harness.sandbox import write

import opencode_tools as tools
from opencode_tools import Message, ToolCall

MARK = "deciding-line"
SECRET = "Zq8vK3mPx7Lw2Rt9"  # in no shape that the redactor knows


def shown(*calls, **more):
    workspace = tools.Workspace(".", tools.Ruleset([tools.Rule("read", "*appsettings.json", "deny")]))
    return tools.render_message(Message("1", "agent", calls=calls, **more), tools.AdvisorSettings("."), workspace)


@pytest.fixture
def secrets(inside):
    """Secret files in the folder and in git's history, beside a folder that holds none."""
    inside.commit({"src/a.py": "", "old.pem": "x"})
    inside.git("rm", "-q", "old.pem")
    inside.commit({})
    for name in (".env", "kubeconfig", "secrets/db_password", "app/appsettings.json"):
        write(inside.project / name, "x")
    (inside.project / "innocent").symlink_to(".env")


def shows_output(command, **more):
    return "swordfish" in shown(ToolCall("1", "bash", {"command": command, **more}, output="swordfish"))


def test_the_output_of_whatever_may_print_a_secret_file_is_withheld(secrets):
    commands = """
        cat kubeconfig
        cat .env*
        cat .e''nv
        cat .{env,x}
        cat innocent
        cat *
        cat secrets/*
        cd secrets && cat db_password
        grep -rh X .
        rg -I --hidden X
        base64 < .env
        sh -c 'head kubeconfig'
        sudo cat kubeconfig
        echo "$(cat .env)"
        f=.env; cat $f
        for f in .env*; do cat "$f"; done
        while read -r line; do echo "$line"; done < .env
        find . -type f -exec cat {} +
        find . -type f | xargs cat
        cp .env copy && cat copy
        source .env && env
        python -c "print(open('.env').read())"
        git show
        git log -p
        git add -p .env
        git commit --patch .env
        git commit -F .env
        git show HEAD~1:old.pem
        cat app/appsettings.json
        grep -rh X app
    """
    assert [command for command in rows(commands) if shows_output(command)] == []
    assert not shows_output("cat db_password", workdir="secrets")


def test_a_value_that_is_looked_for_in_a_secret_file_is_withheld(secrets):
    commands = """
        grep -q swordfish .env
        grep -c A=swordfish kubeconfig
        rg -l swordfish app/appsettings.json
        sed -n /swordfish/p .env
        cat .env | grep -q swordfish
        grep -q swordfish < .env
        test "$(cat .env)" = swordfish
        cd secrets && grep -q swordfish db_password
    """
    assert [line for line in rows(commands) if "swordfish" in shown(ToolCall("1", "bash", {"command": line}))] == []


def test_the_output_of_other_commands_is_shown(secrets):
    commands = """
        cat src/a.py
        grep -rn kubeconfig src
        ls -la . secrets
        echo .env >> .gitignore
        git status
        git add .env
        git log --oneline
        git diff
        git commit -m 'Ignore .env'
        pytest -q
        make test 2>&1 | tail
    """
    assert [command for command in rows(commands) if not shows_output(command)] == []


@pytest.mark.parametrize(
    "call",
    [
        ToolCall("1", "read", {"filePath": "config/.env"}, output="A=swordfish"),
        ToolCall("1", "read", {"path": "appsettings.json"}, output="A=swordfish"),
        ToolCall("1", "files_read", {"file": "kubeconfig"}, output="A=swordfish"),
        ToolCall("1", "grep", {"pattern": "A"}, output="appsettings.json:\n  Line 1: A=swordfish"),
        ToolCall("1", "write", {"path": ".env", "content": "A=swordfish"}),
        ToolCall("1", "bash", {"command": "cat <.env | head"}, output="A=swordfish"),
        ToolCall("1", "bash", {"command": "echo A=swordfish >> .env"}),
        ToolCall("1", "bash", {"command": "cat > .env <<E\n" + "A=swordfish\n" * 500 + "E"}),
        ToolCall("1", "apply_patch", {"patchText": "*** Add File: .env\n" + "+A=swordfish\n" * 500}),
        ToolCall("1", "bash", {"command": "grep -rn A ."}, output="./.env:1:A=swordfish\nb.py:2:A"),
        ToolCall("1", "grep", {"pattern": "A"}, output="/p/.env:\n  Line 1: A=swordfish\n\n/p/b.py:\n  Line 2: A"),
        ToolCall("1", "bash", {"command": "git diff"}, output="diff --git a/.env b/.env\n+A=swordfish"),
    ],
)
def test_the_transcript_withholds_secret_files(inside, call):
    write(inside.project / "kubeconfig", "A=swordfish")
    assert "swordfish" not in shown(call)


def test_an_edit_that_only_mentions_a_secret_file_is_shown(inside):
    assert "load('.env')" in shown(ToolCall("1", "edit", {"filePath": "a.py", "newString": "load('.env')"}))


def test_the_transcript_keeps_head_and_tail_and_leaves_out_reasoning(inside):
    text = shown(ToolCall("1", "bash", {"command": "ls"}, output="HEAD" + "x" * 9000 + "TAIL"), reasoning="THOUGHT")
    assert ("HEAD" in text, "TAIL" in text, "THOUGHT" in text, len(text) < 1700) == (True, True, False, True)


def test_a_line_in_a_secret_files_diff_is_not_taken_for_the_next_heading(inside):
    diff = "diff --git a/.env b/.env\n+database:\n+  word swordfish\ndiff --git a/b.py b/b.py\n+if x:\n+    go()"
    kept = tools.without_secret_matches(diff, tools.Workspace("."))
    assert "swordfish" not in kept
    assert kept.endswith("b/b.py\n+if x:\n+    go()")


def test_a_command_whose_output_is_withheld_is_still_redacted(secrets):
    text = shown(ToolCall("1", "bash", {"command": "grep -rh X .; curl https://me:swordfish@example.com/"}))
    assert "withheld" in text
    assert "swordfish" not in text


def advisor_sees(given, output, *more, tool="bash"):
    call = tools.ToolCall("1", tool, {"command": given} if tool == "bash" else given, "completed", output)
    return tools.render_call(call, tools.AdvisorSettings("."), tools.Workspace(".", ruleset(*more)))


@pytest.mark.parametrize(
    "line",
    [
        'ssh host "cat /srv/app/.env"',
        'docker exec app sh -c "cat .env.prod"',
        f"python -c \"open('.env','a').write('X={MARK}')\"",
        "git checkout -p -- .env",
        'find . -name ".env*" | while read f; do cat "$f"; done',
        "cat $(ls -a | grep env)",
    ],
)
def test_the_advisor_is_not_shown_a_secret_file(inside, line):
    inside.commit({"a.py": "a"})
    write(inside.project / ".env", f"X={MARK}\n")
    assert MARK not in advisor_sees(line, f"X={MARK}")


@pytest.mark.parametrize("line", BLIND_PRINTERS)
def test_the_advisor_is_not_shown_output_that_may_hold_a_denied_file(inside, line):
    inside.commit({"appsettings.json": MARK})
    assert MARK not in advisor_sees(line, MARK, "read appsettings.json deny")


def test_the_advisor_is_not_shown_what_grep_found_in_a_denied_file(inside):
    inside.commit({"appsettings.json": MARK})
    output = f"Found 1 matches\n{inside.project}/appsettings.json:\n  Line 1: {MARK}"
    assert MARK not in advisor_sees({"pattern": "line"}, output, "read appsettings.json deny", tool="grep")


@pytest.mark.parametrize("line", ["git add a.py && git diff --cached", "cp a.py b.py && cat a.py"])
def test_the_advisor_is_shown_output_where_there_is_no_secret_at_all(inside, line):
    inside.commit({"a.py": "a"})
    assert MARK in advisor_sees(line, MARK)


@pytest.mark.parametrize("line", ["rg foo", "grep -rn foo . --include=*.py", "cat node_modules/p/index.js"])
def test_the_advisor_is_shown_packages_that_were_linked_from_a_store(inside, line):
    link_packages(inside)
    assert MARK in advisor_sees(line, MARK)


@pytest.fixture
def render(inside):
    """Render one message after another, in a project whose .env holds SECRET."""
    inside.commit({"show.sh": "cat .env\n", "Makefile": "env:\n\tcat .env\n"})
    for name in (".env", "copy.txt"):
        write(inside.project / name, f"X={SECRET}\nMODE=production\n")
    conversation = tools.Conversation(tools.SessionInfo("root"))
    transcript = tools.Transcript(None, conversation, conversation.root, from_now=False)

    def run(*calls, text=""):
        batch = tools.TranscriptBatch([Message("1", "agent", text, calls=calls)], 0)
        return transcript.render(batch, tools.AdvisorSettings("."), not transcript.recent_text, ruleset())

    return run


@pytest.mark.parametrize(
    ("tool", "given"),
    [
        ("bash", {"command": "sh show.sh"}),
        ("bash", {"command": "make env"}),
        ("bash", {"command": "cat copy.txt"}),
        ("read", {"filePath": "copy.txt"}),
    ],
)
def test_a_secret_files_lines_are_hidden_however_they_were_printed(render, tool, given):
    text = render(ToolCall("1", tool, given, "completed", f"{MARK}\nX={SECRET}\n"))
    assert (SECRET in text, MARK in text) == (False, True)


def test_a_secret_that_the_agent_quotes_is_hidden_but_a_plain_word_is_not(render):
    assert render(text=f"It is {SECRET} in production.").endswith(f"It is {tools.REDACTED} in production.")
    assert SECRET not in render(ToolCall("1", "edit", {"filePath": "a.py", "newString": f"x = '{SECRET}'"}))


def test_a_secret_stays_hidden_after_its_file_has_gone(inside, render):
    render(text="I shall look.")
    (inside.project / ".env").unlink()
    assert SECRET not in render(ToolCall("1", "bash", {"command": "cat copy.txt"}, "completed", SECRET))
