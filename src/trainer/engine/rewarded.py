"""Has the model answer prompts, and the rewards score those answers, on all ranks together."""

import statistics
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from transformers import PreTrainedModel

from trainer.data.order import derive_seed, spread
from trainer.data.records.question import Question
from trainer.distributed.group import ProcessGroup
from trainer.engine.task import Task
from trainer.errors import MetricError
from trainer.generation.answer import Answer
from trainer.generation.answering import Answerer
from trainer.generation.batched import FixedBatches, Prompt
from trainer.generation.rewards import Rewards
from trainer.generation.sampling import Sampling
from trainer.generation.scorers import Score
from trainer.objectives.objective import Metrics
from trainer.objectives.policy import PolicyObjective
from trainer.progress import Advance
from trainer.settings.rewards import RewardSettings

SHOWN = 4
_AFTER_A_FAULT = "The work is saved. If you change the reward, add --extend to go on with it."


class Asked(NamedTuple):
    question: Question
    ids: list[int]  # of its prompt
    loss_name: str = "val_loss"  # of a validation prompt: the metric of its source


class RewardedTask(Task):
    """A task whose steps train on what the model answers. Its `batches` are only for planning."""

    settings: RewardSettings
    objective: PolicyObjective
    rewards: Rewards

    @abstractmethod
    def prompts(self, step: int) -> Sequence[Asked]:
        """A step's prompts, which follow from the seed and the step number alone."""

    @abstractmethod
    def validation_prompts(self) -> Sequence[Asked]: ...


class Scored(NamedTuple):
    """An answer with its rewards. It goes to all ranks."""

    ids: list[int]  # with its end token
    is_cut: bool
    entropy: float | None
    text: str
    scores: list[Score]  # by each reward
    reward: Score


class Validation(NamedTuple):
    losses: dict[str, float]  # the negative of the mean reward, in all and of each source
    scores: Metrics
    shown: list[tuple[Question, Scored]]


@dataclass(frozen=True)
class Rewarder:
    """Answers prompts with the model's present weights, and scores the answers."""

    task: RewardedTask
    group: ProcessGroup
    check_stop: Callable[[], None]
    answerer: Answerer

    @classmethod
    def of(
        cls,
        task: RewardedTask,
        model: PreTrainedModel,
        group: ProcessGroup,
        check_stop: Callable[[], None],
        rows: int,
    ) -> "Rewarder":
        """`rows` is the most answers that are generated at once."""
        settings = task.settings
        assert task.tokenizer
        sampling = Sampling(
            settings.max_new_tokens, settings.seed, settings.temperature, 0, settings.top_p
        )
        batches = FixedBatches(rows, settings.seq_len)
        answerer = Answerer(model, task.tokenizer, sampling, batches, for_rewards=True)
        return cls(task, group, check_stop, answerer)

    def sample(self, prompts: Sequence[Asked], step: int, advance: Advance) -> list[list[Scored]]:
        """The group of answers to each prompt. `advance` counts answers."""
        count = self.task.settings.generations
        return self._scored(self.answerer, prompts, count, ("sample", step), step - 1, advance)

    def validate(self, steps_done: int, advance: Advance) -> Validation | None:
        """Score the greedy answers to the validation prompts. `advance` counts their tokens."""
        if not (prompts := self.task.validation_prompts()):
            return None
        tokens = self.task.evaluation_tokens // len(prompts)
        groups = self._scored(
            self.answerer.greedy(),
            *(prompts, 1, ("validate", 0), steps_done),
            lambda done: advance(done * tokens),
        )
        answers = [answer for (answer,) in groups]
        scores = mean_rewards(answers, self.task.rewards.names)
        scores = scores if len(self.task.rewards.names) > 1 else {"reward": scores["reward"]}
        shown = [(prompts[at].question, answers[at]) for at in spread(len(answers), SHOWN)]
        by_source: dict[str, list[Score]] = {"val_loss": [answer.reward for answer in answers]}
        for prompt, answer in zip(prompts, answers, strict=True):
            if prompt.loss_name != "val_loss":
                by_source.setdefault(prompt.loss_name, []).append(answer.reward)
        losses = {name: 0.0 - (_mean(rewards) or 0.0) for name, rewards in by_source.items()}
        return Validation(losses, scores, shown)

    def _scored(
        self,
        answerer: Answerer,
        prompts: Sequence[Asked],
        count: int,
        purpose: tuple[str, int],
        steps_done: int,
        advance: Advance,
    ) -> list[list[Scored]]:
        """Answer this rank's share of the prompts `count` times each, and gather all the groups."""
        group, seed = self.group, self.task.settings.seed
        numbers = range(group.rank, len(prompts), group.size)
        asked = [
            (own.question, Prompt(own.ids, derive_seed(seed, *purpose, number, sample)))
            for number, own in zip(numbers, prompts[group.rank :: group.size], strict=True)
            for sample in range(count)
        ]

        def after_token(done: int) -> None:
            self.check_stop()
            advance(done * group.size)

        answers = answerer.answer_prompts(asked, after_token)
        own: list[list[Scored]] = []
        failure = None
        try:
            for place, number in enumerate(numbers):
                of_prompt = answers[place * count : (place + 1) * count]
                own.append(self._score(of_prompt, derive_seed(seed, *purpose, number), steps_done))
        except MetricError as error:  # all ranks must raise it, for rank 0 to save
            failure = str(error)
        of_ranks = group.all_gather_objects((own, failure), self.check_stop)
        for _, failure in of_ranks:
            if failure:
                raise MetricError(failure, _AFTER_A_FAULT)
        return [of_ranks[at % group.size][0][at // group.size] for at in range(len(prompts))]

    def _score(self, answers: Sequence[Answer], seed: int, steps_done: int) -> list[Scored]:
        self.check_stop()
        rewards = self.task.rewards
        scores = rewards.score(answers, seed, (steps_done, self.task.steps), self.check_stop)
        return [
            Scored(
                answer.completion.with_end,
                not answer.completion.has_ended,
                answer.completion.entropy,
                answer.text + ("" if answer.completion.has_ended else " […]"),
                own,
                rewards.total(own),
            )
            for answer, own in zip(answers, scores, strict=True)
        ]


def mean_rewards(answers: Sequence[Scored], names: Sequence[str]) -> Metrics:
    """The mean of the weighted sum, and of each reward, over the answers to which it applies."""
    means = {"reward": _mean(answer.reward for answer in answers)}
    for place, name in enumerate(names):
        means[f"reward/{name}"] = _mean(answer.scores[place] for answer in answers)
    return means


def _mean(values: Iterable[Score]) -> float | None:
    given = [value for value in values if value is not None]
    return statistics.fmean(given) if given else None
