"""Our kernels keep running in the ways in which people really call their models, until they are switched off."""

import pytest
import torch
from models import WIDTH, Written, conv, heard, images, package, small_vgg
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import vggkernels as vk
from vggkernels import runtime
from vggkernels.compiler import observer, policy


@pytest.fixture(autouse=True)
def everything():
    with policy.taking_everything(), torch.no_grad():
        yield


def launches(call):
    with runtime.recording() as plans:
        call()
    return len(plans)


def check_persists(model, call, least, calls=20, **tolerances):
    """`call(model)` gives what it gave before, and launches at least that many of our kernels every time."""
    want = call(model)
    assert vk.accelerate(model) is model
    torch.testing.assert_close(call(model), want, **{"rtol": 1e-3, "atol": 1e-4} | tolerances)
    counts = [launches(lambda: call(model)) for _ in range(calls - 1)]
    assert min(counts) >= least, counts


def layers(module):
    return sum(isinstance(each, nn.modules.conv._ConvNd) for each in module.modules())


@pytest.fixture
def diffusers():
    package("torchvision")
    return pytest.importorskip("diffusers")


def autoencoder(diffusers):
    return diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4).eval()


def test_decode(diffusers):
    vae, latent = autoencoder(diffusers), torch.randn(1, 4, 4, 4)
    check_persists(vae, lambda model: model.decode(latent).sample, layers(vae.decoder) + 1)


def test_a_tiled_video_decode(diffusers):
    vae = diffusers.AutoencoderKLWan(4, z_dim=2, dim_mult=[1, 1], num_res_blocks=1, temperal_downsample=[True]).eval()
    vae.spatial_compression_ratio = 2
    vae.enable_tiling(8, 8, 6, 6)
    latent, graphs = torch.randn(1, 2, 4, 5, 5), set()
    check_persists(vae, lambda model: model.decode(latent).sample, 16 * (layers(vae.decoder) - 1), calls=3)
    with observer.observing(lambda event: isinstance(event, observer.Graph) and graphs.add(event.name)):
        vae.decode(latent)
    assert graphs >= {"post_quant_conv", "decoder"}
    if torch.__version__ >= "2.14":  # Dynamo 2.11 cannot follow its comparison of a cached frame with a string
        assert len(graphs) == 2


def test_a_pipeline_that_offloads(diffusers, device):
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "add_attention": False}
    unet = diffusers.UNet2DModel(8, block_out_channels=(8,), norm_num_groups=4, layers_per_block=1, **blocks)
    pipe = diffusers.DDPMPipeline(unet.eval(), diffusers.DDPMScheduler())
    pipe.set_progress_bar_config(disable=True)
    if device == "cuda":
        pipe.enable_model_cpu_offload()
    else:  # the same hook, which a pipeline refuses to set without a GPU
        pytest.importorskip("accelerate").cpu_offload_with_hook(unet, "cpu")

    def sample(pipe):
        return torch.from_numpy(pipe(generator=torch.manual_seed(0), num_inference_steps=2, output_type="np").images)

    check_persists(pipe, sample, 2 * layers(unet), atol=0.02)


def test_forward_features():
    package("torchvision")
    model, x = pytest.importorskip("timm").create_model("test_resnet").eval(), torch.rand(1, 3, 32, 32)
    model(x)
    check_persists(model, lambda model: model.forward_features(x), layers(model))


def test_a_detector():
    vision = package("torchvision")
    if torch.version.cuda is None:
        pytest.skip("torchvision's detection operators need a CUDA build of torch")
    trunk = small_vgg()
    trunk.out_channels = 8
    anchors = vision.models.detection.anchor_utils.AnchorGenerator(((8, 16),), ((1.0,),))
    options = {"min_size": 24, "max_size": 32, "rpn_post_nms_top_n_test": 4, "box_score_thresh": 0.0}
    pooler = vision.ops.MultiScaleRoIAlign(["0"], 2, 1)
    model = vision.models.detection.FasterRCNN(trunk, 2, rpn_anchor_generator=anchors, box_roi_pool=pooler, **options)
    x = [torch.rand(3, 24, 24)]
    check_persists(model.eval(), lambda model: model(x)[0]["scores"], layers(model))


def test_a_hook_that_appends_to_a_list():
    model, x, features = small_vgg(), torch.rand(1, 3, 4, 4), []
    model[1].register_forward_hook(lambda _, __, output: features.append(output))
    check_persists(model, lambda model: model(x), 4)
    assert len(features) == 21


def test_after_a_flop_count_and_an_exception():
    model, x = vk.accelerate(small_vgg()), torch.rand(1, 3, 4, 4)
    with FlopCounterMode(display=False):
        assert not launches(lambda: model(x))
    with pytest.raises(RuntimeError, match="channels"):
        model(x[:, :2])
    with heard() as (steps, _):
        model(x)
    assert [len(step.parts) for step in steps] == [2, 3, 2, 1]


def test_a_function_that_is_not_one_graph():
    model, x = small_vgg(), torch.rand(1, 3, 4, 4)
    function = vk.accelerate(lambda x: model(x) if x.sum() > 0 else x)
    assert [launches(lambda: function(x)) for _ in range(2)] == [4, 4]


def test_it_is_switched_off_for_a_block_and_for_good():
    model, x = Written(lambda m, x: m.a(x)), images(1, WIDTH, 4, 4)
    before = [set(vars(each)) for each in model.modules()]
    vk.accelerate(model)
    with vk.disabled():
        assert not launches(lambda: model(x))
    assert launches(lambda: model(x))
    assert vk.restore(model) is model
    assert not launches(lambda: model(x))
    assert [set(vars(each)) for each in model.modules()] == before
    assert vk.restore(vk.accelerate(conv)) is conv
