"""Lets the gate tell a near tie in a mixture's router from a fault in the conversion.

Rounding may send a token to another expert than PyTorch does, and the logits then differ by far more than rounding. So
the reference runs again, and takes the package's experts wherever its own scores show a near tie. It keeps its own
scores, weights and code, every position is still compared, and any other choice still fails.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from convert_cli import backends
from convert_cli.calls import Run, Watcher
from convert_cli.package.saved import Choice, Saved
from convert_cli.parity.reference import Reference
from convert_cli.tasks.probes import Probe


class RouterWatch:
    """Collects the experts that the package chooses."""

    def __init__(self, bundle: Saved, probes: Sequence[Probe], runs: Sequence[Run]) -> None:
        self._probes, self._runs = probes, runs
        self._choices = backends.of(bundle.metadata.settings).choices(bundle)
        # The chosen experts as `[tokens, experts]`, by choice and then by run and call.
        self._chosen: dict[Choice, dict[tuple[int, int], Tensor]] = defaultdict(dict)
        # How many times `followed` took the package's choice in place of the reference's own.
        self.ties = 0

    def watchers(self) -> dict[str, Watcher]:
        return {name: self._watcher(choice) for name, choice in self._choices.items()}

    def _watcher(self, choice: Choice) -> Watcher:
        def watch(run: int, call: int, indices: Tensor) -> None:
            tokens = self._runs[run][call].tokens
            if indices.numel() % tokens == 0:
                self._chosen[choice][run, call] = indices.reshape(tokens, -1).long()

        return watch

    def followed(self, reference: Reference, tie_margin: float) -> Reference:
        """Runs the reference again with the package's near ties. Call it after the runtime's first logits."""
        if not self._chosen or reference.rerun is None:
            return reference
        return reference.rerun(
            lambda model, batch, span: _Following(self, self._tables(batch, span), tie_margin).within(model)
        )

    def advice(self, reference: Reference) -> list[str]:
        """What to tell the user about a failure that a near tie may explain."""
        if not self._choices or (self._chosen and reference.rerun):
            return []
        return [
            "This model routes tokens to experts, and rounding may have broken a near tie. "
            "Only --runtime simulator, with the model itself, tells that from a fault."
        ]

    def _tables(self, batch: list[int], span: range) -> dict[Choice, Tensor]:
        """Each router's choices for a batch, as `[probes * tokens, choices]`. Past a probe's end they are -1."""
        tables = {}
        for choice, calls in self._chosen.items():
            counts = {part.shape[1] for part in calls.values()}
            if len(counts) > 1 or len(calls) < sum(map(len, self._runs)):
                continue
            table = torch.full((len(batch), max(len(self._probes[run].ids) for run in batch), counts.pop()), -1)
            for member, run in enumerate(batch):
                probe = self._probes[run]
                for call, (start, stop) in enumerate(probe.call_spans()):
                    table[member, start:stop] = calls[run, call][: stop - start]
            tables[choice] = table[:, span].flatten(0, 1)
        return tables


class _Following(TorchFunctionMode):
    """Gives each of the model's routers the package's choices, wherever they are near ties."""

    def __init__(self, watch: RouterWatch, tables: dict[Choice, Tensor], tie_margin: float) -> None:
        super().__init__()
        self._watch, self._tables, self._tie_margin = watch, tables, tie_margin
        self._running: list[str] = []
        self._counts: Counter[str] = Counter()

    @contextmanager
    def within(self, model: torch.nn.Module) -> Iterator[None]:
        routers = {router for router, _ in self._tables}
        with self, ExitStack() as hooks:
            for path, module in model.named_modules():
                if path in routers:
                    hooks.enter_context(module.register_forward_pre_hook(lambda *_, at=path: self._running.append(at)))
                    hooks.enter_context(module.register_forward_hook(lambda *_, at=path: self._running.remove(at)))
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func not in (torch.topk, Tensor.topk) or not self._running:
            return result
        router, scores, own = self._running[-1], args[0], result[1]
        theirs = self._tables.get((router, self._counts[router]))
        self._counts[router] += 1
        if theirs is None or theirs.numel() != own.numel() or own.shape[:-1] != scores.shape[:-1]:
            return result
        chosen = self._choose(scores, own, theirs.view(own.shape))
        return type(result)((scores.gather(-1, chosen), chosen))

    def _choose(self, scores: Tensor, own: Tensor, theirs: Tensor) -> Tensor:
        ordered = theirs.sort().values
        is_valid = (ordered[..., 0] >= 0) & (ordered[..., -1] < scores.shape[-1]) & (ordered.diff() > 0).all(-1)
        theirs = theirs.where(is_valid[..., None], own)
        # The package's choice is a near tie if no expert that it left out beats one that it took by more than the
        # margin.
        taken, left_out = scores.gather(-1, theirs), scores.scatter(-1, theirs, -torch.inf)
        tie = self._tie_margin * _magnitude(scores)
        follows = (left_out.amax(-1) <= taken.amin(-1) + tie) & (theirs.sort().values != own.sort().values).any(-1)
        self._watch.ties += int(follows.sum())
        return theirs.where(follows[..., None], own)


def _magnitude(scores: Tensor) -> Tensor:
    """The largest magnitude in each row, ignoring the scores that a mask has hidden."""
    return scores.abs().where(scores.abs() < 1e4, 0).amax(-1)
