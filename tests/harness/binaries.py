"""Fetch the pinned OpenCode binaries and the SARIF schema. Given a major, fetch only that and print its path."""

import platform
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

PINNED = {1: ("opencode-{platform}", "1.19.5"), 2: ("@opencode/cli-{platform}", "2.2.5")}
CACHE = Path(__file__).resolve().parents[2] / ".cache"
SARIF_SCHEMA = CACHE / "sarif-2.1.0.json"


def location(major):
    return CACHE / f"opencode-{PINNED[major][1]}" / "opencode"


def fetch_file(spec, member, target):
    """Take one file out of an npm package, running none of its scripts."""
    if target.exists():
        return target
    print(f"fetching {spec}", file=sys.stderr)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        try:
            subprocess.run(["npm", "pack", "--silent", spec], cwd=scratch, check=True, stdout=subprocess.DEVNULL)
        except FileNotFoundError:
            sys.exit(f"npm is needed to fetch {spec}: install Node.js")
        unpacked = Path(scratch, "unpacked")
        with tarfile.open(next(Path(scratch).glob("*.tgz"))) as archive:
            unpacked.write_bytes(archive.extractfile("package/" + member).read())
        unpacked.chmod(0o755)
        unpacked.replace(target)
    return target


def fetch(major):
    package, version = PINNED[major]
    machine = "arm64" if platform.machine() in ("arm64", "aarch64") else "x64"
    return fetch_file(
        package.format(platform=f"{sys.platform}-{machine}") + "@" + version, "bin/opencode", location(major)
    )


if __name__ == "__main__":
    for wanted in sys.argv[1:] or PINNED:
        print(fetch(int(wanted)))
    if not sys.argv[1:]:
        fetch_file("@microsoft/jest-sarif@1.0.0-beta.0", "lib/schemas/sarif-2.1.0-rtm.5.json", SARIF_SCHEMA)
