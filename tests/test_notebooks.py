"""The notebooks run, on mps where there is one, and reach the scores that they show."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.devices import COUNTS

FOLDER = Path(__file__).parent.parent / "notebooks"
CLAIMS = {
    "1-tour": "difference < 1e-4 and loss < 0.03",
    "2-resnet-digits": "accuracy >= 0.95 and saved_accuracy >= 0.95 and maps.shape == (10, 1, 4, 4) and maps.any()",
    "3-minilm-lora": "after > before + 0.02",
    "4-minilm-qlora": "after > before + 0.02 and abs(saved - after) < 0.005 and growth <= 1.05 "
    "and memory_after < floats / 4",
    "5-diffusion-lora": "difference < 1 / 255 and loss_after < 0.9 * loss_before and saved_agrees",
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.download] * (name != "1-tour")) for name in CLAIMS]
)
@pytest.mark.long
def test_runs_and_keeps_its_claims(name, accelerator, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    notebook = nbformat.read(FOLDER / f"{name}.ipynb", 4)
    if COUNTS is not None:
        notebook.cells.insert(0, nbformat.v4.new_code_cell("import onnx_mps\nonnx_mps.testing.install_virtual_mps()"))
    device = "mps" if accelerator == "mps" else "cpu"
    notebook.cells.append(nbformat.v4.new_code_cell(f"assert {CLAIMS[name]}\nassert model.device.type == {device!r}"))
    NotebookClient(notebook, timeout=900).execute(cwd=tmp_path)


def test_every_notebook_is_stored_with_clean_outputs():
    assert sorted(path.stem for path in FOLDER.glob("*.ipynb")) == list(CLAIMS)
    for name in CLAIMS:
        cells = [cell for cell in nbformat.read(FOLDER / f"{name}.ipynb", 4).cells if cell.cell_type == "code"]
        assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
        assert not re.search(r"site-packages|/(tmp|home|Users)/", str([cell.outputs for cell in cells]))
