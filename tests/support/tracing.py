"""Exports a call of a model as optimum does: by tracing, with the names of the model's own layers."""

import warnings

import torch


def trace(model, call, inputs, outputs, path, axes):
    """Write `call(**inputs)`, which runs `model`, to `path`. `axes(name)` gives an input's dynamic axes."""

    class Traced(torch.nn.Module):
        def __init__(self):
            super().__init__()
            for name, child in model.named_children():
                self.add_module(name, child)
            for name, weight in model.named_parameters(recurse=False):
                self.register_parameter(name, weight)
            for name, buffer in model.named_buffers(recurse=False):
                self.register_buffer(name, buffer)

        def forward(self, *tensors):
            return call(**dict(zip(inputs, tensors)))

    path.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Traced().eval(), tuple(inputs.values()), path, dynamo=False, opset_version=17, input_names=list(inputs),
            output_names=outputs, dynamic_axes={name: axes(name) for name in inputs if inputs[name].dim()},
        )  # fmt: skip
