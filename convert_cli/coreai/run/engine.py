"""Runs a bundle on Apple's runtime, and calls it as the engines of apple/coreai-models do."""

import itertools
import os
import pickle
import platform
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from convert_cli.calls import Call, Feed, Run, Watcher
from convert_cli.coreai.bundle import AIBundle
from convert_cli.coreai.summary import Summary
from convert_cli.disk import check_room
from convert_cli.errors import ConversionError

SAVED, WIDENED = "coreai", "coreai-widened"
# The saved program, with further outputs for the gate to watch.
_WATCHED = "watched"
# Up to these sizes a program is quick enough as it is, and its sums are short enough to be taken in fp16.
_SMALL_BYTES, _SMALL_CONTEXT = 1_000_000, 128
STAGE_WEIGHTS = 1 << 26
_PIECE_ROWS, _DETOUR_TOKENS = 32, 3


def is_in_the_system() -> bool:
    """From macOS 27 on, Apple's Python package calls the system's own Core AI."""
    return int(platform.mac_ver()[0].partition(".")[0] or 0) >= 27


class CoreAI:
    def __init__(self, bundle: AIBundle, summary: Summary, name: str) -> None:
        """`name` is `SAVED`, `WIDENED` or "auto"."""
        self._bundle, self._can_rewind, self._context = bundle, summary.can_rewind, bundle.metadata.settings.tokens
        is_small = summary.memory(0)["weights"] <= _SMALL_BYTES and self._context <= _SMALL_CONTEXT
        self.name = name if name != "auto" else SAVED if is_small or is_in_the_system() else WIDENED
        # The widened program shows its layers. A small one is copied to show its routers, whose near ties it needs.
        self._watchable = list(bundle.choices if is_small or self.name == WIDENED else ())
        if self.name == WIDENED:
            self._watchable += itertools.chain(*bundle.metadata.layers.values())
        self._process, self._loaded, self._sessions = _Process(), set[str](), itertools.count()
        check_room(self._process.folder, 5 * summary.weight_count if self.name == WIDENED else bundle.bytes)

    def start(self, program: str | None = None) -> "_Session":
        if (program := program or self.name) not in self._loaded:
            if program == SAVED:
                self._process.ask("load_saved", program, self._bundle.asset)
            else:
                file, widens = self._bundle.file.path, program == WIDENED
                self._process.ask("load_stages", program, file, self._watchable, widens, STAGE_WEIGHTS)
            self._loaded.add(program)
        return _Session(self._process, program, next(self._sessions), self._context)

    def output_rows(
        self,
        runs: Sequence[Run],
        watchers: Mapping[str, Watcher] | None = None,
        advance: Callable[[float], None] | None = None,
    ) -> Iterator[torch.Tensor]:
        """The logits wait in a file until the watchers have seen every call."""
        watchers, done, total = watchers or {}, 0, sum(call.tokens for run in runs for call in run)
        programs = [_WATCHED, SAVED] if self.name == SAVED and self._watchable else [self.name]
        with tempfile.TemporaryFile(dir=self._process.folder) as spool:
            for number, run in enumerate(runs):
                sessions = [self.start(program) for program in programs]
                for (at, call), session in itertools.product(enumerate(run), sessions):
                    if at == len(run) - 1 > 1 and self._can_rewind:
                        session.ask(_detour(call, self._context))
                    results = session.ask(call, list(watchers))
                    for name in watchers.keys() & results.keys():
                        watchers[name](number, at, torch.from_numpy(results[name].astype(np.float32)))
                    if session is sessions[-1]:
                        for start in range(0, len(call.rows), _PIECE_ROWS):
                            np.save(spool, results["logits"][0, start : start + _PIECE_ROWS])
                        done += call.tokens
                        if advance:
                            advance(done / total)
            end = spool.tell()
            spool.seek(0)
            while spool.tell() < end:
                yield torch.from_numpy(np.load(spool)).float()

    def first_non_finite(self, runs: Sequence[Run]) -> None:
        """Single ops cannot be seen."""


def _detour(call: Call, context: int) -> Call:
    """Other tokens where the call's begin. The call then goes back to reuse the text before them, as an engine does."""
    (tokens, ids), (positions, seen) = call.feed.items()
    earlier = seen.size - ids.size
    count = min(ids.size + _DETOUR_TOKENS, context - earlier)
    return Call(
        {tokens: np.resize(ids // 2, (1, count)), positions: np.arange(earlier + count, dtype=np.int32)[None]}, []
    )


class _Session:
    def __init__(self, process: "_Process", program: str, number: int, context: int) -> None:
        self._process, self._program, self._number, self._context = process, program, number, context
        weakref.finalize(self, process.ended.append, number)

    def ask(self, call: Call, watched: Collection[str] = ()) -> dict[str, np.ndarray]:
        while self._process.ended:
            self._process.ask("forget", self._process.ended.pop())
        return self._process.ask(
            "predict", self._program, self._number, call.feed, self._context, list(call.rows), watched
        )

    def predict(self, feed: Feed, function: str | None = None) -> dict[str, np.ndarray]:
        return {"logits": self.ask(Call(feed, range(Call(feed, ()).tokens)))["logits"].astype(np.float32)}


class _Process:
    def __init__(self) -> None:
        scratch = tempfile.TemporaryDirectory(prefix="coreml-convert-")
        self.folder, self.ended = Path(scratch.name), list[int]()
        self._log, self._unanswered = self.folder / "log", 0
        with self._log.open("wb") as log:
            # In a process group of its own it does not get the Ctrl-C that stops one reply of a chat.
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", "convert_cli.coreai.run.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | {"TMPDIR": scratch.name, "PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,
            )
        weakref.finalize(self, _end, self._child, scratch)

    def ask(self, method: str, *arguments: Any) -> Any:
        assert self._child.stdin and self._child.stdout
        try:
            self._child.stdin.write(pickle.dumps((method, arguments)))
            self._child.stdin.flush()
            # An earlier request may have been interrupted before its answer came.
            self._unanswered += 1
            while self._unanswered:
                answer = pickle.load(self._child.stdout)
                self._unanswered -= 1
            return answer
        except (BrokenPipeError, EOFError, pickle.UnpicklingError) as error:
            self._child.kill()
            lines = self._log.read_text(errors="replace").splitlines()
            reasons = [line for line in lines if "error" in line.lower().partition(":")[0] or "Fatal error" in line]
            reason = next(iter(reasons or lines[-1:]), "").strip() or f"it ended with status {self._child.wait()}"
            error.add_note("\n".join(lines[-40:]))
            raise ConversionError(f"Apple's runtime could not run the bundle: {reason[:400]}") from error


def _end(child: subprocess.Popen[bytes], scratch: tempfile.TemporaryDirectory[str]) -> None:
    with child:
        child.kill()
    scratch.cleanup()
