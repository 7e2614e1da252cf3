"""The reference against the formulas, a pair at a time, and the expectation against both."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from lsh_cases import make_case, make_sums, random_codes
from versions import zip_equal

import warpgather as wg
from warpgather._accuracy import relative_error


def pairs(case):
    present = [mask[0].nonzero()[:, 0].tolist() for mask in (case.query_mask, case.key_mask)]
    return itertools.product(*present)


def test_the_sums_follow_their_formulas():
    codes = random_codes(6, batch=1, queries=7, keys=9)
    sums = make_sums("cpu", torch.float64, *codes, capacity=5).masked()
    plain, weighted = torch.zeros(2, 1, 7, 40, dtype=torch.float64)
    for i, j in pairs(sums):
        both = zip_equal(codes[0][0, i].tolist(), codes[1][0, j].tolist())
        term = sum(one == other < 5 for one, other in both) / 8 * sums.value[0, j]
        plain[0, i] += term
        weighted[0, i] += term * (sums.query_weight[0, i] @ sums.key_weight[0, j])
    torch.testing.assert_close(sums.expected(), [plain, weighted])


@pytest.mark.parametrize("form", ["hashed", "expected"])
def test_attention_and_its_surrogate_follow_their_formulas(form):
    sizes = {"batch": (1,), "queries": 7, "keys": 9, "channels": 32, "code_bits": 3}
    case = make_case("cpu", torch.float64, normalize=False, **sizes).masked()
    case = case.but(query=F.normalize(case.query, dim=-1), key=F.normalize(case.key, dim=-1))
    [query_codes], [key_codes] = case.codes(wg.reference)
    [query], [key], [value], [grad] = *case.inputs, case.grad_output
    sums = [torch.zeros_like(tensor) for tensor in (grad, query, key, value)]
    for i, j in pairs(case):
        if form == "hashed":
            share = int((query_codes[i] == key_codes[j]).sum()) / 8
        else:
            share = (1 - math.acos(query[i] @ key[j]) / math.pi) ** 3
        pull = 3 / 2 * share * (grad[i] @ value[j])
        sums[0][i] += share * value[j]
        sums[1][i] += pull * key[j]
        sums[2][j] += pull * query[i]
        sums[3][j] += share * grad[i]
    found = case.expected() if form == "hashed" else expectation(case)
    torch.testing.assert_close(found, [tensor[None] for tensor in sums])


def expectation(case):
    options = {**case.masks, "code_bits": case.code_bits, "normalize": case.normalize}
    return case.results(lambda *inputs: wg.reference.lsh_expectation(*inputs, **options))


def test_normalize_is_pytorchs_around_the_bare_operator():
    case = make_case("cpu", torch.float64)

    def around(query, key, value):
        units = F.normalize(query, dim=-1), F.normalize(key, dim=-1)
        bare = case.but(normalize=False).attend(*units, value, package=wg.reference)
        return F.normalize(bare, dim=-1)

    torch.testing.assert_close(case.expected(), case.results(around))


def test_the_expectation_is_finite_where_query_equals_key(device):
    case = make_case(device, queries=200, keys=200, channels=64)
    units = F.normalize(case.query, dim=-1)
    assert (units @ units.transpose(-1, -2)).max() > 1
    assert all(result.isfinite().all() for result in expectation(case.but(key=case.query)))


def test_autocast_does_not_narrow_the_reference(device):
    case = make_case(device)
    with torch.autocast(device.type, torch.bfloat16):
        output = case.attend(*case.inputs, package=wg.reference)
    assert relative_error(output, case.expected()[0]) < 2e-5


def test_the_operator_converges_to_the_expectation(device):
    """The output and each gradient, as one over the root of the hashes."""
    errors = []
    for num_hashes in (16, 256, 4096):
        case = make_case(device, channels=64, num_hashes=num_hashes)
        errors.append(list(map(relative_error, case.results(), expectation(case.widened()))))
    coarse, medium, fine = torch.tensor(errors)
    assert (medium < coarse / 2.5).all()
    assert (fine < medium / 2.5).all()
    assert (fine < 0.09).all()
