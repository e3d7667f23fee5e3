"""Does the same random things to a loaded module and to its original, and compares them after every call.

Results, gradients, buffers and every result kept from earlier are compared. `CacheRun` drives a GroupQueryAttention
cache instead, against attention written out in plain torch.
"""

import contextlib
import copy
import io
import math
import pickle
import random
import tempfile
import threading

import onnx.parser
import onnxruntime
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint

import onnx_mps
from tests.support.devices import ACCELERATOR as DEVICE


class Mismatch(Exception):
    pass


# Models.


class Residual(nn.Module):
    def __init__(self, c, groups):
        super().__init__()
        self.conv1, self.bn1, self.act1 = nn.Conv2d(c, c, 3, padding=1, groups=groups), nn.BatchNorm2d(c), nn.ReLU()
        self.conv2, self.bn2, self.act2 = nn.Conv2d(c, c, 1), nn.BatchNorm2d(c), nn.SiLU()

    def forward(self, x):
        return self.act2(self.bn2(self.conv2(self.act1(self.bn1(self.conv1(x))))) + x)


class Cnn(nn.Module):
    axes = ({0: "b", 2: "h", 3: "w"},)

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.Hardswish(), nn.MaxPool2d(2))
        self.layers = nn.Sequential(Residual(8, 1), Residual(8, 8))
        self.head = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Dropout(0.0), nn.Linear(8, 4))

    def forward(self, x):
        features = self.layers(self.stem(x))
        return self.head(features.mean((2, 3))), features

    @staticmethod
    def inputs(b, n):
        return [torch.randn(b, 3, 2 * n, 6)]


class Layer(nn.Module):
    def __init__(self, d=16):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(d, d) for _ in range(4))
        self.norm1, self.norm2 = nn.LayerNorm(d), nn.LayerNorm(d)
        self.up, self.act, self.down = nn.Linear(d, 2 * d), nn.GELU(), nn.Linear(2 * d, d)

    def forward(self, x, mask):
        b, n, _ = x.shape
        q, k, v = (f(x).view(b, n, 2, 8).transpose(1, 2) for f in (self.q, self.k, self.v))
        weights = (q @ k.transpose(2, 3) / math.sqrt(8) + mask).softmax(-1)
        x = self.norm1(x + self.o((weights @ v).transpose(1, 2).reshape(b, n, 16)))
        return self.norm2(x + self.down(self.act(self.up(x))))


class Encoder(nn.Module):
    axes = ({0: "b", 1: "n"},) * 2

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(20, 16), nn.Embedding(16, 16)
        self.layers = nn.ModuleList([Layer(), Layer()])
        self.head = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Dropout(0.0), nn.Linear(16, 3))

    def forward(self, ids, mask):
        x = self.words(ids) + self.places(torch.arange(ids.shape[1], device=ids.device))
        mask = (1.0 - mask[:, None, None].to(x.dtype)) * -1e4
        for layer in self.layers:
            x = layer(x, mask)
        return self.head(x[:, 0]), x

    @staticmethod
    def inputs(b, n):
        mask = torch.randint(2, (b, n))
        mask[:, 0] = 1
        return [torch.randint(20, (b, n)), mask]


class Decoder(nn.Module):
    """Tables made from sizes: sines and a causal mask."""

    axes = ({0: "b", 1: "n"},)

    def __init__(self):
        super().__init__()
        self.inp = nn.Linear(6, 16)
        self.layers = nn.ModuleList([Layer(), Layer()])
        self.head = nn.Sequential(nn.Linear(16, 16), nn.LeakyReLU(0.1), nn.Dropout(0.0), nn.Linear(16, 5))

    def forward(self, x):
        at = torch.arange(x.shape[1], device=x.device)
        x = self.inp(x) + (at[:, None] * 0.3 * torch.arange(16, device=x.device)).sin().to(x.dtype)
        mask = (at[None] > at[:, None]).to(x.dtype) * -1e4
        for layer in self.layers:
            x = layer(x, mask)
        return self.head(x), x.mean(1)

    @staticmethod
    def inputs(b, n):
        return [torch.randn(b, n, 6)]


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gate, self.up, self.act = nn.LayerNorm(12), nn.Linear(12, 12), nn.Linear(12, 12), nn.Sigmoid()
        self.gain, self.pre = nn.Parameter(torch.randn(12)), nn.ReLU()

    def forward(self, x):
        y = self.norm(x)
        return x + self.up(y) * self.gain * self.act(self.gate(self.pre(y)))


