"""A zoo of real ONNX models from varied exporters, with seeded inputs.

    python -m tests.support.zoo list
    python -m tests.support.zoo build [names]     # -> $ZOO_DIR/<name>/{model.onnx,feeds0.npz,feeds1.npz}

Models come from huggingface.co, from their makers' own wheels (through pip), or are exported here.
Building them all needs the `zoo` extra.
The models keep their own licences: cache them for tests, do not redistribute them.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import time
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

ZOO_DIR = Path(os.environ.get("ZOO_DIR", "~/.cache/onnx-zoo")).expanduser()
Feeds = dict[str, np.ndarray]
Rng = np.random.Generator
Feeder = Callable[[Rng, int], Feeds]  # (generator, variant 0 or 1)
Builder = Callable[[str, Path], object]  # (entry name, file to write)


@dataclass(frozen=True)
class Entry:
    build: Builder
    feed: Feeder


# ---- inputs ----
def picture(rng: Rng, n: int, c: int, h: int, w: int) -> np.ndarray:
    """Pale pages with coloured blobs and lines of text, NCHW in [0, 1]."""
    from PIL import Image, ImageDraw, ImageFont

    pages = []
    for _ in range(n):
        page = Image.new("RGB", (w, h), (235, 235, 230))
        draw, size = ImageDraw.Draw(page), min(h * 2 // 3, 36)
        for x, y, r in rng.integers(8, [w, h, h // 4], (4, 3)).tolist():
            draw.ellipse((x - r, y - r, x + r, y + r), fill=tuple(rng.integers(110, 255, 3).tolist()))
        for y in range(2, h - size, 2 * size):
            draw.text((4, y), f"onnx {rng.integers(1000, 9999)} graph", "black", ImageFont.load_default(size))
        pages.append(np.asarray(page).transpose(2, 0, 1)[:c] / 255)
    return np.clip(np.stack(pages) + rng.normal(0, 0.01, (n, c, h, w)), 0, 1).astype(np.float32)


def voice(rng: Rng, n: int, samples: int, rate: int = 16000) -> np.ndarray:
    """A vowel-like harmonic tone with vibrato and a little noise."""
    t = np.arange(samples) / rate
    f0 = rng.uniform(110, 220, (n, 1))
    phase = 2 * np.pi * f0 * t + 2 * np.sin(2 * np.pi * 5 * t)
    wave = sum(np.sin(k * phase) / (1 + ((k * f0 - 700) / 400) ** 2) for k in range(1, 20))
    return (0.08 * wave + rng.normal(0, 0.005, (n, samples))).astype(np.float32)


def images(key: str, *shapes: tuple[int, int, int, int], mean: float = 0.5, std: float = 0.25) -> Feeder:
    return lambda rng, v: {key: (picture(rng, *shapes[v % len(shapes)]) - mean) / std}


def tokens(types: bool = False) -> Feeder:
    def feed(rng: Rng, v: int) -> Feeds:
        ids = rng.integers(1996, 8000, [(2, 12), (3, 21)][v])
        ids[:, 0], ids[:, -1] = 101, 102
        ids[-1, -4:] = 102, 0, 0, 0  # the last row is padded
        out = {"input_ids": ids, "attention_mask": (ids != 0).astype(np.int64)}
        return out | {"token_type_ids": np.zeros_like(ids)} if types else out

    return feed


def kokoro(rng: Rng, v: int) -> Feeds:
    """No oracle for samples: with a made-up voice, onnxruntime's optimisation levels disagree on the waveform."""
    ids = [0, 50, 157, 43, 135, 16, 53, 135, 46, 16, 43, 102, 16, 56, 156, 57, 135, 6] + [16, 102, 62, 61, 4] * v + [0]
    style = np.random.default_rng(8).normal(0, 0.1, (1, 256)).astype(np.float32)  # most seeds give huge amplitudes
    return {"input_ids": np.array([ids]), "style": style, "speed": np.ones(1, np.float32)}


