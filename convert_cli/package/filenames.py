"""Where things are: in a package and beside it, in a folder of packages, or in a Core AI bundle."""

from pathlib import Path

from convert_cli.settings import Settings

SUFFIX = ".mlpackage"
AUTHOR = "com.apple.CoreML"
MANIFEST = Path("Manifest.json")
MODEL = Path("Data", AUTHOR, "model.mlmodel")
WEIGHTS = Path("Data", AUTHOR, "weights", "weight.bin")

SPLIT_SUFFIX = ".mlpackages"
SPLIT_MANIFEST = "manifest.json"
SPLIT_TOKENIZER = "tokenizer"
CARD_SUFFIX = ".card.md"

# A bundle may have any name but an asset's. This suffix is only the default.
BUNDLE_SUFFIX, ASSET_SUFFIX = ".coreai", ".aimodel"
BUNDLE_METADATA = "metadata.json"
SUFFIXES = (SUFFIX, SPLIT_SUFFIX, BUNDLE_SUFFIX)


def suffix_for(settings: Settings) -> str:
    return BUNDLE_SUFFIX if settings.is_core_ai else SPLIT_SUFFIX if settings.is_folder else SUFFIX


def is_bundle(path: Path) -> bool:
    return (path / BUNDLE_METADATA).is_file() and path.suffix != SUFFIX and not is_split(path)


def is_core_ai(path: Path) -> bool:
    """Whether it is a bundle, or the asset that a user may give in place of one."""
    return is_bundle(path) or path.suffix == ASSET_SUFFIX or (path.suffix == BUNDLE_SUFFIX and not is_split(path))


def is_folder(path: Path) -> bool:
    """Whether it holds its tokenizer and its card. A single package has them beside it."""
    return is_split(path) or is_bundle(path)


def is_split(path: Path) -> bool:
    # On a Mac's disk the two manifests have one name, so the data folder tells them apart.
    return (path / SPLIT_MANIFEST).is_file() and not (path / "Data").exists()


def part(folder: Path, number: int) -> Path:
    return folder / f"part-{number + 1:02}{SUFFIX}"


def tokenizer_of(path: Path) -> Path:
    return path / SPLIT_TOKENIZER if is_folder(path) else tokenizer_beside(path)


def tokenizer_beside(package: Path) -> Path:
    return package.with_name(package.name.removesuffix(SUFFIX) + ".tokenizer")


def card_of(path: Path) -> Path:
    """The model card. Inside a folder it keeps its name if the folder becomes NAME.failed."""
    if is_folder(path):
        return path / ((path.stem if path.suffix in SUFFIXES else path.name).removesuffix(".failed") + CARD_SUFFIX)
    return card_beside(path)


def card_beside(package: Path) -> Path:
    return package.with_name(package.name.removesuffix(SUFFIX) + CARD_SUFFIX)


def failed(path: Path) -> Path:
    """Where a result goes that fails the gate."""
    suffix = path.suffix if path.suffix in SUFFIXES else ""
    return path.with_name(f"{path.name.removesuffix(suffix)}.failed{suffix}")
