"""What users have stored with an earlier release still opens. `stored/cases.py` says what each fixture is."""

import copy
import io
import pickle
import tarfile
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnx_mps
from onnx_mps.compat import states
from onnx_mps.compat.optimizers import load_optimizer_state
from onnx_mps.compat.pretrained import upgrade_adapter
from onnx_mps.ir import operators
from onnx_mps.nn import pickling
from tests.nn.stored import cases
from tests.nn.stored.cases import CASES, ONLY_FORMAT_1, cases_of
from tests.support.graphs import assert_same, run_onnxruntime
from tests.support.nn_models import loaded

STORED = Path(__file__).parent / "stored"
FORMATS = (1, 2, 3, 4)
# A step of the last place for each of a few layers, as the order of sums may change.
LIMITS = {"half": 1e-2, "bfloat16": 5e-2}
LOADED = {}

pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")


def each_case(fits=lambda name: True):
    """Formats 3 and 4 hardly differ from what other tests store and open, so they are left to the slow run."""
    marks = dict.fromkeys((3, 4), pytest.mark.slow)
    pairs = [pytest.param(name, n, marks=marks.get(n, ())) for n in FORMATS for name in cases_of(n) if fits(name)]
    return pytest.mark.parametrize(("name", "number"), pairs)


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(operators, "_TABLE", dict(operators._TABLE))


@cache
def archive(number):
    contents = {}
    for path in STORED.glob(f"format-{number}*.tar.xz"):
        with tarfile.open(path) as files:
            contents |= {entry.name: files.extractfile(entry).read() for entry in files}
    return contents


def read(name, file, number=1, **options):
    return torch.load(io.BytesIO(archive(number)[f"{name}/{file}.pt"]), weights_only=False, **options)


def fresh(name, number=1):
    """The case as this release loads it. A bare module is loaded once, and later calls get a copy."""
    key = name, archive(number)[f"{name}/model.onnx"]
    if key in LOADED:
        return copy.deepcopy(LOADED[key])
    module = CASES[name].load(key[1]).eval()
    if isinstance(module, onnx_mps.OnnxModule) and name != "custom":  # which registers its operator as it loads
        LOADED[key] = copy.deepcopy(module)
    return module


def unpickled(name, number=1, **options):
    if name == "custom":
        cases.register_operator()
    return read(name, "module", number, **options)


def assert_gives_the_stored_results(module, name, number=1):
    run = read(name, "run", number)
    with torch.no_grad():
        results = module(*run["inputs"])
    scale = max(float(result.abs().max()) for result in torch.utils._pytree.tree_leaves(run["results"]))
    limit = LIMITS.get(name, 1e-5) * scale
    torch.testing.assert_close(results, run["results"], rtol=0, atol=limit, check_device=False)


@each_case(lambda name: name not in ONLY_FORMAT_1)
def test_a_stored_state_dict_loads_strictly(name, number):
    module, state = fresh(name, number), read(name, "state", number)
    # safetensors keeps neither the order nor the metadata.
    module.load_state_dict(dict(sorted(state.items())))
    assert_gives_the_stored_results(module, name, number)
    again = fresh(name, number)
    again.load_state_dict(module.state_dict())
    assert_gives_the_stored_results(again, name, number)


@each_case()
def test_a_stored_module_runs_and_can_be_stored_again(name, number):
    module = unpickled(name, number)
    assert_gives_the_stored_results(module, name, number)
    assert_gives_the_stored_results(pickle.loads(pickle.dumps(module)), name, number)
    module.load_state_dict(read(name, "state", number))
    assert_gives_the_stored_results(copy.deepcopy(module), name, number)


@each_case(lambda name: name in ("vision", "frozen_text", "four_bit", "lora", "edited_text", "half"))
def test_a_stored_module_opens_on_the_device(name, number, device):
    module = unpickled(name, number, map_location=device)
    assert {tensor.device.type for tensor in (*module.parameters(), *module.buffers())} == {device}
    assert_gives_the_stored_results(module, name, number)


@pytest.mark.parametrize("way", ["pickle", "state_dict"])
@each_case(lambda name: CASES[name].saves)
def test_what_was_stored_still_saves(name, way, number, path):
    module = unpickled(name, number) if way == "pickle" else fresh(name, number)
    if way == "state_dict":
        module.load_state_dict(read(name, "state", number))
    run = read(name, "run", number)
    onnx_mps.save_onnx(module, path, **{"example_inputs": tuple(run["inputs"])} if name == "own_head" else {})
    if name == "custom":  # which onnxruntime lacks
        assert_gives_the_stored_results(onnx_mps.load(path), name, number)
        return
    feeds = {value.name: x.numpy() for value, x in zip(onnx.load(path).graph.input, run["inputs"])}
    for ours, theirs in zip(run_onnxruntime(path, feeds), torch.utils._pytree.tree_leaves(run["results"]), strict=True):
        limit = LIMITS.get(name, 5e-2 if "int8" in name else 1e-4)
        assert np.linalg.norm(ours - theirs.double().numpy()) <= limit * np.linalg.norm(ours)


