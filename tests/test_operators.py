"""Compiled, exported and traced calls give what eager ones give."""

import io
import itertools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import foveal
from foveal._options import Options
from support.accuracy import assert_same
from support.caches import cache_of
from support.dropout import state
from support.features import integers, normal, offsets, random_mask, slopes
from support.kernels import random_inputs
from support.layouts import batch_innermost, dim_first, fused, tokens_first
from support.refusals import refusal


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    # A cached graph would hide a change in a fake kernel.
    with torch._inductor.config.patch(force_disable_caches=True, compile_threads=1):
        yield


def compiled(function, backend="aot_eager", **settings):
    return torch.compile(function, backend=backend, fullgraph=True, **settings)


def layout(x):
    return x.shape, x.dtype, [step for step, n in zip(x.stride(), x.shape, strict=True) if n > 1]


def assert_same_with_layout(actual, expected):
    assert_same(actual, expected)
    assert list(map(layout, actual)) == list(map(layout, expected))


def small(device, queries=40, keys=50, **shape):
    return random_inputs(device, queries, keys, **{"heads": 4, "kv_heads": 2, "dim": 64} | shape)


def calls(device):
    """Inputs and options that between them use every keyword."""
    dropout = {"dropout": 0.1, "dropout_state": state(device), "generator": None}
    yield small(device), {"precision": "fast", "scale": 0.3, "causal": "bottom_right", **dropout}
    yield (
        small(device, value_dim=24),
        {
            "causal": True,
            "diagonal": 7,
            "window": (9, None),
            "mask": random_mask(device, 40, 50),
            "key_lengths": integers(device, [50, 31]),
            "bias": normal(device, 4, 1, 50),
            "bias_before_scale": True,
            "softcap": 3.0,
            "deterministic": True,
            "out_dtype": torch.float32,
            "workspace_limit": 2**30,
            "precision": "balanced",
            "kernel": "general_exact" if device == "cuda" else "cpu_portable_balanced",
        },
    )
    yield (
        small(device, batch=1, dtype=torch.float8_e4m3fn),
        {
            "cu_seqlens": (offsets(device, [15, 25]), offsets(device, [30, 20])),
            "window": (None, 5),
            "diagonal": "bottom_right",
            "mask": foveal.BlockMask(random_mask(device, 5, 10), (8, 5)),
            "alibi_slopes": slopes(device, 4),
            "sinks": normal(device, 2, 4),
            "q_scale": 1 + slopes(device, 4),
            "k_scale": 2 + slopes(device, 2),
            "v_scale": 3 + slopes(device, 1),
        },
    )
    q, k, v = small(device, 40, 40, batch=1)
    yield (q, k, v), {"cu_seqlens": offsets(device, [15, 25]), "out": torch.zeros_like(q)}
    q, k, v = small(device)
    _, stored, where = cache_of(k, v, [50, 7], "pages64", "int8", device)
    yield (q, *stored), where


def test_the_calls_here_use_every_keyword():
    assert {name for _, options in calls("cpu") for name in options} == set(Options.__annotations__)


@pytest.mark.parametrize("index", range(5))
def test_every_keyword_survives_compilation(device, index):
    inputs, options = list(calls(device))[index]

    def attend(q, k, v):
        return foveal.attention(q, k, v, return_lse=True, **options)

    results = [x.clone() for x in compiled(attend)(*inputs)]
    assert_same(results, list(attend(*inputs)))


