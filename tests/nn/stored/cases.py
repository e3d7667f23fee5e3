"""What users did to a module before they stored it. Pickles name the classes and functions here, so keep them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.utils import prune

import onnx_mps
from tests.nn.stored import models


class Shift(nn.Module):
    def __init__(self, amount):
        super().__init__()
        self.amount = nn.Parameter(amount)

    def forward(self, x):
        return x + self.amount


class Owner(nn.Module):
    """A user's own model around a loaded one."""

    def __init__(self, backbone):
        super().__init__()
        self.backbone, self.shift = backbone, Shift(torch.zeros(1))

    def forward(self, x):
        return self.shift(self.backbone(x))


def register_operator():
    onnx_mps.register_op("StoredScale", domain="acme")(lambda x, *, factor: x * factor)


def register_converter():
    from onnx2torch.node_converters import registry
    from onnx2torch.utils.common import OnnxMapping, OperationConverterResult, get_const_value

    def convert(node, graph):
        shift = Shift(get_const_value(node.input_values[1], graph))
        return OperationConverterResult(shift, OnnxMapping(node.input_values[:1], node.output_values))

    if not any(description.operation_type == "StoredShift" for description in registry._CONVERTER_REGISTRY):
        registry.add_converter("StoredShift", 1, "acme")(convert)


def layer(module, ending):
    """By the end of its path, which is the same in every release."""
    return next(child for path, child in module.named_modules() if path.replace("-", "_").endswith(ending))


def new_head(module):
    module.fc = nn.Linear(4, 3)


def own_head(module):
    module.fc = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 2))
    layer(module, "model.1").norm = nn.GroupNorm(2, 4)


def lora(module):
    import peft

    return peft.get_peft_model(
        module, peft.LoraConfig(r=2, target_modules=r".*(block.0|code_?)", modules_to_save=["fc"])
    )


def lora_on_text(module):
    import peft

    return peft.get_peft_model(module, peft.LoraConfig(r=2, target_modules=["q", "gate", "head"]))


def lora_on_four_bit(module):
    import peft

    return peft.get_peft_model(module, peft.LoraConfig(r=2, target_modules=["fc1"]))


def lora_on_genai(module):
    import peft

    names = {path.rpartition(".")[2] for path, layer in module.named_modules() if isinstance(layer, nn.Linear)}
    return peft.get_peft_model(module, peft.LoraConfig(r=2, target_modules=names - {"lm_head"}))


def edited_blocks(module):
    module.classifier[1] = nn.GELU()
    module.classifier.register_forward_hook(double)
    edit_graph(module.channels)


def double(module, inputs, output):
    return 2 * output


def negate(module, inputs):
    return -inputs[0]


def hooks(module):
    layer(module, "block_0").register_forward_hook(double)
    module.fc.register_forward_pre_hook(negate)
    module.register_forward_hook(double)


def hooked_norm(module):
    module.block.norm.register_forward_hook(double)


def hooked_norms(module):
    module.channels.register_forward_hook(double)
    module.norm.register_forward_pre_hook(negate)


def saved_group(module):
    import peft

    return peft.get_peft_model(module, peft.LoraConfig(r=2, target_modules=["fc"], modules_to_save=["classifier"]))


def hooked_gate(module):
    module.block.gate.register_forward_hook(double)


def pruned(module):
    prune.l1_unstructured(layer(module, "block_0"), "weight", 0.5)
    layer(module, "block_0").weight = layer(module, "block_0").weight.detach()


def partly_frozen(module):
    layer(module, "block_0").requires_grad_(False)
    module.note = "mine"


def with_mapping(module):
    module.fc.onnx_mapping = onnx_mps.convert(models.head()[0], attach_onnx_mapping=True).fc.onnx_mapping


def edit_graph(module):
    output = next(node for node in module.graph.nodes if node.op == "output")
    with module.graph.inserting_before(output):
        output.args = (module.graph.call_function(torch.sigmoid, output.args),)
    module.recompile()


