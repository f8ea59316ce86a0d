import pytest
import torch

from leafgrid.models.attention import ATTENTION, ECA, EMA
from leafgrid.models.layers import max_over

from .textbook import TEXTBOOK

BLOCKS = [name for name in ATTENTION if name != "none"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randomised(block):
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    return block


@pytest.mark.parametrize("shape", [(2, 96, 5, 7), (3, 50, 1, 4), (2, 37, 6, 2)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", BLOCKS)
def test_each_block_and_its_gradients_equal_the_published_formula(name, layout, shape):
    block = randomised(ATTENTION[name](shape[1])).double()
    x = (torch.randn(shape, dtype=torch.float64) + 0.5).contiguous(memory_format=layout).requires_grad_()
    upstream = torch.randn_like(x)
    results = [
        (output, *torch.autograd.grad(output, [x, *block.parameters()], upstream))
        for output in (block(x), TEXTBOOK[name](block, x))
    ]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", BLOCKS)
def test_blocks_stay_channels_last_and_bf16_and_close_to_fp32(name):
    block = ATTENTION[name](192)
    x = (torch.randn(2, 192, 14, 14) + 2).bfloat16().contiguous(memory_format=torch.channels_last).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        output = block(x)
    (gradient,) = torch.autograd.grad(output, x, torch.randn_like(output))
    assert output.dtype == torch.bfloat16
    assert output.stride() == gradient.stride() == x.stride()
    exact = TEXTBOOK[name](block, x.float())
    assert (output - exact).norm() < 0.02 * exact.norm()


def test_parameter_counts_at_512_channels_are_the_published_ones():
    counts = {name: sum(p.numel() for p in block(512).parameters()) for name, block in ATTENTION.items()}
    published = {"se": 32_768, "eca": 5, "cbam": 33_412, "triplet": 300, "ema": 2_624, "coord": 25_648}
    assert counts == published | {"none": 0, "simam": 0}


@pytest.mark.parametrize(("channels", "kernel"), [(4, 1), (16, 3), (127, 3), (128, 5), (1024, 5), (2048, 7)])
def test_ecas_kernel_follows_the_width(channels, kernel):
    assert ECA(channels).conv.kernel_size == (kernel,)


@pytest.mark.parametrize(("channels", "asked", "groups"), [(512, 32, 32), (328, 32, 8), (37, 32, 1), (6, 8, 6)])
def test_ema_takes_the_largest_group_count_that_divides_the_width(channels, asked, groups):
    assert EMA(channels, asked).groups == groups


def test_tied_maxima_share_their_gradient_as_in_torch():
    x = torch.randint(3, (4, 5, 6)).float().requires_grad_()
    upstream = torch.randn(4, 1, 1)
    ours, theirs = (torch.autograd.grad(peak, x, upstream) for peak in (max_over(x, (1, 2)), x.amax((1, 2), True)))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("name", BLOCKS)
def test_each_block_exports_as_one_graph_for_any_batch(name):
    block = randomised(ATTENTION[name](64)).eval()
    exported = torch.export.export(block, (torch.randn(2, 64, 6, 5),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    x = torch.randn(3, 64, 6, 5)
    torch.testing.assert_close(exported.module()(x), block(x))


@pytest.mark.parametrize("name", ATTENTION)
def test_fp16_does_not_overflow_on_a_large_map(name):
    torch.manual_seed(0)
    block, x = ATTENTION[name](16), (3 + 2 * torch.randn(2, 160, 160, 16)).permute(0, 3, 1, 2)
    half = x.half().requires_grad_()
    with torch.autocast("cpu", torch.float16):
        actual = block(half).float()
    (actual.mean() * 1024).backward()
    assert half.grad.isfinite().all()
    torch.testing.assert_close(actual, block(x), atol=0.05, rtol=0.02)
