"""Every public name is documented, can be read by an editor, and goes by the name that users import it by."""

import dataclasses
import functools
import inspect
import pickle
import re
import traceback

import jedi
import pytest

import hcomm
from hcomm._ops import collectives, object_transfers, objects, scans, transfers, uneven

EXPORTS = {
    f"{module.__name__}.{name}": getattr(module, name) for module in (hcomm, hcomm.aio) for name in module.__all__
}
CLASSES = {name: value for name, value in EXPORTS.items() if inspect.isclass(value)}
ERRORS = [kind for kind in CLASSES.values() if issubclass(kind, hcomm.HcommError)]
# The function in `hcomm._ops` behind each operation.
OPERATIONS = {
    name: getattr(module, name)
    for module in (collectives, scans, uneven, objects, transfers, object_transfers)
    for name in dir(hcomm.Stream)
    if not name.startswith("_") and hasattr(module, name)
}
METHODS = [
    (owner, name)
    for owner in ("hcomm.Communicator", "hcomm.Stream", "hcomm.aio.Communicator", "hcomm.Plan")
    for name in OPERATIONS
    if hasattr(CLASSES[owner], name)
]


def members_of(kind):
    """The public methods and properties that hcomm's own classes give it."""
    own_bases = [base for base in reversed(kind.__mro__) if base.__module__.startswith("hcomm")]
    members = {name: value for base in own_bases for name, value in vars(base).items() if not name.startswith("_")}
    return {
        name: value if isinstance(value, functools.cached_property) else getattr(kind, name)
        for name, value in members.items()
        if inspect.isroutine(value) or isinstance(value, property)
    }


PUBLIC = EXPORTS | {
    f"{owner}.{name}": member for owner, kind in CLASSES.items() for name, member in members_of(kind).items()
}


def parameters_of(value):
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value) if not field.name.startswith("_")]
    if callable(value) and not inspect.isclass(value):
        return [name for name in inspect.signature(value).parameters if name != "self"]
    return []


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_a_docstring_that_describes_each_parameter(name):
    text = PUBLIC[name].__doc__
    assert text and not text.startswith(name.rpartition(".")[2] + "("), "a dataclass's generated one does not count"
    described = re.findall(r"^\s+\*?(\w+)(?: \(.*\))?: ", text, re.MULTILINE)
    assert [parameter for parameter in parameters_of(PUBLIC[name]) if parameter not in described] == []


@pytest.mark.parametrize(("owner", "name"), METHODS)
def test_an_operation_declares_the_parameters_that_it_takes(owner, name):
    declared, taken = (
        [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()][1:]
        for function in (getattr(CLASSES[owner], name), OPERATIONS[name])
    )
    assert declared == taken


def test_an_editor_shows_every_operation():
    assert len(METHODS) == 3 * 26 + 15
    for owner, name in METHODS:
        (shown,) = jedi.Script(f"import hcomm, hcomm.aio\ndef f(c: {owner}):\n    c.{name}(").get_signatures()
        assert [each.name for each in shown.params] == parameters_of(getattr(CLASSES[owner], name)), (owner, name)
        assert shown.docstring(raw=True), (owner, name)


@pytest.mark.parametrize("name", CLASSES)
def test_a_type_prints_and_pickles_under_its_public_name(name):
    kind = CLASSES[name]
    assert repr(kind) == f"<class '{name}'>"
    assert pickle.loads(pickle.dumps(kind)) is kind


@pytest.mark.parametrize("kind", ERRORS)
def test_an_error_prints_and_pickles_under_its_public_name(kind):
    pickled = pickle.dumps(kind("why", [2]))
    assert b"hcomm_proto" not in pickled
    error = pickle.loads(pickled)
    assert (type(error), error.ranks) == (kind, (2,))
    assert traceback.format_exception_only(error) == [f"hcomm.{kind.__name__}: why\n"]
