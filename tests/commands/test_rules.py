"""Wildcards, the last match, and the reading of OpenCode's configuration, without OpenCode."""

import itertools
import random

import pytest
from harness.rules import plain_decision, plain_match
from harness.sandbox import write

import opencode_tools as tools

TEXTS = ["".join(each) for length in range(5) for each in itertools.product("ab /", repeat=length)]


def random_pattern(pick):
    return "".join(pick.choices(["a", "b", " ", "*", "*", "?", " *", "\\"], k=pick.randint(0, 4)))


@pytest.mark.parametrize(
    ("pattern", "text", "expected"),
    [
        ("git *", "git", True),
        ("git *", "gitk", False),
        ("src/*", "src/a/b\nc", True),
        ("a?c", "a\nc", True),
        ("a?c", "ac", False),
        ("a*a", "a", False),
        ("[ab].(c)+", "[ab].(c)+", True),
        ("a", "a\n", False),
        ("src\\*", "src/a", True),
        ("LS", "ls", False),
    ],
)
def test_a_wildcard_matches(pattern, text, expected):
    assert tools.matches(pattern, text) == expected


def test_fuzzed_wildcards_match_cover_and_overlap_soundly():
    pick = random.Random(1)
    patterns = {random_pattern(pick) for _ in range(300)}
    matched = {pattern: {text for text in TEXTS if plain_match(pattern, text)} for pattern in patterns}
    for pattern, texts in matched.items():
        assert {text for text in TEXTS if tools.matches(pattern, text)} == texts, pattern
    for first, second in itertools.product(patterns, repeat=2):
        assert not tools.covers(first, second) or matched[first] >= matched[second], (first, second)
        assert tools.overlap(first, second) or not matched[first] & matched[second], (first, second)


def test_in_fuzzed_rules_the_last_match_wins_and_a_shadowed_rule_never_does():
    pick = random.Random(2)
    for _ in range(150):
        rules = [(pick.choice(["bash", "b*", "edit"]), random_pattern(pick), str(at)) for at in range(6)]
        ruleset = tools.Ruleset(tools.Rule(*each) for each in rules)
        winners = [ruleset.decide("bash", text).action for text in TEXTS[:85]]
        assert winners == [plain_decision(rules, "bash", text) for text in TEXTS[:85]]
        assert not set(map(str, tools.shadowed_rules(ruleset.rules))) & set(winners)


@pytest.mark.parametrize("piece", ["*a", "*a?", "**"])
def test_a_wildcard_takes_linear_time(piece):
    pattern, text = piece * 100000 + "b*", "a" * 2000000
    assert tools.Ruleset([tools.Rule("bash", pattern, "allow")]).decide("bash", text).action == "ask"
    assert tools.matches(pattern, text + "b")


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
