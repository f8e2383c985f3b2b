"""Apple's tests that the simulator fails on purpose. A failure is one of these only if its message matches too."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Departure:
    test: str
    message: str
    reason: str


DEPARTURES = (
    Departure(
        "test_ios17_invalid_indices",
        "is out of range for a dimension",
        "An index out of range is an error here. The tests expect Core ML's own message, or some wrong result.",
    ),
    Departure(
        "TestFill::test_builder_to_backend_symbolic",
        r"and fp\d+\[\?\] is declared",
        "A tensor whose rank is known only at run time is refused.",
    ),
    Departure(
        "TestNormalizationBatchNorm.*precision='fp32'",
        "must have the same data type as the named input `epsilon`",
        "coremltools gives an fp16 `batch_norm` an fp32 default epsilon, which the op's definition forbids.",
    ),
    Departure(
        "TestNormalizationLocalResponseNorm::test_builder_to_backend_smoke.*precision='fp32'",
        "Not equal to tolerance",
        "For rank 3, `local_response_norm` follows its definition, with channels second. One test has them first.",
    ),
    Departure(
        "TestResample.*precision='fp32'",
        r"assert \d == \d",
        "After comparing, the test counts the casts that only an fp16 conversion has.",
    ),
)


def departure(test: str, message: str) -> Departure | None:
    return next((each for each in DEPARTURES if re.search(each.test, test) and re.search(each.message, message)), None)
