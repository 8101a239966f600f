"""A run at Weights & Biases."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tiltyard.checkpoints.progress import Ending
from tiltyard.metrics import tags
from tiltyard.metrics.trackers.service import DEFAULT_PROJECT, Link, Row

os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
os.environ.pop("WANDB_SERVICE", None)  # that of a script's own wandb.init, which may end first

import wandb


class Run:
    confirms_rows = False

    def __init__(self, link: Link, name: str) -> None:
        # W&B would describe this process, which is not the trainer.
        settings = wandb.Settings(
            console="off",
            disable_git=True,
            save_code=False,
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
        )
        try:
            users = wandb.setup().settings
            self._run = run = wandb.init(
                id=link.id,
                resume="allow",
                entity=link.entity,
                project=link.project or users.project or DEFAULT_PROJECT,
                name=users.run_name or name,
                settings=settings,
            )
        except Exception:
            wandb.teardown()  # so that the next try sees a login that was made meanwhile
            raise
        self.link = link if run.id == link.id else Link(id=run.id)  # a sweep chooses the id
        self.link.project, self.link.entity = run.project, run.entity or None
        self.place = str(Path(run.dir).parent) if run.offline else run.url
        # W&B's own step may only grow, and offline it would start from 0 again.
        self._row = max(run.step, self.link.rows)
        self._behaviors: set[str] = set()

    def send_config(self, config: Mapping[str, Any]) -> None:
        self._run.config.update(config, allow_val_change=True)

    def send_rows(self, rows: Sequence[Row]) -> None:
        for row in rows:
            if row.behavior not in self._behaviors:  # each counts its own steps
                self._behaviors.add(row.behavior)
                axis = f"{row.behavior}/{tags.STEP}"
                self._run.define_metric(f"{row.behavior}/*", step_metric=axis)
            values = row.values | {tags.STEP: row.step}
            named = {f"{row.behavior}/{tag}": value for tag, value in values.items()}
            self._run.log(named, step=self._row, commit=True)
            self._row += 1

    def send_files(self, files: Sequence[Path]) -> None:
        artifact = wandb.Artifact(f"model-{self._run.id}", type="model")
        for path in files:
            artifact.add_file(str(path))
        self._run.log_artifact(artifact)

    def finish(self, ending: Ending) -> None:
        self._run.finish(exit_code=int(ending is Ending.FAILED))
