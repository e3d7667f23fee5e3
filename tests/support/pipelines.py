"""Tiny random diffusers pipelines, and their folders in the layout of optimum."""

import copy
import warnings
from unittest.mock import patch

import diffusers
import torch
import transformers

from tests.support.folders import save_tokenizer

WIDTH, TOKENS, SIDE = 16, 8, 8


def moved(model):
    """Fresh models have layers of zeros, behind which no mistake would show."""
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.05 * torch.randn_like(weight))
    return model.eval()


def tokenizer(folder):
    save_tokenizer(folder)
    return transformers.AutoTokenizer.from_pretrained(folder, model_max_length=TOKENS)


def clip(kind=transformers.CLIPTextModel):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 24, "projection_dim": WIDTH, "max_position_embeddings": TOKENS}
    config = transformers.CLIPTextConfig(
        **sizes, vocab_size=64, num_hidden_layers=2, num_attention_heads=2, bos_token_id=1, eos_token_id=2,
        pad_token_id=0, architectures=[kind.__name__], attn_implementation="eager",
    )  # fmt: skip
    return moved(kind(config))


def t5(width):
    sizes = {"d_model": width, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "vocab_size": 64}
    return moved(transformers.T5EncoderModel(transformers.T5Config(**sizes, architectures=["T5EncoderModel"])))


def vae(**settings):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return moved(diffusers.AutoencoderKL(**blocks | {"block_out_channels": (8, 8), "norm_num_groups": 4} | settings))


def unet(**settings):
    blocks = {
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    }
    sizes = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4, "attention_head_dim": 2}
    return moved(diffusers.UNet2DConditionModel(**{"sample_size": SIDE} | blocks | sizes | settings))


def stable_diffusion(folder):
    return diffusers.StableDiffusionPipeline(
        vae(), clip(), tokenizer(folder / "tokenizer"), unet(cross_attention_dim=WIDTH),
        diffusers.DDIMScheduler(steps_offset=1, clip_sample=False), None, None, requires_safety_checker=False,
    )  # fmt: skip


def stable_diffusion_xl(folder):
    denoiser = unet(
        cross_attention_dim=2 * WIDTH, addition_embed_type="text_time", addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=6 * 4 + WIDTH, use_linear_projection=True,
    )  # fmt: skip
    words, scheduler = tokenizer(folder / "tokenizer"), diffusers.EulerDiscreteScheduler()
    encoders = clip(), clip(transformers.CLIPTextModelWithProjection)
    return diffusers.StableDiffusionXLPipeline(vae(), *encoders, words, words, denoiser, scheduler)


def flux(folder):
    sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 8, "num_attention_heads": 2}
    denoiser = diffusers.FluxTransformer2DModel(
        **sizes, in_channels=16, joint_attention_dim=24, pooled_projection_dim=WIDTH, axes_dims_rope=(2, 2, 4),
        guidance_embeds=True,
    )  # fmt: skip
    words, autoencoder = tokenizer(folder / "tokenizer"), vae(shift_factor=0.1, use_post_quant_conv=False)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.FluxPipeline(scheduler, autoencoder, clip(), words, t5(24), words, moved(denoiser))


def ddpm(folder):
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    sizes = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
    return diffusers.DDPMPipeline(moved(diffusers.UNet2DModel(SIDE, **blocks, **sizes)), diffusers.DDPMScheduler())


def spelt_out_rms_norm(x, shape, weight, epsilon):
    """The TorchScript exporter does not know torch's own."""
    return x * (x.pow(2).mean(-1, keepdim=True) + epsilon).rsqrt() * weight


