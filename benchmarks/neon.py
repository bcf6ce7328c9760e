"""The inner loops of the matrix routines on Arm cores, as llvm-mca models them: `python -m benchmarks.neon`.

It needs `llvm-mca` from LLVM 17 or later, and no Arm machine.
"""

import re
import subprocess
from functools import partial

from gatewise.backends.cpu.matmul.routines import ROUTINES
from gatewise.backends.cpu.runtime import jit
from gatewise.backends.cpu.target import KernelConfig, Target

# LLVM's name for a core, and the vector multiply-adds that its model can start in a cycle.
CORES = {"apple-m1": 3, "neoverse-n1": 2, "neoverse-v1": 4, "neoverse-v2": 4}


def widest_loop(cpu, routine):
    target = Target.describe("aarch64-unknown-linux-gnu", cpu, "+neon")
    module = jit.optimised_module(
        target, partial(ROUTINES[routine], config=KernelConfig(target, 4), name="f")
    )
    blocks = re.split(r"\n(?=\.LBB)", target.machine().emit_assembly(module))
    loops = (re.match(r"(\.LBB\w+):.*?\s\1\b", block, re.DOTALL) for block in blocks)
    return max(
        (loop[0] for loop in loops if loop), key=lambda loop: len(set(re.findall(r"fmla\s+(v\d+)", loop)))
    )


def share_of_peak(cpu, routine):
    loop = widest_loop(cpu, routine)
    line = ["llvm-mca", "-mtriple=aarch64", f"-mcpu={cpu}", "-iterations=100"]
    report = subprocess.run(line, input=loop, capture_output=True, text=True, check=True).stdout
    cycles = int(re.search(r"Total Cycles:\s+(\d+)", report)[1]) / 100
    return f"{loop.count('fmla') / cycles / CORES[cpu]:.0%}" + " (spills)" * ("[sp" in loop)


if __name__ == "__main__":
    print("| Core | Products | Weight gradients |\n|---|---|---|")
    for cpu in CORES:
        print(f"| `{cpu}` | {share_of_peak(cpu, 'multiply')} | {share_of_peak(cpu, 'multiply_outer')} |")