class Mixer(nn.Module):
    """Exported for one sample, with its batch baked in."""

    axes = None

    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.act = nn.Conv1d(2, 12, 3, padding=1), nn.BatchNorm1d(12), nn.ELU()
        self.layers = nn.Sequential(Gated(), Gated())
        self.head = nn.Sequential(nn.Linear(48, 8), nn.ReLU(), nn.Dropout(0.0), nn.Linear(8, 2))

    def forward(self, x):
        y = self.layers(self.act(self.bn(self.conv(x))).transpose(1, 2))
        return self.head(y.reshape(int(x.shape[0]), 48)), y

    @staticmethod
    def inputs(b, n):
        return [torch.randn(b, 2, 4)]


MODELS, _FILES = [Cnn, Encoder, Decoder, Mixer], {}


def exported(kind):
    if kind not in _FILES:
        torch.manual_seed(0)
        model = kind().eval()
        with torch.no_grad():
            for name, x in model.state_dict().items():
                if x.is_floating_point():
                    x.add_(0.1 * (torch.rand_like(x) if "var" in name else torch.randn_like(x)))
        example = kind.inputs(2 if kind.axes else 1, 5)
        names = [f"in{i}" for i in range(len(example))]
        axes = kind.axes and dict(zip(names, kind.axes))
        torch.onnx.export(model, tuple(example), file := io.BytesIO(), dynamo=False, do_constant_folding=False,
                          input_names=names, dynamic_axes=axes, opset_version=17)  # fmt: skip
        _FILES[kind] = model, file.getvalue()
    model, data = _FILES[kind]
    return copy.deepcopy(model), onnx_mps.load(data)


def close(ours, theirs, limit, what):
    if ours.shape != theirs.shape:
        raise Mismatch(f"{what}: shape {tuple(ours.shape)}, expected {tuple(theirs.shape)}")
    a, b = ours.detach().cpu().float(), theirs.detach().cpu().float()
    if a.numel() and b.isfinite().all() and not (error := (a - b).abs().max() / (1 + b.abs().max())) <= limit:
        raise Mismatch(f"{what}: off by {error:.3g} (limit {limit})")


def double_output(module, inputs, output):
    return output * 1.5


def shift_output_in_place(module, inputs, output):
    if not torch.is_grad_enabled():
        output.add_(0.25)


def scale_input(module, inputs):
    return (inputs[0] * 0.5, *inputs[1:]) if inputs[0].is_floating_point() else None


def scale_gradient(gradient):
    return gradient * 0.5


# One run.


