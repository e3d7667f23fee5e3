"""The commands of `onnx-mps`. Each command imports what it needs itself, so that `--help` does not wait for torch."""

import platform
import runpy
import sys
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer

from onnx_mps.errors import InputError, OnnxMpsError
from onnx_mps.tools.cli.sources import known_dims, model_files, require_package
from onnx_mps.tools.cli.terminal import AGREE, CANNOT_RUN, DISAGREE, report_on_each, show, show_each, working

app = typer.Typer(
    help="Run, check and time ONNX models as PyTorch modules. Exit codes: 0 agrees, 1 disagrees, 2 cannot run.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_VIRTUAL = "virtual-mps"


def _show_version(wanted: bool) -> None:
    """Print the packages' versions and exit.

    It imports none of the packages, so it works where one of them is broken.
    """
    if not wanted:
        return
    ours, *others = (f"{name} {_version_of(name)}" for name in ("onnx-mps", "torch", "onnx", "onnxruntime"))
    system = f"macOS {platform.mac_ver()[0]}" if platform.system() == "Darwin" else platform.system()
    print(f"{ours} ({', '.join(others)}, Python {platform.python_version()}, {system} {platform.machine()})")
    raise typer.Exit


def _version_of(package: str) -> str:
    return next((found.version for found in metadata.distributions(name=package)), "not installed")


def _resolve_device(name: str | None) -> str | None:
    """torch's name for a device. Once the virtual device is installed, it is called mps."""
    if name != _VIRTUAL:
        return name
    with working() as progress:
        progress("preparing the virtual device")
        from onnx_mps.testing import install_virtual_mps

        try:
            install_virtual_mps()
        except RuntimeError as error:
            raise OnnxMpsError(f"The device {_VIRTUAL!r} cannot be used: {error}.") from error
    typer.echo("Here mps is the virtual device: it computes on the CPU, so its times say nothing of a Mac.", err=True)
    return "mps"


def _resolve_devices(names: list[str] | None) -> list[str | None]:
    return [_resolve_device(name) for name in names or ()]


Model = Annotated[str, typer.Argument(help="An .onnx file, or a Hugging Face folder or id.", show_default=False)]
FileName = Annotated[str | None, typer.Option(help="Which .onnx file of a folder or id, such as model_q4.onnx.")]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--inputs",
        "--input",
        "-i",
        metavar="FILE",
        help="FILE.npz, FILE.npy, NAME=FILE.npy or NAME=NUMBER; repeatable. Inputs that are left out are made up.",
    ),
]
Dims = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME=SIZE", help="A named dimension of made-up inputs; repeatable."),
]
Device = Annotated[
    str | None,
    typer.Option(callback=_resolve_device, help="mps, cuda, cpu or virtual-mps. By default the best one present."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Seed = Annotated[int, typer.Option(min=0, help="For made-up inputs.")]
_EXIT_CODES = {"agrees": AGREE, "rounding": AGREE, "disagrees": DISAGREE, "unchecked": CANNOT_RUN}


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the versions and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def check(
    model: Model,
    file_name: FileName = None,
    inputs: Inputs = None,
    dim: Dims = None,
    device: Device = None,
    reference: Annotated[Path | None, typer.Option(help="Another .onnx file for onnxruntime to run.")] = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="Relative error; by default it follows the dtype.")
    ] = None,
    write_case: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Save the divergent node as a test case.")
    ] = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Compare with onnxruntime, and find the node where they part."""
    with working(as_json) as progress:
        from onnx_mps.tools.cli.arrays import read_dims, read_inputs
        from onnx_mps.tools.parity import check_parity

        feeds, dims = read_inputs(inputs or ()), read_dims(dim or ())

        def check_file(path: Path) -> Any:
            report = check_parity(
                path,
                feeds,
                device=device,
                reference=reference,
                tolerance=tolerance,
                dims=known_dims(path) | dims,
                seed=seed,
                progress=progress,
            )
            if write_case and report.first_divergence:
                report.notes.append(f"The test case is in {report.write_test_case(write_case)}.")
            return report

        reports = report_on_each(model_files(model, file_name, bool(inputs or reference or write_case)), check_file)
    show_each(reports, as_json, lambda report: _EXIT_CODES[report.status])


@app.command()
def inspect(
    model: Model,
    file_name: FileName = None,
    nodes: Annotated[bool, typer.Option("--nodes", help="List every node, not only counts.")] = False,
    as_json: Json = False,
) -> None:
    """Show where each node runs on mps, every wait, and what is unsupported."""
    with working(as_json) as progress:
        progress("translating")
        from onnx_mps.tools import inspection

        reports = report_on_each(model_files(model, file_name), inspection.inspect)
    for report in reports.values():
        report.every_node = nodes
    show_each(reports, as_json, lambda report: CANNOT_RUN if report.unsupported else AGREE)


@app.command()
def run(
    model: Model,
    file_name: FileName = None,
    inputs: Inputs = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the outputs to this .npz file.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the output file if it exists.")] = False,
    dim: Dims = None,
    device: Device = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Run the model once."""
    with working(as_json) as progress:
        from onnx_mps.tools.cli.arrays import read_dims, read_inputs, write_outputs
        from onnx_mps.tools.cli.running import run_once

        (path,) = model_files(model, file_name, needs_one=True).values()
        report = run_once(
            path, read_inputs(inputs or ()), device, known_dims(path) | read_dims(dim or ()), seed, progress
        )
        if output:
            write_outputs(output, report.arrays, overwrite)
    show(report, as_json)


