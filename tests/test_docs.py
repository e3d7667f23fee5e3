"""Every Python example in the manual runs as pasted, in an empty folder, and every link leads somewhere."""

import inspect
import re
from pathlib import Path

import pytest

import onnx_mps.ops
from onnx_mps.ir import operators

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def marks(page):
    """A page that names a model of the hub fetches it."""
    code = "".join(examples(page))
    return [pytest.mark.download, pytest.mark.quick] if re.search(r'"(Xenova|HuggingFaceTB)/', code) else []


@pytest.mark.parametrize("page", [pytest.param(p, id=p.name, marks=marks(p)) for p in PAGES if examples(p)])
def test_examples_run(page, accelerator, tmp_path, monkeypatch, request):
    if accelerator != "mps":
        pytest.skip("the examples are written for mps")
    if "install_virtual_mps" in "".join(examples(page)):
        request.getfixturevalue("virtual_device")  # skips on a real Mac
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(operators, "_TABLE", {key: dict(meanings) for key, meanings in operators._TABLE.items()})
    namespace = {"__name__": "example"}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), namespace)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    """The file and the heading, which may be empty, of each link into the project."""
    found = re.findall(r"\]\((?!https?://)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [((page.parent / path).resolve() if path else page, heading) for path, heading in found]


def headings(page):
    """The anchors that GitHub makes of a page's headings."""
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert [path for path, _ in links(page) if not path.exists()] == []
    assert [(path.name, heading) for path, heading in links(page) if heading and heading not in headings(path)] == []


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    assert set((ROOT / "docs").rglob("*.md")) - {path for path, _ in links(index)} == {index}


def test_the_reference_has_every_public_name_and_argument():
    lines = (ROOT / "docs" / "api.md").read_text().splitlines()
    for name in onnx_mps.__all__:
        line = next(line for line in lines if re.search(rf"`{name}[`(]", line))
        if inspect.isfunction(function := getattr(onnx_mps, name)):
            assert [argument for argument in inspect.signature(function).parameters if argument not in line] == []
