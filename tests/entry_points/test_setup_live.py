"""The rules that `setup` adds, as each real OpenCode resolves them."""

from contextlib import closing

import pytest
from ask_rules import CONFIGURATIONS, decisions, wrong_changes
from harness import until
from harness.rules import plain_decision
from harness.sandbox import Sandbox, write
from harness.server import Server

import opencode_tools as tools

CHORES = {"title", "summary", "compaction"}  # OpenCode's hidden agents, whose denials any top-level rule overrides


def resolved(server, folder):
    server.directory = folder
    if server.major == 1:
        name, rules, fields, names = "name", "permission", ("permission", "pattern", "action"), {}
    else:
        name, rules, fields, names = "id", "permissions", ("action", "resource", "effect"), tools.NAMES_IN_2
    listed = until(lambda: server.pick(("GET", "/agent"), ("GET", "/api/agent")))
    agents = {each[name]: [[rule[field] for field in fields] for rule in each[rules]] for each in listed}
    return decisions(
        agents.keys() - CHORES, lambda agent, asked, text: plain_decision(agents[agent], names.get(asked, asked), text)
    )


@pytest.fixture
def sandbox(tmp_path, major):
    return Sandbox(tmp_path, major)


def test_opencode_asks_after_setup_and_no_agent_may_do_more_than_before(inside, major, model):
    sandbox = inside
    sandbox.configure_opencode(model)
    users_file = sandbox.config / "opencode.json"
    wrong, original = {}, users_file.read_text()
    with closing(Server(sandbox)) as server:
        untouched = resolved(server, sandbox.project)
        for name, config in CONFIGURATIONS[major].items():
            before, after = (sandbox.new_project(f"{name} {when}") for when in ("before", "after"))
            for folder in (before, after):
                write(folder / "opencode.json", config)
            draft = tools.AskRules(str(after), major, for_project=True)
            if draft.edits:
                write(draft.path, draft.text)
                changes = wrong_changes(resolved(server, before), resolved(server, after))
                wrong[name] = {key: change for key, change in changes.items() if key not in draft.refused}
    assert wrong and not any(wrong.values()), {name: each for name, each in wrong.items() if each}

    done = sandbox.run("setup", "--yes", "--level", "routine", "--model", "mock/judge")
    assert done.returncode == 0 and "the level here is routine, with mock/judge" in done.stdout, done
    with closing(Server(sandbox)) as server:
        now = resolved(server, sandbox.project)
    assert wrong_changes(untouched, now) == {}
    assert [now[agent, "edit", "src/a.py"] for agent in ("build", "plan", "explore")] == ["ask", "deny", "deny"]
    assert sandbox.run("uninstall", "--yes").returncode == 0
    assert (
        tools.parse_json_object(users_file.read_text()).keys() - {"$schema"} == tools.parse_json_object(original).keys()
    )


def test_here_makes_opencode_ask_beside_the_users_own_map_and_keeps_its_denial(inside, major, model):
    inside.configure_opencode(model, permission={"bash": {"git status *": "allow", "rm *": "deny"}})
    done = inside.run("setup", "--yes", "--here")
    assert done.returncode == 0 and "catch-all" not in done.stdout and "your denial" not in done.stdout, done
    with closing(Server(inside)) as server:
        now = resolved(server, inside.project)
    expected = ["ask", "deny", "allow" if major == 1 else "ask"]
    assert [now["build", "bash", text] for text in ("make", "rm -rf x", "git status")] == expected
    assert "git status" not in (inside.project / "opencode.json").read_text()
