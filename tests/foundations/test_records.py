"""Record classes, which are compiled when their first instance is made."""

import gc

import opencode_tools as tools


def test_a_first_instance_survives_a_collection_while_its_class_is_compiled(monkeypatch):
    def collecting_vars(model):
        parts = vars(model)
        del model
        gc.collect()
        return parts

    monkeypatch.setattr(tools, "vars", collecting_vars, raising=False)
    point = tools.RecordMaker("Point", (tools.NamedTuple,), {"__annotations__": {"x": "int", "y": "int"}, "y": 2})
    assert point(1)._asdict() == {"x": 1, "y": 2}