class Run:
    def __init__(self, seed, kind):
        self.r, self.kind, self.log = random.Random(seed), kind, []
        self.pair = [model.to(DEVICE) for model in exported(kind)]  # the original, then ours
        torch.manual_seed(seed)
        self.dtype, self.shape, self.mode = torch.float32, (2, 4), "no_grad"
        self.kept, self.hooks, self.tuners, self.pruned = [], [], None, False

    def note(self, text):
        self.log[-1] += f" {text}"

    def paths(self, *kinds):
        ours = dict(self.pair[1].named_modules())
        inside_lora = ("lora_", "base_layer", "parametrizations")
        return [p for p, m in self.pair[0].named_modules() if p and p in ours and isinstance(m, kinds)
                and not any(word in p for word in inside_lora)]  # fmt: skip

    def both(self, path):
        return [model.get_submodule(path) for model in self.pair]

    def weights(self):
        theirs, ours = (dict(model.named_parameters()) for model in self.pair)
        return [(name, theirs[name], ours[name]) for name in theirs]

    def put(self, path, make):
        parent, _, name = path.rpartition(".")
        seed = self.r.getrandbits(30)
        for model in self.pair:
            torch.manual_seed(seed)
            new = make(model.get_submodule(path)).to(DEVICE, self.dtype).train(model.training)
            setattr(model.get_submodule(parent), name, new)

    def call(self, mode=None, autocast=False, wrap=None, layout=None):
        mode, r = mode or self.mode, self.r
        given = [x.to(DEVICE, self.dtype if x.is_floating_point() else x.dtype) for x in self.kind.inputs(*self.shape)]
        limit = 2e-4 if self.dtype is torch.float32 and not autocast else 0.15
        seed, results, fed = r.getrandbits(30), [], []
        for model in self.pair:
            inputs = [x.clone() for x in given]
            if layout == "transposed":
                inputs = [x.transpose(0, -1).contiguous().transpose(0, -1) for x in inputs]
            elif layout == "offset":
                inputs = [torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape) for x in inputs]
            torch.manual_seed(seed)
            context = {"no_grad": torch.no_grad, "inference": torch.inference_mode, "grad": torch.enable_grad}[mode]
            with context(), torch.autocast(DEVICE, torch.float16) if autocast else contextlib.nullcontext():
                outputs = wrap(model, inputs) if wrap else model(*inputs)
            if mode == "grad" and outputs[0].requires_grad:
                model.zero_grad()
                sum(y.float().sin().mean() for y in outputs).backward()
            results.append(outputs)
            fed.append(inputs)
        for index, (theirs, ours) in enumerate(zip(*results)):
            close(ours, theirs, limit, f"output {index}")
            if ours.requires_grad != theirs.requires_grad:
                raise Mismatch(f"output {index}: requires_grad is {ours.requires_grad}")
        for x, y in zip(*fed):
            close(y, x, 0, "input after the call")
        if mode == "grad" and limit < 0.1:
            for name, theirs, ours in self.weights():
                if (theirs.grad is None) != (ours.grad is None):
                    raise Mismatch(f"gradient of {name}: only one side has it")
                if theirs.grad is not None:
                    close(ours.grad, theirs.grad, 5e-3, f"gradient of {name}")
        if self.pair[0].training:
            ours = dict(self.pair[1].named_buffers())
            for name, theirs in self.pair[0].named_buffers():
                close(ours[name], theirs, limit, name)
                if limit > 0.1:
                    ours[name].data.copy_(theirs)
        for y, was in self.kept:
            close(y, was, 0, "a result kept from an earlier call")
        with torch.inference_mode(mode == "inference"), torch.no_grad():
            for y in results[1]:
                if r.random() < 0.2:
                    y.mul_(-3)
                if r.random() < 0.3:
                    self.kept = [*self.kept[-3:], (y.detach(), y.detach().cpu().clone())]
            for x in fed[1]:
                x.zero_()

    # Each do_ method is one action. Calls follow it.
    def do_shape(self):
        self.shape = self.r.choice([1, 2, 3]), self.r.choice([2, 4, 5])
        self.note(self.shape)

    def do_mode(self):
        self.mode = self.r.choice(["no_grad", "inference", "grad"])
        self.note(self.mode)

    def do_layout(self):
        layout = self.r.choice(["transposed", "offset"])
        self.call(layout=layout)

    def do_train(self):
        path, flag = self.r.choice(["", "", *self.paths(nn.BatchNorm1d, nn.BatchNorm2d)]), self.r.random() < 0.5
        self.note((path, flag))
        for module in self.both(path):
            module.train(flag)

    def do_step(self):
        if self.dtype is not torch.float32:
            return
        self.call("grad")
        name, how = self.r.choice(["SGD", "AdamW"]), self.r.choice([{}, {"foreach": True}, {"fused": True}])
        self.note((name, how))
        for _, theirs, ours in self.weights():  # so that rounding does not add up
            if theirs.grad is not None:
                ours.grad.copy_(theirs.grad)
        for model in self.pair:
            if trained := [p for p in model.parameters() if p.grad is not None]:
                getattr(torch.optim, name)(trained, lr=0.02, **how).step()

    def do_edit_weight(self):
        name, *weights = self.r.choice(self.weights())
        how = self.r.choice(
            ["data.copy_", "data=", "data=T", "data.mul_", "no_grad", "detach", "set_", "new", "freeze"]
        )
        self.note((name, how))
        new = (torch.randn(weights[0].shape) * 0.3).to(DEVICE, weights[0].dtype)
        for model, p in zip(self.pair, weights):
            with torch.no_grad():
                if how == "data.copy_":
                    p.data.copy_(new)
                elif how == "data=":
                    p.data = new.clone()
                elif how == "data=T":
                    p.data = new.transpose(0, -1).contiguous().transpose(0, -1).clone()
                elif how == "data.mul_":
                    p.data.mul_(0.5)
                elif how == "no_grad":
                    p.add_(new)
                elif how == "detach":
                    p.detach().neg_()
                elif how == "set_":
                    p.set_(new.clone())
                elif how == "freeze":
                    p.requires_grad_(not p.requires_grad)
                    p.grad = None
                elif not self.tuners:
                    owner, _, key = name.rpartition(".")
                    setattr(model.get_submodule(owner), key, nn.Parameter(new.clone()))

    def do_edit_statistics(self):
        for path in self.paths(nn.BatchNorm1d, nn.BatchNorm2d)[:1]:
            how = self.r.choice(["data", "assign", "reset", "momentum", "untracked"])
            self.note((path, how))
            for layer in self.both(path):
                if how == "data":
                    layer.running_mean.data.add_(0.3)
                elif how == "assign":
                    layer.running_var = layer.running_var * 2
                elif how == "reset":
                    layer.reset_running_stats()
                elif how == "momentum":
                    layer.momentum = None if layer.momentum else 0.3
                else:
                    layer.track_running_stats = not layer.track_running_stats

    def do_state_dict(self):
        assign = self.r.random() < 0.5
        self.note(f"assign={assign}")
        state = {k: v * 0.9 if v.is_floating_point() else v for k, v in self.pair[0].state_dict().items()}
        for model in self.pair:
            model.load_state_dict({k: v.clone() for k, v in state.items()}, assign=assign)

    def do_hook(self):
        path = self.r.choice(
            self.paths(nn.Linear, nn.Conv2d, nn.LayerNorm, nn.BatchNorm2d, nn.GELU, Layer, Gated, Residual)
        )
        hook = self.r.choice([double_output, shift_output_in_place, scale_input])
        self.note((path, hook.__name__))
        for module in self.both(path):
            register = module.register_forward_pre_hook if hook is scale_input else module.register_forward_hook
            self.hooks.append(register(hook))
        self.call()
        if self.r.random() < 0.8:
            self.do_unhook()

    def do_unhook(self):
        while self.hooks:
            self.hooks.pop().remove()

    def do_gradient_hook(self):
        _, *weights = self.r.choice(self.weights())
        handles = [p.register_hook(scale_gradient) for p in weights if p.requires_grad]
        self.call("grad")
        for handle in handles:
            handle.remove()

    def activation(self):
        kinds = (
            nn.ReLU,
            nn.SiLU,
            nn.GELU,
            nn.Tanh,
            nn.Hardswish,
            nn.LeakyReLU,
            nn.Sigmoid,
            nn.ELU,
            nn.PReLU,
            nn.Softplus,
        )
        return self.r.choice(self.paths(*kinds) or ["head.1"])

    def do_activation(self):
        new = self.r.choice(
            [nn.GELU("tanh"), nn.ReLU(), nn.LeakyReLU(0.3), nn.PReLU(), nn.Softplus(2), nn.SiLU(), nn.Tanh()]
        )
        self.note((path := self.activation(), new))
        self.put(path, lambda _: copy.deepcopy(new))

    def do_dropout(self, inplace=False):
        self.note(p := self.r.choice([0.0, 0.3, 0.5]))
        self.put("head.1", lambda _: nn.Identity())  # autograd allows in-place work on a Linear's result
        self.put("head.2", lambda _: nn.Dropout(p, inplace=inplace))

    def do_dropout_in_place(self):
        self.do_dropout(True)
        for model in self.pair:
            model.train()

    def do_activations_in_place(self):
        """Only for calls without gradients, where the original allows it everywhere."""
        layers = [layer for path in self.paths(nn.ReLU, nn.SiLU, nn.ELU, nn.Hardswish) for layer in self.both(path)]
        for flag in (True, False):
            for layer in layers:
                layer.inplace = flag
            self.call(self.r.choice(["no_grad", "inference"]))

    def do_linear(self):
        if not self.tuners:
            bias = self.r.random() < 0.5
            self.note(path := self.r.choice(self.paths(nn.Linear)))
            self.put(path, lambda old: nn.Linear(old.in_features, old.out_features, bias=bias))

    def do_setting(self):
        path = self.r.choice(
            self.paths(nn.LayerNorm, nn.BatchNorm1d, nn.BatchNorm2d, nn.LeakyReLU, nn.ELU, nn.GELU, nn.Conv2d)
        )
        value = self.r.choice([0.05, 0.5])
        self.note((path, value))
        for layer in self.both(path):
            for key, new in dict(
                eps=value, negative_slope=value, alpha=value, approximate="tanh", padding_mode="replicate"
            ).items():
                if hasattr(layer, key):
                    setattr(layer, key, new)

    def do_reorder(self):
        self.note(how := self.r.choice(["swap", "copy", "drop", "share"]))
        if self.tuners or self.pruned:
            return
        self.do_unhook()
        for model in self.pair:
            layers = model.layers
            if how == "swap":
                layers[0], layers[-1] = layers[-1], layers[0]
            elif how == "copy" and len(layers) < 4:
                layers.append(copy.deepcopy(layers[0]))
            elif how == "drop" and len(layers) > 1:
                del layers[0]
            elif how == "share" and len(layers) < 4:
                layers.append(layers[0])

    def do_lora(self):
        import peft

        if not self.tuners:
            layers = {p: self.both(p)[0] for p in self.paths(nn.Linear, nn.Conv2d)}
            targets = [
                p
                for p, layer in layers.items()
                if type(layer) in (nn.Linear, nn.Conv2d)
                and getattr(layer, "groups", 1) == 1
                and not layer._forward_pre_hooks
            ]
            if (
                len(list(self.pair[0].modules())) != len(list(self.pair[0].named_modules(remove_duplicate=False)))
                or not targets
            ):
                return
            self.do_unhook()
            self.note(targets := self.r.sample(targets, min(5, len(targets))))
            settings = self.r.choice([{}, {"lora_dropout": 0.3}, {"use_dora": True}, {"use_rslora": True}])
            config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, **settings)
            self.tuners = [peft.get_peft_model(model, copy.deepcopy(config)) for model in self.pair]
            for name, theirs, ours in self.weights():
                if "lora_" in name:
                    theirs.data, ours.data = theirs.data.to(self.dtype), theirs.data.to(self.dtype).clone()
            for model in self.pair:
                model.train(model.training)
            self.call()
        self.note(how := self.r.choice(["disable", "merge", "train", "unload"]))
        if how == "disable":
            with self.tuners[0].disable_adapter(), self.tuners[1].disable_adapter():
                self.call()
        elif how == "train":
            self.call("grad")
        elif how == "merge":
            [each.merge_adapter() for each in self.tuners]
            self.call()
            [each.unmerge_adapter() for each in self.tuners]
        else:
            self.do_unhook()
            [each.merge_and_unload().requires_grad_() for each in self.tuners]
            self.tuners = None

    def do_prune(self):
        if self.tuners:
            return
        self.note((path := self.r.choice(self.paths(nn.Linear)), how := self.r.choice(["prune", "parametrize"])))
        for layer in self.both(path):
            prune.l1_unstructured(layer, "weight", 0.5) if how == "prune" else parametrize.register_parametrization(
                layer, "weight", nn.Tanh()
            )
        self.call("no_grad")
        for layer in self.both(path):
            prune.remove(layer, "weight") if how == "prune" else parametrize.remove_parametrizations(layer, "weight")

    def do_dtype(self):
        self.dtype = self.r.choice([torch.float16, torch.float32, torch.float32])
        self.note(self.dtype)
        for model in self.pair:
            model.to(self.dtype)

    def do_move(self):
        for model in self.pair:
            model.cpu().to(DEVICE)

    def do_autocast(self):
        if self.dtype is torch.float32 and DEVICE == "mps":
            self.call(autocast=True)

    def do_copy(self):
        if not self.tuners:
            self.do_unhook()
            self.note(how := self.r.choice(["deepcopy", "pickle"]))
            old = self.pair[1]
            if how == "deepcopy":
                self.pair = [copy.deepcopy(model) for model in self.pair]
            else:
                self.pair = [pickle.loads(pickle.dumps(model.cpu())).to(DEVICE) for model in self.pair]
            for p in old.parameters():
                p.data.zero_()

    def do_functional_call(self):
        def call(model, inputs):
            return torch.func.functional_call(model, {k: v * 0.5 for k, v in model.named_parameters()}, tuple(inputs))

        if len(list(self.pair[0].modules())) == len(list(self.pair[0].named_modules(remove_duplicate=False))):
            self.call(wrap=call)

    def do_checkpoint(self):
        self.call("grad", wrap=lambda model, inputs: checkpoint(model, *inputs, use_reentrant=False))

    def do_other_backward(self):
        """A backward pass that runs twice, is differentiated again, has its tensors packed, or follows an edit."""
        if self.dtype is not torch.float32 or not any(p.requires_grad for p in self.pair[0].parameters()):
            return
        self.note(how := self.r.choice(["twice", "second derivative", "packed", "edited", "one result"]))
        inputs, seed, found = [x.to(DEVICE) for x in self.kind.inputs(*self.shape)], self.r.getrandbits(30), []
        for model, trained in zip(self.pair, zip(*(weights for _, *weights in self.weights()))):
            torch.manual_seed(seed)
            packing = torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone)
            with packing if how == "packed" else contextlib.nullcontext():
                outputs = model(*inputs)
            first = outputs[0].mul_(2) if how == "edited" else outputs[0]
            loss = outputs[1].sin().mean() + (0 if how == "one result" else first.sin().mean())
            trained = [p for p in trained if p.requires_grad]
            if loss.requires_grad:
                options = {"allow_unused": True, "materialize_grads": True}
                if how == "twice":
                    torch.autograd.grad(loss, trained, retain_graph=True, **options)
                elif how == "second derivative" and self.kind is Mixer:  # torch's attention has none on mps
                    gradients = torch.autograd.grad(loss, trained, create_graph=True, **options)
                    loss = loss + sum(x.square().sum() for x in gradients)
                found.append(torch.autograd.grad(loss, trained, **options))
        for theirs, ours in zip(*found, strict=True):
            close(ours, theirs, 5e-3, "gradient")

    def do_save(self):
        """The file must give the original's results in eval mode, or be refused."""
        if self.dtype is not torch.float32 or self.tuners:
            return
        self.do_unhook()
        inputs = self.kind.inputs(self.shape[0] if self.kind.axes else 1, self.shape[1])
        with tempfile.TemporaryDirectory() as folder:
            try:
                path = onnx_mps.save_onnx(self.pair[1], f"{folder}/m.onnx", example_inputs=tuple(inputs))
            except onnx_mps.SaveError as error:
                return self.note(f"refused: {str(error)[:80]}")
            found = onnxruntime.InferenceSession(path).run(None, {f"in{i}": x.numpy() for i, x in enumerate(inputs)})
        with torch.no_grad():
            for ours, theirs in zip(found, copy.deepcopy(self.pair[0]).eval()(*[x.to(DEVICE) for x in inputs])):
                close(torch.from_numpy(ours), theirs, 2e-4, "the saved file's result")

    def do_failed_call(self):
        with contextlib.suppress(onnx_mps.OnnxMpsError):
            self.pair[1](*[x[0] for x in self.kind.inputs(2, 3)])

    def do_threads(self):
        if any(module.training for module in self.pair[0].modules()) or self.dtype is not torch.float32:
            return
        jobs = [[x.to(DEVICE) for x in self.kind.inputs(*self.r.choice([self.shape, (1, 3)]))] for _ in range(12)]
        found = {}

        def work(start):
            with torch.no_grad():
                for i in range(start, 12, 3):
                    found[i] = self.pair[1](*jobs[i])

        threads = [threading.Thread(target=work, args=(i,)) for i in range(3)]
        [t.start() for t in threads], [t.join() for t in threads]
        with torch.no_grad():
            for i, job in enumerate(jobs):
                close(found[i][0], self.pair[0](*job)[0], 2e-4, "result in a thread")

    def go(self, steps):
        actions = [name[3:] for name in dir(self) if name.startswith("do_")]
        actions += ["shape", "mode", "mode", "edit_weight", "step", "train", "save", "lora"]
        for _ in range(steps):
            self.log.append(action := self.r.choice(actions))
            getattr(self, f"do_{action}")()
            self.call()


