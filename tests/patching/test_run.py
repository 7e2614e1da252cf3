"""`warpgather run`."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
from installing import TORCHRUN, warpgather, write_files

from warpgather import _cli, _run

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


def test_a_signal_ends_the_run_as_it_would_the_program(tmp_path):
    program = "import os, signal; os.kill(os.getpid(), signal.SIGTERM)"
    warpgather("run", "-c", program, cwd=tmp_path, status=-signal.SIGTERM, TMPDIR=tmp_path)


def test_a_python_without_warpgather_says_so(tmp_path):
    program = "import sys; sys.modules['warpgather'] = None; import mx_driving"
    finished = warpgather("run", "-c", program, cwd=tmp_path, status=1)
    assert f"warpgather: {sys.executable} runs without it" in finished.stderr
    assert "No module named 'mx_driving'" in finished.stderr
    assert NOTHING not in finished.stderr


def test_commands_are_looked_for_beside_this_python_first(tmp_path, monkeypatch):
    name = Path(sys.executable).name
    (tmp_path / name).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert _run.command_for([name, "-u"]) == [sys.executable, "-u"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "expected a script, -m MODULE or a command, but got nothing"),
        (["missing.py"], "expected a script or a command, but there is no missing.py"),
        (["-m"], "-m needs a module"),
        (["-u", "train.py"], "but got the option -u"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        _cli.main(["run", *arguments])
    assert message in capsys.readouterr().err
