import gc
import statistics
import time


def seconds(fn):
    start = time.perf_counter()
    fn()
    return time.perf_counter() - start


def peak_mebibytes():
    """This process's own peak, on Linux. `ru_maxrss` would start at its parent's."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def steady(*fns, rounds):
    """The median time of one call in a run of calls, as in a training loop.

    Each turn starts with an untimed call, which pays for the memory that the last peer gave back.
    """
    counts = [max(1, int(0.02 / min(seconds(fn), seconds(fn)))) for fn in fns]
    times = [[] for _ in fns]
    for _ in range(rounds):
        for fn, count, taken in zip(fns, counts, times):
            fn()
            taken.append(statistics.median(seconds(fn) for _ in range(count)))
    return [statistics.median(taken) for taken in times]


def compare(title, ours, peers, rounds):
    mine, *theirs = steady(ours, *peers.values(), rounds=rounds)
    ratios = "; ".join(f"{t / mine:.2f}x as fast as {name}" for name, t in zip(peers, theirs))
    print(f"{title}: {1e3 * mine:.2f} ms; {ratios}")
    return mine


def paired(plain, other, rounds):
    """The median of `other`'s time over `plain`'s, in adjacent runs whose order alternates.

    It resolves a few percent, which the drift between two separate medians would hide.
    """
    plain(), other()
    ratios = []
    for turn in range(rounds):
        times = {fn: seconds(fn) for fn in (plain, other)[:: 1 if turn % 2 else -1]}
        ratios.append(times[other] / times[plain])
    return statistics.median(ratios)


def interleaved(*fns, rounds, before=gc.collect):
    """The median time of each function. They take turns, so that drift touches all alike."""
    times = [[] for _ in fns]
    for _ in range(rounds + 1):
        for fn, taken in zip(fns, times):
            before()
            taken.append(seconds(fn))
    return [statistics.median(taken[1:]) for taken in times]