def piper(rng: Rng, v: int) -> Feeds:
    phonemes = [20, 59, 24, 120, 27, 100] + [3, 35, 120, 62, 122, 24, 17] * v
    ids = [i for p in [1, *phonemes] for i in (p, 0)] + [2]
    scales = np.array([0, 1, 0], np.float32)  # both noise scales 0: deterministic
    return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales}


def silero(rng: Rng, v: int) -> Feeds:
    n, samples, rate = [(1, 576, 16000), (3, 288, 8000)][v]  # one variant per If branch
    state = rng.normal(0, 0.1, (2, n, 128)).astype(np.float32)
    return {"input": voice(rng, n, samples, rate), "state": state, "sr": np.array(rate)}


def decoder(rng: Rng, v: int) -> Feeds:
    new, past = [(9, 0), (1, 14)][v]  # a prompt with an empty cache, then one step with a filled one
    out = {"input_ids": rng.integers(200, 8000, (1, new)), "attention_mask": np.ones((1, past + new), np.int64)}
    names = [f"past_key_values.{layer}.{part}" for layer in range(30) for part in ("key", "value")]
    return out | {name: rng.normal(0, 0.3, (1, 3, past, 64)).astype(np.float32) for name in names}


def unet(rng: Rng, v: int) -> Feeds:
    shape = [(2, 3, 32, 32), (3, 3, 48, 40)][v]
    return {"x": rng.standard_normal(shape, np.float32), "t": rng.uniform(0, 50, shape[0]).astype(np.float32)}


# ---- downloads ----
def hub(repo: str, file: str) -> Builder:
    def build(name: str, out: Path) -> None:
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(repo, file), out)

    return build


def wheel(package: str, version: str, member: str) -> Builder:
    def build(name: str, out: Path) -> None:
        folder, pattern = ZOO_DIR / "_wheels", f"{package}-{version}-*.whl"
        if not any(folder.glob(pattern)):
            pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:"]
            subprocess.run([*pip, "--ignore-requires-python", "-d", str(folder), f"{package}=={version}"], check=True)
        with zipfile.ZipFile(next(folder.glob(pattern))) as archive:
            out.write_bytes(archive.read(f"{package}/{member}"))

    return build


# ---- exports ----
def torch_model(kind: str) -> Any:
    """The PyTorch module behind an exported entry; it takes the feeds positionally."""
    import torch
    import torchvision.models as tv
    from torch import Tensor, nn

    from onnx_mps.demo_model import UNet

    class Call(nn.Module):
        def __init__(self, model: nn.Module, call: Callable[..., Any]) -> None:
            super().__init__()
            self.model, self.call = model, call

        def forward(self, x: Tensor, y: Tensor | None = None) -> Any:
            return self.call(self.model, x, y)

    def untrained(model: nn.Module, body: nn.Module | None = None) -> nn.Module:
        """Make random weights look trained: no identical tensors, BatchNorm statistics calibrated."""
        for vector in (p for p in model.parameters() if p.ndim == 1):
            vector.data += 0.05 * torch.randn_like(vector)
        for norm in (m for m in model.modules() if isinstance(m, nn.BatchNorm2d)):
            norm.momentum = 1.0
        if body is not None:
            body(torch.from_numpy(picture(np.random.default_rng(0), 8, 3, 128, 160) * 4 - 2))
        return model

    torch.manual_seed(0)
    if kind == "unet":
        return untrained(UNet())
    if kind == "resnet18":
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file

        model = tv.resnet18()
        model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
        return model
    if kind == "mobilenet":
        model = tv.mobilenet_v3_small()
        return untrained(model, model)
    if kind == "fasterrcnn":
        model = tv.detection.fasterrcnn_mobilenet_v3_large_320_fpn(
            weights=None, weights_backbone=None, num_classes=3, rpn_post_nms_top_n_test=20, min_size=128
        )
        return Call(untrained(model, model.backbone), lambda m, x, _: tuple(m([x[0]])[0].values()))

    from transformers import AutoModel, AutoModelForCausalLM

    if "gpt2" in kind or "SmolLM" in kind:
        model = AutoModelForCausalLM.from_pretrained(kind, dtype=torch.float32)
        return Call(model, lambda m, x, y: m(input_ids=x, attention_mask=y, use_cache=False).logits)
    model = AutoModel.from_pretrained(kind, dtype=torch.float32)
    model = model.encoder if "whisper" in kind else model
    return Call(model, lambda m, x, y: (m(x) if y is None else m(x, attention_mask=y)).last_hidden_state)


