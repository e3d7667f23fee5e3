"""Writes the fixtures of one format: `python -m tests.nn.stored.make 2`.

Later releases must open what earlier ones stored, so add an archive for a new format, and make an old one only with
the release that wrote it first on the path. Format 1 is from commit c28c581, 2 from eb9558d, 3 from fd6fe99 and 4
from bf316f6.

A second argument, as in `make 2 changed`, names a further archive for the cases that the format's archives lack.
"""

import io
import sys
import tarfile
from pathlib import Path

import torch

from tests.nn.stored.cases import cases_of


def tune(module):
    """Every float tensor moves, so that a value left at the file's shows."""
    with torch.no_grad():
        for tensor in {id(tensor): tensor for tensor in module.state_dict(keep_vars=True).values()}.values():
            if tensor.is_floating_point():
                tensor.mul_(1 + torch.rand_like(tensor) / 5).add_(torch.rand_like(tensor) / 20 * (not tensor.any()))


def stored(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def files(case):
    torch.manual_seed(0)
    model, feeds = case.model()
    for node in model.graph.node:  # they hold the paths of the machine that exported it
        kept = [entry for entry in node.metadata_props if "stack_trace" not in entry.key]
        node.ClearField("metadata_props")
        node.metadata_props.extend(kept)
    module, inputs = case.load(model).eval(), [torch.from_numpy(array) for array in feeds.values()]
    tune(module)
    with torch.no_grad():
        results = module(*inputs)
    trained = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
    return {
        "model.onnx": model.SerializeToString(),
        "module.pt": stored(module),
        "training.pt": stored((module, torch.optim.SGD([{"params": list(module.parameters())}], lr=0.1))),
        "state.pt": stored(module.state_dict()),
        "run.pt": stored({"inputs": inputs, "results": results, "trained": len(trained)}),
    }


if __name__ == "__main__":
    number = int(sys.argv[1])
    folder, present = Path(__file__).parent, set()
    for path in folder.glob(f"format-{number}*.tar.xz"):
        with tarfile.open(path) as archive:
            present.update(name.partition("/")[0] for name in archive.getnames())
    missing = {name: case for name, case in cases_of(number).items() if name not in present}
    with tarfile.open(folder / f"{'-'.join(['format', *sys.argv[1:]])}.tar.xz", "x:xz") as archive:
        for name, case in missing.items():
            for file, contents in files(case).items():
                entry = tarfile.TarInfo(f"{name}/{file}")
                entry.size = len(contents)
                archive.addfile(entry, io.BytesIO(contents))
