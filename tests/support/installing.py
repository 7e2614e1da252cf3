"""`compat.install()` for the length of one test, and programs in processes of their own."""

import contextlib
import os
import subprocess
import sys
import textwrap

import pytest

from warpgather._patching import finder, functions, ledger
from warpgather._patching.wrapper import Wrapper
from warpgather.onnx import _target


@contextlib.contextmanager
def undoing_install(folder):
    """Also forgets the modules that were imported from the folder."""
    rules_for, known = finder.Finder().rules_for, set(sys.modules)
    before = {m: dict(vars(m)) for name, m in list(sys.modules.items()) if rules_for(name)}
    redirected, redirect = [], functions.redirect

    def recording(function, target_for):
        redirected.append(function)
        redirect(function, target_for)

    ledger._known.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(functions, "redirect", recording)
        patch.setattr(_target, "for_process", None)
        yield
    if finder.installed.cache_info().currsize:
        sys.meta_path.remove(finder.installed())
        for hook in finder.installed().hooks:
            hook.remove()
        finder.installed.cache_clear()
    for function in redirected:
        original = vars(function).pop("__wrapped__")
        del function.__signature__
        vars(function).pop("_torchdynamo_inline", None)
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            setattr(function, name, getattr(original, name))
    for name, module in list(sys.modules.items()):
        names = finder._namespace(module) if isinstance(module, type(sys)) else {}
        for key, item in list(names.items()):
            if type(item) is Wrapper and item._original and not key.startswith("_warpgather"):
                names[key] = item._original
        if name not in known and (_is_stand_in(names) or _is_from(names, folder)):
            del sys.modules[name]
    for module, names in before.items():
        vars(module).update(names)
    if yoso := sys.modules.get("transformers.models.yoso.modeling_yoso"):
        yoso.lsh_cumulation = before.get(yoso, {}).get("lsh_cumulation")


def _is_stand_in(names):
    return finder._Loader is type(names.get("__loader__"))


def _is_from(names, folder):
    return str(folder) in str(getattr(names.get("__spec__"), "origin", None)) or any(
        str(folder) in path for path in getattr(names.get("__path__"), "_path", ())
    )


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


def python(*arguments, cwd, status=0, **environment):
    finished = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert finished.returncode == status, finished.stdout + finished.stderr
    return finished


def warpgather(*arguments, **options):
    return python("-m", "warpgather", *arguments, **options)


# For the start of a program that has to do without it.
WITHOUT_WARPGATHER = "import sys; sys.modules['warpgather'] = None\n"
# Two processes that meet on the loopback interface.
TORCHRUN = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--rdzv_backend=c10d"]
TORCHRUN += ["--rdzv_endpoint=127.0.0.1:0", "--rdzv_conf=is_host=1", "--local_addr=127.0.0.1"]
