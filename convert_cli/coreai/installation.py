"""Checks that Apple's packages are there, in the betas whose private names and file format this back end knows."""

from importlib import metadata

from convert_cli.errors import InputError

VERSIONS = {"coreai-core": "1.0.0b3", "coreai-torch": "0.4.3"}
_INSTALL = "In a clone of coreml-convert, run `pip install '.[coreai]'`."


def check() -> None:
    for name, tested in VERSIONS.items():
        try:
            found = metadata.version(name)
        except metadata.PackageNotFoundError:
            raise InputError(f"Core AI needs Apple's {name}, which is not installed.", _INSTALL) from None
        if found != tested:
            raise InputError(f"Core AI is tested with {name} {tested} alone, and {found} is installed.", _INSTALL)
