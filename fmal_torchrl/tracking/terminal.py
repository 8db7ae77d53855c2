"""Progress and the closing table on the terminal."""

import sys

from tqdm import tqdm

from fmal_torchrl.text import aligned
from fmal_torchrl.training.results import Evaluation, Results


class Progress:
    """A bar with speed and time left, and a line for each evaluation."""

    def __init__(self, step: int, total_steps: int) -> None:
        # A log file gets a line now and then, where a terminal redraws one.
        interval = 0.5 if sys.stderr.isatty() else 30
        self._bar = tqdm(
            initial=step, total=total_steps, unit="step", unit_scale=True, smoothing=0, mininterval=interval
        )
        self._activity = ""

    def on_activity(self, description: str) -> None:
        if description != self._activity:
            self._activity = description
            self._bar.set_description(description)

    def on_update(self, step: int, metrics: dict[str, float]) -> None:
        if "train/episode_return" in metrics:
            self._bar.set_postfix_str(f"return {metrics['train/episode_return']:.1f}", refresh=False)
        self._bar.update(step - self._bar.n)

    def on_evaluation(self, tasks: list[str], evaluation: Evaluation) -> None:
        measured = zip(tasks, evaluation.train, strict=True)
        returns = ", ".join(f"{task} {value:.1f}" for task, value in measured if value is not None)
        self._bar.write(f"step {evaluation.step:,} ({evaluation.kind.replace('_', ' ')}): {returns}", sys.stderr)

    def close(self) -> None:
        self._bar.close()


def returns_table(results: Results) -> str:
    labels = ["untrained", *(f"after {task}" for task in results.sequence), "final"]
    evaluations = [evaluation for evaluation in results.evaluations if evaluation.kind != "periodic"]
    rows = [["", *results.tasks]]
    for label, row in zip(labels, evaluations, strict=True):
        rows.append(
            [
                label,
                *(f"{train:.2f} ({unseen:.2f})" for train, unseen in zip(row.train, row.unseen, strict=True)),
            ]
        )
    title = f"Mean return over {evaluations[0].episodes} episodes on training levels (and on unseen ones)"
    return f"{title}\n{aligned(rows)}"
