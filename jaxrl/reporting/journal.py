"""A run's record: metrics.jsonl, transcripts, TensorBoard events and, if asked, Weights & Biases."""

import json
import math
from collections.abc import Sequence
from typing import Any

from etils import epath

from jaxrl import files
from jaxrl.episodes import Group
from jaxrl.errors import JaxrlError

Metrics = dict[str, Any]


def read_metrics(out: epath.Path) -> list[Metrics]:
    """One dict a step. A last line that a crash cut short is left out."""
    path = out / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1] if line] if path.exists() else []


def import_wandb() -> Any:
    try:
        import wandb
    except ImportError:
        raise JaxrlError('log.wandb needs the extra: run `pip install ".[wandb]"` in the clone.') from None
    return wandb


class Journal:
    """Opening it at `step` forgets all later steps, since they are about to be done again."""

    def __init__(self, out: epath.Path, step: int, wandb: dict[str, Any] | None = None) -> None:
        from tensorboardX import SummaryWriter

        self._path, self._transcripts = out / "metrics.jsonl", out / "transcripts"
        self.lines = [line for line in read_metrics(out) if line["step"] <= step]
        self._rewrite()
        self._transcripts.mkdir(exist_ok=True)
        for path in self._transcripts.glob("*.jsonl"):
            if path.stem.isdigit() and int(path.stem) > step:
                path.unlink()
        self._wandb = import_wandb().init(**wandb, resume="allow") if wandb else None
        if self._wandb:
            self._wandb.define_metric("*", step_metric="step")  # its own counter cannot go back on a resume
        self._tensorboard = SummaryWriter(
            str(out / "tensorboard"), purge_step=step + 1 if self.lines else None
        )

    def has_evaluation(self, step: int) -> bool:
        return bool(self.lines) and self.lines[-1]["step"] == step and "eval/count" in self.lines[-1]

    def write(self, step: int, metrics: Metrics) -> None:
        """Start the line for `step`, or add to it."""
        finite = {key: value for key, value in metrics.items() if math.isfinite(value)}
        line = {"step": step} | {key: finite.get(key) for key in metrics}
        amends = bool(self.lines) and self.lines[-1]["step"] == step
        self.lines.append(self.lines.pop() | line if amends else line)
        if amends or files.is_remote(self._path):
            self._rewrite()
        else:
            files.append(self._path, json.dumps(line) + "\n")
        for key, value in finite.items():
            self._tensorboard.add_scalar(key, value, step)
        self._tensorboard.flush()
        if self._wandb:
            self._wandb.log(line)

    def transcribe(self, step: int, groups: Sequence[Group]) -> None:
        if groups:
            text = "".join(json.dumps(_transcript(group), default=str) + "\n" for group in groups)
            files.write_whole(self._transcripts / f"{step:06}.jsonl", text)

    def close(self) -> None:
        self._tensorboard.close()
        if self._wandb:
            self._wandb.finish()

    def _rewrite(self) -> None:
        files.write_whole(self._path, "".join(json.dumps(line) + "\n" for line in self.lines))


def _transcript(group: Group) -> dict[str, Any]:
    problem = group.draw.problem
    fields = ("text", "reward", "scores", "advantage", "length", "critical_path", "truncated", "details")
    episodes = [{name: getattr(episode, name) for name in fields} for episode in group.episodes]
    return {
        "row": problem.index,
        "prompt": problem.prompt,
        "answer": problem.columns.get("answer"),
        "columns": {name: value for name, value in problem.columns.items() if name != "answer"},
        "episodes": episodes,
    }
