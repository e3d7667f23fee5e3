"""DistributedDataParallel, with two gloo processes on loopback."""

import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import onnx_mps
from tests.support.nn_models import assert_close, assert_file_matches, exported, inputs, original


def train(rank, model, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    module = DistributedDataParallel(onnx_mps.load(model))
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        module(*inputs("text", rank)).square().mean().backward()
        optimizer.step()
    onnx_mps.save_onnx(module, folder / f"{rank}.onnx")
    dist.destroy_process_group()


@pytest.mark.long
def test_two_processes_train_like_one_on_both_batches(tmp_path):
    torch.multiprocessing.spawn(train, (exported("text"), tmp_path), nprocs=2)
    model = original("text")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        (sum(model(*inputs("text", rank)).square().mean() for rank in (0, 1)) / 2).backward()
        optimizer.step()
    assert (tmp_path / "0.onnx").read_bytes() == (tmp_path / "1.onnx").read_bytes()
    assert_file_matches(model, tmp_path / "0.onnx", "text")
    assert_close(onnx_mps.load(tmp_path / "0.onnx").head.weight, model.head.weight)
