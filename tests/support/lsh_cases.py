"""Random inputs for LSH attention and its sums, and their comparison with the float64 reference."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields, replace

import torch
from hypothesis import strategies as st
from tensors import assert_within_tolerance, in_memory_order, misaligned
from torch import Tensor
from versions import zip_equal

import warpgather as wg
from warpgather._accuracy import output_and_gradients
from warpgather._torch import where
from warpgather.reference.lsh import _hadamard

INPUTS = ["query", "key", "value"]
_PAIRS_AT_ONCE = 2**21


class _Tensors:
    but = replace

    def tensors(self):
        found = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: tensor for name, tensor in found.items() if isinstance(tensor, Tensor)}

    def each(self, change):
        return self.but(**{name: change(tensor) for name, tensor in self.tensors().items()})

    def to(self, device):
        return self.each(lambda tensor: tensor.to(device))

    def widened(self):
        # On the CPU: PyTorch's long sums on CUDA read memory that initcheck calls uninitialised.
        return self.each(lambda t: t.cpu().double() if t.is_floating_point() else t.cpu())

    @property
    def masks(self):
        return {"query_mask": self.query_mask, "key_mask": self.key_mask}


@dataclass
class Case(_Tensors):
    query: Tensor
    key: Tensor
    value: Tensor
    grad_output: Tensor
    signs: Tensor | None
    num_hashes: int
    code_bits: int
    normalize: bool = True
    query_mask: Tensor | None = None
    key_mask: Tensor | None = None

    @property
    def inputs(self):
        return self.query, self.key, self.value

    @property
    def hashing(self):
        return {"num_hashes": self.num_hashes, "code_bits": self.code_bits, "signs": self.signs}

    def attend(self, *inputs, package=wg):
        options = {**self.masks, **self.hashing, "normalize": self.normalize}
        return package.lsh_attention(*inputs, **options)

    def forward(self):
        return self.attend(*self.inputs)

    def codes(self, package=wg):
        return package.lsh.fast_hash(self.query, self.key, **self.masks, **self.hashing)

    def results(self, attend=None):
        """The output and the three gradients."""
        attend = self.attend if attend is None else attend
        return output_and_gradients(attend, self.inputs, self.grad_output)

    def expected(self):
        """Some queries at a time, since the reference is quadratic."""
        wide = self.widened()
        step = max(_PAIRS_AT_ONCE // max(self.key.shape[:-1].numel(), 1), 1)
        parts = []
        for first in range(0, max(self.query.shape[-2], 1), step):
            rows = slice(first, first + step)
            part = wide.but(
                query=wide.query[..., rows, :],
                grad_output=wide.grad_output[..., rows, :],
                query_mask=None if wide.query_mask is None else wide.query_mask[..., rows],
            )
            parts.append(part.results(lambda *i, part=part: part.attend(*i, package=wg.reference)))
        output, grad_query, grad_key, grad_value = zip_equal(*parts)
        return [torch.cat(output, -2), torch.cat(grad_query, -2), sum(grad_key), sum(grad_value)]

    def masked(self):
        """About a fifth of the tokens are absent, and their rows are NaN."""
        asks, answers = _random_mask(self.query), _random_mask(self.key)
        return self.but(
            **_spoilt(self, asks, "query", "grad_output"),
            **_spoilt(self, answers, "key", "value"),
            query_mask=asks,
            key_mask=answers,
        )


@dataclass
class Sums(_Tensors):
    query_codes: Tensor
    key_codes: Tensor
    query_weight: Tensor
    key_weight: Tensor
    value: Tensor
    capacity: int | None
    query_mask: Tensor | None = None
    key_mask: Tensor | None = None

    def plain(self, package=wg):
        codes = self.query_codes, self.key_codes
        return package.lsh.cumulation(*codes, self.value, **self.masks, capacity=self.capacity)

    def weighted(self, package=wg):
        tensors = self.query_codes, self.key_codes, self.query_weight, self.key_weight, self.value
        return package.lsh.weighted_cumulation(*tensors, **self.masks, capacity=self.capacity)

    def results(self, package=wg):
        return [self.plain(package), self.weighted(package)]

    def expected(self):
        return self.widened().results(wg.reference)

    def masked(self):
        """As `Case.masked`. Absent tokens keep their codes, which would collide."""
        asks, answers = _random_mask(self.query_codes), _random_mask(self.key_codes)
        return self.but(
            **_spoilt(self, asks, "query_weight"),
            **_spoilt(self, answers, "key_weight", "value"),
            query_mask=asks,
            key_mask=answers,
        )


def _random_mask(tokens):
    return (torch.rand(tokens.shape[:-1]) > 0.2).to(tokens.device)


def _spoilt(case, mask, *names):
    return {name: where(mask[..., None], getattr(case, name), math.nan) for name in names}


def _normal(shape, dtype):
    return torch.randn(shape, dtype=torch.promote_types(dtype, torch.float32)).to(dtype)


def _three(dtype):
    return (dtype,) * 3 if isinstance(dtype, torch.dtype) else dtype


def signs_shape(entries, width, num_hashes, code_bits):
    return entries, 3, -(-num_hashes // (width // code_bits)), width


def make_case(
    device,
    dtype=torch.float32,
    *,
    batch=(2,),
    queries=37,
    keys=45,
    channels=24,
    value_channels=40,
    num_hashes=8,
    code_bits=4,
    normalize=True,
    width=None,
):
    """`dtype` may be one for each input. `width` is the hash's, if not that of `lsh_attention`."""
    query_dtype, key_dtype, value_dtype = _three(dtype)
    width = width or next(2**power for power in range(5, 31) if 2**power >= channels)
    shape = signs_shape(torch.Size(batch).numel(), width, num_hashes, code_bits)
    return Case(
        query=_normal((*batch, queries, channels), query_dtype),
        key=_normal((*batch, keys, channels), key_dtype),
        value=_normal((*batch, keys, value_channels), value_dtype),
        grad_output=_normal((*batch, queries, value_channels), value_dtype),
        signs=2 * torch.randint(2, shape, dtype=torch.int32) - 1,
        num_hashes=num_hashes,
        code_bits=code_bits,
        normalize=normalize,
    ).to(device)


