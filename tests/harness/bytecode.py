"""Hundreds of tests install the module, and each install would spend half a second on compiling the same text."""

import importlib.util
import marshal
import os
import struct


def reuse(tools):
    """Have `tools` give a faithful copy of itself the bytecode that it has already, in place of compiling it."""

    def compile_file(path, **options):
        if tools.read_bytes(path) != tools.read_bytes(tools.__file__):
            return importlib.import_module("compileall").compile_file(path, **options)
        status = os.stat(path)
        header = importlib.util.MAGIC_NUMBER + struct.pack("<III", 0, int(status.st_mtime), status.st_size)
        cache = importlib.util.cache_from_source(path)
        if not (os.path.exists(cache) and tools.read_bytes(cache).startswith(header)):
            tools.write_file(cache, header + marshal.dumps(tools.__loader__.get_code(tools.__name__)))
        return True

    tools.compileall.compile_file = compile_file
