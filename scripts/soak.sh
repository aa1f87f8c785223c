#!/usr/bin/env bash
# The comparisons of scripts/test.sh at full length, once that has installed the package.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/environment.sh

WHOLEMEM_TEST_PROGRAMS=500 WHOLEMEM_TEST_ROUNDS=1000 \
    python -m pytest wholemem-py/tests/test_{training_programs,shared_folder}.py "$@"
