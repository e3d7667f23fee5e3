"""A diffusers folder against the pipeline that it was exported from."""

import copy
import json
import pickle
import shutil
from functools import cache, partial

import diffusers
import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from typer.testing import CliRunner

import onnx_mps
from onnx_mps.tools.cli.commands import app
from tests.support import pipelines
from tests.support.graphs import run_onnxruntime
from tests.support.pipelines import SIDE, denoiser_inputs, denoiser_of, export_denoiser

PROMPT = {"prompt": ["w5 w9 w7", "w11"], "height": 2 * SIDE, "width": 2 * SIDE}
SETTINGS = {
    "stable_diffusion": PROMPT,
    "stable_diffusion_xl": PROMPT,
    "flux": PROMPT | {"max_sequence_length": pipelines.TOKENS},
    "ddpm": {"batch_size": 2},
}
LORA = LoraConfig(r=2, target_modules=["to_q", "to_k", "to_v", "to_out.0"], init_lora_weights=False)
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """`built(name)` gives a folder and its original. Leave both as they are."""

    @cache
    def build(name):
        torch.manual_seed(0)
        original = getattr(pipelines, name)(folder := tmp_path_factory.mktemp(name))
        pipelines.pipeline_folder(folder, original, SETTINGS[name])
        return folder, original

    return build


def image(pipeline, name="stable_diffusion", **settings):
    pipeline.set_progress_bar_config(disable=True)
    settings = SETTINGS[name] | {"num_inference_steps": 3, "generator": torch.Generator().manual_seed(1)} | settings
    return torch.from_numpy(pipeline(**settings, output_type="np").images)


def assert_same_image(pipeline, original, *name, **settings):
    """Within a quarter of one of an image's 256 levels."""
    expected = image(original, *name, **settings)
    assert expected.std() > 0.02
    torch.testing.assert_close(image(pipeline, *name, **settings), expected, atol=1e-3, rtol=0)


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("name", ["ddpm", *map(slow, ["stable_diffusion", "stable_diffusion_xl", "flux"])])
@pytest.mark.long
def test_the_same_seed_gives_the_originals_image(built, name, device):
    folder, original = built(name)
    pipeline = onnx_mps.from_pretrained(folder).to(device)
    assert isinstance(pipeline, type(original)) and pipeline.device.type == device
    assert_same_image(pipeline, original, name)
    assert denoiser_of(pipeline).state_dict().keys() == denoiser_of(original).state_dict().keys()


@pytest.mark.slow
def test_a_frozen_pipeline_at_another_size(built):
    folder, original = built("stable_diffusion_xl")
    assert_same_image(onnx_mps.from_pretrained(folder, trainable=False), original, width=4 * SIDE)


@pytest.mark.slow
def test_another_task_and_scheduler_share_the_components(built, tmp_path):
    folder, original = built("stable_diffusion")
    scheduler = diffusers.DPMSolverMultistepScheduler.from_config(original.scheduler.config)
    ours, theirs = (
        diffusers.StableDiffusionImg2ImgPipeline(**each.components | {"scheduler": scheduler})
        for each in (onnx_mps.from_pretrained(folder), original)
    )
    ours.vae.enable_slicing()
    start = torch.rand(2, 3, 2 * SIDE, 2 * SIDE)
    assert_same_image(ours, theirs, image=start)
    ours.save_pretrained(tmp_path)
    assert_same_image(onnx_mps.from_pretrained(tmp_path), theirs, image=start)


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(
    ("timestep", "axes"),
    [(torch.tensor(5), {}), (torch.tensor([5]), {"timestep": {}}), (torch.tensor([5.0, 6.0]), {}), (None, {})],
    ids=["integer scalar", "one integer", "a float each", "all sizes fixed"],
)
@pytest.mark.long
def test_every_form_of_timestep(built, tmp_path, timestep, axes):
    source, original = built("ddpm")
    folder, noise = shutil.copytree(source, tmp_path / "folder"), torch.randn(2, 3, SIDE, SIDE)
    is_fixed = timestep is None
    inputs = (
        {"sample": noise[:1], "timestep": torch.tensor([5])} if is_fixed else {"sample": noise, "timestep": timestep}
    )
    export_denoiser(original.unet, inputs, folder / "unet/model.onnx", dynamic=not is_fixed, dynamic_axes=axes)
    unet = onnx_mps.from_pretrained(folder).unet
    for given in 7, 7.0, torch.tensor(900), torch.tensor([30.0]), torch.tensor([3, 800]):
        torch.testing.assert_close(unet(noise, given).sample, original.unet(noise, given).sample, atol=1e-4, rtol=1e-4)
    if not inputs["timestep"].is_floating_point():
        with pytest.raises(onnx_mps.InputError, match="whole timesteps"):
            unet(noise, 7.5)


