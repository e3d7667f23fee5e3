"""Writes what `from_pretrained` models store: `python make.py FORMAT FOLDER`.

FOLDER has the folders of `CASES`, as `BUILDERS` in conftest.py writes them. Run it with the release that writes the
format first on the path: commit eb9558d for format 2, fd6fe99 for 3, and bf316f6 for 4. Never rewrite an archive.
Further arguments name cases that go into an archive of their own.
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

ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
# By format, the settings of each case's adapter.
CASES = {
    2: {
        "classifier": {"task_type": "SEQ_CLS"},
        "gpt2": {"task_type": "CAUSAL_LM"},
        "t5": {"task_type": "SEQ_2_SEQ_LM"},
        "genai in 4 bits": {"task_type": "CAUSAL_LM"},
        "resnet": {"target_modules": ["convolution"], "modules_to_save": ["shortcut"]},
    }
}
CASES[3] = CASES[2] | {
    "gemma": ATTENTION | {"task_type": "CAUSAL_LM", "modules_to_save": ["embed_tokens"]},
    "roberta": {"target_modules": ["query", "dense"]},
    "mbart": ATTENTION,
    "llava": ATTENTION,
    "clip in two files": ATTENTION,
}
CASES[4] = CASES[3]


def tune(model, only=""):
    """Every weight moves. Few values make a small archive."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if only in name:
                weight.copy_((4 * weight + torch.randn_like(weight)).round() / 4)
    return model


def batch_for(name):
    ids, images = torch.randint(3, 64, (2, 5)), torch.randn(2, 3, 16, 16)
    return {
        "t5": {"input_ids": ids, "decoder_input_ids": ids},
        "mbart": {"input_ids": ids, "decoder_input_ids": ids},
        "resnet": {"pixel_values": images},
        "llava": {"input_ids": torch.cat([torch.full((2, 4), 64), ids], 1), "pixel_values": images},
        "clip in two files": {"input_ids": ids, "pixel_values": images},
    }.get(name, {"input_ids": ids})


def result(model, batch):
    output = model.eval()(**batch)
    return (output.logits if "logits" in output else output.text_embeds @ output.image_embeds.T).detach()


def write(source, settings, target):
    torch.manual_seed(0)
    model, batch = onnx_mps.from_pretrained(source), batch_for(source.name)
    if source.name == "resnet":
        model.train()(**batch)  # which gives its BatchNorms their statistics
    expected = {"batch": batch, "logits": result(tune(model), batch)}
    expected["order"] = [weight.detach().sum() for weight in model.parameters()]
    transformers.Trainer(model, transformers.TrainingArguments(target, use_cpu=True)).save_model()
    for path in [path for path in target.rglob("*") if path.is_file() and path.name != "model.safetensors"]:
        path.unlink()
    # The pickle must not hold this machine's paths.
    model.origin._folder.root = model.origin._folder.label = "model"
    model.origin.loaded["config.json"]["_name_or_path"] = "model"
    for part in (part for part in model.modules() if isinstance(part, transformers.PreTrainedModel)):
        part.name_or_path = part.config.name_or_path = "model"
    torch.save(model, target / "model.pt")
    linear = {"task_type": settings.get("task_type"), "target_modules": "all-linear"}
    for name, config in ("adapter", settings), ("all-linear", linear):
        tuned = tune(peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**config, r=2)), "default")
        tuned.save_pretrained(target / name, save_embedding_layers=False)
        (target / name / "README.md").unlink()
        expected[name] = result(tuned, batch)
        if "task_type" not in settings:
            break
    torch.save(expected, target / "expected.pt")


if __name__ == "__main__":
    number, only = int(sys.argv[1]), sys.argv[3:]
    with (
        tempfile.TemporaryDirectory() as folder,
        tarfile.open(Path(__file__).with_name("-".join(["format", str(number), *only]) + ".tar.xz"), "x:xz") as tar,
    ):
        for case in only or CASES[number]:
            write(Path(sys.argv[2], case), CASES[number][case], Path(folder, case))
            tar.add(Path(folder, case), case)
