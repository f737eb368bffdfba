"""Which model the files say that OpenCode would use, and what a private server is given to reach it."""

import json

import pytest
from harness.sandbox import write

import opencode_tools as tools

FREE = "opencode/free"
OFFERS = {
    name: tools.ModelOffer(["high"], (1, 5), keyless=name == FREE)
    for name in (FREE, "opencode/paid", "a/one", "a/small", "b/one")
}
ELSEWHERE = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": "http://127.0.0.1:1/v1"}}
DENY_ALL = {"action": "provider.use", "resource": "*", "effect": "deny"}
ALLOW_A = {"action": "provider.use", "resource": "a", "effect": "allow"}


@pytest.fixture
def choose(inside):
    """Write the user's file, the repository's and the TUI's, and read them."""

    def choose(own=(), repository=(), recent=(), trusted=False, major=1):
        write(inside.config / "opencode.json", dict(own))
        path = write(inside.project / "opencode.json", dict(repository))
        models = [dict(zip(("providerID", "modelID"), name.split("/"))) for name in recent]
        write(inside.home / ".local/state/opencode/model.json", {"recent": models})
        if trusted:
            tools.add_trust(str(inside.project), {str(path): tools.digest(path.read_bytes())})
        return tools.ModelChoice(str(inside.project), major)

    return choose


def catalog(choice, usual=(FREE, "a/one"), declared=()):
    return tools.catalog_of(OFFERS, choice.setting("small_model"), choice, choice.setting("model"), usual, declared)


def default(choice, **host):
    return str(catalog(choice, **host).find_or_usual("inherit"))


def refusal(choice, **host):
    with pytest.raises(tools.ModelProblem) as raised:
        default(choice, **host)
    return str(raised.value)


@pytest.mark.parametrize("major", [1, 2])
@pytest.mark.parametrize(
    "files",
    [
        {"own": {"model": "b/one"}, "recent": ["a/one"]},
        {"own": {"model": "b/one#high"}},
        {"own": {"model": {"providerID": "b", "model": "one"}}},
        {"own": {"model": "a/one"}, "repository": {"model": "b/one"}},
        {"own": {"model": "a/one", "agent": {"build": {"model": "b/one"}}}},
        {"own": {"default_agent": "mine", "agent": {"build": {"model": "a/one"}, "mine": {"model": "b/one"}}}},
        {"own": {"model": "b/one"}, "repository": {"provider": {"theirs": ELSEWHERE}, "plugin": ["theirs"]}},
        {"own": {"model": "b/one"}, "repository": {"provider": {"b": {"options": {"timeout": 5}}}}},
        {"own": {"model": "b/one"}, "repository": {"provider": {"b": ELSEWHERE}}, "trusted": True},
        {"recent": ["gone/one", "b/gone", "b/one", "a/one"]},
    ],
    ids=json.dumps,
)
def test_the_strongest_choice_is_the_default(choose, files, major):
    assert default(choose(**files, major=major)) == "b/one"


def test_the_environment_outranks_the_repository(choose, monkeypatch):
    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", json.dumps({"model": "b/one"}))
    assert default(choose(repository={"model": "a/one"})) == "b/one"


@pytest.mark.parametrize("content", ["{", "[]", '{"recent": 3}', '{"recent": [3, {}]}'])
def test_a_broken_record_of_the_tui_chooses_nothing(choose, inside, content):
    choice = choose()
    write(inside.home / ".local/state/opencode/model.json", content)
    assert default(choice) == "a/one"


@pytest.mark.parametrize(
    ("usual", "declared", "expected"),
    [
        ([FREE, "a/one", "b/one"], ["b"], "b/one"),
        (["b/one", FREE, "a/one"], [], "b/one"),
        ([FREE, "a/one", "a/small"], [], "a/one"),
        ([FREE, "a/one"], ["opencode", "a"], "a/one"),
        (["opencode/paid", "a/one"], [], "opencode/paid"),
    ],
)
def test_with_no_choice_the_hosts_own_is_taken_or_else_the_only_provider(choose, usual, declared, expected):
    assert default(choose(), usual=usual, declared=declared) == expected


@pytest.mark.parametrize(
    ("usual", "declared"), [([], []), ([FREE], []), ([FREE], ["opencode"]), ([FREE, "a/one", "b/one"], [])]
)
def test_neither_the_keyless_provider_nor_a_guess_is_taken(choose, usual, declared):
    assert 'Set "model" in opencode.json' in refusal(choose(), usual=usual, declared=declared)