def make_case_with_codes(device, dtype, query_codes, key_codes, *, code_bits, channels=32, **rest):
    """Random vectors whose first hashes are these codes.

    With positive signs the three transforms amount to one, which is its own inverse but for scale.
    """
    batch, queries, hashes = query_codes.shape
    sizes = {"batch": (batch,), "queries": queries, "keys": key_codes.shape[1]}
    options = {"num_hashes": hashes, "code_bits": code_bits, "channels": channels, **rest}
    case = make_case("cpu", dtype, **sizes, **options)

    def vectors(codes):
        bits = ((codes[..., None] >> torch.arange(code_bits)) & 1).flatten(2)
        rotated = torch.randn(*codes.shape[:2], channels)
        rotated[..., : bits.shape[2]] = (2 * bits - 1) * (0.1 + torch.randn(bits.shape).abs())
        return (_hadamard(rotated) / channels**0.5).to(dtype)

    case = case.but(query=vectors(query_codes), key=vectors(key_codes), signs=case.signs.abs())
    for found, wanted in zip_equal(case.codes(wg.reference), (query_codes, key_codes)):
        assert torch.equal(found[..., :hashes], wanted)
    return case.to(device)


def make_sums(device, dtype, query_codes, key_codes, capacity, *, weights=24, channels=40):
    """`dtype` may be one for each of the two weights and the value."""
    query_dtype, key_dtype, value_dtype = _three(dtype)
    return Sums(
        query_codes=query_codes,
        key_codes=key_codes,
        query_weight=_normal((*query_codes.shape[:2], weights), query_dtype),
        key_weight=_normal((*key_codes.shape[:2], weights), key_dtype),
        value=_normal((*key_codes.shape[:2], channels), value_dtype),
        capacity=capacity,
    ).to(device)


def random_codes(capacity=16, *, batch=2, queries=37, keys=45, hashes=8, distinct=16):
    """Both sides draw from a few codes, with the least and the greatest, so that they collide."""
    pool = torch.cat([torch.tensor([0, capacity - 1]), torch.randint(capacity, (distinct - 2,))])
    picks = (torch.randint(distinct, (batch, tokens, hashes)) for tokens in (queries, keys))
    return [pool[pick].int() for pick in picks]


def codes_of_buckets(buckets, hashes=3):
    """Each hash deals the tokens anew into buckets of these `(queries, keys)`, up to 512."""
    numbers = torch.randperm(512)[: len(buckets)]
    sides = (numbers.repeat_interleave(sizes) for sizes in torch.tensor(buckets).T)
    return [codes[torch.rand(1, len(codes), hashes).argsort(1)].int() for codes in sides]


def in_any_layout(data, tensor):
    """A copy, laid out as Hypothesis chooses."""
    if data.draw(st.booleans()):
        return misaligned(tensor)
    if not tensor.is_floating_point():
        return (
            tensor.transpose(-1, -2).clone(memory_format=torch.contiguous_format).transpose(-1, -2)
        )
    order = data.draw(st.permutations(range(tensor.dim())))
    return in_memory_order(tensor, order, data.draw(st.integers(0, 3)))


def assert_matches_reference(case, results=None, expected=None):
    results = case.results() if results is None else results
    expected = case.expected() if expected is None else expected
    if isinstance(case, Sums):
        likes = dict.fromkeys(["plain", "weighted"], case.value)
    else:
        likes = {"output": case.value, **dict(zip_equal(INPUTS, case.inputs))}
    for (name, like), got, want in zip_equal(likes.items(), results, expected):
        assert_within_tolerance(name, got, want, like)
        got = got.cpu()
        mask = case.key_mask if name in ("key", "value") else case.query_mask
        if mask is not None:
            rows = got.transpose(1, 2) if got.dim() - mask.dim() == 2 else got
            assert not rows[mask.cpu() == 0].any(), f"{name} of absent tokens"


def assert_unchanged(used, original):
    torch.testing.assert_close(used.tensors(), original.tensors(), rtol=0, atol=0, equal_nan=True)
