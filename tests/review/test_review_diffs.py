"""Reading a diff, splitting it into bundles, and finding quoted code in it."""

import random

import pytest

import opencode_tools as tools

HEADER = "diff --git a/{0} b/{0}\n--- a/{0}\n+++ b/{0}\n"
SAMPLE = (
    HEADER.format("a.py")
    + "@@ -1,5 +1,6 @@\n total = 0\n+subtotal = 0\n \n-check(old)\n+check(new,\n+      more)\n done()\n"
    + "@@ -40,2 +41,3 @@ def f():\n done()\n+done()\n+-negated\n\\ No newline at end of file\n"
    + HEADER.format("b.py")
    + "@@ -0,0 +1,2 @@\n+first\n+only_in_b()\n"
)
PIECES = [
    *SAMPLE.splitlines(keepends=True),
    *("diff --git ", '"', "\\", "\\377", "\\9", "\n", "\r", "\0", "\udcff", "@@", "rename from ", "rename to ", " b/"),
    *("@@ -1 +" + "9" * 5000 + " @@\n", "Binary files a and b differ\n", "@@ -0 +0 @@\n"),
]


def added(name, lines=1):
    return HEADER.format(name) + f"@@ -0,0 +1,{lines} @@\n" + "".join(f"+line {n}\n" for n in range(lines))


def locator_of(files, root):
    return tools.Locator(files, tools.RepositoryTools(str(root)), {})


def line_of(quote, files, root):
    finding = tools.Finding("F1", "confirmed", "high", "title", "x", None, quote, "why")
    return locator_of(files, root).anchor(finding).line


@pytest.fixture
def select(inside, tmp_path_factory):
    """Sort the files of a diff, as those of a change between two empty trees."""
    checkout = tools.Checkout(".", str(tmp_path_factory.mktemp("scratch")))
    repository = checkout.tools(dict.fromkeys(("", tools.BASE), checkout.empty), ())
    return lambda files: tools.Selection(checkout, repository, files)


@pytest.mark.parametrize(
    ("header", "paths"),
    [
        ("a/x y.py b/x y.py", ("x y.py", "x y.py")),
        ("a/x b/y b/x b/y", ("x b/y", "x b/y")),
        ('"a/\\303\\251\\t\\"" "b/\\303\\251\\t\\""', ('é\t"', 'é\t"')),
        ('"a/\\377" "b/\\377"', ("\udcff", "\udcff")),
        ('a/old b "b/n\\new"\nrename from old b\nrename to "n\\new"', ("n\new", "old b")),
    ],
)
def test_names_are_read_as_git_writes_them(header, paths):
    assert [each[:2] for each in tools.parse_diff(f"diff --git {header}\n")] == [paths]


def test_the_files_make_up_the_diff_and_content_cannot_start_one():
    diff = SAMPLE + added("c.patch") + "+diff --git a/x b/x\n+rename to y\n+x\rdiff --git a/y b/y\n"
    files = tools.parse_diff(diff)
    assert [each.path for each in files] == ["a.py", "b.py", "c.patch"] and tools.diff_text(files) == diff


@pytest.mark.parametrize(
    ("path", "quote", "place"),
    [
        ("a.py", "total = 0", ("a.py", 1)),
        ("a.py", "check(new, more)", ("a.py", 4)),
        ("a.py", "+check(new,\n+      more)", ("a.py", 4)),
        ("a.py", "4: check(new,\n5:       more)", ("a.py", 4)),
        ("a.py", "4: +check(new,\n5: +      more)", ("a.py", 4)),
        ("base:a.py", "subtotal", ("a.py", 2)),
        ("a.py", "-check(old)\n+check(new,", ("a.py", 4)),
        ("a.py", "```python\ncheck(new,\n```", ("a.py", 4)),
        ("a.py", "check(old)", ("a.py", 4)),
        ("a.py", "done()", ("a.py", 42)),
        ("a.py", "-negated", ("a.py", 43)),
        ("b/a.py:99", "`subtotal`", ("a.py", 2)),
        ("a.py", "only_in_b()", ("b.py", 2)),
        ("./caller.py", "call(a)", ("caller.py", 2)),
        ("a.py", "nowhere()", ("a.py", None)),
        ("a.py", "0", ("a.py", None)),
        ("a.py", "", ("a.py", None)),
        (".env", "PLAIN=hidden", (".env", None)),
        ("../outside.py", "call(a)", ("../outside.py", None)),
        ("nul\0", "call(a)", ("nul\0", None)),
    ],
)
def test_a_quote_is_anchored(tmp_path, path, quote, place):
    root = tmp_path / "root"
    root.mkdir()
    for name, text in {"caller.py": "\ncall(a)\n", "../outside.py": "call(a)\n", ".env": "PLAIN=hidden\n"}.items():
        (root / name).write_text(text)
    finding = tools.Finding("F1", "confirmed", "high", "title", path, None, quote, "why")
    anchored = locator_of(tools.parse_diff(SAMPLE), root).anchor(finding)
    assert (anchored.path, anchored.line, anchored.status) == (*place, "confirmed" if place[1] else "reference")


