"""Tokens a second from the 4-bit SmolLM2, beside transformers in float16. Both go through `generate`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

import onnx_mps
from benchmarks.models.checking import FLOAT_LIMIT, checked_error, reference_session
from benchmarks.models.contenders import FROZEN, ORIGINAL
from benchmarks.models.profiling import print_profile
from benchmarks.models.timing import Row, take_turns
from onnx_mps.nn.replay.replayer import FIRST_REPLAYED_CALL
from tests.support import zoo

FILE = "smollm2_q4_cache"
PROMPT, NEW_TOKENS = 16, 64
_CHECKED_STEPS = FIRST_REPLAYED_CALL + 1
_SMOLLM2 = {
    "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
    "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True,
}  # fmt: skip


def measure_decoding(path: Path, device: str, seconds: float, profile: bool) -> Iterator[Row]:
    yield {"contender": FROZEN, "error": _error(path, device)}
    models = {
        FROZEN: onnx_mps.from_pretrained(path.parent, trainable=False),
        ORIGINAL: transformers.LlamaForCausalLM(transformers.LlamaConfig(**_SMOLLM2)).half().eval(),
    }
    ids = torch.randint(200, 8000, (1, PROMPT), generator=torch.Generator().manual_seed(0)).to(device)
    settings = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 2}
    steps = {
        name: partial(model.to(device).generate, input_ids=ids, attention_mask=torch.ones_like(ids), **settings)
        for name, model in models.items()
    }
    for name, times in take_turns(steps, seconds, in_a_row=1, fewest=8).items():
        yield {"task": "decoding", "batch": 1, "contender": name, "tokens": NEW_TOKENS} | times
    if profile:
        print_profile(f"{FILE}, {NEW_TOKENS} tokens", steps[FROZEN], on_host=True, calls=1)


def _error(path: Path, device: str) -> float:
    """Of the logits, over a prompt and steps that reach the replayed code, each side with its own cache."""
    session, module = reference_session(path), onnx_mps.load(path, trainable=False).to(device)
    names = [port.name for port in session.get_outputs()]
    theirs = zoo.feeds(FILE)
    ours, errors = {name: torch.from_numpy(x).to(device) for name, x in theirs.items()}, []
    for _ in range(1 + _CHECKED_STEPS):
        with torch.no_grad():
            found = dict(zip(names, module(**ours)))
        expected = dict(zip(names, session.run(None, theirs)))
        errors.append(checked_error(found.pop("logits").cpu().numpy(), logits := expected.pop("logits"), FLOAT_LIMIT))
        mask = np.ones((1, theirs["attention_mask"].shape[1] + 1), np.int64)
        step = {"input_ids": logits[:, -1:].argmax(-1), "attention_mask": mask}
        theirs = step | {name.replace("present", "past_key_values"): x for name, x in expected.items()}
        ours = {name: torch.from_numpy(x).to(device) for name, x in step.items()}
        ours |= {name.replace("present", "past_key_values"): x for name, x in found.items()}
    return max(errors)
