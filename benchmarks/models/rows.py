"""What is measured: each row is a model, a task, and the sizes of its batches."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import Tensor, nn

from benchmarks.models.tasks import FROZEN, OURS, Generation, Inference, Session, Task, TrainerRun, Training
from tests.support import tuning, zoo
from tests.support.tuning import JOBS, images, labelled_texts, texts


@dataclass(frozen=True)
class Model:
    """original: builds it with random weights. write: puts its files into an empty folder."""

    original: Callable[[], nn.Module] | None
    write: Callable[[Path], object]


@dataclass(frozen=True)
class Row:
    """A batch is `batch(rows, length)`, where the length changes at every step. Sessions take onnxruntime as original.

    steps: the fewest that are timed. ours: the forms of our module that compete.
    """

    model: str
    task: Task
    batch: Callable[[int, int], dict[str, Tensor]]
    rows: int
    lengths: Sequence[int]
    steps: int = 24
    ours: tuple[str, ...] = (OURS,)


def _of_job(job: tuning.Job) -> Model:
    return Model(
        partial(job.build, job.layers),
        lambda folder: shutil.copytree(job.folder(job.original()), folder, dirs_exist_ok=True),
    )


def _from_zoo(name: str, folder: Path) -> None:
    source = zoo.build(name).parent
    for path in (*source.glob("model.onnx*"), *source.glob("genai_config.json")):
        shutil.copy(path, folder)


def _of_minilm(**settings: Any) -> Model:
    def write(folder: Path) -> None:
        _from_zoo("minilm", folder)
        tuning.save_config(tuning.minilm(6, **settings), folder)

    return Model(partial(tuning.minilm, 6, **settings), write)


MODELS = {
    "minilm": _of_minilm(),
    "minilm-dropout": _of_minilm(dropout={}),
    "smollm2": Model(partial(tuning.smollm2, 30), partial(_from_zoo, "smollm2_q4_cache")),
    "mobilenet": Model(torchvision.models.mobilenet_v3_small, partial(_from_zoo, "mobilenetv3_ts")),
    "silero": Model(None, partial(_from_zoo, "silero_vad")),
    **{name: _of_job(JOBS[f"{name}_lora"]) for name in ("vit", "long", "qwen3", "t5")},
    **{name: _of_job(JOBS[name]) for name in ("resnet", "convnext", "efficientnet")},
}


def _prompts(rows: int, length: int) -> dict[str, Tensor]:
    return {key: x for key, x in texts(rows, length).items() if key != "token_type_ids"}


def _photos(rows: int, side: int) -> dict[str, Tensor]:
    return {"x": images(rows, side)["pixel_values"]}


def _sound(rows: int, length: int) -> dict[str, Any]:
    return {name: torch.from_numpy(x) for name, x in zoo.feeds("silero_vad").items()}


_BFLOAT16, _BOTH, _OWN = torch.bfloat16, (OURS, FROZEN), tuning.own_loss
_decoder = partial(Training, tuning.decoder_loss, lora=True)
_smollm2 = partial(Row, "smollm2", batch=labelled_texts, rows=4, lengths=range(256, 513))
_minilm = partial(Row, "minilm", batch=texts, rows=32, lengths=range(64, 129), steps=48)

#: The figures of the manual.
MAIN = {
    "smollm2-lora": _smollm2(_decoder(dtype=_BFLOAT16)),
    "minilm-lora": _minilm(Training(tuning.embedding_loss, lora=True)),
    "minilm-all": _minilm(Training(tuning.embedding_loss)),
    "minilm-infer": Row("minilm", Inference(), texts, 1, range(16, 129), 200, _BOTH),
    "prompt-4096": Row("smollm2", Generation(1, _BFLOAT16, _BFLOAT16), _prompts, 1, range(4081, 4097), 12, (FROZEN,)),
    "minilm-repeat": Row("minilm", Inference(), texts, 1, [128], 200, _BOTH),
    "mobilenet-repeat": Row("mobilenet", Inference(), _photos, 1, [224], 200, _BOTH),
    "decoding": Row("smollm2", Generation(64, torch.float16), _prompts, 1, [16], 4, (FROZEN,)),
}
#: The other ways in.
WAYS = {
    "smollm2-autocast": _smollm2(_decoder(autocast=_BFLOAT16)),
    "smollm2-dropout": _smollm2(_decoder(dtype=_BFLOAT16, dropout=0.05)),
    "minilm-dora": _minilm(Training(tuning.embedding_loss, lora=True, dora=True)),
    "smollm2-trainer": _smollm2(TrainerRun(_BFLOAT16), steps=3),
    "vit-trainer": Row("vit", TrainerRun(), images, 8, [224], 3),
    "decoding-default": Row("smollm2", Generation(64, torch.float16), _prompts, 1, range(8, 40), 4),
    "qwen3-generate": Row("qwen3", Generation(64), _prompts, 1, range(8, 40), 8, _BOTH),
    "minilm-session": Row("minilm", Session(), texts, 1, range(16, 129), 200),
    "silero-session": Row("silero", Session(), _sound, 1, [576], 200),
}
#: Other families, in float32.
FAMILIES = {
    "vit-lora": Row("vit", Training(_OWN, lora=True), images, 8, [224]),
    "long-lora": Row("long", _decoder(), labelled_texts, 1, range(2800, 3001), 12),
    "qwen3-lora": Row("qwen3", _decoder(), labelled_texts, 4, range(128, 257)),
    "t5-lora": Row("t5", Training(_OWN, lora=True), tuning.translations, 8, range(64, 129)),
    "minilm-dropout": Row("minilm-dropout", Training(tuning.embedding_loss, lora=True), texts, 32, range(64, 129), 48),
    "resnet-all": Row("resnet", Training(tuning.classifier_loss), images, 16, [224]),
    "convnext-all": Row("convnext", Training(tuning.classifier_loss), images, 16, [224]),
    "efficientnet-all": Row("efficientnet", Training(tuning.classifier_loss), images, 16, [224]),
}
#: Steps that keep the GPU busy.
LARGE = {
    "smollm2-long": Row("smollm2", _decoder(dtype=_BFLOAT16), labelled_texts, 1, range(1900, 2049), 6),
    "resnet-autocast": Row("resnet", Training(tuning.classifier_loss, autocast=_BFLOAT16), images, 64, [224]),
    "minilm-batch": Row("minilm", Inference(), texts, 64, range(200, 257)),
    "efficientnet-batch": Row("efficientnet", Inference(), _photos, 32, [224]),
    "convnext-batch": Row("convnext", Inference(), _photos, 16, [224]),
}
ROWS = MAIN | WAYS | FAMILIES | LARGE
GROUPS = {"main": MAIN, "ways": WAYS, "families": FAMILIES, "large": LARGE, "all": ROWS}
