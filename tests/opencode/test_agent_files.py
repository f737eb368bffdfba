"""Markdown agents as people write them: what each real binary makes of the file, and what we say about it."""

import urllib.error
from contextlib import closing
from typing import NamedTuple

import pytest
from harness.model import ScriptedModel
from harness.rules import plain_decision
from harness.sandbox import Sandbox, write
from harness.server import Server
from test_rules_differential import host_rules

import opencode_tools as tools

DENY = "permission:\n  edit: deny\n"
LISTED = "permissions:\n  - {action: edit, resource: '*', effect: deny}\n"
RULE_LIST = [{"action": "edit", "resource": "*", "effect": "deny"}]
PROBES = [(name, text) for name in ("edit", "read", "bash", "webfetch", "tracker_list") for text in ("a.md", "git log")]

READ = "read"  # the agent has the rules in its file, all of which deny edits
NO_RULES = "no rules"  # and its author wrote none
LOST = "lost"  # the agent loads, and may edit
PART = "part"  # the agent may not edit, and lacks another of its rules
SKIPPED = "skipped"
REFUSED = "refused"  # the whole configuration
# 1.x remembers a text that is not YAML as having no front matter. Its repair works only the first time in a process.
READ_ONCE = "read, then lost"
SKIPPED_ONCE = "skipped, then lost"
IGNORED = (LOST, PART, READ_ONCE, SKIPPED_ONCE)


class Case(NamedTuple):
    name: str
    content: object  # the text of a Markdown agent, or the data of an opencode.json
    fates: tuple


def front(header):
    return f"---\n{header}---\nHelp.\n"


def described(text):
    return front(f"description: {text}\n{DENY}")


def in_bash(*lines):
    return front(f"{DENY}  bash:\n" + "".join(f"    {line}\n" for line in lines))


def crlf(text):
    return text.replace("\n", "\r\n")


