#!/usr/bin/env bash
# Installs what the tests need, and runs them all. Those that need a missing GPU are reported as skipped.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/environment.sh

rust() {
    LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$PWD/.env/nvrtc/nvidia/cu13/lib" \
        cargo test --workspace --exclude wholemem-py --features wholemem-bench/mpi,wholemem-core/parquet "$@"
}
rust
rust --lib -- --ignored
for example in sampler released-sampler; do
    "${CARGO_TARGET_DIR:-target}/debug/examples/$example" --batches 3
done
MATURIN_PEP517_ARGS="--profile dev" python -m pip install --quiet --force-reinstall --no-deps .
python -m pytest