def export(model, call, inputs, outputs, path, dynamic=True, **options):
    """Trace `call(**inputs)` with `model` as the root. The batch and an image's sides are dynamic."""
    root = copy.copy(model)
    root.forward = lambda *tensors: call(**dict(zip(inputs, tensors)))
    axes = {name: {0: "batch", 2: "height", 3: "width"} if x.ndim == 4 else {0: "batch"} for name, x in inputs.items()}
    axes |= {name: {0: name} for name in ("txt_ids", "img_ids", "timestep") if name in inputs}
    axes |= {
        name: {0: "batch", 1: f"{name}_length"} for name, x in inputs.items() if x.ndim == 3 or name == "input_ids"
    }
    axes = {name: each for name, each in axes.items() if dynamic and inputs[name].ndim}
    path.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(action="ignore"), patch("torch.nn.functional.rms_norm", spelt_out_rms_norm):
        torch.onnx.export(
            root, tuple(inputs.values()), path, dynamo=False, opset_version=17, input_names=list(inputs),
            output_names=outputs, dynamic_axes=axes | options.pop("dynamic_axes", {}), **options,
        )  # fmt: skip
    (model.save_config if hasattr(model, "save_config") else model.config.save_pretrained)(path.parent)


def export_denoiser(model, inputs, path, **options):
    """The items of `added_cond_kwargs` become inputs of their own."""
    added = [name for name in ("text_embeds", "time_ids") if name in inputs]

    def call(**given):
        given |= {"added_cond_kwargs": {name: given.pop(name) for name in added}} if added else {}
        return type(model).forward(model, **given).sample

    export(model, call, inputs, ["out_sample"], path, **options)


def export_text_encoder(model, path, with_hidden_states):
    def call(input_ids):
        results = dict(type(model).forward(model, input_ids, output_hidden_states=with_hidden_states))
        return results | {f"hidden_states.{i}": x for i, x in enumerate(results.pop("hidden_states", ()))}

    inputs = {"input_ids": torch.randint(3, 64, (2, TOKENS))}
    export(model, lambda input_ids: tuple(call(input_ids).values()), inputs, list(call(**inputs)), path)


def denoiser_of(pipeline):
    return getattr(pipeline, "unet", None) or pipeline.transformer


def denoiser_inputs(pipeline, settings):
    """The tensors that the pipeline gives its denoiser in the first step."""
    calls, denoiser = [], denoiser_of(pipeline)
    with denoiser.register_forward_pre_hook(lambda _, *given: calls.append(given), with_kwargs=True):
        pipeline(**settings | {"num_inference_steps": 1, "output_type": "np"})
    arguments, options = calls[0]
    given = dict(zip(("sample", "timestep"), arguments)) | options | (options.get("added_cond_kwargs") or {})
    return {name: x for name, x in given.items() if isinstance(x, torch.Tensor)}


def pipeline_folder(folder, pipeline, settings):
    """Write what `optimum-cli export onnx` does, where a UNet's timestep is a float scalar."""
    pipeline.set_progress_bar_config(disable=True)
    pipeline.save_config(folder)
    for name, component in pipeline.components.items():
        path = folder / name / "model.onnx"
        if name.startswith("text_encoder") and component is not None:
            export_text_encoder(component, path, "XL" in type(pipeline).__name__)
        elif name in ("unet", "transformer"):
            inputs = denoiser_inputs(pipeline, settings)
            export_denoiser(component, inputs | {"timestep": inputs["timestep"].float()}, path)
        elif name == "vae":
            export_vae(component, folder)
        elif component is not None:
            component.save_pretrained(folder / name)


def export_vae(model, folder):
    image = {"sample": torch.randn(2, 3, 2 * SIDE, 2 * SIDE)}
    latents = {"latent_sample": model.encode(image["sample"]).latent_dist.mean.detach()}
    encoder, decoder = (folder / f"vae_{half}" / "model.onnx" for half in ("encoder", "decoder"))
    export(model, lambda sample: model.encode(sample).latent_dist.parameters, image, ["latent_parameters"], encoder)
    export(model, lambda latent_sample: model.decode(latent_sample).sample, latents, ["sample"], decoder)
