#!/usr/bin/env bash
# Compiles the CPU kernels for aarch64 into build/aarch64, with warnings as errors. It does not link
# or run them. Needs g++-aarch64-linux-gnu, or another compiler named by CROSS_CXX.
set -euo pipefail
cd "$(dirname "$0")/.."

torch=$(${PYTHON:-python} -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])')
cxx=${CROSS_CXX:-aarch64-linux-gnu-g++}
flags=(-std=c++17 -O2 -fPIC -fvisibility=hidden -Wall -Werror -Wno-psabi
  -DTORCH_TARGET_VERSION=0x020a000000000000 -isystem "$torch/include")

mkdir -p build/aarch64/csrc/{cpu/{support,kernels,fused,fast_paths},vector}
find csrc -name '*.cpp' | xargs -P "$(nproc)" -I SOURCE \
  $(command -v ccache) $cxx "${flags[@]}" -c SOURCE -o build/aarch64/SOURCE.o
echo "csrc compiles for aarch64"
