import importlib.metadata
import runpy

import pytest

from coreml_patches import versions


def test_another_coremltools_is_refused(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "9.1")
    with pytest.raises(ImportError, match=r"coremltools 9\.0, and 9\.1 is installed"):
        runpy.run_path(versions.__file__)
