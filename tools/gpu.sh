#!/usr/bin/env bash
# Builds torchsparsefix in place, tests it on a GPU and runs the benchmark. It needs no network.
#
#   tools/gpu.sh [--emulate] [build] [smoke] [test] [sanitize] [bench]     by default, all five
#
# Each stage is stopped at its limit below, and builds first if the libraries are missing.
# --emulate rehearses the stages without a GPU: it collects each stage's tests, and runs a few of
# them on the host shim.
#
# PYTHON names the interpreter. DATA is a folder of matrices, with Cora among them. Logs go to the
# folder OUT, by default build/gpu.
set -uo pipefail
[[ -z ${DATA:-} ]] || DATA=$(realpath -e "$DATA") || exit
cd "$(dirname "$0")/.." || exit

python=${PYTHON:-python3}
logs=${OUT:-build/gpu}
declare -A limits=([build]=180 [smoke]=120 [test]=420 [sanitize]=180 [bench]=240) # 19 minutes
export PYTHONUNBUFFERED=1 PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} TORCHSPARSEFIX_TEST_DATA=${DATA:-}

# Tests that take a device name it, and the stages for the GPU leave out the other one.
emulate=false other_device=cpu library=torchsparsefix/_cuda.abi3.so
if [[ ${1:-} == --emulate ]]; then
  emulate=true other_device=none_on_the_shim library=build/emulation/emulation.so
  shift
fi

# An interrupt lets pytest report the failures so far.
limited() {
  local left=$((deadline - SECONDS))
  timeout --signal=INT --kill-after=10 $((left > 0 ? left : 1)) "$@"
}

run_tests() {
  if $emulate; then
    limited "$python" -m tests.cuda.emulation --library $library --tb=short "$@"
  else
    limited "$python" -m pytest -q --tb=short "$@"
  fi
}

# Builds beside links to the sources, where a setuptools too old for pyproject.toml still works.
build_in_place() {
  mkdir -p build/in-place && ln -sf "$PWD"/{setup.py,csrc,cuda,torchsparsefix} build/in-place &&
    (cd build/in-place && TORCHSPARSEFIX_CUDA=$1 limited "$python" setup.py build_ext --inplace)
}

stage_build() {
  if $emulate; then
    build_in_place 0 && limited "$python" -m tests.cuda.emulation --build "$(dirname $library)"
  else
    build_in_place 1 && run_tests tests/cuda/test_build.py -k under_the_cuda_key
  fi
}

# Without this, the tests that need a GPU would skip and the stage would pass.
require_kernels() {
  [[ -f $library && -f torchsparsefix/_cpu.abi3.so ]] || stage_build || return
  $emulate || "$python" - $library <<'PYTHON'
import ctypes, sys
import torch, torchsparsefix

assert torch.cuda.is_available(), "torch sees no GPU"
status = ctypes.CDLL(sys.argv[1]).sparsefix_cuda_probe(0)
assert status == 0, f"the CUDA library does not serve this GPU: error {status}"
print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
PYTHON
}

# Two processes, so that a failed assertion on the device in one leaves the other's verdict.
stage_smoke() {
  local status=0
  require_kernels || return
  run_tests tests/cuda/test_smoke.py -rP || status=1
  run_tests tests/project/test_known_faults.py -k "test_known_fault_is_fixed and not $other_device" || status=1
  return $status
}

stage_test() {
  # The nvcc and host-shim tests are left out: they need no GPU, and the build has just run nvcc.
  local suite=(tests --ignore tests/cuda/test_emulation.py -k 'not test_nvcc_compiles')
  require_kernels || return
  if $emulate; then
    run_tests "${suite[@]}" --collect-only -qq && run_tests tests/cuda/test_{gpu,graphs,whole_calls}.py
    return
  fi
  if "$python" -c 'import xdist' 2>/dev/null; then
    suite+=(-n auto --maxprocesses 12 --dist loadgroup)
  fi
  OMP_NUM_THREADS=2 run_tests "${suite[@]}"
}

# Without torch's cache each array is an allocation of its own, whose bounds the tool knows.
sanitized() {
  local tests=(tests/cuda/test_{paths,gpu}.py -k "($2) and not $other_device")
  if $emulate; then # the shim always runs under AddressSanitizer
    run_tests "${tests[@]}" --collect-only -qq
  else
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 limited compute-sanitizer --tool "$1" --error-exitcode 1 \
      --report-api-errors no "$python" -m pytest -q -x --tb=short "${tests[@]}"
  fi
}

stage_sanitize() {
  local barriers='test_check_hears or test_spmm_joins'
  require_kernels &&
    sanitized memcheck 'test_paths or an_error_names or longest_row' &&
    sanitized racecheck "$barriers" &&
    sanitized synccheck "$barriers or lane_group"
}

stage_bench() {
  require_kernels || return
  if $emulate; then
    run_tests tests/cuda/rehearsal.py
  else
    limited "$python" -m bench --device cuda --json "$logs/bench.json" ${DATA:+"$DATA"}
  fi
}

(($#)) || set -- build smoke test sanitize bench
for stage; do
  declare -F "stage_$stage" >/dev/null || { echo "unknown stage: $stage" >&2 && exit 2; }
done

mkdir -p "$logs"
status=0
for stage; do
  seconds=${limits[$stage]}
  if $emulate; then seconds=$((5 * seconds)); fi
  started=$SECONDS deadline=$((SECONDS + seconds))
  if "stage_$stage" 2>&1 | tee "$logs/$stage.log"; then
    echo "== $stage passed in $((SECONDS - started)) s"
  else
    echo "== $stage FAILED after $((SECONDS - started)) s; see $logs/$stage.log"
    status=1
    [[ $stage == build ]] && break
  fi
done
exit $status
