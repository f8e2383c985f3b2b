"""Where things are, in a package and beside it."""

from pathlib import Path

SUFFIX = ".mlpackage"
AUTHOR = "com.apple.CoreML"
MANIFEST = Path("Manifest.json")
MODEL = Path("Data", AUTHOR, "model.mlmodel")
WEIGHTS = Path("Data", AUTHOR, "weights", "weight.bin")


def tokenizer_of(package: Path) -> Path:
    return package.with_name(package.name.removesuffix(SUFFIX) + ".tokenizer")


def failed(package: Path) -> Path:
    """Where a package goes that fails the gate."""
    return package.with_name(f"{package.name.removesuffix(SUFFIX)}.failed{SUFFIX}")
