"""One engine on one workload, in a process of its own, timed whenever the parent asks."""

import itertools
import json
import os
import statistics
import subprocess
import sys
import time


def serve(engine, name, cores):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(cores)])
    from engines import ENGINES
    from workloads import named

    workload = named(name)
    step, convert = ENGINES[engine](workload)
    batches = itertools.cycle([tuple(map(convert, batch)) for batch in workload.batches()])
    start = time.perf_counter()
    losses = [step(*next(batches)).item()]
    first_call = time.perf_counter() - start
    losses += [step(*next(batches)).item() for _ in range(4)]
    with open("/proc/self/status") as status:  # before the profile, which takes memory of its own
        memory = next(int(row.split()[1]) << 10 for row in status if row.startswith("VmHWM"))
    kernels = step.profile(*next(batches)).kernels if engine == "jit" else []
    work = sum(kernel.multiply_adds for kernel in kernels)
    started = {"first_call": first_call, "losses": losses, "multiply_adds": work, "memory": memory}
    print(json.dumps(started), flush=True)

    for line in sys.stdin:
        times, end = [], time.perf_counter() + float(line)
        while time.perf_counter() < end or len(times) < 2:
            x, t = next(batches)
            start = time.perf_counter()
            step(x, t).item()
            times.append(time.perf_counter() - start)
        times = times[max(len(times) // 4, 1) :]  # the first find cold caches and sleeping threads
        reply = {"median": statistics.median(times), "mean": statistics.mean(times)}
        print(json.dumps(reply), flush=True)


def environment_for(cores, cache, threads=None):
    pinned = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    environment = {key: value for key, value in os.environ.items() if key not in pinned}
    limits = {"OMP_NUM_THREADS": str(threads or cores), "OPENBLAS_NUM_THREADS": str(cores)}
    return environment | limits | {"TINYGRAD_KO_CACHE": cache}


class Worker:
    """The parent's end. `started` is None if the engine cannot run the workload."""

    def __init__(self, engine, name, cores, cache, threads=None):
        self.engine, self.cores, self.rounds = engine, cores, []
        environment = environment_for(cores, cache, threads)
        self.process = subprocess.Popen(
            [sys.executable, __file__, engine, name, str(cores)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if engine in ("jit", "eager") else subprocess.DEVNULL,
            env=environment,
            text=True,
        )
        self.started = json.loads(self.process.stdout.readline() or "null")

    def time(self, seconds):
        print(seconds, file=self.process.stdin, flush=True)
        self.rounds.append(json.loads(self.process.stdout.readline()))
        time.sleep(0.05)  # its idle threads stop spinning

    def seconds(self, kind="median"):
        return statistics.median(result[kind] for result in self.rounds)

    def first_call(self):
        return self.started["first_call"]

    def memory(self):
        return self.started["memory"]

    def close(self):
        self.process.communicate()


if __name__ == "__main__":
    serve(*sys.argv[1:])
