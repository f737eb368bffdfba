"""What the audit learns from the model's approvals, which it counts apart from the person's answers."""

import pytest
from harness.answers import distinct_runs, entry, log
from harness.sandbox import write


@pytest.fixture(autouse=True)
def asking(inside):
    write(inside.project / "opencode.json", {"permission": {"bash": "ask"}})


def approve(sandbox, entries, basis="model", project=None):
    log(sandbox, entries, by="reviewer", project=project, basis=basis)


def rules(suggestions):
    return [(each["pattern"], each["saves"]) for each in suggestions]


def test_each_has_its_own_suggestions_and_totals(inside, audit):
    log(inside, distinct_runs(4, "go vet"))
    approve(inside, distinct_runs(6))
    report = audit()
    assert (rules(report["suggestions"]), rules(report["modelSuggestions"])) == ([("go vet *", 4)], [("go test *", 6)])
    names = ("entriesScanned", "promptsSaved", "modelApprovals", "modelReviewsSaved")
    assert [report["totals"][name] for name in names] == [4, 4, 6, 6]
    assert "6 of the model's 6 reviews" in inside.run("audit").stdout
    assert [row["basis"] for row in inside.json("audit", "log")] == [None] * 4 + ["model"] * 6


def test_too_few_of_each_do_not_add_up_to_a_rule(inside, audit):
    log(inside, distinct_runs(2))
    approve(inside, distinct_runs(4)[2:])
    report = audit()
    assert (report["suggestions"], report["modelSuggestions"]) == ([], [])


def test_a_rule_that_the_persons_answers_give_is_not_suggested_twice(inside, audit):
    log(inside, distinct_runs(3))
    approve(inside, distinct_runs(5))
    report = audit()
    assert (rules(report["suggestions"]), report["modelSuggestions"]) == ([("go test *", 3)], [])


def test_the_model_never_outvotes_a_rejection_or_earns_a_dangerous_rule(inside, audit):
    log(inside, [entry("go test ./pkg0", response="reject")])
    approve(inside, distinct_runs(9) + distinct_runs(9, "rm -rf") + distinct_runs(9, "git push"))
    assert audit()["modelSuggestions"] == []


def test_only_the_models_approvals_in_this_project_and_period_count(inside, audit):
    approve(inside, distinct_runs(), basis="routine")
    approve(inside, distinct_runs(), project=inside.new_project("other"))
    assert audit()["totals"]["modelApprovals"] == 0
    approve(inside, distinct_runs())
    assert [audit("--since", day)["totals"]["modelApprovals"] for day in ("2026-02-01", "2026-04-01")] == [5, 0]


@pytest.mark.parametrize("command", ["git commit", "git add", "git switch", "git fetch", "npm install", "make"])
def test_what_the_model_judged_by_the_facts_earns_no_rule(inside, audit, command):
    approve(inside, distinct_runs(4, command) * 4)
    assert audit()["modelSuggestions"] == []


@pytest.mark.parametrize("command", ["git commit", "git add", "mkdir"])
def test_a_command_that_writes_gets_no_wildcard_from_the_person_either(inside, audit, command):
    log(inside, [*distinct_runs(5, command), entry(f"{command} *", response="always")])
    report = audit()
    assert report["suggestions"] == [] and "suggestedChange" not in report["loosening"][0]


def test_the_patch_has_the_models_rules_only_when_asked(inside):
    log(inside, distinct_runs(4, "go vet"))
    approve(inside, distinct_runs(6))
    done = inside.run("audit", "--patch")
    assert "go vet *" in done.stdout and "go test" not in done.stdout and "--with-model" in done.stderr
    assert "go test *" in inside.run("audit", "--patch", "--with-model").stdout
