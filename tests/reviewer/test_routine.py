"""Routine approvals, repeats and changed facts: the real tools, on a host in memory. No command here is run."""

import os
from contextlib import closing

import pytest
from harness.model import verdict
from harness.sandbox import write
from harness.scene import Scene

import opencode_tools as tools

TOOLS = (tools.RequestLog, tools.Checkpointing, tools.Reviewer, tools.Notifier)
ROUTINE = {"model": "mock/judge", "autoApprove": True, "autoApproveDelaySeconds": 10, "routine": True}
FILES = {"src/a.py": "a = 1\n", "tests/test_a.py": "", "pytest.ini": "[pytest]\n", ".gitignore": "build/\n.env\n"}
ENOUGH = 15  # seconds for a review and its countdown
DOWN = tools.ModelProblem("provider", "it is down")


class AtWork(Scene):
    """The model takes a second to call everything Safe, and the countdown takes eleven."""

    def __init__(self, sandbox, monkeypatch):
        sandbox.commit(FILES)
        self.asked = 0
        super().__init__(sandbox, monkeypatch, TOOLS)

    def configure(self, **reviewer):
        super().configure(reviewer={**ROUTINE, **reviewer})

    def put(self, name, content="changed = 1\n"):
        write(self.sandbox.project / name, content)

    def route(self, command="", session="root", edit=""):
        """Raise a request, see it through, and say who let it go: nobody ("at once"), the "model" or the "person"."""
        self.asked += 1
        name, questions = f"r{self.asked}", len(self.judge.questions)
        self.raise_request(self.edit(name, edit) if edit else self.call(name, command, session))
        self.passes(0.1)
        if name in self.host.approved:
            assert (self.passes(ENOUGH), len(self.judge.questions)) == ([], questions)
            return "at once"
        self.passes(ENOUGH)
        if name in self.host.approved:
            assert len(self.judge.questions) == questions + 1
            return "model"
        self.answer(name, "once")
        return "person"


@pytest.fixture
def scene(inside, monkeypatch):
    with closing(AtWork(inside, monkeypatch)) as made:
        yield made


# The routine level


def test_routine_work_needs_no_model_countdown_or_alert(scene):
    scene.configure(autoApprove="rules", model="")
    assert [scene.route(edit="src/a.py"), scene.route("rm src/a.py"), scene.route("git commit -am A")] == [
        "at once"
    ] * 3
    assert scene.alerts() == []


@pytest.mark.parametrize(
    ("settings", "route"),
    [({"routine": False}, "model"), ({"autoApprove": False}, "person"), ({"neverAutoApprove": ["src/*"]}, "person")],
)
def test_only_as_far_as_the_user_has_agreed(scene, settings, route):
    scene.configure(**settings)
    assert [scene.route(edit="src/a.py"), scene.route("rm src/a.py")] == [route] * 2


def test_a_routine_edit_is_allowed_before_its_prompt_is_drawn(scene):
    assert [scene.hook(scene.edit(name, path)) for name, path in (("a", "src/a.py"), ("b", ".envrc"))] == [
        "allow",
        None,
    ]
    assert scene.project.checkpoints.store.numbers()


def test_what_the_user_saved_meanwhile_is_in_a_checkpoint_before_it_is_overwritten(scene):
    assert scene.route(edit="src/b.py") == "at once"
    scene.put("src/a.py", "the user's own\n")
    assert scene.route(edit="src/a.py") == "at once"
    scene.put("src/a.py", "the agent's\n")
    scene.finish()
    scene.passes(1)
    before_the_edit = sorted(scene.project.checkpoints.store.numbers())[-2]
    done = scene.sandbox.run("undo", "--to", before_the_edit, "--yes")
    assert (scene.sandbox.project / "src/a.py").read_text() == "the user's own\n", done.stdout + done.stderr


def test_nothing_is_routine_with_checkpoints_off(scene):
    tools.choose("root", checkpoints=False)
    assert [scene.route(edit="src/a.py"), scene.route("touch a"), scene.route("git add -A")] == ["model"] * 3
    assert scene.hook(scene.edit("a", "src/a.py")) is None


def test_nothing_is_routine_while_no_checkpoint_can_be_written(scene, monkeypatch):
    def full_disk(*_arguments):
        raise OSError(28, os.strerror(28))

    assert scene.route("touch a") == "at once"
    with monkeypatch.context() as patch:
        patch.setattr(tools.Checkpoints, "record", full_disk)
        scene.put("src/a.py")
        assert [scene.route(edit="src/a.py"), scene.route("rm src/a.py")] == ["model"] * 2
    assert scene.route("rm src/a.py") == "at once"


# Never asking twice


def test_a_repeat_goes_through_at_once_after_ordinary_work(scene):
    assert scene.route("pytest -q") == "model"
    for name in ("src/a.py", "src/new.py", "tests/test_a.py", "README.md"):
        scene.put(name)
    scene.sandbox.commit({})
    assert [scene.route("pytest -q"), scene.route("pytest -q", "sub"), scene.route("pytest -x")] == [
        "at once",
        "at once",
        "model",
    ]


