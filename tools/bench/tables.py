"""The tables that `braze bench` prints. Ratios are for the last backend, and above 1 where it does better."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from braze.tools.bench.jobs import FLOOR, Results, Row


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        yield "   ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()


def _figure(row: Row, metric: str) -> str:
    if metric not in row:
        return "FAILED" if "failed" in row else "-"
    return f"{row[metric]:.1f}" + (f" (err {row['error']:.0e})" if row.get("error") else "")


def _details(row: Row) -> list[str]:
    if "same_bits" not in row:
        return ["-"] * 3
    counts = [str(row["launches"]), str(len(row["fallbacks"]))] if "launches" in row else ["-"] * 2
    return [*counts, "yes" if row["same_bits"] else "NO"]


def _ratios(results: Results, metric: str, above: Sequence[str], below: str) -> dict[str, float]:
    """For each workload, the least figure of the columns `above`, over that of `below`."""
    ratios = {}
    for name, rows in results.items():
        figures = [rows[column][metric] for column in above if rows.get(column, {}).get(metric)]
        if figures and rows.get(below, {}).get(metric):
            ratios[name] = min(figures) / rows[below][metric]
    return ratios


def _summary(results: Results, backends: Sequence[str], metric: str) -> Iterator[str]:
    *others, ours = backends
    rivals = {other: [other] for other in others}
    if len(compiled := [other for other in others if other != "eager"]) > 1:
        rivals[f"best of {', '.join(compiled)}"] = compiled
    if compiled and "eager" in others:
        rivals["best of all"] = others
    for label, columns in rivals.items():
        if ratios := _ratios(results, metric, columns, ours):
            mean, lowest = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
            count = f"{len(ratios)} of {len(results)}"
            yield f"{label} / {ours}: geomean {mean:.2f}, lowest {ratios[lowest]:.2f} ({lowest}), on {count}"
    for backend in backends if metric == "device_us" else ():
        if ratios := _ratios(results, metric, [backend], FLOOR):
            mean, highest = statistics.mean(ratios.values()), max(ratios, key=ratios.__getitem__)
            count = f"{len(ratios)} streaming"
            yield f"{backend} / floor: mean {mean:.2f}, highest {ratios[highest]:.2f} ({highest}), on {count}"


def _speedups(results: Results, backends: Sequence[str], metric: str) -> dict[str, float]:
    return _ratios(results, metric, [other for other in backends[:-1] if other != "eager"] or ["eager"], backends[-1])


def worst_first(results: Results, backends: Sequence[str], metric: str) -> Results:
    """Those with no ratio, such as failures, lead."""
    speedups = _speedups(results, backends, metric)
    return {name: results[name] for name in sorted(results, key=lambda name: speedups.get(name, 0))}


def farthest_from_floor(results: Results, backend: str, count: int = 20) -> str:
    """A rival may share a cliff, which a ratio then hides. The least time that any call took counts as no loss."""
    timed = {name: rows for name, rows in results.items() if FLOOR in rows and "device_us" in rows[backend]}
    times = {name: (rows[FLOOR]["device_us"], rows[backend]["device_us"]) for name, rows in timed.items()}
    least = min((us for _, us in times.values()), default=0)
    ratios = {name: us / (floor + least) for name, (floor, us) in times.items()}
    lines = [[f"over the floor plus {least:.1f} us", FLOOR, backend, "ratio"]]
    for name in sorted(ratios, key=ratios.__getitem__, reverse=True)[:count]:
        lines.append([name, *(f"{us:.1f}" for us in times[name]), f"{ratios[name]:.2f}"])
    return "\n".join(_aligned(lines))


def only(results: Results, backends: Sequence[str], metric: str) -> Results:
    """Just that figure, or a failure, of those backends."""
    return {
        name: {
            backend: {key: rows[backend][key] for key in rows[backend].keys() & {metric, "failed"}}
            for backend in backends
        }
        for name, rows in results.items()
    }


def table(results: Results, backends: Sequence[str], metric: str) -> str:
    has_floor = metric == "device_us" or any(metric in rows.get(FLOOR, {}) for rows in results.values())
    columns = [FLOOR, *backends] if has_floor else backends
    ours = backends[-1]
    speedups = _speedups(results, backends, metric)
    detailed = any("same_bits" in rows[ours] for rows in results.values())
    lines = [[metric, *columns, "ratio", *(("launches", "fallbacks", "same bits") if detailed else ())]]
    for name, rows in results.items():
        figures = [_figure(rows.get(column, {}), metric) for column in columns]
        ratio = f"{speedups[name]:.2f}" if name in speedups else "-"
        lines.append([name, *figures, ratio, *(_details(rows[ours]) if detailed else ())])
    return "\n".join([*_aligned(lines), "", *_summary(results, backends, metric)]).rstrip()


def errors(results: Results, backends: Sequence[str]) -> str:
    """Errors against float64. The last column is above 1 where the last backend is further off than eager."""
    metric, columns = "float64_error", list(dict.fromkeys(["eager", *backends]))
    ratios = _ratios(results, metric, backends[-1:], "eager")
    lines = [[metric, *columns, "over eager's"]]
    for name, rows in results.items():
        figures = [f"{rows[column][metric]:.1e}" if metric in rows.get(column, {}) else "-" for column in columns]
        lines.append([name, *figures, f"{ratios[name]:.2f}" if name in ratios else "-"])
    return "\n".join(_aligned(lines))


def saved(results: Results, backends: Sequence[str]) -> str:
    """The first result from a saved program, against the quickest warm start of the other compilers."""
    *others, ours = backends
    lines, ratios = [["saved_s", ours, "import_s", "others' warm_s", "ratio", "same bits"]], []
    for name, rows in results.items():
        row, warm = rows[ours], [rows[o]["warm_s"] for o in others if o != "eager" and "warm_s" in rows[o]]
        if "saved_s" not in row:
            lines.append([name, _figure(row, "saved_s"), *"----"])
            continue
        ratios += [min(warm) / row["saved_s"]] if warm else []
        against = [f"{min(warm):.2f}", f"{ratios[-1]:.2f}"] if warm else "--"
        times = (f"{row[metric]:.2f}" for metric in ("saved_s", "import_s"))
        lines.append([name, *times, *against, "yes" if row["saved_bits"] else "NO"])
    table = "\n".join(_aligned(lines))
    if not ratios:
        return table
    return f"{table}\n\nwarm / saved: geomean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}"


def lengths(results: Results) -> str:
    """A line for each backend."""
    metrics = ("new_us", "seen_us", "repeated_us", "first_s", "variants_s", "run_s")
    lines = []
    for name, rows in results.items():
        lines.append([name, *metrics, "new / seen", "error"])
        for backend, row in rows.items():
            more = (
                ["-", "-"]
                if "failed" in row
                else [f"{row['new_us'] / row['seen_us']:.2f}", f"{row['worst_error']:.0e}"]
            )
            lines.append([backend, *(_figure(row, metric) for metric in metrics), *more])
    return "\n".join(_aligned(lines))


def notes(results: Results) -> list[str]:
    """Each distinct failure and list of fallbacks, with the workloads that have it."""
    names: dict[str, list[str]] = defaultdict(list)
    for name, rows in results.items():
        for backend, row in rows.items():
            if "failed" in row:
                names[f"{backend} failed: {' '.join(row['failed'].split())}"].append(name)
            elif row.get("fallbacks"):
                names[f"{backend} fell back on {', '.join(sorted(set(row['fallbacks'])))}"].append(name)
    return [
        f"{', '.join(some[:3])}{f' and {len(some) - 3} more' * (len(some) > 3)}: {note}" for note, some in names.items()
    ]
