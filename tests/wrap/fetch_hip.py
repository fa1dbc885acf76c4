"""Unpacks HIP's headers into a folder. Only Debian has those of ROCm 6, and only in its unstable release."""

import hashlib
import lzma
import subprocess
import sys
from pathlib import Path
from urllib.request import urlopen

DEBIAN = "https://deb.debian.org/debian/"

index = lzma.decompress(urlopen(DEBIAN + "dists/sid/main/binary-amd64/Packages.xz").read()).decode()
entries = [part.partition("\n\n")[0] for part in index.split("\nPackage: libamdhip64-dev\n")[1:]]
packages = [dict(line.split(": ", 1) for line in entry.splitlines() if ": " in line) for entry in entries]
newest = max(packages, key=lambda package: package["Version"])
archive = urlopen(DEBIAN + newest["Filename"]).read()
assert hashlib.sha256(archive).hexdigest() == newest["SHA256"]

folder = Path(sys.argv[1])
folder.mkdir()
(folder / "package.deb").write_bytes(archive)
subprocess.run("ar x package.deb && tar xf data.tar.*", shell=True, check=True, cwd=folder)