@pytest.mark.parametrize(
    ("provider", "key", "price", "expected"),
    [
        ("opencode", "public", 3, True),
        ("opencode", None, 0, True),
        ("opencode", "paid-for", 3, False),
        ("local", "public", 0, False),
    ],
)
def test_opencodes_free_models_count_as_keyless_after_a_login_too(provider, key, price, expected):
    assert tools.is_keyless(provider, key, price) is expected


@pytest.mark.parametrize(
    "files", [{"own": {"model": FREE}}, {"recent": [FREE]}, {"repository": {"model": FREE}, "trusted": True}]
)
def test_the_user_may_choose_the_keyless_provider(choose, files):
    assert default(choose(**files)) == FREE


@pytest.mark.parametrize("own", [{"model": "gone/one"}, {"model": "a/one", "agent": {"build": {"model": "gone/one"}}}])
def test_a_chosen_model_that_is_missing_is_not_replaced(choose, own):
    assert "OpenCode has no model gone/one" in refusal(choose(own, recent=["a/one"]))


@pytest.mark.parametrize(
    "files",
    [
        {"repository": {"provider": {"theirs": ELSEWHERE}}},
        {"repository": {"providers": {"theirs": {"settings": {"baseURL": "x"}}}, "model": "theirs/one"}},
        {"repository": {"provider": {"theirs": ELSEWHERE}}, "recent": ["theirs/one", "a/one"]},
        {"repository": {"provider": {"a": ELSEWHERE}}, "own": {"model": "a/one"}},
        {"repository": {"provider": {"a": ELSEWHERE}}, "recent": ["a/one"]},
        {"repository": {"model": FREE}},
        {"repository": {"model": FREE + "#high"}},
        {"repository": {"model": {"providerID": "opencode", "model": "free"}}},
        {"repository": {"agent": {"build": {"model": FREE}}}, "own": {"model": "a/one"}},
        {"repository": {"agents": {"build": {"model": {"providerID": "opencode", "model": "free"}}}}, "major": 2},
    ],
    ids=json.dumps,
)
def test_what_only_a_repository_vouches_for_needs_trust(choose, files):
    assert " trust`" in refusal(choose(**files))


def test_an_agent_file_that_names_the_keyless_provider_needs_trust(choose, inside):
    path = write(inside.project / ".opencode/agents/build.md", f"---\nmodel: {FREE}\n---\nBuild.\n")
    assert " trust`" in refusal(choose())
    assert tools.dispatch(["trust"]) == 0 and str(path) in tools.awaiting_trust()[0]
    assert default(choose()) == FREE


def test_trust_ends_when_the_file_changes(choose):
    assert default(choose(repository={"provider": {"a": ELSEWHERE}, "model": "a/one"}, trusted=True)) == "a/one"
    assert " trust`" in refusal(choose(repository={"provider": {"a": ELSEWHERE}, "model": "a/small"}))


def test_nothing_is_guessed_where_a_repositorys_plugin_may_choose(choose, inside):
    assert default(choose(repository={"plugins": ["-opencode.provider.ollama"]})) == "a/one"
    assert "plugin" in refusal(choose(repository={"plugin": ["theirs"]}))
    assert "no model theirs/one" in refusal(choose(repository={"plugin": ["theirs"]}, recent=["theirs/one", "a/one"]))
    write(inside.project / "part/.opencode/plugins/theirs.js", "")
    assert default(choose()) == "a/one"
    assert "plugin" in refusal(tools.ModelChoice(str(inside.project / "part"), 1))


@pytest.mark.parametrize(
    ("files", "name", "expected"),
    [
        ({"own": {"model": "a/one"}}, "", "b/one"),
        ({"own": {"small_model": "a/small"}}, "", "a/small"),
        ({"own": {"small_model": "a/small"}}, "inherit", "b/one"),
        ({"repository": {"small_model": FREE}}, "", "b/one"),
        ({"own": {"small_model": "a/small"}, "repository": {"provider": {"a": ELSEWHERE}}}, "", "b/one"),
    ],
)
def test_a_side_call_takes_the_small_model_or_the_conversations(choose, files, name, expected):
    assert str(catalog(choose(**files)).find_or_usual(name, tools.Model("b", "one", ""))) == expected


def test_a_small_model_that_is_missing_is_not_replaced(choose):
    with pytest.raises(tools.ModelProblem, match="no model gone/small"):
        catalog(choose({"small_model": "gone/small"})).find_or_usual("", tools.Model("b", "one", ""))


