"""What the forms say about replies, as visible text."""

import os
from collections.abc import Sequence

from convert_cli.parity.record import AnyVariant, ComparedReply
from convert_cli.report import numbers
from convert_cli.report.sentences import Name, Sentence
from convert_cli.report.text import quoted, visible


def matching(variant: AnyVariant) -> str:
    return f"{sum(reply.parting is None for reply in variant.replies)}/{len(variant.replies)}"


def ranked(variant: AnyVariant) -> list[ComparedReply]:
    """The failing replies, then those that differ, the user's before the built-in ones."""
    return sorted(variant.replies, key=lambda one: (one.verdict != "fail", one.parting is None, one.verdict is None))


def sides(reply: ComparedReply) -> Sequence[tuple[str, str, str]]:
    """For each side: its name, the text that both have, and the rest. An ellipsis ends a reply that was stopped."""
    shared = os.path.commonprefix([reply.reference, reply.package])  # noqa: RUF071
    both = (("PyTorch", reply.reference, reply.reference_ends), ("package", reply.package, reply.package_ends))
    if reply.parting is None:
        return [(name, visible(text) + "\N{HORIZONTAL ELLIPSIS}" * (not ends), "") for name, text, ends in both]
    return [
        (name, visible(shared), visible(text[len(shared) :]) + "\N{HORIZONTAL ELLIPSIS}" * (not ends))
        for name, text, ends in both
    ]


def parting(reply: ComparedReply) -> Sentence:
    if not (at := reply.parting):
        return ("The replies match.",)
    return (
        f"They part at token {at.index + 1}, where PyTorch gives ",
        Name(quoted(at.expected)),
        f" {numbers.share(at.expected_probability)} and the package's ",
        Name(quoted(at.actual)),
        f" {numbers.share(at.actual_probability)}.",
    )
