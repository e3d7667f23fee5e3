"""Which operators have an MPS kernel, by the installed torch's own table."""

from pathlib import Path
from typing import Any

import torchgen

from onnx_mps.testing.toolchain import cached

TABLE = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"


def overloads_with_mps_kernel() -> set[str]:
    """The names of the overloads that have an MPS kernel, such as "add.Tensor".

    Parsing takes a second or more, so the list is kept on disk.
    """
    listing = cached("operators.txt", [TABLE, Path(__file__)], lambda path: path.write_text("\n".join(_parse())))
    return set(listing.read_text().split())


def _parse() -> list[str]:
    import yaml

    entries = {entry["func"].split("(")[0]: entry for entry in yaml.load(TABLE.read_text(), yaml.CSafeLoader)}

    def has_kernel(entry: dict[str, Any]) -> bool:
        keys = {key.strip() for group in entry.get("dispatch") or {} for key in group.split(",")}
        if "CompositeImplicitAutograd" in keys:
            return False  # let it decompose: its MPS backward has no CPU twin
        delegate = entry.get("structured_delegate")
        return "MPS" in keys or (delegate is not None and has_kernel(entries[delegate]))

    return [name for name, entry in entries.items() if has_kernel(entry)]
