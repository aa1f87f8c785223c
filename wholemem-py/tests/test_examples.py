"""The examples, and the code in the manual."""

import re

import pytest
from ranks import ROOT, SHARED, needs_shared, python, run_page

EXAMPLES = ROOT / "wholemem-py" / "examples"
PAGES = [
    page
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    if "```python" in page.read_text()
]


def figures(output, word):
    return [float(number) for number in re.findall(rf"{word} ([\d.]+)", output)]


@pytest.mark.parametrize("ranks", [1, 4])
def test_graphsage_learns_a_generated_graph(device, ranks):
    command = EXAMPLES / "graphsage.py", "--device", device, "--epochs", 5
    output = python(*command, ranks=ranks, per_node=2)
    assert figures(output, "accuracy")[0] > 0.6
    if device == "cuda":
        assert figures(output, "replayed")[0] > 0


@needs_shared(SHARED / "data" / "Cora", "the Cora graph")
def test_graphsage_on_cora_equals_a_plain_tensor(device):
    command = EXAMPLES / "graphsage.py", SHARED / "data", "--device", device
    ours, plain = (python(*command, *flags, ranks=4, per_node=2) for flags in ([], ["--plain"]))
    print(ours)
    assert figures(ours, "accuracy")[0] >= 0.77
    assert len(figures(ours, "loss")) == 20
    # On a GPU, PyG's layers add in no fixed order.
    tolerance = 0 if device == "cpu" else 1e-3
    assert figures(ours, "loss") == pytest.approx(figures(plain, "loss"), rel=0, abs=tolerance)


def test_link_prediction_resumes_on_other_ranks(device, tmp_path):
    command = EXAMPLES / "link_prediction.py", "--device", device, "--checkpoint", tmp_path
    first = python(*command, "--epochs", 2, ranks=4, per_node=2)
    second = python(*command, "--epochs", 3)
    assert figures(first, "epoch") == [0, 1] and figures(second, "epoch") == [2]
    assert figures(second, "AUC")[0] > max(0.8, figures(first, "AUC")[1] - 0.02)


def test_dlrm_learns_from_its_tables_and_resumes_on_other_ranks(device, tmp_path):
    command = EXAMPLES / "dlrm.py", "--device", device, "--checkpoint", tmp_path, "--batches", 40
    first = python(*command, "--epochs", 2, ranks=4, per_node=2)
    second = python(*command, "--epochs", 3)
    assert figures(first, "epoch") == [0, 1] and figures(second, "epoch") == [2]
    # The numbers alone give less than 0.7.
    assert figures(second, "AUC")[0] > max(0.75, figures(first, "AUC")[1] - 0.02)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_code_runs(page, tmp_path):
    run_page(page, tmp_path)