# Key/value caches.

GQA = """
<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
g (float[B,S,16] q, float[B,S,8] k, float[B,S,8] v, float[B,1,P,8] pk, float[B,1,P,8] pv, int32[B] lens, int32 total)
  => (float[B,S,16] y, float[B,1,T,8] nk, float[B,1,T,8] nv) {
  y, nk, nv = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(q, k, v, pk, pv, lens, total)
}"""


class CacheRun:
    """Several live caches, each with a plain copy on the CPU. They are continued, branched, cut, edited and dropped."""

    def __init__(self, seed):
        self.r, self.log = random.Random(seed), []
        self.model = onnx_mps.load(onnx.parser.parse_model(GQA), trainable=self.r.random() < 0.5).to(DEVICE)
        self.mode = self.r.choice([torch.no_grad, torch.inference_mode])
        torch.manual_seed(seed)
        rows = self.r.choice([1, 5, 120])
        start = [torch.randn(2, 1, rows, 8) for _ in "kv"]
        self.live = [[[x.to(DEVICE, copy=True) for x in start], start]]

    def step(self, entry):
        (pk, pv), (rk, rv) = entry
        b, n = rk.shape[0], rk.shape[2]
        q, k, v = torch.randn(b, 1, 16), torch.randn(b, 1, 8), torch.randn(b, 1, 8)
        y, *ours = self.model(
            q, k, v, pk, pv, torch.full((b,), n, dtype=torch.int32), torch.tensor(n + 1, dtype=torch.int32)
        )
        rk, rv = torch.cat([rk, k[:, None]], 2), torch.cat([rv, v[:, None]], 2)
        expected = (q.view(b, 2, 1, 8) @ rk.transpose(2, 3) / math.sqrt(8)).softmax(-1) @ rv
        close(y, expected.reshape(b, 1, 16), 1e-4, "attention")
        return [ours, [rk, rv]]

    def go(self, steps):
        actions = ["next"] * 6 + [
            "branch",
            "drop",
            "cut",
            "edit",
            "edit_data",
            "reorder",
            "reorder_data",
            "cut_data",
            "detach",
            "copy",
        ]
        for _ in range(6 * steps):
            self.log.append(action := self.r.choice(actions))
            with self.mode():
                self.act(action, self.r.randrange(len(self.live)))
                for ours, theirs in self.live:
                    for x, y in zip(ours, theirs):
                        close(x, y, 0, "a live cache")
                ours = x = None

    def act(self, action, i):
        live, n = self.live, self.live[i][1][0].shape[2]
        if action == "next":
            for _ in range(self.r.choice([1, 3])):
                live[i] = self.step(live[i])
        elif action == "branch" and len(live) < 3:
            live.append(self.step(live[i]))
        elif action == "drop" and len(live) > 1:
            del live[i]
        elif action == "cut" and n > 2:
            live[i] = [[x[:, :, : n - 2] for x in side] for side in live[i]]
        elif action in ("edit", "edit_data"):
            row, which = self.r.randrange(n), self.r.randrange(2)
            for side in live[i]:
                (side[which].data if action == "edit_data" else side[which])[:, :, row] = 0.5
        elif action == "reorder":
            live[i] = [[x.flip(0) for x in side] for side in live[i]]
        elif action in ("reorder_data", "cut_data") and n > 2 and self.mode is torch.no_grad:
            for x in (*live[i][0], *live[i][1]):
                x.data = x.data.flip(0) if action == "reorder_data" else x.data[:, :, : n - 1]
        elif action == "detach":
            live[i][0] = [x.detach() for x in live[i][0]]
        elif action == "copy" and len(live) < 3:
            live.append(copy.deepcopy(live[i]))
