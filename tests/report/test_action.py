"""The GitHub action's gate step, run as a runner would, around a stand-in for the command."""

import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

ACTION = yaml.safe_load((Path(__file__).parents[2] / "action.yml").read_text())
SCRIPTS = {step["id"]: step["run"] for step in ACTION["runs"]["steps"] if "run" in step}

COMMAND = """#!/bin/sh
printf '%s\\n' "$@" >arguments
echo "token: $HF_TOKEN"
for word; do case $word in *.md) [ "$STATUS" -gt 1 ] || echo "the report" >"$word" ;; esac; done
exit "$STATUS"
"""


@pytest.fixture
def run(tmp_path):
    command = tmp_path / "a runner/coreml-convert/bin/coreml-convert"
    command.parent.mkdir(parents=True)
    command.write_text(COMMAND)
    command.chmod(0o755)

    def run(arguments, status=0, **variables):
        environment = {
            "PATH": os.environ["PATH"],
            "RUNNER_TEMP": str(tmp_path / "a runner"),
            "GITHUB_OUTPUT": "outputs",
            "GITHUB_STEP_SUMMARY": "summary",
            "ARGUMENTS": arguments,
            "STATUS": str(status),
            **variables,
        }
        shell = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", SCRIPTS["gate"]]
        result = subprocess.run(shell, env=environment, cwd=tmp_path, capture_output=True, text=True)
        return SimpleNamespace(
            status=result.returncode,
            log=result.stdout.splitlines(),
            outputs=dict(line.split("=", 1) for line in (tmp_path / "outputs").read_text().splitlines()),
            summary=(tmp_path / "summary").read_text(),
        )

    return run


def test_no_script_has_an_expression_in_it():
    assert [name for name, script in SCRIPTS.items() if "${{" not in script] == ["install", "gate"]


@pytest.mark.parametrize(
    ("status", "verdict", "summary"),
    [(0, "pass", "the report"), (1, "fail", "the report"), (2, "error", "status 2"), (3, "error", "status 3")],
)
def test_the_status_is_kept_and_the_summary_written(run, status, verdict, summary):
    result = run("gpt2", status)
    assert (result.status, result.outputs["status"], result.outputs["verdict"]) == (status, str(status), verdict)
    assert summary in result.summary


def test_arguments_are_split_and_never_expanded(run, tmp_path):
    reports = run("verify 'my model.mlpackage'\n  --prompts \"$(echo a)\" $PATH * ;\n").outputs["reports"]
    words = (tmp_path / "arguments").read_text().splitlines()
    assert words[:7] == ["verify", "my model.mlpackage", "--prompts", "$(echo a)", "$PATH", "*", ";"]
    assert words[8::2] == [f"{reports}/report.{form}" for form in ("json", "md", "html", "xml")]


@pytest.mark.parametrize("arguments", ["", " \n", "verify 'unclosed"])
def test_bad_arguments_are_a_usage_error(run, arguments, tmp_path):
    assert run(arguments).status == 2
    assert not (tmp_path / "arguments").exists()


def test_the_token_input_wins_and_its_absence_keeps_the_jobs(run):
    assert "token: input" in run("gpt2", TOKEN="input", HF_TOKEN="job").log
    assert "token: job" in run("gpt2", TOKEN="", HF_TOKEN="job").log


def test_workflow_commands_are_off_while_the_gate_prints(run):
    first, *_, last = run("gpt2", 1).log
    assert last == f"::{first.removeprefix('::stop-commands::')}::"
