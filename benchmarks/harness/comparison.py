"""The simulators side by side: their round times, launch times and accuracies."""

from collections.abc import Iterator, Mapping

from harness.runners import RUNNERS, Measurement
from harness.table import ABSENT, markdown, verdict
from harness.workloads import LAUNCH_TARGET, LAUNCH_WORKLOAD, WORKLOADS

# By workload, then by runner.
Results = Mapping[str, Mapping[str, Measurement]]

# All runners take the same steps from the same start, and so differ only by rounding.
ACCURACY_GAP = 0.02


def accuracy_faults(measured: Mapping[str, Measurement], untrained: float) -> Iterator[str]:
    scores = {runner: measurement.accuracy for runner, measurement in measured.items()}
    if scores and max(scores.values()) - min(scores.values()) > ACCURACY_GAP:
        listed = ", ".join(f"{runner} {score:.2%}" for runner, score in scores.items())
        yield f"accuracies differ by more than {ACCURACY_GAP:.0%}: {listed}"
    for runner, score in scores.items():
        if score <= untrained + ACCURACY_GAP:
            yield f"{runner} learnt too little to compare: from {untrained:.2%} to {score:.2%}"


def tables(results: Results) -> list[str]:
    results = {name: measured for name, measured in results.items() if measured}
    runners = [each for each in RUNNERS if any(each in measured for measured in results.values())]
    speeds, scores = [], []
    for name, measured in results.items():
        row = [measured.get(runner) for runner in runners]
        times = [f"{each.round_s:.3f}" if each else ABSENT for each in row]
        speeds.append([name, *times, *_against_peers(name, measured)])
        scores.append([name, *(f"{m.accuracy:.2%} ({m.set_up})" if m else ABSENT for m in row)])
    return [
        markdown(
            "Seconds a round",
            ["Workload", *runners, "Fastest peer", "Umbel's speed-up", "Target"],
            speeds,
            "Medians, without the first two rounds and the last.",
        ),
        markdown(
            "Test accuracy and set-up",
            ["Workload", *runners],
            scores,
            "After the last round. All get the same initial weights, cohorts and batches.",
        ),
        markdown(
            "Seconds from launch to the end of round 1",
            ["Workload", "umbel", "flower", "Umbel's speed-up", "Target"],
            _launch(results.get(LAUNCH_WORKLOAD, {})),
            "One launch each. Umbel reads the data set's own files, and Flower prepared arrays.",
        ),
    ]


def _against_peers(name: str, measured: Mapping[str, Measurement]) -> list[str]:
    workload = WORKLOADS[name]
    peers = {peer: measured[peer].round_s for peer in workload.peers if peer in measured}
    if not peers or "umbel" not in measured:
        return [ABSENT, ABSENT, f"{workload.target:g}"]
    fastest = min(peers, key=peers.__getitem__)
    return [fastest, *_speed_up(peers[fastest] / measured["umbel"].round_s, workload.target)]


def _launch(measured: Mapping[str, Measurement]) -> list[list[str]]:
    if not {"umbel", "flower"} <= measured.keys():
        return []
    umbel, flower = measured["umbel"].launch_s, measured["flower"].launch_s
    speed_up = _speed_up(flower / umbel, LAUNCH_TARGET)
    return [[LAUNCH_WORKLOAD, f"{umbel:.1f}", f"{flower:.1f}", *speed_up]]


def _speed_up(ratio: float, target: float) -> list[str]:
    return [f"{ratio:.2f}", verdict(f"{target:g}", ratio >= target)]
