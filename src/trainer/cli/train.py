"""What a pipeline's command does: train, or with --dry-run or --eval-only only report."""

import os
from collections.abc import Mapping
from typing import Any

from trainer.cli.adapter_family import FamilyCommand
from trainer.cli.display import write_facts
from trainer.cli.dry_run import show_dry_run
from trainer.cli.output import Output
from trainer.cli.rank import Rank
from trainer.cli.termination import conclude
from trainer.distributed.endings import Ending
from trainer.distributed.group import is_under_torchrun
from trainer.host.libraries import lower_priority
from trainer.host.signals import StopRequest
from trainer.launch.dry_run import dry_run
from trainer.launch.extension import with_settings_of_run
from trainer.launch.folders import out_folder
from trainer.launch.start import launch, look_at_run, pin_cpu, run_as_rank
from trainer.pipelines.pipeline import Pipeline
from trainer.settings.adapter import FamilySettings
from trainer.settings.layers import Resolved
from trainer.settings.training import TrainSettings
from trainer.tools.eval_only import evaluate_only


class TrainCommand:
    def __init__(self, pipeline: Pipeline, stop: StopRequest, output: Output) -> None:
        self._pipeline = pipeline
        self._stop = stop
        self._output = output
        self._rank: Rank | None = None

    def run(self, resolved: Resolved[Any], flags: Mapping[str, str]) -> None:
        if isinstance(resolved.settings, FamilySettings):
            FamilyCommand(self._stop, self._output.display, self._one_run).run(resolved, flags)
        else:
            self._one_run(resolved)

    def _one_run(self, given: Resolved[TrainSettings]) -> None:
        resolved = with_settings_of_run(given)
        pipeline, settings, display = self._pipeline, resolved.settings, self._output.display
        if settings.priority == "idle" and not settings.dry_run:
            lower_priority()
        self._output.out = out_folder(settings)
        as_json = settings.json or settings.log_format == "json"
        if settings.eval_only:
            write_facts(evaluate_only(pipeline, resolved, display), as_json)
        elif settings.dry_run:
            show_dry_run(dry_run(pipeline, resolved, self._stop, display), as_json)
        elif is_under_torchrun():
            self._run_under_users_torchrun(resolved)
        else:
            launch(pipeline, resolved, self._stop, display)

    def _run_under_users_torchrun(self, given: Resolved[TrainSettings]) -> None:
        # Before joining the process group, which loads torch.
        resolved, _ = pin_cpu(given, look_at_run(given.settings))

        def ended(ending: Ending) -> None:
            if os.environ.get("LOCAL_RANK", "0") == "0":
                conclude(ending.error, self._stop, self._output)

        stop, display = self._stop, self._output.display
        self._rank = self._rank or Rank(resolved.settings, stop, display, ended)
        self._rank.run(
            lambda group, shown: run_as_rank(self._pipeline, group, stop, shown, resolved, None)
        )
