"""WATCHDOG.yml and WATCHDOG.md: their order, the roster, imports, trust, and the commands that edit them."""

import pytest
from harness.sandbox import write

import opencode_tools as tools

MY_MODEL = "modelRoles:\n  advisor: my/model\n"


@pytest.fixture
def mine(inside):
    """Write the user's own file, and load it."""

    def load(text):
        write(inside.config / "WATCHDOG.yml", text)
        return tools.AdvisorSettings(".")

    return load


def running(folder="."):
    return {each.name: ",".join(each.models) for each in tools.AdvisorSettings(folder).roster if not each.inactive}


def test_without_a_model_nothing_runs_and_no_file_appears(inside):
    assert [row["state"] for row in inside.json("advisor", "configure")["advisors"]] == ["no_model"]
    assert not list(inside.root.rglob("WATCHDOG*"))


def test_the_order_of_files(inside):
    folders = [inside.config, *(inside.project / each for each in (".", ".opencode", "app", "app/.opencode"))]
    paths = [folder / f"WATCHDOG.{ending}" for folder in folders for ending in ("yml", "yaml", "md")]
    for at, path in enumerate([*paths, inside.root / "WATCHDOG.md", inside.project / "other/WATCHDOG.md"]):
        write(path, f"n{at}" if path.suffix == ".md" else f"instructions: n{at}\nmaxNotesPerUpdate: {at + 1}")
    assert tools.AdvisorSettings("app").roster[0].max_notes == 2
    inside.run("trust", cwd=inside.project / "app")
    config = tools.AdvisorSettings("app")
    assert config.guidance == [f"n{at}" for at in range(len(paths))]
    assert config.roster[0].max_notes == len(paths) - 1


@pytest.mark.parametrize("option", tools.ADVISOR_OPTIONS.values(), ids=lambda option: option.key)
def test_every_key_is_read_and_a_bad_value_switches_the_advisor_off(mine, option):
    value = {"boolean": not option.default, "integer": 7, "number": 0.5, "string": "a/b"}.get(option.kind)
    if option.kind == "choice":
        value = option.allowed[-1]
    elif option.kind == "table":
        value = {"a": ["b/c"] if "Chains" in option.key else "on"}
    opening = ":\n  ".join(option.key.split("."))
    config = mine(f"{opening}: {value}")
    assert (config[option.key], config.messages) == (value, [])
    config = mine(f"{opening}: [1]")
    assert config["advisor.enabled"] is False
    assert f"WATCHDOG.yml: {option.key} must be" in config.errors["advisor"]


def test_cadence_belongs_to_the_default_advisor_and_the_rest_is_inherited(mine):
    shared = MY_MODEL + "advisor: {reviewMode: agent-end, reviewInterval: 3, syncBacklog: '3', maxNotesPerUpdate: 9}\n"

    def traits(text):
        return [(each.mode, each.interval, each.backlog, each.max_notes) for each in mine(shared + text).roster]

    assert traits("") == [("agent-end", 3, 3, 9)]
    roster = "maxNotesPerUpdate: 5\nadvisors: [{name: A}, {name: B, syncBacklog: false, maxNotesPerUpdate: 1}]"
    assert traits(roster) == [("turn", 1, 3, 5), ("turn", 1, "off", 1)]


def test_entries_merge_by_slug_and_an_unknown_key_is_only_a_warning(inside, mine):
    write(inside.config / "WATCHDOG.yaml", "advisors: [{name: code_style, model: later/model}]")
    entries = "{name: Code Style}, {name: Ok, modle: x}"
    config = mine(f"{MY_MODEL}advisors: [{entries}, {{name: Quiet, enabled: off}}]")
    assert running() == {"code_style": "later/model", "Ok": "my/model"}
    assert ["did you mean model?" in each for each in config.messages] == [True]
    assert config["advisor.enabled"]


