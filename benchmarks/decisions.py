"""How far `solve` proves the breeding pigs, and that it stops at its budget.

python benchmarks/decisions.py [MONTHS ...]
"""

import sys
import time
from pathlib import Path

import bndsl

PIGS = (Path(__file__).parents[1] / "models" / "pigs.bn").read_text(encoding="utf-8")


def main(lengths: list[int]) -> None:
    print("months  expected utility      bound  proved    nodes  strategies  CPU seconds")
    for months in lengths:
        model = bndsl.loads(PIGS.replace("Health[4]", f"Health[{months}]").replace("horizon 4", f"horizon {months}"))
        start = time.process_time()
        found = model.solve()
        seconds = time.process_time() - start
        figures = f"{found.expected_utility:16.4f} {found.bound:10.4f}  {found.optimal!s:6} {found.nodes:8,}"
        print(f"{months:6,}  {figures}  {f'4^{months - 1}':>10}  {seconds:11.2f}", flush=True)


if __name__ == "__main__":
    main([int(months) for months in sys.argv[1:]] or [4, 12, 100, 1000, 2000, 4000])
