"""Today's code against the lines that each release wrote about itself."""

import pytest

from tests.versions.make import DECLARED, OBSERVED, RELEASES, observe
from tests.versions.surface import broken


def check(part, today):
    files = sorted(RELEASES.glob(f"*/{part}.txt"))
    assert files
    for file in files:
        lines = broken(set(file.read_text("utf-8").splitlines()), today)
        assert not lines, "\n".join([f"Incompatible with release {file.parent.name}:", *lines])


@pytest.mark.parametrize("part", DECLARED)
def test_what_a_release_declared_is_still_there(part):
    check(part, set(DECLARED[part]()))


@pytest.mark.parametrize("part", OBSERVED)
@pytest.mark.usefixtures("patient_preserving")
def test_the_same_traffic_still_gives_what_it_gave_a_release(part, start_tape, tmp_path):
    check(part, observe(part, start_tape, tmp_path))


def test_additions_pass_but_losses_and_new_demands_do_not():
    released = {"f(): takes a", "f(): takes b", "f(): requires a"}

    assert broken(released, released | {"f(): takes c", "g(): requires a"}) == []
    assert broken(released, released - {"f(): requires a"}) == []
    assert broken(released, released - {"f(): takes b"}) == ["gone: f(): takes b"]
    assert broken(released, released | {"f(): requires b"}) == ["new: f(): requires b"]
