"""python -m conformance.aten [OP ...]: exits with 1 on any wrong result, or if too few cases convert."""

import argparse
import dataclasses
import gc
import logging
import os
import sys
import warnings
from collections import Counter
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "ops.md"
LEAST_CONVERTED = 0.98
TARGETS = ("iOS16", "iOS17", "iOS18", "iOS26")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m conformance.aten", description=__doc__)
    parser.add_argument("ops", nargs="*", help="overloads, such as add.Tensor; with any, the page is not written")
    parser.add_argument("--most", type=int, help="cases for each op (default: all)")
    parser.add_argument("--target", choices=TARGETS, default="iOS18")
    parser.add_argument("--journal", type=Path, help="a folder that keeps outcomes, and from which a sweep continues")
    return parser.parse_args()


def main() -> int:
    options = _options()
    # coremltools reads this as it is imported.
    os.environ["TQDM_DISABLE"] = "1"
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    import coremltools as ct

    from conformance.aten import catalogue, page, sweep, trial
    from conformance.aten.trial import Verdict

    if unknown := set(options.ops) - catalogue.core_ops().keys():
        print(f"Not core ops: {', '.join(sorted(unknown))}", file=sys.stderr)
        return 2
    everything = {op: sweep.cases_of(op) for op in options.ops or catalogue.core_ops()}
    cases = [case for own in everything.values() for case in own[: options.most]]
    # PyTorch's samples are a large heap, which the collector would scan again and again.
    gc.freeze()
    gc.set_threshold(200_000)

    def show(case: sweep.Case, outcome: trial.Outcome) -> None:
        if outcome.verdict in (Verdict.FAILED, Verdict.WRONG, Verdict.UNEXPORTED):
            print(f"{outcome.verdict.value}: {case}: {case.sample}: {outcome.reason}", flush=True)

    def run(name: str, converter: trial.Converter, cases: list[sweep.Case], *report: object) -> page.Outcomes:
        journal = None
        if options.journal:
            options.journal.mkdir(parents=True, exist_ok=True)
            journal = options.journal / f"{name}-{options.target}.jsonl"
        return sweep.run(cases, dataclasses.replace(converter, target=ct.target[options.target]), journal, *report)

    ours = run("patched", trial.PATCHED, cases, show)
    counts = Counter(outcome.verdict for outcome in ours.values())
    print(", ".join(f"{counts[verdict]} {verdict.value}" for verdict in Verdict), flush=True)
    unproven = everything.keys() - {case.op for case, outcome in ours.items() if outcome.verdict == Verdict.PASSED}
    if unproven:
        print(f"No case passed for {', '.join(sorted(unproven))}", flush=True)
    if not options.ops:
        command = "python -m conformance.aten" + (f" --most {options.most}" if options.most else "")
        total = sum(map(len, everything.values()))
        stock = run("stock", trial.STOCK, page.within_core_ml(ours))
        PAGE.write_text(page.render(ours, stock, total, command, options.target))
    too_few = counts[Verdict.PASSED] < LEAST_CONVERTED * page.expressible(counts)
    return int(bool(counts[Verdict.WRONG] or unproven or too_few))


if __name__ == "__main__":
    sys.exit(main())
