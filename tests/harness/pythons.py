"""Find other interpreters. `python3 tests/harness/pythons.py 3.9` prints one, or fails."""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

OLDEST = (3, 9)
CACHE = Path(__file__).resolve().parents[2] / ".cache"


@functools.cache
def installed():
    """Each that runs, by version. Asking it for its own path sees through pyenv's shims."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    folders = [*CACHE.glob("python-*/bin"), *pyenv.glob("versions/*/bin"), *map(Path, os.get_exec_path())]
    found = {sys.version_info[:2]: os.path.realpath(sys.executable)}
    for path in (path for folder in folders for path in folder.glob("python3.*")):
        named = re.fullmatch(r"python3\.(\d+)", path.name)
        version = (3, int(named[1])) if named else ()
        if version >= OLDEST and version not in found and os.access(path, os.X_OK):
            done = subprocess.run([path, "-c", "import sys, sqlite3; print(sys.executable)"], capture_output=True)
            if not done.returncode:
                found[version] = os.fsdecode(done.stdout.strip())
    return found


def oldest():
    return installed().get(OLDEST)


def newest(at_least=(3, 10)):
    return installed()[max(installed())] if max(installed()) >= at_least else None


if __name__ == "__main__":
    wanted = tuple(map(int, sys.argv[1].split(".")))
    python = oldest() if wanted == OLDEST else newest(wanted)
    print(python or "")
    sys.exit(not python)
