"""Each kind of whole model beside its original: `python -m benchmarks.folders --help`."""

from __future__ import annotations

import json
import multiprocessing
import os
import tempfile
import time
import traceback
import warnings
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import transformers
import typer

import onnx_mps
from benchmarks.folders.kinds import KINDS, NEW_TOKENS, STEPS, TOY, Batch, Sizes
from benchmarks.kernels.mac_path import take_mac_path
from benchmarks.models.timing import take_turns
from onnx_mps.torch_internals import pytree

HEADER = "| kind | work | original ms | ours ms | ours ÷ original | error |\n|---|---|--:|--:|--:|--:|"

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def run(
    kinds: Annotated[list[str] | None, typer.Argument(help=f"By default all: {', '.join(KINDS)}.")] = None,
    device: str = "cuda",
    seconds: Annotated[float, typer.Option(help="The least time for which a row is timed.")] = 0.5,
    toy: Annotated[bool, typer.Option(help="Tiny models and few calls, to try the benchmark itself.")] = False,
    results: Annotated[Path | None, typer.Option(help="A JSON file, written after every row.")] = None,
) -> None:
    """Time inference and a training step, in float32. The error is that of our result or loss, over the original's.

    The folders are exported first, side by side, so that nothing else runs while a row is timed.
    """
    if unknown := set(kinds or ()) - KINDS.keys():
        raise typer.BadParameter(f"there is no kind {unknown.pop()!r}")
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", onnx_mps.ShaderFallbackWarning)
    sizes, names, rows, failed = TOY if toy else Sizes(), list(_available(kinds or list(KINDS))), [], False
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        with multiprocessing.get_context("fork").Pool(1 if toy else os.cpu_count()) as pool:
            written = pool.map(partial(_write, Path(scratch), sizes), names, chunksize=1)
        print(f"exported in {time.perf_counter() - start:.0f} s")
        if device == "cuda":
            take_mac_path()
        where = torch.cuda.get_device_name() if device == "cuda" else device
        print(f"{where}, torch {torch.__version__}, transformers {transformers.__version__}\n\n{HEADER}")
        for name, problem in zip(names, written):
            try:
                for row in () if problem else _measure(name, Path(scratch, name), sizes, device, 0 if toy else seconds):
                    print("| {kind} | {work} | {original:.1f} | {ours:.1f} | {ratio:.2f} | {error:.0e} |".format(**row))
                    rows.append(row)
                    if results:
                        results.write_text(json.dumps(rows))
            except Exception:  # the other kinds are still worth their time
                problem = traceback.format_exc(-4)
            if problem:
                failed = True
                print(f"| {name} | failed |\n{problem}", flush=True)
    raise typer.Exit(failed)


def _available(names: list[str]) -> Iterator[str]:
    for name in names:
        if missing := [package for package in KINDS[name].needs if find_spec(package) is None]:
            print(f"{name} is skipped, since {' and '.join(missing)} is not installed")
        else:
            yield name


def _original(name: str, sizes: Sizes) -> Any:
    torch.manual_seed(0)
    original = KINDS[name].build(sizes)
    return original.eval() if isinstance(original, torch.nn.Module) else original


def _write(scratch: Path, sizes: Sizes, name: str) -> str | None:
    """Export one kind, and give the traceback if that fails."""
    torch.set_num_threads(1)
    try:
        original = _original(name, sizes)
        if isinstance(original, transformers.PreTrainedModel):
            original.set_attn_implementation("eager")
        KINDS[name].write(original, scratch / name, sizes)
    except Exception:
        return traceback.format_exc(-4)
    return None


def _measure(name: str, folder: Path, sizes: Sizes, device: str, seconds: float) -> Iterator[dict[str, Any]]:
    kind, original = KINDS[name], _original(name, sizes)
    batch = pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), kind.batch(original, sizes))
    models = {"original": original.to(device), "ours": onnx_mps.from_pretrained(folder).to(device)}

    def compare(work: str, steps: dict[str, Any]) -> dict[str, Any]:
        theirs, ours = (step(batch).detach().float() for step in steps.values())
        for step in steps.values():
            step(batch)
        times = take_turns(steps, [batch], 6 if seconds else 1, seconds)
        medians = {side: 1e3 * float(np.median(each)) for side, each in times.items()}
        ratio, error = medians["ours"] / medians["original"], ((ours - theirs).norm() / theirs.norm()).item()
        return {"kind": name, "work": work, **medians, "ratio": ratio, "error": error}

    is_pipeline = not isinstance(original, torch.nn.Module)
    if is_pipeline:
        work, infer = f"an image in {STEPS} steps", _draw
    else:
        work, infer = (f"{NEW_TOKENS} new tokens", _generate) if original.can_generate() else ("forward", _predict)
    yield compare(work, {side: partial(infer, model) for side, model in models.items()})
    trained = {side: _trainable(model.unet if is_pipeline else model, kind.targets) for side, model in models.items()}
    yield compare(
        "LoRA step" if kind.targets else "training step", {side: partial(_train, m) for side, m in trained.items()}
    )


def _draw(pipeline: Any, batch: Batch) -> torch.Tensor:
    pipeline.set_progress_bar_config(disable=True)
    seeded = torch.Generator().manual_seed(0)
    return pipeline("w5 w9", num_inference_steps=STEPS, generator=seeded, output_type="pt").images


def _generate(model: Any, batch: Batch) -> torch.Tensor:
    """The logits of the first new token, for the batch's first row."""
    prompt = {name: x[:1] for name, x in batch.items() if name != "labels"}
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return model.generate(
        **prompt, **lengths, do_sample=False, return_dict_in_generate=True, output_logits=True
    ).logits[0]


@torch.no_grad()
def _predict(model: Any, batch: Batch) -> torch.Tensor:
    return model(**{name: x for name, x in batch.items() if name not in ("labels", "return_loss")})[0]


def _trainable(model: Any, targets: tuple[str, ...]) -> Any:
    if targets:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=list(targets)))
    return model.train()


def _train(model: Any, batch: Batch) -> torch.Tensor:
    """Forward and backward. The optimizer's work would be the same on both sides."""
    model.zero_grad()
    output = model(**batch)
    loss = output.sample.square().mean() if "sample" in batch else output.loss
    loss.backward()
    return loss


if __name__ == "__main__":
    app()
