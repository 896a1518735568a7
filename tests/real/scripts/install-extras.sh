#!/usr/bin/env bash
# Install smg, and Mooncake for the KV transfer of prefill and decode, apart from the SGLang environments.
# Mooncake needs Debian's libibverbs1, libnuma1 and libcurl4.
set -euo pipefail
extras=${REAL_SGLANG_HOME:-$HOME/.cache/real-sglang}/extras
[ -f "$extras/.ready" ] && exit 0

"${PYTHON:-python3}" -m venv "$extras"
"$extras/bin/python" -m pip install -qq --no-compile smg==1.13.0
"$extras/bin/python" -m pip install -qq --no-compile --no-deps --upgrade --target "$extras/mooncake" \
  mooncake-transfer-engine-non-cuda==0.3.13.post1
# If a system library is missing, this import fails and names it.
PYTHONPATH=$extras/mooncake "$extras/bin/python" -c 'import mooncake.engine'
touch "$extras/.ready"
