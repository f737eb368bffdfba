"""What a home has once OpenCode has been used in it. A first run would spend half of its time on these."""

import json

import opencode_tools as tools

from . import binaries

INSTALLED = {"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}}


def give(sandbox):
    sandbox.env["BUN_JSC_useDFGJIT"] = "0"  # optimizing its JavaScript costs more than it saves in so short a life
    listing = sandbox.home / ".cache/opencode/models.json"  # in place of the thousands of models that are built in
    listing.parent.mkdir(parents=True)
    listing.write_text("{}")
    if sandbox.major == 1:  # or it loads npm, which fails to fetch a package that no test uses
        (sandbox.config / "node_modules").mkdir()
        (sandbox.config / "package-lock.json").write_text(json.dumps(INSTALLED))
    else:
        sandbox.env["OPENCODE_MODELS_PATH"] = str(listing)
    program = str(sandbox.bin / "opencode")
    note = sandbox.home / ".cache" / tools.NAME / ("version-" + tools.digest(f"{program}{tools.stamp(program)}")[:16])
    note.parent.mkdir()
    note.write_text(binaries.PINNED[sandbox.major][1])
