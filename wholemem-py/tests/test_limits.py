"""Requests past the limits, under a cap on memory and on processor time."""

import pytest
from ranks import python

CAPPED = """
import resource, numpy as np, wholemem as wm
table = wm.Table((10, 1024), group=wm.init("cpu"))
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
try:
    {request}
except (wm.Error, MemoryError) as error:
    print(error)
assert table[3].sum() == 0
"""


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        ("wm.Table(2**40 + 1)", "rows exceed the limit"),
        ("wm.Table((1, 2**20 + 1))", "columns"),
        ("wm.Table((2**40, 2**20))", "exceed a table's limit"),
        ("wm.Table((2**22, 1024))", "allocate"),
        ("table[np.broadcast_to(1, 2**30 + 1)]", "ids exceed the limit"),
        ("table[range(2**30 + 1)]", "ids exceed the limit"),
        ("table[np.zeros(2**22, 'int32')]", "allocate"),
        ("table.scatter(np.zeros(2**22, 'int32'), 1)", "allocate"),
        ("table.gather_ranges(np.zeros(2**20, int), np.full(2**20, 10))", "allocate"),
        ("open('wholemem.json', 'w').truncate(2**34); wm.Table.load('.')", "manifest's limit"),
    ],
)
def test_a_request_past_a_limit_is_refused(request_, words, tmp_path):
    assert words in python("-c", CAPPED.format(request=request_), cwd=tmp_path)
