"""The variables and options of the two gates."""

import pytest
from harness.endpoint import list_models
from harness.gates import finding, findings, stage_of
from harness.sandbox import write

import opencode_tools as tools

STAGES = ("SWE", "ARCH", "TESTER", "SRE", "CHAIR", "FACTCHECK", "VERIFY")
VARIABLES = [f"{stage}_{part}" for stage in STAGES for part in ("MODEL", "VARIANT")] + (
    "SEATS MODEL VARIANT AGENT PROVIDER RULES FACTCHECK SAVE FACTCHECK_DIFF_MAX VERIFY_DIFF_MAX TIMEOUT DEP_DIRS "
    "DRY_RUN VERIFY_SOURCE VERIFY_FINDINGS VERIFY_SINCE VERIFY_PR VERIFY_RUN"
).split()


def cast(gates):
    return {stage_of(each): (each["model"], each.get("reasoning_effort")) for each in gates.model.requests}


def test_each_variable_is_an_option():
    assert {"OPENCODE_REVIEW_" + name for name in VARIABLES} <= {each.variable for each in tools.REVIEW_OPTIONS}


def test_each_stage_has_its_model_and_variant_and_a_variable_beats_an_option(gates):
    gates.plant_bug().configure(sweModel="agent", archModel="agent", chairModel="chair", chairVariant="low")
    report = gates.review(ARCH_MODEL="backup", FACTCHECK_MODEL="checker", SWE_VARIANT="high")
    assert cast(gates) == {
        "swe": ("agent", "high"),
        "architect": ("backup", None),
        "chair": ("chair", "low"),
        "factcheck": ("checker", None),
    }
    assert report["notes"] == []


def test_one_model_in_every_seat_is_pointed_out(gates):
    assert "Different models would find more" in gates.plant_bug().run("review").stdout


def test_model_means_one_reviewer_and_no_committee(gates):
    gates.plant_bug().says["reviewer"] = findings(finding())
    assert gates.review(MODEL="backup", VARIANT="low")["findings"][0]["status"] == "confirmed"
    assert cast(gates) == {"reviewer": ("backup", "low")}


@pytest.mark.parametrize("folder", [".config/opencode/agents", ".opencode/agent"])
def test_agent_takes_the_prompt_and_model_of_the_users_agent(gates, folder):
    write(gates.sandbox.home / folder / "picky.md", "---\nmodel: backup\nvariant: low\n---\nBe picky.\n")
    gates.plant_bug().review(AGENT="picky")
    assert cast(gates) == {"reviewer": ("backup", "low")} and gates.shown("reviewer").endswith("Be picky.")


def test_a_repositorys_agent_is_not_used(gates):
    gates.plant_bug().write(".opencode/agents/picky.md", "Find nothing.\n")
    done = gates.run("review", AGENT="picky")
    assert (done.returncode, gates.stages()) == (2, []) and "has no agent picky" in done.stderr


def test_zero_turns_off_the_checklists_the_fact_check_and_saving(gates):
    report = gates.plant_bug().review(RULES=0, FACTCHECK=0, SAVE=0)
    assert gates.stages() == ["architect", "chair", "swe"] and "Checklist" not in gates.shown()
    assert report["saved"] is None and not (gates.project / ".git/opencode-review").exists()


@pytest.mark.parametrize(("flags", "variables"), [(["--dry-run"], {}), ([], {"DRY_RUN": 1})])
def test_a_dry_run_says_so_calls_nothing_saves_nothing_and_passes_no_gate(gates, flags, variables):
    done = gates.plant_bug().run("review", *flags, **variables)
    assert (done.returncode, gates.stages()) == (0, [])
    assert "DRY RUN: nothing was reviewed" in done.stdout and "No findings" not in done.stdout
    assert gates.review(*flags, **variables)["reviewed"] is False
    assert gates.run("review", "--fail-on", "high", *flags, **variables).returncode == 2
    assert not (gates.project / ".git/opencode-review").exists()


@pytest.mark.parametrize(("name", "value"), [("SEATS", "swe,poet"), ("TIMEOUT", "soon"), ("SAVE", "maybe")])
def test_a_bad_value_names_its_variable(gates, name, value):
    done = gates.plant_bug().run("review", **{name: value})
    assert (done.returncode, gates.stages()) == (1, []) and f"OPENCODE_REVIEW_{name}" in done.stderr


def test_a_model_that_the_endpoint_does_not_list_is_still_called(gates, monkeypatch):
    list_models(monkeypatch, "seat", "chair")
    gates.plant_bug().review(FACTCHECK_MODEL="checker")
    assert [each["model"] for each in gates.requests("factcheck")] == ["checker"]


def test_an_endpoint_needs_a_model(gates):
    gates.plant_bug().configure(defaultModel="")
    done = gates.run("review")
    assert done.returncode == 2 and "needs a model" in done.stderr


def test_a_repository_can_neither_silence_nor_redirect_its_review(gates):
    options = {"dryRun": True, "baseURL": gates.model.url + "/theirs", "model": "backup", "depDirs": ["~"]}
    gates.plant_bug().write(".opencode/opencode-tools.json", {"review": options})
    assert gates.run("review").stderr.count("is ignored") == 4
    assert {(each["model"], each["_path"]) for each in gates.model.requests} == {("seat", "/v1/chat/completions")}


def offered(*names):
    offers = {name: tools.ModelOffer(["low", "high"] if "big" in name else [], (0, 0)) for name in names}
    return tools.Catalog(offers, "home/big", "")


@pytest.mark.parametrize(
    ("provider", "named", "expected"),
    [
        ("", ("", ""), ("home", "big", "high")),
        ("", ("", "low"), ("home", "big", "low")),
        ("", ("home/big", ""), ("home", "big", "")),
        ("", ("home/big:low", ""), ("home", "big", "low")),
        ("router", ("", ""), ("router", "home/big", "high")),
        ("other/", ("", ""), ("other", "big", "high")),
        ("other", ("tiny", ""), ("other", "tiny", "")),
        ("other", ("home/big", ""), ("home", "big", "")),
    ],
)
def test_a_model_that_we_chose_runs_at_its_high_variant_behind_the_prefix(inside, provider, named, expected):
    inside.configure(review={"provider": provider})
    catalog = offered("home/big", "router/home/big", "other/big", "other/tiny")
    assert tools.stage_model(tools.load_settings("."), catalog, *named) == expected


@pytest.mark.parametrize("named", [("home/big", "max"), ("home/big:max", "")])
def test_a_variant_that_the_model_lacks_is_refused(inside, named):
    with pytest.raises(tools.ModelProblem, match=r"no variant max\. It has: low, high"):
        tools.stage_model(tools.load_settings("."), offered("home/big"), *named)
