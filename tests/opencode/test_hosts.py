"""What the adapters do with no server."""

import pytest

import opencode_tools as tools


@pytest.mark.parametrize("version", ["1.17.9", "3.0.0", "0.15.2", "local"])
def test_an_unknown_major_is_refused_in_a_line(version):
    with pytest.raises(tools.Problem, match=r"^OpenCode [^\n]* is not supported[^\n]*$"):
        tools.host_class(version)


def test_a_secret_in_a_question_is_redacted_before_the_question_is_cut():
    assert "ghp_" not in tools.answer_to_question("word " * 56 + "ghp_" + "a1B2" * 9, "Yes")
