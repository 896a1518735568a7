#!/usr/bin/env bash
# Run an installed SGLang release on CPU, in the foreground. Stop it with SIGTERM or Ctrl-C.
# usage: serve.sh VERSION PORT [more SGLang flags, which override the ones below]
# HTTP is on PORT, KV events on PORT+10 and their replay on PORT+20, each plus the DP rank, all on loopback.
# Releases before 0.5.22 ignore "bind" and connect instead, so sglscope needs --kv-bind for them.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
version=${1:?usage: serve.sh VERSION PORT [flags]}
port=${2:?usage: serve.sh VERSION PORT [flags]}
shift 2
venv=${REAL_SGLANG_HOME:-$HOME/.cache/real-sglang}/$version
[ -f "$venv/.ready" ] || { echo "run install.sh $version first" >&2; exit 1; }
at_least() { printf '%s\n' "$1" "$version" | sort -VC; }

# Without these SGLang looks for its own address by connecting to a public DNS server.
export SGLANG_HOST_IP=127.0.0.1 HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo HF_HUB_OFFLINE=1
export SGLANG_USE_CPU_ENGINE=1
export OMP_NUM_THREADS=1 TORCHDYNAMO_DISABLE=1 CUDA_VISIBLE_DEVICES=
export PYTHONPATH=$here/shim${EXTRA_PACKAGES:+:$EXTRA_PACKAGES} PYTHONUNBUFFERED=1
at_least 0.5.9 || export REAL_SGLANG_FAKE_VLLM=1
# Older page allocators are Triton kernels; Triton's own interpreter runs them on CPU.
at_least 1.0 || export TRITON_INTERPRET=1
# Import only the one model definition that is used.
SGLANG_DISABLED_MODEL_ARCHS=$(cd "$venv"/lib/python*/site-packages/sglang/srt/models &&
  printf '%s\n' *.py | sed 's/\.py$//' | grep -vx llama | paste -sd,)
export SGLANG_DISABLED_MODEL_ARCHS
# Every SGLang process imports thousands of modules: cache their bytecode, outside this folder.
unset PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX=$venv/pycache TORCH_EXTENSIONS_DIR=$venv/torch_extensions
export PATH=$venv/bin:$PATH

# Up to 0.5.13 every plain DP rank binds the same KV port, and the second one dies.
dp=1
at_least 0.5.16 && dp=2
# Asked for when there are more ranks than NUMA nodes; without AMX nothing is pinned.
[ "$dp" = 2 ] && export SGLANG_CPU_OMP_THREADS_BIND='0|0|0|0|0|0|0|0'

kv=$(printf '{"publisher":"zmq","bind":true,"endpoint":"tcp://127.0.0.1:%d","replay_endpoint":"tcp://127.0.0.1:%d"}' \
  $((port + 10)) $((port + 20)))

cd "$venv"
exec "$venv/bin/python" -m sglang.launch_server \
  --model-path "$venv/tiny" --served-model-name tiny --load-format dummy \
  --device cpu --attention-backend torch_native --sampling-backend pytorch \
  --grammar-backend none --disable-overlap-schedule --sleep-on-idle \
  --host 127.0.0.1 --port "$port" --dp-size "$dp" \
  --max-total-tokens 4096 --max-running-requests 8 --chunked-prefill-size 512 --page-size 16 \
  --schedule-conservativeness 0.3 --enable-metrics --kv-events-config "$kv" "$@"
