"""The words that the reader finds are those that real shells pass on. Only generated printf commands are run."""

import random
import subprocess

import pytest
from conftest import need
from harness.rating import rate
from harness.sandbox import write

import opencode_tools as tools

# No operator, redirection or substitution can be put together from these, so all that runs is the printf.
PIECES = [*"aab1   ''\"\"\\\\$#=~{},-.:/!^%+@é\t", "..", "\\\n", "'a b'", '"a b"', "''", '""', "\\ ", "$'a\\tb'"]
PIECES += ["$v", "${v}", '"$v"', '"$w"', "$w", "$HOME", "{a,b}", "{1..3}", '"\\$"', '"\\a"', "~/"]
PATTERNS = [*"ab**??./", "[ab]", "[!a]", "[a-c]", "**/", "'a'", "\\*", "{a,b}", "[", "]", "src/"]
START = "v=one; w='two  words'; printf '%s¶' start "


def settled(pieces, seed, count=1000):
    """Generated commands that are rated safe, each with the words that the reader expects."""
    chance = random.Random(seed)
    for _ in range(count):
        line = START + "".join(chance.choices(pieces, k=chance.randint(1, 6)))
        rating = rate(line)
        if rating.rating == "safe" and not any(isinstance(word, tools.UnknownWord) for word in rating.calls[0][1]):
            yield line, list(rating.calls[0][1][2:])


def printed(shell, line):
    done = subprocess.run([shell, "-c", line], capture_output=True, encoding="utf-8", stdin=subprocess.DEVNULL)
    return done.stdout.split("¶")[:-1] if done.returncode == 0 else None


@pytest.mark.slow
@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_words_are_split_as_the_shell_splits_them(inside, shell):
    need(shell)
    results = [(line, words, printed(shell, line)) for line, words in settled(PIECES, 4)]
    ran = [each for each in results if each[2] is not None]  # zsh refuses a few, and then nothing runs
    assert len(ran) > 300
    assert [each for each in ran if each[1] != each[2]] == []


@pytest.mark.slow
@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_a_pattern_is_expanded_to_at_least_what_the_shell_finds(inside, shell):
    need(shell)
    for name in ("a", "ab", "b.a", ".a", "src/a", "src/b/a", "src/.b", "[a]"):
        write(inside.project / name, "")
    results = [(line, words, printed(shell, line)) for line, words in settled(PATTERNS, 5)]
    ran = [(line, words, real) for line, words, real in results if real is not None]
    assert len(ran) > 200
    assert [each for each in ran if not set(each[2]) <= set(each[1])] == []
