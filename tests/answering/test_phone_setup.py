"""Setting up the phone and a check, and trying the phone against a real ntfy server."""

import io
import json
import re
import stat
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
from harness import ntfy
from harness.ntfy import App, serving
from harness.programs import stand_in
from harness.sandbox import write

import opencode_tools as tools

SERVER = "http://127.0.0.1:9"  # `setup` and `doctor` connect to nothing


@pytest.fixture
def run(inside, capsys, monkeypatch):
    """Run a command in this process, beside a stand-in for OpenCode, and return all that it printed."""

    async def catalog():
        return tools.Catalog({"p/big": tools.ModelOffer((), (0, 0))}, "p/big", "p/big")

    async def model_for(name, conversation_model):
        return (await catalog()).find_or_usual(name, conversation_model)

    @asynccontextmanager
    async def private_server(*_):
        yield SimpleNamespace(catalog=catalog, model_for=model_for)

    def run(words, status=0):
        returned = tools.dispatch(words.split())
        said = "".join(capsys.readouterr())
        assert returned == status, said
        return said

    stand_in(inside, "opencode", "print('2.2.5')")
    monkeypatch.setenv("PATH", str(inside.bin))
    monkeypatch.setattr(tools, "USUAL_PROGRAM_FOLDERS", ())
    monkeypatch.setattr(tools, "OWN_SECRETS", set())
    monkeypatch.setattr(tools, "private_server", private_server)
    return run


@pytest.fixture(scope="module")
def protected(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("ntfy"), ntfy.TOKEN) as server:
        yield server


def setting(name):
    return tools.load_settings(".")[name]


def test_setup_makes_an_unguessable_topic_in_a_private_file_and_keeps_it_the_next_time(inside, run):
    inside.configure(notify=True)
    said = run(f"setup --yes --phone {SERVER}")
    url = setting("ntfy.url")
    assert re.fullmatch(re.escape(SERVER) + "/opencode-tools-[0-9a-f]{32}", url) and f"subscribe to {url}" in said
    assert stat.S_IMODE((inside.config / "opencode-tools.json").stat().st_mode) == 0o600
    run(f"setup --yes --phone {SERVER}/")
    assert setting("ntfy.url") == url
    examined = run("doctor") + run("doctor --format json")
    assert "your topic at 127.0.0.1" in examined and url[-32:] not in examined


def test_adding_a_phone_widens_no_level_that_was_chosen_for_one_project(inside, run):
    run("setup --yes --here --level routine")
    before = json.loads((inside.config / "opencode-tools.json").read_text())
    run(f"setup --yes --phone {SERVER}")
    after = json.loads((inside.config / "opencode-tools.json").read_text())
    assert after == {**before, "ntfy": {"url": setting("ntfy.url")}} and "reviewer" not in after


def test_a_topic_that_the_user_names_is_only_the_start_of_ours(run):
    run(f"setup --yes --phone {SERVER}/mine")
    assert re.fullmatch(re.escape(SERVER) + "/mine-[0-9a-f]{32}", setting("ntfy.url"))


@pytest.mark.parametrize("address", ["ftp://127.0.0.1", "http://me:secret@127.0.0.1", f"{SERVER}/a/b", f"{SERVER}?x"])
def test_setup_refuses_what_is_no_ntfy_server(run, address):
    with pytest.raises(tools.UsageProblem, match="--phone takes"):
        run(f"setup --yes --phone {address}")
    assert not setting("ntfy.url")


def test_setup_makes_no_topic_under_opencode(run, monkeypatch):
    monkeypatch.setenv("OPENCODE", "1")
    with pytest.raises(tools.Problem, match="runs under OpenCode"):
        run(f"setup --yes --phone {SERVER}")
    assert not setting("ntfy.url")


def test_a_short_topic_is_warned_of_and_a_mistaken_one_is_not_repeated(inside, run):
    inside.configure(notify=True, ntfy={"url": f"{SERVER}/mine"})
    assert "whoever guesses your topic" in run("setup --yes")
    for url in (f"{SERVER}/my-very-private-topic?x=1", "127.0.0.1/my-very-private-topic"):
        inside.configure(notify=True, ntfy={"url": url})
        said = run("doctor", status=1)
        assert "ntfy.url" in said and "my-very-private-topic" not in said


