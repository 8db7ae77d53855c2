"""Progress and the closing table on the terminal."""

import sys

from tqdm import tqdm

from fmal_torchrl.core.text import aligned
from fmal_torchrl.results.results import Evaluation, Results, episodes_in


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
            if self._bar.n == self._bar.initial < self._bar.total:
                self._bar.unpause()  # The first evaluation would pass for the time of the first few steps.
            self._bar.set_description(description)

    def on_update(self, step: int, metrics: dict[str, float]) -> None:
        if "train/episode_return" in metrics:
            self._bar.set_postfix_str(f"return {metrics['train/episode_return']:.2f}", refresh=False)
        self._bar.update(step - self._bar.n)

    def on_evaluation(self, tasks: list[str], evaluation: Evaluation) -> None:
        measured = zip(tasks, evaluation.train, strict=True)
        returns = ", ".join(f"{task} {value:.2f}" for task, value in measured if value is not None)
        if returns:
            self._bar.write(f"step {evaluation.step:,} ({evaluation.kind.replace('_', ' ')}): {returns}", sys.stderr)

    def close(self) -> None:
        self._bar.close()


def returns_table(results: Results) -> str:
    def row(label: str, evaluation: Evaluation) -> list[str]:
        pairs = zip(evaluation.train, evaluation.unseen, strict=True)
        return [label, *("" if a is None else f"{a:.2f}" if b is None else f"{a:.2f} ({b:.2f})" for a, b in pairs)]

    rows = [["", *results.tasks], row("untrained", results.evaluations[0])]
    for task, learner in zip(results.sequence, results.of_kind("after_task"), strict=True):
        rows.append(row(f"after {task}", learner))
        delivered = results.find("delivered", learner.step)
        if results.unadapted and delivered and delivered.episodes and delivered is not results.deliveries[-1]:
            rows.append(row("  delivered", delivered))
    rows.append(row("final", results.evaluations[-1]))
    where = " on training levels (and on unseen ones)" * results.has_levels
    episodes = episodes_in((each for each in results.evaluations if each.kind != "periodic"), "train", "unseen")
    return f"Mean return over {episodes}{where}\n{aligned(rows)}"
