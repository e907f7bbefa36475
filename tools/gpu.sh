#!/usr/bin/env bash
# Builds torchsparsefix in place, tests it on a GPU and runs the benchmark. It needs no network.
#
#   tools/gpu.sh [build] [test] [sanitize] [bench]     with no argument, all four
#
# Each stage is stopped before ten minutes, and builds first if the libraries are missing.
# PYTHON names the interpreter. Logs go to the folder OUT, by default build/gpu.
set -uo pipefail
cd "$(dirname "$0")/.." || exit

python=${PYTHON:-python3}
logs=${OUT:-build/gpu}
stage_seconds=570
export PYTHONUNBUFFERED=1

limited() {
  local left=$((deadline - SECONDS))
  timeout --kill-after=10 $((left > 0 ? left : 1)) "$@"
}

# Builds beside links to the sources, where a setuptools too old for pyproject.toml still works.
stage_build() {
  mkdir -p build/in-place && ln -sf "$PWD"/{setup.py,csrc,cuda,torchsparsefix} build/in-place &&
    (cd build/in-place && TORCHSPARSEFIX_CUDA=1 limited "$python" setup.py build_ext --inplace) &&
    "$python" -m pytest -q tests/cuda/test_build.py -k under_the_cuda_key
}

# Without this, the tests that need a GPU would skip and the stage would pass.
require_gpu() {
  compgen -G 'torchsparsefix/_cuda.*so' >/dev/null || stage_build || return
  "$python" - <<'PYTHON'
import torch
from torchsparsefix._primitives import backends

assert torch.cuda.is_available(), "torch sees no GPU"
assert backends.is_native("cuda"), "the CUDA library is not loaded"
print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
PYTHON
}

stage_test() {
  local workers=()
  if "$python" -c 'import xdist' 2>/dev/null; then
    workers=(-n auto --maxprocesses 8 --dist loadgroup)
  fi
  # The nvcc and host-shim tests are left out: they need no GPU, and the build has just run nvcc.
  require_gpu && OMP_NUM_THREADS=2 limited "$python" -m pytest tests -q --tb=short "${workers[@]}" \
    --ignore tests/cuda/test_emulation.py -k 'not test_nvcc_compiles'
}

# Without torch's cache each array is an allocation of its own, whose bounds the tool knows.
sanitized() {
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 limited compute-sanitizer --tool "$1" --error-exitcode 1 \
    --report-api-errors no "$python" -m pytest -q -x --tb=short "${@:2}"
}

stage_sanitize() {
  local paths=tests/cuda/test_paths.py
  require_gpu &&
    sanitized memcheck $paths tests/cuda/test_gpu.py -k '(test_paths or an_error_names) and not cpu' &&
    sanitized racecheck $paths -k 'test_check and not cpu' &&
    sanitized synccheck $paths -k '(test_check or lane_group) and not cpu'
}

stage_bench() {
  require_gpu && limited "$python" -m bench --device cuda
}

(($#)) || set -- build test sanitize bench
for stage; do
  declare -F "stage_$stage" >/dev/null || { echo "unknown stage: $stage" >&2 && exit 2; }
done

mkdir -p "$logs"
status=0
for stage; do
  started=$SECONDS deadline=$((SECONDS + stage_seconds))
  if "stage_$stage" 2>&1 | tee "$logs/$stage.log"; then
    echo "== $stage passed in $((SECONDS - started)) s"
  else
    echo "== $stage FAILED after $((SECONDS - started)) s; see $logs/$stage.log"
    status=1
    [[ $stage == build ]] && break
  fi
done
exit $status
