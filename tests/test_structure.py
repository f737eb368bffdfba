"""The one module stays readable: sections in layers, of bounded size, with nothing left unused."""

import ast
import bisect
import re
from collections import Counter

from harness import MODULE, ROOT

import opencode_tools as tools

SOURCE = MODULE.read_text(encoding="utf-8")
TREE = ast.parse(SOURCE)
BANNERS = [(SOURCE.count("\n", 0, each.start()) + 1, each[1]) for each in re.finditer(r"(?m)^# ==== (.+?) =+$", SOURCE)]


def section_of(node):
    return bisect.bisect([line for line, _ in BANNERS], node.lineno)


def defined_names(statement):
    if isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
        return [statement.name]
    targets = statement.targets if isinstance(statement, ast.Assign) else [getattr(statement, "target", None)]
    return [each.id for target in filter(None, targets) for each in ast.walk(target) if isinstance(each, ast.Name)]


def global_names_used(statement):
    names = [each for each in ast.walk(statement) if isinstance(each, ast.Name)]
    local = {each.id for each in names if isinstance(each.ctx, ast.Store)}
    local |= {each.arg for each in ast.walk(statement) if isinstance(each, ast.arg)}
    local |= {each.name for each in ast.walk(statement) if isinstance(each, (ast.FunctionDef, ast.AsyncFunctionDef))}
    return {each.id for each in names} - local


def test_the_docstring_lists_the_sections_in_order():
    listed = " ".join(tools.__doc__.partition("only those above it:")[2].split())
    assert listed.split("; ") == [name for _, name in BANNERS]


def test_each_section_uses_only_those_above_it():
    homes = {name: section_of(statement) for statement in TREE.body for name in defined_names(statement)}
    upward = [
        f"line {statement.lineno} uses {name}"
        for statement in TREE.body
        for name in global_names_used(statement)
        if homes.get(name, 0) > section_of(statement)
    ]
    assert not upward


def test_no_name_is_defined_twice():
    names = Counter(name for statement in TREE.body for name in defined_names(statement))
    assert [name for name, count in names.items() if count > 1] == []


def test_nothing_is_too_long():
    ends = [line for line, _ in BANNERS[1:]] + [SOURCE.count("\n")]
    long = [name for (start, name), end in zip(BANNERS, ends) if end - start > 520]
    limits = {ast.FunctionDef: 60, ast.AsyncFunctionDef: 60, ast.ClassDef: 300}
    long += [
        each.name
        for each in ast.walk(TREE)
        if type(each) in limits and each.end_lineno - each.lineno >= limits[type(each)]
    ]
    assert not long


def test_every_name_is_used():
    uses = Counter(re.findall(r"\w+", SOURCE))
    commands = {each.run.__name__ for each in tools.COMMANDS.values()}
    names = [name for statement in TREE.body for name in defined_names(statement)]
    assert [name for name in names if uses[name] < 2 and name not in commands] == []


def test_every_prompt_is_used():
    seats = {f"seat-{seat}" for seat in (*tools.SEATS, "reviewer")}
    assert [
        path.name
        for path in (ROOT / "prompts").glob("*.md")
        if not re.search(f"[\"']{path.stem}[\"']", SOURCE) and path.stem not in seats
    ] == []


def test_the_plugin_and_the_module_agree_on_what_they_share():
    relay, panel = ((ROOT / "skill" / "plugin" / name).read_text() for name in ("index.js", "tui.tsx"))
    assert (
        "".join(re.findall(r'"([^"]*)"', re.search(r"const BOOTSTRAP =(.*?)\nconst", relay, re.S)[1]))
        == tools.BOOTSTRAP
    )
    assert all(f"`${{NAME}}:{tools.PROTOCOL}:`" in each for each in (relay, panel))
