"""The YAML reader agrees with PyYAML or refuses with a line, and its edits keep every other byte."""

import random
import re

import pytest
import yaml

import opencode_tools as tools


class Reference(yaml.SafeLoader):
    """PyYAML with the scalars of YAML 1.2, and keys that are always text."""

    yaml_implicit_resolvers = {}

    def construct_mapping(self, node, deep=False):
        return {key.value: self.construct_object(value, True) for key, value in node.value}


for kind, pattern in {
    "null": "|~|null|Null|NULL",
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": "[-+]?[0-9]+",
    "float": r"[-+]?(\.[0-9]+|[0-9]+\.[0-9]*)([eE][-+]?[0-9]+)?",
}.items():
    Reference.add_implicit_resolver(f"tag:yaml.org,2002:{kind}", re.compile(rf"(?:{pattern})\Z"), None)
Reference.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value))

WORDS = [
    *"a b/c:high on off it's é 日本 # - : , [ } \" \\ | > * 1 true @x".split(),
    " ",
    "  ",
    "\n",
    "\n\n",
    ": ",
    " #",
]
FRAGMENTS = [
    *["a: ", "b:", "c: x", "- ", "-", "\n", "\n", "\n  ", "\n  ", "\n    ", "\n ", " ", "word", "x:y", "12", "1.5"],
    *[
        "|",
        ">",
        "|-",
        ">+",
        "|2",
        ">1-",
        "[",
        "]",
        "{",
        "}",
        ", ",
        "'",
        '"',
        "''",
        "\\n",
        "\\",
        " # c",
        "#",
        "---",
        "~",
    ],
    *["k: |\n  t\n", "k: >\n  t\n\n   u\n", "'q': ", "...", "?", "&", "[a, b]", "{a: b}", ":"],
]


def read(text):
    return tools.YamlReader(text).document()


def generated(chance, depth=0):
    kind = chance.randrange(2 if depth == 0 else 0, 4 if depth < 3 else 2)
    if kind == 0:
        return chance.choice([None, True, False, 7, -3, 0.5, ""])
    if kind == 1:
        return "".join(chance.choices(WORDS + ["several plain words "] * 6, k=chance.randrange(1, 8)))
    items = [generated(chance, depth + 1) for _ in range(chance.randrange(4))]
    return items if kind == 2 else {f"{chance.choice(['key', 'a b', 'x/*'])}{at}": v for at, v in enumerate(items)}


def dumped(chance, value):
    class Writer(yaml.SafeDumper):
        def ignore_aliases(self, _data):
            return True

    def styled(writer, text):
        styles = [None, "'", '"'] if re.fullmatch(r"(key|a b|x/\*)\d", text) else [None, None, "'", '"', "|", ">"]
        return writer.represent_scalar("tag:yaml.org,2002:str", text, chance.choice(styles))

    Writer.add_representer(str, styled)
    return yaml.dump(
        value,
        Dumper=Writer,
        default_flow_style=chance.choice([False, False, None, True]),
        width=chance.choice([20, 80]),
        indent=chance.choice([2, 3, 4]),
        allow_unicode=chance.random() < 0.5,
        explicit_start=chance.random() < 0.2,
        line_break=chance.choice(["\n", "\r\n"]),
    )


@pytest.mark.slow
def test_generated_documents_are_read_as_pyyaml_reads_them():
    chance = random.Random(1)
    for _ in range(2500):
        text = dumped(chance, generated(chance))
        assert read(text) == yaml.load(text, Reference), text


@pytest.mark.slow
def test_random_text_is_read_as_pyyaml_reads_it_or_refused_with_a_line():
    chance, agreed = random.Random(2), 0
    for _ in range(20000):
        text = "".join(chance.choices(FRAGMENTS, k=chance.randrange(1, 10)))
        try:
            ours = read(text)
        except tools.FormatProblem as problem:
            assert re.match(r"line \d+: ", str(problem)), text
            continue
        try:
            theirs = yaml.load(text, Reference)
        except yaml.YAMLError:
            continue  # PyYAML refuses some of YAML 1.2, such as ? inside brackets
        assert ours == theirs, text
        agreed += 1
    assert agreed > 3000


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("a: on\nb: off\nc: no", {"a": "on", "b": "off", "c": "no"}),
        ("model: a/b:high # why\nurl: http://x/#y", {"model": "a/b:high", "url": "http://x/#y"}),
        ("a:\n- 1\n- b: [x, {y: z},]\n", {"a": [1, {"b": ["x", {"y": "z"}]}]}),
        ("a: |2-\n    deep\n  shallow\n", {"a": "  deep\nshallow"}),
        ("a: >+\n  one\n  two\n\n", {"a": "one two\n\n"}),
        ("\ufeff---\r\na: |\r\n  x\r\n...\r\n", {"a": "x\n"}),
        ("a:\tb\t# tab", {"a": "b"}),
        ("# nothing\n", None),
    ],
)
def test_what_people_write(text, value):
    assert read(text) == value


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("b: &x 1", "anchors"),
        ("b: *x", "anchors"),
        ("b: !!str 1", "tags"),
        ("<<: {c: 1}", "merge keys"),
        ("? b", "expected `key: value`"),
        ("a: 2", "appears twice"),
        ("---", "only one document"),
        ("\tb: 1", "tab"),
        ("b: note: this", "quotes"),
        ("b: @./file.md", "quote it"),
        ("b: 'open", "never closed"),
        ("b: [1, 2", "never closed"),
        ('b: "C:\\dir"', "unknown escape"),
        ("b: | text", "only a comment"),
    ],
)
def test_anything_else_is_refused_with_its_line(line, cause):
    with pytest.raises(tools.FormatProblem, match=f"^line 2: .*{re.escape(cause)}"):
        read("a: 1\n" + line)


