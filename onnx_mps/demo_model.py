"""A small U-Net, exported on the spot, so that the demo and the docs need no download."""

from __future__ import annotations

import os
from pathlib import Path

import onnx
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from onnx_mps.errors import SaveError
from onnx_mps.nn.exporting import quiet_exporter


def _block(channels_in: int, channels_out: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(channels_in, channels_out, 3, stride, 1), nn.GroupNorm(4, channels_out), nn.GELU())


class UNet(nn.Module):
    """A U-Net that takes images [N, 3, H, W] and noise levels [N], and gives images."""

    def __init__(self) -> None:
        super().__init__()
        self.time = nn.Sequential(nn.Linear(16, 32), nn.SiLU(), nn.Linear(32, 16))
        self.down, self.mid, self.up = _block(3, 16), _block(16, 32, stride=2), _block(48, 16)
        self.out = nn.Sequential(nn.LeakyReLU(0.2), nn.Conv2d(16, 3, 1))

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        angle = t[:, None] * torch.exp(-torch.arange(8.0, device=t.device))
        skip = self.down(x) + self.time(torch.cat([angle.sin(), angle.cos()], 1))[:, :, None, None]
        up = F.interpolate(self.mid(skip), size=skip.shape[2:], mode="bilinear")
        return self.out(self.up(torch.cat([up, skip], 1)))


def export_unet(path: str | os.PathLike[str]) -> None:
    """Write the U-Net as an ONNX file, with the same seeded weights every time. Batch, height and width are dynamic.

    Raises `SaveError` if another file is at `path`, since the manual's `model.onnx` may well be a model of the user's.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = UNet().eval()
    example = torch.zeros(2, 3, 32, 24), torch.zeros(2)
    axes = {"x": {0: "batch", 2: "height", 3: "width"}, "t": {0: "batch"}}
    with quiet_exporter():
        program = torch.onnx.export(model, example, output_names=["y"], dynamic_shapes=axes, verbose=False)
    assert program
    proto, target = program.model_proto, Path(path)
    if not target.exists():
        onnx.save(proto, target)
    elif not _has_weights_of(target, proto):
        raise SaveError(f"{str(path)!r} already exists, and is not this U-Net. Pass another path.")


def _has_weights_of(path: Path, model: onnx.ModelProto) -> bool:
    """Whether a file stores the model's filters. Its other bytes change with the exporter's version."""
    filters = [tensor.raw_data for tensor in model.graph.initializer if len(tensor.dims) == 4]
    is_small = path.is_file() and path.stat().st_size < 2 * model.ByteSize()
    return is_small and all(each in path.read_bytes() for each in filters)
