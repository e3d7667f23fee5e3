from contextlib import nullcontext
from functools import cache, partial

import pytest

pytest.importorskip("transformers", minversion="5.27")

from tests.support import folders, whole_folders
from tests.support.compiling import plainly

BUILDERS = {
    "gpt2": folders.gpt2_folder,
    "gpt2 in two files": folders.split_gpt2_folder,
    "gpt2 without a cache": partial(folders.gpt2_folder, with_past=False),
    "gpt2 without positions": partial(folders.gpt2_folder, positions=False),
    "genai": folders.genai_folder,
    "genai in 4 bits": partial(folders.genai_folder, four_bit=True),
    "genai with a window": partial(folders.genai_folder, window=4),
    "genai with only the last logits": partial(folders.genai_folder, last_logits=True),
    "t5": lambda folder: folders.encoder_decoder_folder(folder, folders.t5()),
    "whisper": lambda folder: folders.encoder_decoder_folder(folder, folders.whisper()),
    "bert": partial(
        folders.encoder_folder, name="BertModel", outputs=["last_hidden_state", "pooler_output"], path="onnx/model.onnx"
    ),
    "classifier": partial(
        folders.encoder_folder, name="BertForSequenceClassification", outputs=["logits"], num_labels=3
    ),
    "tagger": partial(folders.encoder_folder, name="BertForTokenClassification", outputs=["logits"], num_labels=5),
    "masked": partial(folders.encoder_folder, name="BertForMaskedLM", outputs=["logits"]),
    "roberta": partial(folders.encoder_folder, name="RobertaForMaskedLM", outputs=["logits"], pad_token_id=1),
    "mbart": lambda folder: folders.encoder_decoder_folder(folder, folders.mbart()),
    "answers": partial(folders.encoder_folder, name="BertForQuestionAnswering", outputs=["start_logits", "end_logits"]),
    "llama": whole_folders.llama_folder,
    "gemma": whole_folders.gemma_folder,
    "resnet": whole_folders.resnet_folder,
    "clip in two files": partial(whole_folders.towers_folder, name="CLIPModel", apart=True),
    "llava": whole_folders.llava_folder,
    "llava for genai": whole_folders.genai_llava_folder,
    "qwen2-vl": whole_folders.qwen2_vl_folder,
    "voxtral": whole_folders.voxtral_folder,
}
for _name in ("bert", "classifier", "tagger", "t5"):
    BUILDERS[f"{_name} in 4 bits"] = partial(folders.in_four_bits, build=BUILDERS[_name])


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """`built(name)` gives a folder and the transformers model that it was made from. Leave both as they are."""

    @cache
    def build(name):
        folder = tmp_path_factory.mktemp("model")
        return folder, BUILDERS[name](folder)

    return build


@pytest.fixture(params=["plain", pytest.param("compiled", marks=pytest.mark.slow)])
def gpu(request, accelerator):
    """The accelerator, for whole architectures. Compiling the shaders of each takes too long for every run."""
    with plainly() if request.param == "plain" else nullcontext():
        yield accelerator or "cpu"
