"""`onnx-mps generate`: continues a prompt, streams the text and times the tokens."""

from __future__ import annotations

import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import TextStreamer

from onnx_mps.errors import InputError, ModelFileError
from onnx_mps.integrations.transformers.multimodal import TOKEN_TYPES, TokenTypesError
from onnx_mps.integrations.transformers.pretrained import from_pretrained
from onnx_mps.mps.devices import choose_device
from onnx_mps.text import printable
from onnx_mps.tools.cli.sources import require_package


@dataclass
class GenerationReport:
    """The text that was generated, and how long it took.

    The speed leaves out the first token, which also pays for the prompt and for compiling shaders.
    """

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


def read_image(path: Path) -> Any:
    """The picture in RGB, turned as its camera recorded."""
    require_package("PIL", "pillow")
    from PIL import Image, ImageOps

    try:
        with Image.open(path.expanduser()) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {str(path)!r}: {error}") from error


def load_generator(folder_or_id: str, file_name: str | None, device: str | None) -> tuple[Any, Any]:
    """The frozen model on its device, and its tokenizer."""
    chosen = choose_device(device)
    model = from_pretrained(folder_or_id, file_name, trainable=False)
    if getattr(model, "main_input_name", None) not in ("input_ids", "pixel_values") or not model.can_generate():
        raise InputError(f"{folder_or_id!r} is not a model that generates text from text or images.")
    return model.to(chosen), _open(transformers.AutoTokenizer, model, config=model.config)


def _open(kind: Any, model: Any, **options: Any) -> Any:
    """The folder's tokenizer or processor."""
    try:
        return kind.from_pretrained(model.origin.tokenizer_folder(), trust_remote_code=False, **options)
    except (ImportError, OSError, ValueError) as error:
        what = "tokenizer" if kind is transformers.AutoTokenizer else "processor"
        raise ModelFileError(f"Cannot load the {what} of {model.config.name_or_path!r}: {error}") from error


def prepare_inputs(model: Any, tokenizer: Any, prompt: str, images: list[Any], chat: bool) -> Any:
    """The arguments of `generate`. With `chat`, the folder's chat template frames them as a user's message."""
    if model.main_input_name == "pixel_values":
        if prompt or len(images) != 1:
            raise InputError("This model reads one image and no prompt. Pass only --image.")
        return _open(transformers.AutoImageProcessor, model)(images, return_tensors="pt")
    is_multimodal = bool(model.origin.layout.vision)
    if images and not is_multimodal:
        raise InputError("This model takes no image, since its folder has no graph for one.")
    processor = _open(transformers.AutoProcessor, model) if is_multimodal else tokenizer
    if chat and processor.chat_template:
        parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": prompt}]
        message = {"role": "user", "content": parts if is_multimodal else prompt}
        return processor.apply_chat_template(
            [message], add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
    if not images:
        return tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    token = str(getattr(processor, "image_token", ""))
    text = prompt if token in prompt else token * len(images) + prompt
    return processor(text=[text], images=[images], return_tensors="pt")


def generate_text(
    model: Any, tokenizer: Any, batch: Any, max_new_tokens: int, temperature: float, seed: int, stream: bool
) -> GenerationReport:
    """Run `generate`, greedily at a temperature of 0, and time its tokens."""
    length = batch["input_ids"].shape[1] if "input_ids" in batch else 0
    if "input_ids" in batch and not length:
        raise InputError("The prompt has no tokens.")
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if context and not model.config.is_encoder_decoder:
        if length >= context:
            raise InputError(f"The prompt has {length} tokens, and the model has room for {context} in all.")
        max_new_tokens = min(max_new_tokens, context - length)

    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    streamer, batch = _Streamer(tokenizer, quiet=not stream), batch.to(model.device)
    torch.manual_seed(seed)
    start = time.perf_counter()
    options = {"max_new_tokens": max_new_tokens, "num_beams": 1, "streamer": streamer, **sampling}
    try:
        model.generate(**batch, **options)
    except TokenTypesError:  # the command is to run the file, and its user has not passed the types
        warnings.warn("Unlike its original, this file lets no token see later ones of an image.", stacklevel=2)
        model.generate(**{name: x for name, x in batch.items() if name not in TOKEN_TYPES}, **options)
    first, last, count = streamer.times[0], streamer.times[-1], len(streamer.times)
    speed = (count - 1) / (last - first) if last > first else None
    return GenerationReport(model.device.type, length, count, first - start, speed, streamer.text)
