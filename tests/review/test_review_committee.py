"""The seats, the chair and the fact-check, with a scripted endpoint."""

import json
import threading

import pytest
from harness.gates import BEFORE, BUGGY, QUOTE, drop, finding, findings, ruling, stage_of, tool_results
from harness.model import Call, Failure, Raw, in_turn, tool_names
from harness.sandbox import write


@pytest.fixture(autouse=True)
def bug(gates):
    gates.plant_bug()


def summary(report, *keys):
    return [tuple(each[key] for key in keys) for each in report["findings"]]


def test_the_seats_run_at_once_then_the_chair_then_the_fact_check(gates):
    seats, all_seated = ("swe", "architect", "tester", "sre"), threading.Barrier(4, timeout=60)

    def once_all_are_seated(_request):
        all_seated.wait()
        return findings(finding())

    gates.says.update(dict.fromkeys(seats, once_all_are_seated), chair=findings(ruling("swe-1", "sre-1", "tester-1")))
    report = gates.review(SEATS=",".join(seats))
    assert [stage_of(each) for each in gates.model.requests[4:]] == ["chair", "factcheck"]
    assert summary(report, "id", "status", "seats", "path", "line") == [
        ("F1", "confirmed", ["swe", "tester", "sre"], "stats.py", 3),
        ("F2", "unjudged", ["architect"], "stats.py", 3),
    ]
    assert report["usage"] == {"input": 60000, "output": 120, "cost": None}


def test_with_no_finding_there_is_no_chair(gates):
    gates.says["swe"] = findings()
    assert "No findings." in gates.run("review").stdout
    assert gates.stages() == ["architect", "swe"]


def test_every_stage_has_the_same_three_tools(gates):
    gates.write(".env", "PLAIN=hidden\n")
    looks = [Call("repo_read", {"path": ".env"}), Call("repo_grep", {"pattern": "hidden|def"}), Call("bash", {})]
    gates.says["swe"] = in_turn(looks, findings(finding()))
    gates.review()
    withheld, searched, shell = tool_results(gates.requests("swe")[-1])
    assert "withheld" in withheld and searched.startswith("stats.py:1: def mean(values):\n")
    assert "hidden" not in searched and "no tool bash" in shell
    assert all(tool_names(each) == ["repo_read", "repo_grep", "repo_glob"] for each in gates.model.requests)


@pytest.mark.parametrize("place", ["named", "go/pkg/mod", ".cargo/registry/src"])
def test_dependency_folders_are_announced_and_readable(gates, place):
    source = write(gates.sandbox.home / place / "lib.txt", "library code\n")
    gates.says["swe"] = in_turn(Call("repo_read", {"path": str(source)}), findings())
    done = gates.run("review", DEP_DIRS="~/named:/no/such/folder")
    assert str(source.parent) in gates.shown("architect")
    assert tool_results(gates.requests("swe")[-1]) == ["1: library code"]
    assert "/no/such/folder, in review.depDirs, is not a folder" in done.stderr


def test_seats_are_shown_agents_md_unless_it_leads_out_of_the_repository(gates):
    gates.commit({"AGENTS.md": "Money is kept in cents.\n"})
    gates.write("stats.py", BUGGY + "x = 1\n")
    gates.review()
    assert "Money is kept in cents." in gates.shown("architect")
    (gates.project / "AGENTS.md").unlink()
    (gates.project / "AGENTS.md").symlink_to(write(gates.sandbox.home / "notes.md", "Private notes."))
    gates.review()
    assert "Private notes." not in gates.shown("architect")


@pytest.mark.parametrize("variables", [{}, {"MODEL": "seat"}])
def test_a_finding_whose_quote_is_nowhere_is_never_confirmed(gates, variables):
    invented = findings(ruling("swe-1", quote="eval(user_input)"))
    gates.says.update(swe=invented, chair=invented, reviewer=invented)
    report = gates.review("--fail-on", "low", **variables)
    assert summary(report, "status", "line", "remark") == [("reference", None, "The quoted code was not found.")]


def test_a_chair_that_misquotes_keeps_the_seats_anchor(gates):
    gates.says["chair"] = findings(ruling("swe-1", quote="total / count", path="", why=""))
    assert summary(gates.review(), "status", "line", "quote", "why") == [("confirmed", 3, QUOTE, "mean([]) raises.")]


def test_findings_that_the_chair_loses_reappear_as_unjudged(gates):
    gates.says.update(architect=findings(finding("Lost")), chair=findings(ruling("swe-1", "swe-9", status="rejected")))
    assert summary(gates.review(), "status", "sources") == [("rejected", ["swe-1"]), ("unjudged", ["architect-1"])]


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        (drop(), "dropped"),
        (drop(quote="2: +    total = sum(values)"), "dropped"),
        (drop(quote="-    if not values:\n-        return 0"), "confirmed"),
        (drop(quote="if not values:\n    return 0"), "confirmed"),
        (drop(quote="1: def mean(values):\n-    if not values:\n-        return 0"), "confirmed"),
        (drop(quote="if values is empty: return"), "confirmed"),
        (drop(quote=""), "confirmed"),
        (drop(quote=":"), "confirmed"),
        (drop(name="F7"), "confirmed"),
        (json.dumps({"drop": [], "findings": [finding("A new one")]}), "confirmed"),
    ],
)
def test_the_fact_check_can_only_drop_and_only_by_quoting_the_new_code(gates, answer, status):
    gates.says["factcheck"] = answer
    assert summary(gates.review(), "id", "status") == [("F1", status)]


