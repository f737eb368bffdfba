"""What holds for every command: help, usage errors, failures and odd terminals."""

import json
import os
import pty
import shlex
import subprocess

import jsonschema
import pytest
from harness import CACHED_CLI, CLI
from harness.sandbox import write

import opencode_tools as tools

PUBLIC = [name for name, each in tools.COMMANDS.items() if each.example]
GROUPS = sorted({name.split()[0] for name in PUBLIC} - set(PUBLIC))
REPORTING = [
    *("doctor", "status", "notify test", "audit", "audit log", "audit explain", "todo status", "advisor status"),
    *("reviewer check", "reviewer history", "reviewer stats", "reviewer eval", "review", "verify"),
]


@pytest.fixture
def run(inside, monkeypatch, capsys):
    def main(*words):
        monkeypatch.setattr("sys.argv", ["opencode-tools", *words])
        with pytest.raises(SystemExit) as ending:
            tools.main()
        return ending.value.code, *capsys.readouterr()

    return main


@pytest.mark.parametrize("name", PUBLIC)
def test_each_command_is_listed_and_has_help_with_an_example_that_parses(run, name):
    assert f"\n  {name} " in run("--help")[1]
    status, text, errors = run(*name.split(), "--help")
    assert (status, errors) == (0, "")
    assert run("help", *name.split())[1] == text
    assert ("--format" in text) >= (name in REPORTING)
    example = text.rpartition("example: opencode-tools ")[2].partition(" > ")[0]
    assert example.startswith(name)
    tools.parse_options(tools.COMMANDS[name], shlex.split(example.removeprefix(name)))


@pytest.mark.parametrize("name", PUBLIC)
def test_an_unknown_flag_is_a_usage_error(run, name):
    status, output, errors = run(*name.split(), "--no-such-flag")
    assert (status, output) == (2, "")
    assert errors.startswith(f"usage: opencode-tools {name}")


@pytest.mark.parametrize("group", GROUPS)
def test_a_group_lists_its_own_commands(run, group):
    status, text, _ = run(group, "--help")
    assert (status, {line.split()[0] for line in text.splitlines() if line.startswith("  ")}) == (0, {group})


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("", "usage: opencode-tools"),
        ("reviewer", "reviewer check"),
        ("doctr", "did you mean doctor?"),
        ("reviewer histroy", "did you mean reviewer history?"),
        ("--format json", "there is no command"),
        ("status --format xml", "invalid choice"),
        ("notify test loud", "invalid choice"),
        ("watch --url somewhere", "--url must be an address"),
        ("purge --before soon", "neither an age"),
    ],
)
def test_usage_errors_exit_2_and_say_what_is_wrong(run, words, said):
    status, output, errors = run(*words.split())
    assert (status, output) == (2, "")
    assert said in errors


def test_version(run):
    assert run("--version") == (0, f"opencode-tools {tools.__version__}\n", "")


def test_a_bug_is_one_line_and_its_traceback_goes_to_the_log(inside, run, monkeypatch):
    inside.state.mkdir(parents=True)
    monkeypatch.setattr(tools, "Store", lambda: 1 / 0)
    status, _, errors = run("status")
    assert (status, errors.count("\n")) == (1, 1)
    assert "This is a bug" in errors
    assert "Traceback" in (inside.state / "faults.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("hello", ["", '{"type": "hello", "version": "2.2.5", "directory": "/nowhere"}\n'])
def test_the_relay_ends_quietly_with_its_input(sandbox, hello):
    done = sandbox.run("relay", stdin=hello, cli=CLI)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_schema_is_valid_and_agrees_with_the_options(run):
    schema = json.loads(run("schema")[1])
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    for option in tools.OPTIONS.values():
        for value in (option.default, True, -1, 0.5, 7, 10**9, [], ["swe"], [1], {}, None):
            document = value
            for key in reversed(option.key.split(".")):
                document = {key: document}
            assert validator.is_valid(document) == tools.option_accepts(option, value), document
    assert not validator.is_valid({"reviewer": {"modle": "x"}})


@pytest.mark.slow
@pytest.mark.parametrize("words", ["--help", "status --help", "status", "schema"])
def test_a_closed_pipe_ends_it_quietly(sandbox, words):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*CACHED_CLI, *words.split()], env=sandbox.env, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize(
    ("redirect", "status", "said"), [(">&-", 0, ""), (">/dev/full", 1, "opencode-tools: No space left on device\n")]
)
def test_output_that_goes_nowhere(sandbox, redirect, status, said):
    done = sandbox.run(*CACHED_CLI, "status", cli=["sh", "-c", f'"$@" {redirect}', "sh"])
    assert (done.returncode, done.stderr) == (status, said)


@pytest.mark.slow
@pytest.mark.parametrize("words", ["audit --help", "audit", "reviewer check --local ls"])
def test_no_color_leaves_a_terminal_free_of_escapes(sandbox, words):
    leader, follower = pty.openpty()
    variables = {**sandbox.env, "NO_COLOR": "1", "TERM": "xterm-256color"}
    subprocess.run([*CACHED_CLI, *words.split()], cwd=sandbox.project, env=variables, stdout=follower, stderr=follower)
    shown = os.read(leader, 65536)
    os.close(leader)
    os.close(follower)
    assert shown.strip()
    assert b"\x1b" not in shown


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["LANG", "LC_ALL"])
def test_the_c_locale_changes_nothing(sandbox, variable):
    project = sandbox.new_project("mañana 日本")
    write(project / "opencode.json", '{"permission": {"bash": {"écho *": "ask"}}}')
    usual, bare = (
        sandbox.run("audit", "explain", "bash", "écho ü", cwd=project, env=variables, cli=CACHED_CLI)
        for variables in ({}, {variable: "C"})
    )
    assert "écho *" in usual.stdout
    assert (bare.returncode, bare.stdout, bare.stderr) == (0, usual.stdout, "")
