"""The training loop: learning rate schedule, evaluation, early stopping and checkpointing."""

import math
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Literal, TypeVar

from torch import Tensor

from coview.nn.objectives import Objective
from coview.runtime.threads import ViewThreadPool
from coview.training.batches import BatchLoader
from coview.training.checkpoint import Checkpoint
from coview.training.config import MIN_WARMUP_STEPS, TrainingConfig
from coview.training.gradients import GradientStep
from coview.training.view_networks import ViewNetworks
from coview.training.view_sharding import ViewSharding

T = TypeVar("T")
StopReason = Literal["finished", "stopped early", "diverged", "interrupted"]

# Training stops once the validation score has been more than _SCORE_DROP_THRESHOLD below its best for this
# fraction of the run. A plateau does not stop it, because the score often rises as the learning rate decays.
_EARLY_STOPPING_FRACTION = 0.3
_SCORE_DROP_THRESHOLD = 0.05
_VALIDATION_TOLERANCE = 0.01
# A finite mean loss above this multiple of the first step's loss counts as divergence.
_DIVERGENCE_FACTOR = 100
# The early-abort check. A high learning rate hides small gains, so networks that have not improved by this
# point anneal it to zero over half as many steps again. If they still have not improved, the run ends.
_ABORT_CHECK_FRACTION = 0.08
_MIN_ABORT_CHECK_STEP = 400
# Ranks that each hold a part of the state must agree on when to save it, which costs a collective operation.
_CHECKPOINT_POLL_STEPS = 20


@dataclass
class RunState:
    """A run's state, apart from its tensors."""

    seed: int
    step: int = 0
    seconds: float = 0.0
    first_loss: float | None = None
    initial_score: float = -math.inf
    best_score: float = -math.inf
    best_step: int = 0
    #: The last step whose score was within `_SCORE_DROP_THRESHOLD` of the best.
    last_near_best_step: int = 0
    #: Whether the early-abort check is annealing the learning rate.
    is_annealing: bool = False
    stop_reason: StopReason | None = None
    history: dict[str, list[float]] = field(default_factory=dict)


