"""Ordinary PyTorch code works on the virtual device, and its work is counted."""

import copy
import io
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from onnx_mps.testing import install_virtual_mps, presenting, toolchain
from onnx_mps.testing.device import install


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.GroupNorm(2, 8), nn.MaxPool2d(2))
        self.project = nn.Linear(8, 8)

    def forward(self, x):
        tokens = self.project(self.image(x).flatten(2).transpose(1, 2))[:, None]
        return F.scaled_dot_product_attention(tokens, tokens, tokens)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Mixed().eval().to("mps")


@pytest.fixture
def x():
    return torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0)).to("mps")


def losses(model, forward, device, **options):
    model = copy.deepcopy(model).to(device)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3, **options)
    history = []
    for _ in range(3):
        optimizer.zero_grad()
        loss = (forward(model, device) - 1).square().mean()
        loss.backward()
        optimizer.step()
        history.append(loss.item())
    return history


def assert_trains_as_on_cpu(model, forward, **options):
    history = losses(model, forward, "mps", **options)
    assert history == pytest.approx(losses(model, forward, "cpu", **options), rel=1e-3)
    assert history[-1] < history[0]


def test_install_is_idempotent_and_torch_sees_the_device(counts):
    assert install_virtual_mps() is counts
    assert torch.backends.mps.is_available() and torch.mps.is_available()
    assert torch.accelerator.current_accelerator().type == "mps"


def test_install_refuses_a_real_backend(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_built", lambda: True)
    with pytest.raises(RuntimeError, match="real MPS"):
        install._install.__wrapped__()


def test_it_presents_macos_15_unless_told_otherwise():
    newer = torch.backends.mps.is_macos_or_newer
    assert newer(15, 1) and not newer(26, 0)
    with presenting(macos="14.6"):
        assert newer(14, 0) and not newer(15, 0)
    assert newer(15, 1)


def test_missing_compiler_is_named(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    with pytest.raises(RuntimeError, match=r"install g\+\+"):
        toolchain.run_compiler(["--version"])


def test_cache_builds_once_for_concurrent_callers(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    written = []

    def fetch(_):
        return toolchain.cached("file", ["key"], lambda path: written.append(path.write_text("content"))).read_text()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(fetch, range(8))) == {"content"}
    assert len(written) == 1


def test_counts(counts):
    x = torch.ones(2, 3).to("mps")
    (x + x).permute(1, 0)[1:].sum().item()
    x[x > 0].cpu()
    assert counts.uploads == {"copy_": 1}
    assert counts.waits == {"_local_scalar_dense": 1, "index": 1, "copy_": 1}
    assert counts.launches == {"add": 1, "sum": 1, "_local_scalar_dense": 1, "gt": 1, "index": 1}


def test_rms_norm_is_one_launch_without_gradients(counts, x):
    weight = torch.rand(8).to("mps").requires_grad_()
    with torch.no_grad():
        fused = F.rms_norm(x, [8], weight)
    assert counts.launches == {"rms_norm": 1}
    assert_close(F.rms_norm(x, [8], weight), fused)
    assert counts.launches.total() > 3


@pytest.mark.parametrize("version", ["2.15", "2.16"])
@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_with_gradients_is_fused_from_2_16(counts, version, is_causal):
    torch.manual_seed(0)
    operands = [torch.randn(2, heads, 5, 4) for heads in (4, 2, 2)] + ([] if is_causal else [torch.randn(5, 5)])

    def run(device):
        leaves = [operand.to(device).requires_grad_() for operand in operands]
        result = F.scaled_dot_product_attention(*leaves, is_causal=is_causal, enable_gqa=True)
        return result, *torch.autograd.grad(result.square().sum(), leaves)

    with presenting(torch=version):
        assert_close(run("mps"), run("cpu"), check_device=False)
    assert counts.launches["scaled_dot_product_attention"] == (version == "2.16")


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_over_attention(x):
    def attend(q):
        return F.scaled_dot_product_attention(q, q, q, is_causal=True)

    assert_close(torch.vmap(attend)(x[:, None])[:, 0], attend(x))
    assert_close(torch.vmap(torch.func.grad(lambda q: attend(q).sum()))(x[:, None]).cpu(),
                 torch.func.grad(lambda q: attend(q).sum())(x.cpu())[:, None])  # fmt: skip


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export_of_a_stock_module(model, x, path, dynamo):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    torch.onnx.export(model, (x,), path, input_names=["x"], dynamo=dynamo, verbose=False)
    (result,) = onnxruntime.InferenceSession(path).run(None, {"x": x.cpu().numpy()})
    assert_close(torch.from_numpy(result), model(x).cpu())


def test_forward_mode_derivatives(x):
    assert_close(torch.func.jvp(lambda y: y * x + x, (x,), (x,))[1], x * x)


def test_generate():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    llama, ids = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes)), torch.tensor([[3, 4]])
    expected = llama.generate(ids, max_new_tokens=4)
    assert torch.equal(llama.to("mps").generate(ids.to("mps"), max_new_tokens=4).cpu(), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.long
def test_lightning():
    lightning = pytest.importorskip("lightning")

    class Line(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.slope = nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            assert batch.is_mps
            return (batch * self.slope - 1).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5)

    line, trainer = Line(), lightning.Trainer(accelerator="mps", max_epochs=1, barebones=True)
    trainer.fit(line, torch.utils.data.DataLoader(torch.ones(2), batch_size=2))
    assert line.slope.item() == 1


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_adamw(model, x, options):
    assert_trains_as_on_cpu(model.train(), lambda model, device: model(x.to(device)), **options)


def test_bert_with_lora():
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
    )
    bert = peft.get_peft_model(transformers.BertModel(config), peft.LoraConfig(target_modules=["query", "value"]))
    ids = torch.tensor([[1, 2, 3, 0]])
    assert_trains_as_on_cpu(bert.eval(), lambda model, device: model(ids.to(device), (ids > 0).to(device))[1])


