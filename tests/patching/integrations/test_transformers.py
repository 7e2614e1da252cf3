import inspect

import pytest
import torch
import transformers
from kernel_calls import KernelCalls
from small_models import FAMILIES, SEGMENTERS, attention_gradients, logits, scores, small_model
from swapping import assert_same, check_accelerate, check_compile, check_install
from torch._dynamo.utils import counters
from transformers.models.oneformer import modeling_oneformer
from transformers.models.yoso import modeling_yoso

import warpgather as wg
from warpgather._ops import linears, projections

BOXES = ("RTDetrV2", "DFine", "Deimv2")  # Their locations stay outside the kernel.
UNFUSED = ()
# Earlier versions of OneFormer have the sizes of their maps only in a tensor.
if "spatial_shapes_list" not in inspect.getsource(modeling_oneformer):
    UNFUSED += ("OneFormer",)
CASES = [pytest.param(family, {}, id=family) for family in FAMILIES]
CASES += [
    pytest.param(family, {"decoder_method": "discrete"}, id=f"{family}-discrete")
    for family in ("RTDetrV2", "DFine")
]


def build(family, device="cpu", dtype=torch.float64, **changes):
    if not hasattr(transformers, f"{family}Config") and family == "PPDocLayoutV4":
        pytest.skip(f"transformers {transformers.__version__} does not have it yet")
    model, inputs = small_model(family, device, dtype, **changes)
    return model, lambda model: scores(model(**inputs))


@pytest.mark.parametrize(("family", "changes"), CASES)
def test_accelerate(device, family, changes):
    report, calls = check_accelerate(*build(family, device, **changes))
    fused = [] if family in UNFUSED else report.replaced
    inner = "" if family in (*SEGMENTERS, *BOXES) else ".attn"
    assert [name + inner for name in report.fused] == fused
    assert calls.fused == (0 if family in BOXES else len(fused))


@pytest.mark.parametrize(("family", "changes"), CASES)
def test_install(device, family, changes, install):
    calls = check_install(*build(family, device, **changes), install)
    assert calls.fused == (0 if family in UNFUSED + BOXES else calls.ours)


@pytest.mark.parametrize("how", ["accelerate", "install"])
@pytest.mark.parametrize(("family", "changes"), [c for c in CASES if c.values[0] in BOXES])
def test_layers_with_boxes_in_plain_eager_mode(device, family, changes, install, monkeypatch, how):
    """Counting operators would turn their fusion off."""
    model, run = build(family, device, **changes)
    for name, buffer in model.named_buffers():
        if name.endswith("points_scale"):
            buffer.uniform_(0.1, 0.4)
    want = attention_gradients(model, run(model))
    wg.accelerate(model) if how == "accelerate" else install()
    stacks, product = [], linears.product
    monkeypatch.setattr(projections, "_MANY_ROWS", 0)
    monkeypatch.setattr(linears, "product", lambda *x: stacks.append(x[0]) or product(*x))
    assert_same(attention_gradients(model, run(model)), want)
    with torch.no_grad():
        assert_same([run(model)], want[:1])
    assert {len(stack.widths) for stack in stacks} == {1, 2}


# One of each way to sample. The others have the same code.
COMPILED = ["DeformableDetr", "Mask2Former", "OneFormer", "RTDetrV2", "DFine"]


@pytest.mark.parametrize("how", ["accelerate", "install"])
@pytest.mark.parametrize("family", COMPILED)
def test_a_whole_model_is_one_graph_that_compiles_once(device, install, family, how):
    if family == "OneFormer" and family in UNFUSED:
        pytest.skip("its own code breaks the graph")
    model, inputs = small_model(family, device, torch.float64)
    wg.accelerate(model) if how == "accelerate" else install()
    check_compile(model, lambda model: logits(model(**inputs)))


@pytest.mark.parametrize("family", ["DeformableDetr", "Mask2Former", "RTDetr", "DFine"])
def test_a_whole_model_replays_as_a_cuda_graph(gpu, family):
    model, inputs = small_model(family, gpu)
    with torch.no_grad():
        want = logits(model(**inputs))
        wg.accelerate(model)
        torch.compiler.reset()
        counters.clear()
        compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
        for _ in range(3):
            compiled(**inputs)
        with torch.compiler.set_stance("fail_on_recompile"):
            launched = launches_from_the_host(lambda: compiled(**inputs))
            got = logits(compiled(**inputs))
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert ("cudaGraphLaunch" in launched, "cudaLaunchKernelExC" in launched) == (True, False)
    torch.testing.assert_close(got.flatten().sort()[0], want.flatten().sort()[0], rtol=0, atol=0.05)


def launches_from_the_host(task):
    """Our own kernels come through cudaLaunchKernelExC."""
    with torch.profiler.profile() as profile:
        task()
    return {event.name for event in profile.events() if "Launch" in event.name}


@pytest.mark.parametrize("family", ["Mask2Former", "RTDetrV2", "DFine"])
def test_autocast(device, family):
    model, run = build(family, device, torch.float32)
    wg.accelerate(model)
    with torch.autocast(device.type, torch.bfloat16), KernelCalls() as calls:
        run(model).sum().backward()
    assert calls.counts["_ms_deform_attn_gradients"] == calls.ours > 0
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)


def test_accelerate_still_fuses_after_install(install):
    model, run = build("DeformableDetr")
    install()
    report = wg.accelerate(model)
    with KernelCalls() as calls:
        run(model)
    assert calls.fused == len(report.fused) == 3


def test_yoso_finds_its_extension(device, install, monkeypatch):
    assert modeling_yoso.lsh_cumulation is None
    attention = modeling_yoso.YosoSelfAttention
    install()
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.YosoConfig(
        **sizes, num_hidden_layers=1, vocab_size=50, use_expectation=False, hash_code_len=4
    )
    model = transformers.YosoModel(config).to(device, torch.float64)
    words = torch.randint(50, (2, 24), device=device)

    def step():
        torch.manual_seed(1)
        output = model(words).last_hidden_state
        return output, torch.autograd.grad(output.sin().sum(), model.encoder.parameters())

    with KernelCalls() as calls:
        got = step()
    assert calls.counts["lsh_attention"] == 1
    # The layer's own forward finds the extension too.
    monkeypatch.setattr(attention, "forward", attention.forward.__wrapped__)
    with KernelCalls() as calls:
        torch.testing.assert_close(got, step())
    assert (calls.counts["lsh_hash"], calls.counts["lsh_cumulation"]) == (1, 4)
