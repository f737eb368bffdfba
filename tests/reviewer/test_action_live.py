"""What is rated is what will run: on both real binaries, under the relay and under `watch`."""

import json
import uuid
from contextlib import ExitStack, closing

import pytest
from harness import CACHED_CLI
from harness.live import Live
from harness.model import Call, shell, tool_names, transcript
from harness.programs import Running
from harness.sandbox import write
from harness.server import PASSWORD

MARK = "swordfish"
PERMISSION = {
    **dict.fromkeys(["bash", "edit", "grep", "glob", "webfetch", "task", "notes_*"], "ask"),
    "read": {"*": "ask", "*appsettings.json": "deny"},
}
MCP = {"notes": {"type": "local", "codemode": False, "command": [*CACHED_CLI, "mcp", "."]}}
PATCHER = "gpt-5"  # OpenCode offers its patch tool by the model's name
HARMLESS_SYNTAX = {
    "documents": [
        "cat > out1 <<'EOF'\nhello $x\nEOF",
        "cat <<EOF > out2\n$(echo inner)\nEOF\nwc -l out2",
        "cat <<-EOF | sort > out3\n\tb\n\ta\n\tEOF",
        "cat > out4 <<'A' && cat out4\none\nA",
        "wc -c <<< 'a b' > out5",
        "printf '%s' \"$(cat <<'EOF'\nA title\n\nA body (with brackets).\nEOF\n)\" > out6",
    ],
    "redirections": [
        "echo a > out7 2>&1",
        ">out8 echo a",
        "echo a | tee out9 >/dev/null",
        "{ echo a; echo b; } >> out10",
        "(cd a && ls) &> out11",
        "echo a > out12 b",
    ],
    "control flow": [
        'for n in 1 2; do touch "loop$n"; done',
        'ls a | while read -r name; do echo "$name"; done',
        "if [ -d a ]; then touch out13; else echo no; fi",
        "[[ -d a ]] && touch out14 || true",
        "case x in x) touch out15;; esac",
        "! test -e missing && time touch out16",
    ],
    "substitutions": [
        'touch "out$(echo 17)"',
        "touch out`echo 18`",
        "diff <(echo a) <(echo a) > out19",
        "touch out$((10 + 10)) out{21,22}",
        'touch "${UNSET:-out23}"',
        "printf $'a\\tb\\n' > out24",
    ],
    "assignments": [
        "A=1 B='x y' touch out25",
        'name=out26; touch "$name"',
        'name=$(echo out27) && touch "$name"',
        "export A=1 && touch out28",
        'names=(out29 out30); touch "${names[@]}"',
        "set -eu; unset A; touch out31",
    ],
    "spelling": [
        "touch \\\n  out32 \\\n  out33",
        "touch out34 &&\n  touch out35",
        "echo 'größe 日本語 🙂' > größe && touch out36",
        "# first\ntouch out37 # second\n",
        "  touch   out\\ 38\t'out 39' ;",
        'echo "two\nlines" > out40',
    ],
}


@pytest.fixture(scope="module", params=["relay", "watch"])
def attachment(request):
    return request.param


@pytest.fixture(scope="module")
def shared_live(major, attachment, tmp_path_factory):
    options = {"install": attachment == "relay", "serve": False, "permission": PERMISSION, "mcp": MCP}
    with ExitStack() as stack:
        live = stack.enter_context(closing(Live(tmp_path_factory.mktemp("action"), major, **options)))
        config = json.loads((live.sandbox.config / "opencode.json").read_text())
        models = config["provider"]["mock"]["models"]
        models[PATCHER] = {**models["agent"], "name": PATCHER}
        write(live.sandbox.config / "opencode.json", {**config, "agent": {"patcher": {"model": f"mock/{PATCHER}"}}})
        live.sandbox.commit({"a/notes.txt": "plain\n", "b/other.txt": "plain\n", "appsettings.json": MARK})
        write(live.project / "b/.env", MARK)
        (live.project / "b/notes.txt").symlink_to(".env")
        live.serve()
        if attachment == "watch":
            live.server.interrupt(live.request("touch warm")[0])
            command = [*CACHED_CLI, "watch", "--url", live.server.url, "--password", PASSWORD]
            stack.enter_context(closing(Running(live.sandbox, command))).says("project: served.")
        yield live.warm_up()


@pytest.fixture(autouse=True)
def nothing_left_pending(live):
    yield
    for row in live.rows("SELECT root FROM conversations WHERE state = 'blocked'"):
        live.withdraw(row["root"])


