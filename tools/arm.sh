#!/usr/bin/env bash
# Cross-compiles the CPU kernels for aarch64 in build/arm, and runs tests on them under qemu-user,
# with Debian's arm64 Python and PyPI's aarch64 torch, which has no MKL. Arguments go to pytest.
# On Debian it needs: apt-get install g++-aarch64-linux-gnu qemu-user mmdebstrap
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python}
stage=$PWD/build/arm
root=$stage/root site=$stage/site
cxx=aarch64-linux-gnu-g++

if [[ ! -f $stage/ready ]]; then
  echo "Fetching Python and torch for aarch64"
  rm -rf "$root" "$site"
  mkdir -p "$stage"
  mmdebstrap --quiet --variant=extract --architectures=arm64 \
    --include=python3,libstdc++6,libgomp1 bookworm "$root"
  fetch=("$python" -m pip install -qq --target "$site" --only-binary=:all: --python-version 3.11
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64)
  # pip would choose torch's dependencies for this machine, and take CUDA's.
  "${fetch[@]}" --no-deps torch==2.10.0
  "${fetch[@]}" filelock typing-extensions sympy networkx jinja2 fsspec numpy scipy \
    pytest pytest-xdist expecttest hypothesis
  touch "$stage/ready"
fi

echo "Compiling csrc for aarch64"
flags=(-std=c++17 -O3 -fPIC -fvisibility=hidden -ffp-contract=fast -Wall -Werror -Wno-psabi
  -DTORCH_TARGET_VERSION=0x020a000000000000 -isystem "$site/torch/include")
rm -rf "$stage"/{objects,work}
mkdir -p "$stage/work"
find csrc -type d -exec mkdir -p "$stage/objects/{}" \;
find csrc -name '*.cpp' | xargs -P "$(nproc)" -I SOURCE \
  $(command -v ccache) $cxx "${flags[@]}" -c SOURCE -o "$stage/objects/SOURCE.o"
cp -r torchsparsefix tests examples pyproject.toml "$stage/work"
rm -f "$stage"/work/torchsparsefix/*.so
$cxx -shared $(find "$stage/objects" -name '*.o') -L "$site/torch/lib" -ltorch_cpu \
  -o "$stage/work/torchsparsefix/_cpu.abi3.so"

# The hot loops must multiply and add four floats at a time.
neon=$(aarch64-linux-gnu-objdump -d "$stage/objects/csrc/vector/portable.cpp.o" | grep -cE 'fmla\s+v[0-9]+\.4s')
echo "The hot loops have $neon NEON multiply-adds"

# A script stands in for the interpreter, so that the tests' subprocesses are emulated too.
cat >"$stage/python" <<SCRIPT
#!/bin/sh
export PYTHONHOME="$root/usr" PYTHONPATH="$stage/work:$site"
exec qemu-aarch64 -cpu neoverse-n1 -L "$root" -0 "$stage/python" "$root/usr/bin/python3.11" "\$@"
SCRIPT
chmod +x "$stage/python"

# An emulator's heap says nothing about ours, and qemu-user cannot fork a process that has threads.
[[ $# -gt 0 ]] || set -- tests/kernels tests/operators/test_grid.py tests/operators/test_against_stock.py \
  --ignore tests/kernels/test_memory.py --ignore tests/kernels/test_fork.py -n auto
cd "$stage/work"
"$stage/python" -m pytest -q -m "not sweep" "$@"
