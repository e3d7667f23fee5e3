"""Every Python example in the manual runs as pasted, in an empty folder, and every link leads somewhere."""

import inspect
import re
import shutil
from pathlib import Path

import pytest

import onnx_mps.ops
import onnx_mps.testing
from onnx_mps import demo_model
from onnx_mps.ir import operators
from onnx_mps.mps.kernels import all_kernels

ROOT = Path(__file__).parent.parent
PACKAGE, SOURCES = ROOT / "onnx_mps", ("onnx_mps", "tests", "benchmarks", "docs")
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def marks(page):
    """A page that names a model of the hub fetches it. Ultralytics comes with the real models, in the `zoo` extra."""
    code = "".join(examples(page))
    if "ultralytics" in code:
        return [pytest.mark.download]
    return [pytest.mark.download, pytest.mark.quick] if re.search(r'"(Xenova|HuggingFaceTB)/', code) else []


@pytest.fixture(scope="module")
def unet(tmp_path_factory):
    """The file with which most pages start. The tutorial exports it itself, and the others get a copy."""
    demo_model.export_unet(path := tmp_path_factory.mktemp("unet") / "model.onnx")
    return path


@pytest.mark.parametrize("page", [pytest.param(p, id=p.name, marks=marks(p)) for p in PAGES if examples(p)])
def test_examples_run(page, unet, accelerator, tmp_path, monkeypatch, request):
    if accelerator != "mps":
        pytest.skip("the examples are written for mps")
    if "install_virtual_mps" in "".join(examples(page)):
        request.getfixturevalue("virtual_device")  # skips on a real Mac
    if page.name != "tutorial.md":
        monkeypatch.setattr(demo_model, "export_unet", lambda path: shutil.copy(unet, path))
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_that_a_page_names_exist(page):
    """A path may start at the root or in the package, and a bare name of a source file may lie anywhere."""
    folders = "|".join(path.name for base in (ROOT, PACKAGE) for path in base.iterdir() if path.is_dir())
    paths = re.findall(rf"(?<![\w/.$-])((?:{folders})/[\w/.-]*[\w/])", " ".join(re.findall(r"`[^`\n]*`", prose(page))))
    names = re.findall(r"`(\w+\.(?:py|metal|h))`", prose(page))
    assert [path for path in paths if not any(PACKAGE.rglob(path)) and not (ROOT / path).exists()] == []
    assert [name for name in names if not any(any((ROOT / top).rglob(name)) for top in SOURCES)] == []


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    assert set((ROOT / "docs").rglob("*.md")) - {path for path, _ in links(index)} == {index}


def test_the_table_of_kernels_is_complete():
    rows = re.findall(r"^\| (`\w+`.*?) \|", (ROOT / "docs" / "shaders.md").read_text(), re.MULTILINE)
    assert set(re.findall(r"\w+", " ".join(rows))) == {kernel.name for kernel in all_kernels()}


def test_the_reference_has_every_public_name_and_argument():
    lines = (ROOT / "docs" / "api.md").read_text().splitlines()
    for name in onnx_mps.__all__:
        line = next(line for line in lines if re.search(rf"`{name}[`(]", line))
        if inspect.isfunction(function := getattr(onnx_mps, name)):
            assert [argument for argument in inspect.signature(function).parameters if argument not in line] == []
    assert [name for name in onnx_mps.testing.__all__ if not any(f"`{name}`" in line for line in lines)] == []
