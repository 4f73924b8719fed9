#!/usr/bin/env bash
# Builds, tests and benchmarks attnmask on a GPU machine. It needs no network and installs nothing.
set -uo pipefail

usage() {
  cat <<'END'
Usage: scripts/gpu-check.sh [OPTION]... [PART]...

Parts, by default "build doctor bench tests", which is the most telling work first:
  build     Compile the CUDA extension in place. Needs nvcc, CMake, ninja, pybind11 and CUTLASS_INCLUDE_DIR.
  doctor    `attnmask doctor`: a short check of each backend.
  bench     The main workloads and three more: against the peers that need no compiling, then fa4, plain and flex.
  tests     tests/core and tests/cuda, on all cores.
  sanitize  `attnmask doctor` under compute-sanitizer's memcheck and racecheck.
  tuned     flex-tuned on the same workloads. It compiles for minutes, so give it a run of its own.
  untuned, features, extra, models
            That suite of `attnmask bench`.

Options:
  --out DIR           For logs, JSON and the report. By default a new folder under results/.
                      The report joins all the JSON files there, so several runs can share one.
  --seconds N         The one deadline, for all parts together. By default 470.
  --tests 'ARGS'      pytest's arguments, in place of "tests/core tests/cuda".
  --workloads 'ARGS'  The workloads of bench and tuned.
  --skip 'A,B*'       Contenders to leave out.
  --python PATH       By default python.

Logs and JSON are written as results come. Exits with 1 if a part fails or runs out of time.
END
}

die() { echo "gpu-check: $*. See --help." >&2; exit 2; }

root=$(cd "$(dirname "$0")/.." && pwd)
out=$root/results/$(date +%Y%m%d-%H%M%S)
seconds=470 python=python skip="" parts=()
tests="tests/core tests/cuda"
workloads="main shared-prefix cache-30k pack-32k"
while (($#)); do
  case $1 in
    build | doctor | tests | sanitize | bench | tuned | untuned | features | extra | models) parts+=("$1") ;;
    --out | --seconds | --tests | --workloads | --skip | --python)
      (($# > 1)) || die "$1 needs a value"
      printf -v "${1#--}" %s "$2"
      shift ;;
    -h | --help) usage; exit ;;
    *) die "there is no part or option $1" ;;
  esac
  shift
done
((${#parts[@]})) || parts=(build doctor bench tests)
[[ $seconds =~ ^[1-9][0-9]*$ ]] || die "--seconds takes a whole number, got $seconds"
interpreter=$(command -v "$python") || die "there is no $python"
python=$(realpath --no-symlinks "$interpreter")
mkdir -p "$out" || die "cannot make $out"
out=$(realpath "$out")
cd "$root" || exit 2

cores=$(env -u OMP_NUM_THREADS nproc)
export OMP_NUM_THREADS=1 PYTHONUNBUFFERED=1 COLUMNS=100
export FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED=1  # so that a restarted workload does not compile it again
start_s=12 report_s=20 status=0 summary=() running=""
# timeout has its own process group, which the terminal's signals do not reach.
trap '[[ -n $running ]] && kill "$running"; exit 130' INT TERM

left() { echo $((seconds - report_s - SECONDS)); }

# step NAME MOST_SECONDS COMMAND...: logs to NAME.log and returns the command's status, or 124 when out of time.
step() {
  local name=$1 limit=$(($2 < $(left) ? $2 : $(left))) began=$SECONDS code=124 verdict
  shift 2
  if ((limit > 0)); then
    echo "== $name, at most $limit s"
    timeout --kill-after=5 "$limit" "$@" >"$out/$name.log" 2>&1 &
    running=$!
    wait "$running"
    code=$? running=""
    ((code == 0)) || tail -n 25 "$out/$name.log"
  fi
  case $code in
    0) verdict=ok ;;
    124 | 137) verdict="OUT OF TIME" ;;
    *) verdict="FAILED ($code)" ;;
  esac
  ((code == 0)) || status=1
  summary+=("$(printf '%-10s %4d s  %s' "$name" $((SECONDS - began)) "$verdict")")
  echo "${summary[-1]}" >>"$out/summary.txt"
  return "$code"
}

# share LIMIT: a part keeps to its limit only where later parts need the time.
share() { ((index + 1 < ${#parts[@]})) && echo "$1" || echo "$seconds"; }

# bench NAME SECONDS ARGUMENT...: the benchmark keeps to its time itself, and so ends with what it could measure.
bench() {
  local name=$1 time=$2
  shift 2
  step "$name" "$time" "$python" -m attnmask bench "$@" --jobs $((cores * 3 / 2)) \
    --seconds $((time > start_s ? time - start_s : 1)) --json "$out/$name.json"
}

# turn: the seconds for a benchmark's part. The tests get what they leave, which is at least a quarter.
turn() {
  local benchmarks=0 percent=100 later
  for later in "${parts[@]:index}"; do
    case $later in
      build | doctor | tests | sanitize) percent=75 ;;
      *) ((++benchmarks)) ;;
    esac
  done
  echo $(($(left) * percent / 100 / benchmarks))
}

# compiling_peers: those of them that --skip leaves, with commas between.
compiling_peers() {
  local peer pattern kept="" patterns
  IFS=, read -ra patterns <<<"$skip"
  for peer in fa4 plain flex; do
    for pattern in "${patterns[@]}"; do [[ $peer == $pattern ]] && continue 2; done
    kept+=,$peer
  done
  echo "${kept#,}"
}

read -ra tests <<<"$tests"
read -ra workloads <<<"$workloads"
nvidia-smi >"$out/nvidia-smi.txt" 2>&1 || echo "No GPU answers: the parts run on the CPU, which proves nothing about one."

for index in "${!parts[@]}"; do
  part=${parts[index]}
  case $part in
    build) step build "$(share 100)" env ATTNMASK_CUDA=1 "$python" setup.py build_ext --inplace ;;
    doctor) step doctor "$(share 60)" "$python" -m attnmask doctor ;;
    tests)
      step tests "$(share 130)" "$python" -m pytest -v -n "$cores" --junitxml "$out/tests.xml" "${tests[@]}"
      tail -n 1 "$out/tests.log" ;;
    sanitize)
      for tool in memcheck racecheck; do
        # Without the caching allocator, an access outside a tensor is an access outside an allocation.
        step "$tool" "$(share 100)" env PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
          compute-sanitizer --tool "$tool" --error-exitcode 1 "$python" -m attnmask doctor
      done ;;
    tuned) bench tuned "$(turn)" "${workloads[@]}" --only flex-tuned ;;
    bench)
      bench bench $(($(turn) / 2)) "${workloads[@]}" --skip "fa4,plain,flex*${skip:+,$skip}"
      if [[ -n $(compiling_peers) ]]; then
        bench peers "$(turn)" "${workloads[@]}" --only "$(compiling_peers)"
      fi ;;
    *) bench "$part" "$(turn)" "$part" --skip "flex-tuned${skip:+,$skip}" ;;
  esac
done

saved=()
for file in "$out"/*.json; do [[ -e $file ]] && saved+=(--load "$file"); done
if ((${#saved[@]})); then
  timeout "$report_s" "$python" -m attnmask bench "${saved[@]}" --plot "$out/report.png" | tee "$out/report.txt" || status=1
  [[ -e $out/tuned.json ]] || echo "flex-tuned is not among the peers yet. Add it with: $0 --out $out tuned" |
    tee -a "$out/report.txt"
fi
printf '%s\n' "" "${summary[@]}" "Logs and results are in $out"
exit "$status"