@app.command()
def bench(
    model: Model,
    file_name: FileName = None,
    inputs: Inputs = None,
    dim: Dims = None,
    device: Annotated[
        list[str] | None, typer.Option(callback=_resolve_devices, help="Repeatable. By default every device present.")
    ] = None,
    runs: Annotated[int, typer.Option(min=2, help="Timed passes for each runner.")] = 20,
    warm_up: Annotated[int, typer.Option(min=0, help="Untimed passes before them.")] = 10,
    train: Annotated[bool, typer.Option("--train", help="Time a training step: forward, backward and AdamW.")] = False,
    lora: Annotated[int | None, typer.Option(min=1, metavar="RANK", help="Train only LoRA adapters.")] = None,
    as_json: Json = False,
) -> None:
    """Check parity, then time each device beside onnxruntime, or in training."""
    with working(as_json) as progress:
        from onnx_mps.tools.bench import bench as run_bench
        from onnx_mps.tools.cli.arrays import read_dims, read_inputs

        feeds, dims = read_inputs(inputs or ()), read_dims(dim or ())
        reports = report_on_each(
            model_files(model, file_name, needs_one=bool(inputs)),
            lambda path: run_bench(
                path, feeds, device or (), known_dims(path) | dims, runs, warm_up, progress, train, lora
            ),
        )
    show_each(reports, as_json, lambda report: max(_EXIT_CODES[parity.status] for parity in report.parity))


@app.command()
def generate(
    model: Annotated[str, typer.Argument(help="A Hugging Face folder or id.", show_default=False)],
    prompt: Annotated[str, typer.Argument(help="None for a model that reads only an image.", show_default=False)] = "",
    image: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="A picture to ask about; repeatable.")
    ] = None,
    file_name: FileName = None,
    max_new_tokens: Annotated[int, typer.Option("--max-new-tokens", "-n", min=1)] = 128,
    temperature: Annotated[float, typer.Option(min=0, help="Above 0, tokens are sampled.")] = 0,
    chat: Annotated[bool, typer.Option(help="Use the tokenizer's chat template, if it has one.")] = True,
    device: Device = None,
    seed: Annotated[int, typer.Option(min=0, help="For sampling.")] = 0,
    as_json: Json = False,
) -> None:
    """Stream a model's answer to a prompt or an image, and print its tokens a second."""
    with working(as_json) as progress:
        progress("loading")
        require_package("transformers")
        from onnx_mps.tools.cli.generating import generate_text, load_generator, prepare_inputs, read_image

        images = [read_image(path) for path in image or ()]
        loaded, tokenizer = load_generator(model, file_name, device)
        batch = prepare_inputs(loaded, tokenizer, prompt, images, chat)
    with working(as_json, quiet=True):
        report = generate_text(loaded, tokenizer, batch, max_new_tokens, temperature, seed, stream=not as_json)
    show(report, as_json)


@app.command("exec", context_settings={"allow_interspersed_args": False})
def execute(
    script: Annotated[Path, typer.Argument(help="A Python program that uses onnxruntime.", show_default=False)],
    arguments: Annotated[list[str] | None, typer.Argument(help="Passed on to it.", show_default=False)] = None,
    device: Device = None,
) -> None:
    """Run a program unchanged, with its onnxruntime sessions on the best device."""
    with working():
        from onnx_mps.integrations.onnxruntime.patching import patch_onnxruntime

        if not script.is_file():
            raise InputError(f"{str(script)!r} is not a file. Pass the path of a Python script.")
        # It is never undone, since the program's threads and exit handlers outlive its last line.
        patch_onnxruntime(device)
    sys.argv[:] = [str(script), *(arguments or ())]
    sys.path[0] = str(script.resolve().parent)
    runpy.run_path(str(script), run_name="__main__")


@app.command()
def selftest(
    device: Annotated[
        str,
        typer.Option(
            callback=_resolve_device, help="mps or virtual-mps. On cpu or cuda, the kernels' twins are checked."
        ),
    ] = "mps",
    only: Annotated[str, typer.Option(metavar="TEXT", help="Run only the checks whose names contain this.")] = "",
    as_json: Json = False,
) -> None:
    """Check every Metal kernel, a sweep of operators and a few whole models against the CPU."""
    with working(as_json) as progress:
        from onnx_mps.tools.selftest import run_selftest

        report = run_selftest(device, lambda done, total, name: progress(name, done, total), only)
    show(report, as_json)
    raise typer.Exit(AGREE if report.ok else DISAGREE)


@app.command()
def demo(device: Device = None, as_json: Json = False) -> None:
    """Load, check and train a small built-in U-Net. Nothing is downloaded."""
    with working(as_json) as progress:
        from onnx_mps.tools.cli.demo import run_demo

        report = run_demo(device, progress)
    show(report, as_json)
    raise typer.Exit(AGREE if report.ok else DISAGREE)
