"""Progress where there is no terminal."""

from types import SimpleNamespace

from convert_cli.cli import console


def test_a_log_tells_how_far_a_long_stage_is(capsys, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(console, "time", clock)
    with console.progress() as report:
        for now in range(50):
            report("Calibrating", now, 50)
        report("Saving")
    lines = ["Calibrating", "Calibrating: 40% after 20 s", "Calibrating: 80% after 40 s", "Saving"]
    assert capsys.readouterr().err.splitlines() == lines
