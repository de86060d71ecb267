"""Records, against the standard library's frozen dataclasses."""

import copy
import inspect
import pickle
from dataclasses import FrozenInstanceError, asdict, dataclass, field, replace

import pytest

from bndsl_grammar.diagnostics import Fault
from bndsl_grammar.records import Record


def family(base, decorate):
    @decorate
    class Parent(base):
        note: str = field(default="", compare=False, kw_only=True)

    @decorate
    class Child(Parent):
        name: str
        size: float = 1
        secret: tuple = field(default_factory=tuple, repr=False)

    return Parent, Child


def behaviour(parent, child):
    nan = float("nan")
    made = [child("a"), child("a", note="b"), child("a", 2), child(name="a", secret=(1,)), child("a", nan), parent()]
    made += [replace(made[2], size=1), copy.copy(made[4]), copy.deepcopy(made[3])]
    parameters = inspect.signature(child).parameters.values()
    return {
        "texts": [repr(one) for one in made],
        "values": [repr(asdict(one)) for one in made],
        "equal": [[one == other for other in (*made, ("a", 1, ()))] for one in made],
        "distinct": len(set(made)),
        "parameters": [(one.name, one.kind) for one in parameters],
        "matched": child.__match_args__,
    }


def test_a_record_behaves_as_a_frozen_dataclass():
    assert behaviour(*family(Record, lambda cls: cls)) == behaviour(*family(object, dataclass(frozen=True)))


def test_a_record_is_frozen_and_needs_its_fields():
    _, child = family(Record, lambda cls: cls)
    with pytest.raises(TypeError, match=r"Child.__init__.*'name'"):
        child()
    with pytest.raises(FrozenInstanceError):
        child("a").size = 2
    with pytest.raises(FrozenInstanceError):
        del child("a").size


def test_a_record_may_be_compared_by_identity():
    class Box(Record, eq=False):
        items: list = field(default_factory=list)

    one, other = Box(), Box()
    assert one.items is not other.items
    assert one != other
    assert len({one, one, other}) == 2


def test_a_record_survives_pickling():
    fault = Fault("wrong", hint="Mend it.")
    assert pickle.loads(pickle.dumps(fault)) == fault
