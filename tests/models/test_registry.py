import copy

import pytest
import timm
import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torchvision.models import GoogLeNet, GoogLeNet_Weights

from leafgrid.config import ModelConfig
from leafgrid.errors import UserError
from leafgrid.models.attention import ATTENTION
from leafgrid.models.densenet import STEMS, ImagePool
from leafgrid.models.registry import MODELS, build_model, input_stats, model_cost, model_task, uses_blend
from leafgrid.models.slots import Slot

SMALL = {"blocks": (1, 1, 1, 1), "growth": 8}


def build(classes=3, size=64, download=False, **keys):
    torch.manual_seed(0)
    return build_model(ModelConfig(**keys), classes, size, download=download)


def outline(**keys):
    with torch.device("meta"):
        return build(**keys)


def images(batch, size):
    return torch.randn(batch, 3, size, size).contiguous(memory_format=torch.channels_last)


def filled(model):
    slots = [slot for slot in model.modules() if isinstance(slot, Slot)]
    return [slot.name for slot in slots if not isinstance(slot.block, torch.nn.Identity)]


class Ownership(TorchFunctionMode):
    """Collects the parameters that are used anywhere but directly inside their own module's forward."""

    def __init__(self, model):
        super().__init__()
        self.owners = {p: (module, name) for name, module in model.named_modules() for p in module.parameters(False)}
        self.running, self.strays = [], set()
        for module in model.modules():
            module.register_forward_pre_hook(lambda module, _: self.running.append(module))
            module.register_forward_hook(lambda module, *_: self.running.remove(module))

    def __torch_function__(self, function, types, args=(), kwargs=None):
        for argument in tree_leaves((args, kwargs)):
            if isinstance(argument, torch.nn.Parameter) and self.owners[argument][0] not in self.running[-1:]:
                self.strays.add(self.owners[argument][1])
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "keys",
    [
        *({"attention": name, **SMALL} for name in ATTENTION),
        *({"name": name, "attention": "eca"} for name in ("googlenet", "mga-yolo", "btc-yolov5", "ssd")),
        {"name": "resnet10t", "attention": "ema", "pretrained": True},
        {"name": "yolov5n", "attention": "cbam", "transformer": True},
    ],
    ids=lambda keys: f"{keys.get('name', 'densenet22')}-{keys['attention']}",
)
def test_parameters_are_contiguous_used_only_by_their_own_module_and_given_gradients(keys):
    model = build(**keys)
    with torch.autocast("cpu", torch.bfloat16), Ownership(model) as ownership:
        outputs = model(images(1, 64))
    sum(output.float().square().mean() for output in tree_leaves(outputs)).backward()
    assert not ownership.strays
    for name, parameter in model.named_parameters():
        assert parameter.is_contiguous() and parameter.grad.isfinite().all(), name


@pytest.mark.parametrize("name", MODELS)
def test_every_model_is_built_and_costed_without_memory(name):
    model = outline(name=name, attention="se")
    assert model_cost(model, 64).flops > 0
    assert filled(model) and all(parameter.is_meta for parameter in model.parameters())
    assert all(len(stat) == 3 for stat in input_stats(model))


def test_cost_is_the_known_one_and_leaves_the_model_alone():
    cost = model_cost(outline(name="resnet50", classes=1000), 224)
    assert (cost.parameters, round(cost.flops / 2e9, 2)) == (25_557_032, 4.09)
    model = build(**SMALL)
    before = copy.deepcopy(model.state_dict())
    model_cost(model, 64)
    torch.testing.assert_close(model.state_dict(), before)
    assert all(module.training for module in model.modules())


def test_densenet22_has_22_bottlenecks_and_under_half_of_densenet121s_arithmetic():
    model = outline(classes=9)
    assert sum(type(module).__name__ == "Bottleneck" for module in model.modules()) == 22
    assert round(model_cost(model, 224).parameters / 1e6, 2) == 1.56
    assert 0.4 < model_cost(model, 224).flops / model_cost(outline(name="densenet121"), 224).flops < 0.5


