import numpy as np
import pytest
import torch
from lsh_cases import make_case, make_sums, random_codes
from versions import zip_equal

import warpgather as wg

# The argument, how to spoil it, and what else the message must say.
BAD_HASHING = [
    ("query", lambda t: t[0], ""),
    ("query", lambda t: t.int(), "int32"),
    ("key", lambda t: t[:1], r"\[1, 45, 32\]"),
    ("key", lambda t: t[..., :16], r"\[2, 45, 16\]"),
    ("key", lambda t: t.double(), "float64"),
    ("query_mask", lambda t: t[:, 1:], r"\[2, 36\]"),
    ("key_mask", lambda t: t[:1], r"\[1, 45\]"),
    ("key_mask", lambda t: t[..., None], r"\[2, 45, 1\]"),
    ("signs", lambda t: t[:, :2], r"\[2, 2, 1, 32\]"),
    ("signs", lambda t: t.repeat(1, 1, 2, 1), r"\[2, 3, 2, 32\]"),
    ("signs", lambda t: t[:1], r"\[1, 3, 1, 32\]"),
    ("num_hashes", lambda _: 0, "0"),
    ("num_hashes", lambda _: -3, "-3"),
    ("code_bits", lambda _: 0, "0"),
    ("code_bits", lambda _: 31, "31"),
]
BAD_VALUES = [
    ("value", lambda t: t[0], ""),
    ("value", lambda t: t.long(), "int64"),
]
BAD_SUMS = [
    *BAD_VALUES,
    ("query_codes", lambda t: t.long(), "int64"),
    ("query_codes", lambda t: t[0], ""),
    ("key_codes", lambda t: t.float(), "float32"),
    ("key_codes", lambda t: t[..., 1:], r"\[2, 45, 7\]"),
    ("key_codes", lambda t: t[:, 1:], r"\[2, 44, 8\]"),
    ("key_codes", lambda t: t[:1], r"\[1, 45, 8\]"),
    ("query_mask", lambda t: t[:, 1:], r"\[2, 36\]"),
    ("key_mask", lambda t: t[:1], r"\[1, 45\]"),
    ("capacity", lambda _: 0, "0"),
    ("capacity", lambda _: 2**31 + 1, "2147483649"),
]
BAD_WEIGHTS = [
    ("query_weight", lambda t: t[:, 1:], r"\[2, 36, 24\]"),
    ("query_weight", lambda t: t.int(), "int32"),
    ("key_weight", lambda t: t[..., 1:], r"\[2, 45, 23\]"),
    ("key_weight", lambda t: t.double(), "float64"),
]
BAD_ARGUMENTS = {
    "fast_hash": BAD_HASHING,
    "cumulation": BAD_SUMS,
    "weighted_cumulation": BAD_SUMS + BAD_WEIGHTS,
    "lsh_attention": [
        *BAD_HASHING,
        *BAD_VALUES,
        ("value", lambda t: t[:, 1:], r"\[2, 44, 40\]"),
        ("value", lambda t: t.double(), "float64"),
    ],
}
METHODS = dict(zip_equal(BAD_ARGUMENTS, ["codes", "plain", "weighted", "forward"]))
ARGUMENTS = [
    (op, name) for op, rows in BAD_ARGUMENTS.items() for name in dict.fromkeys(r[0] for r in rows)
]
NUMBERS = ("num_hashes", "code_bits", "capacity")


def call(op, device, name, spoil):
    if op.endswith("cumulation"):
        case = make_sums(device, torch.float32, *random_codes(), 16).masked()
    else:
        case = make_case(device, channels=32).masked()
    return getattr(case.but(**{name: spoil(getattr(case, name))}), METHODS[op])()


@pytest.mark.parametrize(
    ("op", "name", "spoil", "found"),
    [(op, *row) for op, rows in BAD_ARGUMENTS.items() for row in rows],
)
def test_a_bad_argument_is_named(device, op, name, spoil, found):
    with pytest.raises(RuntimeError, match=f"^{op}: {name} must .*, but (got|has) .*{found}"):
        call(op, device, name, spoil)


@pytest.mark.parametrize(("op", "name"), ARGUMENTS)
def test_an_argument_of_another_type(op, name):
    wrong, kind = (2.5, "float") if name in NUMBERS else ([1], "list")
    with pytest.raises(TypeError, match=f"^{op}: {name} must be .*, but got {kind}"):
        call(op, "cpu", name, lambda _: wrong)


@pytest.mark.parametrize(("op", "name"), [pair for pair in ARGUMENTS if pair[1] not in NUMBERS])
def test_mixed_devices(gpu, op, name):
    with pytest.raises(RuntimeError, match=rf"^{op}: \w+ must be on (cuda:0|cpu) .*(cpu|cuda:0)"):
        call(op, gpu, name, torch.Tensor.cpu)


def test_more_code_bits_than_channels_names_both(device):
    vectors = torch.randn(1, 4, 8, device=device)
    with pytest.raises(RuntimeError, match=r"^fast_hash: code_bits must .*\b8\b.*, but got 9"):
        wg.lsh.fast_hash(vectors, vectors, code_bits=9)


@pytest.mark.parametrize("channels", [0, 48])
def test_the_hash_alone_pads_nothing(device, channels):
    vectors = torch.randn(1, 4, channels, device=device)
    with pytest.raises(RuntimeError, match=rf"^fast_hash: query must .*power of two.* {channels}"):
        wg.lsh.fast_hash(vectors, vectors)


def test_heads_must_agree(device):
    case = make_case(device, batch=(2, 3))
    with pytest.raises(RuntimeError, match=r"^lsh_attention: key must .*\[3, 2, 45, 24\]"):
        case.but(key=case.key.transpose(0, 1)).forward()
    with pytest.raises(RuntimeError, match=r"^lsh_attention: key_mask must .*\[6, 45\]"):
        case.but(key_mask=torch.ones(6, 45, device=device)).forward()


@pytest.mark.parametrize(("name", "spoil", "_"), [*BAD_HASHING[2:4], *BAD_HASHING[5:]])
def test_the_reference_refuses_bad_shapes_too(name, spoil, _):
    case = make_case("cpu", channels=32).masked()
    case = case.but(**{name: spoil(getattr(case, name))})
    with pytest.raises(RuntimeError, match=f"^(lsh_attention|fast_hash): .*{name}"):
        case.attend(*case.inputs, package=wg.reference)


def test_numpys_integers_count_as_integers():
    tokens, signs = torch.randn(2, 9, 32), torch.randn(2, 3, 1, 32)

    def results(number):
        hashing = {"num_hashes": number(4), "code_bits": number(3), "signs": signs}
        codes = wg.lsh.fast_hash(tokens, tokens, **hashing)
        sums = wg.lsh.cumulation(*codes, tokens, capacity=number(8))
        return sums, wg.lsh_attention(tokens, tokens, tokens, **hashing)

    torch.testing.assert_close(results(np.int64), results(int), rtol=0, atol=0)
