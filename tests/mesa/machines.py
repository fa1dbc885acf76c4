"""Machines with AMD's and Intel's cards, as Mesa's drivers see them through drm-shim and pose.c."""

import json
import os
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

TARGET = Path(__file__).parents[2] / "target"
RIG = TARGET / "mesa"
LIBRARIES = RIG / "root/usr/lib/x86_64-linux-gnu"
GIB = 1 << 30


@dataclass(frozen=True)
class Machine:
    """Sizes are in GiB. `ram` is what the system has, after any carve-out."""

    chip: str  # a name that AMD's shim knows, or a PCI id for Intel's
    vram: float
    ram: int = 64
    gtt: int = 0  # the kernel's default is half of RAM
    gtt_used: int = 0
    variables: dict = field(default_factory=dict)

    @property
    def is_intel(self):
        return self.chip.startswith("0x")

    def files(self):
        gtt = self.gtt or self.ram // 2
        pools = {"vram_total": self.vram, "vram_used": 0, "gtt_total": gtt, "gtt_used": self.gtt_used}
        return {
            "proc/meminfo": f"MemTotal: {self.ram << 20} kB\nMemAvailable: {self.ram - 2 << 20} kB\n",
            "proc/self/cgroup": "",
            **{
                f"sys/bus/pci/devices/0000:04:00.0/mem_info_{name}": f"{int(gib * GIB)}\n"
                for name, gib in pools.items()
            },
        }

    def run(self, program, *arguments):
        driver, shim, chip = (
            ("intel", RIG / "intel_shim.so", "INTEL_STUB_GPU_DEVICE_ID")
            if self.is_intel
            else ("radeon", LIBRARIES / "libamdgpu_noop_drm_shim.so", "AMDGPU_GPU_ID")
        )
        with tempfile.TemporaryDirectory() as folder:
            for name, text in self.files().items():
                path = Path(folder, "files", name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text)
            variables = {
                "PATH": os.environ["PATH"],
                "HOME": folder,
                "VK_DRIVER_FILES": str(RIG / f"root/usr/share/vulkan/icd.d/{driver}_icd.json"),
                "VK_LOADER_LAYERS_DISABLE": "~all~",
                "MESA_SHADER_CACHE_DIR": str(RIG / "shader-cache"),
                "POSE_FILES": f"{folder}/files",
                "POSE_VRAM": str(int(self.vram * 1024)),
                "POSE_GTT": str(1024 * (self.ram if self.is_intel else self.gtt or self.ram // 2)),
                "POSE_GTT_USED": str(1024 * self.gtt_used),
                chip: self.chip,
                **self.variables,
            }
            loader = [LIBRARIES / "ld-linux-x86-64.so.2", "--library-path", LIBRARIES]
            command = [*loader, "--preload", f"{RIG / 'pose.so'} {shim}", TARGET / "debug" / program, *arguments]
            return subprocess.run(command, check=False, env=variables, capture_output=True, text=True, timeout=3600)

    def json(self, *arguments):
        """What a command of outcore prints with --json. Since nothing executes, `doctor` prints it and then fails."""
        done = self.run("outcore", *arguments, "--json")
        assert done.stdout, done.stderr
        return json.loads(done.stdout)


CARDS = {
    "rdna2": Machine("navi21", vram=16),  # RX 6800
    "rdna3": Machine("navi31", vram=24),  # RX 7900 XTX
    "rdna4": Machine("gfx1201", vram=16),  # RX 9070 XT
    "strix-halo": Machine("strix1", vram=96, ram=32, variables={"POSE_STRIX_HALO": "1"}),
    "arc-a": Machine("0x56a0", vram=16),  # A770
    "arc-b": Machine("0xe20b", vram=12),  # B580
}
