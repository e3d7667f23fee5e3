"""Writes a Llama as onnxruntime-genai's model builder does at 4 bits, node for node, without that package."""

import json

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

BLOCK = 32
CONTRIB = {"GatherBlockQuantized", "GroupQueryAttention", "MatMulNBits", "SkipSimplifiedLayerNormalization"}


def _quantize(weight):
    """The codes of a matrix, from -7 to 7, and each block's scale."""
    blocks = weight.data.view(len(weight), -1, BLOCK)
    scales = blocks.abs().amax(2, keepdim=True) / 7
    return (blocks / scales).round(), scales


def _packed(weight):
    codes, scales = _quantize(weight)
    codes = (codes + 8).to(torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, scales[..., 0]


def round_like_the_file(model):
    """Give the model the matrices that `write_genai_folder` stores of it."""
    for weight in (parameter for parameter in model.parameters() if parameter.dim() == 2):
        weight.data = torch.mul(*_quantize(weight)).flatten(1)


def write_genai_folder(model, folder):
    """Write a `LlamaForCausalLM` with tied embeddings."""
    config, nodes, tensors = model.config, [], {}
    count, epsilon = config.num_hidden_layers, config.rms_norm_eps

    def add(op, name, inputs, outputs=None, **attributes):
        outputs = outputs or [f"{name}/output_0"]
        domain = "com.microsoft" if op in CONTRIB else ""
        nodes.append(helper.make_node(op, inputs, outputs, name=name, domain=domain, **attributes))
        return outputs[0]

    def constant(value):
        stored = numpy_helper.from_array(np.array(value))
        return add("Constant", f"/model/constant_nodes/INT64/{value}", [], value=stored)

    def scope_of(name):
        return "/" + name.replace(".", "/").replace("layers/", "layers.")

    def store(name, *layers):
        names = [f"{name}.MatMul.weight_Q4", f"{name}.MatMul.weight_scales"]
        parts = zip(*(_packed(layer.weight) for layer in layers))
        tensors.update({key: torch.cat(part) for key, part in zip(names, parts)})
        return names

    def product(name, x, stored, outputs=None):
        rows, blocks = tensors[stored[1]].shape
        settings = {"K": blocks * BLOCK, "N": rows, "accuracy_level": 4, "bits": 4, "block_size": BLOCK}
        return add("MatMulNBits", f"{scope_of(name)}/MatMul_Q4", [x, *stored], outputs, **settings)

    def linear(name, x, *layers):
        return product(name, x, store(name, *layers))

    def norm(name, layer, x, skip=None, keeps_sum=True):
        """The normalised sum of `x` and `skip`, and that sum."""
        weight, scope = f"{name}.weight", scope_of(name)
        tensors[weight] = layer.weight.data
        if skip is None:
            return add("SimplifiedLayerNormalization", f"{scope}/LayerNorm", [x, weight], epsilon=epsilon, axis=-1), x
        outputs = [f"{scope}/output_0", *(["", "", f"{scope}/output_3"] if keeps_sum else [])]
        add("SkipSimplifiedLayerNormalization", f"{scope}/SkipLayerNorm", [x, skip, weight], outputs, epsilon=epsilon)
        return outputs[0], outputs[-1]

    scope, one = "/model/attn_mask_reformat/attn_mask_subgraph", constant([1])
    last = add(
        "Sub", f"{scope}/Sub", [add("ReduceSum", f"{scope}/ReduceSum", ["attention_mask", one], keepdims=0), one]
    )
    total = add("Gather", f"{scope}/Gather", [add("Shape", f"{scope}/Shape", ["attention_mask"]), constant(1)])
    lengths = [
        add("Cast", f"{scope}/{op}/Cast", [x], to=TensorProto.INT32) for op, x in (("Sub", last), ("Gather", total))
    ]
    angles = torch.outer(torch.arange(float(config.max_position_embeddings)), model.model.rotary_emb.inv_freq)
    tensors |= {"cos_cache": angles.cos(), "sin_cache": angles.sin()}

    head = store("lm_head", model.lm_head)
    rows = add(
        "Reshape", "/model/embed_tokens/Reshape", [head[0], constant([config.vocab_size, config.hidden_size // 2])]
    )
    x = add(
        "GatherBlockQuantized", "/model/embed_tokens/GatherBlockQuantized", [rows, "input_ids", head[1]], bits=4,
        block_size=BLOCK, gather_axis=0, quantize_axis=1,
    )  # fmt: skip
    past, present = ([f"{stem}.{i}.{kind}" for i in range(count) for kind in ("key", "value")]
                     for stem in ("past_key_values", "present"))  # fmt: skip
    update = None
    for i, layer in enumerate(model.model.layers):
        name, scope, attention, mlp = f"model.layers.{i}", f"/model/layers.{i}", layer.self_attn, layer.mlp
        normed, x = norm(f"{name}.input_layernorm", layer.input_layernorm, x, update)
        qkv = linear(f"{name}.attn.qkv_proj", normed, attention.q_proj, attention.k_proj, attention.v_proj)
        attended = add(
            "GroupQueryAttention", f"{scope}/attn/GroupQueryAttention",
            [qkv, "", "", *past[2 * i : 2 * i + 2], *lengths, "cos_cache", "sin_cache"],
            [f"{scope}/attn/GroupQueryAttention/output_0", *present[2 * i : 2 * i + 2]],
            num_heads=config.num_attention_heads, kv_num_heads=config.num_key_value_heads, scale=config.head_dim**-0.5,
            local_window_size=-1, softcap=0.0, do_rotary=1, rotary_interleaved=0,
        )  # fmt: skip
        update = linear(f"{name}.attn.o_proj", attended, attention.o_proj)
        normed, x = norm(f"{name}.post_attention_layernorm", layer.post_attention_layernorm, x, update)
        gate, up = (linear(f"{name}.mlp.{part}", normed, getattr(mlp, part)) for part in ("gate_proj", "up_proj"))
        gate = add("Mul", f"{scope}/mlp/act_fn/Mul", [gate, add("Sigmoid", f"{scope}/mlp/act_fn/Sigmoid", [gate])])
        update = linear(f"{name}.mlp.down_proj", add("Mul", f"{scope}/mlp/Mul", [gate, up]), mlp.down_proj)
    normed, _ = norm(f"model.layers.{count}.final_norm_layernorm", model.model.norm, x, update, keeps_sum=False)
    product("lm_head", normed, head, ["logits"])

    info, heads = helper.make_tensor_value_info, ["batch_size", config.num_key_value_heads]
    inputs = [info("input_ids", TensorProto.INT64, ["batch_size", "sequence_length"])]
    inputs += [info("attention_mask", TensorProto.INT64, ["batch_size", "total_sequence_length"])]
    inputs += [info(name, TensorProto.FLOAT, [*heads, "past_sequence_length", "kv_cache_dim"]) for name in past]
    outputs = [info("logits", TensorProto.FLOAT, ["batch_size", "sequence_length", config.vocab_size])]
    outputs += [info(name, TensorProto.FLOAT, [*heads, "total_sequence_length", "kv_cache_dim"]) for name in present]
    stored = [numpy_helper.from_array(tensor.numpy(), name) for name, tensor in tensors.items()]
    proto = helper.make_model(
        helper.make_graph(nodes, "main_graph", inputs, outputs, stored), ir_version=10,
        opset_imports=[helper.make_opsetid("", 22), helper.make_opsetid("com.microsoft", 1)],
    )  # fmt: skip
    onnx.save(proto, folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    (folder / "genai_config.json").write_text(json.dumps(_genai_config(config)))


def _genai_config(config):
    decoder = {
        "filename": "model.onnx", "head_size": config.head_dim, "hidden_size": config.hidden_size,
        "num_attention_heads": config.num_attention_heads, "num_hidden_layers": config.num_hidden_layers,
        "num_key_value_heads": config.num_key_value_heads,
        "inputs": {"input_ids": "input_ids", "attention_mask": "attention_mask",
                   "past_key_names": "past_key_values.%d.key", "past_value_names": "past_key_values.%d.value"},
        "outputs": {"logits": "logits",
                    "present_key_names": "present.%d.key", "present_value_names": "present.%d.value"},
    }  # fmt: skip
    length = config.max_position_embeddings
    model = {"type": "llama", "vocab_size": config.vocab_size, "context_length": length, "decoder": decoder}
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    return {"model": model | tokens, "search": {"do_sample": False, "max_length": length}}
