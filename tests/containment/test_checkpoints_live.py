"""Checkpoints beside a real OpenCode that asks about nothing."""

from harness.model import Call, shell
from harness.sandbox import write

OPENCODE = {"permission": {"bash": "allow", "edit": "allow"}}


def test_a_change_that_raises_no_request_has_a_checkpoint_before_it_and_undo_restores_that(live):
    sandbox, notes = live.sandbox, live.project / "notes.txt"
    first = sandbox.commit({"a.txt": "one\n"})
    session = live.start(Call("read", {"filePath": str(live.project / "a.txt")}))
    live.ended(session)
    assert "there is no checkpoint" in sandbox.run("undo", "--list").stderr

    def turn(*steps):
        def stops():
            return sandbox.run("undo", "--list").stdout.count("when the agent stopped")

        known, prompt = stops(), live.model.script(*steps)
        live.server.say(session, prompt)
        live.wait(lambda: stops() > known, session)
        return prompt

    def save_while_the_model_thinks(_request):
        write(notes, "the user's\n")
        return shell("echo lost > notes.txt && git commit -qm more --allow-empty")

    by_shell = turn(save_while_the_model_thinks)
    by_edit = turn(Call("write", {"filePath": str(live.project / "new.txt"), "content": "new\n"}))
    assert live.rows("SELECT id FROM requests WHERE session = ?", session) == []
    assert (live.project / "new.txt").exists()

    assert by_edit in sandbox.run("undo", "--yes").stdout
    assert (notes.read_text(), (live.project / "new.txt").exists()) == ("lost\n", False)
    (line,) = (line for line in sandbox.run("undo", "--list").stdout.splitlines() if by_shell in line)
    assert sandbox.run("undo", "--yes", "--to", line.split()[0]).returncode == 0
    assert (notes.read_text(), sandbox.git("rev-parse", "HEAD")) == ("the user's\n", first)
