"""Every Python example in the manual runs, and every link between its pages leads somewhere."""

import re
import shutil
from pathlib import Path

import pytest

import onnx_mps.ops  # noqa: F401 (fills the table of operators before it is copied)
from onnx_mps.demo_model import export_unet
from onnx_mps.ir import operators

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def unet(tmp_path_factory):
    export_unet(path := tmp_path_factory.mktemp("docs") / "model.onnx")
    return path


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, unet, accelerator, tmp_path, monkeypatch, request):
    if accelerator != "mps":
        pytest.skip("the examples are written for mps")
    if "install_virtual_mps" in "".join(examples(page)):
        request.getfixturevalue("counts")  # skips on a real Mac
    shutil.copy(unet, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(operators, "_TABLE", {key: dict(meanings) for key, meanings in operators._TABLE.items()})
    namespace = {"__name__": "example"}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?://)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
