"""Copies of the product, outside the checkout."""

import shutil
import sys

from opencode_tools import BOOTSTRAP

from . import ROOT

BUNDLE = ("opencode_tools.py", "prompts", "rules", "sounds", "skill")


def copy_bundle(folder, names=BUNDLE, python=sys.executable):
    """Return the command that runs the copy."""
    folder.mkdir(parents=True)
    for name in names:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    return [python, str(folder / "opencode_tools.py")]


def as_compiled(module):
    """The command that runs an installed copy from its bytecode, as the relay does."""
    return [sys.executable, "-I", "-S", "-B", "-c", BOOTSTRAP, module]
