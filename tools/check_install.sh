#!/usr/bin/env bash
# Installs the committed tree in every supported way, and trains the example from another folder.
# Usage: tools/check_install.sh [MODE...]   with PYTHON naming an interpreter that has torch.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
packages=$("$python" -c 'import pathlib, torch; print(pathlib.Path(torch.__file__).parents[1])')
[ $# -gt 0 ] || set -- plain isolated editable sdist git no-compiler wheel

for mode in "$@"; do
  echo "== $mode"
  source=$work/$mode/source
  git clone -q "$root" "$source"
  # A fresh environment that borrows torch. A .pth file inside a borrowed folder is not read, so an
  # editable install of this package there stays out of sight.
  "$python" -m venv "$work/$mode/env"
  export PATH=$work/$mode/env/bin:$PATH
  site=$(python -c 'import site; print(site.getsitepackages()[0])')
  echo "$packages" >"$site/borrowed.pth"
  # pip counts a borrowed tool as installed, though its program is not on this PATH.
  python -m pip install -q --ignore-installed "setuptools>=77" wheel ninja build patchelf
  install=(python -m pip install -q --force-reinstall --no-deps)
  SECONDS=0
  case $mode in
    plain) "${install[@]}" --no-build-isolation "$source" ;;
    isolated) "${install[@]}" "$source" ;;
    editable) "${install[@]}" --no-build-isolation -e "$source" ;;
    git) "${install[@]}" --no-build-isolation "git+file://$source" ;;
    no-compiler)
      CXX=false "${install[@]}" --no-build-isolation "$source"
      test -f "$site/torchsparsefix/_cpu_missing.txt"
      ;;
    sdist)
      (cd "$source" && python -m build --sdist --no-isolation >/dev/null)
      "${install[@]}" --no-build-isolation "$source"/dist/*.tar.gz
      ;;
    wheel)
      make -s -C "$source" wheel PYTHON=python
      "${install[@]}" "$source"/dist/*.whl
      compgen -G "$site/torchsparsefix/_cuda.*so"
      ;;
    *) echo "unknown mode: $mode" >&2 && exit 2 ;;
  esac
  echo "installed in $SECONDS s"
  cp -r "$source/examples" "$work/$mode/elsewhere"
  (
    cd "$work/$mode/elsewhere"
    python -c 'import sys, torchsparsefix as t; assert t.__file__.startswith(sys.argv[1])' "$work"
    python gcn.py | tail -n 4
  )
done
