"""``python -m torchsparsefix check``."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch

import torchsparsefix
from torchsparsefix._primitives import backends
from torchsparsefix._selftest import isolation
from torchsparsefix._selftest.case import Case, Group, require
from torchsparsefix._selftest.cases import GROUPS
from torchsparsefix._selftest.command import main

_damage = []


def passes(device):
    os.write(1, b"native code may print\n")


def is_wrong(device):
    require(False, "got 3, not 4")


def raises(device):
    raise KeyError("no such kernel")


def crashes(device):
    os.kill(os.getpid(), signal.SIGSEGV)


def exits(device):
    os._exit(0)


def hangs(device):
    time.sleep(600)


def crashes_on_stock(device):
    if not torchsparsefix.is_patched():
        crashes(device)


def damages_silently(device):
    _damage.append(device)


def damages_and_fails(device):
    damages_silently(device)
    is_wrong(device)


def is_wrong_if_damaged(device):
    require(not _damage, "the process is damaged")


def crashes_if_damaged(device):
    if _damage:
        crashes(device)


def cases(*bodies, **options):
    return [Case(body, f"symptom of {body.__name__}", "right", **options) for body in bodies]


def groups(*bodies):
    group = Group("Made up")
    group.cases += cases(*bodies)
    return [group]


def statuses(cases, patched=False, seconds=60):
    return [outcome.status for outcome in isolation.run(cases, "cpu", patched, seconds)]


def test_the_command_runs_the_whole_catalogue(device, tmp_path):
    command = [sys.executable, "-m", "torchsparsefix", "check", "--device", device, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert report["passed"] and report["device"] == device
    assert report["torch"] == torch.__version__
    assert report["torchsparsefix"] == torchsparsefix.__version__
    rows = report["cases"]
    assert [row["name"] for row in rows] == [case.name for g in GROUPS for case in g.cases]
    assert {row["patched"]["status"] for row in rows} == {"ok"}
    assert {row["stock"]["status"] for row in rows} >= {"ok", "wrong", "error"}
    assert list(tmp_path.iterdir()) == []


def test_a_stock_crash_is_one_row_of_the_table(capfd):
    assert main(["check"], groups(passes, crashes_on_stock, damages_silently)) == 0
    text = capfd.readouterr().out
    rows = [line.split()[2:] for line in text.splitlines() if "symptom of" in line]
    assert rows == [
        ["passes", "ok", "ok"],
        ["crashes_on_stock", "crash", "ok"],
        ["damages_silently", "ok", "ok"],
    ]
    assert "stock: 2 ok, 1 crash\npatched: 3 ok" in text
    assert "native code may print" not in text


def test_the_heading_names_versions_backend_and_instruction_set(capsys):
    for name in backends.available():
        with backends.using(name):
            main(["check"], groups(passes))
        versions, backend = capsys.readouterr().out.splitlines()[:2]
        assert torch.__version__ in versions and torchsparsefix.__version__ in versions
        native = f"native backend, instruction set {name}"
        assert backend.endswith("reference backend" if name == "reference" else native)


@pytest.mark.parametrize(
    ("body", "detail"),
    [
        (is_wrong, "got 3, not 4"),
        (raises, "KeyError: 'no such kernel'"),
        (crashes, "SIGSEGV"),
        (exits, "exit status 0"),
    ],
)
def test_a_failing_patched_case_fails_the_command(body, detail, capsys):
    assert main(["check"], groups(passes, body)) == 1
    assert f"FAILED {body.__name__}: {detail}" in capsys.readouterr().out
    assert main(["check", "--json"], groups(body, passes)) == 1
    report = json.loads(capsys.readouterr().out)
    assert not report["passed"] and report["cases"][0]["patched"]["detail"] == detail


def test_a_hang_is_one_row():
    assert statuses(cases(hangs, passes), seconds=2) == ["hang", "ok"]


def test_a_failed_unsafe_case_cannot_affect_the_next():
    unsafe = cases(damages_and_fails, unsafe=True)
    assert statuses(unsafe + cases(is_wrong_if_damaged)) == ["wrong", "ok"]


def test_a_delayed_crash_is_retried_on_stock_but_counts_when_patched():
    delayed = cases(damages_silently, crashes_if_damaged)
    assert statuses(delayed) == ["ok", "ok"]
    assert statuses(delayed, patched=True) == ["ok", "crash"]


def test_a_case_without_a_stock_counterpart_runs_only_patched():
    only_ours = cases(is_wrong, has_stock=False)
    assert statuses(only_ours) + statuses(only_ours, patched=True) == ["n/a", "wrong"]


def test_a_worker_that_cannot_start_blames_no_case():
    with pytest.raises(isolation.WorkerError, match="could not start"):
        isolation.run(cases(passes), "cuda:99", True, 60)


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("abacus", "must be cpu, cuda or cuda:N, not 'abacus'"),
        ("meta", "must be cpu, cuda or cuda:N, not 'meta'"),
        ("cuda:99", "cannot use cuda:99"),
    ],
)
def test_a_bad_device_gets_a_clear_error(device, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["check", "--device", device])
    assert stop.value.code == 2
    assert message in capsys.readouterr().err