def test_resnet():
    resnet = pytest.importorskip("torchvision.models.resnet")
    torch.manual_seed(0)
    model, x = resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1]).eval(), torch.randn(1, 3, 32, 32)
    assert_close(copy.deepcopy(model).to("mps")(x.to("mps")).cpu(), model(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_and_autocast(model, x, dtype):
    expected = model(x).to(dtype)
    with torch.autocast("mps", dtype):
        mixed = model(x)
    mixed.sum().backward()
    assert_close(mixed, expected, atol=0.05, rtol=0)
    assert_close(model.to(dtype)(x.to(dtype)), expected, atol=0.05, rtol=0)


def test_half_precision_kernel_that_the_cpu_lacks(x):
    assert_close(F.avg_pool3d(x.half(), 2), F.avg_pool3d(x, 2).half(), atol=2e-3, rtol=0)


@pytest.mark.parametrize("map_location", [None, "cpu", "mps"])
def test_save_and_load(model, map_location):
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location=map_location)
    assert {tensor.device.type for tensor in loaded.values()} == {map_location or "mps"}
    assert_close(loaded, model.state_dict(), check_device=False)


def test_safetensors(model, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_file(model.state_dict(), tmp_path / "weights")
    assert_close(safetensors.load_file(tmp_path / "weights", device="mps"), dict(model.state_dict()))


@pytest.mark.parametrize("seed", [torch.manual_seed, torch.mps.manual_seed])
def test_device_has_its_own_random_stream(x, seed):
    def draw():
        return torch.cat([F.dropout(x), torch.native_dropout(x, 0.5, True)[0], torch.randn_like(x)])

    seed(1)
    cpu_state = torch.get_rng_state()
    first, second = draw(), draw()
    assert torch.equal(torch.get_rng_state(), cpu_state)
    seed(1)
    assert torch.equal(draw(), first) and not torch.equal(second, first)


def test_generators_belong_to_a_device():
    first, second = (torch.rand(4, device="mps", generator=torch.Generator("mps").manual_seed(3)) for _ in range(2))
    assert torch.equal(first, second)
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.rand(4, device="mps", generator=torch.Generator())


def test_random_state_can_be_restored(x):
    state, first = torch.mps.get_rng_state(), F.dropout(x)
    torch.mps.set_rng_state(state)
    assert torch.equal(F.dropout(x), first)


def test_memory_calls():
    block = torch.empty(2**20, dtype=torch.uint8, device="mps")
    before = torch.mps.current_allocated_memory()
    del block
    torch.mps.synchronize()
    torch.mps.empty_cache()
    assert before - torch.mps.current_allocated_memory() >= 2**20


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compile(model, x, backend, gradients):
    with torch.set_grad_enabled(gradients):
        assert_close(torch.compile(model, backend=backend, fullgraph=True)(x), model(x))


def test_compile_does_not_trace_the_device(x):
    graphs = []

    def function(x):
        return torch.tensor(x.tolist(), device="mps").sin()

    assert_close(
        torch.compile(function, backend=lambda graph, _: graphs.append(graph.code) or graph)(x[0, 0]), x[0, 0].sin()
    )
    assert not any("retag" in code for code in graphs)


def test_export_with_a_dynamic_batch(model, x):
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("batch", max=1000)},))
    larger = torch.cat([x, x])
    assert_close(program.module()(larger), model(larger))


def test_custom_operator_with_an_mps_kernel(x):
    @torch.library.custom_op("virtual_mps_test::scale", mutates_args=())
    def scale(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    scale.register_kernel("mps")(lambda x: x * 3)
    assert_close(scale(x), x * 3)
    assert_close(scale(x.cpu()), x.cpu() * 2)


def test_threads(model, x):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.inference_mode()(model), [x] * 8))
    assert_close(results, [model(x)] * 8)


def test_packed_int4_product():
    codes, x = torch.randint(16, (8, 64)), torch.randn(2, 64)
    scales_and_zeros = torch.rand(2, 8, 2)
    scales, zeros = scales_and_zeros.repeat_interleave(32, 0).unbind(-1)
    packed = torch._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).byte().to("mps"), 2)
    result = torch._weight_int4pack_mm(x.to("mps"), packed, 32, scales_and_zeros.to("mps"))
    assert_close(result.cpu(), x @ ((codes.T - 8) * scales + zeros), atol=1e-4, rtol=1e-4)
