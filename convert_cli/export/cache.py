"""A transformers cache whose keys and values live in Core ML states.

The states never enter torch.export. One functional op stands for "write these, and read what attention may see". Its
first argument is a handle, which is a scalar buffer that names the cache. `assemble/joined_caches.py` later moves the
caches into the package's states.
"""

import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph
from transformers import cache_utils

from convert_cli.errors import ConversionError
from convert_cli.export import recurrent


@torch.library.custom_op("convert::extend", mutates_args=())
def extend(
    state: torch.Tensor, new: torch.Tensor, begin: torch.Tensor, end: torch.Tensor, oldest: torch.Tensor, span: int
) -> torch.Tensor:
    """Writes `new` to positions `begin:end`, and returns `span` positions from `oldest` on. `corner` makes a bound."""
    raise NotImplementedError


@torch.library.custom_op("convert::corner", mutates_args=())
def corner(position: int) -> torch.Tensor:
    """The slice bound `[0, 0, position, 0]`. It is a tensor so that all layers can share it."""
    raise NotImplementedError


@torch.library.custom_op("convert::text_start", mutates_args=())
def text_start(state: torch.Tensor, begin: int, count: int, mask: torch.Tensor) -> torch.Tensor:
    """The cache position of the text's first token: 0 for Apple's caller, and 1 for swift-transformers.

    The first call of a text decides it, and the state remembers it. This body computes what such a first call does.
    """
    return torch.tensor([min(begin, 1)])


extend.register_fake(lambda state, new, begin, end, oldest, span: new.new_empty(*new.shape[:2], span, new.shape[3]))
corner.register_fake(lambda position: torch.empty(4, dtype=torch.int32))
text_start.register_fake(lambda state, begin, count, mask: torch.empty(1, dtype=torch.int64))

EXTEND = torch.ops.convert.extend.default
CORNER = torch.ops.convert.corner.default
TEXT_START = torch.ops.convert.text_start.default


FIXED_INSTEAD = "Give --length N for a fixed-length package."
# How the handles' names begin. swift-transformers knows a stateful model by states with the first two names.
KEYS, VALUES, FLAG = "keyCache", "valueCache", "slotZeroUsed"
_WINDOW_MASKS = {"create_sliding_window_causal_mask", "create_chunked_causal_mask", "create_masks_for_generate"}
_KNOWN_LAYERS = (
    cache_utils.DummyLayer,
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)


@dataclass(frozen=True)
class CachePositions:
    """The slots that one call writes, and those that a layer reads."""

    begin: Any
    end: Any
    oldest: Any
    span: int
    # Where a slot's number is not its position, as in a ring: the first new token's position, and what to add to the
    # number of each key that is read to get its position.
    first_token: torch.Tensor | None = None
    key_offsets: torch.Tensor | None = None

    def corners(self) -> tuple[torch.Tensor, ...]:
        return tuple(map(CORNER, (self.begin, self.end, self.oldest)))


class _Layer(cache_utils.CacheLayerMixin):
    def __init__(
        self, handles: list[torch.Tensor], positions: CachePositions, corners: tuple[torch.Tensor, ...], like: Any
    ) -> None:
        cache_utils.CacheLayerMixin.__init__(self)
        self.handles, self.positions, self.corners = handles, positions, corners
        self.is_initialized, self.is_sliding = True, like.is_sliding
        # Llama 3.2 Vision's cross-attention takes empty keys to mean that there was no image.
        self.keys = torch.empty(0)

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """Core ML makes the states."""

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
        pairs = zip(self.handles, (keys, values), strict=True)
        return tuple(EXTEND(handle, new, *self.corners, self.positions.span) for handle, new in pairs)

    def get_mask_sizes(self, query_length: int) -> tuple[int, Any]:
        reach = self.positions
        return reach.span, reach.oldest if reach.key_offsets is None else reach.key_offsets

    def get_seq_length(self) -> Any:
        return self.positions.begin if self.positions.first_token is None else self.positions.first_token

    def get_max_length(self) -> int:
        return -1


class _HybridLayer(_Layer, recurrent.Layer):
    def __init__(self, attention: _Layer, recurrence: recurrent.Layer) -> None:
        self.__dict__.update(vars(recurrence) | vars(attention))


class States(torch.nn.Module):
    """The handles of a model's states. transformers' own cache for the model tells which layers keep one."""

    def __init__(self, model: torch.nn.Module, capacity: int) -> None:
        super().__init__()
        self.config = model.config
        # A config may name a window that the model's masks ignore, and then a layer sees every position.
        files = {type(module).__module__ for module in model.modules()}
        slides = any(not _WINDOW_MASKS.isdisjoint(vars(sys.modules[name])) for name in files)
        self.names: dict[int, list[str]] = {}
        self.windows: dict[int, int] = {}
        self.recurrent: dict[int, dict[tuple[str, int], recurrent.Kept]] = {}
        for number, layer in enumerate(self.stock_cache().layers):
            if type(layer) not in _KNOWN_LAYERS:
                raise ConversionError(
                    f"Layer {number} keeps a kind of cache ({type(layer).__name__}) that has no stateful form here.",
                    FIXED_INSTEAD,
                )
            if isinstance(layer, cache_utils.LinearAttentionLayer):
                self.recurrent[number] = {}
            if isinstance(layer, cache_utils.DynamicLayer):
                self.names[number] = [f"{KEYS}_{number}", f"{VALUES}_{number}"]
                if slides and layer.is_sliding and layer.sliding_window < capacity:
                    self.windows[number] = layer.sliding_window
        for name in [FLAG, *(name for pair in self.names.values() for name in pair)]:
            self.register_buffer(name, torch.zeros(()))

    def stock_cache(self) -> Any:
        try:
            return cache_utils.DynamicCache(config=self.config)
        except (AttributeError, KeyError) as error:
            raise ConversionError(
                f"transformers has no standard cache for this model: {error}.", FIXED_INSTEAD
            ) from error

    def add_recurrent(self, used: Any) -> None:
        """Adds the recurrent states that `used`, one of transformers' own caches, holds after a call."""
        for number, states in self.recurrent.items():
            states |= recurrent.kept_by(used.layers[number], number)
            for kept in states.values():
                self.register_buffer(kept.name, torch.zeros(()))

    def check_use(self, graph: Graph) -> None:
        writes = (node for node in graph.nodes if node.target in (EXTEND, recurrent.STORE))
        written = Counter(str(node.all_input_nodes[0].target).rpartition(".")[2] for node in writes)
        if len(written) < 2:
            raise ConversionError("The model keeps nothing in the cache that transformers makes for it.", FIXED_INSTEAD)
        if max(written.values()) > 1:
            raise ConversionError("The model writes to one layer's cache more than once in a call.", FIXED_INSTEAD)

    def cache(self, positions: Mapping[int | None, CachePositions], continues: torch.Tensor | None = None) -> Any:
        """`positions` is keyed by the sliding window, with None for the layers that see everything.

        `continues` is 0 if the call starts a text, and otherwise 1.
        """
        corners = {window: reach.corners() for window, reach in positions.items()}
        cache = self.stock_cache()
        for number, names in self.names.items():
            window, handles = self.windows.get(number), [self.get_buffer(name) for name in names]
            cache.layers[number] = _Layer(handles, positions[window], corners[window], like=cache.layers[number])
        for number, states in self.recurrent.items():
            held = {key: (self.get_buffer(kept.name), kept) for key, kept in states.items()}
            layer = recurrent.Layer(held, continues, positions[None].begin)
            cache.layers[number] = _HybridLayer(cache.layers[number], layer) if number in self.names else layer
        return cache
