"""Writes the files of a model into a folder: all of them or none, and no file that another model needs."""

from __future__ import annotations

import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import onnx
from torch import nn

from onnx_mps.errors import ModelFileError, SaveError
from onnx_mps.export import save_onnx
from onnx_mps.importer.files import open_model
from onnx_mps.importer.protos import data_locations
from onnx_mps.integrations.transformers.folders import Folder


class FolderWriter:
    """Collects new files in the hidden folder `staged`, until `writing_folder` moves them into `target`.

    graphs: the names of all the ONNX files that will be written.
    """

    def __init__(self, target: Path, staged: Path, graphs: Iterable[str]) -> None:
        self.target, self.staged = target, staged
        self.old_names = Folder(target).names
        replaced = {target / name for name in graphs}
        # A user's copy such as `model.onnx.bak` reads the same data as the file that it was copied from.
        old_graphs = {target / name for name in self.old_names if ".onnx" in name and "data" not in Path(name).suffix}
        self._replaceable_data = _data_files(old_graphs & replaced) - _data_files(old_graphs - replaced)

    def path(self, name: str) -> Path:
        """Where to write the file that is to have this name in the target."""
        (self.staged / name).parent.mkdir(parents=True, exist_ok=True)
        return self.staged / name

    def write_json(self, name: str, settings: Mapping[str, Any]) -> None:
        self.path(name).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")

    def write_graph(self, name: str, module: nn.Module, example: Any, data_suffix: str = "_data") -> None:
        """Save a module. Past 2 GB its weights go to `name + data_suffix`, unless another model has that file."""
        path = save_onnx(module, self.path(name), example_inputs=example)
        data = path.with_name(f"{path.name}.data")
        if not data.exists():
            return
        names = itertools.chain([name + data_suffix], (f"{name}.{number}.data" for number in itertools.count(1)))
        places = (self.target / each for each in names)
        free = next(place for place in places if place in self._replaceable_data or not os.path.lexists(place))
        model = onnx.load(path, load_external_data=False)
        for location in data_locations(model):
            location.value = free.name
        onnx.save(model, path)
        data.rename(path.with_name(free.name))


@contextmanager
def writing_folder(directory: str | os.PathLike[str], graphs: Iterable[str]) -> Iterator[FolderWriter]:
    """Give a writer, and move its files into the directory if the block ends well. If not, nothing has changed."""
    target = Path(os.path.abspath(os.path.expanduser(directory)))
    try:
        with ExitStack() as undo:
            _make_folders(target, undo)
            with tempfile.TemporaryDirectory(prefix=".onnx_mps-new-", dir=target) as staged:
                yield FolderWriter(target, Path(staged), graphs)
                _move_in(Path(staged), target)
            undo.pop_all()
    except OSError as error:
        raise SaveError(f"Cannot write to {str(target)!r}: {error}.") from error


def _move_in(staged: Path, target: Path) -> None:
    """Move the staged files into the target.

    The old files are set aside first, so that even a crash never leaves old and new ones to be read together.
    """
    names = sorted(path.relative_to(staged) for path in staged.rglob("*") if path.is_file())
    if in_the_way := [name for name in names if (target / name).is_dir()]:
        raise SaveError(f"{str(target / in_the_way[0])!r} is a folder, where a file must go. Nothing was changed.")
    with ExitStack() as undo:
        aside = Path(tempfile.mkdtemp(prefix=".onnx_mps-old-", dir=target))
        undo.callback(aside.rmdir)  # fails, and so keeps them, if old files could not be put back
        for number, name in enumerate(names):
            old = target / name
            if old.is_file() and not old.is_symlink():  # a private model stays private
                shutil.copymode(old, staged / name)
            if os.path.lexists(old):  # a link, which may lead into the hub's cache, is replaced and not followed
                _move(old, aside / f"{number}-{name.name}", undo)
        for name in names:
            _make_folders((target / name).parent, undo)
            _move(staged / name, target / name, undo)
        undo.pop_all()
    shutil.rmtree(aside, ignore_errors=True)


def _move(source: Path, destination: Path, undo: ExitStack) -> None:
    def move_back() -> None:
        if os.path.lexists(destination):
            destination.rename(source)

    undo.callback(move_back)  # first, because an interrupt may come just after the move
    source.replace(destination)


def _make_folders(path: Path, undo: ExitStack) -> None:
    for folder in reversed([path, *path.parents]):
        if not folder.is_dir():
            folder.mkdir()
            undo.callback(folder.rmdir)


def _data_files(graphs: Iterable[Path]) -> set[Path]:
    """The files of external data that these graphs read."""
    found: set[Path] = set()
    for graph in graphs:
        with suppress(ModelFileError):  # it is no model
            locations = {location.value for location in data_locations(open_model(graph).proto)}
            found.update(Path(os.path.normpath(graph.parent / location)) for location in locations)
    return found
