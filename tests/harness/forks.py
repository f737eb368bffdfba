"""Run the command line in a fork of a warm process, as starting Python would take most of a short command's time.

Each command still has a process, an environment, a folder and an exit status of its own. Its streams are files, so a
test of pipes, terminals or start-up passes `cli=CLI` instead. Run as a script, this file is the warm process.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

STREAMS = ("stdin", "stdout", "stderr")
PRELOADED = "argparse asyncio difflib encodings.idna glob hashlib http.client shlex shutil sqlite3 ssl urllib.request"
TIMEOUT_SECONDS = 120
IDLE = []  # warm processes


@atexit.register
def end_warm_processes():
    for warm in IDLE:
        warm.communicate()  # it ends when its input closes


def run(arguments, cwd, env, stdin):
    try:
        warm = IDLE.pop()
    except IndexError:
        command = [sys.executable, "-I", "-S", __file__]
        warm = subprocess.Popen(command, env={"LANG": "C.UTF-8"}, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "stdin").write_text(stdin, encoding="utf-8")
        order = {"arguments": arguments, "cwd": str(cwd), "env": env, "folder": folder}
        warm.stdin.write(json.dumps(order, default=str).encode() + b"\n")
        warm.stdin.flush()
        status = int(warm.stdout.readline())
        IDLE.append(warm)
        if status == -signal.SIGALRM:
            raise subprocess.TimeoutExpired(arguments, TIMEOUT_SECONDS)
        printed = [Path(folder, name).read_text(encoding="utf-8") for name in STREAMS[1:]]
    return subprocess.CompletedProcess(arguments, status, *printed)


def become(tools, arguments, cwd, env, folder):
    """Be the command, and never return."""
    signal.alarm(TIMEOUT_SECONDS)
    for number, name in enumerate(STREAMS):
        descriptor = os.open(os.path.join(folder, name), os.O_RDWR | os.O_CREAT)
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = [tools.__file__, *arguments]
    try:
        tools.main()
    except SystemExit as leaving:
        with contextlib.suppress(OSError):
            sys.stderr.flush()
        os._exit(leaving.code or 0)


def serve():
    sys.path.append(str(Path(__file__).resolve().parents[2]))
    tools = importlib.import_module("opencode_tools")
    runpy.run_path(str(Path(__file__).with_name("bytecode.py")))["reuse"](tools)
    for name in PRELOADED.split():
        importlib.import_module(name)
    for deferred in [each for each in vars(tools).values() if isinstance(each, tools.Deferred)]:
        deferred._load()  # a pattern stays in the cache of `re`
    tools.is_secret_name("a")
    tools.redact("a")
    gc.freeze()  # or a collection in a fork would copy most of its memory
    with open(os.dup(0), "rb") as orders:
        for line in orders:
            child = os.fork()
            if not child:
                become(tools, **json.loads(line))
            os.write(1, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


if __name__ == "__main__":
    serve()