def test_a_test_joins_the_file_that_it_is_named_after():
    names = "tests/test_pay.py web/cart.ts spec/cart.spec.ts src/pay.py src/zoo.py t/ZooTest.java tests/latest.py"
    (bundle,) = tools.bundles_of(tools.parse_diff("".join(map(added, names.split()))), 10000)
    order = [each.path for each in bundle]
    for pair in (("tests/test_pay.py", "src/pay.py"), ("web/cart.ts", "spec/cart.spec.ts")):
        assert abs(order.index(pair[0]) - order.index(pair[1])) == 1


@pytest.mark.parametrize("limit", [1, 30, 60, 200, 10000])
def test_splitting_keeps_every_line_and_its_number(limit):
    for file in tools.parse_diff(SAMPLE + added("long.py", 100) + "@@ -500,2 +0,0 @@\n-gone\n-too\n"):
        pieces = [list(piece.numbered()) for piece in tools.split_file(file, limit)]
        assert all(pieces) and [line for piece in pieces for line in piece] == list(file.numbered())


@pytest.mark.parametrize(("file_count", "line_count"), [(1, 20), (1, 200), (4, 4)])
def test_bundles_are_measured_in_bytes(file_count, line_count):
    diff = "".join(added(f"{n}.py", line_count) for n in range(file_count)).replace("line", "語" * 30)
    bundles = tools.bundles_of(tools.parse_diff(diff), 1000)
    texts = [tools.diff_text(bundle) for bundle in bundles]
    assert max(len(text.encode()) for text in texts) <= 1000 + len(HEADER) + len("@@ -100 +100 @@ (continued)")
    assert "".join(texts).count("語") == diff.count("語")


def test_the_limit_of_a_diff_is_in_bytes(monkeypatch):
    diff = SAMPLE.replace("total", "合計")
    monkeypatch.setattr(tools, "MAX_DIFF_BYTES", len(diff.encode()))
    assert tools.parse_diff(diff)
    with pytest.raises(tools.FormatProblem, match="larger than"):
        tools.parse_diff(diff + "\n")


def test_a_diff_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(tools, "MAX_DIFF_BYTES", len(SAMPLE) - 1)
    with pytest.raises(tools.FormatProblem, match="larger than"):
        tools.parse_diff(SAMPLE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("opening", "unit", "count"),
    [
        ("", "diff --git a/x b/x\n", 30000),
        ('diff --git "', "\\", 1000000),
        ("diff --git a/", "a.", 1000000),
        ("diff --git a/", "/", 1000000),
        ("diff --git a/x b/x\n", "Binary files ", 200000),
        ("diff --git a/x b/x\n", "rename to x\n", 200000),
        ("diff --git a/x b/x\n", "@@ -1 +1 @@\n", 200000),
        ("diff --git a/x b/x\n@@ -1 +1 @@\n", "+\n", 300000),
        ("diff --git a/x b/x\n", "@@ -1 +1 @@\n+\n", 200000),
        ("diff --git a/x b/x\n@@ -1 +1 @@\n+", "a", 3000000),
    ],
)
def test_time_is_linear(tmp_path, select, opening, unit, count):
    files = tools.parse_diff(opening + unit * count)
    selection = select(files)
    assert len(selection.files) + len(selection.skipped) == len(files)
    assert sum(map(len, tools.bundles_of(files, 80000))) >= len(files)
    assert line_of("a" * 1000 + "b", files[:1], tmp_path) is None


@pytest.mark.slow
def test_any_text_is_read_without_an_error(tmp_path, select):
    chance = random.Random(6)
    for _ in range(1500):
        diff = "diff --git " + "".join(chance.choices(PIECES, k=chance.randrange(30)))
        files = tools.parse_diff(diff)
        assert tools.diff_text(files) in (diff, diff + "\n")
        shown = select(files).files
        pieces = [piece for bundle in tools.bundles_of(shown, chance.randrange(1, 200)) for piece in bundle]
        assert sorted(line for each in pieces for line in each.numbered()) == sorted(
            line for each in shown for line in each.numbered()
        )
        line = line_of(chance.choice(PIECES), files, tmp_path)
        assert line is None or line >= 1


def test_a_diff_is_cut_by_its_bytes_and_between_characters():
    files = tools.parse_diff("diff --git a/a.py b/a.py\n--- a/a.py\n+++ b/a.py\n@@ -0,0 +1 @@\n+" + "語" * 100 + "\n")
    shown, _, notice = tools.diff_text(files, 150).rpartition("\n")
    assert 147 < len(shown.encode()) <= 150 and shown.endswith("語") and "cut here" in notice


def test_misquoted_findings_index_each_file_only_once(tmp_path, monkeypatch):
    files = tools.parse_diff("".join(added(f"{number}.py", 5) for number in range(10)))
    read, numbered = [], tools.FileDiff.numbered
    monkeypatch.setattr(tools.FileDiff, "numbered", lambda file: read.append(file) or numbered(file))
    locator = locator_of(files, tmp_path)
    for number in range(20):
        assert not locator.anchor(tools.Finding("", "", "high", "title", "0.py", 3, f"nowhere({number})", "")).line
    assert len(read) <= 3 * len(files)  # its new code, its old code, and both
