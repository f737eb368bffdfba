"""The audit, against the databases that the real binaries write and the patches that they then read."""

import re
from contextlib import closing

import pytest
from harness import until
from harness.answers import day_file, distinct_runs
from harness.model import Call, ScriptedModel, shell
from harness.sandbox import Sandbox, write
from harness.server import Server

ASK = {"permission": {"bash": {"*": "ask", "ls *-R*": "deny"}, "edit": "ask"}}


@pytest.fixture(scope="module")
def used(major, tmp_path_factory):
    """A home in which OpenCode has been used without us. It is then taken off the PATH."""
    sandbox = Sandbox(tmp_path_factory.mktemp("used"), major)
    sandbox.commit({"opencode.json": ASK})
    steps = [(shell(f"cd . && ls -d {name}"), "once") for name in ("a", "b", "c")]
    steps += [(shell("mkdir refused"), "reject"), (shell("touch kept"), "always")]
    steps += [(Call("write", {"filePath": f"{sandbox.project}/src/{n}.txt", "content": "x"}), "once") for n in "abc"]
    with closing(ScriptedModel()) as model:
        sandbox.configure_opencode(model)
        with closing(Server(sandbox)) as server:
            for step, reply in steps:
                session = server.start(model.script(step))
                server.answer(until(lambda: server.pending(session), 60)[0], reply)  # noqa: B023
                until(lambda: settled(server, session))  # noqa: B023
    (sandbox.bin / "opencode").rename(sandbox.bin / "put-away")
    return sandbox


def settled(server, session):
    return re.search(r"'status': '(completed|error)'", str(server.messages(session)))


def test_the_first_day_is_inferred_from_past_calls_without_writing_to_them(used):
    database = used.home / ".local/share/opencode"
    before = [path.read_bytes() for path in (database / "opencode.db", database / "opencode.db-wal")]
    report = used.json("audit")
    assert (report["inferred"], report["opencodeMajor"], report["totals"]["entriesScanned"]) == (True, used.major, 8)
    assert {(each["pattern"], each["saves"]) for each in report["suggestions"]} == {("ls -d *", 3), ("src/*", 3)}
    assert [each["pattern"] for each in report["denials"]] == ["mkdir refused"]
    assert "8 inferred answers" in used.run("audit").stdout
    assert before == [path.read_bytes() for path in (database / "opencode.db", database / "opencode.db-wal")]


def test_another_project_sees_those_calls_only_when_asked(used):
    other = used.new_project("other")
    write(other / "opencode.json", ASK)
    assert not used.json("audit", cwd=other)["ruleProblems"]
    counts = [used.json("audit", *flags, cwd=other)["totals"]["entriesScanned"] for flags in ([], ["--all-projects"])]
    assert counts == [0, 8]


def test_a_saved_always_is_listed_and_explained_where_opencode_keeps_it(used):
    saved = [each["pattern"] for each in used.json("audit")["ruleProblems"] if each["kind"] == "saved"]
    action = used.json("audit", "explain", "bash", "touch other")["action"]
    assert (saved, action) == ((["touch *"], "allow") if used.major == 2 else ([], "ask"))


def test_opencode_obeys_the_applied_patch(major, tmp_path, model):
    sandbox = Sandbox(tmp_path, major)
    sandbox.configure_opencode(model, permission={"bash": "ask"})
    write(sandbox.project / "opencode.jsonc", '{\n  // kept\n  "share": "disabled",\n}\n')
    day_file(sandbox, distinct_runs(5, "ls -d"))
    write(tmp_path / "patch", sandbox.run("audit", "--patch").stdout)
    sandbox.git("apply", tmp_path / "patch")
    with closing(Server(sandbox)) as server:
        session = server.start(model.script(shell("ls -d ."), shell("touch asked")))
        (request,) = until(lambda: server.pending(session), 60)
    assert (request.get("patterns") or request["resources"]) == ["touch asked"]


@pytest.mark.only_on(2)
def test_a_humans_answers_become_a_suggestion(live):
    for name in "abc":
        session, request = live.request(f"ls -d {name}")
        live.answer_as_human(request, "once")
        live.ended(session)
    report = live.sandbox.json("audit")
    assert not report["inferred"]
    assert [(each["pattern"], each["saves"]) for each in report["suggestions"]] == [("ls -d *", 3)]
