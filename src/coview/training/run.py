"""The stages of a deep fit: build, initialize, train and export the networks."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from coview.data.dataset import MultiViewDataset
from coview.features.network import Network, check_network_size
from coview.fitting.cca_problem import CCAProblem
from coview.fitting.fit_context import FitContext
from coview.fitting.state import TrainingSummary
from coview.fitting.view_pipeline import ViewPipeline
from coview.nn.networks import BoundedMLP
from coview.nn.objectives import Objective
from coview.runtime.limits import MAX_SCORED_ROWS
from coview.runtime.parameters import broadcast_per_view
from coview.runtime.progress import track_progress
from coview.runtime.threads import ViewThreadPool, limit_blas_threads
from coview.training.augmentation import AugmentationConfig, NoiseSensitivity
from coview.training.batches import BatchLoader, DeviceLoader
from coview.training.checkpoint import Checkpoint
from coview.training.config import COMPUTE_BOUND_OPERATIONS, Architecture, Params, TrainingConfig
from coview.training.input_basis import MAX_FACTORIZATION_SIZE, InputBasis
from coview.training.linear_init import MAX_INIT_ROWS, initialize_from_linear_cca
from coview.training.loop import RunState, Trainer
from coview.training.pretraining import MAX_PRETRAINING_ELEMENTS, pretrain_networks
from coview.training.validation import LinearBaseline, Validator
from coview.training.view_networks import ViewNetworks
from coview.training.view_sharding import ViewSharding

# A smaller network runs in float64 once trained: the cost is negligible, and a row's output then does not
# depend, even in its last digits, on the other rows of its batch.
_SMALL_NETWORK_OPERATIONS = 200_000
_SINGLE_THREAD_MAX_ROWS = 2000
_PER_VIEW_PARAMS = ("encoder", "decoder", "input_noise", "input_dropout", "max_shift", "max_zoom")


@dataclass
class TrainingSpec:
    """The part of training that depends on the deep method."""

    objective: Objective
    #: For each view that has an encoder, the views that are reconstructed from its embedding.
    decoded_views: list[list[int]]
    #: Whether epochs are ranked by validation information rather than by validation loss.
    select_by_information: bool = False
    solver: str = ""
    #: Whether dense encoders are initialized from linear CCA.
    linear_init: bool = False
    #: Whether to test if the trained networks are significantly better than that initialization.
    compare_with_linear: bool = False
    #: Whether the encoders are linear and keep that initialization, so that only the decoders are trained.
    freeze_encoders: bool = False


def train_networks(
    name: str,
    params: Params,
    context: FitContext,
    training: MultiViewDataset,
    validation: MultiViewDataset | None,
    pipelines: list[ViewPipeline],
    spec: TrainingSpec,
    device: torch.device,
    checkpoint: Checkpoint | None,
) -> tuple[CCAProblem, TrainingSummary]:
    """Train encoders and decoders, and attach them to `pipelines`.

    An autoencoder that does not beat its linear initialization is retrained with frozen linear encoders.
    """
    run = _TrainingRun(name, params, context, training, validation, pipelines, spec, device, checkpoint)
    problem, summary = run.run_stages()
    settings = summary.settings
    if settings["beats_linear"] is False and settings["ending"] != "interrupted" and any(spec.decoded_views):
        if context.is_scoring_only:
            # Scoring uses no decoder, and the encoders are frozen.
            params = {**params, "max_epochs": 1}
        run = replace(run, params=params, spec=replace(spec, freeze_encoders=True), checkpoint=None)
        problem, summary = run.run_stages()
        summary.settings["beats_linear"] = False
    return problem, summary


@dataclass
class _TrainingRun:
    name: str
    params: Params
    context: FitContext
    training: MultiViewDataset
    validation: MultiViewDataset | None
    pipelines: list[ViewPipeline]
    spec: TrainingSpec
    device: torch.device
    checkpoint: Checkpoint | None

    def __post_init__(self) -> None:
        """Build the networks and resolve the parameters."""
        self.architecture = Architecture.from_params(self.params, self.context.dataset)
        view_count = len(self.pipelines)
        self.view_params = {
            name: broadcast_per_view(name, self.params.get(name, "auto"), view_count)
            for name in _PER_VIEW_PARAMS
        }
        self.bases = [self._fit_input_basis(view) for view in range(view_count)]
        self.has_linear_init = self._can_use_linear_init()
        self.view_networks = self._build_networks()
        self.config = TrainingConfig.from_params(
            self.params,
            self.architecture,
            self.view_networks,
            self.bases,
            row_count=self.training.total_row_count,
            sample_fraction=self.context.dataset.total_row_count / self.architecture.row_count,
            n_components=self.context.n_components,
            solver=self.spec.solver,
            device=self.device,
        )
        has_missing_views = any(
            summary.observed_count.max() < summary.row_count for summary in self.context.summaries
        )
        self.loader = DeviceLoader(self.bases, self.config.dtype, self.device, has_missing_views)

    def run_stages(self) -> tuple[CCAProblem, TrainingSummary]:
        sensitivities = self._initialize_shortcuts()
        self._initialize_logistic_layers()
        sharding = ViewSharding.assign_views(self.training, self.view_networks, self.config.batch_size)
        batch_loader = self._prepare_training(sharding, sensitivities)
        threads = ViewThreadPool(len(self.view_networks), self._should_use_view_threads())
        compute_score, baseline = self._prepare_validation(threads, sharding)
        trainer = Trainer(
            view_networks=self.view_networks,
            objective=self.spec.objective,
            batch_loader=batch_loader,
            config=self.config,
            threads=threads,
            sharding=sharding,
            state=RunState(self.context.seed),
            checkpoint=self.checkpoint,
            compute_validation_score=compute_score,
            # Untrained decoders reconstruct nothing.
            initial_state_is_candidate=self.has_linear_init and not any(self.spec.decoded_views),
            has_improved=baseline.has_improved if baseline and baseline.is_informative else None,
        )
        with track_progress(self.name, self.config.step_count) as advance_progress:
            state = trainer.fit(advance_progress)
        beats_linear = self._compare_with_baseline(baseline)
        problem = self._export_networks(threads)
        return problem, self._summarize_run(state, batch_loader.steps_per_epoch, beats_linear)

    def _fit_input_basis(self, view: int) -> InputBasis:
        pipeline = self.pipelines[view]
        kinds = [self.view_params[role][view] for role in ("encoder", "decoder")]
        is_dense = len(pipeline.shape) == 1 and all(kind in ("auto", "mlp") for kind in kinds)
        # Dropout and pretraining act on the original columns.
        has_dropout = self.view_params["input_dropout"][view] not in ("auto", 0)
        if not is_dense or has_dropout or self.architecture.pretraining_epochs:
            return InputBasis(pipeline, pipeline.shape)
        basis = InputBasis.fit(self.training.select_views(view), pipeline)
        if basis.basis is not None and self.architecture.hidden_layer_sizes:
            # The outer layers reach their full size only after training, which is too late to refuse.
            check_network_size(self.architecture.hidden_layer_sizes[0] * pipeline.input_width)
        return basis

    def _can_use_linear_init(self) -> bool:
        return (
            self.spec.linear_init
            and all(isinstance(encoder, str) for encoder in self.view_params["encoder"])
            and not any(self.architecture.is_image_view)
            and max(basis.n_features for basis in self.bases) <= MAX_FACTORIZATION_SIZE
            and not (self.architecture.glorot_init or self.architecture.pretraining_epochs)
        )

    def _build_networks(self) -> list[ViewNetworks]:
        width = self.context.n_components + self.spec.objective.n_private
        seeds = np.random.default_rng(self.context.seed).integers(2**62, size=(len(self.bases), 2)).tolist()
        encoder_architecture = self.architecture
        if self.spec.freeze_encoders:
            encoder_architecture = replace(self.architecture, hidden_layer_sizes=[])
        view_networks = []
        parameter_count = 0
        for view, targets in enumerate(self.spec.decoded_views):
            encoder = encoder_architecture.build_encoder(
                self.view_params["encoder"][view],
                self.bases[view].shape,
                width,
                seeds[view][0],
                self.has_linear_init,
            )
            if self.spec.freeze_encoders:
                encoder.module.requires_grad_(False)
            decoders = {
                target: self.architecture.build_decoder(
                    self.view_params["decoder"][target], width, self.bases[target].shape, seeds[target][1]
                )
                for target in targets
            }
            scales = {target: self.bases[target].scale_factor for target in targets}
            view_networks.append(ViewNetworks(view, encoder, decoders, scales))
            parameter_count += sum(parameter.numel() for parameter in view_networks[-1].module.parameters())
            check_network_size(parameter_count)
        return view_networks

    def _initialize_shortcuts(self) -> list[NoiseSensitivity]:
        if not self.has_linear_init:
            return [NoiseSensitivity()] * len(self.view_networks)
        is_small = self.training.total_row_count < _SINGLE_THREAD_MAX_ROWS
        n_components = self.context.n_components
        loss = self.spec.objective.agreement_loss
        with limit_blas_threads(1) if is_small else nullcontext():
            return initialize_from_linear_cca(
                self.view_networks, self.bases, self.training, self.validation, n_components, loss
            )

    def _initialize_logistic_layers(self) -> None:
        """Fit the output range of bounded decoders, and pretrain, unless a checkpoint has the weights."""
        bounded_decoders = [
            (target, decoder.module)
            for networks in self.view_networks
            for target, decoder in networks.decoders.items()
            if isinstance(decoder.module, BoundedMLP)
        ]
        epochs = self.architecture.pretraining_epochs
        if not (bounded_decoders or epochs) or (self.checkpoint and self.checkpoint.saved_state):
            return
        max_width = max(basis.n_features for basis in self.bases)
        max_rows = min(MAX_INIT_ROWS, MAX_PRETRAINING_ELEMENTS // max_width)
        loader = replace(self.loader, dtype=torch.float32)
        views = loader.load_replicated_sample(self.training, max_rows).views
        for target, module in bounded_decoders:
            module.fit_bounds(views[target])
        if not epochs:
            return
        # Only rank 0 pretrains, because sampling would amplify the ranks' rounding differences.
        processes = self.training.processes
        if processes.rank == 0:
            pretrain_networks(self.view_networks, views, epochs, self.context.seed)
        for networks in self.view_networks:
            networks.module.load_state_dict(processes.all_gather(networks.module.state_dict())[0])

    def _prepare_training(self, sharding: ViewSharding, sensitivities: list[NoiseSensitivity]) -> BatchLoader:
        """Set up each view's augmentation and optimizer, and return the training batches."""
        config = self.config
        seed = self.context.seed
        dataset = self.training.gather_dataset() if sharding.by_view else self.training
        max_rows = min(max(config.batch_size, config.reconstruction_batch_size) + 1, config.chunk_size)
        for view, networks in enumerate(self.view_networks):
            basis = self.bases[view]
            augmentation = AugmentationConfig.from_params(
                {name: values[view] for name, values in self.view_params.items()},
                basis,
                sensitivities[view],
                row_count=self.context.dataset.total_row_count,
                is_linear=networks.encoder.traits.linear,
                is_image=self.architecture.is_image_view[view],
                # Denoising helps decoders in a run of any length.
                schedule_fraction=1 if networks.decoders else config.schedule_fraction,
            )
            width = 0 if basis.is_sparse else basis.n_features
            template = torch.empty((max_rows, width), dtype=config.dtype, device=self.device)
            networks.prepare_training(template, augmentation, seed + view, dataset.processes)
            networks.create_optimizer(config.optimizer, config.momentum)
        return BatchLoader(dataset, self.loader, config.batch_size, config.chunk_size, seed)

    def _should_use_view_threads(self) -> bool:
        costs = [self.config.batch_size * networks.operation_count for networks in self.view_networks]
        return (
            min(costs) > max(COMPUTE_BOUND_OPERATIONS, max(costs) / 2)
            and self.device.type == "cpu"
            and self.training.processes.world_size == 1
            and not self._uses_global_rng()
        )

    def _uses_global_rng(self) -> bool:
        """Whether a custom module draws from the global generator, for which threads would race."""
        if not any(networks.has_custom_module for networks in self.view_networks):
            return False
        rng_state = torch.get_rng_state()
        rows = self.loader.load_rows(self.training, np.arange(min(4, len(self.training))))
        for networks in self.view_networks:
            weights = {name: tensor.clone() for name, tensor in networks.module.state_dict().items()}
            networks.module.train()
            with torch.no_grad():
                networks.forward(rows)
            networks.module.load_state_dict(weights)
        return not torch.equal(rng_state, torch.get_rng_state())

    def _prepare_validation(
        self, threads: ViewThreadPool, sharding: ViewSharding
    ) -> tuple[Callable[[], float] | None, LinearBaseline | None]:
        """Return the early-stopping score function, and the baseline that the networks must beat."""
        if self.validation is None:
            return None, None
        n_components = self.context.n_components
        validation_rows = self.loader.load_replicated_sample(self.validation, MAX_SCORED_ROWS)
        validator = Validator(self.view_networks, threads, sharding, validation_rows, n_components)
        if not self.spec.select_by_information or self.params["early_stopping"] == "loss":
            return partial(validator.compute_loss_score, self.spec.objective), None
        training_rows = self.loader.load_replicated_sample(self.training, max(1000, 20 * n_components))
        total_variance = sum(pipeline.scaler.variance for pipeline in self.pipelines)
        baseline = None
        if self.has_linear_init and self.spec.compare_with_linear and not self.spec.freeze_encoders:
            baseline = LinearBaseline(validator, training_rows)
        return partial(validator.compute_information_score, training_rows, total_variance), baseline

    def _compare_with_baseline(self, baseline: LinearBaseline | None) -> bool | None:
        if baseline is None:
            return None
        column_count = sum(pipeline.preprocessed_width for pipeline in self.pipelines)
        is_beaten = baseline.is_beaten(column_count / self.context.dataset.total_row_count)
        return self.training.processes.all_gather(is_beaten)[0]

    def _export_networks(self, threads: ViewThreadPool) -> CCAProblem:
        for view, networks in enumerate(self.view_networks):
            networks.module.to("cpu").eval()
            networks.encoder = _cast_for_inference(self.bases[view].absorb_basis(networks.encoder))
            self.pipelines[view].features = networks.encoder
            for target, decoder in networks.decoders.items():
                decoder = self.bases[target].absorb_basis(decoder, is_decoder=True)
                self.pipelines[target].decoder = _cast_for_inference(decoder)
        return CCAProblem(
            self.pipelines,
            device=str(self.device),
            encoder_count=len(self.view_networks),
            map_views=threads.map_once,
        )

    def _summarize_run(
        self, state: RunState, steps_per_epoch: int, beats_linear: bool | None
    ) -> TrainingSummary:
        augmentations = [networks.augmentation for networks in self.view_networks]
        settings = {
            "batch_size": self.config.batch_size,
            "max_epochs": self.config.step_count // steps_per_epoch,
            "learning_rate": self.config.learning_rate,
            "weight_decay": self.config.weight_decay,
            "reconstruction_weight": self.spec.objective.reconstruction_weight,
            "input_noise": [
                item.noise / self.bases[view].scale_factor for view, item in enumerate(augmentations)
            ],
            "input_dropout": [item.dropout for item in augmentations],
            "max_shift": [item.shift for item in augmentations],
            "max_zoom": [item.zoom for item in augmentations],
            "solver": self.spec.solver,
            "precision": str(self.config.dtype).removeprefix("torch."),
            "held_out_pairs": 0 if self.validation is None else self.validation.total_row_count,
            "best_epoch": state.best_step / steps_per_epoch,
            "ending": state.stop_reason,
            "beats_linear": beats_linear,
            "encoders": [networks.encoder.module_config for networks in self.view_networks],
        }
        return TrainingSummary(state.history, settings)


def _cast_for_inference(network: Network) -> Network:
    if network.module_config is not None and network.flops_per_row < _SMALL_NETWORK_OPERATIONS:
        network.module.double()
    return network
