"""What spares an OpenCode time in a test. A first run would spend half of its time on what `give` provides."""

import json

import opencode_tools as tools

from . import binaries

INSTALLED = {"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}}
# OpenCode's JavaScript engine, tuned for a short life on busy cores. The demo's test runs it as users have it.
ENGINE = {
    # Optimizing pays only for the hottest functions.
    **{f"BUN_JSC_thresholdForOptimize{when}": "20000" for when in ("AfterWarmUp", "AfterLongWarmUp", "Soon")},
    "BUN_JSC_useFTLJIT": "0",
    "BUN_JSC_useOMGJIT": "0",
    # No core is free for a helping thread.
    "BUN_JSC_useConcurrentGC": "0",
    "BUN_JSC_useConcurrentJIT": "0",
    # Memory comes in large pages, is collected only when more is needed, and is kept.
    "MIMALLOC_ALLOW_THP": "1",
    "BUN_GC_TIMER_DISABLE": "1",
    "MIMALLOC_PURGE_DELAY": "-1",
}


def tune(sandbox):
    sandbox.env.update(ENGINE)


def spare_npm(folder):
    """Or 1.x loads npm, which fails to fetch into its configuration folder a package that no test uses."""
    (folder / "node_modules").mkdir(parents=True)
    (folder / "package-lock.json").write_text(json.dumps(INSTALLED))


def keep_still(home):
    """A spinner has the TUI draw itself over and over."""
    choices = home / ".local/state/opencode/kv.json"
    choices.parent.mkdir(parents=True)
    choices.write_text('{"animations_enabled": false}')


def give(sandbox):
    """What a home has once OpenCode has been used in it."""
    tune(sandbox)
    listing = sandbox.home / ".cache/opencode/models.json"  # in place of the thousands of models that are built in
    listing.parent.mkdir(parents=True)
    listing.write_text("{}")
    if sandbox.major == 1:
        spare_npm(sandbox.config)
    else:
        sandbox.env["OPENCODE_MODELS_PATH"] = str(listing)
    keep_still(sandbox.home)
    program = str(sandbox.bin / "opencode")
    note = sandbox.home / ".cache" / tools.NAME / ("version-" + tools.digest(f"{program}{tools.stamp(program)}")[:16])
    note.parent.mkdir()
    note.write_text(binaries.PINNED[sandbox.major][1])
