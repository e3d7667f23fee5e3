"""The `onnx-mps` command."""

from onnx_mps.tools.cli.commands import app


def main() -> None:
    app(prog_name="onnx-mps")