def test_a_removed_guard_is_not_disproved_by_its_copy_in_another_function(gates):
    gates.write("stats.py", BUGGY + "\n\ndef median(values):\n    pass\n")
    gates.write("other.py", BEFORE.replace("mean", "median").replace("sum", "middle"))
    gates.says["factcheck"] = drop(quote="if not values:\n    return 0")
    assert summary(gates.review(), "status") == [("confirmed",)]


def test_a_line_of_the_enclosing_function_can_disprove_a_finding(gates):
    opening = "def mean(values):\n    assert values\n" + "    prepare()\n" * 9
    gates.commit({"stats.py": opening + "    return 0\n"})
    gates.write("stats.py", f"{opening}    {QUOTE}\n")
    gates.says["factcheck"] = drop(quote="assert values")
    assert summary(gates.review(), "status") == [("dropped",)] and "assert values" in gates.shown("factcheck")


def test_the_fact_check_is_told_of_a_cut(gates):
    gates.review(FACTCHECK_DIFF_MAX=60)
    assert "The diff is cut here" in gates.shown("factcheck") and "The diff is cut" not in gates.shown("swe")


def test_a_malformed_answer_is_corrected_once(gates):
    gates.says["swe"] = in_turn(
        findings(finding(severity="huge")), f"<think>{{}}</think>```json\n{findings(finding())}```"
    )
    assert summary(gates.review(), "status") == [("confirmed",)]
    assert "could not be used" in gates.shown("swe")


def refuse(handler):
    handler.send(200, json.dumps({"choices": [{"message": {"refusal": "I decline."}, "finish_reason": "stop"}]}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reply", "status"),
    [
        ("", 1),
        ("I cannot help with that.", 1),
        ('{"findings": null}', 1),
        (Call("repo_glob", {"pattern": "*"}), 1),
        (Raw(refuse), 3),
        (Failure(401), 3),
        (Failure(500), 3),
    ],
)
def test_a_failed_seat_is_named_and_the_others_findings_stay(gates, reply, status):
    gates.says["architect"] = reply
    report = gates.review("--fail-on", "high", status=status)
    assert report["degraded"] and [each.partition(":")[0] for each in report["failures"]] == ["architect"]
    assert summary(report, "status") == [("confirmed",)]


def test_a_seat_that_times_out_never_reads_as_no_findings(gates):
    gates.says.update(swe=gates.model.hang, architect=gates.model.hang)
    done = gates.run("review", TIMEOUT=0.2)
    assert done.returncode == 1 and "DEGRADED" in done.stdout and "- swe: " in done.stdout
    assert "no findings" not in done.stdout.lower()
    assert not (gates.project / ".git/opencode-review").exists()


@pytest.mark.parametrize(("stage", "status"), [("chair", "unjudged"), ("factcheck", "confirmed")])
def test_a_failed_later_stage_leaves_the_earlier_findings(gates, stage, status):
    gates.says[stage] = "No."
    assert summary(gates.review(status=1), "status", "line") == [(status, 3)]


def test_a_quota_error_stops_every_stage_without_a_retry(gates):
    gates.says.update(swe=Failure(429, "You exceeded your current quota"), architect=gates.model.hang)
    assert len(gates.review(status=3)["failures"]) == 2
    assert gates.stages().count("swe") == 1


def test_a_large_diff_is_reviewed_whole_in_bundles(gates):
    for folder in range(6):
        gates.write(f"part{folder}/code.py", "".join(f"name_{folder}_{n} = {n}\n" for n in range(200)))

    def find_last_line(request):
        text = json.dumps(request["messages"])
        return findings(*(finding(path="", quote=f"name_{n}_199 = 199") for n in range(6) if f"+name_{n}_199" in text))

    gates.says.update(swe=find_last_line, chair=findings())
    report = gates.review(BUNDLE_BYTES=3000)
    assert summary(report, "id", "path", "line") == [(f"F{n + 1}", f"part{n}/code.py", 200) for n in range(6)]
    shown = gates.shown("architect")
    assert all(shown.count(f"+name_{folder}_{n} = ") == 1 for folder in range(6) for n in range(200))
    assert "one part of a larger change" in shown


@pytest.mark.slow
def test_a_5_mb_diff_is_refused_with_its_cost_and_works_once_allowed(gates):
    gates.write("big.py", "".join(f"name_{n} = '{'x' * 85}'\n" for n in range(50000)))
    done = gates.run("review")
    assert (done.returncode, gates.stages()) == (1, [])
    assert "model calls and about 2,5" in done.stderr and "OPENCODE_REVIEW_DIFF_MAX=" in done.stderr
    gates.says["swe"] = findings()
    assert not gates.review(DIFF_MAX=6000000)["degraded"]
    assert gates.shown("swe").count(": +name_") == 50000
