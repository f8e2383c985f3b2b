"""Our compression beside llama.cpp's and coremltools': KL, bits per weight, time and peak memory.

    python benchmarks/compression.py HuggingFaceTB/SmolLM2-135M-Instruct int4:4.55 lut4 int4:coremltools

A row is FORMAT, FORMAT:BITS, FORMAT:uncalibrated, FORMAT:coremltools, or with --ggml a mix of llama.cpp's types for the
layers and for the embedding and head, such as iq4_nl+q5_0. Each row is measured in a process of its own, and none takes
anything from the cache. The decoded weights run in PyTorch in fp32, so the KL is the loss from compression alone.
"""

import argparse
import ctypes
import multiprocessing
import os
import pydoc
import resource
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from convert_cli.jobs import noise

with noise.libraries(verbose=False):
    import numpy as np
    import torch
    from coremltools.converters.mil.mil.ops.defs.iOS18.compression import constexpr_blockwise_shift_scale as blocks
    from coremltools.models.neural_network.quantization_utils import _get_kmeans_lookup_table_and_weight
    from coremltools.optimize.coreml._quantization_passes import linear_quantize_weights
    from transformers import AutoModelForCausalLM

    from convert_cli.compress import cache, calibration, inventory
    from convert_cli.compress.compressed_tensor import CompressedTensor
    from convert_cli.compress.derivation import derivation
    from convert_cli.compress.options import CODE_BITS, Compression
    from convert_cli.compress.pipeline import compress
    from convert_cli.compress.storage import Layout
    from convert_cli.jobs.planning import Planner
    from convert_cli.progress import silent
    from convert_cli.settings import Settings
    from convert_cli.source import deferred
    from convert_cli.source.model import Source

# Twice the length of a calibration sequence.
TEXT_TOKENS, REPLY_TOKENS = 256, 96
# The method's constants were chosen on these docstrings of Python's library, with SmolLM2-135M.
DOCSTRINGS = ("_pydecimal", "difflib.SequenceMatcher", "argparse", "doctest", "pdb", "socketserver")
QUESTIONS = (
    "Why is the sky blue?",
    "Write a shell script that renames all JPEG files in a folder by date.",
    "Summarise the plot of Hamlet.",
    "My landlord will not return my deposit. What can I do?",
    "Give me a recipe for lentil soup.",
    "A train covers 180 km in 2.5 hours. How far does it go in 4?",
)
GGML_TYPES = {"q4_0": 2, "q5_0": 6, "q8_0": 8, "q4_K": 12, "q5_K": 13, "q6_K": 14, "iq4_nl": 20, "iq4_xs": 23}

# The bits per weight, and the rounded matrices by their paths.
Rounded = tuple[float, dict[str, torch.Tensor]]


def load(source: Source) -> Any:
    return AutoModelForCausalLM.from_pretrained(source.location.folder, dtype=torch.float32)


def decode(packed: CompressedTensor) -> torch.Tensor:
    arrays = {name: packed.array(name) for name in packed.files}
    if not packed.layout.is_palette:
        return torch.tensor(blocks.decompress(arrays["codes"], arrays["scales"], arrays.get("offsets"))).float()
    palettes = arrays["palettes"].reshape(-1, arrays["palettes"].shape[-2])
    return torch.tensor(np.take_along_axis(palettes, arrays["codes"].reshape(len(palettes), -1), 1)).view(packed.shape)


def ours(source: Source, name: str, option: str, scratch: Path) -> tuple[float, Any]:
    settings = Settings(length=128, weights=name)
    planner, is_calibrated = Planner(source, settings, None, silent), option != "uncalibrated"
    bits = float(option) if option and is_calibrated else None
    compression = Compression(name, None if is_calibrated else "none", bits)
    result = compress(source, planner.plan(settings), compression, settings, scratch, silent)
    return result.bits_per_weight, (result.tensors, inventory.weights_of(planner.plan(settings)))


