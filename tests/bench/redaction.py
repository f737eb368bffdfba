"""How much real source the redactor changes: python tests/bench/redaction.py FOLDER... [--samples 20]

Published source holds almost no live secret, so each changed line counts against the redactor. Tests are counted apart,
as their made-up passwords are meant to look real. A .jsonl file is read as commands, one {"command": ...} a line.
"""

import argparse
import json
import random
import re
import sys
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import opencode_tools as tools

SUFFIXES = ".py .go .java .kt .rb .rs .c .h .php .js .mjs .cjs .ts .tsx .sh .md .json .yml .yaml .toml .xml .properties"
TEST_PATH = re.compile(r"(?:^|[/_.-])(?:tests?|spec|testdata|fixtures?)[/_.-]")
MAX_FILE_BYTES = 500_000


def sources(folder):
    """Each source file's name and text, without the packages that are installed inside a standard library."""
    for path in sorted(folder.rglob("*")):
        name = str(path.relative_to(folder))
        is_source = path.suffix in SUFFIXES.split() and path.is_file() and "site-packages" not in name
        if is_source and path.stat().st_size <= MAX_FILE_BYTES and not tools.is_secret_name(name):
            yield name, path.read_text("utf-8", "replace")


def commands(path):
    for number, line in enumerate(path.read_text("utf-8").splitlines(), 1):
        yield f"command {number}", json.loads(line)["command"]


def measure(texts):
    """Count the texts and lines, and collect the changed lines, for tests and for all else."""
    counts = {"source": Counter(), "tests": Counter()}
    changes = {"source": [], "tests": []}
    for name, text in texts:
        kind = "tests" if TEST_PATH.search(name) else "source"
        started = time.process_time()
        redacted = tools.redact(text)
        counts[kind].update(seconds=time.process_time() - started, characters=len(text))
        lines = list(zip(text.split("\n"), redacted.split("\n")))
        counts[kind].update(texts=1, lines=len(lines), changed=int(redacted != text))
        changes[kind] += [(name, before, after) for before, after in lines if before != after]
    return counts, changes


def excerpt(before, after):
    """The original line, around its first redaction."""
    at = after.find(tools.REDACTED)
    return tools.plain(f"{before[max(at - 50, 0) : at].lstrip()}»{before[at : at + 50]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--samples", type=int, default=10, help="changed lines to print for each path, unredacted")
    options = parser.parse_args()
    for path in options.paths:
        counts, changes = measure(commands(path) if path.suffix == ".jsonl" else sources(path))
        for kind, count in counts.items():
            if count:
                changed = len(changes[kind])
                print(
                    f"{path} ({kind}): {changed:,} of {count['lines']:,} lines ({changed / count['lines']:.4%}), "
                    f"in {count['changed']:,} of {count['texts']:,} texts; "
                    f"{count['seconds'] * 1e9 / max(count['characters'], 1):.0f} ms a megabyte"
                )
        samples = random.Random(0).sample(changes["source"], min(options.samples, len(changes["source"])))
        for name, before, after in sorted(samples):
            print(f"    {name[-40:]}: {excerpt(before, after)}")


if __name__ == "__main__":
    main()