# By what 1.x and 2.x do.
FILES = {
    (READ, READ): {
        "plain": front(DENY),
        "bom": "\ufeff" + front(DENY),
        "crlf": crlf(front(DENY)),
        "comments": front("# a: b\npermission: # c\n  # d\n  edit: deny # e: f\n"),
        "spaces-after-dashes": f"--- \n{DENY}--- \nHelp.\n",
        "closed-by-four-dashes": f"---\n{DENY}----\nHelp.\n",
        "text-after-closing": f"---\n{DENY}--- Help.\n",
        "unclosed-without-body": f"---\n{DENY}",
        "dots-then-dashes": front(DENY + "...\n"),
        "language-yaml": f"---yaml\n{DENY}---\nHelp.\n",
        "language-yml": f"--- yml\n{DENY}---\nHelp.\n",
        "language-json": '---json\n{"permission": {"edit": "deny"}}\n---\nHelp.\n',
        "anchored-word": front("permission:\n  edit: &no deny\n  bash: *no\n"),
        "anchored-mapping": front("permission:\n  edit: &rules\n    '*': deny\n  read: *rules\n"),
        "anchor-in-braces": front("permission: {edit: &no deny, bash: *no}\n"),
        "merge": front("shared: &s\n  edit: deny\n  bash: deny\npermission:\n  <<: *s\n  bash: ask\n"),
        "merge-last": "---\ns: &s {'git *': deny, '*': ask}\n" + in_bash("'*': allow", "<<: *s")[4:],
        "merge-first": "---\ns: &s {'*': ask, 'git *': deny}\n" + in_bash("<<: *s", "'*': allow")[4:],
        "merge-several": front("a: &a {edit: deny}\nb: &b {edit: allow, bash: deny}\npermission:\n  <<: [*a, *b]\n"),
        "tagged-word": front("permission:\n  edit: !!str deny\n"),
        "tagged-mapping": front("permission: !!map\n  edit: deny\n"),
        "star-inside-key": in_bash("git *: deny"),
        "star-ending-tool": front(DENY + "  tracker_*: deny\n"),
        "tab-after-spaces": front("permission:\n  \tedit: deny\n"),
        "tabs-around-value": front("permission:\n  edit:\tdeny\t\n"),
        "tab-on-blank-line": front("\t\n" + DENY),
        "all-indented": front("  permission:\n    edit: deny\n"),
        "address": described("See http://example.com"),
        "two-lines": described("Helps\n  a lot"),
        "folded": described(">-\n  Use when:\n  asked"),
        "quoted-lines": described('"Helps\na lot"'),
        "braces": front("permission: {edit: deny}\n"),
        "json": front('{"permission": {"edit": "deny"}}\n'),
        "keys-without-values": front("extra: {a, b}\n" + DENY),
        "placeholder": front("extra: {{name}}\n" + DENY),
        "variable": front("extra: {env:HOME}\n" + DENY),
        "one-word": front("permission: deny\n"),
        "switches": front("tools:\n  write: false\n  bash: False\n"),
        "usual-fields": front("mode: subagent\ncolor: '#ff0000'\ntemperature: 0.1\nsteps: 5\nhidden: true\n" + DENY),
        "model-without-provider": front("model: sonnet\n" + DENY),
    },
    (NO_RULES, NO_RULES): {
        "empty-front-matter": front(""),
        "only-comments": front("# nothing\n"),
        "only-words": front("Just words\n"),
        "no-front-matter": "Help.\n",
        "prose-with-a-line": "Help.\n\nTools: use grep, and ask if in doubt.\n\n---\nBe brief.\n",
        "example-in-prompt": f"Write agents like this:\n\n```\n{front(DENY)}```\n",
    },
    (NO_RULES, SKIPPED): {"broken-without-rules": front("description: a\ndescription: b\n")},
    (LOST, LOST): {
        "blank-line-first": "\n" + front(DENY),
        "space-first": " " + front(DENY),
        "heading-first": "# Helper\n" + front(DENY),
        "never-opened": f"{DENY}---\nHelp.\n",
        "opened-by-four-dashes": "-" + front(DENY),
        "a-list": front("- permission:\n    edit: deny\n"),
        "no-space": front("permission:deny\n"),
        "misspelt-key": front("permision:\n  edit: deny\n"),
        "capital-key": front("Permission:\n  edit: deny\n"),
        "rule-at-the-top": front("edit: deny\n"),
        "disallowed-tools": front("disallowedTools: Edit\n"),
    },
    (PART, PART): {"tab-after-a-rule": front(DENY + "\tbash: deny\n")},
    (LOST, SKIPPED): {
        "repeated-field": front("description: a\ndescription: b\n" + DENY),
        "repeated-block": front(DENY + "permission:\n  bash: deny\n"),
        "repeated-rule": front(DENY + "  edit: deny\n"),
        "unclosed": f"---\n{DENY}\nHelp the user.\n",
        "closed-by-dots": f"---\n{DENY}...\nHelp.\n",
        "comment-after-opening": f"--- # helper\n{DENY}---\nHelp.\n",
        "unknown-alias": front(DENY + "  bash: *no\n"),
        "unknown-tag": described("!important"),
        "bare-star": in_bash("*: deny"),
        "star-opening-key": front("permission:\n  edit:\n    *.md: deny\n"),
        "unknown-escape": in_bash('"grep \\d": deny'),
        "uneven": front(DENY + "   bash: deny\n"),
        "colon-nested": front(DENY + "options:\n  note: a: b\n"),
        "colon-after-dashed-key": front("when-to-use: a: b\n" + DENY),
        "colon-on-second-line": described("Use\n  when: asked"),
        "second-line-unindented": described("Helps\na lot"),
        "opening-quote": described('"Fast" helper'),
        "apostrophe": described("'It's fast'"),
        "backtick": described("`git` helper"),
        "at-sign": described("@helper"),
        "bold": described("**Fast** helper"),
        "bracket": described("[beta] helper"),
        "control-character": described("a\x1bb"),
        "permissions-mapping": front("permissions:\n  edit: deny\n"),
        "permissions-word": front("permissions: deny\n"),
        "permissions-incomplete": front(LISTED + "  - {action: shell}\n"),
    },
    (LOST, READ): {"permissions-list": front(LISTED), "colon-and-bom": "\ufeff" + described("Use when: marked")},
    (PART, SKIPPED): {"both-mappings": front(DENY + "permissions:\n  bash: deny\n")},
    (PART, LOST): {"both-syntaxes": front(DENY + LISTED.replace("edit", "shell"))},
    (READ, LOST): {
        "beside-system": front("system: Help.\n" + DENY),
        "beside-disabled": front("disabled: false\n" + DENY),
        "beside-empty-list": front(DENY + "permissions: []\n"),
    },
    (READ, SKIPPED): {"beside-empty-permissions": front(DENY + "permissions:\n")},
    (READ_ONCE, READ): {
        "colon": described("Use when: asked"),
        "colon-last": described("Use when:"),
        "colon-and-crlf": crlf(described("Use when: asked")),
        "colon-and-more-lines": described("Use when: asked\n  and: later"),
    },
    (SKIPPED_ONCE, SKIPPED): {
        "repeated-and-colon": front("model: mock/a:b\n" + DENY + "  edit: deny\n"),
        "repeated-and-crlf": crlf(front(DENY + "  edit: deny\n")),
    },
    (REFUSED, READ): {"patterns-for-webfetch": front(DENY + "  webfetch:\n    '*': deny\n")},
    (REFUSED, SKIPPED): {
        "misspelt-action": front(DENY + "  bash: denny\n"),
        "capital-action": front(DENY + "  bash: Deny\n"),
        "tab-indented": front("permission:\n\tedit: deny\n"),
        "colon-and-braces": front("description: Use when: asked\npermission: {edit: deny}\n"),
        "switch-no": front("tools:\n  edit: no\n"),
        "tools-as-words": front("tools: Read, Grep\n" + DENY),
        "tools-empty": front("tools:\n" + DENY),
        "hidden-yes": front("hidden: yes\n" + DENY),
        "colour-name": front("color: blue\n" + DENY),
        "colour-unquoted": front("color: #ff0000\n" + DENY),
        "unknown-mode": front("mode: agent\n" + DENY),
    },
    (REFUSED, LOST): {
        "json-mapping": {"agent": {"json-mapping": {"permissions": {"edit": "deny"}}}},
        "json-list": {"agent": {"json-list": {"permissions": RULE_LIST}}},
    },
}
CASES = [Case(name, content, fates) for fates, files in FILES.items() for name, content in files.items()]


def save(project, case):
    is_markdown = isinstance(case.content, str)
    return write(project / (f".opencode/agents/{case.name}.md" if is_markdown else "opencode.json"), case.content)


def their_decisions(rules, major):
    names = tools.NAMES_IN_2 if major == 2 else {}
    return {(name, text): plain_decision(rules, names.get(name, name), text) for name, text in PROBES}


def our_decisions(project, major, agent):
    try:
        ruleset = tools.load_host_config(str(project), major).ruleset(agent)
    except tools.FormatProblem:
        return REFUSED
    return {probe: ruleset.decide(*probe).action for probe in PROBES}


def outcome(agents, name, major):
    if agents == REFUSED:
        return REFUSED
    return their_decisions(agents[name], major) if name in agents else SKIPPED


@pytest.fixture(scope="module")
def readings(major, tmp_path_factory):
    """For each case, what one server makes of it in a first project and in a second."""
    sandbox, found = Sandbox(tmp_path_factory.mktemp("agents"), major), {}
    alone = [case for case in CASES if case.fates[major - 1] == REFUSED or not isinstance(case.content, str)]
    together = [case for case in CASES if case not in alone]
    with closing(ScriptedModel()) as model:  # never called
        sandbox.configure_opencode(model)
    with closing(Server(sandbox)) as server:
        for number, cases in enumerate([together, together, *([case] for case in alone)]):
            server.directory = sandbox.new_project(f"project{number}")
            for case in cases:
                save(server.directory, case)
            try:
                agents = host_rules(server)
            except urllib.error.HTTPError:
                agents = REFUSED
            for case in cases:
                found.setdefault(case.name, []).append(outcome(agents, case.name, major))
    return found


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_binary_treats_the_file_as_the_table_says(readings, major, case):
    edits = [each if isinstance(each, str) else each["edit", "a.md"] for each in readings[case.name]]
    expected = {
        READ: ("deny", "deny"),
        PART: ("deny", "deny"),
        NO_RULES: ("allow", "allow"),
        LOST: ("allow", "allow"),
        READ_ONCE: ("deny", "allow"),
        SKIPPED_ONCE: (SKIPPED, "allow"),
        SKIPPED: (SKIPPED, SKIPPED),
        REFUSED: (REFUSED, REFUSED),
    }
    assert (edits[0], edits[-1]) == expected[case.fates[major - 1]]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_we_decide_as_the_binary_does_when_it_first_loads_the_agent(readings, inside, major, case):
    save(inside.project, case)
    theirs = next((each for each in readings[case.name] if each != SKIPPED), None)
    if theirs:
        assert our_decisions(inside.project, major, case.name) == theirs
    else:
        assert tools.load_host_config(str(inside.project), major).written(case.name) == []


