"""Which encoding a table or a model file has."""

from __future__ import annotations

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")
_CODE_PAGES = ("cp1252", "cp1251", "gb18030", "cp932", "cp949")
# chardet cannot weigh its candidates, and given the others it takes `café` for Cyrillic and `°C` for Korean.
_USUAL_PAGES = ("cp1252", "gb18030")


def encoding_of(data: bytes, expected: str = "") -> str | None:
    """None if it is no text. Where `expected` words are not Western, the candidates are the pages that have them."""
    import chardet

    pages = tuple(page for page in _CODE_PAGES if expected.encode(page, "replace").decode(page) == expected)
    candidates = _UNICODE + (_USUAL_PAGES if "cp1252" in pages else pages)
    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=candidates, no_match_encoding=None)
    return found["encoding"]
