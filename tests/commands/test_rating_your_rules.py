"""The user's own OpenCode rules settle a command's words, and nothing around them."""

import pytest
from harness.rating import furnish, misrated, rate

ALLOW = ["npm run *", "pytest *"]


@pytest.fixture(autouse=True)
def project(inside):
    return furnish(inside).project


def test_an_allowed_command_may_be_joined_with_read_only_ones():
    lines = ["pytest", "cd src && pytest -q 2>&1 | tail -5", "timeout 60 npm run build", "sh -c 'pytest src/*.py'"]
    lines.append("CI=1 pytest")  # one of the variables that are known to be harmless
    assert {rate(line, ALLOW)[:2] for line in lines} == {("safe", "your-rules")}
    assert rate("pytest | tail", ALLOW).reason == "Your rules allow `pytest *`; the rest only reads: `tail`."


def test_a_rule_does_not_cover_what_is_around_the_words():
    lines = """
        pytest > log
        pytest < .env
        pytest <<< x
        DEBUG=1 pytest
        env PYTHONPATH=x pytest
        pytest $(touch x)
        pytest "$(cat README.md)"
        pytest $FLAGS
        pytest; touch x
        pytest | tee log
        pytest &
        cd .. && pytest
        sudo pytest
        ./pytest
        cat README.md | xargs pytest
        time 'npm run /../x'
    """
    assert misrated(lines, "unknown", allow=ALLOW) == {}


@pytest.mark.parametrize("pattern", ["*", "**", "* *"])
def test_a_blanket_rule_does_not_count(pattern):
    assert rate("touch x", [pattern]).rating == "unknown"


@pytest.mark.parametrize(
    ("pattern", "line"),
    [
        ("timeout *", "timeout 5 touch x"),
        ("bash *", "bash -c 'touch x'"),
        ("cat *", "cat .env"),
        ("cd *", "command cd /etc && cat passwd"),
        ("printf *", "printf -v PATH .; ls"),
        ("export *", "export PATH=.; ls"),
        ("hash *", "hash -p ./x ls; ls"),
        ("find *", "find src -exec echo .env ';' | xargs cat"),
    ],
)
def test_a_rule_does_not_vouch_for_another_command_or_a_secret(pattern, line):
    assert rate(line, [pattern]).rating == "unknown"


def test_a_command_singled_out_with_ask_is_not_settled_however_it_is_written():
    lines = ["git log", "ls && git log -1 | cat", "time git log", "'git' log", "git --no-pager log", "sh -c 'git log'"]
    assert misrated(lines, "unknown", allow=["git *"], ask=["git log *"]) == {}
    assert rate("git status", ask=["git log *"]).rating == "safe"
