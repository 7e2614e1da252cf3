import json

import in_two_processes
import pytest
import torch
from installing import TORCHRUN, python


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def outcomes(request, tmp_path_factory):
    if request.param == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    folder = tmp_path_factory.mktemp("ranks")
    script = in_two_processes.__file__
    python(*TORCHRUN, script, request.param, folder, cwd=folder, GLOO_SOCKET_IFNAME="lo")
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", in_two_processes.CHECKS)
def test_two_processes_agree_with_one(outcomes, name):
    for outcome in outcomes:
        assert outcome[name] == "passed", outcome[name]
