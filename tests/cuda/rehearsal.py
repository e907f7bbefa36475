"""The benchmark at its smallest, for `tools/gpu.sh --emulate`. Its timings mean nothing."""

from bench.__main__ import main


def test_the_benchmark_gets_right_answers(capsys):
    main(["--quick", "--no-peers", "--scale", "0.01", "--threads", "1", "-k", "coalesce"])
    assert "coalesce" in capsys.readouterr().out
