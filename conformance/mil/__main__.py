"""Runs Apple's op tests on the simulator, and after a whole run writes the figures into docs/simulator.md."""

import argparse
import importlib.util
import os
import sys
from pathlib import Path

import pytest


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m conformance.mil", description=__doc__)
    parser.add_argument("--sample", type=int, help="run at most this many cases of each test in each precision")
    parser.add_argument("-k", help="run only the tests that match this pytest expression")
    parser.add_argument("--publish", action="store_true", help="write the figures of a sampled run too")
    options, pytest_options = parser.parse_known_args()

    # coremltools reads these as its test modules are imported.
    os.environ.update(PYMIL_TEST_TARGETS="mlprogram", INCLUDE_MIL_FP32_UNIT_TESTS="1", TQDM_DISABLE="1")
    from conformance.mil.figures import figures, publish
    from conformance.mil.plugin import Plugin

    plugin = Plugin(options.sample)
    found = importlib.util.find_spec("coremltools.converters.mil.mil.ops.tests")
    assert found and found.origin
    folder = str(Path(found.origin).parent)
    arguments = [folder, "--rootdir", folder, "--config-file", os.devnull, "-p", "no:cacheprovider", "-q", "--tb=line"]
    status = pytest.main(
        [*arguments, "--disable-warnings", "--show-capture=no", "-k", options.k or "", *pytest_options], [plugin]
    )
    text = figures(plugin.results, options.sample)
    print(text)
    is_whole = (options.sample is None or options.publish) and options.k is None and not pytest_options
    if is_whole and status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        publish(text)
    return status


if __name__ == "__main__":
    sys.exit(main())
