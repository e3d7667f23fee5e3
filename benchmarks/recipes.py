"""The same fine-tuning for an original and for its export: a text encoder, and a detector with new classes.

Run it as `python -m benchmarks.recipes text` or `... detector`. Each takes a minute or two on one core. The first
downloads MiniLM and needs `vaderSentiment`, and the second needs `ultralytics`.
"""

from __future__ import annotations

import copy
import os
import sys
import tempfile
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import onnx_mps

SIDE = 64


def text() -> None:
    """Whether a word is pleasant, with transformers' usual recipe: AdamW from 5e-5, falling to zero."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    rows = [line.split("\t") for line in (files("vaderSentiment") / "vader_lexicon.txt").read_text("utf-8").split("\n")]
    rated = {row[0]: float(row[1]) > 0 for row in rows if row[0].isalpha() and len(row[0]) > 3}
    # Words of one stem stay on one side.
    held_out, training = ([word for word in rated if (sum(word[:4].encode()) % 8 == 0) == side] for side in (1, 0))
    tokenizer = AutoTokenizer.from_pretrained("Xenova/all-MiniLM-L6-v2")

    def run(model: nn.Module, words: list[str]) -> Any:
        labels = torch.tensor([rated[word] for word in words]).long()
        output = model(**tokenizer(words, padding=True, return_tensors="pt"), labels=labels)
        return output.loss, (output.logits.argmax(1) == labels).float().mean()

    for seed in range(3):
        torch.manual_seed(seed)
        original = AutoModelForSequenceClassification.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
        loaded = onnx_mps.from_pretrained("Xenova/all-MiniLM-L6-v2", num_labels=2)
        for head in ("bert.pooler", "classifier"):  # the file has neither, and a run this short depends on their draw
            loaded.get_submodule(head).load_state_dict(original.get_submodule(head).state_dict())
        for label, model in {"original": original, "loaded": loaded}.items():
            torch.manual_seed(seed)
            optimizer = torch.optim.AdamW(model.train().parameters(), lr=5e-5, fused=True)
            schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 40)
            for batch in torch.randint(len(training), (40, 32)):
                optimizer.zero_grad()
                run(model, [training[index] for index in batch])[0].backward()
                optimizer.step()
                schedule.step()
            with torch.no_grad():
                print(f"seed {seed}, {label}: {run(model.eval(), held_out)[1]:.1%} of {len(held_out)}", flush=True)


def boxes(count: int, by_colour: bool) -> tuple[Tensor, dict[str, Tensor]]:
    """Images of one box each. Its class is its colour, or else whether it is hollow."""
    images, sizes = torch.rand(count, 3, SIDE, SIDE) / 4, torch.randint(20, 40, (count, 2))
    corners, colours = (torch.rand(count, 2) * (SIDE - sizes)).long(), torch.randint(3, (count,))
    classes = colours if by_colour else torch.randint(2, (count,))
    for image, (x, y), (width, height), colour, kind in zip(images, corners, sizes, colours, classes):
        image[colour, y : y + height, x : x + width] = 1
        if kind and not by_colour:
            image[colour, y + 4 : y + height - 4, x + 4 : x + width - 4] = 0
    places = torch.cat([corners + sizes / 2, sizes], 1) / SIDE
    return images, {"batch_idx": torch.arange(count), "cls": classes[:, None].float(), "bboxes": places}


def fit(model: nn.Module, loss_of: Callable[..., Tensor], steps: int, by_colour: bool) -> list[float]:
    """Ultralytics' choice for a small data set: AdamW at 0.01 / (4 + classes), warmed up and falling, with clipping."""
    optimizer, losses = torch.optim.AdamW(model.train().parameters(), 0.01 / (6 + by_colour), fused=True), []
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 10, 1 - step / steps))
    torch.manual_seed(1)
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := loss_of(*boxes(8, by_colour))).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 10)
        optimizer.step()
        schedule.step()
        losses.append(loss.item() / 8)
    return losses


def found(predictions: Tensor, labels: dict[str, Tensor]) -> float:
    """The share of images whose most confident box has the right class, and overlaps the true one by half."""
    from ultralytics.utils.metrics import bbox_iou

    best = predictions[torch.arange(len(predictions)), :, predictions[:, 4:].amax(1).argmax(1)]
    is_near = bbox_iou(best[:, :4], labels["bboxes"] * SIDE)[:, 0] > 0.5
    return (is_near & (best[:, 4:].argmax(1) == labels["cls"][:, 0])).float().mean().item()


def detector() -> None:
    """YOLOv8n learns boxes by colour, is exported by Ultralytics, and both then learn two other classes."""
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")  # or it looks for a network, and installs packages
    from ultralytics import YOLO
    from ultralytics.nn.tasks import DetectionModel
    from ultralytics.utils import DEFAULT_CFG
    from ultralytics.utils.loss import v8DetectionLoss

    torch.manual_seed(0)
    original = DetectionModel("yolov8n.yaml", nc=3, verbose=False)
    original.args = DEFAULT_CFG
    fit(original, lambda images, labels: original.loss(labels | {"img": images})[0].sum(), 150, True)
    with tempfile.TemporaryDirectory() as folder:
        yolo = YOLO("yolov8n.yaml")
        yolo.model = copy.deepcopy(original)
        yolo.model.args = dict(DEFAULT_CFG)
        yolo.model.task, yolo.model.pt_path = "detect", str(Path(folder, "boxes.pt"))
        source = yolo.export(format="onnx", imgsz=SIDE, simplify=False, device="cpu")
        loaded = onnx_mps.load(source, batch_norms=True)

    theirs, (*_, ours) = original.model[-1], loaded.model.children()
    theirs.nc, theirs.no = 2, theirs.no - 1
    for first, second in zip(theirs.cv3, ours.cv3):
        first[2] = nn.Conv2d(first[2].in_channels, 2, 1)
        nn.init.constant_(first[2].bias, -6.0)
        second[2] = copy.deepcopy(first[2])
    criterion, maps = v8DetectionLoss(original), {}
    for branch in (*ours.cv2, *ours.cv3):
        branch[2].register_forward_hook(lambda layer, inputs, output: maps.update({layer: output}))

    def predictions(images: Tensor) -> dict[str, Any]:
        loaded(images)
        sides, scores = ([maps[branch[2]] for branch in branches] for branches in (ours.cv2, ours.cv3))
        joined = (torch.cat([each.flatten(2) for each in part], 2) for part in (sides, scores))
        return dict(zip(("boxes", "scores"), joined), feats=scores)

    test_images, test_labels = boxes(200, False)
    for label, model, predict in ("original", original, original), ("loaded", loaded, predictions):
        losses = fit(model, lambda images, labels, run=predict: criterion(run(images), labels)[0].sum(), 60, False)
        with torch.no_grad():
            result = model.eval()(test_images)
        share = found(result if model is loaded else result[0], test_labels)
        print(
            label, "loss", *(f"{sum(losses[at : at + 10]) / 10:.2f}" for at in range(0, 60, 10)), f"found {share:.1%}"
        )


if __name__ == "__main__":
    {"text": text, "detector": detector}[sys.argv[1]]()
