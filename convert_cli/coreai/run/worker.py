"""The process in which Apple's runtime runs. A fault in that runtime ends its process, and it prints as it loads.

It answers each request on its standard input, which names a method of `Worker`, and ends with that input.
"""

import asyncio
import ctypes
import gc
import mmap
import os
import pickle
import shutil
import sys
import tempfile
from collections.abc import Collection, Mapping, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import numpy as np
from coreai.authoring import AIModelAsset
from coreai.runtime import NDArray

from convert_cli.coreai import internals
from convert_cli.coreai.bytecode import Bytecode
from convert_cli.coreai.program import DECODERS, FUNCTION, Program, producer
from convert_cli.coreai.run import stages, widening

# Apple's engines begin with caches of this many positions, and double them as a text grows.
_FIRST_CAPACITY = 256


class Worker:
    def __init__(self) -> None:
        self._open = AsyncExitStack()
        self._chains: dict[str, list[Any]] = {}
        self._states: dict[int, dict[str, Any]] = {}

    async def load_saved(self, name: str, asset: Path) -> None:
        self._chains[name] = [await self._function(AIModelAsset.load(asset))]

    async def load_stages(self, name: str, program: Path, watched: Collection[str], widens: bool, most: int) -> None:
        """A stage holds at `most` so many weights, unless one tensor has more."""
        file, self._chains[name] = Bytecode(program), []
        with Program.open(file) as whole:
            spans = stages.spans(whole, most)
            weights = [stages.weights_of(whole, span) for span in spans]
            compressed = [[whole.names[x] for x in own if producer(x).name in DECODERS] for own in weights]
        for span, wanted in zip(spans, compressed, strict=True):
            decoded = await self._decoded(file, wanted) if widens and wanted else {}
            self._chains[name].append(await self._compiled(_stage(file, span, watched, decoded if widens else None)))

    async def _decoded(self, file: Bytecode, names: Sequence[str]) -> dict[str, np.ndarray]:
        with Program.open(file) as program:
            stages.cut_to_weights(program, names)
            stages.fill_blobs(program)
            asset = _saved(program)
        results = await (await self._compiled(asset))()
        _release_programs()
        return {name: results[name].numpy() for name in names}

    async def _compiled(self, asset: Any) -> Any:
        # The weights that the asset was saved from lie in a cycle of references.
        gc.collect()
        function = await self._function(asset)
        if sys.platform == "linux":
            # The runtime there reads only its own compiled copy.
            shutil.rmtree(asset.path)
        return function

    async def _function(self, asset: Any) -> Any:
        return (await self._open.enter_async_context(asset.executable())).load_function(FUNCTION)

    async def predict(
        self, name: str, session: int, feed: Mapping[str, np.ndarray], context: int, rows: Any, watched: Collection[str]
    ) -> dict[str, np.ndarray]:
        """The `rows` of the logits, and the `watched` values."""
        chain, states = self._chains[name], self._states.setdefault(session, {})
        known = {key: NDArray(np.ascontiguousarray(x)) for key, x in feed.items()}
        for function in chain:
            _make_room(states, described := function.desc, feed["position_ids"].size, context)
            inputs = {key: known[key] for key in described.input_names}
            known |= await function(inputs, {key: states[key] for key in described.state_names})
            if len(chain) > 1:
                _release_programs()
        return {key: known[key].numpy() for key in watched if key in known} | {
            "logits": known["logits"].numpy()[:, rows]
        }

    async def forget(self, session: int) -> None:
        self._states.pop(session, None)


def _stage(file: Bytecode, span: range, watched: Collection[str], decoded: Mapping[str, np.ndarray] | None) -> Any:
    """Without `decoded` it is not widened. Each stage is read anew, since only that frees the last one's weights."""
    with Program.open(file) as program:
        arrays = {program.values[name]: array for name, array in (decoded or {}).items()}
        stages.cut(program, span, watched)
        stages.fill_blobs(program) if decoded is None else widening.widen(program, arrays)
        return _saved(program)


def _saved(program: Program) -> Any:
    return internals.save_asset(program.module, Path(tempfile.mkdtemp(suffix=".aimodel")))


def _make_room(states: dict[str, Any], function: Any, positions: int, context: int) -> None:
    """Does what Apple's engines do. They leave a cache's new memory as they find it, so here it holds NaN."""
    for name in function.state_names:
        described = function.state_descriptor(name)
        shape: list[Any] = [size if size and size > 0 else None for size in described.shape]
        if None not in shape:
            if name not in states:
                states[name] = NDArray(np.zeros(shape, described.dtype))
            continue
        held = states[name].shape[3] if name in states else 0
        if held < positions:
            capacity = held or _FIRST_CAPACITY
            while capacity < positions:
                capacity *= 2
            grown = np.full([size or min(capacity, context) for size in shape], np.nan, described.dtype)
            if held:
                grown[:, :, :, :held] = states[name].numpy()
            states[name] = NDArray(grown)


def _release_programs() -> None:
    """Gives back the memory of the compiled programs, which the runtime maps from their files and never unmaps."""
    for line in Path("/proc/self/maps").read_text().splitlines() if sys.platform == "linux" else ():
        if line.endswith(".odix") and "w" not in line.split()[1]:
            begin, end = (int(address, 16) for address in line.split()[0].split("-"))
            ctypes.CDLL(None).madvise(ctypes.c_void_p(begin), ctypes.c_size_t(end - begin), mmap.MADV_DONTNEED)


async def _serve() -> None:
    worker, answers = Worker(), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        method, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(await getattr(worker, method)(*arguments), answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()
    # The runtime's threads abort if Python shuts down under them.
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(_serve())
