"""Times patched PyTorch beside stock and its peers, and prints the figures as Markdown."""

import argparse
import importlib.util
import re
import sys
from pathlib import Path

import torch

from examples.gcn import BadInput
from torchsparsefix._primitives import backends

from .cases import footprint
from .harness import chart, rows, run, tables
from .harness.results import Results
from .harness.timing import WrongResult
from .rivals.peers import Peers

_DEFAULT_FOLDER = Path("../shared/data")
_GPU_FILTER = "/(power-law|uniform|stencil)$|^step"
_NAMES = f"""
A case is named ROW/VARIANT/MATRIX, as in csr-dense/width-64/stencil, or ROW/MATRIX.
Rows: {", ".join(rows.ROWS)}.
Matrices: power-law, uniform, stencil, pruned, tiny, and each file by its name.
-k ^job chooses the calls of jobs, -k ^whole the whole jobs, and
-k '^csr-(dense|vector|csr|gradients)' the plain products.
-k ^everyday chooses the calls that SciPy has too, as in everyday-csr/amax-1/cells, and a whole job.
-k ^small chooses every call that stock serves (small-40 is one size), and -k ^few the few entries,
which have a dtype for a matrix.
With --device cuda and neither -k nor a path, the filter is {_GPU_FILTER}.
The other measurements are import and memory/{{{",".join(footprint.WORKLOADS)}}}.
"""


def _threads(text: str) -> int:
    if text != "all" and not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"expected 'all' or a positive number, not {text!r}")
    return torch.get_num_threads() if text == "all" else int(text)


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression: {error}") from None


def _output(text: str) -> Path:
    if not Path(text).parent.is_dir() or Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a file in a folder that exists")
    return Path(text)


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__, epilog=_NAMES)
    add = parser.add_argument
    add(
        "paths",
        nargs="*",
        type=Path,
        help="Matrix Market files, or folders of them, to add to the generated matrices. The GCN "
        "trains on any NAME.mtx that has NAME_features.mtx and NAME_labels.txt beside it. "
        f"Default for a full run: {_DEFAULT_FOLDER}, if it exists and SciPy is there to read it",
    )
    add("-k", "--filter", type=_pattern, default="", metavar="REGEX", help="cases to run, by name")
    add("--quick", action="store_true", help="a tenth of each size, and fewer repeats")
    add(
        "--threads",
        type=lambda text: [_threads(part) for part in text.split(",")],
        help="thread counts, with commas. Default: all,1 for a full run on the CPU, else all",
    )
    add("--scale", type=float, default=1, help="multiplies the generated matrices' entries")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--backend", choices=backends.available(), help="our CPU kernels. Default: the fastest")
    add("--no-peers", action="store_true", help="compare with stock PyTorch alone")
    add("--summary", action="store_true", help="leave out the table of every case")
    add("--json", type=_output, metavar="FILE", help="save the figures")
    add("--chart", type=_output, metavar="FILE", help="draw the whole jobs, as .svg or .png")
    add("--load", type=Path, nargs="+", metavar="JSON", help="merge saved figures; run nothing")
    args = parser.parse_args(argv)
    if not 0.01 <= args.scale <= 100:
        parser.error("--scale must be between 0.01 and 100")
    if args.chart and args.chart.suffix not in (".svg", ".png"):
        parser.error("--chart takes a .svg or .png file")
    if args.chart and not importlib.util.find_spec("matplotlib"):
        parser.error("--chart needs matplotlib; --json saves the figures for --load elsewhere")
    if args.device == "cuda" and not args.load and not torch.cuda.is_available():
        parser.error("--device cuda: PyTorch sees no GPU")
    if args.device == "cuda" and not (args.filter.pattern or args.paths):
        args.filter = re.compile(_GPU_FILTER)
    return args


def _measure(args: argparse.Namespace) -> Results:
    on_cpu = args.device == "cpu"
    if args.backend:
        backends.select(args.backend)
    threads = args.threads or [_threads("all"), *[1] * (on_cpu and not args.quick)]
    use_default = not args.quick and _DEFAULT_FOLDER.is_dir() and importlib.util.find_spec("scipy")
    options = run.Options(
        args.device,
        list(dict.fromkeys(threads)),
        args.quick,
        args.filter,
        args.paths or ([_DEFAULT_FOLDER] if use_default else []),
        Peers.installed() if on_cpu and not args.no_peers else Peers(),
        args.scale,
    )
    results = Results(run.describe(options))
    try:
        run.run(options, results)
    finally:
        if args.json and (results.timings or results.growth or results.imports):
            results.save(args.json)
    return results


def _load(args: argparse.Namespace) -> Results:
    merged = None
    for path in args.load:
        try:
            results = Results.load(path)
            merged = merged or results
            merged.update(results)
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise BadInput(f"cannot load {path}: {error}") from None
    assert merged is not None
    if args.json:
        merged.save(args.json)
    return merged


def main(argv: list[str] | None = None) -> None:
    args = _parse(argv)
    try:
        results = _load(args) if args.load else _measure(args)
        print(tables.markdown(results, details=not args.summary))
        if args.chart:
            chart.draw(results, args.chart)
    except (BadInput, WrongResult) as error:
        sys.exit(f"error: {error}")
    if results.failures:
        sys.exit(f"error: we fail in {', '.join(results.failures)}")


if __name__ == "__main__":
    main()
