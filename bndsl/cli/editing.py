"""`bndsl fmt` and `bndsl lsp`."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from bndsl.cli.status import ExitStatus
from bndsl.files import write_whole
from bndsl.formats.reading import read_model
from bndsl_grammar.diagnostics import Error, Fault, error
from bndsl_grammar.formatting import format_source


def serve(arguments: Namespace) -> None:
    from bndsl.editor.server import language_server

    language_server().start_io()


def format_files(arguments: Namespace) -> int:
    faults: list[Fault] = []
    untidy = False
    for name in arguments.files:
        try:
            untidy |= _format(name, arguments.check)
        except Error as fault:
            faults += fault.faults
    if faults:
        raise Error(*faults)
    return ExitStatus.FAULT if untidy and arguments.check else ExitStatus.DONE


def _format(name: str, only_check: bool) -> bool:
    if Path(name).suffix.lower() != ".bn":
        raise error(f"`{name}` is not a .bn file", hint="`bndsl convert` turns another tool's file into one.")
    source = read_model(name)
    if (text := format_source(source)) == source.text:
        return False
    if not only_check:
        with write_whole(name) as temporary:
            temporary.write_bytes(text.encode())
    print(f"{'Would format' if only_check else 'Formatted'} {name}")
    return True