def test_a_repository_cannot_send_the_alerts_elsewhere_even_when_trusted(inside, run):
    write(inside.project / ".opencode" / "opencode-tools.json", {"ntfy": {"url": f"{SERVER}/theirs"}})
    run("trust")
    assert not setting("ntfy.url")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"Makefile": "test: all\n", "go.mod": ""}, "make test"),
        ({"Makefile": "all:\n", "go.mod": ""}, "go test ./..."),
        ({"package.json": {"scripts": {"test": "vitest"}}, "yarn.lock": ""}, "yarn test"),
        ({"package.json": {"scripts": {"test": 'echo "Error: no test specified" && exit 1'}}}, ""),
        ({"package.json": {}, "Cargo.toml": ""}, "cargo test"),
        ({"pyproject.toml": "[tool.pytest.ini_options]\n"}, "pytest"),
        ({"README.md": ""}, ""),
    ],
)
def test_the_usual_test_command_is_known_by_the_projects_files(inside, monkeypatch, files, expected):
    monkeypatch.setattr(tools, "missing_program", lambda *_: "")
    for name, content in files.items():
        write(inside.project / name, content)
    assert tools.usual_check(str(inside.project)) == expected


def test_with_yes_setup_only_proposes_the_check_in_a_form_that_works(inside, run, monkeypatch):
    inside.commit({"Makefile": "test:\n"})
    monkeypatch.setattr(tools, "missing_program", lambda *_: "")
    proposal = re.search(r'"projects": .*', run("setup --yes"))[0]
    assert not setting("checks.commands")
    inside.configure(**json.loads(f"{{{proposal}}}"))
    assert list(setting("checks.commands")) == ["make test"]
    assert "make test" not in run("setup --yes")


@pytest.mark.parametrize(("typed", "expected"), [("y", ["make test"]), ("", [])])
def test_on_a_terminal_a_typed_yes_sets_the_check_for_this_project_alone(inside, run, monkeypatch, typed, expected):
    inside.commit({"Makefile": "test:\n"})
    monkeypatch.setattr(tools, "missing_program", lambda *_: "")
    monkeypatch.setattr(tools, "is_interactive", lambda: True)
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{typed}\ny\n"))
    assert "Run `make test` in this project" in run("setup --level advise")
    assert list(setting("checks.commands")) == expected
    assert not tools.load_settings(str(inside.new_project("other")))["checks.commands"]


@pytest.mark.parametrize(
    ("token", "complaint"), [(ntfy.TOKEN, ""), ("tk_" + "x" * 29, "answered 401"), ("", "ACCESS, which is not set")]
)
def test_notify_test_reaches_the_phone_or_says_why_not(inside, run, monkeypatch, protected, token, complaint):
    phone = App(protected)
    inside.configure(notify=True, notifySound=False, ntfy={"url": phone.url, "tokenEnv": "ACCESS"})
    monkeypatch.setenv("ACCESS", token)
    said = run("notify test unsafe", status=1 if complaint else 0)
    assert complaint in said and phone.topic not in said
    assert len(phone.alerts("This is a test.")) == (not complaint)


def test_the_longest_alert_in_another_alphabet_is_taken_by_the_server(inside, run, monkeypatch, protected):
    phone = App(protected)
    inside.configure(ntfy={"url": phone.url, "tokenEnv": "ACCESS"})
    monkeypatch.setenv("ACCESS", ntfy.TOKEN)
    request, reason = "я" * (tools.MAX_PHONE_BYTES // 2), "я" * 300
    alert = tools.Alert.about("unsafe", "я" * 80, "", ".")._replace(message=f"{request}\n\n{reason}")
    tools.run_async(tools.send_to_phone(tools.load_settings("."), alert, {"Allow": "a" * 32, "Deny": "b" * 32}))
    assert phone.alert(request)["message"] == alert.message


def test_the_question_for_a_model_says_what_none_does_not_stop(inside, capsys, monkeypatch):
    monkeypatch.setattr(tools, "ask_user", lambda *_: "none")
    tools.ask_for_model("", tools.load_settings("."))
    said = capsys.readouterr().out
    assert "only stops approvals by a model" in said and "small model" in said


def test_adding_a_phone_says_what_keeps_it_from_working(inside, run):
    settings = {"reviewer": {"autoApprove": "rules"}}
    write(inside.config / "opencode-tools.json", settings)
    assert "is not installed" in run(f"setup --yes --phone {SERVER}")
    write(inside.config / "opencode-tools.json", {**settings, "ntfy": {"tokenEnv": 3}})
    with pytest.raises(tools.Problem, match="tokenEnv"):
        run(f"setup --yes --phone {SERVER}")
