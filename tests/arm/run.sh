#!/usr/bin/env bash
# Checks Linux on Arm under qemu-user: lints and tests the kernels, and compares a real model's logits with those of
# the command for x86-64. qemu shows neither an Arm CPU's speed nor how it reorders accesses to memory.
#
#   tests/arm/run.sh [COMMAND]    COMMAND is the one for x86-64, by default target/release/outcore
#
# With OUTCORE_TEST_THOROUGH set, every test of the kernels runs, and every case on each CPU.
set -euo pipefail
source "$(dirname "$(realpath "$0")")/../../tools/cross/linux.sh"
native=$(realpath "${1-$root/target/release/outcore}")
thorough=${OUTCORE_TEST_THOROUGH-}
cd "$root"

# The kernels that each CPU must choose.
declare -A kernels=([cortex-a72]=NEON [neoverse-n1]=NEON-dotprod)
# These tests take most of the time. The others still reach every kernel, with every block type.
slow_tests=(_of_every_type kv_of_several quantized_kv sliding_windows a_row_that a_short_last scalar_kernels)

arm() {
    tools/cross/arm "$1" --quiet --locked --config tests/arm/profile.toml "${@:2}"
}

arm clippy -p outcore-cpu --all-targets -- --deny warnings
arm build -p outcore-cli
check_portable target/aarch64-unknown-linux-gnu/debug/outcore

[[ $thorough ]] && slow_tests=()
for cpu in "${!kernels[@]}"; do
    # With the command's package too, the tests use the dependencies that are built already.
    QEMU_CPU=$cpu arm test -p outcore-cpu -p outcore-cli --lib -- "${slow_tests[@]/#/--skip=}"
done

folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
export OUTCORE_CACHE_DIR=$folder/cache XDG_CONFIG_HOME=$folder
model=$(HF_HUB_OFFLINE=1 "$native" pull HuggingFaceTB/SmolLM2-135M-Instruct)
"$native" quantize "$model" --type Q4_0 "$folder/q4_0.gguf"

# field NAME JSON
field() {
    python3 -c 'import json, sys; print(json.loads(sys.argv[2])[sys.argv[1]])' "$@"
}

# compare CPU WEIGHTS MODEL FLAGS…: WEIGHTS is ram or disk, which is where the flags must put them.
compare() {
    local cpu=$1 weights=$2 expected found
    local run=(run "$3" --device cpu --threads 2 --ctx-size 256 --disk 0 --json --temp 0 -n 2 --raw -p "France is in")
    expected=$("$native" "${run[@]}" 2>/dev/null)
    found=$(QEMU_CPU=$cpu arm run -p outcore-cli -- "${run[@]}" "${@:4}" 2>"$folder/notes") || {
        cat "$folder/notes"
        exit 1
    }
    local place=ram
    grep --quiet 'are read from disk' "$folder/notes" && place=disk
    diff <(printf '%s\n' "$(field logits_digest "$expected")" "cpu (${kernels[$cpu]}, 2 threads)" "$weights") \
        <(printf '%s\n' "$(field logits_digest "$found")" "$(field device "$found")" "$place")
    echo "$cpu gives the digest of x86-64, with weights in $weights: $(field logits_digest "$found")"
}

compare neoverse-n1 disk "$model" --ram 200MiB
compare neoverse-n1 ram "$folder/q4_0.gguf"
compare cortex-a72 disk "$folder/q4_0.gguf" --ram 150MiB
if [[ $thorough ]]; then
    compare neoverse-n1 ram "$model"
    compare neoverse-n1 disk "$folder/q4_0.gguf" --ram 150MiB
    compare cortex-a72 ram "$model"
    compare cortex-a72 disk "$model" --ram 200MiB
    compare cortex-a72 ram "$folder/q4_0.gguf"
fi
