"""Libraries that open their own sessions, each used as its manual says. Every function gives its model and results.

    python -m tests.support.clients NAME...

runs them on onnxruntime and then patched, and fails if they differ or a session is not on the accelerator.
"""

import gc
import sys
import warnings
from functools import partial

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download, snapshot_download

import onnx_mps
from tests.support import zoo

TEXTS = ["A real module on the GPU.", "Two texts of different lengths make a padded batch."]
NEW_TOKENS = 6


def minilm_folder():
    return snapshot_download(zoo.MINILM, allow_patterns=["*.json", "*.txt", "onnx/model.onnx"])


def exported_by_optimum(kind, repo, **options):
    folder = zoo.ZOO_DIR / "_optimum" / repo.partition("/")[2]
    if not (folder / "config.json").exists():
        kind.from_pretrained(repo, export=True).save_pretrained(folder)
    return kind.from_pretrained(folder, **options)


def optimum_features(**options):
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    folder = minilm_folder()
    model = ORTModelForFeatureExtraction.from_pretrained(folder, subfolder="onnx", file_name="model.onnx", **options)
    batch = AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="pt")
    return model, [model(**batch).last_hidden_state.numpy()]


def optimum_gpt2(**options):
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    model = exported_by_optimum(ORTModelForCausalLM, repo := "distilbert/distilgpt2", **options)
    batch = AutoTokenizer.from_pretrained(repo)(TEXTS[0], return_tensors="pt")
    return model, generated(model, **batch)


def optimum_t5(**options):
    from optimum.onnxruntime import ORTModelForSeq2SeqLM
    from transformers import AutoTokenizer

    model = exported_by_optimum(ORTModelForSeq2SeqLM, repo := "google-t5/t5-small", **options)
    prompts = [f"translate English to German: {text}" for text in TEXTS]
    return model, generated(model, **AutoTokenizer.from_pretrained(repo)(prompts, padding=True, return_tensors="pt"))


def optimum_whisper():
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoFeatureExtractor

    model = exported_by_optimum(ORTModelForSpeechSeq2Seq, repo := "openai/whisper-tiny")
    audio = zoo.voice(np.random.default_rng(0), 1, 16000)[0]
    features = AutoFeatureExtractor.from_pretrained(repo)(audio, sampling_rate=16000, return_tensors="pt")
    return model, generated(model, **features)


def generated(model, **batch):
    """Greedy tokens, and the logits that chose them."""
    result = model.generate(**batch, max_new_tokens=NEW_TOKENS, return_dict_in_generate=True, output_logits=True)
    return [result["sequences"].numpy(), torch.stack(result["logits"]).numpy()]


def sentence_transformers():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(minilm_folder(), backend="onnx", model_kwargs={"file_name": "onnx/model.onnx"})
    return model, [model.encode(TEXTS)]


def fastembed():
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    if zoo.MINILM not in [entry["model"] for entry in TextEmbedding.list_supported_models()]:
        TextEmbedding.add_custom_model(zoo.MINILM, PoolingType.MEAN, True, ModelSource(hf=zoo.MINILM), dim=384)
    model = TextEmbedding(zoo.MINILM, specific_model_path=minilm_folder())
    return model, list(model.embed(TEXTS))


def rapidocr():
    from rapidocr_onnxruntime import RapidOCR

    page = (zoo.picture(np.random.default_rng(0), 1, 3, 160, 400)[0].transpose(1, 2, 0) * 255).astype(np.uint8)
    model = RapidOCR(det_limit_side_len=160)
    boxes, texts, scores = zip(*model(page)[0])
    assert "graph" in texts[0]
    return model, [np.array(boxes).astype(int), np.array(texts), np.array(scores)]


def piper():
    from piper import PiperVoice, SynthesisConfig

    config = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx.json")
    voice = PiperVoice.load(zoo.build("piper"), config)
    (chunk,) = voice.synthesize("A real module.", SynthesisConfig(noise_scale=0, noise_w_scale=0))
    return voice, [chunk.audio_float_array]


CLIENTS = {
    "optimum_features": optimum_features,
    "optimum_features_bound": partial(optimum_features, use_io_binding=True),
    "optimum_gpt2": optimum_gpt2,
    "optimum_gpt2_bound": partial(optimum_gpt2, use_io_binding=True),
    "optimum_t5": optimum_t5,
    "optimum_whisper": optimum_whisper,
    "sentence_transformers": sentence_transformers,
    "fastembed": fastembed,
    "rapidocr": rapidocr,
    "piper": piper,
}


def live_sessions():
    gc.collect()
    return [thing for thing in gc.get_objects() if issubclass(type(thing), onnxruntime.InferenceSession)]


def compare(name, accelerator):
    """Exact values are equal, and floats within the zoo's limit. Gives the largest relative error."""
    theirs = CLIENTS[name]()[1]
    earlier = live_sessions()
    with onnx_mps.patch_onnxruntime(accelerator), warnings.catch_warnings():
        warnings.simplefilter("error", onnx_mps.SessionFallbackWarning)
        _client, ours = CLIENTS[name]()
    providers = {session.get_providers()[0] for session in live_sessions() if session not in earlier}
    assert providers == {f"{accelerator.upper()}ExecutionProvider"}
    errors = []
    for mine, expected in zip(ours, theirs, strict=True):
        if expected.dtype.kind == "f":
            assert mine.shape == expected.shape
            errors.append(np.linalg.norm(mine - expected) / np.linalg.norm(expected))
        else:
            np.testing.assert_array_equal(mine, expected)
    assert all(error <= 1e-3 for error in errors), errors
    return max(errors)


if __name__ == "__main__":
    from tests.support.devices import ACCELERATOR

    for client in sys.argv[1:]:
        print(client, f"{compare(client, ACCELERATOR):.1e}", flush=True)
