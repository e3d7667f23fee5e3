"""Accuracy after a short fine-tuning on handwritten digits: the original, and its export with and without BatchNorm.

Run it as `python -m benchmarks.batch_norms`. It downloads two timm models, and takes about seven minutes on one core.
"""

from __future__ import annotations

import io
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import mean

import timm
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

import onnx_mps

STEPS, BATCH, SIDE, TRAINING_IMAGES, SEEDS = 40, 32, 48, 1400, 5
ADAMW = partial(torch.optim.AdamW, lr=1e-3, fused=True)
SGD = partial(torch.optim.SGD, lr=1e-2, momentum=0.9, fused=True)
RUNS = [("resnet18.a1_in1k", ADAMW), ("resnet18.a1_in1k", SGD), ("mobilenetv3_small_100.lamb_in1k", ADAMW)]


def accuracy(model: nn.Module, make_optimizer: Callable[..., torch.optim.Optimizer], x: Tensor, y: Tensor) -> float:
    optimizer = make_optimizer(model.train().parameters())
    for batch in torch.randint(TRAINING_IMAGES, (STEPS, BATCH)):
        optimizer.zero_grad()
        F.cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()
    with torch.no_grad():
        return (model.eval()(x[TRAINING_IMAGES:]).argmax(1) == y[TRAINING_IMAGES:]).float().mean().item()


def main() -> None:
    torch.set_flush_denormal(True)  # dead channels are full of them, and they are slow on a CPU
    digits = load_digits()
    x, y = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 8 - 1, torch.tensor(digits.target)
    x = F.interpolate(x, size=SIDE, mode="bilinear").repeat(1, 3, 1, 1)
    for name, optimizer in RUNS:
        scores = defaultdict(list)
        for seed in range(SEEDS):
            torch.manual_seed(seed)
            original, file = timm.create_model(name, pretrained=True, num_classes=10).eval(), io.BytesIO()
            torch.onnx.export(original, (x[:2],), file, dynamo=False, input_names=["x"], dynamic_axes={"x": {0: "n"}})
            models = {"original": original, "loaded": onnx_mps.load(file.getvalue())}
            if seed == 0:
                models["batch_norms=False"] = onnx_mps.load(file.getvalue(), batch_norms=False)
            for label, model in models.items():
                torch.manual_seed(seed)
                scores[label].append(round(100 * accuracy(model, optimizer, x, y), 1))
        for label, found in scores.items():
            print(name, optimizer.func.__name__, label, f"{mean(found):.1f}%", found, flush=True)


if __name__ == "__main__":
    main()
