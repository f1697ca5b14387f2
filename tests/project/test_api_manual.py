"""The reference in docs/reference is true to the API: it lists every public name as the code has it."""

import inspect
import re
from pathlib import Path

import pytest

import hcomm

REFERENCE = Path(__file__).parents[2] / "docs" / "reference"
MANUAL = (REFERENCE / "calls.md").read_text() + (REFERENCE / "rules.md").read_text()
CLASSES = [hcomm.Communicator, hcomm.aio.Communicator, hcomm.Stream, hcomm.Work]


@pytest.mark.parametrize(("module", "page"), [(hcomm, "api.md"), (hcomm.aio, "aio.md")], ids=["hcomm", "aio"])
def test_every_public_name_has_its_docstring_shown(module, page):
    shown = re.findall(r"^::: (\S+)", (REFERENCE / page).read_text(), re.MULTILINE)
    assert sorted(shown) == sorted(f"{module.__name__}.{name}" for name in module.__all__ if name != "aio")


def test_every_public_name_is_there():
    names = {*hcomm.__all__, *hcomm.aio.__all__, *(name for kind in CLASSES for name in dir(kind) if name[0] != "_")}
    assert names - set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", MANUAL)))) == set()


def test_signatures_have_the_codes_parameters():
    signatures = re.findall(r"^\| `(?:comm\.)?(\w+)\((.*?)\)`", MANUAL, re.MULTILINE)
    assert len(signatures) > 20
    for name, listed in signatures:
        function = getattr(hcomm, name, None) or getattr(hcomm.Communicator, name)
        parameters = [parameter for parameter in inspect.signature(function).parameters if parameter != "self"]
        if parameters[-2:] == ["timeout", "label"]:  # The manual gives these once, for all collectives.
            del parameters[-2:]
        assert re.findall(r"(?:^|, )\*?(\w+)", listed) == parameters, name


def test_error_codes_are_the_codes():
    listed = {name: int(code) for name, code in re.findall(r"^\| `(\w+Error)`[^|]*\| (\d+) \|", MANUAL, re.MULTILINE)}
    assert listed == {kind.__name__: kind.code for kind in hcomm.HcommError.__subclasses__()}
