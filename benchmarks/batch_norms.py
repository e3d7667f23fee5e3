"""Accuracy after a short fine-tuning on handwritten digits: the original, and its export with and without BatchNorm.

Run it as `python -m benchmarks.batch_norms`. It downloads two timm models, and takes a few minutes on a CPU.
"""

from __future__ import annotations

import copy
import io
from collections.abc import Callable
from functools import partial

import timm
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

import onnx_mps

STEPS, BATCH, SIDE, TRAINING_IMAGES = 40, 32, 64, 1400
ADAMW, SGD = partial(torch.optim.AdamW, lr=1e-3, fused=True), partial(torch.optim.SGD, lr=1e-2, momentum=0.9)
RUNS = [("resnet18.a1_in1k", ADAMW), ("resnet18.a1_in1k", SGD), ("mobilenetv3_small_100.lamb_in1k", ADAMW)]


def accuracy(model: nn.Module, make_optimizer: Callable[..., torch.optim.Optimizer], x: Tensor, y: Tensor) -> float:
    torch.manual_seed(1)
    optimizer = make_optimizer(model.train().parameters())
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    for batch in torch.randint(TRAINING_IMAGES, (STEPS, BATCH)):
        optimizer.zero_grad()
        F.cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return (model.eval()(x[TRAINING_IMAGES:]).argmax(1) == y[TRAINING_IMAGES:]).float().mean().item()


def main() -> None:
    digits = load_digits()
    x, y = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 8 - 1, torch.tensor(digits.target)
    x = F.interpolate(x, size=SIDE, mode="bilinear").repeat(1, 3, 1, 1)
    for name, optimizer in RUNS:
        torch.manual_seed(0)
        original, file = timm.create_model(name, pretrained=True, num_classes=10).eval(), io.BytesIO()
        torch.onnx.export(original, (x[:2],), file, dynamo=False, input_names=["x"], dynamic_axes={"x": {0: "batch"}})
        models = {
            "original": copy.deepcopy(original),
            "loaded": onnx_mps.load(file.getvalue()),
            "batch_norms=False": onnx_mps.load(file.getvalue(), batch_norms=False),
        }
        scores = [f"{label} {accuracy(model, optimizer, x, y):.0%}" for label, model in models.items()]
        print(name, optimizer.func.__name__, *scores, sep="  ")


if __name__ == "__main__":
    main()