def ignored_files(report):
    return {each["file"] for each in report["ruleProblems"] if each["kind"] == "ignored"}


def skip_notes(report):
    return [each for each in report["notes"] if "skips" in each]


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2], ids=["as 1", "as 2"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_audit_says_what_becomes_of_the_file(inside, audit, version, case):
    path, fate = save(inside.project, case), case.fates[version - 1]
    if fate == REFUSED:
        with pytest.raises(tools.FormatProblem, match=path.name):
            tools.load_host_config(str(inside.project), version)
        return
    report = audit("--opencode", version)
    assert ignored_files(report) == ({str(path)} if fate in IGNORED else set())
    assert any(path.name in each for each in skip_notes(report)) == (fate == SKIPPED)


@pytest.mark.parametrize("header", [DENY + "  edit: deny\n", DENY + "  bash: denny\n"], ids=["not YAML", "bad rule"])
def test_a_built_in_agent_whose_file_is_skipped_runs_without_its_denials(inside, audit, header):
    path = write(inside.project / ".opencode/agents/build.md", front(header))
    assert ignored_files(audit("--opencode", 2)) == {str(path)}


def test_a_faulty_file_among_the_modes_is_skipped_and_not_refused(inside, audit):
    write(inside.project / ".opencode/modes/helper.md", front(DENY + "  bash: denny\n"))
    assert "helper.md" in skip_notes(audit("--opencode", 1))[0]


def test_an_ignored_file_is_something_to_act_on(sandbox):
    write(sandbox.config / "agents/helper.md", front(DENY + "  edit: deny\n"))
    done = sandbox.run("audit", "--opencode", 1, "--check")
    assert done.returncode == 1
    assert "helper.md" in done.stdout and "twice" in done.stdout
    assert "skips" not in done.stdout and "refuses" not in done.stdout + done.stderr


def test_aliases_that_multiply_are_not_expanded(inside, audit):
    levels = "".join(f"a{n + 1}: &a{n + 1} {{x: *a{n}, y: *a{n}}}\n" for n in range(60))
    write(inside.project / ".opencode/agents/helper.md", front(f"a0: &a0 x\n{levels}permission:\n  edit: *a60\n"))
    assert "helper.md" in skip_notes(audit("--opencode", 2))[0]