@pytest.mark.parametrize("index", range(4))
@pytest.mark.parametrize("return_lse", [False, True])
def test_opcheck_of_attention(device, return_lse, index):
    inputs, options = list(calls(device))[index]
    operator, arguments = operator_call(foveal.attention, *inputs, return_lse=return_lse, **options)
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    if inputs[0].dtype.itemsize > 1:  # The check of the schema does arithmetic, which FP8 lacks.
        checks.append("test_schema")
    results = torch.library.opcheck(operator, arguments, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("out_dtype", [None, torch.float32])
def test_opcheck_of_merge(device, out_dtype):
    outputs = [tokens_first(x).requires_grad_() for x in random_inputs(device, 9, 9)]
    lses = [normal(device, 2, 2, 9, seed=seed).requires_grad_() for seed in range(3)]
    call = operator_call(foveal.merge, outputs, lses, out_dtype=out_dtype)
    assert set(torch.library.opcheck(*call).values()) == {"SUCCESS"}


def test_opcheck_of_merge_backward(device):
    *outputs, grad_out = map(tokens_first, random_inputs(device, 9, 9))
    *lses, grad_lse = (normal(device, 2, 2, 9, seed=seed) for seed in range(3))
    call = torch.ops.foveal.merge_backward.default, (outputs, lses, grad_out, grad_lse)
    assert set(torch.library.opcheck(*call).values()) == {"SUCCESS"}


@pytest.mark.parametrize("packing", ["none", "kv", "qkv"])
def test_opcheck_with_gradients(device, packing):
    qkv = normal(device, 2, 40, 3, 4, 64, dtype=torch.bfloat16).permute(2, 0, 3, 1, 4)
    inputs = {"none": qkv.unbind(), "kv": (qkv[0], qkv[1:], None), "qkv": (None, None, qkv)}
    inputs = tuple(x if x is None else x.clone().requires_grad_() for x in inputs[packing])
    options = terms(device, 40) | {"causal": True, "return_lse": packing == "kv"}
    options["bias"].requires_grad_()
    options["sinks"].requires_grad_()
    operator = getattr(torch.ops.foveal, "attention" if packing == "none" else "attention_packed")
    assert set(torch.library.opcheck(operator.default, inputs, options).values()) == {"SUCCESS"}


def test_opcheck_of_attention_backward(device):
    q, k, v = map(tokens_first, small(device))
    options = terms(device, 50)
    out, lse = foveal.attention(q, k, v, return_lse=True, **options)
    options |= {"terms": ["bias", "sinks"], "grad_lse": -lse}
    call = operator_call(foveal.attention_backward, -out, q, k, v, out, lse, **options)
    assert set(torch.library.opcheck(*call).values()) == {"SUCCESS"}


def terms(device, keys):
    return {
        "bias": normal(device, 4, 1, keys, dtype=torch.bfloat16),
        "sinks": normal(device, 4),
        "dropout": 0.1,
        "dropout_state": state(device),
        "deterministic": True,
    }


def test_one_compiled_graph_trains_on_every_length(device):
    def loss(projection, sinks):
        qkv = projection.permute(2, 0, 3, 1, 4)
        options = {"return_lse": True, "dropout": 0.2, "deterministic": True}
        first = foveal.attention_packed(qkv, causal=True, sinks=sinks, **options)
        second = foveal.attention(qkv[0], qkv[2], qkv[1], **options)
        out, lse = foveal.merge([first[0], second[0]], [first[1], second[1]])
        return out.square().mean() + lse.mean()

    counter = CompileCounterWithBackend("inductor")
    graph = compiled(loss, counter, dynamic=True)
    for tokens in (77, 130):
        inputs = [
            normal(device, *shape).requires_grad_() for shape in [(2, tokens, 3, 4, 32), (4,)]
        ]
        gradients = []
        for run in (graph, loss):
            torch.manual_seed(0)
            with torch._inductor.config.patch(fallback_random=True):  # Eager's random numbers.
                gradients.append(torch.autograd.grad(1000 * run(*inputs), inputs))
        torch.testing.assert_close(*gradients)
    assert counter.frame_count == 1


def test_a_compiled_graph_draws_a_new_mask_for_each_call():
    inputs = small("cpu")
    graph = compiled(lambda: [foveal.attention(*inputs, dropout=0.5) for _ in range(2)])
    assert not any(a.equal(b) for a, b in itertools.combinations([*graph(), *graph()], 2))


def test_a_compiled_explicit_backward_call_writes_in_place():
    q, k, v = small("cpu")
    out, lse = foveal.attention(q, k, v, return_lse=True)

    def backward(kv):
        return foveal.attention_backward(-out, q, k, v, out, lse, grad_k=kv[0], grad_v=kv[1]).q, kv

    assert_same(*(run(torch.zeros(2, *k.shape)) for run in (compiled(backward), backward)))


def operator_call(function, *args, **kwargs):
    """The one operator that the function calls under a dispatch mode, and its arguments."""
    seen = []

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append((operator, args))
            return operator(*args, **kwargs or {})

    with Watch():
        function(*args, **kwargs)
    (call,) = seen
    assert call[0].namespace == "foveal"
    return call


@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_one_graph_serves_every_length(device, precision):
    def attend(q, k, v):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        options = {"causal": True, "diagonal": k.shape[2] - q.shape[2], "precision": precision}
        return foveal.attention(q, k, v, window=(k.shape[2] // 2, 0), return_lse=True, **options)

    counter = CompileCounterWithBackend("inductor")
    graph = compiled(attend, counter, dynamic=True)
    for queries, keys in [(77, 80), (1000, 1003), (130, 500)]:
        inputs = [x.transpose(1, 2).contiguous() for x in small(device, queries, keys, dim=96)]
        assert_same_with_layout(graph(*inputs), attend(*inputs))
    assert counter.frame_count == 1


def test_inductor_between_other_operations(device):
    """Inductor chooses the buffers here, and asserts the strides of each result."""

    def block(projection):
        q, k, v = (x.transpose(1, 2) for x in (2 * projection).unbind(2))
        first = foveal.attention(q, k[:, :, :30], v[:, :, :30], return_lse=True)
        second = foveal.attention(q, k[:, :, 30:], v[:, :, 30:], return_lse=True, out=q)
        out, lse = foveal.merge([first[0], second[0]], [first[1], second[1]])
        return -out.transpose(1, 2).flatten(2), lse

    graph = compiled(block, "inductor", dynamic=True)
    for tokens in (77, 1000):
        projection = normal(device, 2, tokens, 3, 4, 96, dtype=torch.bfloat16)
        assert_same_with_layout(graph(projection), block(projection))


@pytest.mark.parametrize("target", ["q", "slice"])
def test_a_compiled_call_writes_to_out(device, target):
    def attend(q, k, v, buffer):
        out = q if target == "q" else buffer[:, :, 3:43]
        return foveal.attention(q, k, v, out=out)

    def run(function):
        q, k, v = small(device)
        buffer = q.new_ones(2, 4, 50, 64)
        return function(q, k, v, buffer), q, buffer

    assert_same(run(compiled(attend, "inductor")), run(attend))


def test_fake_results_have_the_true_layout(device):
    layouts = [
        torch.clone,
        tokens_first,
        batch_innermost,
        dim_first,
        lambda x: fused(x, x, x)[1],
        lambda x: x[:, :1].expand_as(x),
        lambda x: x[:, :, :1].expand_as(x),
    ]
    for view, queries, heads in itertools.product(layouts, (1, 5), (1, 4)):
        q, k, v = small(device, queries, heads=heads, kv_heads=1, value_dim=24)
        inputs = view(q), k, v
        fakes = list(map(FakeTensorMode().from_tensor, inputs))
        results = (foveal.attention(*x, return_lse=True) for x in (fakes, inputs))
        for fake, real in zip(*results, strict=True):
            assert (fake.device, layout(fake)) == (real.device, layout(real))


class Layer(torch.nn.Module):
    def forward(self, q, k, v, mask):
        out, lse = foveal.attention(q, k, v, mask=mask, causal="bottom_right", return_lse=True)
        plain = foveal.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        return foveal.merge([out, plain], [lse, lse])


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_and_runs_on_other_lengths(device, strict):
    def arguments(queries, keys):
        return (*small(device, queries, keys), random_mask(device, queries, keys))

    queries, keys = torch.export.Dim("queries"), torch.export.Dim("keys")
    shapes = ({2: queries}, {2: keys}, {2: keys}, {0: queries, 1: keys})
    program = torch.export.export(Layer(), arguments(40, 50), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    module = torch.export.load(file).module()
    assert_same_with_layout(module(*arguments(77, 300)), Layer()(*arguments(77, 300)))

    q, *others = arguments(40, 50)
    q.requires_grad_()
    assert_same(*(torch.autograd.grad(run(q, *others)[0].sum(), q) for run in (module, Layer())))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("tracer", ["make_fx", "pre_dispatch", "jit"])
def test_a_tracer_of_real_tensors_records_the_call(tracer):
    def attend(q, k, v):
        return foveal.attention(q, k, v, causal="top_left")

    if tracer == "jit":
        if not hasattr(torch.jit, "trace"):
            pytest.skip("needs a PyTorch with torch.jit.trace")
        graph = torch.jit.trace(attend, small("cpu"))
    else:
        graph = make_fx(attend, pre_dispatch=tracer == "pre_dispatch")(*small("cpu"))
    assert_same(graph(*small("cpu", seed=1)), attend(*small("cpu", seed=1)))


def test_a_subclass_sees_the_call():
    first, second = small("cpu"), small("cpu", seed=1)
    out = foveal.attention(*map(TwoTensor, first, second))
    assert_same((out.a, out.b), (foveal.attention(*first), foveal.attention(*second)))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap():
    q, k, v = small("cpu")
    mapped = torch.vmap(lambda x: foveal.attention(x, k, v))(torch.stack([q, -q]))
    assert_same(mapped, torch.stack([foveal.attention(x, k, v) for x in (q, -q)]))


def test_a_plain_call_skips_the_dispatcher(monkeypatch):
    inputs = small("cpu")
    expected = torch.ops.foveal.attention(*inputs)[0]
    monkeypatch.setattr(torch.ops.foveal.attention, "default", None)
    assert_same(foveal.attention(*inputs), expected)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_call_refuses_a_gradient_that_it_lacks(fullgraph):
    def attend(q, k, v, table):
        return foveal.attention(q, k, v, alibi_slopes=table, diagonal=0)

    arguments = dict(zip("qkv", small("cpu"), strict=True), table=slopes("cpu", 4).requires_grad_())
    graph = torch.compile(attend, backend="aot_eager", fullgraph=fullgraph)
    # With one graph, the compiler's own error quotes ours. Before 2.9 it gives only the class.
    quoted = "UnsupportedError" if fullgraph and torch.__version__ < "2.9" else "needs a gradient"
    with refusal(RuntimeError if fullgraph else foveal.UnsupportedError, quoted):
        graph(**arguments)
    with torch.no_grad():
        assert_same(graph(**arguments), attend(**arguments))


def test_the_operators_themselves_refuse_the_gradients_that_they_lack():
    q, k, v = small("cpu")
    needy = q.clone().requires_grad_()
    with refusal(foveal.UnsupportedError, "out needs a gradient"):
        torch.ops.foveal.attention_into(q, k, v, needy)
    with refusal(foveal.UnsupportedError, "cannot pass through out="):
        torch.ops.foveal.attention_into(needy, k, v, q)
    with refusal(foveal.UnsupportedError, "no double backward"):
        torch.ops.foveal.attention_backward(needy, q, q[..., 0], "q k v", None, q, k, v)
    with refusal(foveal.UnsupportedError, "needs a gradient inside a torch.func transform"):
        torch.func.grad(lambda x: foveal.attention(x, k, v).sum())(q)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"causal": True}, "ambiguous"),
        ({"causal": "lower"}, "causal is 'lower'"),
        ({"causal": True, "diagonal": True}, "diagonal is True"),
        ({"window": (1.5, 0)}, "window is (1.5, 0)"),
        ({"window": 4}, "window is 4"),
    ],
)
def test_a_compiled_call_is_validated(options, cause):
    graph = torch.compile(lambda *x: foveal.attention(*x, **options), backend="aot_eager")
    with refusal(foveal.InvalidArgumentError, cause):
        graph(*small("cpu"))


@pytest.mark.gpu
def test_the_compilers_cuda_graphs_replay_on_new_values():
    def attend(q, k, v):
        return foveal.attention(q, k, v, causal="bottom_right")

    graph = compiled(attend, "inductor", mode="reduce-overhead")
    for seed in range(4):
        inputs = small("cuda", seed=seed)
        assert_same(graph(*inputs).clone(), attend(*inputs))


@pytest.mark.parametrize(
    "options",
    [
        {"causal": None},
        {"causal": 1},
        {"return_lse": None},
        {"mask": foveal.BlockMask(torch.ones(1, 1), (None, None))},
        {"mask": foveal.BlockMask(torch.ones(1, 1), None)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_operators_refuse_what_an_eager_call_refuses(options):
    def attend(q, k, v):
        return foveal.attention(q, k, v, **options)

    for call in (attend, make_fx(attend)):
        with pytest.raises(foveal.InvalidArgumentError):
            call(*small("cpu"))
