"""`compat.install()` for the length of one test, and programs in processes of their own."""

import contextlib
import os
import subprocess
import sys
import textwrap

from warpgather._samplers import functions
from warpgather.compat import _finder


@contextlib.contextmanager
def undoing_install(folder):
    """Also forgets the modules that were imported from the folder."""
    finder, meta_path, known = _finder.Finder(), list(sys.meta_path), set(sys.modules)
    before = {m: dict(vars(m)) for name, m in list(sys.modules.items()) if finder.rules_for(name)}
    yield
    sys.meta_path[:] = [one for one in sys.meta_path if one in meta_path or not _is_ours(one)]
    _finder.installed.cache_clear()
    for name, module in list(sys.modules.items()):
        if finder.rules_for(name):
            _restore_functions(module)
        if name not in known and (_is_stand_in(module) or _is_from(module, folder)):
            del sys.modules[name]
    for module, names in before.items():
        vars(module).update(names)


def _is_ours(finder):
    return isinstance(finder, _finder.Finder)


def _is_stand_in(module):
    return _finder._Loader is type(vars(module).get("__loader__"))


def _is_from(module, folder):
    return str(folder) in str(getattr(vars(module).get("__spec__"), "origin", None)) or any(
        str(folder) in path for path in getattr(vars(module).get("__path__"), "_path", ())
    )


def _restore_functions(module):
    items = list(vars(module).values())
    for function in items + [vars(item).get("forward") for item in items if isinstance(item, type)]:
        if functions.is_redirected(function):
            original = vars(function).pop("__wrapped__")
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                setattr(function, name, getattr(original, name))


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


def python(*arguments, cwd, status=0, **environment):
    finished = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in environment.items()},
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
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"]