def restored(tensors: dict[str, CompressedTensor], weights: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Each parameter's values, with the plan's splits, rotations and scales undone."""
    parts, matrices = defaultdict(list), {}
    for path, (tensor, *_) in weights.items():
        parts[derivation(tensor).path].append((derivation(tensor), path, tensor))
    for name, own in parts.items():
        if any(path in tensors for _, path, _ in own):
            own.sort(key=lambda part: part[0].first_row)
            made = own[0][0]
            rows = [decode(tensors[path]) if path in tensors else deferred.whole(plain) for _, path, plain in own]
            matrix = torch.cat(rows).float() / made.scale
            matrix = deferred.whole(made.basis.of(matrix, back=True)) if made.basis else matrix
            matrices[name] = matrix.mT if made.transposed else matrix
    return matrices


def coremltools(source: Source, name: str) -> Rounded:
    """The arithmetic of `linear_quantize_weights` and `palettize_weights`, in blocks of 32 or groups of 16 rows."""
    parameters = dict(source.load().named_parameters())
    count = sum(weight.numel() for weight in parameters.values())
    bits, matrices = 16 * count, {}
    for path, tensor in ((path, tensor) for path, tensor in parameters.items() if inventory.is_matrix(tensor)):
        layout = Layout(name, tuple(tensor.shape), 18, torch.float16)
        weight = deferred.whole(tensor.detach()).half().numpy().reshape(-1, layout.shape[-1])
        if layout.is_palette:
            # Its exact k-means, which is never worse than the scikit-learn one that it takes for small groups.
            groups = weight.reshape(len(weight) // layout.group, -1)
            fits = (_get_kmeans_lookup_table_and_weight(layout.bits, group, force_kmeans1d=True) for group in groups)
            values, stored = np.stack([lut.astype(np.float16)[codes] for lut, codes in fits]), 8 * layout.bytes
        else:
            rounding = (layout.bits, "LINEAR_SYMMETRIC", True, [1, layout.block])
            codes, scales, offsets, _ = linear_quantize_weights.blockwise_compress(weight, *rounding)
            values, stored = blocks.decompress(codes, scales, offsets), layout.bits * codes.size + 16 * scales.size
        matrices[path] = torch.tensor(values.reshape(layout.shape))
        bits += stored - 16 * weight.size
    return bits / count, matrices


def llama_cpp(source: Source, mix: str, library: str, folder: Path) -> Rounded:
    """Its own library rounds the weights, with an importance matrix from the text that we calibrate on."""
    model, ggml, matrices = load(source), ctypes.CDLL(library), {}
    if not (file := folder / "importance").exists():
        torch.save(importance(source, model), file)
    columns, stored = torch.load(file), sum(4 * weight.numel() for weight in model.parameters() if weight.dim() < 2)
    tables = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    ggml.ggml_quantize_chunk.restype = ctypes.c_size_t

    def pointer(tensor: torch.Tensor | None) -> ctypes.c_void_p:
        return ctypes.c_void_p(None if tensor is None else tensor.data_ptr())

    for path, weight in ((path, weight) for path, weight in model.named_parameters() if weight.dim() == 2):
        kind = mix.split("+")[-any(weight is table for table in tables)]
        if weight.shape[1] % 256 and kind.endswith(("_K", "_xs")):
            raise ValueError(f"{kind} needs widths that 256 divides.")
        packed, matrices[path] = torch.empty(2 * weight.numel(), dtype=torch.uint8), torch.empty_like(weight)
        sizes = map(ctypes.c_int64, (0, *weight.shape))
        arguments = (pointer(weight), pointer(packed), *sizes, pointer(columns.get(path)))
        stored += ggml.ggml_quantize_chunk(GGML_TYPES[kind], *arguments)
        getattr(ggml, f"dequantize_row_{kind}")(
            pointer(packed), pointer(matrices[path]), ctypes.c_int64(weight.numel())
        )
    return 8 * stored / model.num_parameters(), matrices


def importance(source: Source, model: Any) -> dict[str, torch.Tensor]:
    """The mean square of each matrix's inputs by column, as `llama-imatrix` gathers it."""
    paths, sums = {weight: path for path, weight in model.named_parameters()}, dict[str, torch.Tensor]()

    def record(linear: Any, args: Any) -> None:
        sums[paths[linear.weight]] = sums.get(paths[linear.weight], 0) + args[0].flatten(0, -2).square().mean(0)

    for linear in (module for module in model.modules() if isinstance(module, torch.nn.Linear)):
        linear.register_forward_pre_hook(record)
    with tempfile.TemporaryDirectory() as scratch:
        written = calibration.Calibrated(source, None, Settings(), cache.KeptResults(Path(scratch)), silent)
    for ids in written.ids.split(2):
        model(ids, use_cache=False)
    return sums


def corpora(source: Source, model: Any) -> list[list[tuple[list[int], int]]]:
    """Python's language reference, docstrings, and the model's own replies. Each has its first compared position."""
    tokenizer = source.tokenizer
    manual = tokenizer.encode("\n".join(topics.values())[: 40 * TEXT_TOKENS])
    replies = []
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        reply = model.generate(torch.tensor([prompt]), max_new_tokens=REPLY_TOKENS, do_sample=False)
        replies.append((reply[0, :-1].tolist(), len(prompt) - 1))
    return [
        [(manual[first : first + TEXT_TOKENS], 0) for first in range(0, 4 * TEXT_TOKENS, TEXT_TOKENS)],
        [(tokenizer.encode(pydoc.locate(name).__doc__)[:TEXT_TOKENS], 0) for name in DOCSTRINGS],
        replies,
    ]


def mean_kls(source: Source, matrices: dict[str, torch.Tensor], folder: Path) -> list[float]:
    model = load(source)

    def predict(ids: list[int], first: int) -> torch.Tensor:
        return model(torch.tensor([ids]), use_cache=False).logits[0, first:].log_softmax(-1)

    if not (file := folder / "expected").exists():
        torch.save([[(*one, predict(*one)) for one in corpus] for corpus in corpora(source, model)], file)
    while matrices:
        path, matrix = matrices.popitem()
        # A fixed-length plan holds only the first rows of a table of positions.
        model.get_parameter(path)[: len(matrix)] = matrix
    return [
        float(torch.cat([(p.exp() * (p - predict(ids, first))).sum(-1) for ids, first, p in corpus]).mean())
        for corpus in torch.load(file, mmap=True)
    ]


@torch.no_grad()
def measure(row: str, arguments: argparse.Namespace, folder: Path) -> str:
    name, _, option = row.partition(":")
    with noise.libraries(verbose=False), tempfile.TemporaryDirectory() as scratch:
        source, cpu, packed = Source.open(arguments.model), time.process_time(), None
        if name not in CODE_BITS:
            bits, matrices = llama_cpp(source, name, arguments.ggml, folder)
        elif option == "coremltools":
            bits, matrices = coremltools(source, name)
        else:
            bits, packed = ours(source, name, option, Path(scratch))
        cpu = time.process_time() - cpu
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        kls = [""] * 3
        if not arguments.no_kl:
            kls = [f"{kl:.4f}" for kl in mean_kls(source, restored(*packed) if packed else matrices, folder)]
    return f"| {row} | {bits:.2f} | {' | '.join(kls)} | {cpu:.0f} | {peak / 1e9:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("rows", nargs="*", default=["int4", "int4:coremltools"])
    parser.add_argument("--ggml", help="the path of llama.cpp's libggml-base")
    parser.add_argument(
        "--keep", type=Path, help="a folder for this model's reference, and a cache that the rows share"
    )
    parser.add_argument("--no-kl", action="store_true", help="for random weights, or a model too large to load whole")
    arguments = parser.parse_args()
    for name in (row.partition(":")[0] for row in arguments.rows):
        if name not in CODE_BITS and not (arguments.ggml and GGML_TYPES.keys() >= set(name.split("+"))):
            parser.error(f"{name} is none of our formats, nor with --ggml a mix of {', '.join(GGML_TYPES)}")
    print("| row | bits | KL, reference | KL, docstrings | KL, replies | CPU s | peak GB |")
    print("| --- " * 7 + "|", flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.keep or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        os.environ |= {cache.FOLDER_VARIABLE: str(folder), cache.LIMIT_VARIABLE: "" if arguments.keep else "0"}
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            for row in arguments.rows:
                print(pool.submit(measure, row, arguments, folder).result(), flush=True)


if __name__ == "__main__":
    main()
