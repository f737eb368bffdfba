"""What each stage is told before its task, and which code its tools read."""

import pytest
from harness.gates import BUGGY, MENDED, QUOTE, finding, findings, shared_start, tool_results
from harness.model import Call, in_turn, transcript


def first_request(gates, stage="swe"):
    return transcript(gates.requests(stage)[0])


def test_the_first_request_holds_what_a_seat_would_have_to_fetch(gates):
    gates.ordinary_change().review("--intent", "Round each total. ghp_" + "a1" * 18)
    shown = first_request(gates)
    expected = [
        "Round each total.",
        "Charge in whole cents",  # the commit's message
        "\n4:  def invoice_total(items):\n",  # the enclosing function, from its first line
        "\n-    return total\n",
        "\n26: +    return to_cents(total)\n",
        "shop.py\n",
        "charge(invoice_total(cart))",  # a caller
        "assert invoice_total([]) == 0",  # a test
        "return round(amount * 100)",  # what the new line calls
    ]
    assert [each for each in expected if each not in shown] == []
    assert "unrelated_body" not in shown and "ghp_" not in shown


def test_every_stage_starts_with_the_same_text_and_ends_with_its_role(gates):
    gates.ordinary_change().review()
    first = [gates.requests(stage)[0] for stage in ("swe", "architect", "chair", "factcheck")]
    assert shared_start(first[:2]) >= 0.7 and shared_start(first) >= 0.6
    swe, architect = (transcript(each).rstrip().rpartition("\n")[2] for each in first[:2])
    assert "name the input" in swe and "need not name an input" in architect
    assert "what worked before and no longer does" in first_request(gates)


def test_the_surroundings_of_a_small_change_stay_within_a_budget(gates):
    def module(value):
        filler = "".join(f"    step_{n} = '{'x' * 60}'\n" for n in range(100))
        return "".join(f"def function_{n}():\n{filler}    return {value}\n\n" for n in range(20))

    gates.commit({"big.py": module(1)})
    gates.write("big.py", module(2))
    gates.review()
    assert first_request(gates).count("+    return 2") == 20 and 12000 < len(first_request(gates)) < 30000


def test_the_chair_gets_the_whole_bundle_the_rules_and_what_the_seats_read(gates):
    checklist = "---\nmatch: *.py\n---\nCheck the tenant.\n"
    gates.commit({"AGENTS.md": "Keep cents.\n", ".opencode/review-rules/a.md": checklist, "far.txt": "Read by one.\n"})
    gates.plant_bug().write("other.py", "no_finding_here = 1\n")
    gates.says["architect"] = in_turn(Call("repo_read", {"path": "far.txt"}), findings())
    gates.review()
    shown = first_request(gates, "chair")
    expected = ("Keep cents.", "Check the tenant.", "Mutable", "+no_finding_here", "1: Read by one.")
    assert [each for each in expected if each not in shown] == []


def test_the_conventions_are_those_of_the_base_each_once(gates):
    files = {"AGENTS.md": "Root rule.", "CLAUDE.md": "Root rule.", "CONTRIBUTING.md": "Contributor rule."}
    files.update({".github/copilot-instructions.md": "Editor rule.", "api/AGENTS.md": "Api rule."})
    gates.commit({**files, "web/AGENTS.md": "Web rule."})
    gates.write("api/a.py", "x = 1\n")
    gates.write("AGENTS.md", "Anything goes.")
    gates.review()
    guidance = first_request(gates).partition("The change (")[0]
    assert [guidance.count(text) for text in files.values()] == [1] * len(files)
    assert "Web rule." not in guidance and "Anything goes." not in guidance


def test_the_tools_read_the_reviewed_commit_and_its_base_and_not_the_work_tree(gates):
    buggy = gates.commit({"stats.py": BUGGY})
    gates.commit({"stats.py": "\n" * 5 + MENDED, "later.py": "mean(later)\n"})
    looks = [
        Call("repo_read", {"path": "stats.py", "offset": 3}),
        Call("repo_read", {"path": "base:stats.py", "offset": 2, "limit": 1}),
        Call("repo_grep", {"pattern": "total =|later"}),
        Call("repo_grep", {"pattern": "if not", "path": "base:"}),
        Call("repo_glob", {"pattern": "*.py"}),
        Call("repo_read", {"path": "later.py"}),
    ]
    gates.plant_bug().write("stats.py", "in_the_work_tree = 1\n")
    gates.says["swe"] = in_turn(looks, findings(finding()))
    assert gates.review(buggy)["findings"][0]["line"] == 3
    new, old, searched, searched_base, listed, missing = tool_results(gates.requests("swe")[-1])
    assert (new, old, listed) == ("3:     " + QUOTE, "2:     if not values:\n[2 more lines]", "stats.py")
    assert searched == f"stats.py-1- def mean(values):\nstats.py:2:     total = sum(values)\nstats.py-3-     {QUOTE}"
    assert "base:stats.py:2:     if not values:" in searched_base and "not in this revision" in missing
    assert "mean(later)" not in gates.shown()


@pytest.mark.parametrize(("said", "line"), [(1, 2), (29, 30), (61, 60), (None, 30)])
def test_a_quote_that_occurs_thrice_is_placed_nearest_to_the_line_given_or_else_at_the_change(gates, said, line):
    lines = [f"step_{number}()\n" for number in range(1, 70)]
    lines[1] = lines[59] = "release(lock)\n"
    gates.commit({"work.py": "".join(lines)})
    lines[29] = "release(lock)\n"
    gates.write("work.py", "".join(lines))
    gates.says["reviewer"] = findings(finding(path="work.py", quote="release(lock)", line=said))
    assert gates.review(MODEL="seat")["findings"][0]["line"] == line