class Case(NamedTuple):
    """change: edits the loaded module, or gives another. saves: whether `save_onnx` can write the result."""

    model: Callable
    options: dict | None = None
    change: Callable = lambda module: None
    saves: bool = True
    register: Callable = lambda: None

    def load(self, file):
        self.register()
        module = onnx_mps.load(file, **self.options or {})
        return self.change(module) or module


FROZEN = {"trainable": False}
_PLAIN = [
    models.vision, models.folded_vision, models.text, models.dynamo_text, models.fused, models.dynamic_int8,
    models.static_int8, models.four_bit, models.subgraphs, models.nameless, models.head,
]  # fmt: skip

CASES = {model.__name__: Case(model) for model in _PLAIN}
CASES |= {f"frozen_{model.__name__}": Case(model, FROZEN) for model in _PLAIN}
CASES |= {
    "unoptimized": Case(models.text, FROZEN | {"optimize": False}),
    "narrow": Case(models.subgraphs, {"float64": "narrow"}),
    "cut": Case(models.vision, {"outputs": ["/code/Gemm_output_0"]}),
    "half": Case(models.vision, change=nn.Module.half),
    "bfloat16": Case(models.text, change=nn.Module.bfloat16),
    "new_head": Case(models.vision, change=new_head),
    "own_head": Case(models.vision, change=own_head),
    "lora": Case(models.vision, change=lora),
    "lora_on_text": Case(models.text, change=lora_on_text),
    "hooks": Case(models.vision, change=hooks, saves=False),
    "hooked_norm": Case(models.text, change=hooked_norm, saves=False),
    "hooked_norms": Case(models.head, change=hooked_norms, saves=False),
    "hooked_frozen_norms": Case(models.head, FROZEN, hooked_norms, saves=False),
    "saved_group": Case(models.head, change=saved_group),
    "hooked_frozen_gate": Case(models.text, FROZEN, hooked_gate, saves=False),
    "pruned": Case(models.vision, change=pruned),
    "partly_frozen": Case(models.vision, change=partly_frozen),
    "with_mapping": Case(models.head, change=with_mapping),
    "owned": Case(models.vision, change=Owner, saves=False),
    "edited": Case(models.vision, change=edit_graph, saves=False),
    "edited_text": Case(models.text, change=edit_graph, saves=False),
    "custom": Case(models.custom, register=register_operator),
    "converted": Case(models.converted, register=register_converter, saves=False),
}
ONLY_FORMAT_1 = {"hooked_frozen_gate"}  # that layer is now packed
SINCE_FORMAT_2 = {
    "roles": Case(models.vision, {"roles": {"center": "parameter", "fc.*": "buffer", "log_std": "constant"}}),
    "dequantized": Case(models.static_int8, {"dequantize": True}),
    "lora_on_four_bit": Case(models.four_bit, change=lora_on_four_bit),
    "edited_blocks": Case(models.head, change=edited_blocks, saves=False),
}
# Models whose layers format 3 changed. The earlier releases have stored them too, in archives of their own.
CHANGED_IN_FORMAT_3 = {
    "speech": Case(models.speech),
    "dynamo_speech": Case(models.dynamo_speech),
    "genai": Case(models.genai),
    "frozen_genai": Case(models.genai, FROZEN),
    "float_genai": Case(models.genai, {"dequantize": True}),
    "lora_on_genai": Case(models.genai, change=lora_on_genai),
}
SINCE_FORMAT_2 |= {name: CHANGED_IN_FORMAT_3[name] for name in ("float_genai", "lora_on_genai")}
# Likewise, those whose weights format 4 joined.
CHANGED_IN_FORMAT_4 = {"forms": Case(models.forms), "held_twice": Case(models.held_twice)}
SINCE_FORMAT_2 |= CHANGED_IN_FORMAT_4
CASES |= SINCE_FORMAT_2 | CHANGED_IN_FORMAT_3


def cases_of(number):
    left_out = SINCE_FORMAT_2 if number == 1 else ONLY_FORMAT_1
    return {name: case for name, case in CASES.items() if name not in left_out}
