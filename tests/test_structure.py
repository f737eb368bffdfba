"""The one module stays readable: parts in layers, sections of bounded size, and nothing left unused."""

import ast
import bisect
import json
import re
from collections import Counter

from harness import MODULE, ROOT

import opencode_tools as tools

SOURCE = MODULE.read_text(encoding="utf-8")
TREE = ast.parse(SOURCE)

SHARED = ["Foundations", "Settings and store", "Commands", "Containment", "Models", "OpenCode", "Runtime"]
TOOLS = ["Reviewer", "Todo", "Away", "Notifier", "Advisor", "Audit", "Review"]
MAY_USE = {
    **{part: SHARED[: at + 1] for at, part in enumerate(SHARED)},
    **{part: [*SHARED, part] for part in TOOLS},
    "Entry points": [*SHARED, *TOOLS, "Entry points"],
}


def banners(pattern):
    return [(SOURCE.count("\n", 0, each.start()) + 1, each[1]) for each in re.finditer(pattern, SOURCE, re.M)]


PARTS = banners(r"^# Part: (.+)$")
SECTIONS = banners(r"^# ---- (.+?) -+$")


def position_among(found, node):
    return bisect.bisect([line for line, _ in found], node.lineno) - 1


def part_of(node):
    """The imports above the first part count as foundations."""
    return PARTS[max(0, position_among(PARTS, node))][1]


def defined_names(statement):
    if isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
        return [statement.name]
    targets = statement.targets if isinstance(statement, ast.Assign) else [getattr(statement, "target", None)]
    return [each.id for target in filter(None, targets) for each in ast.walk(target) if isinstance(each, ast.Name)]


def global_names_used(statement):
    if isinstance(statement, ast.ClassDef):
        return {name for inner in (*statement.bases, *statement.body) for name in global_names_used(inner)}
    names = [each for each in ast.walk(statement) if isinstance(each, ast.Name)]
    local = {each.id for each in names if isinstance(each.ctx, ast.Store)}
    local |= {each.arg for each in ast.walk(statement) if isinstance(each, ast.arg)}
    inner = [each for each in ast.walk(statement) if isinstance(each, (ast.FunctionDef, ast.AsyncFunctionDef))]
    local |= {each.name for each in inner if each is not statement}
    return {each.id for each in names} - local


DEFINITIONS = {name: statement for statement in TREE.body for name in defined_names(statement)}
USES = [
    (statement, name, DEFINITIONS[name])
    for statement in TREE.body
    for name in sorted(global_names_used(statement) & DEFINITIONS.keys())
]


def test_the_docstring_maps_the_parts_in_order():
    names = [name for _, name in PARTS]
    assert names == list(MAY_USE)
    assert re.findall(rf"(?m)^    ({'|'.join(names)})  +[a-z]", tools.__doc__) == names


def test_each_part_opens_with_what_must_stay_true_and_names_only_what_exists():
    openings = re.findall(r"(?m)^# Part: .+\n((?:#.*\n)+)", SOURCE)
    assert all("What must stay true" in each for each in openings)
    named = {name for each in openings for name in re.findall(r"`([A-Z]\w+|[a-z]+_\w+)", each)}
    assert named - DEFINITIONS.keys() == set()


def test_each_part_uses_only_those_that_it_may():
    borrowed = [
        f"{part_of(user)} uses {name} of {part_of(home)}"
        for user, name, home in USES
        if part_of(home) not in MAY_USE[part_of(user)]
    ]
    assert not borrowed


def test_each_section_uses_only_those_above_it():
    """A project and what it holds know each other, so Project may be named before it is defined."""
    upward = [
        f"line {user.lineno} uses {name}"
        for user, name, home in USES
        if position_among(SECTIONS, home) > position_among(SECTIONS, user) and name != "Project"
    ]
    assert not upward


def test_only_the_opencode_part_tells_the_majors_apart():
    outside = "\n".join(ast.unparse(each) for each in TREE.body[1:] if part_of(each) != "OpenCode")
    knowledge = (
        r"major (?:[=!]=|[<>]|in \()|\w+_IN_[12]\b|Host(?:One|Two)|filePath|patchText|sessionID'\] ==|session_v2"
    )
    assert re.findall(knowledge, outside) == []


def test_no_name_is_defined_twice():
    names = Counter(name for statement in TREE.body for name in defined_names(statement))
    assert [name for name, count in names.items() if count > 1] == []


def test_no_section_or_function_is_too_long():
    ends = [line for line, _ in SECTIONS[1:]] + [SOURCE.count("\n")]
    long = [name for (start, name), end in zip(SECTIONS, ends) if end - start > 600]
    functions = [each for each in ast.walk(TREE) if isinstance(each, (ast.FunctionDef, ast.AsyncFunctionDef))]
    long += [each.name for each in functions if each.end_lineno - each.lineno >= 60]
    assert not long


def test_every_class_says_what_it_is():
    assert [each.name for each in TREE.body if isinstance(each, ast.ClassDef) and not ast.get_docstring(each)] == []


def test_every_name_is_used():
    uses = Counter(re.findall(r"\w+", ast.unparse(TREE)))
    commands = {each.run.__name__ for each in tools.COMMANDS.values()}
    assert [name for name in DEFINITIONS if uses[name] < 2 and name not in commands] == []


def test_every_prompt_is_used():
    seats = {f"seat-{seat}" for seat in (*tools.SEATS, "reviewer")}
    assert [
        path.name
        for path in (ROOT / "prompts").glob("*.md")
        if not re.search(f"[\"']{path.stem}[\"']", SOURCE) and path.stem not in seats
    ] == []


def test_every_phrase_that_the_module_names_exists():
    phrases = json.loads((ROOT / "prompts" / "phrases.json").read_text())
    named = set(re.findall(r"""phrase\(["']([a-z-]+[a-z])["']""", SOURCE))
    named |= {f"because-{why}" for why in tools.Omission.__args__} | {f"speaker-{who}" for who in tools.Role.__args__}
    assert named <= phrases.keys()


def test_the_tables_of_wrappers_agree():
    assert tools.rule_table("read-only")["wrappers"].keys() <= set(tools.WRAPPERS)


def test_the_relay_names_no_tool_and_holds_no_rule():
    relay = (ROOT / "skill" / "plugin" / "index.js").read_text()
    assert re.findall(r'repo_|"advise"|"deny"', relay) == []


def test_the_plugin_and_the_module_agree_on_what_they_share():
    relay, panel = ((ROOT / "skill" / "plugin" / name).read_text() for name in ("index.js", "tui.tsx"))
    assert (
        "".join(re.findall(r'"([^"]*)"', re.search(r"const BOOTSTRAP =(.*?)\nconst", relay, re.S)[1]))
        == tools.BOOTSTRAP
    )
    assert all(f"`${{NAME}}:{tools.PROTOCOL}:`" in each for each in (relay, panel))
