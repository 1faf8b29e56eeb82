"""The probe follows CUDA where the CPU would use other kernels, dtypes or temporaries."""

import pytest

from tests.probe.conftest import WEIGHTS_MIB


def test_autocast_gives_the_dtypes_that_cuda_does(run):
    run("""
        model = mlp().cuda()
        with torch.autocast("cuda", torch.bfloat16):
            half = model(batch())
            assert half.dtype == (half + half).dtype == half.softmax(1, dtype=torch.bfloat16).dtype == torch.bfloat16
            for wide in (half.softmax(1), half.sum(), half.exp(), half**2, F.layer_norm(half, [1024]), half.norm()):
                assert wide.dtype == torch.float32
            assert torch.addcmul(half, half, half.float()).dtype == torch.float32
            assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32  # on the host
            with torch.autocast("cuda", enabled=False):
                assert model(batch()).dtype == torch.float32
        train(model, lambda: model(batch()).sum())
    """)


def test_autocast_casts_a_weight_once(run):
    source = """
        model = mlp().cuda()
        @torch.autocast("cuda", cache_enabled={})
        def loss():
            x = batch(1, 1024).requires_grad_()
            return sum(model(x).sum() for _ in range(20))
        train(model, loss)
    """
    assert run(source.format(False))["peakMiB"] > 10 * WEIGHTS_MIB > run(source.format(True))["peakMiB"]


@pytest.mark.parametrize(
    ("dtype", "options", "quadratic"),
    [
        ("bfloat16", "dropout_p=0.1, is_causal=True", False),
        ("float32", "dropout_p=0.1", False),
        ("float16", "attn_mask=torch.ones(1, 1, 1, 4096, dtype=torch.bool).cuda()", False),
        ("float64", "", True),
    ],
)
def test_attention_keeps_no_scores_where_cuda_has_a_fused_kernel(run, dtype, options, quadratic):
    result = run(f"""
        model = nn.Linear(64, 64).to("cuda", torch.{dtype})
        def loss():
            x = model(batch(1, 16, 4096, 64).to(torch.{dtype}))
            return F.scaled_dot_product_attention(x, x, x, {options}).sum()
        train(model, loss)
    """)
    scores_mib = 16 * 4096 * 4096 * 2 / 2**20
    assert (result["peakMiB"] > scores_mib) == quadratic
    assert result["flopsPerStep"] > 6 * 2 * 16 * 4096 * 4096 * 64


@pytest.mark.parametrize(("layer", "kept_mib"), [("nn.Dropout(0.5)", 16), ("nn.RMSNorm(1024)", 64)])
def test_layers_keep_what_cuda_keeps(run, layer, kept_mib):
    source = """
        model = nn.Sequential(nn.Linear(1024, 1024), *[{}] * {}).cuda()
        train(model, lambda: model(batch(16384, 1024)).sum())
    """
    deep, shallow = (run(source.format(layer, depth))["peakMiB"] for depth in (20, 10))
    assert deep - shallow == pytest.approx(10 * kept_mib, abs=2)


def test_a_fused_optimiser_needs_no_temporary(run):
    source = (
        "model = mlp().cuda(); train(model, lambda: model(batch()).sum(), torch.optim.Adam(model.parameters(), {}))"
    )
    foreach, fused = (run(source.format(options))["peakMiB"] for options in ("", "fused=True"))
    assert foreach - fused == pytest.approx(WEIGHTS_MIB, abs=3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_trades_memory_for_flops(run, reentrant):
    source = """
        from torch.utils.checkpoint import checkpoint
        model = mlp().cuda()
        def block(x):
            return model(x + torch.ones(1, device=x.device))
        def loss():
            x = batch(8192, 1024).requires_grad_()
            for _ in range(12):
                x = {}
            return x.sum()
        train(model, loss)
    """
    plain, saving = (
        run(source.format("block(x)")),
        run(source.format(f"checkpoint(block, x, use_reentrant={reentrant})")),
    )
    assert saving["peakMiB"] < 0.6 * plain["peakMiB"]
    assert saving["flopsPerStep"] > 1.1 * plain["flopsPerStep"]
