"""Which checklist a file gets, and a project's own."""

import pytest
from harness.sandbox import write

import opencode_tools as tools

BUNDLED = {
    "python": "a/b.py",
    "javascript": "a.tsx",
    "go": "a.go",
    "rust": "a.rs",
    "java": "A.java",
    "kotlin": "a.kt",
    "c": "a.c",
    "cpp": "a.cpp",
    "csharp": "a.cs",
    "ruby": "a.rb",
    "php": "a.php",
    "swift": "a.swift",
    "arkts": "a.ets",
    "shell": "a.sh",
    "sql": "a.sql",
    "dockerfile": "x/Dockerfile",
    "terraform": "a.tf",
    "ci": ".github/workflows/a.yml",
    "yaml": "a.yml",
    "json": "a.json",
    "properties": "a.properties",
    "pom": "x/pom.xml",
    "gradle": "build.gradle.kts",
    "package-json": "web/package.json",
    "cargo": "Cargo.toml",
    "mapper-xml": "x/UserDao.xml",
    "default": "notes.txt",
}


def names_for(*paths):
    return [each.name for each in tools.checklists_for(paths, tools.load_checklists(tools.load_settings(".")))]


def test_each_kind_of_file_gets_its_checklist_once(inside):
    assert names_for(*BUNDLED.values(), "again.py", "UserMapper.xml") == list(BUNDLED)


@pytest.mark.parametrize(
    "front",
    [
        "match: *.py api/*.ts",
        "match: *.py, api/*.ts  # both",
        'match: "*.py api/*.ts"',
        "match: [*.py, api/*.ts]",
        'match: ["*.py", "api/*.ts"]',
        "match:\n  - *.py\n  - api/*.ts",
        "match: **/*.py api/**/*.{ts,tsx}\norder: 1",
        "match: api/ *.PY",
    ],
)
@pytest.mark.parametrize("save", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_a_projects_checklist_adds_to_the_languages_however_it_is_written(inside, front, save):
    write(inside.project / ".opencode/review-rules/ours.md", save(f"---\n{front}\n---\n- *Never* log a card.\n"))
    assert [names_for(each) for each in ("a/b.py", "api/c.ts", "web/c.ts")] == [
        ["ours", "python"],
        ["ours", "javascript"],
        ["javascript"],
    ]
    assert tools.load_checklists(tools.load_settings("."))[0].body == "- *Never* log a card."


def test_a_projects_checklist_is_fenced_and_may_share_a_name_with_ours(gates):
    rules = {"python.md": "---\nmatch: api/*.py\n---\nCheck the tenant.\n", "README.md": "About these files.\n"}
    gates.commit({f".opencode/review-rules/{name}": text for name, text in rules.items()})
    write(gates.sandbox.config / "review-rules/mine.MD", "---\nmatch: *.go\n---\nMy own point.\n")
    for name in ("api/a.py", "api/b.py", "c.py", "d.go"):
        gates.write(name, "x = 1\n")
    gates.review()
    assert [gates.shown().count(each) for each in ("Check the tenant.\n</checklist-", "Mutable", "My own")] == [1, 1, 1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "needs front matter"),
        ("Just text.\n", "needs front matter"),
        ("---\nmatch: *.py\n---\n", "no text"),
        ("---\nmatch: *.py\norder: first\n---\nx\n", "whole number"),
        ("---\nmatch: *.py\n---\nx\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_checklist_is_named_before_any_call(gates, text, cause):
    gates.plant_bug().write(".opencode/review-rules/bad.md", text)
    done = gates.run("review")
    assert (done.returncode, gates.stages()) == (1, []) and "bad.md" in done.stderr and cause in done.stderr


def test_a_checklist_that_leads_out_of_the_repository_is_ignored(inside):
    folder = inside.project / ".opencode/review-rules"
    folder.mkdir(parents=True)
    (folder / "link.md").symlink_to(write(inside.home / "notes.md", "---\nmatch: *\n---\nPrivate.\n"))
    assert names_for("a.py") == ["python"]