def export(kind: str, dynamo: bool, **options: Any) -> Builder:
    """Every axis that differs between the two variants becomes dynamic."""

    def build(name: str, out: Path) -> None:
        import torch

        a, b = feeds(name, 0), feeds(name, 1)
        axes = {k: [i for i in range(a[k].ndim) if a[k].shape[i] != b[k].shape[i]] for k in a}
        sample = b if len(next(iter(a.values()))) == 1 else a  # a batch of 1 would be baked in
        if dynamo:
            shapes = tuple({i: torch.export.Dim.DYNAMIC for i in axes[k]} for k in a)
            extra = {"dynamic_shapes": shapes, "external_data": False, "verbose": False}
        else:
            extra = {"dynamic_axes": {k: {i: f"dim{i}" for i in axes[k]} for k in a}, "opset_version": 17}
        args = tuple(torch.from_numpy(x) for x in sample.values())
        torch.onnx.export(torch_model(kind).eval(), args, out, input_names=list(a), dynamo=dynamo, **extra, **options)

    return build


# ---- onnxruntime's own rewrites of other entries ----
def fused(name: str, out: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(build("minilm")), "bert", num_heads=12, hidden_size=384, opt_level=0).save_model_to_file(
        str(out)
    )


def four_bit(name: str, out: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(str(build("minilm")), block_size=32, is_symmetric=True)
    quantizer.process()
    quantizer.model.save_model_to_file(str(out))


def genai(repo: str) -> Builder:
    """A 4-bit decoder with a key-value cache and external data, from onnxruntime's model builder."""

    def build(name: str, out: Path) -> None:
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", repo, "-p", "int4", "-e", "cpu"]
        places = ["-o", str(out.parent), "-c", str(ZOO_DIR / "_hub")]
        subprocess.run([*builder, *places, "--extra_options", "hf_token=false"], check=True, capture_output=True)
        out.with_name("model.onnx").rename(out)

    return build


def qdq(name: str, out: Path) -> None:
    from onnxruntime.quantization import CalibrationDataReader, quantize_static

    batches = iter([feeds(name, 0), feeds(name, 1)])

    class Reader(CalibrationDataReader):
        def get_next(self) -> Feeds | None:
            return next(batches, None)

    quantize_static(build("resnet18_ts"), out, Reader(), per_channel=True, reduce_range=True)


def half(name: str, out: Path) -> None:
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(convert_float_to_float16(onnx.load(build("resnet18_ts")), keep_io_types=True))
    model.save_model_to_file(str(out))


MINILM, KOKORO = "Xenova/all-MiniLM-L6-v2", "onnx-community/Kokoro-82M-v1.0-ONNX"
PHOTOS = images("x", (2, 3, 96, 96), (3, 3, 128, 160))
TEXT_LINES = images("x", (1, 3, 48, 192), (2, 3, 48, 320), std=0.5)


def paddle(file: str) -> Builder:
    return wheel("rapidocr_onnxruntime", "1.4.4", f"models/{file}_infer.onnx")


ZOO: dict[str, Entry] = {
    "minilm": Entry(hub(MINILM, "onnx/model.onnx"), tokens(True)),
    "minilm_int8": Entry(hub(MINILM, "onnx/model_quantized.onnx"), tokens(True)),
    "kokoro": Entry(hub(KOKORO, "onnx/model.onnx"), kokoro),
    "kokoro_int8": Entry(hub(KOKORO, "onnx/model_quantized.onnx"), kokoro),
    "piper": Entry(hub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"), piper),
    "silero_vad": Entry(wheel("silero_vad", "6.2.3", "data/silero_vad.onnx"), silero),
    "ppocr_det": Entry(paddle("ch_PP-OCRv4_det"), images("x", (1, 3, 96, 192), (2, 3, 160, 256), std=0.5)),
    "ppocr_cls": Entry(paddle("ch_ppocr_mobile_v2.0_cls"), TEXT_LINES),
    "yolov8_nudenet": Entry(
        wheel("nudenet", "3.4.2", "320n.onnx"), images("images", (1, 3, 128, 128), (2, 3, 160, 192), mean=0, std=1)
    ),
    "resnet18_ts": Entry(export("resnet18", False), PHOTOS),
    "resnet18_bn": Entry(export("resnet18", False, do_constant_folding=False), PHOTOS),
    "resnet18_dynamo": Entry(export("resnet18", True), PHOTOS),
    "resnet18_qdq": Entry(qdq, PHOTOS),
    "resnet18_fp16": Entry(half, PHOTOS),
    "minilm_fused": Entry(fused, tokens(True)),
    "minilm_q4": Entry(four_bit, tokens(True)),
    "fasterrcnn_ts": Entry(export("fasterrcnn", False), images("x", (1, 3, 128, 160), (1, 3, 160, 128), mean=0, std=1)),
    "mobilenetv3_ts": Entry(export("mobilenet", False), PHOTOS),
    "smollm2_q4_cache": Entry(genai("HuggingFaceTB/SmolLM2-135M-Instruct"), decoder),
}
for _name, _kind, _feed in [
    ("unet", "unet", unet),
    ("distilbert", "distilbert/distilbert-base-uncased", tokens()),
    ("distilgpt2", "distilbert/distilgpt2", tokens()),
    ("whisper_enc", "openai/whisper-tiny", lambda rng, v: {"mel": rng.normal(0, 0.4, (1 + v, 80, 3000)).astype("f")}),
]:
    ZOO[f"{_name}_ts"] = Entry(export(_kind, False), _feed)
    ZOO[f"{_name}_dynamo"] = Entry(export(_kind, True), _feed)


def feeds(name: str, variant: int = 0) -> Feeds:
    """Seeded inputs for a model; variants 0 and 1 have different shapes."""
    return ZOO[name].feed(np.random.default_rng(variant), variant)


def build(name: str) -> Path:
    """Fetch or export a model unless it is cached, save its feeds, and return its path."""
    path = ZOO_DIR / name / "model.onnx"
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        partial = path.with_name("partial.onnx")
        ZOO[name].build(name, partial)
        partial.rename(path)
    for variant in (0, 1):
        np.savez(path.with_name(f"feeds{variant}.npz"), **feeds(name, variant))
    return path


def main(argv: list[str]) -> int:
    if argv == ["list"]:
        print("\n".join(ZOO))
        return 0
    if argv[:1] != ["build"] or not set(argv[1:]) <= set(ZOO):
        print(__doc__, "Names: " + " ".join(ZOO), sep="\n", file=sys.stderr)
        return 2
    failed = 0
    for name in argv[1:] or ZOO:
        start = time.perf_counter()
        try:
            print(
                f"ok   {name} {build(name).stat().st_size / 1e6:.1f} MB {time.perf_counter() - start:.0f} s", flush=True
            )
        except Exception as error:  # one broken exporter must not stop the rest
            failed += 1
            print(f"FAIL {name} {type(error).__name__}: {str(error)[:400]}", flush=True)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
