"""The inputs that apps give a package."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from convert_cli.runtime.interface import Feed

# Apple's Llama 3.1 article, and swift-transformers.
Caller = Literal["apple", "swift"]

# Long texts go in by this many tokens, which bounds the memory of attention and of the logits.
CHUNK = 256


def fixed(ids: Sequence[int], mask: Sequence[int]) -> Feed:
    return {"inputIds": np.array([ids], np.int32), "attentionMask": np.array([mask], np.int32)}


def stateful(caller: Caller, ids: Sequence[int], earlier: int) -> Feed:
    seen = earlier + len(ids)
    if caller == "swift":
        mask = np.zeros((1, seen + 1), np.float16)
    else:
        mask = np.triu(np.full((len(ids), seen), -np.inf, np.float16), earlier + 1)
    return {"inputIds": np.array([ids], np.int32), "causalMask": mask[None, None]}
