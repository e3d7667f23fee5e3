"""`onnx-mps generate`: continues a prompt, streams the text and times the tokens."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, TextStreamer

from onnx_mps.errors import InputError, ModelFileError
from onnx_mps.integrations.transformers.pretrained import from_pretrained
from onnx_mps.mps.devices import choose_device
from onnx_mps.text import printable


@dataclass
class GenerationReport:
    """The speed leaves out the first token, which also pays for the prompt and for compiling shaders."""

    device: str
    prompt_tokens: int
    new_tokens: int
    first_token_seconds: float
    tokens_per_second: float | None
    text: str

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def __rich__(self) -> str:
        speed = f", then {self.tokens_per_second:.1f} tokens a second" if self.tokens_per_second else ""
        return f"{self.new_tokens} tokens on {self.device}: the first after {self.first_token_seconds:.2f} s{speed}"


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, quiet: bool) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.quiet, self.text = quiet, ""
        self.times: list[float] = []

    def put(self, value: Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self.times.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.text += text
        if not self.quiet:
            # What a model writes must not steer the terminal.
            safe = "".join(c if c in "\n\t" else printable(c) for c in text)
            print(safe, end="\n" if stream_end else "", flush=True)


def load_for_text(folder_or_id: str, file_name: str | None, device: str | None) -> tuple[Any, Any]:
    """The frozen model on its device, and its tokenizer."""
    chosen = choose_device(device)
    model = from_pretrained(folder_or_id, file_name, trainable=False)
    if not model.can_generate() or model.main_input_name != "input_ids":
        raise InputError(f"{folder_or_id!r} is not a model that generates text from text.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            model.origin.tokenizer_folder(), config=model.config, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        raise ModelFileError(f"Cannot load the tokenizer of {folder_or_id!r}: {error}") from error
    return model.to(chosen), tokenizer


def generate_text(
    model: Any,
    tokenizer: Any,
    prompt: str,
    max_new_tokens: int,
    temperature: float,
    chat: bool,
    seed: int,
    stream: bool,
) -> GenerationReport:
    """Greedy at a temperature of 0. With `chat`, a tokenizer's chat template frames the prompt as a user's message."""
    if chat and tokenizer.chat_template:
        message = [{"role": "user", "content": prompt}]
        batch = tokenizer.apply_chat_template(
            message, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
    else:
        batch = tokenizer(prompt, return_tensors="pt")
    ids = batch["input_ids"]
    if not ids.numel():
        raise InputError("The prompt has no tokens.")
    context = getattr(model.config, "max_position_embeddings", None)
    if context and not model.config.is_encoder_decoder:
        if ids.shape[1] >= context:
            raise InputError(f"The prompt has {ids.shape[1]} tokens, and the model has room for {context} in all.")
        max_new_tokens = min(max_new_tokens, context - ids.shape[1])

    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    streamer, ids = _Streamer(tokenizer, quiet=not stream), ids.to(model.device)
    torch.manual_seed(seed)
    start = time.perf_counter()
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=max_new_tokens,
        num_beams=1,
        streamer=streamer,
        **sampling,
    )
    first, last, count = streamer.times[0], streamer.times[-1], len(streamer.times)
    speed = (count - 1) / (last - first) if last > first else None
    return GenerationReport(model.device.type, ids.shape[1], count, first - start, speed, streamer.text)
