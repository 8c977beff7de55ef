"""Supervised, distillation and self-supervised training of the paper's GATs on one graph."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from math import ceil

import torch
from sklearn.cluster import KMeans
from torch import Tensor, nn
from torch.nn import functional as F

from fedevent.common.run_config import PaperRunConfig
from fedevent.data.posts import UNLABELED
from fedevent.metrics import METRICS
from fedevent.paper import losses, pair_mining
from fedevent.paper.event_gat import EventGAT
from fedevent.paper.graph import AttributeGraph
from fedevent.training.loop import run_training_loop
from fedevent.training.losses import compute_anchor_loss
from fedevent.training.regularizers import Regularizer
from fedevent.training.splits import count_events, hold_out_random_posts

BatchLoss = Callable[[Tensor], Tensor]


class PaperTrainer:
    """Trains on one graph. Each training method returns its final loss.

    Args:
        validation_fraction: The fraction of posts whose labels are used only for early stopping.
            `config.seed` selects them, so they are the same in every round.
    """

    def __init__(
        self,
        graph: AttributeGraph,
        config: PaperRunConfig,
        validation_fraction: float,
        proximal_mu: float = 0,
        regularizer: Regularizer | None = None,
    ) -> None:
        self.graph, self.config, self.proximal_mu = graph, config, proximal_mu
        self.regularizer = regularizer
        is_held_out = hold_out_random_posts(len(graph), validation_fraction, config.seed)
        self.events = graph.events.masked_fill(is_held_out, UNLABELED)
        self.labeled_rows = (self.events != UNLABELED).nonzero()[:, 0]
        self.validation_rows = (is_held_out & (graph.events != UNLABELED)).nonzero()[:, 0]
        self.training_rows = (~is_held_out | (graph.events == UNLABELED)).nonzero()[:, 0]

    def count_events(self) -> int:
        """Return the number of labeled events that have at least two posts."""
        return count_events(self.graph.events.numpy())

    def train_supervised(self, model: EventGAT, epochs: int | None = None) -> float | None:
        """Minimize L_task: for `epochs`, or else until validation stops improving."""
        return self._train_model(
            model,
            lambda rows: self._compute_task_loss(model(self.graph, rows), rows),
            self.labeled_rows,
            epochs,
        )

    def distill_model(self, student: EventGAT, teacher: EventGAT, epochs: int) -> float | None:
        """Eq. 16: L_task + L_KD + L_anchor. Unlabeled posts contribute only to L_KD."""
        teacher_outputs = teacher.predict_embeddings(self.graph)
        compute_anchor_term = self._build_anchor_term(teacher_outputs)

        def compute_loss(rows: Tensor) -> Tensor:
            student_outputs = student(self.graph, rows)
            return (
                self._compute_task_loss(student_outputs, rows)
                + self._compute_distillation_loss(student_outputs, teacher_outputs[rows])
                + compute_anchor_term(student_outputs, rows)
            )

        return self._train_model(student, compute_loss, self.training_rows, epochs)

    def train_mutual_distillation(
        self, first: EventGAT, second: EventGAT, epochs: int
    ) -> float | None:
        """Eq. 18 and 19: each model's L_task + L_mutual + L_anchor, with the other's anchors."""
        first_anchor_term, second_anchor_term = (
            self._build_anchor_term(m.predict_embeddings(self.graph)) for m in (first, second)
        )

        def compute_loss(rows: Tensor) -> Tensor:
            first_outputs, second_outputs = first(self.graph, rows), second(self.graph, rows)
            task_loss = self._compute_task_loss(first_outputs, rows) + self._compute_task_loss(
                second_outputs, rows
            )
            mutual_loss = losses.compute_mutual_distillation_loss(
                first_outputs, second_outputs, task_loss
            ) + losses.compute_mutual_distillation_loss(second_outputs, first_outputs, task_loss)
            return (
                task_loss
                + mutual_loss
                + second_anchor_term(first_outputs, rows)
                + first_anchor_term(second_outputs, rows)
            )

        return self._train_model(
            nn.ModuleList([first, second]), compute_loss, self.training_rows, epochs
        )

    def train_clkd(self, student: EventGAT, teacher: EventGAT) -> float | None:
        """CLKD with a frozen teacher, until validation stops improving."""
        teacher_outputs = teacher.predict_embeddings(self.graph)

        def compute_loss(rows: Tensor) -> Tensor:
            return self._compute_clkd_loss(student(self.graph, rows), teacher_outputs[rows], rows)

        return self._train_model(student, compute_loss, self.training_rows, None)

    def train_mutual_clkd(self, first: EventGAT, second: EventGAT, epochs: int) -> float | None:
        """CLKD with each model as the other's teacher."""

        def compute_loss(rows: Tensor) -> Tensor:
            first_outputs, second_outputs = first(self.graph, rows), second(self.graph, rows)
            return self._compute_clkd_loss(
                first_outputs, second_outputs.detach(), rows
            ) + self._compute_clkd_loss(second_outputs, first_outputs.detach(), rows)

        return self._train_model(
            nn.ModuleList([first, second]), compute_loss, self.training_rows, epochs
        )

    def train_self_supervised(self, model: EventGAT, known: PaperTrainer) -> float | None:
        """QSGNN's adaptation, from the centroids of `known`, with no label of this graph."""
        centroids, _ = known._compute_centroids(model.predict_embeddings(known.graph))

        def compute_loss(rows: Tensor) -> Tensor:
            unit_outputs = F.normalize(model(self.graph, rows))
            return self._compute_hinge_loss(
                pair_mining.compute_squared_distances(unit_outputs),
                pair_mining.mine_pseudo_labeled_pairs(
                    unit_outputs, centroids, self.config.known_pairs, self.config.novel_pairs
                ),
            )

        return self._train_model(
            model, compute_loss, torch.arange(len(self.graph)), self.config.adaptation_epochs
        )

    def _compute_task_loss(self, outputs: Tensor, rows: Tensor) -> Tensor:
        outputs, events = self._select_labeled(outputs, rows)
        distances = pair_mining.compute_squared_distances(outputs)
        if self.config.loss == "triplet" or not len(events):
            triplets = pair_mining.mine_violating_triplets(distances, events, self.config.margin)
            return self._compute_hinge_loss(distances, triplets)
        orthogonality_loss = self.config.orthogonality_weight * losses.compute_orthogonality_loss(
            outputs, events
        )
        pairs = pair_mining.sample_random_pairs(events, self.config.negatives_per_pair)
        return self._compute_hinge_loss(distances, pairs) + orthogonality_loss

    def _compute_hinge_loss(self, distances: Tensor, pairs: pair_mining.Pairs) -> Tensor:
        positive, negative = map(distances.take, pairs)
        return losses.compute_hinge_loss(positive, negative, self.config.margin)

    def _compute_distillation_loss(
        self, student_outputs: Tensor, teacher_outputs: Tensor
    ) -> Tensor:
        if self.config.distillation == "mse":
            return F.mse_loss(student_outputs, teacher_outputs)
        student_outputs, teacher_outputs = (
            F.normalize(h) @ F.normalize(h[: self.config.similarity_anchors]).T
            for h in (student_outputs, teacher_outputs)
        )
        return losses.compute_similarity_kl_loss(
            student_outputs, teacher_outputs, self.config.temperature
        )

    def _compute_clkd_loss(
        self, student_outputs: Tensor, teacher_outputs: Tensor, rows: Tensor
    ) -> Tensor:
        (labeled_outputs, events), (labeled_teacher_outputs, _) = (
            self._select_labeled(h, rows) for h in (student_outputs, teacher_outputs)
        )
        distances, teacher_distances = map(
            pair_mining.compute_squared_distances, (labeled_outputs, labeled_teacher_outputs)
        )
        triplets = pair_mining.mine_violating_triplets(distances, events, self.config.margin)
        structure_loss = losses.compute_structure_loss(
            *map(distances.take, triplets), *map(teacher_distances.take, triplets)
        )
        distillation_loss = (
            self.config.clkd_output_weight * F.l1_loss(student_outputs, teacher_outputs)
            + self.config.clkd_structure_weight * structure_loss
        )
        return self._compute_hinge_loss(distances, triplets) + distillation_loss

    def _build_anchor_term(
        self, teacher_outputs: Tensor
    ) -> Callable[[Tensor, Tensor], Tensor | float]:
        """Return Eq. 14 for anchors fixed now, at the teacher's centroid of each event."""
        anchors, events = self._compute_centroids(teacher_outputs)

        def compute_loss(outputs: Tensor, rows: Tensor) -> Tensor | float:
            outputs, labels = self._select_labeled(outputs, rows)
            if not len(labels):
                return 0.0
            anchor_indices = torch.searchsorted(events, labels)
            anchor_loss = compute_anchor_loss(
                F.normalize(outputs), anchors, anchor_indices, self.config.temperature
            )
            return self.config.anchor_weight * anchor_loss

        return compute_loss

    def _compute_centroids(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return each training event's unit-length mean, and the events in ascending order."""
        events, event_indices = self.events[self.labeled_rows].unique(return_inverse=True)
        sums = torch.zeros(len(events), outputs.shape[1])
        return F.normalize(sums.index_add_(0, event_indices, outputs[self.labeled_rows])), events

    def _select_labeled(self, outputs: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        known = self.events[rows] != UNLABELED
        return outputs[known], self.events[rows][known]

    def _train_model(
        self, model: nn.Module, compute_loss: BatchLoss, rows: Tensor, epochs: int | None
    ) -> float | None:
        def iterate_losses() -> Iterator[Tensor]:
            for _ in range(epochs) if epochs else self._iterate_with_early_stopping(model):
                shuffled = rows[torch.randperm(len(rows))]
                yield from map(
                    compute_loss, shuffled.tensor_split(ceil(len(rows) / self.config.batch_size))
                )

        return run_training_loop(
            model,
            iterate_losses() if len(rows) else [],
            learning_rate=self.config.learning_rate,
            weight_decay=self.config.weight_decay,
            proximal_mu=self.proximal_mu,
            regularizer=self.regularizer,
        )

    def _iterate_with_early_stopping(self, model: nn.Module) -> Iterator[int]:
        """Yield epochs until `patience` pass with no improvement, then restore the best weights."""
        best_score, best_epoch, weights = -1.0, 0, {}
        for epoch in range(self.config.pretrain_epochs):
            yield epoch
            if (score := self._compute_validation_score(model)) >= best_score:
                best_score, best_epoch, weights = score, epoch, deepcopy(model.state_dict())
            elif epoch - best_epoch >= self.config.patience:
                break
        model.load_state_dict(weights)

    @torch.no_grad()
    def _compute_validation_score(self, model: nn.Module) -> float:
        """Return the NMI of k-means, as KPGNN does: these posts are too sparse for HDBSCAN."""
        events = self.graph.events[self.validation_rows]
        if (count := len(events.unique())) < 2:
            return 0
        clusters = KMeans(count, random_state=0).fit_predict(
            model(self.graph, self.validation_rows)
        )
        return METRICS["nmi"](events, clusters)
