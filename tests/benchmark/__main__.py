import sys

from benchmark import explain, report, simulation, speed

PARTS = {
    "startup": speed.startup_rate,
    "overhead": speed.overhead,
    "memory": speed.memory,
    "quick": speed.quick_profile,
    "gpu": speed.against_nccl_tests,
    "explain": explain.figures,
    "report": report.many_stacks,
    "statistics": simulation.figures,
}


def main():
    chosen = sys.argv[1:] or list(PARTS)
    if unknown := set(chosen) - set(PARTS):
        sys.exit(f"There is no part {unknown.pop()!r}. Choose from: {', '.join(PARTS)}.")
    missed = False
    for part in chosen:
        for figure in PARTS[part]():
            mark = {True: "met", False: "MISSED", None: "not measured"}[figure.met]
            print(f"{mark:<13}{figure.what}: {figure.measured} (target: {figure.target})", flush=True)
            missed |= figure.met is False
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