@dataclass(kw_only=True)
class Trainer:
    """Trains the views' networks in-place, and restores their best weights at the end."""

    view_networks: Sequence[ViewNetworks]
    objective: Objective
    batch_loader: BatchLoader
    config: TrainingConfig
    threads: ViewThreadPool
    sharding: ViewSharding
    state: RunState
    checkpoint: Checkpoint | None
    #: Higher is better.
    compute_validation_score: Callable[[], float] | None
    #: Whether the initial weights are restored if they have the best validation score.
    initial_state_is_candidate: bool
    #: The criterion of the early-abort check.
    has_improved: Callable[[], bool] | None

    def __post_init__(self) -> None:
        self._weights: dict[str, Tensor] = {}
        for networks in self.view_networks:
            self._weights |= networks.get_weights()
        self._device = next(iter(self._weights.values())).device
        self._training_tensors = self._weights | self.objective.initialize_state(self._device)
        for networks in self.view_networks:
            self._training_tensors |= networks.get_optimizer_state()
        self._initial_weights = self._clone_weights() if self.initial_state_is_candidate else {}
        self._best_weights: dict[str, Tensor] = {}
        # The loss terms since the last evaluation. They stay on the device, so that no step synchronizes.
        self._loss_sums: dict[str, Tensor] = {}
        if self.checkpoint is not None and self.checkpoint.saved_state is not None:
            self._restore_checkpoint(*self.checkpoint.saved_state)

    def fit(self, advance_progress: Callable[[int, str], None]) -> RunState:
        state = self.state
        with self.threads:
            try:
                if state.stop_reason is None:
                    self._run_steps(advance_progress)
            except KeyboardInterrupt:
                state.stop_reason = "interrupted"
        if state.stop_reason == "diverged" and not self._best_weights:
            raise ValueError("Training diverged before it reached any usable state. Lower learning_rate.")
        if state.initial_score > state.best_score:
            self._best_weights = self._initial_weights
            state.best_step = 0
        for name, tensor in self.sharding.gather_state(self._best_weights or self._weights).items():
            self._weights[name].copy_(tensor)
        for networks in self.view_networks:
            networks.module.zero_grad()
        return state

    def _run_steps(self, advance_progress: Callable[[int, str], None]) -> None:
        state = self.state
        config = self.config
        start_time = time.perf_counter() - state.seconds
        if self.initial_state_is_candidate and self.compute_validation_score is not None and state.step == 0:
            state.initial_score = self._run_in_eval_mode(self.compute_validation_score)
        self._set_training_mode(True)
        anneal_step, abort_step = self._get_abort_check_steps()
        status = ""
        advance_progress(state.step, status)
        with closing(self._iter_gradient_steps()) as gradient_steps:
            for run_gradient_step in gradient_steps:
                schedule_step = self._get_schedule_step()
                rate = config.compute_learning_rate(min(schedule_step, config.step_count - 1))
                if state.is_annealing:
                    rate *= (abort_step - state.step) / (abort_step - anneal_step)
                update = partial(
                    ViewNetworks.update_parameters, learning_rate=rate, weight_decay=config.weight_decay
                )
                terms = run_gradient_step(state.step, update)
                if state.first_loss is None:
                    state.first_loss = float(terms["loss"])
                self._loss_sums = {name: self._loss_sums.get(name, 0) + term for name, term in terms.items()}
                state.step += 1
                state.seconds = time.perf_counter() - start_time
                is_last = schedule_step + 1 >= config.step_count
                if state.step % config.evaluation_interval == 0 or is_last:
                    status = self._evaluate_state(is_last)
                if state.step in (anneal_step, abort_step) and not state.stop_reason:
                    self._check_early_abort(is_final=state.step == abort_step)
                advance_progress(1, status)
                self._write_checkpoint_if_due()
                if state.stop_reason:
                    return

    def _iter_gradient_steps(self) -> Generator[Callable[..., dict[str, Tensor]], None, None]:
        """For each remaining step, yield a `GradientStep` bound to that step's batches."""
        steps = (self.state.step, self.config.step_count)
        gradient_step = GradientStep(
            self.view_networks, self.objective, self.threads, self.sharding.processes, self.state.seed
        )
        with closing(self.batch_loader.iter_batches(*steps)) as batches:
            if not self.config.reconstruction_batch_size or self.objective.agreement_loss is None:
                yield from (partial(gradient_step, batch) for batch in batches)
                return
            loader = self.batch_loader.with_batch_size(self.config.reconstruction_batch_size)
            with closing(loader.iter_batches(*steps)) as reconstruction_batches:
                for pair in zip(batches, reconstruction_batches, strict=True):
                    yield partial(gradient_step.run_separate_batches, *pair)

    def _get_abort_check_steps(self) -> tuple[int, int]:
        """Return the steps at which annealing starts and ends; -1 unless aborting could halve the run."""
        start = max(round(_ABORT_CHECK_FRACTION * self.config.step_count), _MIN_ABORT_CHECK_STEP)
        return (start, start * 3 // 2) if 3 * start < self.config.step_count else (-1, -1)

    def _check_early_abort(self, is_final: bool) -> None:
        if self.has_improved is None or (is_final and not self.state.is_annealing):
            return
        is_stalled = not self._run_in_eval_mode(self.has_improved)
        self.state.is_annealing = is_stalled and not is_final
        if is_stalled and is_final:
            self.state.stop_reason = "stopped early"

    def _get_schedule_step(self) -> float:
        """Return the step, or a later one if a larger fraction of `time_budget` has elapsed."""
        if self.config.time_budget == math.inf:
            return self.state.step
        elapsed_fraction = self._broadcast_from_rank_zero(self.state.seconds) / self.config.time_budget
        return max(self.state.step, elapsed_fraction * self.config.step_count)

    def _evaluate_state(self, is_last: bool) -> str:
        """Extend the history, update the best weights and the stop reason, and return a status line."""
        state = self.state
        summed_steps = (state.step - 1) % self.config.evaluation_interval + 1
        metrics = {"epoch": state.step / self.batch_loader.steps_per_epoch, "seconds": state.seconds}
        metrics |= {name: float(total) / summed_steps for name, total in self._loss_sums.items()}
        metrics = self._broadcast_from_rank_zero(metrics)
        self._loss_sums = {}
        is_finite = all(bool(tensor.isfinite().all()) for tensor in self._weights.values())
        if not (all(self.sharding.processes.all_gather(is_finite)) and math.isfinite(metrics["loss"])):
            state.stop_reason = "diverged"
            return "diverged"
        status = f"loss {metrics['loss']:.3f}"
        score = -metrics["loss"]
        tolerance = _SCORE_DROP_THRESHOLD
        if self.compute_validation_score is not None:
            score = metrics["val_score"] = self._run_in_eval_mode(self.compute_validation_score)
            tolerance = _VALIDATION_TOLERANCE
            status += f", held-out score {score:.3f}"
        for name, value in metrics.items():
            state.history.setdefault(name, []).append(value)
        has_diverged = metrics["loss"] > _DIVERGENCE_FACTOR * (abs(state.first_loss or 0) + 1)
        if not has_diverged:
            self._update_best_state(score, tolerance)
        timeout_steps = max(_EARLY_STOPPING_FRACTION * self.config.step_count, MIN_WARMUP_STEPS)
        if is_last:
            state.stop_reason = "diverged" if has_diverged else "finished"
        elif "val_score" in metrics and state.step - state.last_near_best_step > timeout_steps:
            state.stop_reason = "diverged" if has_diverged else "stopped early"
        return status

    def _update_best_state(self, score: float, tolerance: float) -> None:
        state = self.state
        if score >= state.best_score - _SCORE_DROP_THRESHOLD * abs(state.best_score):
            state.last_near_best_step = state.step
        # Later weights have had a lower learning rate, so they are preferred within the tolerance.
        if score >= state.best_score - tolerance * abs(state.best_score):
            state.best_score = max(score, state.best_score)
            state.best_step = state.step
            self._best_weights = self._clone_weights()

    def _clone_weights(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self._weights.items()}

    def _run_in_eval_mode(self, evaluate: Callable[[], T]) -> T:
        self._set_training_mode(False)
        result = self._broadcast_from_rank_zero(evaluate())
        self._set_training_mode(True)
        return result

    def _broadcast_from_rank_zero(self, value: T) -> T:
        """Processors round differently, and ranks that stopped at different steps would deadlock."""
        return self.sharding.processes.all_gather(value)[0]

    def _set_training_mode(self, is_training: bool) -> None:
        for networks in self.view_networks:
            networks.module.train(is_training)

    def _write_checkpoint_if_due(self) -> None:
        if self.checkpoint is None:
            return
        is_due = self.checkpoint.is_due
        if self.sharding.by_view:
            is_due = self.state.step % _CHECKPOINT_POLL_STEPS == 0 and self._broadcast_from_rank_zero(is_due)
        if not (is_due or self.state.stop_reason):
            return
        groups = {"current": self._training_tensors, "best": self._best_weights, "losses": self._loss_sums}
        tensors = {
            f"{group}/{name}": tensor
            for group, group_tensors in groups.items()
            for name, tensor in self.sharding.gather_state(group_tensors).items()
        }
        self.checkpoint.write_state(asdict(self.state), tensors)

    def _restore_checkpoint(self, fields: dict, tensors: dict[str, Tensor]) -> None:
        self.state = RunState(**fields)
        for key, tensor in tensors.items():
            group, _, name = key.partition("/")
            if group == "current":
                self._training_tensors[name].copy_(tensor)
            else:
                target = self._best_weights if group == "best" else self._loss_sums
                target[name] = tensor.to(self._device, copy=True)
