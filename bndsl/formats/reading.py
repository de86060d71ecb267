"""Opens a model file of any format as .bn text."""

from __future__ import annotations

import os
import zlib
from contextlib import suppress

from bndsl.files import PathLike, require_regular_file
from bndsl.formats.catalogue import extension, foreign_format, is_packed
from bndsl.tables.encoding import encoding_of
from bndsl_compiler.ir.limits import MODEL_BYTES, format_bytes
from bndsl_grammar.diagnostics import Error, error
from bndsl_grammar.spans import Source

_TABLES = (".csv", ".tsv", ".xlsx", ".xlsm", ".xls", ".parquet")


def read_model(path: PathLike) -> Source:
    """A file with an extension that no other tool claims is taken for a .bn file."""
    if extension(path) in _TABLES:
        raise error(f"`{path}` is a table, where a model is wanted: name the model first, and then its table")
    name, data = os.fspath(path), _contents(path)
    if (module := foreign_format(path)) is None:
        return Source(name, decoded(data, name))
    from bndsl.formats.importing import model_text

    return Source(f"{name} (as .bn)", model_text(module.read(data, name)))


def decoded(data: bytes, name: str) -> str:
    if b"\0" not in data:
        with suppress(UnicodeDecodeError):
            return data.decode("utf-8-sig")  # nearly always so, and chardet takes longer to load than a small run
    with suppress(UnicodeDecodeError):
        if encoding := encoding_of(data):
            return data.decode(encoding)
    raise error("this file is not text", hint="If it is a model, save it again as UTF-8.", place=name)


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
