#!/usr/bin/env bash
# Uses the release's archive and wheel as their users do, outside the checkout, and lints the workflow that publishes
# them. tools/test runs this after it has built everything. With OUTCORE_TEST_THOROUGH set, the packages are built as
# for a release, and the last commit is also installed with `cargo install --git`.
set -euo pipefail
cd "$(dirname "$(realpath "$0")")/.."
checkout=$PWD
source tools/cross/conda.sh
installers=$checkout/target/cross/installers
conda_prefix "$installers" python pip uv=0.12 actionlint=1.7 shellcheck=0.11

PATH=$installers/bin:$PATH actionlint .github/workflows/release.yml

thorough=${OUTCORE_TEST_THOROUGH-}
archive=$(if [[ $thorough ]]; then tools/package linux-x86_64; else tools/package --built; fi)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
tar --extract --strip-components 1 --file "$archive"
export PKG_CONFIG_PATH=$folder/lib/pkgconfig LD_LIBRARY_PATH=$folder/lib
export OUTCORE_CACHE_DIR=$folder/cache XDG_CONFIG_HOME=$folder

model=HuggingFaceTB/SmolLM2-135M-Instruct
answers() {
    "$@" run "$model" --device cpu --temp 0 -n 12 -p "What is the capital of France?" | grep Paris
}

answers bin/outcore
bash -c '. share/bash-completion/completions/outcore; complete -p outcore' | grep _outcore
grep --quiet 'ctx\\-size' share/man/man1/outcore-run.1

version=$(bin/outcore --version | cut -d' ' -f2)
wheel=$checkout/target/dist/outcore-$version-py3-none-manylinux_2_28_x86_64.whl
[[ $thorough ]] || wheel=$("$checkout/tools/wheel" bin/outcore "$version" linux_x86_64)
# With no PATH, an installer finds no compiler.
"$installers/bin/python" -m venv --without-pip environment
PATH='' "$installers/bin/python" -m pip --python environment/bin/python install --quiet --no-index "$wheel"
answers environment/bin/outcore
answers env PATH='' "$installers/bin/uvx" --quiet --offline --no-cache --python "$installers/bin/python" "$wheel"
if [[ $thorough ]]; then
    cargo install --quiet --locked --root installed --git "file://$checkout" outcore-cli
    answers installed/bin/outcore
fi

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
