"""Builds what follows a sentence-transformers model's pooling, with deferred weights."""

from functools import partial

import torch
from torch import Tensor, nn

from convert_cli.errors import InputError
from convert_cli.progress import Progress
from convert_cli.source import checkpoint, sentence_files
from convert_cli.source.sentence_files import SentenceFiles

# The model's attribute that holds these layers, and so the start of their weights' paths.
NAME = "after_pooling"


class Dense(nn.Module):
    def __init__(self, settings: sentence_files.DenseSettings) -> None:
        super().__init__()
        sizes = settings.in_features, settings.out_features
        self.linear = nn.Linear(*sizes, bias=settings.bias)
        self.activation_function = activation(settings.activation_function)
        self.residual: nn.Module | None = None
        if settings.use_residual:
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        result = self.activation_function(self.linear(x))
        return result if self.residual is None else result + self.residual(x)


class Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=-1)


def activation(path: str) -> nn.Module:
    """From the full name of its class. Nothing is imported, since the name comes from the model's files."""
    name = path.rpartition(".")[2]
    is_known = name in (*nn.modules.activation.__all__, "Identity") and name not in ("MultiheadAttention", "Threshold")
    if not path.startswith("torch.") or not is_known:
        raise InputError(f"The activation {path} cannot be converted.", "Those of torch.nn can.")
    return getattr(nn, name)()


def weights(files: SentenceFiles | None, progress: Progress) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for number, (settings, place) in enumerate(files.layers if files else ()):
        if type(settings) is not sentence_files.NormalizeSettings:
            stored = checkpoint.weight_files(place.folder, partial(place.find, progress=progress))
            found |= {f"{NAME}.{number}.{name}": tensor for name, tensor in checkpoint.tensors(stored).items()}
    return found


def build(files: SentenceFiles, stored: dict[str, Tensor]) -> nn.Module:
    """`stored` holds what `weights` gave."""
    with torch.device("meta"):
        layers = nn.Sequential(*(_layer(settings) for settings, _ in files.layers)).eval()
    for path, expected in dict(layers.named_parameters()).items():
        (owner, _, name), tensor = path.rpartition("."), stored.get(f"{NAME}.{path}")
        if tensor is None or tensor.shape != expected.shape:
            number, _, inner = path.partition(".")
            raise InputError(
                f"{files.layers[int(number)][1]} lacks the weight {inner} of shape {list(expected.shape)}.",
                "Check that its config.json and its weights belong together.",
            )
        setattr(layers.get_submodule(owner), name, nn.Parameter(tensor.detach(), requires_grad=False))
    return layers


def _layer(settings: sentence_files.NormalizeSettings) -> nn.Module:
    if isinstance(settings, sentence_files.DenseSettings):
        return Dense(settings)
    if isinstance(settings, sentence_files.LayerNormSettings):
        layer = nn.Sequential()
        layer.add_module("norm", nn.LayerNorm(settings.dimension))
        return layer
    return Normalize()