@pytest.mark.parametrize("name", [name for name in cases_of(1) if not name.startswith("edited")])
def test_a_stored_module_becomes_one_of_today(name):
    model = next(each for each in unpickled(name).modules() if isinstance(each, onnx_mps.OnnxModule))
    assert not any(getattr(each, "onnx_graph_edited", False) or "forward" in vars(each) for each in model.modules())
    if name != "frozen_static_int8":  # it has no Parameter, so nothing shows that it was frozen
        assert (CASES[name].options or {}).get("trainable", True) == model.onnx_source.options.trainable


def test_a_stored_module_gains_blocks_and_keeps_what_the_user_set():
    module, seen = unpickled("partly_frozen"), []
    module.model.model[1].register_forward_hook(lambda block, inputs, output: seen.append(output.shape))
    assert_gives_the_stored_results(module, "partly_frozen")
    assert (seen, module.note) == ([(2, 4, 4, 4)], "mine")
    assert sum(p.requires_grad for p in module.parameters()) == read("partly_frozen", "run")["trained"]


@pytest.mark.parametrize("name", ["vision", "text", "frozen_text", "dynamo_text", "frozen_four_bit", "subgraphs"])
def test_the_state_of_a_migrated_module_fits_a_loaded_one(name):
    module = fresh(name)
    module.load_state_dict(unpickled(name).state_dict())
    assert_gives_the_stored_results(module, name)


@pytest.mark.parametrize("name", ["frozen_text", "frozen_vision", "dynamic_int8"])
def test_a_module_in_torchs_oldest_file_format_opens(name):
    assert_gives_the_stored_results(read(name, "unzipped"), name)


@pytest.mark.parametrize("name", ["vision", "text", "four_bit", "lora", "head"])
def test_an_optimizer_that_was_stored_with_its_module_still_trains_it(name):
    module, optimizer = read(name, "training")
    assert set(optimizer.param_groups[0]["params"]) <= set(module.parameters())


def momentum_sgd(module, lr):
    """With two groups, as for weight decay, and a parameter that is not the module's."""
    weights = {"own.bias": nn.Parameter(torch.zeros(3))} | dict(module.named_parameters())
    groups = [
        [p for key, p in weights.items() if p.requires_grad and key.endswith(".bias") == is_bias]
        for is_bias in (False, True)
    ]
    return torch.optim.SGD([{"params": group} for group in groups], lr=lr, momentum=0.9)


def step(optimizer, gradient_like):
    for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
        weight.grad = gradient_like(weight)
    optimizer.step()


RESUMED = ("speech", "dynamo_speech", "float_genai", "lora_on_genai", "folded_vision", "dynamo_text", "forms")


@pytest.mark.parametrize(("name", "number"), [*((name, 2) for name in RESUMED), ("forms", 3), ("held_twice", 3)])
def test_an_optimizers_state_continues_after_the_modules(name, number):
    torch.manual_seed(0)
    old, module = unpickled(name, number), fresh(name, number)
    step(theirs := momentum_sgd(old, 0.1), torch.randn_like)
    ours, torchs_own = momentum_sgd(module, 1.0), torch.optim.Optimizer.load_state_dict
    module.load_state_dict(dict(old.state_dict()))
    assert torch.optim.Optimizer.load_state_dict is torchs_own
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    ours.load_state_dict(ours.state_dict())  # as accelerate does
    # With gradients of zero, a step moves each weight by its momentum alone.
    for optimizer in (theirs, ours):
        step(optimizer, torch.zeros_like)
    expected = fresh(name, number)
    expected.load_state_dict(old.state_dict())
    torch.testing.assert_close(module.state_dict(), expected.state_dict())
    torch.testing.assert_close(*(each.state[each.param_groups[1]["params"][0]] for each in (ours, theirs)))


