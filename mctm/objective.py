"""MCTM's loss on one batch of events."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedevent.paper.losses import compute_similarity_kl_loss
from fedevent.training.losses import compute_cosine_distillation_loss
from mctm import losses
from mctm.augmentation import TripleAugmenter
from mctm.datasets import CooccurrenceIndex, Triple
from mctm.encoder import EventEncoder, View
from mctm.experts import ExpertGroup
from mctm.masking import tokenize_events
from mctm.recipe import GRAINS, Recipe
from mctm.teacher import compute_grain_targets


@dataclass(frozen=True)
class ViewBatch:
    """The views of B events that a recipe's losses need."""

    texts: list[str]
    views: dict[str, View]
    masked_token_ids: list[np.ndarray]  # per grain, concatenated over events


class MCTMObjective(nn.Module):
    """The encoder, with the expert groups and prototypes that are used only in training."""

    def __init__(
        self,
        recipe: Recipe,
        encoder: EventEncoder,
        augmenter: TripleAugmenter | None,
        chains: CooccurrenceIndex | None,
    ) -> None:
        super().__init__()
        self.recipe, self.encoder, self.augmenter, self.chains = recipe, encoder, augmenter, chains
        width, group_size = encoder.network.config.hidden_size, recipe.experts // len(GRAINS)
        self.groups = nn.ModuleList(
            ExpertGroup(width, group_size, recipe)
            for _ in (GRAINS if group_size and recipe.grains == GRAINS else ())
        )
        self.prototypes = nn.Linear(width, recipe.prototype_count, bias=False)
        self.to(encoder.backbone.device)

    def forward(self, events: Sequence[Triple], rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Return the loss, and the batch's mean weight for each grain."""
        recipe, batch = self.recipe, self.build_batch(events, rng)
        vectors, states = self.encoder(list(batch.views.values()))
        view_vectors = dict(zip(batch.views, vectors, strict=True))
        anchors, texts = view_vectors["anchor"], np.array(batch.texts)
        negative_mask = torch.from_numpy(texts[:, None] != texts).to(anchors.device)

        def compute_view_loss(name: str) -> Tensor:
            return losses.compute_contrastive_loss(
                anchors, view_vectors[name], negative_mask, recipe.temperature
            )

        weights, balance_loss = self._compute_grain_weights(
            [view_vectors[grain] for grain in recipe.grains], anchors
        )
        loss = anchors.new_zeros(())
        if recipe.grain_weight:
            grain_losses = torch.stack([compute_view_loss(grain) for grain in recipe.grains], dim=1)
            combined_loss = losses.combine_grain_losses(
                grain_losses, weights, printed=recipe.printed
            )
            loss += recipe.grain_weight * combined_loss
        if recipe.mlm_weight:
            loss += recipe.mlm_weight * self._compute_masked_language_loss(
                states, batch.masked_token_ids
            )
        if recipe.dropout_weight:
            dropout_losses = compute_view_loss("first") + compute_view_loss("second")
            loss += recipe.dropout_weight * dropout_losses.mean() / 2
        if recipe.cooccurrence_weight:
            loss += recipe.cooccurrence_weight * compute_view_loss("cooccurring").mean()
        if recipe.prototype_weight:
            prototypes = F.normalize(self.prototypes.weight).T
            first, second = view_vectors["first"] @ prototypes, view_vectors["second"] @ prototypes
            loss += recipe.prototype_weight * losses.compute_prototype_loss(first, second, recipe)
        if recipe.synonym_weight:
            loss += recipe.synonym_weight * compute_view_loss("paraphrase").mean()
        if recipe.negative_weight:
            ranking_loss = losses.compute_ranking_loss(
                anchors,
                view_vectors["paraphrase"],
                view_vectors["hard_negative"],
                recipe.auxiliary_temperature,
            )
            loss += recipe.negative_weight * ranking_loss
        if recipe.teacher_weight:
            loss += recipe.teacher_weight * self._compute_teacher_loss(anchors, batch.texts)
        if recipe.target_weight:
            targets = compute_grain_targets(events, self.encoder.backbone, recipe)
            target_loss = compute_cosine_distillation_loss(anchors, anchors.new_tensor(targets))
            loss += recipe.target_weight * target_loss
        total_loss = recipe.task_loss_scale * loss + recipe.balance_loss_scale * balance_loss
        return total_loss, weights.detach().mean(dim=0)

    def build_batch(self, events: Sequence[Triple], rng: np.random.Generator) -> ViewBatch:
        """Sample the views of `events`. `first` and `second` differ only by dropout."""
        recipe, tokenizer = self.recipe, self.encoder.backbone.tokenizer
        anchors = tokenize_events(events, tokenizer)
        views: dict[str, View] = {}
        masked_token_ids, mask_id = [], self.encoder.mask_id
        for grain in recipe.grains:  # first, because the masked-language loss slices their states
            pairs = [
                (anchor.token_ids, anchor.build_mask(grain, rng) | (anchor.token_ids == mask_id))
                for anchor in anchors
            ]
            views[grain] = [np.where(mask, mask_id, token_ids) for token_ids, mask in pairs]
            masked_token_ids.append(np.concatenate([token_ids[mask] for token_ids, mask in pairs]))
        views["anchor"] = [anchor.token_ids for anchor in anchors]
        if recipe.dropout_weight or recipe.prototype_weight:
            views["first"] = views["second"] = views["anchor"]
        related_views = {}
        if self.chains:
            related_views["cooccurring"] = self.chains.sample_cooccurring_events(events, rng)
        if self.augmenter:
            related_views["paraphrase"] = [
                self.augmenter.sample_paraphrase(event, rng) for event in events
            ]
            if recipe.negative_weight:
                related_views["hard_negative"] = [
                    self.augmenter.sample_hard_negative(event, rng) for event in events
                ]
        for name, related_events in related_views.items():
            views[name] = [event.token_ids for event in tokenize_events(related_events, tokenizer)]
        return ViewBatch([str(event) for event in events], views, masked_token_ids)

    def _compute_grain_weights(
        self, grain_vectors: list[Tensor], anchors: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each event's (B, grains) weights, and the experts' balance loss."""
        balance_loss = anchors.new_zeros(())
        if not self.groups:
            return anchors.new_zeros(len(anchors), len(grain_vectors)).softmax(dim=1), balance_loss
        routing_outputs = [
            group(grain) for group, grain in zip(self.groups, grain_vectors, strict=True)
        ]
        recipe = self.recipe
        for output in routing_outputs:
            balance_loss += recipe.importance_weight * losses.compute_squared_cv(output.gates)
            load_loss = losses.compute_squared_cv(output.load_probabilities)
            balance_loss += recipe.load_weight * load_loss
        weights = torch.stack([output.score for output in routing_outputs], dim=1).softmax(dim=1)
        return weights, balance_loss / len(routing_outputs)

    def _compute_masked_language_loss(
        self, states: Tensor, masked_token_ids: list[np.ndarray]
    ) -> Tensor:
        """Eq. 20: the sum over grains of the mean cross-entropy at their masks."""
        targets = torch.from_numpy(np.concatenate(masked_token_ids)).to(states.device)
        logits = self.encoder.predict_masked_tokens(states[: len(targets)])
        token_losses = F.cross_entropy(logits.float(), targets, reduction="none")
        by_grain = token_losses.split([*map(len, masked_token_ids)])
        return torch.stack([chunk.sum() / max(1, len(chunk)) for chunk in by_grain]).sum()

    def _compute_teacher_loss(self, anchors: Tensor, texts: list[str]) -> Tensor:
        """KL divergence between the batch's pairwise cosines and the untrained backbone's."""
        teacher_vectors = torch.from_numpy(self.encoder.backbone.embed(texts)).to(anchors.device)
        off_diagonal_mask = ~torch.eye(len(texts), dtype=torch.bool, device=anchors.device)
        student_cosines, teacher_cosines = (
            (vectors @ vectors.T)[off_diagonal_mask].view(len(texts), -1)
            for vectors in (anchors, teacher_vectors)
        )
        return compute_similarity_kl_loss(
            student_cosines, teacher_cosines, self.recipe.auxiliary_temperature
        )
