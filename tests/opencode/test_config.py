"""The reading of OpenCode's configuration, without OpenCode."""

import pytest
from harness.sandbox import write

import opencode_tools as tools


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{\n"permission": {"bash" "ask"}}', "line 2, column 23"),
        ("[]", "one JSON object"),
        ("{}".encode("utf-16"), "not UTF-8"),
        ({"permission": {"bash": {"ls": True}}}, "permission.bash.ls must be allow, ask or deny, not true"),
        ({"permissions": []}, "only OpenCode 2.x"),
    ],
    ids=range(5),
)
def test_a_refusal_names_the_file_and_the_cause(sandbox, content, cause):
    write(sandbox.config / "opencode.json", content)
    done = sandbox.run("audit", "--opencode", 1)
    assert done.returncode == 1 and "~/.config/opencode/opencode.json: " in done.stderr and cause in done.stderr


def test_an_unreadable_markdown_agent_is_skipped_with_a_note(inside):
    write(inside.project / ".opencode/agent/broken.md", b"---\n\xff\n---\n")
    assert "broken.md" in tools.load_host_config(str(inside.project), 1).skipped[0]


def test_markdown_agents_are_found_behind_links_that_may_loop(inside):
    shared = write(inside.root / "shared/helper.md", "---\npermission: deny\n---\n").parent
    (shared / "again").symlink_to(shared)
    (inside.config / "agent").mkdir()
    (inside.config / "agent/team").symlink_to(shared)
    assert list(tools.load_host_config(str(inside.project), 2).agents) == ["team/helper"]


@pytest.mark.parametrize(("seen", "data", "expected"), [(0, {}, 2), (1, {}, 1), (1, {"permissions": []}, 2)])
def test_the_major_is_that_of_the_syntax_or_else_the_one_last_seen(inside, seen, data, expected):
    write(inside.project / "opencode.json", data)
    tools.note_major(seen)
    assert tools.load_host_config(str(inside.project)).major == expected
