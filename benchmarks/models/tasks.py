"""What a contender does in one step: train, infer, generate, or answer as a session."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import onnxruntime
import peft
import torch
import transformers
from torch import Tensor, nn

import onnx_mps
from benchmarks.kernels.mac_path import as_cuda
from tests.support.tuning import open_folder

ORIGINAL, COMPILED, OURS, FROZEN = "original", "torch.compile", "ours", "frozen"
RANK = 8

Batch = dict[str, Tensor]


class Contender(NamedTuple):
    """One side of a row, before it is built. `folder` has the ONNX files."""

    name: str
    original: Callable[[], nn.Module]
    folder: Path
    device: str

    @property
    def is_ours(self) -> bool:
        return self.name in (OURS, FROZEN)

    def module(self, dtype: torch.dtype | None = None, lora: peft.LoraConfig | None = None) -> nn.Module:
        """The module on the device, in eval mode. Its adapters are the same on every device."""
        if self.is_ours:
            module = open_folder(self.folder, trainable=self.name == OURS)
        else:
            with torch.device(self.device):
                module = self.original()
        module = module.to(dtype) if dtype else module
        if lora:
            module, generator = peft.get_peft_model(module, lora), torch.Generator().manual_seed(0)
            for weight in (x for name, x in module.named_parameters() if "lora_" in name):
                weight.data.copy_(0.02 * torch.randn(weight.shape, generator=generator))
        if self.name == COMPILED:
            # A deep decoder takes too long to compile whole, so there its layers share one program, as torch advises.
            for part in [each for each in module.modules() if type(each).__name__.endswith("DecoderLayer")] or [module]:
                part.compile(dynamic=True)
        return module.to(self.device).eval()

    def running(self, step: Callable[[Batch], Any]) -> Callable[[Batch], Any]:
        return as_cuda()(step) if self.name == COMPILED else step


class Runner(NamedTuple):
    """step: what is timed. values: the numbers by which two devices are compared, if there are any."""

    step: Callable[[Batch], object]
    values: Callable[[Batch], Tensor] | None = None


class Task:
    """warm_up: the untimed steps. on_host: whether batches stay on the CPU. can_compile: with `torch.compile`."""

    warm_up: ClassVar[int] = 12
    on_host: ClassVar[bool] = False
    can_compile: ClassVar[bool] = False

    def runner(self, contender: Contender) -> Runner:
        raise NotImplementedError

    def in_float32(self) -> Task:
        """The same task as a reference for its values."""
        return self


@dataclass(frozen=True)
class Training(Task):
    """Forward, backward and fused AdamW. The rate is zero, so that every round computes the same.

    dtype: of the model's weights. peft keeps its adapters, which are on all linear layers, in float32.
    """

    loss: Callable[[nn.Module, Batch], Tensor]
    lora: bool = False
    dtype: torch.dtype | None = None
    autocast: torch.dtype | None = None
    dropout: float = 0.0
    dora: bool = False
    can_compile = True

    def runner(self, contender: Contender) -> Runner:
        lora = _lora(lora_dropout=self.dropout, use_dora=self.dora) if self.lora else None
        model = contender.module(self.dtype, lora).train()
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, lr=0, fused=True)

        def backward(batch: Batch) -> None:
            with torch.autocast(contender.device, self.autocast, enabled=self.autocast is not None):
                loss = self.loss(model, batch)
            loss.backward()

        def step(batch: Batch) -> None:
            backward(batch)
            optimizer.step()
            optimizer.zero_grad()

        def gradients(batch: Batch) -> Tensor:
            backward(batch)
            joined = torch.cat([x.grad.flatten() for x in trained if x.grad is not None])
            optimizer.zero_grad()
            return joined

        return Runner(contender.running(step), None if self.dropout else gradients)

    def in_float32(self) -> Task:
        return replace(self, dtype=None, autocast=None, dropout=0.0)


@dataclass(frozen=True)
class TrainerRun(Task):
    """A step here is a call of `Trainer.train` with LoRA, over eight batches that get shorter."""

    dtype: torch.dtype | None = None
    warm_up, on_host, BATCHES = 2, True, 8

    def runner(self, contender: Contender) -> Runner:
        settings = transformers.TrainingArguments(
            tempfile.gettempdir(), learning_rate=0, per_device_train_batch_size=1, num_train_epochs=1,
            save_strategy="no", report_to=[], disable_tqdm=True, remove_unused_columns=False, label_names=["labels"],
            use_cpu=contender.device == "cpu", dataloader_pin_memory=False,
        )  # fmt: skip
        model = contender.module(self.dtype, _lora())
        model.config.use_cache = False
        trainer = transformers.Trainer(model, settings, data_collator=lambda samples: samples[0])
        trainer.remove_callback(transformers.PrinterCallback)

        def step(batch: Batch) -> None:
            trainer.train_dataset = [
                {key: x[:, : x.shape[1] - cut] if x.dim() == 2 else x for key, x in batch.items()}
                for cut in range(self.BATCHES)
            ]
            trainer.train()

        return Runner(step)


@dataclass(frozen=True)
class Inference(Task):
    can_compile = True

    def runner(self, contender: Contender) -> Runner:
        model = contender.module()

        def step(batch: Batch) -> Tensor:
            with torch.no_grad():
                return model(batch["x"]) if "x" in batch else model(**batch)[0]

        return Runner(contender.running(step), step)


@dataclass(frozen=True)
class Generation(Task):
    """Greedy `generate`. The two dtypes are those of the original's weights and of our float weights."""

    tokens: int
    original_dtype: torch.dtype | None = None
    our_dtype: torch.dtype | None = None
    warm_up = 2

    def runner(self, contender: Contender) -> Runner:
        model = contender.module(self.our_dtype if contender.is_ours else self.original_dtype)
        settings = {"max_new_tokens": self.tokens, "min_new_tokens": self.tokens, "do_sample": False, "pad_token_id": 2}

        def first_logits(batch: Batch) -> Tensor:
            few = settings | {"max_new_tokens": min(self.tokens, 3), "min_new_tokens": 0}
            return torch.cat(model.generate(**batch, **few, output_logits=True, return_dict_in_generate=True).logits)

        return Runner(lambda batch: model.generate(**batch, **settings), first_logits)

    def in_float32(self) -> Task:
        return self if self.our_dtype is None else Generation(self.tokens)


@dataclass(frozen=True)
class Session(Task):
    """From NumPy to NumPy. The original is onnxruntime on the CPU."""

    on_host = True

    def runner(self, contender: Contender) -> Runner:
        path = contender.folder / "model.onnx"
        if contender.is_ours:
            provider = {"cpu": "CPU", "cuda": "CUDA", "mps": "MPS"}[contender.device] + "ExecutionProvider"
            session = onnx_mps.InferenceSession(path, providers=[provider])
        else:
            session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

        def step(batch: Batch) -> Tensor:
            return torch.from_numpy(session.run(None, {key: x.numpy() for key, x in batch.items()})[0])

        return Runner(step, step)


def _lora(**settings: Any) -> peft.LoraConfig:
    return peft.LoraConfig(r=RANK, target_modules="all-linear", **settings)
