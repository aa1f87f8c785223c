"""Programs that were written against a release keep working.

A recorded signature never goes. To add the new ones, which makes them a promise, run this with
WHOLEMEM_RECORD=1.
"""

import json
import os
from pathlib import Path

import pytest
from ranks import python, run_page

RELEASED = Path(__file__).with_name("released")
RECORD = RELEASED / "signatures.json"


@pytest.mark.parametrize("page", sorted(RELEASED.glob("*.md")), ids=lambda page: page.name)
def test_the_released_manuals_code_runs(page, tmp_path):
    run_page(page, tmp_path)


def accepts_every_call(new, old):
    """Whether parameters `new` take whatever `old` did, with the same defaults."""
    if new is None or old is None:
        return new == old

    def positional(listed):
        return listed[: next((at for at, each in enumerate(listed) if each.startswith("*")), None)]

    # A required parameter may have gained a default.
    new = [each.split("=")[0] if each.split("=")[0] in old else each for each in new]
    added = [each for each in new if each not in old]
    return (
        positional(new)[: len(positional(old))] == positional(old)
        and set(old) - {"*"} <= set(new)
        and all("=" in each or each.startswith("*") for each in added)
    )


def test_the_comparison_tells_a_break():
    old = ["a", "b=1", "*", "c=2", "**settings"]
    assert accepts_every_call(["a", "b=1", "d=0", "*", "e=3", "c=2", "**settings"], old)
    for new in (
        ["b=1", "a", *old[2:]],
        ["a", "b=2", *old[2:]],
        old[:-1],
        [*old[:3], "e", *old[3:]],
        None,
    ):
        assert not accepts_every_call(new, old)


def test_every_recorded_signature_stands_and_every_other_is_recorded():
    text = python(Path(__file__).with_name("signatures.py"))
    found = json.loads(text)
    recorded = json.loads(RECORD.read_text())
    broken = [
        name
        for name, old in recorded.items()
        if name not in found or not accepts_every_call(found[name], old)
    ]
    assert not broken, "released programs may use these"
    if os.environ.get("WHOLEMEM_RECORD"):
        RECORD.write_text(text)
    assert found == json.loads(RECORD.read_text()), (
        "set WHOLEMEM_RECORD=1 if this is to be public for good"
    )