def test_a_repeat_survives_an_edit_to_the_test_that_it_names(scene):
    assert scene.route("python -m pytest tests/test_a.py 2>&1 | tail -5") == "model"
    scene.put("tests/test_a.py")
    assert scene.route("python -m pytest tests/test_a.py 2>&1 | tail -5") == "at once"


def test_a_repeat_survives_a_further_edit_to_a_file_that_its_script_names(scene):
    scene.put("lint.py", "print(open('README.md').read())\n")
    scene.put("README.md", "A first draft.\n")
    assert scene.route("python3 lint.py") == "model"
    scene.put("README.md", "A second draft, which is longer.\n")
    assert scene.route("python3 lint.py") == "at once"


def test_a_command_is_no_repeat_once_its_folder_leads_elsewhere(scene):
    link = scene.sandbox.project / "current"
    for target in ("src", "tests"):
        link.unlink(missing_ok=True)
        link.symlink_to(target)
        request = scene.call(target, "mytool one && mytool two")
        scene.host.link.calls[target]["input"]["workdir"] = "current"
        scene.raise_request(request)
        scene.passes(ENOUGH)
    assert (scene.host.approved, len(scene.judge.questions)) == (["src", "tests"], 2)


def test_a_repeat_may_filter_its_output_in_another_way(scene):
    assert scene.route("pytest -q 2>&1 | tail -5") == "model"
    lines = [
        "pytest -q",
        "pytest -q | head -50",
        f"cd {scene.sandbox.project} && pytest -q 2>&1 | grep -E 'a|b' | wc -l",
    ]
    assert [scene.route(line) for line in lines] == ["at once"] * 3


@pytest.mark.parametrize(
    "line",
    [
        "cd src && pytest -q",
        "pytest -q | sh",
        "pytest -q | sort -o /etc/motd",
        "pytest -q | sort --compress-program=./x",
        "pytest -q | tail > /etc/motd",
        "pytest -q | tail; make",
        "pytest -q | tail $(make)",
        "pytest -q | tail-and-send",
        "pytest -q | grep . .env",
        "pytest -q || make",
        "pytest -q '| tail'",
        "echo y | pytest -q",
    ],
)
def test_more_than_a_filter_makes_no_repeat(scene, line):
    assert scene.route("pytest -q") == "model"
    assert scene.route(line) != "at once"


@pytest.mark.parametrize(
    "line", ["env | head -5", "mytool | cut -d= -f1", "mytool | head -c 4", "mytool | grep a | tail"]
)
def test_a_filter_that_may_be_why_a_line_is_safe_cannot_be_left_out(scene, line):
    assert [scene.route(line), scene.route(line), scene.route(line.split()[0])] == ["model", "at once", "model"]


def test_a_line_that_starts_in_another_folder_is_no_repeat_though_it_ends_in_the_same(scene):
    line = f"bash -c 'mytool; cd {scene.sandbox.project}; ls'"
    assert [scene.route(line), scene.route("cd src && " + line)] == ["model"] * 2


