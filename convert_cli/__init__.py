"""Convert Hugging Face decoders to Core ML, and check the packages against PyTorch."""

from convert_cli.errors import ConversionError, InputError
from convert_cli.jobs.compare import compare
from convert_cli.jobs.convert import convert
from convert_cli.jobs.embed import embed
from convert_cli.jobs.generate import generate
from convert_cli.jobs.verify import verify
from convert_cli.version import __version__

__all__ = ["ConversionError", "InputError", "__version__", "compare", "convert", "embed", "generate", "verify"]
