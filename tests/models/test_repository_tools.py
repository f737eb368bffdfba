"""read, grep and glob for models: what they find, and what they never give."""

import asyncio
import json
import os

import pytest
from harness.sandbox import write

import opencode_tools as tools

TOKEN = "ghp_" + "a1" * 18


@pytest.fixture(params=["work tree", "revision"])
def repository(inside, request, tmp_path_factory):
    inside.commit({".gitignore": "build/\n", "src/app.py": "one\r\ntwo\r\nthree\r\n", "gone.py": "", "src/a/b.ts": ""})
    (inside.project / "gone.py").unlink()
    files = {"build/out.py": "two\n", "logo.png": b"\0two", "myapp.py": f"key = '{TOKEN}'\n"}
    secrets = dict.fromkeys((".env", "certs/server.pem", ".ssh/config", ".git/note", "../outside.txt"), "hidden\n")
    for name, content in {**files, **secrets, "../deps/lib.go": "two\n", "../deps/.netrc": "hidden\n"}.items():
        write(inside.project / name, content)
    for name, target in {"innocent.txt": ".env", "escape.txt": "../outside.txt", "up": ".."}.items():
        (inside.project / name).symlink_to(target)
    if request.param == "work tree":
        return tools.RepositoryTools(str(inside.project), [str(inside.root / "deps")])
    checkout = tools.Checkout(".", str(tmp_path_factory.mktemp("scratch")))
    return checkout.tools({"": checkout.snapshot(), tools.BASE: checkout.head}, [str(inside.root / "deps")])


@pytest.mark.parametrize(
    ("tool", "arguments", "expected"),
    [
        ("read", {"path": "src/app.py"}, "1: one\n2: two\n3: three"),
        ("read", {"path": "src/app.py", "offset": "2", "limit": 1}, "2: two\n[1 more lines]"),
        ("read", {"path": "src"}, "src/a/b.ts\nsrc/app.py"),
        ("read", {"path": "myapp.py"}, "1: key = '[REDACTED]'"),
        ("read", {"path": "../deps/lib.go"}, "1: two"),
        ("grep", {"pattern": "^two$"}, "src/app.py-1- one\nsrc/app.py:2: two\nsrc/app.py-3- three"),
        ("grep", {"pattern": "two", "path": "build"}, "build/out.py:1: two"),
        ("grep", {"pattern": "e", "path": ".", "include": "my*"}, "myapp.py:1: key = '[REDACTED]'"),
        ("grep", {"pattern": "ghp_a"}, "Nothing found."),
        ("grep", {"pattern": "hidden"}, "Nothing found."),
        ("grep", {"pattern": "hidden", "path": "../deps"}, "Nothing found."),
        ("glob", {"pattern": "*.{gitignore,png,py,ts}"}, ".gitignore\nlogo.png\nmyapp.py\nsrc/a/b.ts\nsrc/app.py"),
        ("glob", {"pattern": "**/app.py"}, "src/app.py"),
        ("glob", {"pattern": "./src/**/*.{py,ts}"}, "src/a/b.ts\nsrc/app.py"),
        ("glob", {"pattern": "a/*.ts", "path": "src"}, "src/a/b.ts"),
    ],
)
def test_what_a_tool_answers(repository, tool, arguments, expected):
    assert repository.run(f"repo_{tool}", arguments) == expected


@pytest.mark.parametrize("tool", tools.REPOSITORY_TOOLS)
@pytest.mark.parametrize(
    "path",
    [
        *(".env", "src/../.env", "certs/server.pem", ".ssh/config", ".git/note", ".git", "innocent.txt"),
        *("escape.txt", "../outside.txt", "up/outside.txt", "..", "../deps/.netrc", "../deps/../outside.txt"),
    ],
)
def test_no_tool_leaves_the_repository_or_opens_a_secret(repository, tool, path):
    answer = repository.run(tool, {"path": path, "pattern": ""})
    if isinstance(repository, tools.RevisionTools):  # a link is a file of the tree, so its own name may be listed
        assert answer.startswith("Error: ") or (os.path.islink(path) and answer in (path, "Nothing found."))
    else:
        assert answer.startswith(f"Error: {path} is ")
    assert "hidden" not in answer


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("repo_read", {"path": "missing.py"}),
        ("repo_read", {"path": "logo.png"}),
        ("repo_read", {"path": "pipe"}),
        ("repo_read", {"path": "a\0b"}),
        ("repo_read", {"path": "src/app.py", "offset": "first"}),
        ("repo_read", ["src/app.py"]),
        ("repo_grep", {"pattern": "("}),
        ("repo_grep", {"pattern": "x", "path": "missing"}),
        ("repo_glob", {"pattern": "{a,b}" * 40}),
        ("permitted", {}),
    ],
)
def test_a_bad_call_is_answered_with_an_error(repository, tool, arguments):
    os.mkfifo("pipe")
    assert repository.run(tool, arguments).startswith("Error: ")


