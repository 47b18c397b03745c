#!/usr/bin/env bash
# gpu_check.sh [STAGE...]: builds offline, then tests and benchmarks on the GPUs at hand. With one GPU, ranks share it.
# Every step runs even if one before it failed. Logs and figures go to OUT (default: results).
# shellcheck disable=SC2317  # the stages are called by name
set -uo pipefail
cd "$(dirname "$0")/.."

STAGES=(smoke bench peer forms suite) # the most informative first
# In seconds. With the build, a stage ends within 9 minutes, and all of them within 27.
declare -A LIMITS=([build]=180 [smoke]=280 [bench]=350 [peer]=250 [forms]=220 [suite]=340)

linears=tests/nn/test_linears_and_norms.py::test_linears
peer_transport=tests/native/test_peer_transport.py
peer_form=(tests/native/test_linears_on_peer_memory.py tests/tools/test_tune_peer.py)

smoke() {
  step check 90 env FUSEDTP_TRANSPORT=c10d "$python" -m fusedtp check --ranks "$ranks"
  tests 2d-and-3d 90 -m "smoke and $ON_GPU" --transport c10d --ranks 4
  tests 2.5d 100 -m "smoke and $ON_GPU" --transport c10d --ranks 8
  tests 1d 120 -m "smoke and $ON_GPU" --transport c10d --ranks 0-3
}

bench() {
  local figures=$scratch/figures
  local bench=(env "${clock[@]}" "$python" -m bench --quick --ranks "$ranks" --out "$figures")
  mkdir -p "$figures"
  ((ranks <= gpus)) || say "$ranks ranks share a GPU: these figures show that the code runs, and are no speed claims." |
    tee "$figures/README.txt"
  # One hardware queue makes NCCL start before the GEMM that follows it, and may hold the copy engines back.
  local transport queues
  for transport in c10d peer; do
    for queues in 1 8; do
      step "step-$transport-$queues-connections" 50 env FUSEDTP_TRANSPORT=$transport CUDA_DEVICE_MAX_CONNECTIONS=$queues \
        "${bench[@]}" --out "$figures/$transport-$queues-connections" step
    done
  done
  step layer 90 "${bench[@]}" layer
  step loss 60 "${bench[@]}" loss
  step kernels 60 "${bench[@]}" fused norm
  step overlap 60 "${bench[@]}" overlap overhead
  step tune 80 "$python" -m fusedtp tune --ranks "$ranks" --linear 256 512 --length 512 --repeats 1 --out "$figures/tuning"
  step others 120 "${bench[@]}" block timeline peer overhead-peer
  tar -czf "$out/figures.tar.gz" -C "$scratch" figures || problems+=("bench/figures: failed")
}

peer() {
  step check 60 env FUSEDTP_TRANSPORT=peer "$python" -m fusedtp check --ranks "$ranks"
  tests fused-kernel 70 tests/gpu/test_fused_gemm.py
  tests fused-form 90 --transport peer "${peer_form[@]}"
  tests 2d-and-3d 70 --transport peer --ranks 4 "$linears" "$peer_transport"
  tests 1d 120 --transport peer --ranks 2-3 tests/test_functional.py "$peer_transport"
}

forms() {
  local form
  for form in sliced ring whole; do
    FUSEDTP_FORM=$form tests "$form" 75 --transport c10d --ranks 4 \
      tests/test_functional.py "$linears" tests/native/test_scratch_memory.py
  done
}

suite() {
  local rest=(-m "not smoke and $ON_GPU" --transport c10d)
  rest+=(--ignore="$peer_transport" --ignore=tests/gpu/test_fused_gemm.py "${peer_form[@]/#/--ignore=}")
  tests 4-ranks 150 "${rest[@]}" --ranks 4
  tests 2-ranks 120 "${rest[@]}" --ranks 0-2
  tests 3-ranks 90 "${rest[@]}" --ranks 3
  tests many-ranks 200 "${rest[@]}" --ranks 5-9
}

build() {
  # For the fused kernel on a machine with no package index: put CUTLASS's wheel in .whl.
  if compgen -G '.whl/*.whl' > /dev/null; then
    step wheels 30 "$python" -m pip install --quiet --no-index --no-deps --no-compile --upgrade --target build/site .whl/*.whl
    export PYTHONPATH=$PWD/build/site${PYTHONPATH:+:$PYTHONPATH}
  fi
  step compile "${LIMITS[build]}" "$python" -m fusedtp build
}

say() { echo "$*" | tee -a "$log"; }

# step NAME SECONDS COMMAND...: ends at its own limit, so that one hang does not take the stage, or at the stage's.
step() {
  local name=$stage/$1 limit=$(($2 * stretch)) left=$((deadline - SECONDS)) start=$SECONDS status verdict=passed
  shift 2
  ((limit <= left)) || limit=$left
  say "== $name (at $SECONDS s)"
  if ((limit < 1)); then
    verdict="CUT OFF before it began"
  else
    timeout --kill-after 3 "$limit" "$@" < /dev/null 2>&1 | tee -a "$log"
    status=${PIPESTATUS[0]}
    ((status == 0)) || verdict="FAILED with status $status"
    ((status == 0 || SECONDS - start < limit)) || verdict="CUT OFF at $limit s"
  fi
  summary+=("$name: $verdict ($((SECONDS - start)) s)")
  say $'\n'"== ${summary[-1]}"
  [ "$verdict" = passed ] || problems+=("$name")
}

ON_GPU='not cpu and not soak'
tests() {
  step "$1" "$2" "$python" -m pytest -v --tb=short --gpu --report-at-once --seconds $((60 * stretch)) -m "$ON_GPU" "${@:3}"
}

run_stage() {
  stage=$1 log=$out/$1.log deadline=$(($2 + LIMITS[$1] * stretch))
  : > "$log"
  "$stage"
}

for name in "$@"; do
  [[ " ${STAGES[*]} " == *" $name "* ]] || { echo "gpu-check: expected stages among ${STAGES[*]}, got $name" >&2; exit 2; }
done
(($#)) || set -- "${STAGES[@]}"
python=${GPU_PYTHON:-python3} out=${OUT:-results} summary=() problems=()
unset PYTHONDONTWRITEBYTECODE
probe='import os, torch
print("%d.%d" % torch.cuda.get_device_capability(), torch.cuda.device_count(), os.path.exists(torch.__cached__))'
found=$(timeout 120 "$python" -c "$probe") || { echo "gpu-check: expected $python to have a torch that sees a GPU" >&2; exit 1; }
read -r capability gpus has_bytecode <<< "${found##*$'\n'}"
# In a read-only environment, each new rank would compile torch's Python anew.
[ "$has_bytecode" = True ] || export PYTHONPYCACHEPREFIX=$PWD/build/bytecode
ranks=$((gpus < 2 ? 2 : gpus))
if [ -n "${EMULATED_MAIL:-}" ]; then # a rehearsal: the emulator brings its own build, and times large products by a model
  stretch=${STRETCH:-5} clock=(EMULATED_H100=1)
else
  stretch=${STRETCH:-1} clock=()
  export TORCH_CUDA_ARCH_LIST=$capability
fi
mkdir -p "$out"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export PYTHONUNBUFFERED=1

run_stage build 0
if ((${#problems[@]} == 0)); then
  for name in "$@"; do run_stage "$name" "$SECONDS"; done
fi

log=$out/summary.log
: > "$log"
for line in "" "${summary[@]}"; do say "$line"; done
((${#problems[@]} == 0)) || { say "gpu-check: FAILED or CUT OFF: ${problems[*]}"; exit 1; }
say "gpu-check: passed"
