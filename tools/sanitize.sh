#!/usr/bin/env bash
# Builds the CPU kernels with AddressSanitizer and UBSan in build/sanitize, apart from the normal
# build, and runs tests/kernels on them. Arguments go to pytest. Needs GCC on Linux.
set -euo pipefail
cd "$(dirname "$0")/.."

python=$(${PYTHON:-python} -c 'import sys; print(sys.executable)')
torch=$("$python" -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])')
cxx=${CXX:-g++}
stage=build/sanitize
flags=(-std=c++17 -O1 -g1 -fPIC -fvisibility=hidden -fno-omit-frame-pointer -Wno-psabi
  -fsanitize=address,undefined -fno-sanitize-recover=all
  -DTORCH_TARGET_VERSION=0x020a000000000000 -isystem "$torch/include")

rm -rf "$stage"
find csrc -type d -exec mkdir -p "$stage/objects/{}" \;
cp -r torchsparsefix tests pyproject.toml "$stage"
rm -f "$stage"/torchsparsefix/*.so

echo "Compiling csrc with AddressSanitizer and UBSan"
find csrc -name '*.cpp' | xargs -P "$(nproc)" -I SOURCE \
  $(command -v ccache) $cxx "${flags[@]}" -c SOURCE -o "$stage/objects/SOURCE.o"
$cxx -shared -fsanitize=address,undefined $(find "$stage/objects" -name '*.o') -L "$torch/lib" -ltorch_cpu \
  -o "$stage/torchsparsefix/_cpu.abi3.so"

# Python is not built with the sanitizer, so its run time is loaded first, with the C++ library
# whose exceptions it intercepts. It replaces the heap whose statistics test_memory.py reads.
cd "$stage"
CUDA_VISIBLE_DEVICES="" \
  LD_PRELOAD="$($cxx -print-file-name=libasan.so) $($cxx -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 \
  "$python" -m pytest -q --capture=sys tests/kernels --ignore tests/kernels/test_memory.py "$@"
