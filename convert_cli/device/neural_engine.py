"""What is reported to keep a model off the Neural Engine. `package/placement.py` has the rules for single ops.

Each rule names its source, and docs/iphone.md links them. CoreML-LLM is john-rocky/CoreML-LLM.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from convert_cli import tasks
from convert_cli.package import filenames, placement
from convert_cli.package.bundle import Bundle
from convert_cli.package.reader import Package

_MOST_STATES = 2


@dataclass(frozen=True)
class Obstacles:
    # Sentences about the model as a whole.
    general: tuple[str, ...]
    # By function and then by reason, how many ops of each kind. Empty where a flexible shape is in the way of all.
    ops: dict[str, dict[str, Counter[str]]]


def obstacles(bundle: Bundle) -> Obstacles:
    """The packages that a manifest gives to the CPU are left out."""
    whole = bundle.whole
    inputs = [feature for signature in whole.signatures.values() for feature in signature.inputs.values()]
    # coremltools' guide: "Neural Engine With Flexible Input Shapes" in the FAQs.
    if ranged := next((feature for feature in inputs if feature.is_flexible and not feature.choices), None):
        return Obstacles((f"{ranged.name} has a flexible shape. --static makes a form that has none.",), {})
    meant = [package for package in bundle.packages if bundle.compute_units[package.path] != placement.CPU]
    return Obstacles(tuple(_states(bundle)), {name: _by_reason(meant, name) for name in whole.signatures})


def _states(bundle: Bundle) -> Iterator[str]:
    most = max(len(signature.states) for package in bundle.packages for signature in package.signatures.values())
    # CoreML-LLM, docs/MLSTATE_PATTERN.md.
    if most > _MOST_STATES:
        yield f"A package has {most} states. With more than {_MOST_STATES}, predictions are reported to fail there."
    # CoreML-LLM, docs/MLSTATE_MULTIMODAL_PROBE.md.
    elif most > 1 and len(bundle.whole.signatures) > 1:
        yield f"A package has {most} states and several functions. An iPhone is reported to refuse that there."


def _by_reason(packages: Iterable[Package], function: str) -> dict[str, Counter[str]]:
    found: dict[str, Counter[str]] = {}
    for op in (op for package in packages for op in package.functions[function].body.walk()):
        if reason := placement.obstacle(op):
            found.setdefault(reason, Counter())[op.type] += 1
    return dict(sorted(found.items(), key=lambda entry: -entry[1].total()))


def notes(bundle: Bundle) -> tuple[str, ...]:
    """What the user should know after a conversion for the Neural Engine."""
    if not tasks.of(bundle.metadata.settings).interface.for_neural_engine:
        return ()
    if not filenames.is_split(bundle.path):
        return (
            "Its lookups and masks cannot run on the Neural Engine. --max-size puts them in a package for the CPU.",
        )
    others = [package for package in bundle.packages if bundle.compute_units[package.path] == placement.GPU]
    if not others:
        return ()
    reasons = dict.fromkeys(reason for function in others[0].signatures for reason in _by_reason(others, function))
    return (
        f"The manifest gives {len(others)} of the {len(bundle.packages)} packages to the GPU, because they have what "
        f"the Neural Engine is reported not to take: {', '.join(reasons)}.",
    )
