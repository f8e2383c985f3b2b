"""What the gate feeds both sides, and the calls that take it through a package."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from convert_cli.errors import InputError
from convert_cli.parity.passages import PASSAGES
from convert_cli.parity.prompts import Prompt
from convert_cli.runtime import callers
from convert_cli.runtime.callers import Caller
from convert_cli.runtime.interface import Call
from convert_cli.settings import Settings
from convert_cli.source import configuration
from convert_cli.source.model import Source
from convert_cli.source.tokenizer import encode

MOST_PROMPT_TOKENS = 200_000
# A built-in probe that is longer than this is compared at about this many positions.
_COMPARED = 128
_SPREAD = 32
_PREFIXES, _PREFIX_TOKENS = 28, 8192
# A longer context is filled by one caller only: swift-transformers, which reaches one slot further.
_FILLED_BY_BOTH = 512
_NAMES = {"apple": "Apple", "swift": "Swift", "static": "Static"}


@dataclass(frozen=True)
class Probe:
    name: str
    ids: tuple[int, ...]
    # The positions that are compared, ending with the last real token's.
    positions: tuple[int, ...]
    # A fixed-length package gets a mask. A stateful one gets a caller, and the position after each call.
    mask: tuple[int, ...] | None = None
    caller: Caller | None = None
    stops: tuple[int, ...] = ()

    def rows(self) -> list[list[int]]:
        """For each call, the compared positions within it."""
        spans = itertools.pairwise((0, *(self.stops or [len(self.ids)])))
        return [[position - start for position in self.positions if start <= position < stop] for start, stop in spans]

    def calls(self, settings: Settings) -> list[Call]:
        wanted = [[0] * len(rows) if settings.last_logits else rows for rows in self.rows()]
        if self.caller is None:
            return [Call(callers.fixed(self.ids, self.mask or ()), wanted[0])]
        return [
            callers.cached(settings, self.caller, self.ids[start:stop], start, rows)
            for (start, stop), rows in zip(itertools.pairwise((0, *self.stops)), wanted, strict=True)
        ]

    def next_ids(self) -> list[int]:
        """The token that follows each compared position, or -1 after the last."""
        return [self.ids[position + 1] for position in self.positions[:-1]] + [-1]

    def suited_to(self, settings: Settings) -> "Probe":
        """A static package takes few tokens per call, and --last-logits answers for only the last of each."""
        stops = self.stops
        if settings.static:
            most = settings.static_counts["prefill"]
            starts = (range(start, stop, most) for start, stop in itertools.pairwise((0, *stops)))
            stops = (*itertools.chain(*starts), len(self.ids))[1:]
        ends = tuple(stop - 1 for stop in stops) or self.positions[-1:]
        return dataclasses.replace(self, stops=stops, positions=ends if settings.last_logits else self.positions)


def build(source: Source, settings: Settings, prompts: Sequence[Prompt] = ()) -> tuple[Probe, ...]:
    """The built-in probes, and then one for each prompt."""
    size, tokenizer = settings.tokens, source.tokenizer
    windows = [window for window in configuration.windows(source.config) if window < size]
    texts = [_text(source, number, size) for number in range(len(PASSAGES))]
    pad = tokenizer.pad_token_id or 0
    if pad >= source.config.get_text_config().vocab_size:
        pad = 0
    if settings.context:
        probes = _stateful(texts, size, windows, ("static",) if settings.static else ("apple", "swift"))
    else:
        probes = _fixed(texts, size, windows, pad) + (_prefixes(texts, size, pad) if settings.last_logits else [])

    spread = _spread(source, min(size, _SPREAD))
    every = range(len(spread))
    caller: Caller = "static" if settings.static else "swift"
    name = "vocabulary"
    probes.append(
        _fed(name, spread, caller, [1], every) if settings.context else _padded(name, spread, size, pad, every)
    )

    total = 0
    for number, prompt in enumerate(prompts):
        ids = encode(tokenizer, prompt.content, f"the prompt on line {prompt.line}")
        if len(ids) > size:
            raise InputError(
                f"The prompt on line {prompt.line} has {len(ids)} tokens, and the package holds {size}.",
                f"Shorten it, or convert with a larger --{'context' if settings.context else 'length'}.",
            )
        if (total := total + len(ids) if settings.context else total + size) > MOST_PROMPT_TOKENS:
            raise InputError(f"The prompts pass the limit of {MOST_PROMPT_TOKENS:,} tokens.", "Split the file.")
        name, every = f"line {prompt.line}", range(len(ids))
        caller = "static" if settings.static else "apple" if number % 2 else "swift"
        probes.append(_fed(name, ids, caller, [1], every) if settings.context else _padded(name, ids, size, pad, every))
    if max(max(probe.ids) for probe in probes) >= source.config.get_text_config().vocab_size:
        raise InputError(f"The tokenizer of {source.location} has tokens that the model lacks.", "Use the model's own.")
    return tuple(probe.suited_to(settings) for probe in probes)


def _text(source: Source, first: int, size: int) -> list[int]:
    """`size` tokens that begin with one passage and go round the others."""
    text = "".join(PASSAGES[first:] + PASSAGES[:first])
    opening, again = source.tokenizer.encode(text), source.tokenizer.encode(text, add_special_tokens=False)
    if not again:
        raise InputError(f"The tokenizer of {source.location} turns text into no tokens.", "Use the model's own.")
    return list(itertools.islice(itertools.chain(opening, itertools.cycle(again)), size))


def _spread(source: Source, count: int) -> list[int]:
    """A text's first token, then tokens from all over the vocabulary: a passage reaches few parts of a large table."""
    tokenizer, top = source.tokenizer, source.config.get_text_config().vocab_size
    special, top = set(tokenizer.added_tokens_decoder), min(top, tokenizer.vocab_size)
    ordinary = [token for token in range(top) if token not in special] or [0]
    return _text(source, 0, 1) + [ordinary[len(ordinary) * step // (count - 1) - 1] for step in range(1, count)]


def _sample(count: int, windows: Sequence[int]) -> list[int]:
    """Both ends, the edge of each window, and an even spread between."""
    if count <= _COMPARED:
        return list(range(count))
    edges = (position for window in windows for position in range(window - 4, window + 12))
    chosen = {*range(16), *range(0, count, count // 32), *edges, *range(count - 64, count)}
    return sorted(position for position in chosen if 0 <= position < count)


def _padded(name: str, ids: list[int], size: int, pad: int, positions: Iterable[int], left: bool = False) -> Probe:
    before, after = (size - len(ids), 0) if left else (0, size - len(ids))
    mask = (0,) * before + (1,) * len(ids) + (0,) * after
    return Probe(name, (*[pad] * before, *ids, *[pad] * after), tuple(before + at for at in positions), mask)


def _fixed(texts: list[list[int]], size: int, windows: list[int], pad: int) -> list[Probe]:
    # The right padding is the longer one, to outlast a sliding window and leave rows with nothing to attend to.
    shapes = [("unpadded", size, False), ("padded left", size * 5 // 8, True), ("padded right", size * 3 // 8, False)]
    shapes += [("past the window", min(size, windows[-1] + 64), False)] if windows else []
    return [
        _padded(name, text[:count], size, pad, _sample(count, windows), left)
        for (name, count, left), text in zip(shapes, texts, strict=False)
        if count
    ]


def _prefixes(texts: list[list[int]], size: int, pad: int) -> list[Probe]:
    """With --last-logits a fixed-length probe gives one position, and a mean needs more than a few."""
    count = min(_PREFIXES, size - 1, _PREFIX_TOKENS // size)
    lengths = (min(size, _COMPARED) * step // (count + 1) for step in range(1, count + 1))
    return [
        _padded(f"first {length} tokens", text[:length], size, pad, range(length))
        for length, text in zip(lengths, itertools.cycle(texts))
    ]


def _fed(
    name: str, ids: list[int], caller: Caller, last_calls: list[int], positions: Iterable[int], longest: int = 0
) -> Probe:
    """A prompt, in one call if it is no longer than `longest`, and then calls of the given sizes."""
    tail = [len(ids) - taken for taken in itertools.accumulate([0, *reversed(last_calls)]) if taken < len(ids)]
    step = max(longest, callers.CHUNK)
    return Probe(name, tuple(ids), tuple(positions), None, caller, tuple(sorted({*range(step, tail[-1], step), *tail})))


def _stateful(texts: list[list[int]], size: int, windows: list[int], who: Sequence[Caller]) -> list[Probe]:
    probes = []
    # A prompt that is itself longer than the narrowest window, then a second chunk, then single tokens.
    past = min(size, max(40, windows[0] + 8 if windows else 0) + 24)
    for caller, text in zip(who, texts, strict=False):
        name, count = _NAMES[caller], 64 if caller == "swift" and past > _COMPARED else past
        calls = [min(16, count // 3), *[1] * min(8, count // 3)]
        probes.append(_fed(f"{name}: chunks", text[:count], caller, calls, _sample(count, windows), longest=count))
        count = min(size, 12)
        probes.append(_fed(f"{name}: one by one", texts[2][:count], caller, [1] * count, range(count)))
        if caller != "apple" or size <= _FILLED_BY_BOTH:
            # A short chunk here has its padding past the end of a static package's context.
            calls = [3] * (caller == "static") + [1] * 4
            probes.append(_fed(f"{name}: full context", texts[3], caller, calls, _sample(size, windows)))
    return probes
