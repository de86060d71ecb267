"""Opens a model file of any format as .bn text."""

from __future__ import annotations

import json
import os
import zlib

from bndsl.files import PathLike, require_regular_file
from bndsl.formats.catalogue import foreign_format, is_packed
from bndsl_compiler.ir.limits import MODEL_BYTES, format_bytes
from bndsl_grammar.diagnostics import Error, error
from bndsl_grammar.spans import Source


def read_model(path: PathLike) -> Source:
    """A file with an extension that no other tool claims is taken for a .bn file."""
    name, data = os.fspath(path), _contents(path)
    if (module := foreign_format(path)) is None:
        return Source(name, decoded(data, name))
    from bndsl.formats.importing import model_text

    return Source(f"{name} (as .bn)", model_text(module.read(data, name)))


def decoded(data: bytes, name: str) -> str:
    """UTF-8, or UTF-16 as Windows saves it, with or without a byte-order mark."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as cause:
        line = cause.object.count(b"\n", 0, cause.start) + 1
        byte = cause.object[cause.start : cause.start + 1]
        message = f"this is not UTF-8 text: it has the byte 0x{byte.hex()} ({byte.decode('cp1252', 'replace')!r})"
        raise error(message, hint="If it is a model, save it again as UTF-8.", place=f"{name}:{line}") from None


def _contents(path: PathLike) -> bytes:
    file = require_regular_file(path)
    try:
        if (size := file.stat().st_size) > MODEL_BYTES:
            raise _too_large(path, f"has {size:,} bytes")
        if not is_packed(path):
            return file.read_bytes()
        import gzip

        with gzip.open(file) as packed:
            if packed.seek(MODEL_BYTES + 1) > MODEL_BYTES:  # unpacks, but keeps nothing
                raise _too_large(path, f"unpacks to more than {MODEL_BYTES:,} bytes")
            packed.seek(0)
            return packed.read()
    except (OSError, EOFError, zlib.error) as cause:
        raise error(f"cannot read `{path}`: {cause}") from None


def _too_large(path: PathLike, size: str) -> Error:
    return error(f"`{path}` {size}, and the limit for a model file is {format_bytes(MODEL_BYTES)}")
