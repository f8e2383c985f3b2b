"""Convert Hugging Face decoders to Core ML, and check the packages against PyTorch."""

__version__ = "0.1.0"

from convert_cli.errors import ConversionError, InputError
from convert_cli.jobs.compare import compare
from convert_cli.jobs.convert import convert
from convert_cli.jobs.verify import verify

__all__ = ["ConversionError", "InputError", "compare", "convert", "verify"]
