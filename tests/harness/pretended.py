"""An OpenCode for the tests of `setup` and `doctor` that need only its version and its list of models."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

import opencode_tools as tools
from harness.programs import stand_in


def pretend_opencode(inside, monkeypatch):
    async def catalog():
        return tools.Catalog({name: tools.ModelOffer((), (0, 0)) for name in ("p/big", "p/small")}, "p/big", "p/small")

    async def model_for(name, conversation_model):
        return (await catalog()).find_or_usual(name, conversation_model)

    @asynccontextmanager
    async def private_server(*_):
        yield SimpleNamespace(catalog=catalog, model_for=model_for)

    stand_in(inside, "opencode", "print('2.2.5')")
    monkeypatch.setenv("PATH", str(inside.bin))
    monkeypatch.setattr(tools, "USUAL_PROGRAM_FOLDERS", ())
    monkeypatch.setattr(tools, "private_server", private_server)
