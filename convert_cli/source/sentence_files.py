"""Reads the files that sentence-transformers saves beside a model, and refuses by name what cannot be converted."""

import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from convert_cli.errors import InputError
from convert_cli.progress import Progress
from convert_cli.source.checkpoint import refuse_lfs_pointer
from convert_cli.source.location import Location

Stored = TypeVar("Stored")
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

# The older layout has a flag for each mode. The results of several are joined in this order.
_POOLING_FLAGS = {
    "cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean", "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean", "lasttoken": "lasttoken",
}  # fmt: skip
# Early versions named the transformer's settings after its architecture.
_ARCHITECTURES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
# For each of its tasks, the class of transformers that loads the model and the output that is taken.
_TASKS = {
    "feature-extraction": ("AutoModel", "last_hidden_state"),
    "sequence-classification": ("AutoModelForSequenceClassification", "logits"),
    "text-generation": ("AutoModelForCausalLM", "logits"),
}
# Arguments for loading that change nothing in what a model computes for one text.
_HARMLESS = {"trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "padding_side", "model_max_length"}
_WHAT_CONVERTS = "A Transformer converts, followed by Pooling and then Dense, LayerNorm, Dropout and Normalize modules."


class Overall(BaseModel):
    """config_sentence_transformers.json."""

    model_type: Literal["SentenceTransformer", "CrossEncoder"] = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    similarity_fn_name: Literal["cosine", "dot", "euclidean", "manhattan"] | None = None
    truncate_dim: Annotated[int, Field(ge=1)] | None = None
    activation_fn: str | None = None


class Modality(BaseModel):
    method: Literal["forward"]
    method_output_name: Any
    format: Literal["flat"] = "flat"


class Transformer(BaseModel):
    model_config = ConfigDict(extra="allow")

    transformer_task: Literal["feature-extraction", "sequence-classification", "text-generation"] = "feature-extraction"
    max_seq_length: Annotated[int, Field(ge=1)] | None = None
    do_lower_case: bool = False
    modality_config: dict[Literal["text", "message"], Modality] = {}


class Pooling(BaseModel):
    pooling_mode: Annotated[tuple[PoolingMode, ...], Field(min_length=1)]
    include_prompt: bool = True

    @model_validator(mode="before")
    @classmethod
    def _from_either_layout(cls, stored: Any) -> Any:
        if not isinstance(stored, dict):
            return stored
        flagged = [mode for flag, mode in _POOLING_FLAGS.items() if stored.get(f"pooling_mode_{flag}")]
        modes = stored.get("pooling_mode") or flagged or "mean"
        return stored | {"pooling_mode": [modes] if isinstance(modes, str) else modes}


class NormalizeSettings(BaseModel):
    """Its fields are also those of the other modules that follow the pooling, all of which take the one vector."""

    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding", "scores"] | None = None


class DenseSettings(NormalizeSettings):
    in_features: int
    out_features: int
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


class LayerNormSettings(NormalizeSettings):
    dimension: int


class LogitScore(BaseModel):
    true_token_id: int
    false_token_id: int | None = None


class _Entry(BaseModel):
    path: str
    type: str


_AFTER_POOLING: dict[str, type[NormalizeSettings]] = {
    "Dense": DenseSettings,
    "LayerNorm": LayerNormSettings,
    "Normalize": NormalizeSettings,
}


@dataclass(frozen=True)
class SentenceFiles:
    overall: Overall
    transformer: Transformer
    # Where the transformer's config, weights and tokenizer are.
    location: Location
    # An embedding model has the first of these. A cross-encoder has either, or a classifier's own head.
    pooling: Pooling | None
    logit_score: LogitScore | None
    # What follows the pooling, in order, and where each keeps its weights.
    layers: tuple[tuple[NormalizeSettings, Location], ...]

    @property
    def auto_class(self) -> str:
        return _TASKS[self.transformer.transformer_task][0]


def read(location: Location, progress: Progress) -> SentenceFiles | None:
    """None for a model that sentence-transformers did not save."""
    listing = location.folder / "modules.json"
    if not listing.is_file():
        return None
    overall = _parsed(Overall, location.folder / "config_sentence_transformers.json")
    if overall.default_prompt_name not in (None, *overall.prompts):
        raise InputError(
            f"The default prompt of {location}, {overall.default_prompt_name!r}, is not among its prompts."
        )
    # Dropout does nothing outside training.
    modules = [_module(entry, location) for entry in _parsed(list[_Entry], listing)]
    modules = [(kind, place) for kind, place in modules if kind != "Dropout"]
    kinds = [kind for kind, _ in modules]
    if kinds[:1] != ["Transformer"]:
        raise InputError(
            f"{location} begins with {''.join(kinds[:1]) or 'nothing'}, not a Transformer.", _WHAT_CONVERTS
        )
    transformer = _transformer(modules[0][1])
    second = {"feature-extraction": ["Pooling"], "text-generation": ["LogitScore"]}.get(
        transformer.transformer_task, []
    )
    may_follow = _AFTER_POOLING if second == ["Pooling"] else {}
    if kinds[1:2] != second or not all(kind in may_follow for kind in kinds[2:]):
        raise InputError(f"The modules of {location} cannot be converted: {', '.join(kinds)}.", _WHAT_CONVERTS)

    def settings(kind: type[Stored], place: Location) -> Stored:
        # Normalize may have no folder at all, and the Hub is not asked for it.
        if kind is not NormalizeSettings and not place.find("config.json", progress):
            raise InputError(f"{place} has no config.json.", "Download or copy the whole model again.")
        return _parsed(kind, place.folder / "config.json")

    return SentenceFiles(
        overall,
        transformer,
        modules[0][1],
        settings(Pooling, modules[1][1]) if second == ["Pooling"] else None,
        settings(LogitScore, modules[1][1]) if second == ["LogitScore"] else None,
        tuple((settings(_AFTER_POOLING[kind], place), place) for kind, place in modules[2:]),
    )


def _module(entry: _Entry, location: Location) -> tuple[str, Location]:
    path = PurePosixPath(entry.path)
    if path.is_absolute() or ".." in path.parts:
        raise InputError(f"modules.json of {location} names the folder {entry.path}, which is not inside the model.")
    # The library has moved its classes between its packages. One from elsewhere keeps its whole name.
    kind = entry.type.rpartition(".")[2] if entry.type.startswith("sentence_transformers.") else entry.type
    return kind, location.inside(path)


def _transformer(place: Location) -> Transformer:
    files = [place.folder / f"sentence_{name}_config.json" for name in _ARCHITECTURES]
    file = next(filter(Path.is_file, files), files[0])
    found = _parsed(Transformer, file)
    others = found.model_extra or {}
    asked = ["query_expansion"] * bool(others.get("query_expansion"))
    for name, arguments in others.items():
        if name.endswith(("_args", "_kwargs")) and isinstance(arguments, dict):
            asked += [f"{name}.{key}" for key in arguments if key not in _HARMLESS]
            found.max_seq_length = arguments.get("model_max_length", found.max_seq_length)
    taken = (modality.method_output_name for modality in found.modality_config.values())
    asked += [f"the output {output}" for output in taken if output != _TASKS[found.transformer_task][1]]
    if asked:
        raise InputError(f"{file} asks for {asked[0]}, which cannot be converted.")
    return found


def _parsed(kind: type[Stored], file: Path) -> Stored:
    """A file that is not there gives the defaults."""
    if file.is_file():
        refuse_lfs_pointer(file)
    try:
        return TypeAdapter(kind).validate_python(json.loads(file.read_bytes()) if file.is_file() else {})
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(str(part) for part in first["loc"] if part != "[key]") or "its content"
        given = "" if first["type"] == "missing" else f" is {first['input']!r}"
        raise InputError(f"{file} cannot be converted: {where}{given}.", f"{first['msg']}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON: {error}.", "Download or copy it again.") from error
