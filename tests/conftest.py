import functools
import gc
import json

import pytest

import convert_cli
from convert_cli.cli.main import main


@pytest.fixture(autouse=True)
def quick_collections():
    """coremltools runs the garbage collector many times, and would scan all that earlier tests left alive."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """No test reads or writes the calibration results in the user's cache folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COREML_CONVERT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny("llama", hidden_size=32)` is a checkpoint's folder. Tests share it, so copy it before changing it."""
    from tests import tiny as checkpoints

    @functools.cache
    def folder(kind, changes):
        return checkpoints.save(checkpoints.build(kind, **json.loads(changes)), tmp_path_factory.mktemp("model") / kind)

    return lambda kind, **changes: folder(kind, json.dumps(changes, sort_keys=True))


@pytest.fixture(scope="session")
def converted(tiny, tmp_path_factory):
    """`converted("llama", context=64)` is the path of an unverified package, shared like `tiny`'s folders."""

    @functools.cache
    def package(kind, **options):
        output = tmp_path_factory.mktemp("package") / (f"{kind}.mlpackage" + "s" * ("max_size" in options))
        return convert_cli.convert(tiny(kind), output=output, verify=False, **options).path

    return package


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs our command line in this process, in an empty folder. Returns the status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def run(*arguments):
        capsys.readouterr()
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def torchscript():
    """Some tests make packages as other tools do, with `torch.jit.trace`, which torch 2.16 lacks."""
    import torch

    if not hasattr(torch.jit, "trace"):
        pytest.skip("This torch has no TorchScript.")