@pytest.mark.parametrize("name", ["vision", "text", "head", "folded_vision", "speech"])
def test_an_optimizers_state_of_format_1_continues(name):
    """The optimizer that was pickled with the module has the parameters in their old order."""
    torch.manual_seed(0)
    (old, theirs), module = read(name, "training"), fresh(name)
    theirs.param_groups[0]["momentum"] = 0.9
    ours = torch.optim.SGD(module.parameters())
    module.load_state_dict(read(name, "state"))
    changed = {weight for key, weight in old.named_parameters() if key in ("center", "block.weight")}  # in their kind
    step(theirs, lambda weight: torch.randn_like(weight) * (weight not in changed))
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    step(ours, torch.zeros_like)
    # Ours has taken nine tenths of the step that theirs has, and this takes back the rest.
    theirs.param_groups[0]["lr"] = -0.1 / 9
    step(theirs, torch.zeros_like)
    x = read(name, "run")["inputs"]
    torch.testing.assert_close(module(*x), old(*x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("loads_weights", [True, False])
def test_an_optimizers_state_continues_where_equal_copies_are_now_one(loads_weights):
    old, module = unpickled("held_twice", 3), fresh("held_twice", 3)
    step(theirs := momentum_sgd(old, 0.1), torch.randn_like)
    first, second, _ = (layer.weight for layer in old.modules() if isinstance(layer, nn.Linear))
    second.data.copy_(first)
    ours = momentum_sgd(module, 0.1)
    if loads_weights:
        module.load_state_dict(old.state_dict())
        ours.load_state_dict(theirs.state_dict())
    else:
        load_optimizer_state(module, ours, theirs.state_dict(), 3)
    assert len(list(module.parameters())) == len(list(old.parameters())) - 1
    for key, weight in module.named_parameters():
        torch.testing.assert_close(ours.state[weight], theirs.state[old.get_parameter(key)])


def test_forms_that_trained_apart_part_again_in_a_module_that_has_run(device):
    module = fresh("forms", 3).to(device)
    twin, before = copy.deepcopy(module), module(*read("forms", "run", 3)["inputs"])
    module.load_state_dict(read("forms", "state", 3))
    assert_gives_the_stored_results(module, "forms", 3)
    assert_gives_the_stored_results(pickle.loads(pickle.dumps(module.cpu())), "forms", 3)
    torch.testing.assert_close(twin(*read("forms", "run", 3)["inputs"]), before)


def test_an_edited_graph_stays_edited(path):
    with pytest.raises(onnx_mps.SaveError, match="edited"):
        onnx_mps.save_onnx(unpickled("edited"), path)


def test_a_custom_operator_must_be_registered_first():
    with pytest.raises(onnx_mps.UnsupportedError, match="register it before unpickling"):
        read("custom", "module")


@pytest.mark.parametrize("name", ["vision", "text", "frozen_text", "dynamic_int8"])
@pytest.mark.long
def test_a_state_dict_that_lacks_a_key_is_reported(name):
    for state in (read(name, "state"), fresh(name).state_dict()):
        for key in [key for key in state if not key.endswith(("num_batches_tracked", "relative_position_index"))]:
            lacking = copy.copy(state)
            del lacking[key]
            with pytest.raises(RuntimeError, match="Missing key"):
                fresh(name).load_state_dict(lacking)


def test_an_unknown_key_starts_no_migration(monkeypatch):
    monkeypatch.setattr(states, "key_map", None)
    module = fresh("text")
    assert module.load_state_dict(dict(module.state_dict(), extra=torch.ones(1)), strict=False) == ([], ["extra"])
    state = module.state_dict()
    state["typo"] = state.pop("embed.weight")
    assert module.load_state_dict(state, strict=False) == (["embed.weight"], ["typo"])


def test_new_keys_keep_the_files_values():
    module = fresh("vision")
    before = module.log_std.detach().clone()
    module.load_state_dict(read("vision", "state"))
    assert torch.equal(module.log_std, before)


def test_an_adapter_alone_finds_its_renamed_layers():
    peft, module = pytest.importorskip("peft"), fresh("lora")
    state = read("lora", "state")
    adapter = {key.replace(".default", ""): value for key, value in state.items() if "lora_" in key}
    head = {key: value for key, value in peft.get_peft_model_state_dict(module).items() if "lora_" not in key}
    assert not peft.set_peft_model_state_dict(module, adapter | head).unexpected_keys
    assert cases.layer(module, "block_0").lora_B["default"].weight.any()


def test_an_adapter_of_a_joined_projection_goes_to_its_parts(tmp_path):
    peft = pytest.importorskip("peft")
    unpickled("lora_on_genai", 2).save_pretrained(tmp_path / "old")
    assert "qkv_proj" in peft.PeftConfig.from_pretrained(tmp_path / "old").target_modules
    base = {key.removeprefix("base_model.model.").replace(".base_layer", ""): value
            for key, value in read("lora_on_genai", "state", 2).items() if "lora_" not in key}  # fmt: skip
    upgrade_adapter(onnx_mps.load(archive(2)["lora_on_genai/model.onnx"]), tmp_path / "old", tmp_path / "upgraded")
    assert "qkv_proj" not in peft.PeftConfig.from_pretrained(tmp_path / "upgraded").target_modules
    for source, target in (("old", "new"), ("new", "newer"), ("upgraded", "newest")):
        module = onnx_mps.load(archive(2)["lora_on_genai/model.onnx"])
        module.load_state_dict(base)
        tuned = peft.PeftModel.from_pretrained(module, tmp_path / source)
        assert_gives_the_stored_results(tuned, "lora_on_genai", 2)
        tuned.save_pretrained(tmp_path / target)


@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel, lambda module: nn.ModuleDict({"a": module})])
def test_a_state_dict_is_mapped_inside_a_wrapper(wrap):
    wrapper = wrap(module := fresh("text"))
    prefix = next(iter(wrapper.state_dict())).removesuffix(next(iter(module.state_dict())))
    wrapper.load_state_dict({prefix + key: value for key, value in read("text", "state").items()})
    assert_gives_the_stored_results(module, "text")


