"""Real packages' models, accelerated: on the CPU with tiny images, and on Hopper as a user would run them."""

import copy
import functools
import statistics

import pytest
import torch
from models import (
    Perceptual,
    UNet,
    Upscaler,
    accelerated,
    assert_same,
    check,
    heard,
    images,
    lpips_vgg,
    outputs_and_gradients,
    package,
    with_statistics,
)
from oracle import LAYOUTS, following, placed
from stock import DRAWS, at_nominal, errors_beside_pytorchs, joined, relative_error

from vggkernels import _torch, runtime
from vggkernels.compiler import policy
from vggkernels.compiler.layer_step import LayerStep
from vggkernels.planner.plans import DirectPlan

PRETRAINED = "resnet18.a1_in1k"


def torchvision_model(name):
    return with_statistics(package("torchvision").models.get_model(name)).eval()


def perceptual_vgg16():
    vgg = package("torchvision").models.vgg
    trunk = vgg.make_layers(vgg.cfgs["D"])
    for layer in trunk.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    return Perceptual(trunk, (4, 9, 16, 23, 30))


def count(steps, part):
    return sum(part in step.parts for step in steps)


@pytest.mark.parametrize(
    ("name", "layers", "fused"),
    [
        ("vgg16", 16, {"ReLU": 15, "2×2 max-pool": 5}),
        ("vgg19_bn", 19, {"ReLU": 18, "BatchNorm": 16, "2×2 max-pool": 5}),
        ("resnet50", 54, {"ReLU": 49, "BatchNorm": 53, "residual": 16}),
    ],
)
def test_torchvision(name, layers, fused):
    model, x = torchvision_model(name), torch.rand(1, 3, 32, 32)
    with torch.no_grad():
        want = model(x)
        with policy.taking_everything(), heard() as (steps, left):
            got = accelerated(model)(x)
    assert (sum(isinstance(step, LayerStep) for step in steps), left) == (layers, [])
    assert {part: count(steps, part) for part in fused} == fused
    assert (got - want).norm() < 1e-5 * want.norm()


def test_lpips():
    """The last feature maps have one pixel, which is not worth the distance kernel."""
    steps = check(lpips_vgg().double(), images(1, 3, 16, 16, grad=True), images(1, 3, 16, 16))
    assert (count(steps, "ReLU"), count(steps, "2×2 max-pool"), count(steps, "LPIPS distance")) == (26, 8, 4)


def test_torchmetrics_lpips(monkeypatch):
    package("torchvision")
    functional = package("torchmetrics.functional.image.lpips")
    module = package("torchmetrics.image.lpip")
    monkeypatch.setattr(module, "_NoTrainLpips", functools.partial(functional._NoTrainLpips, pnet_rand=True))
    metric = module.LearnedPerceptualImagePatchSimilarity(net_type="vgg").set_dtype(torch.float64)
    fast, inputs = accelerated(metric), (images(1, 3, 16, 16, grad=True), images(1, 3, 16, 16))
    steps = check(metric, *inputs, fast=fast)
    # Its forward pass defines a class. Where Dynamo cannot follow that, each slice of VGG is a graph of its own.
    across_slices = (8, 4) if _torch.traces_classes() else (0, 0)
    assert (count(steps, "ReLU"), count(steps, "2×2 max-pool"), count(steps, "LPIPS distance")) == (26, *across_slices)
    assert_same(fast.compute(), metric.compute())


def test_diffusers_autoencoder_and_unet(device):
    diffusers = pytest.importorskip("diffusers")
    small = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    vae = diffusers.AutoencoderKL(**small, **blocks)
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    x, times = images(2, 3, 8, 8, device=device), torch.tensor([3, 500], device=device)
    for model, inputs in ((vae, [x]), (diffusers.UNet2DModel(**small, **blocks), [x, times])):
        if device == "cpu":  # its GroupNorm keeps the channels_last that attention leaves, but a fake tensor's does not
            model.register_forward_hook(lambda _, __, output: output.sample.contiguous())
        steps = check(model.to(device).double().eval().requires_grad_(False), *inputs)
        assert count(steps, "GroupNorm") == sum(isinstance(each, torch.nn.GroupNorm) for each in model.modules())