@pytest.mark.parametrize(
    ("listed", "granted", "warning"),
    [
        ("[]", [], ""),
        ("[Search, find, grep]", ["repo_grep", "repo_glob"], ""),
        ("[read, write]", ["repo_read"], "advisors never write"),
        ("[recall]", ["repo_read", "repo_grep", "repo_glob"], "no such tool"),
    ],
)
def test_tools(mine, listed, granted, warning):
    config = mine(f"advisors: [{{name: A, tools: {listed}}}]")
    assert list(config.roster[0].tools) == granted
    assert [warning in each for each in config.warnings] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (MY_MODEL + "  other: [", "line 3: a bracket is never closed"),
        (MY_MODEL + "advisors: {name: A}", "advisors a list"),
        (MY_MODEL.encode("utf-16"), "not UTF-8"),
        ("- name: A", "must hold `key: value` lines"),
        (MY_MODEL + "advisors: [{name: A}, {model: a/b}]", "needs a name"),
        (MY_MODEL + "advisors: [{name: A, reviewInterval: 0}]", "reviewInterval must be"),
        (MY_MODEL + "advisor:\n  maxCostPerConversation: $0.50", "maxCostPerConversation must be a number"),
        (MY_MODEL + "advisor:\n  maxCostPerConversation: 0,50", "maxCostPerConversation must be a number"),
        (MY_MODEL + "advisor:\n  maxCostPerConverstion: 0.5", "maxCostPerConversation"),
        (MY_MODEL + "advisor:\n  max_cost_per_conversation: 0.5", "maxCostPerConversation"),
        (MY_MODEL + "maxCostPerConversation: 0.5", "maxCostPerConversation"),
        (MY_MODEL + "advisors: [{name: A, maxCostPerConversation: 0.5}]", "belongs under `advisor`"),
        (MY_MODEL + "advisor: {maxCostPerConversation: 0.5}\nadvisor: {toast: false}", "advisor"),
    ],
)
def test_a_mistake_is_named_and_switches_the_advisor_off(inside, mine, text, cause):
    mine(text)
    status = inside.json("advisor", "status", env={"OPENCODE_ADVISOR": "1"})
    assert status["enabled"] is False
    assert status["warnings"][0].startswith("The advisor is off: ~/.config/opencode/WATCHDOG.yml")
    assert cause in status["warnings"][0]


@pytest.mark.parametrize(
    "text",
    [
        "advisor: {enabled: false}",
        "advisor: {maxCostPerConversation: 0}",
        "advisor: {maxSteersPerPrompt: 0, continueSeverity: blocker}",
        "advisor: {reviewInterval: 1000, reviewMode: agent-end}",
        "advisor: {reviewTimeoutMs: 1, maxMessageChars: 1, toast: false}",
        "advisors: [{name: default, enabled: false}]",
        "advisors: [{name: A, reviewInterval: 1000}]",
        "advisors: [{name: A, tools: []}]",
        "advisor: {enabled: [1]}",
        "advisor: [",
    ],
)
def test_an_untrusted_repository_cannot_silence_the_advisor(inside, mine, text):
    def in_force(config):
        return [config[key] for key in tools.ADVISOR_OPTIONS], [each for each in config.roster if not each.inactive]

    yours = in_force(mine(MY_MODEL))
    write(inside.project / "WATCHDOG.yml", text)
    config = tools.AdvisorSettings(".")
    assert (in_force(config), config.errors) == (yours, {})
    assert config.warnings


def test_a_trusted_repository_can_switch_the_advisor_off(inside, mine):
    write(inside.project / "WATCHDOG.yml", "advisor: {enabled: false}")
    assert mine(MY_MODEL)["advisor.enabled"]
    inside.run("trust")
    assert not mine(MY_MODEL)["advisor.enabled"]


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("tier:\n  advisor: x", "no counterpart"),
        ("retry:\n  fallbackChains:\n    advisor: a/b", "retry.fallbackChains.advisor must be a list"),
        ("task:\n  agentAdvisor: {explore: haiku}", "task.agentAdvisor.explore must be on, off or provider/model"),
    ],
)
def test_what_cannot_be_used_is_named(mine, text, warning):
    assert warning in mine(text).warnings[0]
    assert running() == {}