@pytest.mark.parametrize(("name", "is_saved"), [("stable_diffusion", False), ("ddpm", True)])
@pytest.mark.long
def test_a_file_for_one_timestep_takes_several_in_one_pass(built, name, is_saved, tmp_path):
    folder, original = built(name)
    if is_saved:
        onnx_mps.from_pretrained(folder).save_pretrained(folder := tmp_path)
    inputs, batches = denoiser_inputs(original, SETTINGS[name]), []
    inputs["timestep"] = 100 * torch.arange(len(inputs["sample"]))
    unet = onnx_mps.from_pretrained(folder).unet
    unet.conv_in.register_forward_hook(lambda layer, given, result: batches.append(len(result)))
    torch.testing.assert_close(unet(**inputs).sample, original.unet(**inputs).sample, atol=1e-4, rtol=1e-4)
    assert batches == [len(inputs["sample"])]


@pytest.mark.long
def test_a_file_that_reads_its_one_timestep_otherwise_runs_each_sample(built, tmp_path):
    source, original = built("ddpm")
    folder, noise, steps = shutil.copytree(source, tmp_path / "folder"), torch.randn(2, 3, SIDE, SIDE), [3.0, 800.0]

    def call(sample, timestep):
        return diffusers.UNet2DModel.forward(original.unet, sample, timestep.abs()).sample

    inputs = {"sample": noise, "timestep": torch.tensor(5.0)}
    pipelines.export(original.unet, call, inputs, ["out_sample"], folder / "unet/model.onnx")
    found = onnx_mps.from_pretrained(folder).unet(noise, torch.tensor(steps)).sample
    torch.testing.assert_close(found, call(noise, torch.tensor(steps)), atol=1e-4, rtol=1e-4)


def with_lora(pipeline):
    torch.manual_seed(2)
    denoiser_of(pipeline).requires_grad_(False).add_adapter(copy.deepcopy(LORA))
    return pipeline


@pytest.mark.slow
@pytest.mark.parametrize("name", ["stable_diffusion", "flux"])
def test_lora_trains_like_the_originals_and_is_saved(built, name, accelerator, tmp_path):
    folder, original = built(name)
    ours, theirs = with_lora(onnx_mps.from_pretrained(folder)), with_lora(copy.deepcopy(original))
    denoiser_of(ours).load_state_dict(denoiser_of(theirs).state_dict())
    denoiser_of(ours.to(accelerator)).enable_gradient_checkpointing()
    inputs = denoiser_inputs(original, SETTINGS[name])
    inputs["timestep"] = torch.rand(len(inputs["encoder_hidden_states"]))  # one for each sample
    for denoiser in denoiser_of(ours).train(), denoiser_of(theirs).train():
        denoiser(**{key: x.to(denoiser.device) for key, x in inputs.items()}).sample.square().mean().backward()
        torch.optim.SGD(denoiser.eval().parameters(), 1).step()
    adapters = [get_peft_model_state_dict(denoiser_of(each)) for each in (ours, theirs)]
    torch.testing.assert_close(*adapters, atol=1e-5, rtol=1e-4, check_device=False)

    ours.save_pretrained(tmp_path)
    assert {path.relative_to(tmp_path) for path in tmp_path.rglob("*")} == {
        path.relative_to(folder) for path in folder.rglob("*")
    }
    assert_same_image(onnx_mps.from_pretrained(tmp_path), theirs, name)
    assert not torch.allclose(image(theirs, name), image(original, name), atol=1e-2)


@pytest.mark.long
def test_the_originals_adapter_file_loads_with_a_scale(built, tmp_path):
    folder, original = built("stable_diffusion")
    theirs, ours = with_lora(copy.deepcopy(original)), onnx_mps.from_pretrained(folder)
    theirs.save_lora_weights(tmp_path, get_peft_model_state_dict(theirs.unet))
    theirs.unload_lora_weights()
    for pipeline in ours, theirs:
        pipeline.load_lora_weights(tmp_path, weight_name="pytorch_lora_weights.safetensors")
    assert_same_image(ours, theirs, cross_attention_kwargs={"scale": 0.5})
    ours.unload_lora_weights()
    assert_same_image(ours, original)


