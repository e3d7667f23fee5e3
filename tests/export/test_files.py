"""Saving never harms a file that is already there."""

import os
import resource
import shutil
import signal
from contextlib import contextmanager

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnx_mps
from onnx_mps import SaveError, save_onnx
from onnx_mps.export import writing
from tests.support.graphs import node_model, run_onnxruntime
from tests.support.nn_models import assert_file_matches, loaded, perturbed


@pytest.fixture(params=["one file", "external data"])
def layout(request, monkeypatch):
    if request.param == "external data":
        monkeypatch.setattr(writing, "LARGEST_SINGLE_FILE", 0)
    return request.param


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@contextmanager
def disk_full_after(size):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_replacing_needs_overwrite_and_keeps_the_permissions(layout, path):
    path.write_bytes(b"precious")
    path.chmod(0o600)
    module = loaded("text")
    with pytest.raises(SaveError, match="overwrite=True"):
        save_onnx(module, path)
    assert contents(path.parent) == {path.name: b"precious"}
    assert_file_matches(module, save_onnx(module, path, overwrite=True), "text")
    assert {file.stat().st_mode & 0o777 for file in path.parent.iterdir()} == {0o600}
    assert len(contents(path.parent)) == (1 if layout == "one file" else 2)


def test_a_full_disk_changes_nothing(layout, path):
    before = contents(save_onnx(loaded("text"), path).parent)
    with pytest.raises(SaveError, match="Nothing was changed"), disk_full_after(3000):
        save_onnx(perturbed(loaded("text")), path, overwrite=True)
    assert contents(path.parent) == before


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_an_interrupt_changes_nothing(layout, step, path, monkeypatch):
    before = contents(save_onnx(loaded("text"), path).parent)
    monkeypatch.setattr(os, step, lambda *_: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        save_onnx(perturbed(loaded("text")), path, overwrite=True)
    assert contents(path.parent) == before


def test_saving_over_the_source_spares_a_model_that_shares_its_data(layout, path):
    first = loaded("text")
    model = onnx.load(save_onnx(first, path))
    onnx.save(model, path, save_as_external_data=True, location="shared.data")
    other = shutil.copy(path, path.with_name("other.onnx"))
    second = perturbed(onnx_mps.load(path))
    assert_file_matches(second, save_onnx(second, path, overwrite=True), "text")
    assert_file_matches(first, other, "text")


def test_links_into_a_cache_are_not_followed(layout, tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    for name in ("model.onnx", "model.onnx.data"):
        (blobs / name).write_bytes(b"blob")
        (tmp_path / name).symlink_to(blobs / name)
    module = loaded("text")
    assert_file_matches(module, save_onnx(module, tmp_path / "model.onnx", overwrite=True), "text")
    assert set(contents(blobs).values()) == {b"blob"}


@pytest.mark.parametrize(("name", "cause"), [(".", "not a regular file"), ("missing/model.onnx", "No such file")])
def test_an_unusable_path_is_named(name, cause, tmp_path):
    with pytest.raises(SaveError, match=cause):
        save_onnx(loaded("text"), tmp_path / name, overwrite=True)


@pytest.mark.download  # for its size alone
def test_a_model_past_two_gigabytes(path):
    rows, feeds = 2**19 + 8, {"x1": np.array([0, -1])}
    model, _ = node_model("Gather", [np.random.default_rng(0).random((4, 1024), np.float32), feeds["x1"]], stored=[0])
    module = onnx_mps.load(model)
    table = torch.arange(rows, dtype=torch.float32)[:, None].expand(rows, 1024)
    module.add_module(next(iter(module.onnx_source.layers)), nn.Embedding.from_pretrained(table))
    save_onnx(module, path)
    data = path.with_name(f"{path.name}.data")
    assert data.stat().st_size > 2**31
    assert run_onnxruntime(path, feeds)[0][:, -1].tolist() == [0, rows - 1]
    data.unlink()
