"""Results as Markdown tables and as a chart."""

import io
from collections import defaultdict

from benchmarks.harness import Row


def _by_job(results: list[dict]) -> dict[str, list[Row]]:
    jobs = defaultdict(list)
    for result in results:
        jobs[result["job"]].append(Row(**result))
    return jobs


def tables(results: list[dict]) -> str:
    parts = []
    for job, rows in _by_job(results).items():
        lines = [["case", "ckptstore", "peer", "ratio", "goal", "limit"], ["---", *["---:"] * 5]]
        lines += [row.cells() for row in rows]
        if not any(row.limit for row in rows):
            lines = [line[:-1] for line in lines]
        parts.append(f"### {job}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines))
    return "\n\n".join(parts)


def chart(results: list[dict]) -> str:
    """Each case as its ratio over its goal, so that all right of the line meet theirs."""
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "benchmarks", "font.size": 9}
    jobs = _by_job([result for result in results if result["goal"]])
    figure, axes = plt.subplots(figsize=(8, 0.9 + 0.3 * len(jobs)), layout="constrained")
    for line, rows in enumerate(jobs.values()):
        margins = [row.ratio / row.goal for row in rows]
        colours = ["#1f77b4" if margin >= 1 else "#d95f02" for margin in margins]
        axes.scatter(margins, [line] * len(rows), c=colours, alpha=0.7, s=24)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(range(len(jobs)), [job.replace("`", "") for job in jobs])
    axes.invert_yaxis()
    axes.set_xlabel("result ÷ goal, one dot a case")
    axes.grid(axis="y", alpha=0.3)
    figure.savefig(text := io.StringIO(), format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()
