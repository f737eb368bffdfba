"""The shell reader's limits, and that no input makes it raise or take more than linear time."""

import random

import pytest
from harness.rating import furnish, rate

import opencode_tools as tools

NESTINGS = [("( ", " )"), ("{ ", "; }"), ("echo $( ", " )"), ('echo "${a:-', '}"'), ("echo $((1+", "))"), ("a=(", ")")]
NESTINGS += [("if ", "; then :; fi"), ("f() ", ""), ("env ", ""), ("eval ", ""), ("sudo -a ", "")]

# A start, a piece that is repeated up to the size limit, and an end.
LONG = [
    *[("echo ", piece, "") for piece in ("a ", "[", "{", "{a,", "{a,b}", "''", "$a", "\\\n", "* ", "*/", "~", "a=")],
    *[("", piece, "ls") for piece in ("ls;", "ls|", "! ", "cd a;", "cd a&&", "a=b ", "<<E\nE\n", ">a ", "\n")],
    *[("cat ", piece, "") for piece in ("a/", "../", "/proc", "/dev/", "*a")],
    ("sed '/", "[^a]", "'"),
    ("sed 's/", "[]a]", "'"),
    ("awk '", "a", "'"),
    ("printf '", "%1", "'"),
    ("git push -", "f", "!"),
    ("git log -p ", "a.", "*"),
    ("git show ", "a.", ""),
    ("git diff ", "a ", ""),
    ("sh -", "c", "!"),
    ("curl -", "o", "! x"),
    ("rm /tmp/", "*a", ""),
    ("find . ", "-exec find ", ""),
    ("a=xx;", "a=$a$a;", "echo $a"),
    ("for a in {0,1}{0,1}{0,1}{0,1}{0,1}{0,1}; do for b in {0,1}{0,1}{0,1}{0,1}; do echo ", "$a", "; done; done"),
]

PIECES = [*" \n\t;&|()<>{}[]'\"\\$`#*?~=!-,./:\0é\udc80", *"$( ${ $(( )) $' <( << <<- <<< && || ;; 2>&1 [[ ]]".split()]
PIECES += [f" {word} " for word in "if then else fi for in do done while case esac function time E a a= a=(".split()]
PIECES += [f" {word} " for word in "cat cd git find xargs sh env sudo rm curl sed rg printf eval cp export".split()]
PIECES += [f" {word} " for word in "-c -C -e -exec -- -r .. .env src ls-files checkout diff watch npm exec".split()]


@pytest.fixture(autouse=True)
def project(inside):
    return furnish(inside).project


def test_a_command_past_the_size_limit_is_left_to_the_user():
    longest = "echo " + "a" * (tools.MAX_COMMAND_CHARS - 5)
    assert rate(longest).rating == "safe"
    assert "longer than 100,000 characters" in rate(longest + "a").referral.text


@pytest.mark.parametrize(("opening", "closing"), NESTINGS)
def test_a_command_past_the_nesting_limit_is_left_to_the_user(opening, closing):
    assert not rate(opening + "ls" + closing).referral
    assert "could not be read" in rate(opening * 3000 + "ls" + closing * 3000).referral.text


@pytest.mark.slow
@pytest.mark.parametrize(("start", "piece", "end"), LONG)
def test_the_longest_command_of_any_shape_gets_an_answer(start, piece, end):
    line = start + piece * ((tools.MAX_COMMAND_CHARS - 200) // len(piece)) + end
    assert len(rate(line).reason) < 300


@pytest.mark.slow
def test_no_input_makes_the_reader_or_the_rating_raise():
    chance, workspace, seen = random.Random(3), tools.Workspace("."), set()
    for _ in range(8000):
        line = "".join(chance.choices(PIECES, k=chance.randint(1, 12)))
        seen.add(tools.rate_command(line, workspace).rating)
    assert seen == {"safe", "unsafe", "unknown"}