@pytest.mark.parametrize(
    ("opening", "count", "cause"),
    [
        ("[", 10**5, "nested deeper"),
        ("- ", 10**5, "nested deeper"),
        ("{a: ", 10**5, "nested"),
        ("a", 1 << 21, "longer"),
    ],
)
def test_the_limits_are_refused(opening, count, cause):
    with pytest.raises(tools.FormatProblem, match=cause):
        read(opening * count)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head", "piece", "tail"),
    [
        ("a: x", " ", "y"),
        ("a: x", " ", ""),
        ("a: x", "\n", ""),
        ("a: x", "\n  word", ""),
        ("a: '", " ", "'"),
        ('a: "', "\\\n  ", '"'),
        ("a: [", "item, ", "]"),
        ("a: >\n", "  line\n", ""),
        ("a:\n", "- item  \n", ""),
        ("a: 1\n", "# c\n", ""),
    ],
)
def test_time_is_linear_up_to_the_limit(head, piece, tail):
    assert list(read(head + piece * (900_000 // len(piece)) + tail)) == ["a"]


MODEL, ENABLED = ("modelRoles", "advisor"), ("advisors", 0, "enabled")


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize(
    ("path", "before", "after"),
    [
        (MODEL, "# mine\n", "# mine\nmodelRoles:\n  advisor: p/m:high\n"),
        (MODEL, "a: 1 # é\n", "a: 1 # é\nmodelRoles:\n  advisor: p/m:high\n"),
        (MODEL, "a: |\n  x", "modelRoles:\n  advisor: p/m:high\na: |\n  x"),
        (MODEL, "a: 1\n...\n", "modelRoles:\n  advisor: p/m:high\na: 1\n...\n"),
        (MODEL, "{}\n", "{modelRoles: {advisor: p/m:high}}\n"),
        (MODEL, "modelRoles:  # who\na: 1\n", "modelRoles:  # who\n  advisor: p/m:high\na: 1\n"),
        (MODEL, "modelRoles:\n    advisor:   'x/y'  # c\n", "modelRoles:\n    advisor:   p/m:high  # c\n"),
        (MODEL, "modelRoles:\n  advisor:\n", "modelRoles:\n  advisor: p/m:high\n"),
        (MODEL, "modelRoles:\n  advisor: >-\n    x/y\na: 1\n", "modelRoles:\n  advisor: p/m:high\na: 1\n"),
        (MODEL, "modelRoles: { smol: x }\n", "modelRoles: {advisor: p/m:high,  smol: x }\n"),
        (ENABLED, "advisors:\n  - name: A # c\n", "advisors:\n  - name: A # c\n    enabled: false\n"),
        (ENABLED, "advisors:\n- tools:\n  - read\n", "advisors:\n- enabled: false\n  tools:\n  - read\n"),
        (ENABLED, "advisors:\n- {name: A, enabled: true}\n", "advisors:\n- {name: A, enabled: false}\n"),
    ],
)
def test_an_edit_keeps_every_other_byte(path, before, after, newline, mark):
    changed = tools.yaml_set(mark + before.replace("\n", newline), path, "p/m:high" if path == MODEL else False)
    assert changed == mark + after.replace("\n", newline)


@pytest.mark.slow
def test_an_edit_of_any_generated_document_changes_one_value():
    chance = random.Random(3)
    for _ in range(400):
        entry = {"key0": generated(chance, 1), **chance.choice([{}, {"key1": generated(chance, 2)}])}
        text = dumped(chance, {"key0": generated(chance, 1), "key1": [entry], "key2": generated(chance, 1)})
        document = {**yaml.load(text, Reference), "modelRoles": {"advisor": "a b/#c"}}
        document["key1"][0]["enabled"] = False
        changed = tools.yaml_set(tools.yaml_set(text, ("key1", 0, "enabled"), False), MODEL, "a b/#c")
        assert yaml.load(changed, Reference) == document, text
        remaining = iter(changed)
        assert all(character in remaining for character in text), text
