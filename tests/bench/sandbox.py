"""The sandbox: what it settles, what it adds to a command, and what it adds to a step of the agent's.

To compare with @anthropic-ai/sandbox-runtime, set BENCH_SRT to that package's folder, with bwrap, socat and rg on PATH.
"""

import contextlib
import json
import os
import statistics
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

from harness.live import Live
from harness.sandbox import write

import opencode_tools as tools

from . import installed, ms, row, scratch_sandbox, timed
from .commands import read_lines
from .resident import run_steps

ROUNDS = 60
STEPS = 10
FILES = {f"module{number // 20}/file{number}.py": f"value = {number}\n" for number in range(200)}
TARGETS = {"agent_commands": "88% or more", "agent_commands_by_need": "72% or more"}


def share(flags):
    return f"{sum(flags):,} of {len(flags):,} ({sum(flags) / len(flags):.1%})"


def settled(sandbox, corpus):
    """The commands are only rated. The home is put outside /tmp, where a confined command may write."""
    env = {**sandbox.env, "HOME": "/home/nobody", "XDG_STATE_HOME": str(sandbox.root / "state")}
    with mock.patch.dict(os.environ, env, clear=True):
        project = str(sandbox.project)
        workspace, settings = tools.Workspace(project), tools.load_settings(project)
        for name, target in TARGETS.items():
            safe, sent_inside = [], []
            for each in read_lines(corpus / "commands" / f"{name}.jsonl"):
                line = each["command"].replace("{project}", project)
                rating = tools.rate_routine_command(line, workspace)
                need = tools.outside_need(line, rating.calls, settings)
                safe.append(tools.as_confined(rating, need, workspace).rating == "safe")
                if each.get("needs") == "network_write":
                    sent_inside.append(not need.reason)
            row(f"`{name}` rows that need no person and no model", share(safe), target)
            if sent_inside:
                row("`network_write` rows sent inside", share(sent_inside), "under 10%")


def a_command(sandbox):
    script, library = Path(__file__).with_name("warm_library.mjs"), os.environ.get("BENCH_SRT", "")
    words = ["node", script, library, str(ROUNDS), *installed(sandbox), "confine", "."]
    env = {**sandbox.env, "PATH": f"{sandbox.env['PATH']}:{os.environ['PATH']}"}
    env[tools.REAL_SHELL_VARIABLE] = "/bin/bash"  # as the relay sets it
    times = json.loads(subprocess.check_output(words, cwd=sandbox.project, env=env))
    added = {name: statistics.median(each) - statistics.median(times["bare"]) for name, each in times.items()}
    target = ms(added["theirs"] / 3) if library else ""
    row("Added to a command by the launcher", ms(added["launcher"]))
    row("The same with the keeper's look before it", ms(added["ours"]), target)
    if library:
        row("Added by `sandbox-runtime` as a warm library", ms(added["theirs"]))


def a_step(major):
    """Two servers with snapshots on take turns. A turn of one step is subtracted, to leave out a turn's own cost."""
    with contextlib.ExitStack() as stack:
        lives = []
        for is_confined in (False, True):
            live = Live(stack.enter_context(tempfile.TemporaryDirectory()), major, serve=False, snapshot=True)
            stack.callback(live.close)
            live.sandbox.commit(FILES)
            live.configure(reviewer={"autoApprove": "rules", "routine": True}, sandbox={"enabled": is_confined})
            live.serve()
            run_steps(live, 1)
            assert (live.project / "opencode.json").exists() == is_confined
            lives.append(live)

        def step(live):
            return (timed(partial(run_steps, live, STEPS + 1)) - timed(partial(run_steps, live, 1))) / STEPS

        without, confined = map(statistics.median, zip(*([step(live) for live in lives] for _ in range(3))))
        row(f"{major}.x: a whole step with snapshots", f"{ms(confined)}, beside {ms(without)} without the sandbox")


def run(corpus):
    with scratch_sandbox() as sandbox:
        sandbox.commit(FILES)
        if corpus:
            settled(sandbox, corpus)
        with mock.patch.dict(os.environ, sandbox.env, clear=True):
            obstacle = tools.sandbox_obstacle(str(sandbox.project))
        if obstacle:
            row("There is no sandbox here", obstacle)
            return
        for path in (sandbox.project / ".env", sandbox.home / ".ssh/id_ed25519"):
            write(path, "marker\n")
        sandbox.configure(sandbox={"enabled": True})
        a_command(sandbox)
    for major in (1, 2):
        a_step(major)
    row("The load average meanwhile", f"{os.getloadavg()[0]:.1f}")