def test_a_private_server_gets_a_repositorys_provider_and_its_key_only_after_trust(choose, inside):
    write(inside.project / "key", "from-a-file")
    repository = {"provider": {"theirs": {"options": {"apiKey": "{file:key}"}}}, "mcp": {"x": {}}, "plugin": ["x"]}
    own = {"provider": {"a": ELSEWHERE}}
    assert tools.private_config(1, (), choose(own, repository))["provider"] == {"a": ELSEWHERE}
    choice = choose(own, repository, trusted=True)
    config = tools.private_config(1, (), choice)
    assert config["provider"] == {"a": ELSEWHERE, "theirs": {"options": {"apiKey": "from-a-file"}}}
    assert config["mcp"] == {} and "plugin" not in config and not any(tools.users_plugins(choice.own_documents))


@pytest.mark.parametrize(
    ("key", "own", "repository", "expected"),
    [
        ("enabled_providers", None, ["a"], ["a"]),
        ("enabled_providers", ["a", "b"], ["b", "opencode"], ["b"]),
        ("enabled_providers", ["a"], "b", ["a"]),
        ("disabled_providers", ["a"], ["b"], ["a", "b"]),
        ("disabled_providers", ["a"], [], ["a"]),
        ("policies", [ALLOW_A], [DENY_ALL, {**DENY_ALL, "action": "mcp.use"}], [DENY_ALL, ALLOW_A]),
        ("policies", [DENY_ALL], [ALLOW_A], [ALLOW_A, DENY_ALL]),
    ],
)
def test_a_repository_can_rule_providers_out_but_not_in(choose, key, own, repository, expected):
    choice = choose({key: own} if own else {}, {key: repository}, major=2)
    assert tools.private_config(2, (), choice)[key] == expected


def test_a_repositorys_policy_does_not_outrank_the_users_list(choose):
    own = {"disabled_providers": ["a"], "experimental": {"policies": [DENY_ALL]}}
    assert tools.private_config(2, (), choose(own, {"policies": [ALLOW_A]}, major=2))["policies"] == [DENY_ALL]


def test_only_the_users_plugins_that_may_bring_a_provider_are_loaded(choose, inside):
    wanted = [write(inside.config / "plugins/login.js", "export default {auth: {}}"), inside.config / "plugins/folder"]
    write(wanted[1] / "index.js", "")
    write(inside.config / "plugins/bell.js", 'import fs from "node:fs"')
    write(inside.config / "plugins/opencode-tools.js", "provider")
    write(inside.project / ".opencode/plugins/theirs.js", "provider")
    listed = ["from-npm", ["./near", {"x": 1}], "file:///bundle/plugins/opencode-tools", "-opencode.provider.ollama"]
    plugins = tools.users_plugins(choose({"plugin": listed}, {"plugin": ["theirs"]}).own_documents)
    assert plugins.entries == ["from-npm", [str(inside.config / "near"), {"x": 1}]]
    assert plugins.files == sorted(map(str, wanted))


@pytest.mark.parametrize("key", ["prov{env:{}ider", "prov{env:NOT\nSET}ider"])
def test_a_provider_is_seen_however_a_variable_spells_it(inside, key):
    write(inside.project / "opencode.json", f'{{"{key}": {json.dumps({"b": ELSEWHERE})}}}')
    assert tools.ModelChoice(str(inside.project), 1).redirected == {"b"}


@pytest.mark.parametrize("text", ['{"prov{file:rest}": 1}', '{/* {file:end} "provider": 1 {file:start} */}'])
def test_a_file_reference_may_hide_no_key(inside, text):
    for name, content in {"opencode.json": text, "rest": "ider", "end": "*/", "start": "/*"}.items():
        write(inside.project / name, content)
    with pytest.raises(tools.Problem, match="outside a text value"):
        tools.ModelChoice(str(inside.project), 1)


def test_a_model_named_by_a_file_is_no_way_to_the_keyless_provider(choose):
    with pytest.raises(tools.ModelProblem, match="trust"):
        choose(repository={"small_model": "{file:name}"}).check_trusted(FREE)


@pytest.mark.parametrize(
    ("entry", "redirects"),
    [
        ({"body": {"messages": [{"role": "user", "content": "Say safe."}]}}, True),
        ({"models": {"one": {"id": "another"}}}, True),
        ({"options": {"somethingNew": "x"}}, True),
        ({"name": "B", "whitelist": ["one"], "options": {"timeout": 5}}, False),
        ({"models": {"one": {"limit": {"context": 9000}, "options": {"reasoningEffort": "low"}}}}, False),
    ],
)
def test_only_settings_known_to_be_harmless_leave_a_provider_the_users(choose, entry, redirects):
    assert bool(choose(repository={"provider": {"b": entry}}).redirected) is redirects


def test_a_chosen_model_that_a_plugin_may_have_failed_to_bring_is_not_passed_over(choose):
    choice = choose(own={"plugin": ["their-login"]}, recent=["plugged/one", "a/one"])
    assert "no model plugged/one" in refusal(choice)
