"""Our reading of generated configurations, against the rules that each real binary derives from the same files."""

import json
import os
import random
import re
import urllib.error
from contextlib import closing

import pytest
from harness import until
from harness.model import shell
from harness.rules import plain_decision
from harness.sandbox import Sandbox, write
from harness.server import Server

import opencode_tools as tools

SEED = int(os.environ.get("RULES_SEED", "1"))  # set it to try other configurations
PROJECTS = 6
ACTIONS = ("allow", "ask", "deny")
AGENTS = ("build", "plan", "general", "explore", "helper", "team/scribe")
PATTERNS = {
    "bash": ("*", "git *", "git push *", "git st?tus", "*rm*", "{env:RUNNER} *", "~/bin/*", "ls // not a comment"),
    "edit": ("*", "src/*", "*.md", "src/**/*.py", "~/notes/*"),
    "read": ("*", "*.env", "~/notes/*", "$HOME/bin/*", "src\\*"),
    "external_directory": ("*", "~", "~/notes/*", "$HOME/*", "/srv/*"),
    "task": ("*", "general"),
    "tracker_*": ("*", "src/*"),
}
SHORTHAND_ONLY = ("webfetch", "question", "*", "write", "shell")
SWITCHES = ("bash", "write", "edit", "patch", "webfetch", "tracker_*", "task", "multiedit", "apply_patch")
PERMISSIONS = "bash edit read external_directory task tracker_list webfetch question grep todowrite doom_loop".split()
TEXTS = (
    "*|git|git status|git push origin|rm x|make all|ls // not a comment|~/bin/x|{home}/bin/x|{home}|{home}/notes/a.md|"
    "src/a.py|src/b/c.py|README.md|.env|a.env.local|.env.example|/srv/x|/etc/x|general|explore|7"
).split("|")
JSON_FILES = [
    f"{folder}{hidden}opencode.{suffix}"
    for folder in ("", "repo/", "repo/sub/")
    for hidden in ("", ".opencode/")
    for suffix in ("json", "jsonc")
]


class Generator(random.Random):
    def __init__(self, seed, major):
        super().__init__(seed)
        self.major = major

    def some(self, choices, most):
        return self.sample(list(choices), self.randint(1, min(most, len(choices))))

    def permission_map(self):
        rules = {}
        for name in self.some([*PATTERNS, *SHORTHAND_ONLY], 4):
            detailed = name in PATTERNS and self.random() < 0.7
            patterns = self.some(PATTERNS[name], 3) if detailed else ()
            rules[name] = {pattern: self.choice(ACTIONS) for pattern in patterns} or self.choice(ACTIONS)
        return rules if self.random() < 0.9 else self.choice(ACTIONS)

    def permission_list(self):
        return [
            {
                "action": self.choice([name, tools.NAMES_IN_2.get(name, name)]),
                "resource": self.choice(PATTERNS[name]),
                "effect": self.choice(ACTIONS),
            }
            for name in self.choices(list(PATTERNS), k=3)
        ]

    def old_block(self):
        block = {"permission": self.permission_map()} if self.random() < 0.8 else {}
        if self.random() < 0.35:
            block["tools"] = {name: self.random() < 0.5 for name in self.some(SWITCHES, 3)}
        return block

    def document(self):
        data = self.old_block()
        if self.random() < 0.5:
            data["agent"] = {name: self.old_block() for name in self.some(AGENTS, 2)}
        if self.random() < 0.15:
            data["mode"] = {self.choice(AGENTS): self.old_block()}
        if self.major == 2 and self.random() < 0.4:
            data["permissions"] = self.permission_list()
        if self.major == 2 and self.random() < 0.3:
            data["agents"] = {self.choice(AGENTS): {"permissions": self.permission_list()}}
        return data

    def as_saved(self, data):
        text = json.dumps({"$schema": "https://opencode.ai/config.json", **data}, indent=2)
        if self.random() < 0.5:
            text = re.sub(r'(["}\]])\n(\s*[}\]])', r"\1, // a comment\n\2", text).replace("{\n", '{ /* "a" */\n', 1)
        return text.replace("\n", self.choice(["\n", "\r\n"]))

    def markdown(self):
        block = {"permissions": self.permission_list()} if self.major == 2 and self.random() < 0.3 else self.old_block()
        return f"---\ndescription: Helps{as_yaml(block)}\n---\nHelp.\n"

    def agent_files(self, folder):
        for name in self.some(AGENTS, 2):
            write(folder / self.choice(["agent", "agents", "mode", "modes"]) / f"{name}.md", self.markdown())


def as_yaml(value, indent=""):
    if isinstance(value, list):
        return "".join(f"\n{indent}- {json.dumps(each)}" for each in value)
    if isinstance(value, dict):
        keys = {key: key if key.isalpha() else json.dumps(key) for key in value}
        return "".join(f"\n{indent}{keys[key]}:{as_yaml(each, indent + '  ')}" for key, each in value.items())
    return " " + json.dumps(value)


def host_rules(server):
    if server.major == 1:
        return {
            agent["name"]: [(each["permission"], each["pattern"], each["action"]) for each in agent["permission"]]
            for agent in server.call("GET", "/agent")
        }
    return {
        agent["id"]: [(each["action"], each["resource"], each["effect"]) for each in agent["permissions"]]
        for agent in server.call("GET", "/api/agent")
    }


