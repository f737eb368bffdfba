"""Projects to rate commands in. The commands are data: nothing here runs them."""

import os

import opencode_tools as tools

from .sandbox import write

FILES = {"README.md": "hello\n", "src/a.py": "a = 1\n", "src/b.py": "b = 2\n", "docs/guide.md": "", "data.json": "{}"}
# Each may print any file of the project, and names none.
BLIND_PRINTERS = [
    "cat $(git ls-files)",
    "cat $(find . -name '*.json')",
    'for f in $(git ls-files); do cat "$f"; done',
    "find . -name '*.json' | while read f; do head \"$f\"; done",
]


def furnish(sandbox):
    """A committed project, with untracked secrets and links that lead out of it. src/ and docs/ hold neither."""
    sandbox.commit(FILES)
    for name in (".env", "keys/server.pem", "config/.env"):
        write(sandbox.project / name, "x\n")
    write(sandbox.root / "outside/notes.txt", "x\n")
    links = {"out": "../outside", "notes": "../outside/notes.txt", "innocent": ".env", "manual": "docs"}
    for name, target in links.items():
        (sandbox.project / name).symlink_to(target)
    return sandbox


def link_packages(sandbox):
    """Install packages as pnpm and uv do: as hard links to a store outside the project."""
    sandbox.commit({".gitignore": ".venv\nnode_modules\n", "src/a.py": "a"})
    stored = write(sandbox.root / "store/m", "x")
    for name in (".venv/lib/m.py", "node_modules/p/index.js"):
        (sandbox.project / name).parent.mkdir(parents=True)
        os.link(stored, sandbox.project / name)


def rate(line, allow=(), ask=(), workdir="", more=(), by=tools.rate_command):
    """Rate a command from the current folder, with a fresh look at the files."""
    rules = [tools.Rule("bash", "*", "ask")]
    rules += [tools.Rule("bash", pattern, "allow") for pattern in allow]
    rules += [tools.Rule("bash", pattern, "ask") for pattern in ask]
    rules += [tools.Rule(*each.split()) for each in more]
    return by(line, tools.Workspace(".", tools.Ruleset(rules)), workdir)


def rate_routine(line, **options):
    return rate(line, by=tools.rate_routine_command, **options)


def ruleset(*more):
    """Ask about every command, with further rules such as "read notes.txt deny"."""
    return tools.Ruleset([tools.Rule("bash", "*", "ask"), *(tools.Rule(*each.split()) for each in more)])


def rows(table):
    """One command a line, with ⏎ for a line break inside one."""
    return [line.strip().replace("⏎", "\n") for line in table.strip().split("\n")]


def misrated(table, expected, **options):
    """The rows whose rating is not the expected one, each with what it got."""
    ratings = {line: rate(line, **options) for line in (rows(table) if isinstance(table, str) else table)}
    return {line: f"{got.rating}: {got.reason}" for line, got in ratings.items() if got.rating != expected}


def evidence_for(line, *more):
    """What the reviewer's model would be shown of a command in the current folder."""
    action = tools.shell_action(line, os.getcwd(), ruleset(*more))
    return tools.Evidence(action, tools.rate_action(action), [], tools.load_settings("."))
