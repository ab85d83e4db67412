"""Steps beside PyTorch, JAX and ONNX Runtime. Needs Linux and the `peers` extra.

python benchmarks/steps.py                                  the eight small workloads
python benchmarks/steps.py --large --chart speed.png        the nine models of real size
python benchmarks/steps.py resnet gnn --quick               against the usual best peer alone
python benchmarks/steps.py resnet --quick --peers           against none
python benchmarks/steps.py --variants                       inference and float64
python benchmarks/steps.py --generated 20                   models that nobody has tuned for
python benchmarks/steps.py --generated 10 --large           the same, of real size
python benchmarks/steps.py --busy                           while other processes hold the cores
"""

import argparse
import math
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing

import numpy as np
from engines import peers_of
from peak import multiply_adds_per_second
from worker import Worker
from workloads import LARGE, STANDARD, VARIANTS, generated, generated_large, named

CORES = len(os.sched_getaffinity(0))


def time_in_turns(workers, rounds, seconds=0.25):
    for _ in range(rounds):
        for worker in workers:
            worker.time(seconds)


def measure(workload, peers, rounds, quick):
    if peers is None:
        peers = [workload.best_peer] if quick else peers_of(workload)
    with tempfile.TemporaryDirectory() as cache, ExitStack() as stack:

        def start(engine, cores=CORES):
            return stack.enter_context(closing(Worker(engine, workload.name, cores, cache)))

        jit = start("jit")
        cached, eager = ([], []) if quick else ([start("jit")], [start("eager")])
        counts = {CORES} if quick else {1, CORES}
        others = [start(engine, cores) for engine in peers for cores in counts]
        others = [worker for worker in others if worker.started]
        for worker in (*eager, *others):
            message = f"{worker.engine} computes other losses on {workload.name}"
            np.testing.assert_allclose(
                jit.started["losses"], worker.started["losses"], 2e-3, 1e-5, err_msg=message
            )
        peak = multiply_adds_per_second() * 4 / np.dtype(workload.dtype).itemsize
        time_in_turns([jit, *eager, *others], rounds)

    def least(measured, workers, *engines):
        """NaN for what was not run."""
        chosen = [worker for worker in workers if not engines or worker.engine in engines]
        return min(map(measured, chosen), default=math.nan)

    return {
        "workload": workload,
        "jit": jit.seconds(),
        "peer": min(others, key=Worker.seconds, default=None),
        "ratio": least(Worker.seconds, others) / jit.seconds(),
        "peak": jit.started["multiply_adds"] / jit.seconds() / peak,
        "eager": least(Worker.seconds, others, "torch") / least(Worker.seconds, eager),
        "first": [
            jit.first_call(),
            least(Worker.first_call, cached),
            least(Worker.first_call, others, "jax"),
        ],
        "memory": [jit.memory(), least(Worker.memory, others)],
    }


def duration(seconds):
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.3g} µs"


def row(*cells):
    print("|", re.sub(r"\bnan\b(× \(.*?\)|×)?", "–", " | ".join(cells)), "|", flush=True)


def against(ratio, target):
    return f"{ratio:.2f}× ({target:g}{'' if ratio >= target else ', missed'})"


def compare(workloads, peers, rounds, quick):
    columns = [
        "Workload",
        "`jit`",
        "Best peer",
        "Ratio (target)",
        "Share of peak",
        "Eager to PyTorch (target)",
    ]
    row(*columns, "First call, s: cold, cached, JAX", "MB: ours, leanest peer")
    row(*["---"] * 8)
    results = []
    for workload in workloads:
        results.append(result := measure(workload, peers, rounds, quick))
        peer = result["peer"]
        row(
            workload.name,
            duration(result["jit"]),
            f"{duration(peer.seconds())}, {peer.engine} on {peer.cores}" if peer else "–",
            against(result["ratio"], workload.target),
            f"{result['peak']:.0%}",
            against(result["eager"], workload.eager_target),
            ", ".join(f"{seconds:.2f}" for seconds in result["first"]),
            ", ".join(f"{size / 1e6:.0f}" for size in result["memory"]),
        )
    print()
    for name, key in (("Under jit", "ratio"), ("Eager", "eager")):
        ratios = [result[key] for result in results]
        if not any(map(math.isnan, ratios)):
            mean = statistics.geometric_mean(ratios)
            print(f"{name}: geometric mean {mean:.2f}×, lowest {min(ratios):.2f}×")
    return results


def compare_when_busy(workloads, rounds):
    """All threads against one, under the same load. Means, since stalls are what matters."""
    row(
        "Workload",
        *(f"{count} busy: time with all threads over time with one" for count in (1, CORES)),
    )
    row("---", "---", "---")
    for workload in workloads:
        cells = []
        with tempfile.TemporaryDirectory() as cache, ExitStack() as stack:
            workers = [
                stack.enter_context(closing(Worker("jit", workload.name, CORES, cache, threads)))
                for threads in (CORES, 1)
            ]
            for count in range(1, CORES + 1):
                hog = stack.enter_context(
                    subprocess.Popen([sys.executable, "-c", "while True: pass"])
                )
                stack.callback(hog.kill)
                if count in (1, CORES):
                    for worker in workers:
                        worker.rounds.clear()
                    time_in_turns(workers, rounds, 0.5)
                    cells.append(f"{workers[0].seconds('mean') / workers[1].seconds('mean'):.2f}")
        row(workload.name, *cells)


def draw_chart(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    axes, results = figure.subplots(), results[::-1]
    bars = axes.barh(
        [r["workload"].name for r in results], [r["ratio"] for r in results], color="#0072B2"
    )
    notes = [
        f"{r['ratio']:.1f}×   {duration(r['jit'])} against {duration(r['peer'].seconds())}"
        for r in results
    ]
    axes.bar_label(bars, notes, padding=4, fontsize=9)
    axes.axvline(1, color="#D55E00", linewidth=1)
    axes.set_xlim(0, 1.55 * max(r["ratio"] for r in results))
    axes.set_title(f"A step under tk.jit, on {CORES} cores", loc="left")
    axes.set_xlabel("times as fast as the best of PyTorch, JAX and ONNX Runtime")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="workloads; by default the eight small ones")
    parser.add_argument("--variants", action="store_true")
    parser.add_argument("--generated", type=int, default=0, metavar="COUNT")
    parser.add_argument(
        "--seed", type=int, default=random.randrange(10**6), help="by default a fresh one"
    )
    parser.add_argument("--busy", action="store_true")
    parser.add_argument("--peers", nargs="*", help="by default all that suit a workload")
    parser.add_argument("--large", action="store_true")
    parser.add_argument(
        "--quick", action="store_true", help="no eager mode, no cached start, no peer on one core"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", metavar="FILE")
    options = parser.parse_args()
    workloads = [*map(named, options.names), *VARIANTS * options.variants]
    draw = generated_large if options.large else generated
    workloads += [draw(options.seed + i) for i in range(options.generated)]
    workloads = workloads or (LARGE if options.large else STANDARD)
    if options.busy:
        compare_when_busy(workloads, options.rounds)
        return
    results = compare(workloads, options.peers, options.rounds, options.quick)
    if options.chart:
        draw_chart(results, options.chart)


if __name__ == "__main__":
    main()