def disagreements(server, home):
    theirs, ours = host_rules(server), tools.load_host_config(str(server.directory), server.major)
    custom = {name for name in AGENTS[4:] if (name in theirs) != (name in ours.agents)}
    found = [f"only one of us knows the agent {name}" for name in custom]
    for agent in (name for name in AGENTS if name in theirs):
        for permission in PERMISSIONS:
            name = tools.NAMES_IN_2.get(permission, permission) if server.major == 2 else permission
            for text in (each.format(home=home) for each in TEXTS):
                rule, expected = ours.ruleset(agent).decide(permission, text), plain_decision(theirs[agent], name, text)
                if rule.action != expected:
                    found.append(f"{agent} {permission} {text!r}: OpenCode says {expected}, we say {rule}")
    return found


@pytest.fixture
def sandbox(tmp_path, major):
    return Sandbox(tmp_path, major)


@pytest.mark.parametrize("variables", [False, True], ids=["files", "files and variables"])
def test_generated_configurations_decide_alike(inside, model, major, monkeypatch, variables):
    generate, env = Generator(SEED + variables, major), {"RUNNER": "make"}
    inside.configure_opencode(model, **generate.document())
    for path in ("config.json", "opencode.jsonc", "../../.opencode/opencode.json"):
        write(inside.config / path, generate.as_saved(generate.document()))
    generate.agent_files(inside.config)
    if variables:
        env["OPENCODE_CONFIG"] = str(write(inside.root / "named.json", generate.document()))
        env["OPENCODE_CONFIG_DIR"] = str(inside.root / "extra")
        env["OPENCODE_CONFIG_CONTENT"] = json.dumps({"permission": {"edit": {"*.md": "deny"}, "question": "ask"}})
        env["OPENCODE_PERMISSION"] = json.dumps({"bash": {"git push *": "ask"}})
        write(inside.root / "extra/opencode.json", (inside.config / "opencode.json").read_text())
        write(inside.root / "extra/opencode.jsonc", generate.document())
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    found = []
    with closing(Server(inside, env=env)) as server:
        for number in range(PROJECTS):
            top = inside.root / f"case{number}"
            (top / "repo/sub").mkdir(parents=True)
            if number % 5:
                inside.git("init", "-q", cwd=top / "repo")
            for name in generate.some(JSON_FILES, 5):
                write(top / name, generate.as_saved(generate.document()))
            for folder in generate.sample(["repo", "repo/sub"], generate.randint(0, 2)):
                generate.agent_files(top / folder / ".opencode")
            server.directory = top / generate.choice(["repo", "repo/sub", "repo/sub"])
            found += [f"{server.directory}: {each}" for each in disagreements(server, inside.home)[:1]]
    assert not found, "\n".join(found)


def test_a_faulty_file_is_refused_or_read_in_part_as_the_binary_does(inside, model, major):
    denial, listed = {"edit": "deny"}, [{"action": "edit", "resource": "*", "effect": "deny"}]
    files = [
        {"permission": "always", "tools": {"grep": False}},
        {"permission": {"bash": "maybe", **denial}},
        {"permission": {"bash": {"git *": "deny", "rm *": ["deny"]}, **denial}},
        {"permission": {"webfetch": {"src/*": "deny"}, **denial}},
        {"permission": {"bash": {"*": "deny", "7": "allow"}}},
        {"permission": {"*": "ask", "bash": "deny"}, "tools": {"bash": False}},
        {"permission": None},
        {"permission": denial, "unknown": 1},
        {"permissions": [*listed, {"action": "shell"}]},
        {"tools": {"bash": "no", "grep": False}},
        {"agent": {"build": {"permission": {"bash": "maybe", **denial}}}},
        {"agent": {"build": {"permissions": listed}}},
        {"agents": {"build": {"permission": denial}}},
        "\ufeff" + json.dumps({"permission": denial}),
        "",
    ]
    inside.configure_opencode(model)
    with closing(Server(inside)) as server:
        for number, content in enumerate(files):
            server.directory = inside.new_project(f"faulty{number}")
            write(server.directory / "opencode.json", content)
            try:
                host_rules(server)
            except urllib.error.HTTPError:
                with pytest.raises(tools.FormatProblem, match=r"opencode\.json: "):
                    tools.load_host_config(str(server.directory), major)
            else:
                assert not disagreements(server, inside.home), content


def test_wildcards_match_as_the_binary_matches_them(inside, model, major):
    rules = {"*": "ask", "true *": "allow", "true a?c": "ask", "true *no*": "deny", "true no. x\\y": "allow"}
    rules |= {"printf [ab]": "allow", "printf 'a*z'": "allow", "echo*": "allow", "echo -n": "ask", "ECHO x": "deny"}
    commands = ["true", "true abc", "true ac", "true a/no/b", "true no. x/y", "true not x/y", "truest", "printf a"]
    commands += ["printf [ab]", "printf 'a\nz'", "echo", "echo -n", "echo -n x", "echo x"]
    inside.configure_opencode(model, permission={"bash": rules})
    ours = tools.load_host_config(str(inside.project), major).ruleset()

    def observed(server, command):
        prompt = model.script(shell(command))
        session = server.start(prompt)
        until(lambda: server.pending(session) or len(model.calls("agent", prompt)) > 1, 60)
        if server.pending(session):
            return "ask"
        return (
            "deny"
            if re.search("denied|prevents you", model.calls("agent", prompt)[1]["messages"][-1]["content"])
            else "allow"
        )

    with closing(Server(inside)) as server:
        theirs = {command: observed(server, command) for command in commands}
    assert {command: ours.decide("bash", command).action for command in commands} == theirs
    assert set(theirs.values()) == set(ACTIONS)
