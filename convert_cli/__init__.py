"""Convert Hugging Face decoders to Core ML."""

__version__ = "0.1.0"