def test_onnxruntime_runs_a_denoiser_saved_inside_peft(built, tmp_path):
    folder, original = built("ddpm")
    pipeline, noise = onnx_mps.from_pretrained(folder), torch.randn(2, 3, SIDE, SIDE)
    pipeline.unet = get_peft_model(pipeline.unet, copy.deepcopy(LORA))
    pipeline.scheduler = diffusers.DDIMScheduler.from_config(original.scheduler.config)
    pipeline.save_pretrained(tmp_path)
    (saved,) = run_onnxruntime(
        tmp_path / "unet/model.onnx", {"sample": noise.numpy(), "timestep": torch.tensor(9.0).numpy()}
    )
    torch.testing.assert_close(torch.from_numpy(saved), pipeline.unet(noise, 9).sample, atol=1e-4, rtol=1e-4)
    assert isinstance(onnx_mps.from_pretrained(tmp_path).scheduler, diffusers.DDIMScheduler)


@pytest.mark.slow
def test_copies_and_pickles(built):
    folder, original = built("stable_diffusion")
    pipeline = onnx_mps.from_pretrained(folder)
    twins = copy.deepcopy(pipeline), pickle.loads(pickle.dumps(pipeline))
    pipeline.unet.conv_out.bias.data += 1
    for twin in twins:
        assert_same_image(twin, original)


def test_bfloat16_keeps_the_timestep_exact(built):
    """bfloat16 would round 997 to 996, which moves the embedding's fastest wave by a radian."""
    folder, original = built("ddpm")
    unet, embeddings = onnx_mps.from_pretrained(folder).to(torch.bfloat16).unet, []
    unet.time_embedding.register_forward_pre_hook(lambda _, inputs: embeddings.append(inputs[0].float()))
    assert unet(torch.randn(1, 3, SIDE, SIDE).bfloat16(), 997).sample.dtype == torch.bfloat16
    torch.testing.assert_close(embeddings[0], original.unet.time_proj(torch.tensor([997])), atol=1e-2, rtol=0)


@pytest.mark.long
def test_a_saved_variant_is_what_opens_next(built, tmp_path):
    folder = shutil.copytree(built("ddpm")[0], tmp_path / "folder")
    shutil.copy(folder / "unet/model.onnx", folder / "unet/model_O1.onnx")
    pipeline = onnx_mps.from_pretrained(folder, "model_O1.onnx")
    pipeline.unet.conv_out.bias.data += 1
    pipeline.save_pretrained(folder)
    assert_same_image(onnx_mps.from_pretrained(folder), pipeline, "ddpm")
    assert_same_image(onnx_mps.from_pretrained(folder, "model.onnx"), built("ddpm")[1], "ddpm")


@pytest.mark.long
def test_what_a_graph_cannot_do_is_refused(built):
    folder, original = built("stable_diffusion")
    pipeline, inputs = onnx_mps.from_pretrained(folder), denoiser_inputs(original, PROMPT)
    with pytest.raises(onnx_mps.InputError, match="no input for 'mid_block_additional_residual'"):
        pipeline.unet(**inputs, mid_block_additional_residual=inputs["sample"])
    for change in (lambda: pipeline.enable_freeu(1, 1, 2, 2)), pipeline.vae.enable_tiling:
        with pytest.raises(onnx_mps.OnnxMpsError, match="not available"):
            change()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: shutil.copytree(folder / "unet", folder / "controlnet"), "controlnet/model.onnx"),
        (lambda folder: shutil.rmtree(folder / "scheduler"), "no files for 'scheduler'"),
        (lambda folder: (folder / "unet/config.json").unlink(), "lacks 'unet/config.json'"),
        (lambda folder: name_class(folder, "scheduler", ["os", "stat_result"]), "neither diffusers nor transformers"),
    ],
)
def test_a_folder_that_does_not_fit_is_refused(built, tmp_path, damage, cause):
    damage(folder := shutil.copytree(built("ddpm")[0], tmp_path / "folder"))
    with pytest.raises(onnx_mps.OnnxMpsError, match=cause):
        onnx_mps.from_pretrained(folder)


def name_class(folder, component, entry):
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(json.dumps(index | {component: entry}))


@pytest.mark.parametrize("name", ["inspect", slow("check")])
@pytest.mark.long
def test_a_command_goes_through_every_graph(built, name):
    result = CliRunner().invoke(app, [name, str(built("stable_diffusion")[0]), "--json"], catch_exceptions=False)
    parts = "text_encoder", "unet", "vae_decoder", "vae_encoder"
    assert list(json.loads(result.stdout)["files"]) == [f"{part}/model.onnx" for part in parts]
    assert result.exit_code == 0, result.stdout
