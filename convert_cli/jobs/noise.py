"""Keeps the libraries' logs, warnings and progress bars out of the output."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def libraries(verbose: bool) -> Iterator[None]:
    """Import them inside this, because they also speak on import."""
    with ExitStack() as undo:
        if not verbose:
            undo.enter_context(warnings.catch_warnings(action="ignore"))
            undo.callback(logging.disable, logging.root.manager.disable)
            logging.disable(logging.CRITICAL)
            from transformers.utils import logging as transformers_logging

            if transformers_logging.is_progress_bar_enabled():
                undo.callback(transformers_logging.enable_progress_bar)
                transformers_logging.disable_progress_bar()
        yield
