"""Nothing that has been recorded as public is removed or changed. Additions are allowed."""

import inspect
import re
import shutil

import pytest

import fulmen
import interface
from interface import c, python


@pytest.mark.parametrize("name", interface.INTERFACES)
def test_the_recorded_interface_is_kept(name):
    reader, source = interface.INTERFACES[name]

    assert list(reader.breaks(interface.recorded(name), reader.read(source))) == []


def test_the_record_holds_what_a_program_finds():
    recorded = interface.recorded("python")

    for module in fulmen, fulmen.masks:
        for name, value in vars(module).items():
            text = recorded.get(f"{module.__name__}.{name}")
            if text and inspect.isfunction(value) and value is not fulmen.plan:
                assert set(python._parameters(text)[2]) <= set(inspect.signature(value).parameters)
    assert recorded["fulmen.masks.causal"] == "(*, align='bottom_right')"
    assert "free_multiprocessors=..." in recorded["fulmen.plan"]
    assert interface.recorded("c")["field fulmen_problem.q"] == "fulmen_layout at 24"


@pytest.mark.parametrize(
    ("header", "old", "new", "complaint"),
    [
        ("fulmen.h", "} fulmen_problem;", "int64_t added; } fulmen_problem;", None),
        ("fulmen.h", "HIFLOAT8 = 10", "HIFLOAT8 = 10, FULMEN_ADDED = 11", None),
        ("fulmen.h", "const char** report", "const char** renamed", None),
        ("fulmen.h", "} fulmen_layout;", "int64_t added; } fulmen_layout;", "was 72 bytes"),
        ("fulmen.h", "int64_t head;", "int64_t added; int64_t head;", "head was int64_t at 32"),
        ("fulmen.h", "float scale;", "int32_t scale;", "problem.scale was float"),
        ("fulmen.h", "HIFLOAT8 = 10", "HIFLOAT8 = 11", "FULMEN_HIFLOAT8 was 10"),
        ("fulmen.h", "int32_t capability", "int64_t capability", "create_for was"),
        ("ascend.h", "fulmen_ascend_last_error", "fulmen_ascend_error", "last_error is gone"),
        ("fulmen.hpp", "void prepare() const", "void prepare()", "prepare.* is gone"),
    ],
)
def test_changes_to_a_header_are_judged(tmp_path, header, old, new, complaint):
    include = shutil.copytree(interface.ROOT / "include", tmp_path / "include")
    path = include / "fulmen" / header
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))

    complaints = "\n".join(c.breaks(interface.recorded("c"), c.read(include)))

    assert re.search(complaint or r"\A\Z", complaints), complaints


def test_a_field_may_not_move_into_padding():
    recorded = {"struct s": "16 bytes, grows", "field s.size": "size_t at 0"}

    assert list(c.breaks(recorded, recorded | {"field s.added": "int32_t at 12"}))


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        ("(q, k=1, *, mask=None, added=0)", True),
        ("(q, k=1, added=0, *, mask=None)", True),
        ("(q=None, k=1, mask=None)", True),
        ("(q, k=1, *, mask=None, added)", False),
        ("(q, added=0, k=1, *, mask=None)", False),
        ("(q, k=2, *, mask=None)", False),
        ("(q, k, *, mask=None)", False),
        ("(q, *, k=1, mask=None)", False),
        ("(q, /, k=1, *, mask=None)", False),
        ("(query, k=1, *, mask=None)", False),
        ("(q, k=1)", False),
        ("class", False),
        (None, False),
    ],
)
def test_changes_to_a_signature_are_judged(new, is_compatible):
    complaints = list(python.breaks({"f": "(q, k=1, *, mask=None)"}, {"f": new, "added": "()"}))

    assert (not complaints) == is_compatible