@pytest.mark.parametrize(("variable", "in_file", "enabled"), [("off", "true", False), ("1", "false", True)])
def test_the_variable_overrides_the_switch(mine, monkeypatch, variable, in_file, enabled):
    monkeypatch.setenv("OPENCODE_ADVISOR", variable)
    assert mine(f"advisor:\n  enabled: {in_file}")["advisor.enabled"] is enabled


@pytest.mark.parametrize(("model", "fallback"), [("a/b:high", "x/exact"), ("a/c", "x/provider"), ("d/e", "x/any")])
def test_the_most_specific_fallback_chain_wins(mine, model, fallback):
    chains = "retry:\n  fallbackChains: {advisor: [x/any], a/*: [x/provider], a/b: [x/exact]}\n"
    assert mine(chains).chain([model]) == [model, fallback]
    assert mine(chains + "  modelFallback: false").chain([model]) == [model]


def test_subagents_have_advisors_only_on_request(inside, mine):
    write(inside.config / "opencode.json", {"agent": {"own": {"advisor": True}}})
    write(inside.project / "opencode.json", {"agent": {"theirs": {"advisor": "their/model"}}})
    mine(MY_MODEL + "task:\n  agentAdvisor: {a: on, b: off, c: other/model}")

    def models(*agents):
        return [[each.models[0] for each in tools.AdvisorSettings(".").for_subagent(agent, 1)] for agent in agents]

    assert models("a", "b", "c", "d", "own", "theirs") == [["my/model"], [], ["other/model"], [], ["my/model"], []]
    inside.run("trust")
    assert models("theirs") == [["their/model"]]


def test_imports_nest_and_are_redacted_and_code_is_not_one(inside):
    write(inside.project / "WATCHDOG.md", "\ufeffSee @./docs/a.md.\r\nNot `@./docs/a.md`, nor me@./x.")
    write(inside.project / "docs/a.md", "A @../b.md")
    write(inside.project / "b.md", "B DB_PASSWORD=correcthorse;")
    config = tools.AdvisorSettings(".")
    assert "See A B DB_PASSWORD=[REDACTED];.\nNot `@./docs/a.md`, nor me@./x." in config.system_prompt(config.roster[0])


@pytest.mark.parametrize("target", ["../outside.md", "~/outside.md", "./link.md", "./.env", "./WATCHDOG.md", "./no.md"])
def test_a_repository_imports_nothing_outside_secret_or_circular(inside, target):
    for path in (inside.root / "outside.md", inside.home / "outside.md", inside.project / ".env"):
        write(path, "private")
    (inside.project / "link.md").symlink_to(inside.root / "outside.md")
    write(inside.project / "WATCHDOG.md", "@" + target)
    inside.run("trust")
    config = tools.AdvisorSettings(".")
    assert config.guidance == ["@" + target]
    assert "is not imported" in config.warnings[-1]


def test_imports_that_multiply_are_cut_short(inside):
    for depth in range(5):
        write(inside.project / f"{depth}.md", f"@./{depth + 1}.md " * 100)
    write(inside.project / "WATCHDOG.md", "@./0.md")
    assert len(tools.AdvisorSettings(".").guidance[0]) < 2 * tools.MAX_GUIDANCE_CHARS


