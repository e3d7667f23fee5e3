"""Writes `format-2.tar.xz`: what `from_pretrained` models stored when their keys started with `onnx_module.`.

Run it with commit eb9558d first on the path: `python make.py FOLDER`, where FOLDER has the folders of `CASES`.
"""

import copy
import sys
import tarfile
import tempfile
from pathlib import Path

import peft
import torch
import transformers

import onnx_mps

CASES = {"classifier": "SEQ_CLS", "gpt2": "CAUSAL_LM", "t5": "SEQ_2_SEQ_LM", "genai in 4 bits": "CAUSAL_LM"}


def tune(model, only=""):
    """Every weight moves. Few values make a small archive."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if only in name:
                weight.copy_((4 * weight + torch.randn_like(weight)).round() / 4)
    return model


def write(source, task, target):
    torch.manual_seed(0)
    model, ids = tune(onnx_mps.from_pretrained(source)), torch.randint(3, 64, (2, 5))
    batch = {"input_ids": ids} | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})
    expected = {"batch": batch, "logits": model(**batch).logits.detach()}
    expected["order"] = [weight.detach().sum() for weight in model.parameters()]
    transformers.Trainer(model, transformers.TrainingArguments(target, use_cpu=True)).save_model()
    for path in [path for path in target.iterdir() if path.name != "model.safetensors"]:
        path.unlink()
    model.origin._folder.root = model.origin._folder.label = model.config.name_or_path = model.name_or_path = "model"
    torch.save(model, target / "model.pt")
    for name, targets in ("adapter", None), ("all-linear", "all-linear"):
        config = peft.LoraConfig(task_type=task, target_modules=targets, r=2)
        tuned = tune(peft.get_peft_model(copy.deepcopy(model), config), "default").eval()
        tuned.save_pretrained(target / name, save_embedding_layers=False)
        (target / name / "README.md").unlink()
        expected[name] = tuned(**batch).logits.detach()
    torch.save(expected, target / "expected.pt")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        tarfile.open(Path(__file__).with_name("format-2.tar.xz"), "w:xz") as tar,
    ):
        for case, task in CASES.items():
            write(Path(sys.argv[1], case), task, Path(folder, case))
            tar.add(Path(folder, case), case)
