"""A model's folder, on disk or on the Hugging Face hub."""

from __future__ import annotations

import json
import os
import posixpath
from pathlib import Path
from typing import Any

from onnx_mps.errors import ModelFileError
from onnx_mps.importer.files import open_model
from onnx_mps.importer.protos import data_locations
from onnx_mps.text import printable


class Folder:
    """A folder on disk. `names` are the paths of its files, relative to it and with forward slashes."""

    is_whole = True  # not so what is in the cache of a repository

    def __init__(self, root: Path) -> None:
        self.root, self.label = root, str(root)
        self.names: list[str] = []
        for parent, folders, files in os.walk(root, followlinks=True):
            relative = Path(parent).relative_to(root)
            # No layout is deeper than onnxruntime-genai's `cpu_and_mobile/cpu-int4/model.onnx`.
            folders[:] = [name for name in folders if len(relative.parts) < 3 and not name.startswith(".")]
            self.names += [(relative / name).as_posix() for name in files]

    def fetch(self, name: str) -> Path:
        """Where a file is on disk."""
        return self.root / name

    def fetch_model(self, name: str) -> Path:
        """Where an ONNX file is on disk, with its external data beside it."""
        return self.fetch(name)

    def open_with(self, kind: Any, subfolder: str) -> Any:
        """Open a subfolder with a class of Hugging Face, such as a tokenizer's."""
        return kind.from_pretrained(self.root / subfolder)

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads(self.fetch(name).read_bytes())
        except (OSError, ValueError) as error:
            raise ModelFileError(f"Cannot read {name!r} of {self.label!r}: {printable(str(error))}") from error
        if not isinstance(content, dict):
            raise ModelFileError(f"{name!r} of {self.label!r} must hold a JSON object.")
        return content


class HubFolder(Folder):
    """A repository of the hub. A file is downloaded into huggingface_hub's cache when it is first asked for."""

    def __init__(self, repo_id: str, names: list[str], options: dict[str, Any]) -> None:
        self.label, self.names, self.options = repo_id, names, options

    def __getstate__(self) -> dict[str, Any]:
        """The state without the user's token, which a pickle of a model must not hold."""
        return vars(self) | {"options": self.options | {"token": None}}

    def fetch(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self.label, name, **self.options))

    def open_with(self, kind: Any, subfolder: str) -> Any:
        return kind.from_pretrained(self.label, subfolder=subfolder, **self.options)

    def fetch_model(self, name: str) -> Path:
        path = self.fetch(name)
        locations = {location.value for location in data_locations(open_model(path).proto)}
        wanted = {posixpath.normpath(posixpath.join(posixpath.dirname(name), location)) for location in locations}
        for data in wanted.intersection(self.names):
            self.fetch(data)
        return path


def open_folder(
    folder_or_id: str | os.PathLike[str],
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
) -> Folder:
    """The folder at that path, or else the hub's repository of that name. Offline, that is its cached files."""
    path = Path(os.path.expanduser(folder_or_id))
    if path.is_dir():
        return Folder(path.absolute())
    if path.exists():
        raise ModelFileError(f"{str(path)!r} is a file. Pass its model's folder, and the file's name as file_name.")
    if not isinstance(folder_or_id, str):
        raise ModelFileError(f"There is no folder {str(path)!r}.")

    from huggingface_hub import list_repo_files, snapshot_download

    options: dict[str, Any] = {"revision": revision, "token": token, "cache_dir": cache_dir}
    reason = "local_files_only is set"
    if not local_files_only:
        try:
            return HubFolder(folder_or_id, list_repo_files(folder_or_id, revision=revision, token=token), options)
        except Exception as error:  # the type of a network error depends on the release of huggingface_hub
            reason = f"{type(error).__name__}: {printable(str(error).strip().partition(chr(10))[0])}"
    try:
        cached = Folder(Path(snapshot_download(folder_or_id, local_files_only=True, allow_patterns=[], **options)))
    except (OSError, ValueError):
        raise ModelFileError(
            f"{folder_or_id!r} is not a folder, is not in Hugging Face's cache, and cannot be downloaded ({reason})."
        ) from None
    cached.label, cached.is_whole = folder_or_id, False
    return cached
