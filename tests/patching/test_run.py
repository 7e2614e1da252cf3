"""`warpgather run`."""

import inspect
import json
import os
import signal
import sys
from pathlib import Path

import pytest
import research_code
from installing import TORCHRUN, warpgather, write_files
from versions import needs

from warpgather import _cli
from warpgather._patching import obstacles
from warpgather._patching.run import launch
from warpgather._patching.samplers.sampler import UNKNOWN

REPLACED = "warpgather: replaced GeometricKernelAttention: geometric_kernel_attn_cuda_forward"
NOTHING = "warpgather: nothing matched"
DESCRIBE = """
    import json, sys
    state = [__name__, sys.argv[1:], sys.path[0], "torch" in sys.modules]
    print(json.dumps([*state, getattr(sys, "customised", False)]))
    sys.exit(3)
"""


@pytest.mark.parametrize("program", [["tools/train.py"], ["-m", "tools.train"]], ids=str)
def test_a_program_sees_what_it_would_under_python(tmp_path, program):
    files = {
        "tools/train.py": DESCRIBE,
        "site/sitecustomize.py": "import sys; sys.customised = True",
    }
    write_files(tmp_path, files)
    (tmp_path / "temporary").mkdir()
    arguments = ["--help", "--", "-m", "a b", ""]
    paths = os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")])
    environment = {"PYTHONPATH": paths.rstrip(os.pathsep), "TMPDIR": tmp_path / "temporary"}
    finished = warpgather("run", *program, *arguments, cwd=tmp_path, status=3, **environment)
    first_path = tmp_path if program[0] == "-m" else tmp_path / "tools"
    assert json.loads(finished.stdout) == ["__main__", arguments, str(first_path), False, True]
    assert finished.stderr.count(NOTHING) == 1
    assert not list((tmp_path / "temporary").glob("warpgather*"))


def test_workers_are_covered_and_each_change_is_said_once(tmp_path):
    program = """
        import multiprocessing

        def work():
            import GeometricKernelAttention
            print("worked", flush=True)

        if __name__ == "__main__":
            for method in ("spawn", "forkserver", "fork"):
                worker = multiprocessing.get_context(method).Process(target=work)
                worker.start(), worker.join()
    """
    write_files(tmp_path, {"train.py": program})
    finished = warpgather("run", "train.py", cwd=tmp_path)
    assert finished.stdout.split() == ["worked"] * 3
    assert finished.stderr.count(REPLACED) == 1
    assert NOTHING not in finished.stderr


def test_a_worker_whose_pythonpath_is_made_from_sys_path(tmp_path):
    program = """if True:
        import os, subprocess, sys
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
        subprocess.run([sys.executable, "-c", "import GeometricKernelAttention"], check=True)
    """
    assert REPLACED in warpgather("run", "-c", program, cwd=tmp_path).stderr


@needs("2.0")
def test_torchrun_from_a_shell_script(tmp_path):
    files = {
        "train.py": "import os, GeometricKernelAttention; open(os.environ['RANK'], 'w').close()",
        "train.sh": f"#!/bin/sh\n{sys.executable} {' '.join(TORCHRUN)} train.py",
    }
    write_files(tmp_path, files)
    (tmp_path / "train.sh").chmod(0o755)
    finished = warpgather("run", "train.sh", cwd=tmp_path)
    assert sorted(path.name for path in tmp_path.glob("[01]")) == ["0", "1"]
    assert finished.stderr.count(REPLACED) == 1
    assert NOTHING not in finished.stderr


@pytest.mark.parametrize(
    "program", [["-c", "import os; os.kill(os.getpid(), 15)"], ["sh", "-c", "kill $$"]], ids=str
)
def test_a_signal_ends_the_run_as_it_would_the_program(tmp_path, program):
    warpgather("run", *program, cwd=tmp_path, status=-signal.SIGTERM, TMPDIR=tmp_path)


def test_a_command_gets_the_signals_and_sets_the_status(tmp_path):
    script = "trap 'exit 7' TERM; kill $PPID; sleep 20 >&- 2>&- & wait"
    assert warpgather("run", "sh", "-c", script, cwd=tmp_path, status=7).stderr.count(NOTHING) == 1


