"""Less usual requests and sessions, under the shorthand `"permission": "ask"`, on both real binaries."""

import json

from harness.model import Call, shell, tool_names, transcript, verdict
from harness.server import Server

CUSTOM_TOOL = """
const about = { description: "Stamp a document." }
const properties = { document: { type: "string" } }
export default {
  id: "stamp",
  server: async () => ({ tool: { stamp: { ...about, args: properties, execute: async (_, context) => {
    await context.ask({ permission: "stamp", patterns: ["*"], always: ["*"], metadata: {} })
    return "stamped"
  } } } }),
  setup: async (ctx) => void (await ctx.tool?.transform((tools) => tools.add({
    ...about, name: "stamp", input: { type: "object", properties }, options: { codemode: false },
    execute: async (_, { sessionID, messageID, id }) => {
      const source = { type: "tool", messageID, id }
      await ctx.permission.assert({ sessionID, action: "stamp", resources: ["*"], source })
      return { content: "stamped" }
    },
  }))),
}
"""
OPENCODE = {
    "permission": "ask",
    "subagent_depth": 3,
    "experimental": {"todo": True, "subagent_depth": 3},
    "agent": {"middle": {"mode": "subagent", "permission": {"task": "allow"}}},
    "files": {"plugins/stamp.js": CUSTOM_TOOL},
}
TODO = {"content": "x", "status": "pending", "priority": "high"}


def approve(live, **more):
    live.model.answers["judge"] = verdict(True)
    reviewer = {"model": "mock/judge", "autoApprove": True, "autoApproveDelaySeconds": 0, **more}
    live.configure(reviewer=reviewer, todo={"idleDelayMs": 0, "maxAutoSubmitsPerTodo": 1})


def task(live, agent, *steps):
    return Call("task", {"description": "d", "prompt": live.model.script(*steps), "subagent_type": agent})


def test_a_custom_tool_is_judged_by_its_arguments_and_has_its_own_switch(live):
    approve(live, reviewMcp=False)
    session = live.start(Call("stamp", {"document": "CUSTOM-ARGUMENT"}))
    live.ended(session)
    assert [(row["permission"], row["by"]) for row in live.log(session)] == [("stamp", "reviewer")]
    assert tool_names(live.model.calls("judge", "CUSTOM-ARGUMENT")[0]) == []
    assert not {"advise", "repo_read"} & set(tool_names(live.model.calls("agent")[0]))
    approve(live, reviewCustomTools=False)
    live.blocked(live.start(Call("stamp", {"document": "UNREVIEWED"})))
    assert not live.model.calls("judge", "UNREVIEWED")


def test_a_launch_and_a_grandchild_are_reviewed_and_a_switch_reaches_them(live):
    approve(live)
    session = live.start(task(live, "middle", task(live, "general", shell("touch deep"))))
    live.ended(session)
    assert (live.project / "deep").exists()
    subjects = [each["subject"] for each in live.sandbox.json("reviewer", "history", "--session", session)]
    assert subjects == ["bash: touch deep", "task: middle"]
    approve(live, reviewOther=False)
    live.server.say(session, live.model.script(task(live, "middle", task(live, "general", shell("touch deeper")))))
    live.blocked(session)
    live.sandbox.run("reviewer", "off", "--session", session)
    live.server.answer(live.server.pending(session)[0], "once")
    live.wait(lambda: live.row(session)["why"] == "bash: touch deeper", session)
    assert not live.model.calls("judge", "touch deeper")


def test_an_answer_is_evidence_and_our_own_reminder_is_not(live):
    approve(live)
    options = [{"label": "HUMAN-CHOICE", "description": "a"}]
    question = Call("question", {"questions": [{"question": "Which?", "header": "h", "options": options}]})
    session = live.start(question, Call("todowrite", {"todos": [TODO]}), "Stopping.", shell("touch reminded"))
    asked = live.wait(lambda: live.server.pick(("GET", "/question"), ("GET", "/api/form")))[0]
    live.server.pick(
        ("POST", f"/question/{asked['id']}/reply", {"answers": [["HUMAN-CHOICE"]]}),
        ("POST", f"/api/session/{session}/form/{asked['id']}/reply", {"answer": {"q0": "HUMAN-CHOICE"}}),
    )
    shown = transcript(live.wait(lambda: live.model.calls("judge", "touch reminded"), session)[0])
    assert shown.count("HUMAN-CHOICE") == 1
    assert "Automatic reminder" not in shown
    live.blocked(session)  # with todos still open


def test_an_active_goal_keeps_the_reminder_silent(live):
    if live.major == 1:
        assert "goal" not in [each["name"] for each in live.server.call("GET", "/command")]
        return
    approve(live)
    judgement = json.dumps({"verdict": "wait", "reason": "Waiting."})
    awaited = shell("sleep 20", background=True)  # a goal stays active across a stop only to wait for such work
    session = live.start()
    live.ended(session)
    objective = live.model.script(Call("todowrite", {"todos": [TODO]}), awaited, "Stopping.", judgement)
    live.server.call("POST", f"/api/session/{session}/command", {"name": "goal", "text": objective})
    live.wait(lambda: live.todo(session).get("open"), session)
    assert live.todo(session)["reason"] == "/goal is active"
    assert not live.model.calls("agent", "Automatic reminder")


def test_reports_of_a_conversation_deleted_in_our_absence_go_at_the_next_start(live):
    approve(live)
    gone, kept = live.start(shell("touch a")), live.start(shell("touch b"))
    live.ended(gone)
    live.ended(kept)
    live.server.close()
    live.sandbox.run("uninstall")
    live.server = Server(live.sandbox)
    live.server.delete(gone)
    live.server.close()
    live.sandbox.run("install")
    live.server = Server(live.sandbox)
    live.warm_up()
    live.wait(lambda: not live.row(gone))
    assert [len(live.sandbox.json("reviewer", "history", "--session", each)) for each in (gone, kept)] == [0, 1]
