#!/usr/bin/env bash
# Uses the release archive as its users do, outside the checkout. tools/test runs this after it has built everything.
set -euo pipefail
cd "$(dirname "$(realpath "$0")")/.."
checkout=$PWD

archive=$(tools/package --built)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
tar --extract --strip-components 1 --file "$archive"
export PKG_CONFIG_PATH=$folder/lib/pkgconfig LD_LIBRARY_PATH=$folder/lib
export OUTCORE_CACHE_DIR=$folder/cache XDG_CONFIG_HOME=$folder

model=HuggingFaceTB/SmolLM2-135M-Instruct
bin/outcore run "$model" --device cpu --temp 0 -n 12 -p "What is the capital of France?" | grep Paris
bash -c '. share/bash-completion/completions/outcore; complete -p outcore' | grep _outcore
grep --quiet 'ctx\\-size' share/man/man1/outcore-run.1

read -ra include <<<"$(pkg-config --cflags outcore)"
read -ra shared <<<"$(pkg-config --libs outcore)"
read -ra static <<<"$(pkg-config --static --libs outcore | sed 's/-loutcore_c/-l:liboutcore_c.a/')"
strict=(-Wall -Wextra -Werror -pedantic -g -fsanitize=address "${include[@]}")
echo '#include <outcore.h>
int main() { return !outcore_version(); }' | c++ -std=c++11 "${strict[@]}" -x c++ - "${shared[@]}" -o header
cc -std=c11 "${strict[@]}" "$checkout/crates/capi/tests/abi.c" "${static[@]}" -o abi
cc -std=c99 "${strict[@]}" share/doc/outcore/cohort.c "${shared[@]}" -o cohort
./header
./abi "$checkout/target/test-data/tiny"

# A driver's own leaks are not ours, so the example gets none.
weights=$(HF_HUB_OFFLINE=1 bin/outcore pull "$model")
VK_DRIVER_FILES=none ./cohort "$weights" 2 4 | tee answers
"$OUTCORE_TEST_PYTHON" - <<'END'
import json

replies = [json.loads(line.split(": ", 1)[1]) for line in open("answers").readlines()[:4]]
assert len(replies) == 4 and all(it["mood"] in ("warm", "wary", "cross") and len(it["line"]) <= 24 for it in replies)
END
