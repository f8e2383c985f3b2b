"""`convert bench` on a folder with an image encoder, with a stand-in for Core ML."""

from convert_cli.jobs import bench
from convert_cli.progress import silent
from tests.device.test_bench import uneven  # noqa: F401


def test_the_encoder_gets_rows_of_its_own(checked, request):
    path = checked("idefics3").path
    request.getfixturevalue("uneven")
    results = bench.bench(path, ["cpu-and-gpu", "cpu-only"], 60, False, silent).results
    rows = [(bool(one.part), bool(one.failure), one.error is None) for one in results]
    assert rows == [(False, False, True), (False, True, True), (True, False, False), (True, True, False)]