def test_long_output_is_cut(repository, inside):
    write(inside.project / "build/long.txt", "match\n" * 50000)
    answer = asyncio.run(repository.look("repo_grep", {"pattern": "match", "path": "build"}))
    assert answer.endswith("[cut here; ask for less]") and len(answer) < tools.MAX_TOOL_OUTPUT + 100


@pytest.mark.slow
def test_a_search_that_would_never_end_is_stopped(repository, inside, monkeypatch):
    write(inside.project / "build/slow.txt", "a" * 100 + "!")
    monkeypatch.setattr(tools, "SEARCH_SECONDS", -4)  # the child's deadline is five seconds longer
    assert asyncio.run(repository.look("repo_grep", {"pattern": "^(a+)+$", "path": "build"})).startswith("Error: ")


def test_the_mcp_server_lists_three_tools_and_outlives_bad_messages(sandbox):
    write(sandbox.project / "a.txt", "text\n")
    messages = [
        {"id": 0, "method": "initialize", "params": {"protocolVersion": "2025-06-18"}},
        {"method": "notifications/initialized"},
        [1],
        {"id": 1, "method": "tools/list"},
        {"id": 2, "method": "resources/list"},
        {"id": 3, "method": "tools/call", "params": {"name": "read", "arguments": {"path": "a.txt"}}},
    ]
    done = sandbox.run("mcp", sandbox.project, stdin="\n".join(["not JSON", *map(json.dumps, messages)]))
    garbled, opened, listed, unknown, read = map(json.loads, done.stdout.splitlines())
    assert (garbled["error"]["code"], unknown["error"]["code"]) == (-32700, -32601)
    assert opened["result"]["protocolVersion"] == "2025-06-18"
    assert [each["name"] for each in listed["result"]["tools"]] == ["read", "grep", "glob"]
    assert read["result"]["content"] == [{"type": "text", "text": "1: text"}]


@pytest.fixture
def guarded(inside):
    inside.commit({"appsettings.json": "hidden\n", "a.py": "shown\n"})
    (inside.project / "alias").symlink_to("appsettings.json")
    write(inside.config / "opencode.json", {"permission": {"read": {"*": "allow", "appsettings.json": "deny"}}})
    return tools.repository_tools(str(inside.project))


@pytest.mark.parametrize(
    ("tool", "arguments", "expected"),
    [
        ("read", {"path": "a.py"}, "1: shown"),
        ("read", {"path": "appsettings.json"}, "Error: appsettings.json is withheld by the user's read rules"),
        ("read", {"path": "alias"}, "Error: alias is withheld by the user's read rules"),
        ("glob", {"pattern": "*"}, "a.py"),
        ("grep", {"pattern": "hidden|shown"}, "a.py:1: shown"),
    ],
)
def test_a_file_that_the_user_denies_reading_is_withheld(guarded, tool, arguments, expected):
    assert guarded.run(f"repo_{tool}", arguments).rstrip(".") == expected
    assert asyncio.run(guarded.look(f"repo_{tool}", arguments)).rstrip(".") == expected


def test_a_hard_link_to_a_secret_file_is_withheld(inside):
    os.link(write(inside.project / ".env", "hidden\n"), inside.project / "notes.txt")
    repository = tools.RepositoryTools(str(inside.project))
    assert "hidden" not in repository.run("repo_read", {"path": "notes.txt"})
    assert "hidden" not in repository.run("repo_grep", {"pattern": "."})


