"""The settings for checkpoints, and for keeping a run in an object store."""

from dataclasses import dataclass

from trainer.errors import InputError
from trainer.settings import values as v
from trainer.settings.declare import Kind, Settings, When, setting
from trainer.settings.urls import is_url

_IN_A_STORE = When(lambda s: is_url(s["out"]), "with an --out in an object store")


@dataclass(frozen=True, kw_only=True)
class CheckpointSettings(Settings):
    GROUP = "Checkpoints and logging"

    save_interval: int = setting(
        1000,
        v.integer(),
        Kind.FREE,
        "Steps between checkpoints.",
        aliases=("save_steps",),
        applies=When(lambda s: not s["save_every"], "without --save-every"),
    )
    save_every: float | None = setting(
        None,
        v.DURATION,
        Kind.FREE,
        "Time between checkpoints, such as 15m, in place of --save-interval.",
    )
    keep_checkpoints: int = setting(
        3, v.integer(0), Kind.FREE, "How many of the newest checkpoints to keep; 0 keeps all."
    )
    save_each_epoch: bool = setting(
        False, v.SWITCH, Kind.FREE, "Also save a checkpoint after each epoch of fine-tuning."
    )
    always_save_checkpoint: bool = setting(
        False,
        v.SWITCH,
        Kind.FREE,
        "Also save a checkpoint at each evaluation, and never delete those.",
    )
    save_optimizer: bool = setting(
        True,
        v.SWITCH,
        Kind.FREE,
        "Accepted for old scripts: the optimizer is always saved.",
        applies=When(lambda s: s["save_optimizer"], "when on, since resuming needs the optimizer"),
    )
    async_save: bool = setting(
        True,
        v.SWITCH,
        Kind.FREE,
        "Where RAM has room for a copy, write periodic checkpoints while training goes on.",
    )
    grace_period: float = setting(
        30.0,
        v.DURATION,
        Kind.FREE,
        "The time between a stop signal and the kill. --dry-run warns if a save would take longer.",
        applies=When(lambda s: s["dry_run"], "with --dry-run"),
    )
    lease_timeout: float = setting(
        45.0,
        v.DURATION,
        Kind.FREE,
        "How long this run, if it dies, keeps the next from starting in an object store.",
        applies=_IN_A_STORE,
    )
    store_timeout: float = setting(
        300.0,
        v.DURATION,
        Kind.FREE,
        "How long a run that ends waits for an object store that is down, before it exits 1.",
        applies=_IN_A_STORE,
    )

    @property
    def steps_between_saves(self) -> int | None:
        return None if self.save_every else self.save_interval

    def check(self) -> None:
        super().check()
        if min(self.lease_timeout, self.store_timeout) < 1:
            raise InputError("--lease-timeout and --store-timeout must be 1s or more.")