def test_a_pretrained_network_names_the_same_five_classes(device):
    package("torchvision")
    timm = pytest.importorskip("timm")
    hub = pytest.importorskip("huggingface_hub")
    try:
        weights = hub.hf_hub_download(f"timm/{PRETRAINED}", "model.safetensors")
    except hub.errors.LocalEntryNotFoundError as error:
        pytest.skip(f"needs timm/{PRETRAINED} from the Hugging Face hub: {error}")
    model = timm.create_model(PRETRAINED, checkpoint_path=weights).to(device).eval()
    x = torch.nn.functional.interpolate(torch.randn(2, 3, 8, 8, device=device), scale_factor=8, mode="bicubic")
    with torch.no_grad(), following("fp32"), policy.taking_everything(), heard() as (steps, _):
        got, want = (module(x).topk(5).indices for module in (accelerated(model), model))
    assert count(steps, "BatchNorm") == 20
    assert torch.equal(got, want)


NETWORKS = {
    "perceptual": (perceptual_vgg16, 2),
    "lpips": (lpips_vgg, 2),
    "resnet18": (lambda: torchvision_model("resnet18"), 1),
    "unet": (lambda: with_statistics(UNet(32)).eval(), 1),
    "upscaler": (lambda: Upscaler(64), 1),
}
FORMATS = [("tf32", "nchw"), ("fp32", "nchw"), ("bf16", "nhwc")]
OUTPUT_FLOOR, GRADIENT_FLOOR = 1e-6, 2e-3  # full fp32's rounding, and one flipped ReLU among 250,000


def pytorchs_feature_error(model, inputs, precision):
    """The mean of its errors in the convolutions' outputs."""

    def features(module, images):
        found = []
        for layer in module.modules():
            if isinstance(layer, torch.nn.Conv2d):
                layer.register_forward_hook(lambda _, __, output: found.append(output))
        with torch.no_grad():
            module(*images)
        return found

    exact = features(copy.deepcopy(model).double(), [each.double() for each in inputs])
    with at_nominal(precision):
        return statistics.mean(map(relative_error, features(copy.deepcopy(model), inputs), exact))


@pytest.mark.hopper
@pytest.mark.parametrize(("precision", "layout"), FORMATS, indirect=["precision"])
@pytest.mark.parametrize("name", NETWORKS)
@policy.taking_everything()  # at this size, some are not worth taking
def test_on_hopper_the_error_is_near_pytorchs(name, precision, layout, dtype):
    build, operands = NETWORKS[name]
    model = build().to("cuda", dtype, memory_format=LAYOUTS[layout])
    draws = [
        [placed(torch.rand(16, 3, 72, 88), dtype, "cuda", layout).requires_grad_(i == 0) for i in range(operands)]
        for _ in range(DRAWS)
    ]
    fast = accelerated(model)
    with runtime.recording() as plans:
        first, _ = outputs_and_gradients(fast, draws[0])
    torch.testing.assert_close(outputs_and_gradients(fast, draws[0])[0], first, rtol=0, atol=0)
    assert plans
    assert DirectPlan() not in plans
    [output], [gradient] = errors_beside_pytorchs(fast, model, draws, precision, lambda results: [joined(results)])
    report = f"outputs: {output}; gradients: {gradient}"
    if operands == 2:
        # A loss is a number or two, in which the weights' rounding errors cancel or not, alike in every draw. So
        # PyTorch's error is taken from the features that the loss compares.
        output = output._replace(pytorch=pytorchs_feature_error(model, draws[0], precision))
        report += f"; PyTorch's features {output.pytorch:.2e}"
    assert output.within(OUTPUT_FLOOR), report
    assert gradient.within(GRADIENT_FLOOR), report


@pytest.mark.hopper
def test_the_perceptual_loss_needs_far_less_memory():
    model = perceptual_vgg16().cuda()
    inputs = [images(8, 3, 256, 256, device="cuda", dtype=torch.float32, grad=grad) for grad in (True, False)]

    def peak(module):
        outputs_and_gradients(module, inputs)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        outputs_and_gradients(module, inputs)
        return torch.cuda.max_memory_allocated() - before

    assert peak(accelerated(model)) <= 0.55 * peak(model)


@pytest.mark.hopper
def test_a_change_of_precision_flags_counts_at_once():
    model = torch.nn.Sequential(torch.nn.Conv2d(64, 64, 3), torch.nn.ReLU()).cuda()
    fast, x = accelerated(model), torch.randn(4, 64, 32, 32, device="cuda")
    exact, errors = model.double()(x.double()), {}
    for precision in ("tf32", "fp32"):
        with following(precision), torch.no_grad():
            errors[precision] = (fast(x) - exact).norm() / exact.norm()
    assert errors["fp32"] < 1e-6 < errors["tf32"]
