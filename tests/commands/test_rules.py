"""Wildcards, and the last match among permission rules."""

import itertools
import random

import pytest
from harness.rules import plain_decision, plain_match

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
