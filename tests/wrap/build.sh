#!/usr/bin/env bash
# build.sh TOOLS OUT: builds the mocks and the guests against the makers' headers, which tools/test has put in TOOLS.
set -euo pipefail
tools=$(realpath "$1") out=$(realpath "$2")
cd "$(dirname "$(realpath "$0")")"

compile() {
    cc -O2 -Wall -Werror -Wno-unused-value -Wno-missing-braces -pthread -I"$out" -isystem "$tools/viewers/include" -isystem "$tools/hip/usr/include" \
        -isystem "$tools/drivers/targets/x86_64-linux/include" "$@"
}

compile -shared -fPIC mocks/card.c -o "$out/libcard.so"
cat >"$out/card.json" <<END
{"file_format_version": "1.1.2", "layer": {"name": "VK_LAYER_TEST_card", "type": "GLOBAL", "library_path": "./libcard.so",
 "api_version": "1.4.0", "implementation_version": "1", "description": "A small discrete card"}}
END
"$tools/prefix/bin/glslc" --target-env=vulkan1.2 -mfmt=c guest/pass.comp -o "$out/pass.inc"
compile guest/{main,vulkan}.c "$tools/vulkan/libvulkan.so.1" -Wl,--allow-shlib-undefined -o "$out/vulkan"
compile guest/aliases.c "$tools/vulkan/libvulkan.so.1" -Wl,--allow-shlib-undefined -o "$out/aliases"

echo 'int optixQueryFunctionTable(void) { return 0; }' | compile -shared -fPIC -xc - -o "$out/libnvoptix.so.1"

for api in cuda:libcuda.so.1 hip:libamdhip64.so.6; do
    name=${api%:*} library=${api#*:}
    compile "-D${name^^}" -shared -fPIC -Wl,-Bsymbolic,-soname,"$library" mocks/driver.c -o "$out/$library"
    compile "-D${name^^}" guest/{main,runtime}.c "$out/$library" -o "$out/$name"
done