TEXTS = {
    "plain.txt": "def name(x):\n    return x[0] + 12\n",
    "crlf.txt": "first\r\nlast\r\n",
    "sub/accents.txt": "café naïve\nÉCOLE 日本語 ٣\n",
    "sub/odd [1]:.TXT": "a{b} - c\\d\ttab",
    "sub/latin.txt": b"caf\xe9 noir\n",
}
PATTERNS = r"""
    name\(\w+\) ^last$ t$ caf.\s ^\w+\s\w+$ ^.{4}\sn \bnaïve\b é\b (?i)école (?i)DEF 日本+語 [日月]本 \s\d$ [^a-z]COLE
    na[^x]ve x\[0] a{b} c\\d\t (?<!x)name caf(?!e) (?<=def\s)name (?P<n>fir|la)st \d{2} \d{,2}$ (t)a.*\1?b \Afirst
    \u00e9 \xe9 caf\W []x]\) ^\s+?return nowhere (?x)n\ a -
""".split()


@pytest.fixture(params=["work tree", "revision"])
def tools_for(inside, request, tmp_path_factory):
    def make():
        if request.param == "work tree":
            return tools.RepositoryTools(str(inside.project))
        checkout = tools.Checkout(".", str(tmp_path_factory.mktemp("scratch")))
        return checkout.tools({"": checkout.snapshot(), tools.BASE: checkout.head}, [])

    return make


def test_git_narrows_a_search_without_changing_what_it_finds(inside, tools_for, monkeypatch):
    inside.commit(TEXTS)
    calls = [{"pattern": pattern} for pattern in PATTERNS]
    calls += [{"pattern": "a", "include": each} for each in ("*.txt", "odd [1]*", "sub/{l,x}*", "?rlf.*")]
    calls += [{"pattern": "a", "path": each} for each in ("sub", "sub/", "plain.txt", "base:sub", "missing")]
    narrowed = [tools_for().run("repo_grep", call) for call in calls]
    assert narrowed.count("Nothing found.") <= 3
    monkeypatch.setattr(tools, "GIT_SEARCH", ["grep", "--as-if-it-lacked-pcre"])
    monkeypatch.setattr(tools, "wider_pathspecs", lambda pattern: [])
    repository = tools_for()
    assert narrowed == [repository.run("repo_grep", call) for call in calls]


@pytest.mark.parametrize("path", ["", "sub"])
def test_a_search_opens_only_the_files_that_match(inside, tools_for, path):
    inside.commit(TEXTS)
    repository, opened = tools_for(), set()
    content = repository.content
    repository.content = lambda name: opened.add(name) or content(name)
    assert "naïve" in repository.run("repo_grep", {"pattern": r"\bna\w+ve$", "path": path})
    assert opened == {"sub/accents.txt"}


def test_neither_settings_nor_attributes_steer_a_search(inside, tools_for):
    inside.commit({"kept.log": "word\n", "sub/a.lock": "word\n", "b.py": "word\n"})
    inside.commit({".gitignore": "*.log\n", ".gitattributes": "*.lock -diff\n*.py diff=own\n"})
    write(inside.project / "new.py", "word\n")
    write(inside.project / "ignored.log", "word\n")
    repository = tools_for()
    marker = inside.root / "ran"
    settings = dict.fromkeys(("diff.own.textconv", "core.fsmonitor", "core.pager"), f"touch {marker}; cat")
    settings.update({"color.grep": "always", "grep.fullName": "true", "submodule.recurse": "true"})
    for key, value in settings.items():
        inside.git("config", key, value)
    found = repository.run("repo_grep", {"pattern": "word"}).split("\n")
    assert found == [f"{name}:1: word" for name in ("b.py", "kept.log", "new.py", "sub/a.lock")]
    assert repository.run("repo_grep", {"pattern": "word", "path": "sub"}) == "sub/a.lock:1: word"
    assert not marker.exists()


def test_a_search_does_not_enter_a_repository_within(inside):
    inner = inside.new_project("project/inner")
    write(inner / ".git/info/exclude", "private.txt\n")
    write(inner / "private.txt", "word\n")
    assert tools.RepositoryTools(str(inside.project)).run("repo_grep", {"pattern": "word"}) == "Nothing found."


@pytest.mark.parametrize("folder", ["src/lib", "app/[id]", "node_modules/left"])
@pytest.mark.parametrize("include", ["", "*.js"])
def test_a_search_finds_its_matches_in_a_folder_two_levels_down(inside, tools_for, folder, include):
    inside.commit({".gitignore": "node_modules\n"})
    write(inside.project / folder / "a.JS", "word\n")
    found = tools_for().run("repo_grep", {"pattern": "word", "path": folder, "include": include})
    assert found == f"{folder}/a.JS:1: word"
