# Sourced by the scripts that need programs from conda-forge.

# conda_prefix FOLDER PACKAGE…: installs the packages in FOLDER, unless they are there.
conda_prefix() {
    local folder=$1 packages=("${@:2}")
    # A conda prefix cannot be moved, so the stamp has its path too.
    local stamp=$folder/installed wanted=$*
    [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && return
    if ! command -v micromamba >/dev/null; then
        cat >&2 <<END
error: ${packages[*]} would be installed with micromamba, which is not on PATH
  it is one file and needs no root: follow "Micromamba Installation" in the mamba documentation, then run this again
END
        exit 1
    fi
    echo "Installing ${packages[*]} in $folder" >&2
    rm -rf "$folder"
    micromamba create --quiet --yes --no-pyc --override-channels --channel conda-forge --prefix "$folder" \
        "${packages[@]}" >&2
    printf '%s' "$wanted" >"$stamp"
}
