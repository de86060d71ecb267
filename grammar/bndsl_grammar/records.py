"""Dataclasses that are quick to define.

`dataclass` compiles up to six methods for each class, which would take a fifth of a short run. Here a class has only
its `__init__` compiled, and only if it is used.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import MISSING, Field, FrozenInstanceError, dataclass, field, fields
from operator import attrgetter
from typing import Any, ClassVar, dataclass_transform


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Record:
    """A subclass behaves as under `@dataclass(frozen=True)`. With `eq=False` it is compared and hashed by identity."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]
    _compared: ClassVar[attrgetter[Any]]

    def __init_subclass__(cls, eq: bool = True) -> None:
        define_fields(cls)
        cls._compared = attrgetter("__class__", *[part.name for part in fields(cls) if part.compare])
        if not eq:
            cls.__eq__, cls.__hash__ = object.__eq__, object.__hash__  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError(f"cannot assign to field {name!r}")

    def __delattr__(self, name: str) -> None:
        raise FrozenInstanceError(f"cannot delete field {name!r}")

    def __eq__(self, other: object) -> bool:
        return self._compared(self) == self._compared(other) if type(other) is type(self) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._compared(self))

    def __repr__(self) -> str:
        shown = (f"{part.name}={getattr(self, part.name)!r}" for part in fields(self) if part.repr)
        return f"{type(self).__qualname__}({', '.join(shown)})"


def define_fields(cls: Any) -> None:
    """Give the class its fields and an `__init__` that sets them, but no other method and no `__post_init__`."""
    cls.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` would take long to write one
    dataclass(cls, init=False, repr=False, eq=False)
    cls.__init__ = _PendingInit(cls)


class _PendingInit:
    """Puts the real `__init__` in its own place when it is first looked up."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __get__(self, instance: object, kind: type | None = None) -> Any:
        init = self._owner.__init__ = _compiled_init(self._owner)
        return init.__get__(instance, kind)


def _compiled_init(cls: Any) -> Callable[..., None]:
    names: dict[str, Any] = {"_set": object.__setattr__, "_MISSING": MISSING}
    positional, lines = ["self"], []
    keyword: list[str] = []
    for part in fields(cls):
        name = parameter = value = part.name
        if part.default is not MISSING:
            names[f"_default_{name}"], parameter = part.default, f"{name}=_default_{name}"
        elif part.default_factory is not MISSING:
            names[f"_new_{name}"], parameter = part.default_factory, f"{name}=_MISSING"
            value = f"_new_{name}() if {name} is _MISSING else {name}"
        (keyword if part.kw_only else positional).append(parameter)
        lines.append(f"_set(self, {name!r}, {value})" if issubclass(cls, Record) else f"self.{name} = {value}")
    signature = ", ".join([*positional, "*", *keyword] if keyword else positional)
    exec(f"def __init__({signature}): {'; '.join(lines) or 'pass'}", names)
    names["__init__"].__qualname__ = f"{cls.__qualname__}.__init__"
    return names["__init__"]
