"""JSON with comments: reading it, its limits, and edits that keep the rest of the text."""

import json
import random

import pytest
from harness.sandbox import write

import opencode_tools as tools

SCALARS = [1, -2.5, True, None, "", "é", "// no", "/* no */", ",]", '"', "\\", "a\nb"]
COMMENTS = ['// "a", }', "/* , ] \n // */", "/**/"]
GAPS = ["", "", " ", "\n  ", "\r\n\t", COMMENTS[0] + "\n", *COMMENTS[1:]]


def random_value(pick, depth=0):
    kind = pick.choice([dict, list, None]) if 0 < depth < 3 else None if depth else dict
    children = [random_value(pick, depth + 1) for _ in range(pick.randint(0, 3))] if kind else []
    if kind is dict:
        return dict(zip(pick.sample(["a", "b//", 'c"', "é"], 3), children))
    return children if kind else pick.choice(SCALARS)


def as_saved(pick, value):
    def gap():
        return pick.choice(GAPS)

    if not isinstance(value, (dict, list)):
        return gap() + json.dumps(value) + gap()
    if isinstance(value, dict):
        brackets, entries = "{}", [f"{as_saved(pick, key)}:{as_saved(pick, each)}" for key, each in value.items()]
    else:
        brackets, entries = "[]", [as_saved(pick, each) for each in value]
    trailing = pick.choice(["", ","]) if entries else ""
    return gap() + brackets[0] + ",".join(entries) + trailing + gap() + brackets[1] + gap()


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("", {}),
        ("\ufeff// only a comment", {}),
        ('\ufeff{"a": 1}\r\n', {"a": 1}),
        ('{"a": "http://x/*", // one\r"b": [1, /* two */],}', {"a": "http://x/*", "b": [1]}),
        ('{"a": 1, "a": 2}', {"a": 2}),
    ],
)
def test_text_is_read_as_people_save_it(text, value):
    assert tools.parse_jsonc(text) == value


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('// a\n{"a" 1}', "line 2, column 6"),
        ("{}\n/* open", "line 2: a comment is never closed"),
        ("/*/", "never closed"),
        ("[,]", "not valid JSON"),
        ("[1,,]", "not valid JSON"),
        ("{'a': 1}", "not valid JSON"),
        ("[NaN]", "NaN is not a number"),
        ("[" * 65 + "]" * 65, "deeper than 64"),
        ('{"a":' * 1000000, "deeper than 64"),
    ],
    ids=range(9),
)
def test_bad_text_is_refused_with_the_cause(text, cause):
    with pytest.raises(tools.FormatProblem, match=cause):
        tools.parse_jsonc(text)


def test_the_limits_themselves_are_accepted(tmp_path):
    assert tools.parse_jsonc("[" * 64 + "1" + "]" * 63 + ",[]]")
    path = str(write(tmp_path / "full.json", " " * (tools.MAX_FILE_BYTES - 2) + "{}"))
    assert tools.parse_file(path, tools.parse_jsonc) == {}
    write(path, " " * tools.MAX_FILE_BYTES + "{}")
    with pytest.raises(tools.FormatProblem, match="larger than"):
        tools.parse_file(path, tools.parse_jsonc)


@pytest.mark.slow
@pytest.mark.parametrize("unit", ['"', '\\"', '"\\\n', "/*", "/* ", "/", ", ", " ", "[ ", "{env:"])
def test_hostile_text_takes_linear_time(unit):
    with pytest.raises(tools.FormatProblem):
        tools.parse_jsonc(tools.substitute("x[," + unit * 300000 + "x", "", with_files=False))


def test_fuzzed_text_is_read_rightly_and_when_damaged_is_read_or_refused():
    pick, refused = random.Random(1), 0
    for _ in range(2000):
        value = random_value(pick)
        text = as_saved(pick, value)
        assert tools.parse_jsonc(text) == value, text
        at = pick.randrange(len(text))
        try:
            tools.parse_jsonc(text[:at] + pick.choice(["", *'"\\/*,{]\n\0']) + text[at + pick.randint(0, 2) :])
        except tools.FormatProblem:
            refused += 1
    assert 500 < refused < 2000


@pytest.mark.slow
def test_fuzzed_edits_change_one_entry_and_keep_the_comments_around_it():
    pick = random.Random(2)
    for _ in range(2000):
        value, new = random_value(pick), random_value(pick, 1)
        text, key = as_saved(pick, value), pick.choice([*value, None])
        inserted = tools.json_insert(text, (), "new", new, key)
        keys = list(value)
        keys.insert(keys.index(key) + 1 if key else len(keys), "new")
        assert list(tools.parse_jsonc(inserted).items()) == [(each, value.get(each, new)) for each in keys], text
        removed = tools.json_remove(inserted, ("new",))
        assert tools.parse_jsonc(removed) == value, inserted
        assert [removed.count(each) for each in COMMENTS] == [text.count(each) for each in COMMENTS]
        if key:
            assert tools.parse_jsonc(tools.json_replace(text, (key,), new)) == {**value, key: new}
            assert list(tools.parse_jsonc(tools.json_remove(text, (key,)))) == [each for each in value if each != key]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ('{"a": 1}', '{"a": 1, "b": 2}'),
        ('{\n\t"a": 1 // one\n}', '{\n\t"a": 1, // one\n\t"b": 2\n}'),
        ('{\r\n  "a": 1,\r\n}\r\n', '{\r\n  "a": 1,\r\n  "b": 2,\r\n}\r\n'),
    ],
)
def test_an_entry_is_added_in_the_files_own_style_and_removed_without_a_trace(before, after):
    assert tools.json_insert(before, (), "b", 2) == after
    assert tools.json_remove(after, ("b",)) == before
