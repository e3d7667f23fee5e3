"""Tiny random transformers models, written in the layouts of optimum and onnxruntime-genai."""

import copy
import json

import numpy as np
import onnx
import torch
import transformers
from onnx import TensorProto, helper, numpy_helper
from transformers import DynamicCache, EncoderDecoderCache

import onnx_mps
from onnx_mps.importer.files import open_model
from onnx_mps.integrations.transformers.split_decoders import join
from tests.support import tracing

VOCABULARY, WIDTH, HEADS, LAYERS = 64, 32, 4, 2
SIZES = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "num_attention_heads": HEADS, "num_hidden_layers": LAYERS}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_OPENED = {}


def opened(folder, *arguments, **options):
    """`from_pretrained`, for a folder that never changes. A copy takes a tenth of the time.

    The first caller gets a copy too, so that what a test is given does not depend on the tests before it.
    """
    if (key := repr((folder, arguments, options))) not in _OPENED:
        _OPENED[key] = onnx_mps.from_pretrained(folder, *arguments, **options)
    return copy.deepcopy(_OPENED[key])


def original(name, **settings):
    """Every weight is drawn afresh, widely enough for greedy tokens to vary and not to tie."""
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings, architectures=[name], attn_implementation="eager")).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.2 * torch.randn_like(weight))
    return model


def save_configs(model, folder):
    model.config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def export(model, call, inputs, outputs, path):
    """Trace `call(**inputs)` as optimum does. Sizes are dynamic, but for those of heads and features."""

    def axes(name):
        if name.endswith((".key", ".value")):
            return {0: "batch", 2: f"{name}_length"}
        if name == "position_ids" and inputs[name].ndim == 3:
            return {1: "batch", 2: f"{name}_length"}
        is_sized = name.startswith(("input_features", "pixel", "past"))
        return {0: "batch"} if is_sized else {0: "batch", 1: f"{name}_length"}

    tracing.trace(model, call, inputs, outputs, path, axes)


def ids(length):
    return torch.randint(3, VOCABULARY, (2, length), generator=torch.Generator().manual_seed(length))


def mask(length):
    """Has padding, or the tracer would record the shortcut for none."""
    return (torch.arange(length) < torch.tensor([[length], [length - 1]])).long()


def cache_names(stem, *parts):
    return [f"{stem}.{i}.{part}{kind}" for i in range(LAYERS) for part in parts or [""] for kind in ("key", "value")]


def cache_of(tensors):
    return DynamicCache(list(zip(tensors[::2], tensors[1::2])))


def encoder_folder(folder, name, outputs, path="model.onnx", **settings):
    model = original(name, **SIZES, intermediate_size=48, **settings)
    inputs = {"input_ids": ids(5), "attention_mask": mask(5), "token_type_ids": mask(5)}
    export(model, lambda **given: model(**given).to_tuple(), inputs, outputs, folder / path)
    save_configs(model, folder)
    return model