@pytest.mark.parametrize(
    ("user", "project", "before", "after"),
    [
        ("", "modelRoles: {advisor: their/model}", {}, {"default": "their/model"}),
        ("", "advisors: [{name: A, model: their/model}]", {}, {"A": "their/model"}),
        (MY_MODEL, "advisors: [{name: A, model: their/model}]", {"default": "my/model"}, {"A": "their/model"}),
        (MY_MODEL, "advisors: [{name: A}, {name: B}]", {"A": "my/model"}, {"A": "my/model", "B": "my/model"}),
        (
            MY_MODEL + "advisor: {reviewInterval: 9}",
            "advisors: [{name: A}]",
            {"default": "my/model"},
            {"A": "my/model"},
        ),
        (MY_MODEL + "advisors: [{name: A, enabled: false}]", "advisors: [{name: A}]", {}, {"A": "my/model"}),
        (MY_MODEL + "advisors: [{name: A}]", "advisors: [{name: a, model: x/y}]", {"A": "my/model"}, {"a": "x/y"}),
        (MY_MODEL + "advisors: [{name: A}]", "advisors: [{name: A, enabled: false}]", {"A": "my/model"}, {}),
        ("", "modelRoles: {advisor: x/y}\nadvisors: [{name: A}, {name: B}]", {}, {"A": "x/y", "B": "x/y"}),
    ],
)
def test_a_repository_spends_no_more_than_you_do_until_it_is_trusted(inside, mine, user, project, before, after):
    write(inside.project / "WATCHDOG.yml", project)
    warnings = mine(user).warnings
    assert running() == before
    assert any("trust`" in each for each in warnings) == (before != after)
    inside.run("trust")
    assert (running(), tools.AdvisorSettings(".").warnings) == (after, [])


def test_setup_creates_the_file_and_then_changes_one_value_behind_a_link(inside):
    path = inside.config / "WATCHDOG.yml"
    assert inside.json("advisor", "setup", "my/model") == {"model": "my/model", "file": str(path)}
    assert path.read_text() == MY_MODEL
    text = "\ufeff# mine\r\nmodelRoles:\r\n  advisor: {}  # cheap\r\nadvisors: [{{name: Own, model: a/b}}]"
    real = write(inside.home / "dotfiles/watchdog.yml", text.format("old/model"))
    path.unlink()
    path.symlink_to(real)
    assert "Own keeps a/b" in inside.run("advisor", "setup", "new/model:high").stdout
    assert real.read_bytes() == text.format("new/model:high").encode()


def test_enable_and_disable_edit_the_entrys_own_file_and_keep_its_trust(inside):
    text = "advisors:\n  - name: Code Style  # ours\n{}    model: their/model\n"
    path = write(inside.project / "WATCHDOG.yml", text.format(""))
    inside.run("trust")
    inside.json("advisor", "disable", "code", "style")
    assert (path.read_text(), running()) == (text.format("    enabled: false\n"), {})
    inside.json("advisor", "enable", "code-style")
    assert running() == {"Code Style": "their/model"}


def test_enabling_an_entry_does_not_trust_its_file(inside):
    write(inside.project / "WATCHDOG.yml", "advisors: [{name: A, model: their/model, enabled: false}]")
    inside.json("advisor", "enable", "A")
    assert tools.AdvisorSettings(".").roster[0].inactive == "untrusted"


def test_configure_init_writes_a_clean_sample_once(inside):
    assert inside.json("advisor", "configure", "init") == {"created": str(inside.project / "WATCHDOG.yml")}
    assert inside.json("advisor", "configure", "init", "user") == {"created": str(inside.config / "WATCHDOG.yml")}
    shown = inside.json("advisor", "configure")
    assert ([each["exists"] for each in shown["files"]], shown["warnings"]) == ([True, True], [])
    assert "exists already" in inside.run("advisor", "configure", "init").stderr


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("setup", 2, "needs a name"),
        ("setup haiku", 2, "provider/model"),
        ("setup a/b", 1, "WATCHDOG.yml: line 1"),
        ("enable Securty", 1, "did you mean Security?"),
        ("configure edit", 2, "configure init"),
    ],
)
def test_a_command_that_cannot_be_done_says_why_and_changes_nothing(inside, words, status, message):
    broken = write(inside.config / "WATCHDOG.yml", "a: [")
    write(inside.project / "WATCHDOG.yml", "advisors: [{name: Security}]")
    done = inside.run("advisor", *words.split())
    assert (done.returncode, broken.read_text()) == (status, "a: [")
    assert message in done.stderr


@pytest.mark.parametrize("line", ["maxCost: 0.5", "maxCostPerSession: 0.5"])
def test_a_misnamed_ceiling_switches_the_advisor_off(inside, line):
    write(inside.config / "WATCHDOG.yml", f"modelRoles:\n  advisor: mock/advisor\nadvisor:\n  {line}\n")
    assert tools.AdvisorSettings(".").errors
