"""Runs the benchmarks, each script in its own process, and writes their figures to a results file.

  python benchmarks/run.py                                   all that need a GPU
  python benchmarks/run.py host matmul.large --json a.json   a script, and one section of another

The file keeps the sections that do not run. `publish.py` then rewrites the docs from it.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from figures import RESULTS

ON_A_GPU = "host", "library", "matmul", "attention", "tiles", "views", "bandwidth", "latency", "gpt2", "growth.cuda"
ON_A_GPU += "blocks.cuda", "blocks.wgpu", "blocks.compiling", "plain", "exact_math", "sorting"
ON_A_CPU = "growth.compiling", "interpreter", "matmul_cpu", "blocks.cpu", "cpu"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    choices = f"default: {', '.join(ON_A_GPU)}; without a GPU there are {', '.join(ON_A_CPU)}"
    parser.add_argument("parts", nargs="*", metavar="SCRIPT[.SECTION]", help=choices)
    parser.add_argument("--json", type=Path, default=RESULTS, metavar="FILE", help="default: benchmarks/results.json")
    options, failed = parser.parse_intermixed_args(), []
    scripts = {part.partition(".")[0] for part in ON_A_GPU + ON_A_CPU}
    if unknown := [part for part in options.parts if part.partition(".")[0] not in scripts]:
        parser.error(f"there is no benchmark {unknown[0]}; use {', '.join(sorted(scripts))}")
    for part in options.parts or ON_A_GPU:
        script, *section = part.split(".", 1)
        print(f"== {part}", flush=True)
        path = Path(__file__).with_name(f"{script}.py")
        if subprocess.run([sys.executable, path, *section, f"--json={options.json}"]).returncode:
            failed.append(part)
    if failed:
        sys.exit(f"error: there were failures in {', '.join(failed)}")


if __name__ == "__main__":
    main()
