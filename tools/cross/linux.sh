# Sourced by the scripts that build for Linux. They link against an old glibc, so that the result runs on it and on
# every later one. The compilers come from conda-forge, and run on x86-64.

root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
source "$root/tools/cross/conda.sh"

glibc=2.28
# conda-forge has no later standard library for Arm.
rust=1.94.0
gcc=14.3.0
prefix=$root/target/cross/linux

# cargo_for ARCHITECTURE ARGUMENTS…: becomes cargo.
cargo_for() {
    local target=$1-unknown-linux-gnu tools=$prefix/bin/$1-conda-linux-gnu
    local variable=${target//-/_}
    conda_prefix "$prefix" "rust=$rust" "rust-std-aarch64-unknown-linux-gnu=$rust" \
        gcc_impl_linux-{64,aarch64}="$gcc" sysroot_linux-{64,aarch64}="$glibc"
    # These would have each program look for its libraries in the prefix, on any machine.
    rm -f "$prefix"/lib/gcc/*/*/specs
    exec env PATH="$prefix/bin:$PATH" CARGO_BUILD_TARGET="$target" "CARGO_TARGET_${variable^^}_LINKER=$tools-gcc" \
        "CC_$variable=$tools-gcc" "AR_$variable=$tools-ar" cargo "${@:2}"
}

# check_portable FILE…: fails unless each program or library loads on any system with that glibc.
check_portable() {
    local readelf=$prefix/bin/x86_64-conda-linux-gnu-readelf file headers newest
    for file; do
        headers=$("$readelf" --wide --file-header --segments --dynamic --version-info "$file")
        newest=$(grep --only-matching --perl-regexp 'GLIBC_\K[0-9.]+' <<<"$headers GLIBC_$glibc" | sort -V | tail -1)
        [[ $newest == "$glibc" ]] || not_portable "$file needs glibc $newest, and must run on $glibc"
        if grep --extended-regexp '\((RPATH|RUNPATH)\)' <<<"$headers" >&2; then
            not_portable "$file looks for libraries in a folder of this machine"
        fi
        if grep NEEDED <<<"$headers" | grep -Ev '\[(lib(c|m|dl|rt|pthread|gcc_s)|ld-linux[^.]*)\.so' >&2; then
            not_portable "$file needs a library that not every system has"
        fi
        if [[ $headers == *AArch64* ]] && grep '^ *LOAD ' <<<"$headers" | grep -v '0000$' >&2; then
            not_portable "$file would not load where pages have 64 KiB"
        fi
    done
}

not_portable() {
    printf 'error: %s\n  build it with a script of tools/cross, and no flags of your own for the linker\n' "$1" >&2
    exit 1
}
