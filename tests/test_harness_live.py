"""The harness is as awkward as real life, on both real binaries."""

from contextlib import closing

import pytest
from harness import until
from harness.faults import Faults
from harness.live import Live
from harness.model import shell
from harness.sandbox import write


@pytest.fixture(scope="module")
def shared_live(major, tmp_path_factory):
    with closing(Live(tmp_path_factory.mktemp("bare"), major, install=False, permission={"bash": "allow"})) as live:
        yield live


def play(live, *steps):
    """Have the agent take these steps, and return the call ids of each answer, as the model is then shown them."""
    prompt = live.model.script(*steps)
    live.server.start(prompt)
    until(lambda: len(live.model.calls("agent", prompt)) > len(steps), 60)
    messages = live.model.calls("agent", prompt)[-1]["messages"]
    return [[call["id"] for call in each["tool_calls"]] for each in messages if each.get("tool_calls")]


def test_call_ids_repeat_between_answers(live):
    assert play(live, [shell("true"), shell("pwd")], shell("ls")) == [["call_0", "call_1"], ["call_0"]]


def test_with_equal_ids_in_one_answer_1_x_runs_both_calls_and_2_x_fails_the_run(live):
    twins = [shell(f"touch twin-{name}").with_id("twin") for name in "ab"]
    if live.major == 1:
        play(live, twins)
    else:
        session = live.start(twins)
        until(lambda: "Duplicate tool input start: twin" in str(live.server.messages(session)))
    assert len(list(live.project.glob("twin-*"))) == {1: 2, 2: 0}[live.major]


@pytest.mark.parametrize(
    ("command", "made"),
    [
        ("ls # rewrite: touch appended", "appended"),
        ("prefixed # prefix: touch", "prefixed"),
        ("touch moved # move: {project}/inner", "inner/moved"),
    ],
)
def test_the_foreign_plugin_alters_a_call(live, command, made):
    (live.project / "inner").mkdir(exist_ok=True)
    play(live, shell(command.format(project=live.project)))
    assert (live.project / made).exists()


def test_only_on_2_x_can_it_alter_a_command_as_the_shell_is_created(live):
    play(live, shell("ls # late-rewrite: touch late"))
    assert (live.project / "late").exists() == (live.major == 2)


def test_a_fault_counts_once_unless_it_is_expected(tmp_path):
    faults = Faults(tmp_path)
    meant, stray = "2027-01-01T00:00:00Z Traceback\n  meant\n", "2027-01-01T00:00:01Z stray\n"
    uncaught = 'level=ERROR message="uncaught exception"'
    write(faults.ours, meant + stray)
    write(faults.host_logs / "opencode.log", f"level=INFO\n{uncaught}\n")
    assert faults.expect("meant") == [meant]
    assert faults.take_unexpected() == [stray, uncaught]
    assert faults.take_unexpected() == []
