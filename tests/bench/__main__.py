import argparse
import os
import platform
from pathlib import Path

from . import advisor, away, checkpoints, commands, gates, hour, large, records, resident, sandbox

PARTS = {
    "hour": hour.run,
    "commands": commands.run,
    "large": large.run,
    "records": records.run,
    "resident": resident.run,
    "advisor": advisor.run,
    "checkpoints": checkpoints.run,
    "away": away.run,
    "gates": gates.run,
    "sandbox": sandbox.run,
}

parser = argparse.ArgumentParser(prog="make bench")
parser.add_argument("parts", nargs="*", help=f"only these, of {', '.join(PARTS)}")
parser.add_argument(
    "--corpus", type=Path, help="a folder whose commands/ has labelled.jsonl and the two agent_commands files"
)
options = parser.parse_args()
print(f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
for name in options.parts or PARTS:
    print(f"\n### {name}\n\n| Measure | Result | Target |\n|---|---|---|")
    PARTS[name](options.corpus)
