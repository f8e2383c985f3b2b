import gc

import pytest

import convert_cli
from convert_cli.jobs import garbage


@pytest.mark.parametrize("job", [convert_cli.convert, convert_cli.compare, convert_cli.verify])
@pytest.mark.parametrize(("own", "during"), [(123, garbage.THRESHOLD), (0, 0)])
def test_a_job_holds_the_collector_back_and_then_restores_it(job, own, during, tmp_path):
    def progress(*_):
        raise LookupError(gc.get_threshold())

    (tmp_path / "model").mkdir()
    options = {"output": tmp_path / "a.mlpackage"} if job is convert_cli.convert else {}
    before = gc.get_threshold()
    gc.set_threshold(own, 4, 5)
    try:
        with pytest.raises(LookupError) as raised:
            job(tmp_path / "model", progress=progress, **options)
        assert (raised.value.args[0], gc.get_threshold()) == ((during, 4, 5), (own, 4, 5))
    finally:
        gc.set_threshold(*before)