def gpt2_folder(folder, with_past=True, positions=True):
    model = original("GPT2LMHeadModel", **SIZES, **TOKENS, n_positions=64)
    past = {name: torch.zeros(2, HEADS, 3, WIDTH // HEADS) for name in cache_names("past_key_values") if with_past}

    def call(**given):
        cache = cache_of([given.pop(name) for name in past]) if with_past else None
        logits = model(**given, cache=cache, use_cache=with_past).logits
        return logits, *(tensor for layer in cache or () for tensor in layer[:2])

    inputs = {"input_ids": ids(5), **past, "attention_mask": mask(8 if with_past else 5)}
    inputs |= {"position_ids": mask(5).cumsum(1)} if positions else {}
    export(model, call, inputs, ["logits", *(cache_names("present") if with_past else ())], folder / "model.onnx")
    save_configs(model, folder)
    return model


def split_gpt2_folder(folder):
    """As optimum wrote decoders before it wrote one `model.onnx`."""
    model = gpt2_folder(folder)
    (folder / "model.onnx").rename(folder / "decoder_with_past_model.onnx")

    def call(**given):
        output = model(**given, use_cache=True)
        return output.logits, *(tensor for layer in output.cache for tensor in layer[:2])

    inputs = {"input_ids": ids(5), "attention_mask": mask(5), "position_ids": mask(5).cumsum(1)}
    export(model, call, inputs, ["logits", *cache_names("present")], folder / "decoder_model.onnx")
    return model


def t5():
    sizes = {"d_kv": WIDTH // HEADS, "d_ff": 48, "num_decoder_layers": LAYERS, "num_layers": LAYERS}
    return original(
        "T5ForConditionalGeneration", vocab_size=VOCABULARY, d_model=WIDTH, num_heads=HEADS, **sizes,
        decoder_start_token_id=0, eos_token_id=2,
    )  # fmt: skip


def mbart():
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in
             (("layers", LAYERS), ("attention_heads", HEADS), ("ffn_dim", 8))}  # fmt: skip
    return original(
        "MBartForConditionalGeneration", vocab_size=VOCABULARY, d_model=WIDTH, **sizes, max_position_embeddings=16,
        scale_embedding=True,
    )  # fmt: skip


def whisper():
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in
             (("layers", LAYERS), ("attention_heads", HEADS), ("ffn_dim", 48))}  # fmt: skip
    return original(
        "WhisperForConditionalGeneration", vocab_size=VOCABULARY, d_model=WIDTH, **sizes, **TOKENS, num_mel_bins=8,
        max_source_positions=10, max_target_positions=32, decoder_start_token_id=3, begin_suppress_tokens=None,
    )  # fmt: skip


def encoder_decoder_folder(folder, model):
    """With the split decoder and the merged one."""
    is_text, encoder = model.main_input_name == "input_ids", model.get_encoder()
    heard = {"input_ids": ids(6), "attention_mask": mask(6)} if is_text else {"input_features": torch.zeros(2, 8, 20)}
    export(encoder, lambda **given: encoder(**given)[0], heard, ["last_hidden_state"], folder / "encoder_model.onnx")
    encoded = encoder(**heard)[0].detach()
    own, cross = cache_names("past_key_values", "decoder."), cache_names("past_key_values", "encoder.")

    def call(input_ids, encoder_hidden_states=None, encoder_attention_mask=None, **past):
        cache = EncoderDecoderCache(*(cache_of([past[name] for name in names if past]) for names in (own, cross)))
        states = past[cross[0]].transpose(1, 2).flatten(2) if past else encoder_hidden_states  # only its shape is read
        logits = model(None, encoder_attention_mask, input_ids, encoder_outputs=(states,), cache=cache).logits
        parts = [cache.self_attention_cache] + ([] if past else [cache.cross_attention_cache])
        return logits, *(tensor for layers in zip(*parts) for layer in layers for tensor in layer[:2])

    shared = {"encoder_attention_mask": mask(6)} if is_text else {}
    first = {"input_ids": ids(4), "encoder_hidden_states": encoded, **shared}
    export(
        model, call, first, ["logits", *cache_names("present", "decoder.", "encoder.")], folder / "decoder_model.onnx"
    )
    later = {"input_ids": ids(1), **shared}
    for names, rows in (own, 3), (cross, encoded.shape[1]):
        later |= {name: torch.zeros(2, HEADS, rows, WIDTH // HEADS) for name in names}
    export(model, call, later, ["logits", *cache_names("present", "decoder.")], folder / "decoder_with_past_model.onnx")
    halves = (open_model(folder / f"{name}.onnx") for name in ("decoder_model", "decoder_with_past_model"))
    onnx.save(join(*halves), folder / "decoder_model_merged.onnx")
    save_configs(model, folder)
    return model


def genai_folder(folder, four_bit=False, window=None, last_logits=False):
    """A Llama in the operators and names of onnxruntime-genai's model builder.

    With `four_bit`, its matrices are rounded to 4 bits in the original too. With a `window` it is a Mistral.
    """
    kv_heads, size = 2, 16
    sizes = {"num_key_value_heads": kv_heads, "head_dim": size, "intermediate_size": 64, "max_position_embeddings": 64}
    sizes |= {"sliding_window": window} if window else {}
    model = original("MistralForCausalLM" if window else "LlamaForCausalLM", **SIZES, **TOKENS, **sizes)
    sliding = {"local_window_size": window, "sliding_window_cache": 1} if window else {}
    nodes, tensors = [], {"one": np.array([1]), "axis": np.array(1)}

    def add(op, name, inputs, outputs=None, **attributes):
        domain = "com.microsoft" if op in ("GroupQueryAttention", "MatMulNBits") else ""
        outputs = outputs or [f"{name}/output_0"]
        nodes.append(helper.make_node(op, inputs, outputs, name=name, domain=domain, **attributes))
        return outputs[0]

    def layer(path):
        """Its weight, and its names for tensors and nodes."""
        name = path.replace("self_attn", "attn")
        return model.get_submodule(path).weight.data, name, "/" + name.replace(".", "/").replace("layers/", "layers.")

    def linear(path, x, outputs=None):
        weight, name, scope = layer(path)
        if not four_bit:
            tensors[f"{name}.MatMul.weight"] = weight.numpy().T
            return add("MatMul", f"{scope}/MatMul", [x, f"{name}.MatMul.weight"], outputs)
        blocks = weight.view(len(weight), -1, 16)
        scales = blocks.abs().amax(2, keepdim=True) / 7
        codes = ((blocks / scales).round() + 8).to(torch.uint8)
        blocks.copy_((codes.float() - 8) * scales)
        stored = {f"{name}.MatMul.weight_Q4": codes[..., ::2] | codes[..., 1::2] << 4}
        stored[f"{name}.MatMul.weight_scales"] = scales[..., 0]
        tensors.update({key: value.numpy() for key, value in stored.items()})
        shape = {"N": weight.shape[0], "K": weight.shape[1]}
        return add("MatMulNBits", f"{scope}/MatMul_Q4", [x, *stored], outputs, bits=4, block_size=16, **shape)

    def norm(path, x):
        weight, name, scope = layer(path)
        tensors[f"{name}.weight"] = weight.numpy()
        epsilon = model.config.rms_norm_eps
        return add("SimplifiedLayerNormalization", f"{scope}/LayerNorm", [x, f"{name}.weight"], epsilon=epsilon)

    counted = add("ReduceSum", "/model/mask/ReduceSum", ["attention_mask", "one"], keepdims=0)
    last = add("Cast", "/model/mask/Sub/Cast", [add("Sub", "/model/mask/Sub", [counted, "one"])], to=TensorProto.INT32)
    width = add("Gather", "/model/mask/Gather", [add("Shape", "/model/mask/Shape", ["attention_mask"]), "axis"])
    total = add("Cast", "/model/mask/Gather/Cast", [width], to=TensorProto.INT32)
    angles = torch.outer(torch.arange(64.0), model.model.rotary_emb.inv_freq)
    tensors |= {"cos_cache": angles.cos().numpy(), "sin_cache": angles.sin().numpy()}
    tensors["model.embed_tokens.weight"] = model.model.embed_tokens.weight.data.numpy()
    x = add("Gather", "/model/embed_tokens/Gather", ["model.embed_tokens.weight", "input_ids"])
    past, present = cache_names("past_key_values"), cache_names("present")
    for i in range(LAYERS):
        path, scope = f"model.layers.{i}", f"/model/layers.{i}"
        normed = norm(f"{path}.input_layernorm", x)
        inputs = [*(linear(f"{path}.self_attn.{p}_proj", normed) for p in "qkv"), *past[2 * i : 2 * i + 2], last, total]
        attended = add(
            "GroupQueryAttention", f"{scope}/attn/GroupQueryAttention", [*inputs, "cos_cache", "sin_cache"],
            [f"{scope}/attended", *present[2 * i : 2 * i + 2]], num_heads=HEADS, kv_num_heads=kv_heads, do_rotary=1,
            **sliding,
        )  # fmt: skip
        x = add("Add", f"{scope}/Add", [x, linear(f"{path}.self_attn.o_proj", attended)])
        normed = norm(f"{path}.post_attention_layernorm", x)
        gate, up = (linear(f"{path}.mlp.{p}_proj", normed) for p in ("gate", "up"))
        gate = add("Mul", f"{scope}/mlp/act_fn/Mul", [gate, add("Sigmoid", f"{scope}/mlp/act_fn/Sigmoid", [gate])])
        x = add(
            "Add", f"{scope}/Add_1", [x, linear(f"{path}.mlp.down_proj", add("Mul", f"{scope}/mlp/Mul", [gate, up]))]
        )
    if last_logits:
        tensors["last"] = np.array([-1])
        x = add("Gather", "/lm_head/prune/Gather", [x, "last"], axis=1)
    linear("lm_head", norm("model.norm", x), ["logits"])

    info = helper.make_tensor_value_info
    inputs = [info("input_ids", TensorProto.INT64, ["batch", "new"])]
    inputs += [info("attention_mask", TensorProto.INT64, ["batch", "total"])]
    inputs += [info(name, TensorProto.FLOAT, ["batch", kv_heads, "past", "kv_cache_dim"]) for name in past]
    outputs = [info("logits", TensorProto.FLOAT, ["batch", 1 if last_logits else "new", VOCABULARY])]
    outputs += [info(name, TensorProto.FLOAT, ["batch", kv_heads, "total", "kv_cache_dim"]) for name in present]
    stored = [numpy_helper.from_array(np.ascontiguousarray(a).reshape(a.shape), name) for name, a in tensors.items()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    proto = helper.make_model(
        helper.make_graph(nodes, "llama", inputs, outputs, stored), opset_imports=opsets, ir_version=10
    )
    onnx.save(proto, folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")

    decoder = {
        "filename": "model.onnx", "head_size": size, "hidden_size": WIDTH, "num_attention_heads": HEADS,
        "num_hidden_layers": LAYERS, "num_key_value_heads": kv_heads,
        "inputs": {"past_key_names": "past_key_values.%d.key", "past_value_names": "past_key_values.%d.value"},
        "outputs": {"present_key_names": "present.%d.key", "present_value_names": "present.%d.value"},
    }  # fmt: skip
    described = {"type": "llama", "vocab_size": VOCABULARY, "context_length": 64, "decoder": decoder, **TOKENS}
    search = {"do_sample": False, "max_length": 64, "top_k": 50, "repetition_penalty": 1.0}
    (folder / "genai_config.json").write_text(json.dumps({"model": described, "search": search}))
    return model


def in_four_bits(folder, build):
    """As transformers.js makes its `_q4` files. The original that is returned is not rounded."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model = build(folder)
    for path in list(folder.rglob("*.onnx")):
        quantizer = MatMulNBitsQuantizer(onnx.load(path), block_size=16, is_symmetric=True)
        quantizer.process()
        onnx.save(quantizer.model.model, path.with_stem(f"{path.stem}_q4"))
    return model


def save_tokenizer(folder):
    """The words are `w0` to `w63`."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="w0").save_pretrained(folder)
