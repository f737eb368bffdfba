"""Fetch the pinned OpenCode binaries. `python3 tests/harness/binaries.py 2` prints the path of one."""

import platform
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

PINNED = {1: ("opencode-{platform}", "1.19.5"), 2: ("@opencode/cli-{platform}", "2.2.5")}
CACHE = Path(__file__).resolve().parents[2] / ".cache"


def location(major):
    return CACHE / f"opencode-{PINNED[major][1]}" / "opencode"


def fetch(major):
    target = location(major)
    if target.exists():
        return target
    package, version = PINNED[major]
    machine = "arm64" if platform.machine() in ("arm64", "aarch64") else "x64"
    spec = package.format(platform=f"{sys.platform}-{machine}") + "@" + version
    print(f"fetching {spec}", file=sys.stderr)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        try:
            subprocess.run(["npm", "pack", "--silent", spec], cwd=scratch, check=True, stdout=subprocess.DEVNULL)
        except FileNotFoundError:
            sys.exit("npm is needed to fetch OpenCode: install Node.js, or put opencode on PATH")
        unpacked = Path(scratch, "opencode")
        with tarfile.open(next(Path(scratch).glob("*.tgz"))) as archive:
            unpacked.write_bytes(archive.extractfile("package/bin/opencode").read())
        unpacked.chmod(0o755)
        unpacked.replace(target)
    return target


if __name__ == "__main__":
    for wanted in sys.argv[1:] or PINNED:
        print(fetch(int(wanted)))