@pytest.mark.parametrize(("batch", "size"), [(1, 32), (2, 45), (4, 224)])
@pytest.mark.parametrize("stem", STEMS)
def test_every_stem_trains_at_any_size_even_on_one_image(stem, batch, size):
    model = build(stem=stem, attention="triplet", size=size, **SMALL)
    with torch.autocast("cpu", torch.bfloat16):
        assert model.stem(images(batch, size)).shape == (batch, 64, -(-size // 4), -(-size // 4))
        logits = model(images(batch, size))
    logits.float().square().sum().backward()
    assert logits.shape == (batch, 3)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("size", [32, 33])
def test_the_stems_pool_is_a_max_pool(size):
    x = images(2, size)
    assert torch.equal(ImagePool()(x), F.max_pool2d(x, 3, 2, 1))


@pytest.mark.parametrize(
    ("keys", "variant"), [(SMALL, {}), ({"name": "resnet10t"}, {}), ({"name": "yolov5n"}, {"transformer": True})]
)
def test_one_seed_gives_the_same_backbone_under_any_attention(keys, variant):
    plain, attended = build(**keys).state_dict(), build(attention="cbam", **keys, **variant).state_dict()
    shared = [name for name in plain if name in attended]
    assert len(shared) == len(plain) - (12 if variant else 0)  # the transformer replaces two Convs
    assert all(torch.equal(plain[name], attended[name]) for name in shared)


def test_attention_goes_where_the_config_says_with_its_arguments():
    assert filled(outline(attention="se")) == ["stage1", "stage2", "stage3", "stage4"]
    assert filled(outline(name="yolov5s", attention="se")) == ["spp"]
    assert filled(outline(name="yolov5s", attention="se", attention_at="stage2,neck")) == ["stage2", *["neck"] * 3]
    assert outline(attention="ema").features.attention1.block.groups == 8
    assert outline(attention="ema", attention_args={"groups": 4.0}).features.attention1.block.groups == 4
    assert not filled(outline(name="resnet18", stem="inception", attention_args={"groups": 4}))


@pytest.mark.parametrize("name", ["resnet10t", "test_efficientnet", "test_convnext"])
def test_a_pretrained_network_keeps_its_tensors_and_function_and_a_copy_has_its_own_attention(name):
    plain = build(name=name, pretrained=True).eval()
    model = build(name=name, pretrained=True, attention="ema").eval()
    assert not model.load_state_dict(plain.state_dict(), strict=False).unexpected_keys
    twin, x = copy.deepcopy(model), images(2, 64)
    for slot in twin.attention_slots.values():
        torch.nn.init.ones_(slot.block.share)
    assert torch.equal(model(x), plain(x))
    assert not torch.equal(twin(x), plain(x))
    assert uses_blend(ModelConfig(name=name, pretrained=True, attention="ema"))
    assert not uses_blend(ModelConfig(name=name, attention="ema"))


def test_pretrained_googlenet_takes_every_tensor_but_the_heads(monkeypatch):
    published = GoogLeNet(init_weights=False).state_dict()
    monkeypatch.setattr(GoogLeNet_Weights, "get_state_dict", lambda *_, **__: published)
    loaded = build(name="googlenet", pretrained=True, download=True).state_dict()
    assert all(torch.equal(tensor, published[name]) for name, tensor in loaded.items() if not name.startswith("fc."))


def test_timm_models_bring_their_own_input_statistics_and_size():
    model = outline(name="vit_tiny_patch16_224", size=64)
    assert input_stats(model) == ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
    assert model_task("resnet18.a1_in1k") == "classify" and model_task("ssd") == "detect"


def test_weights_that_cannot_be_fetched_are_an_error_with_the_ways_out(monkeypatch):
    def offline(*args, **kwargs):
        raise OSError("No route.")

    monkeypatch.setattr(timm, "create_model", offline)
    with pytest.raises(UserError, match=r"No route.*model\.weights=PATH.*model\.pretrained=false"):
        build(name="resnet18", pretrained=True, download=True)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"name": "densnet22"}, "model.name 'densnet22'. Did you mean 'densenet22'"),
        ({"name": "resnet18.a1_in1"}, "Did you mean 'resnet18.a1_in1k'"),
        ({"stem": "incept"}, "model.stem 'incept'. Did you mean 'inception'"),
        ({"attention": "cbma"}, "model.attention 'cbma'. Did you mean 'cbam'"),
        ({"attention": "se", "attention_at": "neck"}, "model.attention_at.*stage1, stage2, stage3, stage4"),
        ({"attention": "se", "attention_at": ()}, "model.attention_at is empty"),
        ({"attention": "ema", "attention_args": {"group": 4}}, "model.attention_args.group .* takes groups"),
        ({"attention": "ema", "attention_args": {"groups": 0}}, "model.attention_args.groups=0"),
        ({"attention": "cbam", "attention_args": {"kernel": 4}}, "model.attention_args.kernel=4.*odd"),
        ({"name": "vit_tiny_patch16_224", "attention": "se"}, "needs a CNN"),
        ({"name": "swin_tiny_patch4_window7_224", "attention": "se", "size": 224}, "needs a CNN"),
        ({"name": "inception_v3", "size": 32}, "data.size=32"),
        ({"name": "resnet50", "transformer": True}, "model.transformer=false"),
        ({"pretrained": True}, "model.pretrained=false"),
        ({"name": "resnet200", "pretrained": True}, "model.pretrained=false"),
        ({"name": "yolov5s", "size": 250}, "data.size=250.*224 or 256"),
        ({"name": "mga-yolo", "size": 32}, "data.size=32.*Use 64"),
    ],
)
def test_a_mistake_is_refused_by_its_key_with_the_mend(keys, message):
    with pytest.raises(UserError, match=message):
        outline(**keys)