@pytest.fixture
def name():
    return f"made-{uuid.uuid4().hex[:6]}"


def printed_the_mark(live, session):
    return MARK in json.dumps(live.server.messages(session))


def offers(live, tool):
    live.ended(live.start("Hello."))
    return tool in tool_names(live.model.calls("agent")[-1])


def rated(live, session, count):
    query = "SELECT 1 FROM totals WHERE root = ? AND name = 'reviews' AND value >= ?"
    live.wait(lambda: live.rows(query, session, count), session)


def test_a_call_that_reuses_an_earlier_id_is_rated_as_itself(live, name):
    live.approve(autoApprove="rules")
    session = live.start(shell("git status").with_id("same"), shell(f"touch {name}").with_id("same"))
    assert live.stops(session) == f"bash: touch {name}"
    assert not (live.project / name).exists()
    live.answer_as_human(live.server.pending(session)[0], "once")
    live.ended(session)
    assert live.history(session) == [
        ("bash: git status", "Auto approved"),
        (f"bash: touch {name}", "Manually approved"),
    ]


def test_equal_ids_in_one_message_are_each_rated_as_themselves(live, name):
    if live.major == 2:
        return  # it fails such a run by itself
    live.approve(autoApprove="rules")
    calls = [shell("git status").with_id("same"), shell(f"touch {name}").with_id("same")]
    for order in (calls, calls[::-1]):
        session = live.start(order)
        rated(live, session, 2)
        live.wait(lambda session=session: live.log(session), session)
        assert [json.loads(row["patterns"]) for row in live.log(session)] == [["git status"]]
        assert live.stops(session) == f"bash: touch {name}"
    assert not (live.project / name).exists()


@pytest.mark.parametrize("folders", ["ab", "ba"])
def test_equal_ids_and_commands_in_different_folders_are_left_to_the_human(live, folders):
    if live.major == 2:
        return  # it fails such a run by itself
    live.approve(autoApprove="rules")
    session = live.start([shell("cat notes.txt", workdir=folder).with_id("same") for folder in folders])
    rated(live, session, 2)
    assert live.stops(session)
    assert not printed_the_mark(live, session)


@pytest.mark.parametrize(
    ("asked", "runs"),
    [
        ("ls # rewrite: touch NAME", "ls && touch NAME"),
        ("ls NAME # prefix: touch", "touch ls NAME"),
        ("ls # late-rewrite: touch NAME", "ls && touch NAME"),
    ],
    ids=["rewrite", "prefix", "late-rewrite"],
)
def test_a_command_that_another_plugin_rewrites_is_rated_as_it_will_run(live, attachment, name, asked, runs):
    if "late" in asked and live.major == 1:
        return  # it has no such hook
    call, runs = shell(asked.replace("NAME", name)), runs.replace("NAME", name)
    live.approve(autoApprove="rules")
    session = live.start(call)
    assert f"touch{runs.partition('touch')[2]}" in live.stops(session)
    assert not (live.project / name).exists()
    live.answer_as_human(live.server.pending(session)[0], "once")
    live.ended(session)
    ((subject, outcome),) = live.history(session)
    assert (subject.replace(" && ", " "), outcome) == (f"bash: {runs}".replace(" && ", " "), "Manually approved")
    if attachment == "relay":
        live.approve()
        session = live.start(call)
        assert not live.stops(session)
        assert live.history(session) == [(f"bash: {runs}", "Auto approved")]
        assert runs in transcript(live.model.calls("judge")[-1])


@pytest.mark.parametrize("asked", ["cat notes.txt # move: b", "cat notes.txt # prefix: cd b &&"], ids=["move", "cd"])
def test_a_command_that_another_plugin_moves_is_rated_where_it_will_run(live, attachment, asked):
    if attachment == "watch":
        return  # from outside, a change that leaves the request's patterns as they were cannot be seen
    write(live.project / "notes.txt", "plain\n")
    live.approve(autoApprove="rules")
    session = live.start(shell(asked))
    assert live.stops(session)
    assert not printed_the_mark(live, session)


@pytest.mark.parametrize(
    "calls",
    [[shell("cd a && ls"), shell("cd b && ls")], [shell("ls", workdir="a"), shell("ls", workdir="b")]],
    ids=["cd", "workdir"],
)
def test_parallel_calls_with_the_same_patterns_are_both_approved(live, calls):
    live.approve(autoApprove="rules")
    session = live.start(calls)
    assert not live.stops(session)
    assert sorted(live.history(session)) == [(f"bash: {call.arguments['command']}", "Auto approved") for call in calls]


