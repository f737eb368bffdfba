"""Which tool call a request stands for, and when that cannot be established."""

import pytest

import opencode_tools as tools

NOT_FOUND, SEVERAL = "was not found", "several different"
PATCH = "*** Begin Patch\n*** Add File: a.py\n+x\n*** Update File: b.py\n*** Move to: c.py\n*** End Patch"


def request(permission, *patterns, **more):
    return tools.Request("per_1", "ses_1", permission, patterns, call="call_0", **more)


def call(name, **arguments):
    return tools.ToolCall("call_0", name, arguments)


def bash(command, **more):
    return call("bash", command=command, **more)


@pytest.fixture
def checked(inside):
    def action(asked, *calls, folder=""):
        rules = tools.Ruleset([tools.Rule("*", "*", "ask")])
        return tools.checked_action(asked, calls, str(inside.project / folder), rules)

    return action


@pytest.mark.parametrize(
    ("asked", "behind"),
    [
        (request("bash", "ls"), bash("ls")),
        (request("bash", "ls", "wc -l"), bash("cd a && ls | wc -l")),
        (request("bash", "ls", command="cd a; ls"), bash("cd a; ls")),
        (request("edit", "src/a.py"), call("edit", filePath="src/a.py")),
        (request("edit", "src/a.py"), call("write", path="./src/../src/a.py")),
        (request("edit", "a.py", "b.py", "c.py"), call("apply_patch", patchText=PATCH)),
        (request("read", "a.py"), call("read", filePath="a.py")),
        (request("grep", "x.*"), call("grep", pattern="x.*", path="src")),
        (request("glob", "*.py"), call("glob", pattern="*.py")),
        (request("webfetch", "https://a.example"), call("webfetch", url="https://a.example")),
        (request("task", "general"), call("task", subagent_type="general", prompt="Go.")),
        (request("external_directory", "/srv/data/*"), call("read", filePath="/srv/data/a")),
        (request("external_directory", "/srv/data/*"), bash("cat /srv/data/a")),
        (request("db_query", "*"), call("db_query", sql="SELECT 1")),
    ],
)
def test_a_call_that_agrees_with_the_request_is_its_action(checked, asked, behind):
    action = checked(asked, call("glob", pattern="other", path="other"), behind)
    assert (action.doubt, action.tool, action.command) == ("", behind.name, behind.input.get("command", ""))


@pytest.mark.parametrize(
    ("asked", "other"),
    [
        (request("bash", "touch x"), bash("git status")),
        (request("bash", "ls", "touch x"), bash("ls")),
        (request("bash", "rtk git status"), bash("git status")),
        (request("bash", "ls", command="cd /; ls"), bash("ls")),
        (request("bash", "ls"), call("read", filePath="ls")),
        (request("edit", "a.py"), call("edit", filePath="b.py")),
        (request("edit", "a.py"), call("read", filePath="a.py")),
        (request("edit", "a.py", "d.py"), call("apply_patch", patchText=PATCH)),
        (request("read", "a.py"), call("write", filePath="a.py")),
        (request("read", ".env"), call("read", filePath="a.py")),
        (request("grep", "x"), call("grep", pattern="y")),
        (request("grep", "x"), call("glob", pattern="x")),
        (request("webfetch", "https://a.example"), call("webfetch", url="https://b.example")),
        (request("task", "general"), call("task", subagent_type="explore")),
        (request("external_directory", "/srv/data/*"), call("read", filePath="/srv/other/a")),
        (request("db_query", "*"), bash("ls")),
    ],
)
def test_a_call_that_disagrees_leaves_the_request_to_the_human(checked, asked, other):
    action = checked(asked, other)
    assert NOT_FOUND in action.doubt
    assert action.arguments == {}
    rating = tools.rate_action(action)
    assert rating.rating != "safe" and rating.referral


def test_with_no_call_even_a_read_only_command_is_not_settled(checked):
    rating = tools.rate_action(checked(request("bash", "git status")))
    assert rating.rating == "unknown" and NOT_FOUND in rating.referral.text


def test_a_danger_in_the_patterns_is_one_whatever_the_call_says(checked):
    assert tools.rate_action(checked(request("bash", "ls", "git stash clear"), bash("ls"))).rating == "unsafe"


def test_among_equal_ids_each_request_finds_its_own_call(checked):
    calls = bash("git status"), bash("touch x"), bash("touch x", description="Again.")
    for command in ("git status", "touch x"):
        action = checked(request("bash", command), *calls)
        assert (action.command, action.doubt) == (command, "")


@pytest.mark.parametrize(
    ("asked", "calls"),
    [
        (request("bash", "ls", command="ls"), [bash("ls", workdir="a"), bash("ls", workdir="b")]),
        (request("bash", "ls"), [bash("cd a && ls"), bash("cd b && ls")]),
        (request("grep", "x"), [call("grep", pattern="x", path="a"), call("grep", pattern="x", path="b")]),
        (request("db_query", "*"), [call("db_query", sql="SELECT 1"), call("db_query", sql="SELECT 2")]),
    ],
)
def test_different_calls_that_both_agree_leave_the_request_to_the_human(checked, asked, calls):
    action = checked(asked, *calls)
    assert SEVERAL in action.doubt
    assert tools.rate_action(action).referral


@pytest.mark.parametrize("pattern", ["app/a.py", "a.py"], ids=["from the root, as 1.x", "from the folder, as 2.x"])
def test_in_a_subfolder_a_path_is_matched_as_either_major_spells_it(inside, checked, pattern):
    (inside.project / "app").mkdir()
    action = checked(request("edit", pattern), call("edit", filePath="a.py"), folder="app")
    assert not action.doubt
    assert str(inside.project / "app/a.py") in action.paths


@pytest.mark.parametrize(
    ("line", "patterns", "same"),
    [
        ("ls", ["ls"], True),
        ("cd a && ls -l | wc", ["ls -l", "wc"], True),
        ("export A=1; B=2; C=3 make", ["C=3 make"], True),
        ("echo $(date) > out", ["echo $(date) > out", "date"], True),
        ("for n in 1 2; do touch $n; done", ["touch $n"], True),
        ("cat <<EOF\ntouch x\nEOF", ["cat <<EOF"], True),
        ("cat <<EOF\ntouch x\nEOF", ["cat <<EOF\ntouch x\nEOF"], True),
        ("ls", ["ls", "touch x"], False),
        ("ls; touch x", ["ls"], False),
        ("ls # touch x", ["ls", "touch x"], False),
        ("echo 'touch x'", ["touch x"], False),
        ("cat <<EOF\ntouch x\nEOF", ["cat <<EOF", "touch x"], False),
        ("git status", ["rtk git status"], False),
        ("git status --short", ["git status"], False),
        ("make", ["A=1 make"], False),
        ("echo 'open", ["echo 'open"], False),
    ],
)
def test_opencodes_list_of_sub_commands_is_compared_word_for_word(line, patterns, same):
    assert tools.lists_the_same_commands(line, patterns) is same