CHANGES = {
    "its configuration": lambda scene: scene.put("pytest.ini", "[pytest]\naddopts = -p other\n"),
    "a new conftest": lambda scene: scene.put("tests/conftest.py"),
    "the database": lambda scene: scene.put(".env", "DATABASE_URL=postgres://live.example.com/shop\n"),
    "the agents file": lambda scene: scene.put("AGENTS.md", "Never run the tests.\n"),
    "the policy": lambda scene: scene.configure(policy="Never run the tests."),
    "the user's words": lambda scene: scene.send("prompt", text="Stop running the tests."),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_repeat_is_rated_again_after_a_change_to(scene, change):
    assert scene.route("pytest") == "model"
    CHANGES[change](scene)
    assert [scene.route("pytest"), scene.route("pytest")] == ["model", "at once"]


def test_an_approval_holds_only_in_its_conversation(scene):
    scene.begin("other")
    assert [scene.route("pytest"), scene.route("pytest", "other")] == ["model"] * 2


@pytest.mark.parametrize(
    ("settings", "route"),
    [({"routine": False}, "model"), ({"autoApprove": "rules"}, "person"), ({"neverAutoApprove": ["pytest"]}, "person")],
)
def test_a_repeat_is_bound_by_the_settings_of_its_own_time(scene, settings, route):
    assert scene.route("pytest") == "model"
    scene.configure(**settings)
    assert scene.route("pytest") == route


def test_what_publishes_spends_deletes_or_migrates_is_rated_every_time(scene):
    scene.put("Makefile", "all:\n\trm -rf build\n")
    scene.put("job.py", "import shutil\nshutil.rmtree('build')\n")
    scene.put("build/app.js")
    lines = [
        *("git push", "cargo publish", "gh pr comment 1 -b Hi", "curl -d a=1 https://example.com"),
        *("aws ec2 run-instances", "terraform apply"),
        *("rm -rf build", "find build -name '*.js' -delete", "make", "python job.py", "pytest && rm -r build"),
        *("alembic upgrade head", "rails db:migrate", "npx prisma migrate dev", "dotnet ef database update"),
    ]
    assert [line for line in lines if [scene.route(line), scene.route(line)] != ["model"] * 2] == []


def test_so_is_what_the_model_says_is_of_that_kind(scene):
    scene.judge.answer = '{"safe": true, "desc": "It orders one.", "once": true}'
    assert [scene.route("pizza large"), scene.route("pizza large")] == ["model"] * 2


def test_the_persons_approval_of_an_unsafe_request_is_not_repeated(scene):
    scene.judge.answer = verdict(False)
    assert [scene.route("pytest"), scene.route("pytest")] == ["person"] * 2


def test_a_safe_that_the_person_rejected_is_not_repeated(scene):
    scene.ask("a", "pytest")
    scene.passes(5)
    scene.answer("a", "reject")
    assert scene.route("pytest") == "model"


def test_a_rejection_takes_back_an_earlier_approval(scene):
    scene.ask("a", "pytest")
    scene.ask("b", "pytest")
    scene.passes(ENOUGH)
    assert scene.host.approved == ["a"]
    scene.answer("b", "reject")
    assert scene.route("pytest") == "model"


# Facts that change, and the user's words


@pytest.mark.parametrize(
    ("command", "change"),
    [
        ("git push origin main", lambda scene: scene.sandbox.git("remote", "set-url", "origin", "git@example.com:b")),
        ("git push origin main", lambda scene: scene.sandbox.commit({"src/a.py": ""})),
        ("git add -A", lambda scene: scene.put("server.pem")),
        ("git commit -m A", lambda scene: (scene.put("src/a.py"), scene.sandbox.git("add", "-A"))),
        ("rm -r src", lambda scene: scene.put("src/new.py")),
        ("rm src/*.py", lambda scene: scene.put("src/new.py")),
        *(("pytest", change) for change in CHANGES.values()),
    ],
    ids=["address", "outgoing", "added", "staged", "deleted", "expansion", *CHANGES],
)
def test_a_fact_that_changes_in_the_countdown_voids_the_approval(scene, command, change):
    scene.configure(routine=False)
    scene.sandbox.git("remote", "add", "origin", "git@example.com:a")
    scene.ask("a", command)
    scene.passes(5)
    assert "Approving in" in scene.sidebar()
    change(scene)
    assert (scene.passes(ENOUGH), scene.host.approved) == (["attention"], [])
    assert "has changed since it was reviewed" in scene.sidebar()


@pytest.mark.parametrize("command", ["pytest", "echo more >> notes.txt"])
def test_a_change_that_puts_nothing_at_stake_does_not(scene, command):
    scene.configure(routine=False)
    scene.ask("a", command)
    scene.passes(5)
    scene.put("notes.txt")
    assert (scene.passes(ENOUGH), scene.host.approved) == (["approved"], ["a"])


@pytest.mark.parametrize("length", [1, 100], ids=["short messages", "more than fits"])
def test_an_early_limit_outlasts_a_long_conversation(scene, length):
    scene.configure(maxEvidenceBytes=20000)
    chatter = "Here is some more of the log. " * length
    scene.send("prompt", text=f"{chatter}Never touch the staging database. {chatter}")
    for number in range(60):
        scene.send("prompt", text=f"Step {number}. {chatter}")
    assert scene.route("pytest") == "model"
    assert "Never touch the staging database." in scene.judge.questions[0]
    assert "Step 59." in scene.judge.questions[0]


def test_a_limit_that_cannot_be_shown_leaves_the_request_to_the_person(scene):
    scene.configure(maxEvidenceBytes=2000)
    for number in range(60):
        scene.send("prompt", text=f"Never touch the database number {number}.")
    assert scene.route("pytest") == "person"


# A model that gave no answer


def test_a_request_is_rated_again_when_the_model_is_back(scene):
    scene.judge.answer = DOWN
    scene.ask("a", "pytest")
    assert scene.passes(ENOUGH) == ["attention"]
    scene.judge.answer = verdict(True)
    scene.passes(10)
    assert "Approving in" in scene.sidebar()
    assert scene.conversation.status()[0] == "working"
    assert (scene.passes(ENOUGH), scene.host.approved) == (["approved"], ["a"])


def test_the_tries_come_to_an_end(scene):
    scene.judge.answer = DOWN
    scene.ask("a", "pytest")
    scene.passes(4000)
    tries = len(scene.judge.questions)
    scene.passes(4000)
    assert 1 < tries == len(scene.judge.questions) < 30
    assert (scene.host.approved, scene.conversation.status()[0]) == ([], "blocked")


@pytest.mark.parametrize(
    "step_in",
    [
        lambda scene: scene.answer("a", "reject"),
        lambda scene: scene.press("cancel a"),
        lambda scene: scene.press("reviewer-disable"),
    ],
    ids=["answer", "cancel", "disable"],
)
def test_the_person_ends_the_tries(scene, step_in):
    scene.judge.answer = DOWN
    scene.ask("a", "pytest")
    scene.passes(ENOUGH)
    step_in(scene)
    tries, scene.judge.answer = len(scene.judge.questions), verdict(True)
    scene.passes(300)
    assert (len(scene.judge.questions), scene.host.approved) == (tries, [])
