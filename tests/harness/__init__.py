"""Real OpenCode binaries, a scripted model on loopback, and the means to drive both."""

import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MODULE = ROOT / "opencode_tools.py"
CLI = [sys.executable, str(MODULE)]
# CLI compiles the whole file on every run. Importing it uses Python's cache.
IMPORT_AND_RUN = (
    f"import sys; sys.path += {[str(ROOT), str(ROOT / 'tests/harness')]!r}; import bytecode, opencode_tools; "
    "sys.path.pop(); bytecode.reuse(opencode_tools); opencode_tools.main()"
)
CACHED_CLI = [sys.executable, "-I", "-S", "-c", IMPORT_AND_RUN]


def until(condition, timeout=30, what=None):
    """Return the condition's first true value, or fail with what was awaited."""
    start = time.monotonic()
    while True:
        value = condition()
        if value:
            return value
        waited = time.monotonic() - start
        if waited > timeout:
            raise AssertionError(f"timed out: {what() if callable(what) else what or condition}")
        time.sleep(min(max(0.02, waited / 10), 0.1))  # asking often takes the processor from what is awaited