def test_copies_that_are_still_equal_stay_one():
    module, state = fresh("dynamo_text"), read("dynamo_text", "state")
    index, table = module.block.relative_position_index, torch.randn(9, 2)
    state["block.relative_position_bias_table"] = table[index].T.reshape(1, 2, 4, 4)
    state["token"][1] = state["token"][0]
    module.load_state_dict(state)
    assert torch.equal(module.block.relative_position_bias_table, table)
    assert torch.equal(module.token, state["token"][:1])
    module, state = fresh("text"), read("text", "state")
    module.load_state_dict(state | {"head.weight": state["embed.weight"].clone()})
    assert module.head.weight is module.embed.weight


def test_the_originals_weight_is_not_taken_for_a_folded_one():
    state = read("text", "state")
    state["block.norm.weight"] -= 1
    with pytest.raises(RuntimeError, match=r"Unexpected key.*block\.norm\.weight"):
        fresh("text").load_state_dict(state)


@pytest.mark.parametrize("added", [0, 1])
def test_a_norms_weight_is_told_from_the_sum_that_had_its_name(added):
    module, state = fresh("dynamo_text"), read("dynamo_text", "state")
    weight = state["block.norm.weight"] - 1
    module.load_state_dict(state | {"block.norm.weight": weight + added})
    torch.testing.assert_close(module.block.norm.weight.data, weight)


def test_a_model_that_was_trained_from_new_weights_is_not_taken_for_the_original():
    module, state = fresh("text"), read("text", "state")
    for tensor in state.values():
        tensor.normal_(0, 0.02, generator=torch.Generator().manual_seed(0))
    module.load_state_dict(state)
    assert torch.equal(module.block.norm.weight_folded, state["block.norm.weight"])
    state._metadata["block.act_fn"] = {"version": 1}
    with pytest.raises(RuntimeError, match="Unexpected key"):
        fresh("text").load_state_dict(state)


def test_the_first_fixture_runs_and_saves(device, path):
    folder, x = STORED / "format-1", np.random.default_rng(0).standard_normal((3, 3, 5, 4), np.float32)
    module = torch.load(folder / "module.pt", map_location=device, weights_only=False)
    onnx_mps.save_onnx(module, path)
    onnx_mps.load(folder / "model.onnx").load_state_dict(module.state_dict())
    for flag in (True, False):
        feeds = {"x": x, "ids": np.array([[0], [8], [-2]]), "flag": np.array(flag)}
        expected = run_onnxruntime(folder / "model.onnx", feeds)
        assert_same(module.run_numpy(feeds), expected)
        assert_same(run_onnxruntime(path, feeds), expected, 0, 0)


def test_a_newer_format_is_refused(monkeypatch):
    stored = pickle.dumps(loaded("text"))
    monkeypatch.setattr(pickling, "FORMAT", pickling.FORMAT - 1)
    with pytest.raises(onnx_mps.OnnxMpsError, match="Upgrade"):
        pickle.loads(stored)


@pytest.mark.parametrize(
    "name",
    [
        *(f"RestoredBatchNorm{rank}d" for rank in (1, 2, 3)),
        *("_Copies", "_start_synchronised", "_allow_absence", "_follow_state", "_fit_biases"),
        *("_listed_keys", "_place_unlisted_keys"),
    ],
)
def test_all_that_pickles_name_of_restored_batch_norms_is_found(name):
    """The archives have only some of these."""
    assert pickle.loads(f"connx_mps.nn.layers.restored\n{name}\n.".encode()).__name__ == name
