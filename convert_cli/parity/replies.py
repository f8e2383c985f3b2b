"""Both sides' replies to each prompt, as a report shows them.

The package has been fed PyTorch's reply, so its own greedy reply is the same up to the first token that it predicts
otherwise. Only from there does it have to write.
"""

from collections.abc import Collection, Sequence

from convert_cli import tasks
from convert_cli.calls import Runtime
from convert_cli.package.saved import Saved
from convert_cli.parity.limits import REPLY_TOKENS
from convert_cli.parity.metrics import Metrics
from convert_cli.parity.observation import Against
from convert_cli.parity.record import ComparedReply, Parting
from convert_cli.parity.reference import Reference
from convert_cli.progress import Progress
from convert_cli.tasks.decoding import Decoder
from convert_cli.tasks.probes import Probe, reply_rows

# Each token that the package writes reads all of it. It writes at most this many, and reads at most this much.
_WRITTEN_TOKENS, _READ_BYTES = 1024, 200 * 10**9


def collect(
    against: Against, failed: Collection[str], bundle: Saved, runtime: Runtime, progress: Progress
) -> tuple[ComparedReply, ...]:
    """`failed` names the probes whose replies broke the limit. The package finishes those first."""
    rows = reply_rows(against.reference.probes)
    writer = _Writer(bundle, runtime, progress)
    replies = {
        probe: _reply(probe, against.metrics[rows[probe]], probe.name in failed, against.reference, writer)
        for probe in sorted(rows, key=lambda probe: (probe.name not in failed, not probe.line))
    }
    return tuple(replies[probe] for probe in rows)


class _Writer:
    def __init__(self, bundle: Saved, runtime: Runtime, progress: Progress) -> None:
        self._metadata, self._runtime, self._progress = bundle.metadata, runtime, progress
        self._budget = min(_WRITTEN_TOKENS, _READ_BYTES // bundle.bytes)

    def has_ended(self, reply: Sequence[int]) -> bool:
        return bool(reply) and reply[-1] in self._metadata.stop_ids

    def finish(self, probe: Probe, prompt: list[int], reply: list[int], length: int) -> list[int]:
        """The package's reply, continued until it ends or has `length` tokens, as far as the budget allows."""
        settings = self._metadata.settings
        length = min(length, len(reply) + self._budget, settings.tokens - len(prompt) + 1)
        decoder = Decoder(self._runtime, tasks.of_text(settings), can_rewind=False, caller=probe.caller or "swift")
        while len(reply) < length and not self.has_ended(reply):
            self._progress("Writing the package's replies")
            reply = [*reply, int(decoder.logits_after(prompt + reply).argmax())]
            self._budget -= 1
        return reply


def _reply(probe: Probe, metrics: Metrics, has_failed: bool, reference: Reference, writer: _Writer) -> ComparedReply:
    start = probe.prompt_positions[-1] + 1
    expected, actual = metrics.expected_id.tolist(), metrics.actual_id.tolist()
    # The reply ends early where the reference's own pass does not confirm the draft.
    drafted = probe.ids[start : probe.positions[-1] + 1]
    expected = expected[: _shared(expected, drafted) + 1]
    is_sound = bool(metrics.is_finite.all())
    at = min(_shared(expected, actual), len(expected) if is_sound else int(metrics.is_finite.int().argmin()))

    parting, written = None, expected
    if at < len(expected):
        chances = float(metrics.expected_probability[at]), float(metrics.actual_probability[at])
        parting = Parting(at, reference.decode(expected[at]), reference.decode(actual[at]), *chances)
        written = actual[: at + bool(metrics.is_finite[at])]
        if is_sound:
            length = REPLY_TOKENS if probe.line else len(expected)
            written = writer.finish(probe, list(probe.ids[:start]), written, length)

    def text(reply: list[int]) -> str:
        return reference.continuation(probe.ids[:start], reply[: len(reply) - writer.has_ended(reply)])

    return ComparedReply(
        probe=probe.name,
        prompt=probe.prompt or "",
        reference=text(expected),
        package=text(written),
        verdict="fail" if has_failed else "pass" if probe.line else None,
        parting=parting,
        reference_ends=writer.has_ended(expected),
        package_ends=writer.has_ended(written),
    )


def _shared(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens the two begin with alike."""
    pairs = list(zip(first, second, strict=False))
    return next((at for at, (one, other) in enumerate(pairs) if one != other), len(pairs))
