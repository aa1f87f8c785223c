#!/usr/bin/env bash
# Runs the tests from what scripts/pack-for-gpu.sh has built. It needs torch, PyG and pytest.
#   scripts/test-gpu.sh [PACK [PYTEST_ARGUMENTS...]]
set -euo pipefail
cd "$(dirname "$0")/.."
pack=$(realpath "${1:-gpu-pack}")
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
python3 -m zipfile -e "$pack"/wholemem-*.whl "$site"

"$pack/wholemem-bench" info
"$pack/sampler"
(cd wholemem-core && "$pack/store-tests" --test-threads 4)
PYTHONPATH="$site${PYTHONPATH:+:$PYTHONPATH}" python3 -m pytest "${@:2}"
