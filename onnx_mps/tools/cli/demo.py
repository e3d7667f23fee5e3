"""`onnx-mps demo`: export, load, check and train a small U-Net."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from onnx_mps.api import load
from onnx_mps.demo_model import export_unet
from onnx_mps.mps.devices import choose_device
from onnx_mps.nn.module import OnnxModule
from onnx_mps.tools.parity import ParityReport, check_parity
from onnx_mps.tools.reports import Grid, Line, Markup, Report

_STEPS = 20


@dataclass(repr=False)
class DemoReport(Report):
    parameters: int
    before: ParityReport
    losses: list[float]
    after: ParityReport

    @property
    def ok(self) -> bool:
        return self.before.ok and self.after.ok and self.losses[-1] < self.losses[0]

    def to_dict(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "parity": self.before.to_dict(),
            "losses": self.losses,
            "parity_after_training": self.after.to_dict(),
        }

    def blocks(self) -> Iterator[Line | Grid | Markup]:
        yield Line(f"Loaded a U-Net of {self.parameters:,} parameters from ONNX onto {self.before.device}.")
        yield from self.before.blocks()
        yield Line(
            f"Trained it to denoise for {len(self.losses)} steps: loss {self.losses[0]:.4f} to {self.losses[-1]:.4f}."
        )
        yield Line("Wrote the new weights back into the ONNX graph:")
        yield from self.after.blocks()


def run_demo(device: str | None, progress: Callable[..., None]) -> DemoReport:
    target = choose_device(device)
    with tempfile.TemporaryDirectory() as folder:
        progress("exporting a U-Net to ONNX")
        export_unet(path := Path(folder, "unet.onnx"))
        module = load(path).to(target)
        before = check_parity(module, reference=path, progress=progress)
    losses = _train(module, progress)
    parameters = sum(parameter.numel() for parameter in module.parameters())
    return DemoReport(parameters, before, losses, check_parity(module, progress=progress))


def _train(module: OnnxModule, progress: Callable[..., None]) -> list[float]:
    generator = torch.Generator().manual_seed(0)
    clean = F.interpolate(torch.randn(8, 3, 4, 4, generator=generator), size=32, mode="bilinear")
    levels = torch.rand(8, generator=generator)
    noisy = clean + levels[:, None, None, None] * torch.randn(clean.shape, generator=generator)
    optimizer, losses = torch.optim.AdamW(module.train().parameters(), lr=3e-3), []
    for step in range(_STEPS):
        progress("training", step, _STEPS)
        loss = F.mse_loss(module(noisy, levels), clean.to(module.device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses
