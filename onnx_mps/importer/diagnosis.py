"""What a file is, when it is not an ONNX model."""

from __future__ import annotations

import re

DAMAGED = "Download or export it again."
TRUNCATED = "is truncated: it ends in the middle of the model."
TOO_DEEP = "has subgraphs nested too deeply: protobuf reads about 30 levels. Flatten the control flow."

_EXPORT = "Load it with its own library and export it to ONNX, for PyTorch with torch.onnx.export."
_FORMATS = [
    (rb"\Z", f"is empty. {DAMAGED}"),
    (rb"version https://git-lfs", "is a Git LFS pointer, not the file itself. Run `git lfs pull` to fetch it."),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml|!--)",
        "is an HTML page, not the file itself. Download the raw link (on Hugging Face /resolve/, not /blob/).",
    ),
    (rb"(?s).{4}ORTM", "is in onnxruntime's own .ort format. Use the .onnx file that it was made from."),
    (rb"(?s).{4}TFL3", "is a TensorFlow Lite model. Convert it to ONNX first, for example with tf2onnx."),
    (
        rb"(?s)PK\x03\x04.*(data\.pkl|/data/|/version|\.format_version)|\x80[\x02-\x05]",
        f"is a PyTorch checkpoint or a pickle. {_EXPORT}",
    ),
    (
        rb"PK\x03\x04",
        "is a zip archive. Unpack it and pass the .onnx file; a PyTorch checkpoint must be exported to ONNX.",
    ),
    (rb"\x1f\x8b\x08", "is compressed with gzip. Unpack it and pass the .onnx file."),
    (rb'(?s).{4}\0{4}\{"', f"is a safetensors file, which has weights but no graph. {_EXPORT}"),
    (rb"GGUF", "is a GGUF file. Look for an ONNX export of the model."),
    (rb'\s*\{\s*"', "is JSON, not a model. Pass the .onnx file."),
]


def other_format(head: bytes) -> str | None:
    """Say what a file that starts with `head` is, as the end of a sentence. None if it may be a model."""
    return next((cause for pattern, cause in _FORMATS if re.match(pattern, head)), None)
