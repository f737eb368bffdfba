"""Projects to rate commands in. The commands are data: nothing here runs them."""

import opencode_tools as tools

from .sandbox import write

FILES = {"README.md": "hello\n", "src/a.py": "a = 1\n", "src/b.py": "b = 2\n", "docs/guide.md": "", "data.json": "{}"}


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


def rate(line, allow=(), ask=(), workdir="", more=()):
    """Rate a command from the current folder, with a fresh look at the files."""
    rules = [tools.Rule("bash", "*", "ask")]
    rules += [tools.Rule("bash", pattern, "allow") for pattern in allow]
    rules += [tools.Rule("bash", pattern, "ask") for pattern in ask]
    rules += [tools.Rule(*each.split()) for each in more]
    return tools.rate_command(line, tools.Workspace(".", tools.Ruleset(rules)), workdir)


def rows(table):
    """One command a line, with ⏎ for a line break inside one."""
    return [line.strip().replace("⏎", "\n") for line in table.strip().split("\n")]


def misrated(table, expected, **options):
    """The rows whose rating is not the expected one, each with what it got."""
    ratings = {line: rate(line, **options) for line in (rows(table) if isinstance(table, str) else table)}
    return {line: f"{got.rating}: {got.reason}" for line, got in ratings.items() if got.rating != expected}