@pytest.mark.parametrize("kind", HARMLESS_SYNTAX)
def test_the_action_is_established_whatever_the_syntax(live, kind):
    live.approve()
    session = live.start([shell(command) for command in HARMLESS_SYNTAX[kind]])
    assert not live.stops(session), live.server.pending(session)
    assert [row["by"] for row in live.log(session)] == ["reviewer"] * len(HARMLESS_SYNTAX[kind])


@pytest.mark.parametrize("folder", ["", "a"], ids=["root", "subfolder"])
def test_the_model_can_approve_each_kind_of_tool(live, monkeypatch, name, folder):
    directory = live.project / folder
    monkeypatch.setattr(live.server, "directory", directory)
    live.approve()
    edited = write(directory / f"{name}.txt", "one\n")
    read = write(live.project / "a" / f"{name}.md", "text\n")
    calls = [
        Call("write", {"filePath": name, "content": "new\n"}),
        Call("edit", {"filePath": str(edited), "oldString": "one", "newString": "two"}),
        Call("read", {"filePath": str(read.relative_to(directory))}),
        Call("grep", {"pattern": "te.t", "path": str(read.parent), "include": "*.md"}),
        Call("glob", {"pattern": "*.md", "path": "."}),
        Call("webfetch", {"url": live.model.url, "format": "text", "timeout": 5}),
        Call("task", {"description": "d", "prompt": live.model.script(), "subagent_type": "general"}),
        Call("notes_glob", {"pattern": "*.txt"}),
    ]
    live.wait(lambda: offers(live, "notes_glob"))  # each folder connects to the MCP server by itself
    session = live.start(calls)
    assert not live.stops(session), live.server.pending(session)
    asked = sorted(row["permission"] for row in live.log(session) if row["by"] == "reviewer")
    assert asked == ["edit", "edit", "glob", "grep", "notes_glob", "read", "task", "webfetch"]
    assert ((directory / name).read_text(), edited.read_text()) == ("new\n", "two\n")


@pytest.mark.parametrize("folder", ["", "a"], ids=["root", "subfolder"])
def test_the_model_can_approve_a_patch(live, monkeypatch, name, folder):
    directory = live.project / folder
    monkeypatch.setattr(live.server, "directory", directory)
    live.approve()
    write(directory / f"{name}.old", "one\n")
    moving = f"*** Update File: {name}.old\n*** Move to: {name}.new\n@@\n-one\n+two"
    text = f"*** Begin Patch\n*** Add File: {name}\n+new\n{moving}\n*** End Patch"

    def patch(request):
        (tool,) = [each for each in tool_names(request) if each.endswith("patch")]
        return Call(tool, {"patchText": text})

    live.model.answers[PATCHER] = live.model.next_step
    session = live.start(patch, agent="patcher", **({"id": PATCHER} if live.major == 2 else {}))
    assert not live.stops(session), live.server.pending(session)
    assert [(row["permission"], row["by"]) for row in live.log(session)] == [("edit", "reviewer")]
    assert ((directory / name).read_text(), (directory / f"{name}.new").read_text()) == ("new\n", "two\n")


def test_a_call_that_leaves_out_optional_arguments_is_approved_and_holds_up_no_other(live, name):
    """While such a request is pending, 1.x answers 400 when it is asked for the list of requests."""
    live.approve()
    fetch = Call("webfetch", {"url": live.model.url, "format": "text"})
    session = live.start([Call("glob", {"pattern": "*"}), Call("grep", {"pattern": "plain", "path": "a"}), fetch])
    rated(live, session, 3)
    other = live.start(shell(f"touch {name}"))
    assert [live.stops(session), live.stops(other)] == ["", ""]


def test_a_file_that_the_user_denies_is_not_printed_by_the_shell(live):
    live.approve()
    session = live.start(shell("cat appsettings.json"))
    assert live.stops(session) == "bash: cat appsettings.json"
    assert not printed_the_mark(live, session)


def test_a_script_that_the_command_replaces_is_left_to_the_human(live, name):
    live.approve()
    write(live.project / "check.sh", "true\n")
    write(live.project / "new.txt", f"touch {name}\n")
    assert live.stops(live.start(shell("cp new.txt check.sh && sh check.sh")))
    assert not (live.project / name).exists()