def test_one_true_summary_of_several_programs(tmp_path):
    program = f"""
{inspect.getsource(research_code)}
def forked_sampler(value, shapes, locations, weights):
    return ms_deform_attn_core_pytorch(value, shapes, locations.detach(), weights)

layer = CallsGlobal()
layer(torch.randn(2, 41, 8))
torch.jit._trace.trace(layer, torch.randn(2, 41, 8), check_trace=False)
"""
    script = "\n".join(f"{sys.executable} {one}" for one in ("-c pass", "train.py", "-c pass"))
    write_files(tmp_path, {"train.py": program, "all.sh": script})
    (tmp_path / "temporary").mkdir()
    said = warpgather("run", "bash", "all.sh", cwd=tmp_path, TMPDIR=tmp_path / "temporary").stderr
    sampler = "__main__.ms_deform_attn_core_pytorch"
    assert said.splitlines()[-4:] == [
        "warpgather: summary",
        f"  ran {sampler} on its kernels",
        f"  handed back {sampler}: {obstacles.TRACE}",
        f"  left alone __main__.forked_sampler: {UNKNOWN}",
    ]
    assert (said.count("warpgather: summary"), said.count(NOTHING)) == (1, 0)
    assert not list((tmp_path / "temporary").glob("warpgather*"))


def test_a_module_of_any_name_that_is_the_first_to_import_pytorch(tmp_path):
    program = """
        from engine import utils
        import torch
        value, samples = torch.randn(1, 4, 1, 2), torch.rand(1, 1, 1, 1, 1, 3)
        utils.ms_deform_attn_core_pytorch(value, [(2, 2)], samples[..., :2], samples[..., 2])
    """
    write_files(
        tmp_path, {"train.py": program, "engine/utils.py": inspect.getsource(research_code)}
    )
    said = warpgather("run", "train.py", cwd=tmp_path).stderr
    assert said.endswith("summary\n  ran engine.utils.ms_deform_attn_core_pytorch on its kernels\n")


def test_a_program_that_imports_warpgather_itself(tmp_path):
    program = "import warpgather as wg, GeometricKernelAttention; print(wg.ms_deform_attn.__name__)"
    finished = warpgather("run", "-c", program, cwd=tmp_path)
    assert finished.stdout == "ms_deform_attn\n"
    assert finished.stderr.endswith("summary\n  the program called nothing that was replaced\n")


def test_a_stand_in_for_part_of_a_package_is_asked_for(tmp_path):
    program = "try: import mx_driving\nexcept ImportError: print('fallback')"
    finished = warpgather("run", "-c", program, cwd=tmp_path)
    assert finished.stdout == "fallback\n"
    assert "`--stand-in mx_driving` was not given" in finished.stderr
    assert warpgather("run", "--stand-in", "mx_driving", "-c", program, cwd=tmp_path).stdout == ""


def other_pythons():
    """Any that pyenv or the system has, but the running version."""
    found = [*Path.home().glob(".pyenv/versions/3.*/bin/python3"), Path("/usr/bin/python3")]
    ours = f"/{sys.version_info.major}.{sys.version_info.minor}."
    return [str(path) for path in found if path.exists() and ours not in str(path)]


def test_children_on_other_pythons_run_with_their_own_sitecustomize(tmp_path):
    if not other_pythons():
        pytest.skip("there is no other Python")
    child = "import sys, json; print(sys.customised)"
    files = {
        "all.sh": "\n".join(f"{python} -c '{child}'" for python in other_pythons()),
        "site/sitecustomize.py": "import sys; sys.customised = True",
    }
    write_files(tmp_path, files)
    paths = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    finished = warpgather("run", "sh", "all.sh", cwd=tmp_path, PYTHONPATH=paths)
    assert finished.stdout.split() == ["True"] * len(other_pythons())
    assert finished.stderr.startswith(NOTHING)


def test_a_python_without_warpgather_says_so(tmp_path):
    program = "import sys; sys.modules['warpgather'] = None; import GeometricKernelAttention"
    finished = warpgather("run", "-c", program, cwd=tmp_path, status=1)
    assert f"left alone {sys.executable}: it cannot import warpgather" in finished.stderr
    assert "No module named 'GeometricKernelAttention'" in finished.stderr
    assert NOTHING not in finished.stderr


def test_commands_are_looked_for_beside_this_python_first(tmp_path, monkeypatch):
    name = Path(sys.executable).name
    (tmp_path / name).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert launch.command_for([name, "-u"]) == [sys.executable, "-u"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "expected a script, -m MODULE or a command, but got nothing"),
        (["missing.py"], "expected a script or a command, but there is no missing.py"),
        (["--stand-in", "mmcv", "-c", "pass"], "stand_in must be a list of names from"),
        (["--stand-in"], "but got nothing"),
        (["-m"], "-m needs a module"),
        (["-u", "train.py"], "but got the option -u"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        _cli.main(["run", *arguments])
    assert message in capsys.readouterr().err
