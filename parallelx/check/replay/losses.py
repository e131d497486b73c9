"""Puts each micro-batch's loss together from its terms: those of the script's own code, and those inside its models."""

import collections
import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from parallelx.check.loss_terms import LossGraph, Term
from parallelx.check.record import Backward, MicroBatch, WatchedCall
from parallelx.check.replay.plain import ScriptModel, inputs_of
from parallelx.data.batch import IGNORED_LABEL
from parallelx.models.structure import text_config_of
from parallelx.utils.hooks import nodes_behind

_SLIGHT = 0.05
_KINDS = ("values", "soft labels", "labels")
COUNT, ROUTER_LOSS = "num_items_in_batch", "aux_loss"


@dataclass
class CallLoss:
    """The part of the loss that comes from one call."""

    terms: list[Term]
    has_other_terms: bool = False
    has_other_likelihood: bool = False
    # Whether the loss that the model returns has a router's in it.
    holds_router_loss: bool = False


def linear_outputs(call: WatchedCall) -> list[str]:
    """The outputs that the script's loss is a weighted sum of."""
    return [name for name in call.seeds if name not in call.nonlinear and call.path is not None]


def read_inside(plain: ScriptModel, call: WatchedCall) -> CallLoss:
    """Read the plain model's graph behind those outputs. The ranks' may be compiled, or end in a fused kernel."""
    plain.shows_loss, before = True, plain.shows_loss
    try:
        outputs = plain.call(inputs_of(call))
    finally:
        plain.shows_loss = before
    roots = {name: outputs[name] for name in linear_outputs(call) if outputs[name].requires_grad}
    graph = LossGraph.behind(get_gradient_edge(each).node for each in roots.values())
    found = CallLoss([], bool(graph.others), graph.has_other_likelihood)
    if (
        "loss" in roots
        and ROUTER_LOSS in outputs
        and getattr(text_config_of(plain.model), "router_aux_loss_coef", True)
    ):
        found.holds_router_loss = outputs[ROUTER_LOSS].grad_fn in set(nodes_behind(roots["loss"]))
    if graph.terms:
        seeds = [call.seed(name).to(each) for name, each in roots.items()]
        edges: Any = [GradientEdge(node, 0) for node in graph.terms]
        gradients = torch.autograd.grad(list(roots.values()), edges, seeds)
        found.terms = [read(gradient) for read, gradient in zip(graph.terms.values(), gradients, strict=True)]
    return found


@dataclass
class Loss:
    """The loss of one micro-batch. `main` is its cross-entropy, or whatever else is the nearest to one."""

    batch: MicroBatch
    # Each term that has targets, with the call that it comes from.
    terms: list[tuple[WatchedCall, Term]]
    has_other_terms: bool
    # Why it cannot be judged, if it cannot.
    obstacle: str | None = None
    main: list[Term] = field(default_factory=list)
    targets: float = 0.0
    holds_router_loss: bool = False

    @classmethod
    def of(cls, batch: MicroBatch, inside: dict[WatchedCall, CallLoss]) -> "Loss":
        parts: list[Any] = [batch.backward, *(inside[call] for call in batch.calls if call in inside)]
        own = [(call, term) for call in batch.calls for term in call.terms]
        own += [(call, term) for call in batch.calls if call in inside for term in inside[call].terms]
        loss = cls(batch, [pair for pair in own if pair[1].targets], any(each.has_other_terms for each in parts))
        loss.holds_router_loss = any(each.holds_router_loss for each in parts[1:])
        if any(each.has_other_likelihood for each in parts) or not own:
            loss.obstacle = "it is not a sum of cross-entropies, or of distances such as squared errors"
        elif loss.terms:
            loss._find_main()
        return loss

    @property
    def is_empty(self) -> bool:
        return not self.terms and not self.obstacle

    @property
    def rows(self) -> int:
        return max(rows_in(call) for call in self.batch.calls)

    @property
    def first_labels(self) -> int:
        """How many rows have a label at their first position. The script may have kept the labels from the model."""
        given, targets = self.batch.calls[0].tensors(), self.main[0].labels
        labels = given.get("labels")
        if labels is None and targets is not None and "input_ids" in given and targets.numel() % self.rows == 0:
            labels = targets.reshape(self.rows, -1)
        return 0 if labels is None or labels.shape[1:] <= (1,) else int((labels[:, 0] != IGNORED_LABEL).sum())

    @property
    def is_alone(self) -> bool:
        """Whether the loss is one term and nothing else."""
        return len(self.terms) == 1 and not self.has_other_terms

    @property
    def is_contrastive(self) -> bool:
        """Whether each row is to find its own match among all."""
        labels = self.main[0].labels
        return labels is not None and labels.ndim == 1 and len(labels) > 1 and bool((labels.diff() == 1).all())

    def weights(self) -> dict[str, float]:
        """The weight of its mean, under each way to read it. A script may mean any of them.

        A loss of several terms has coefficients of its own, and a distillation's is multiplied by the temperature's
        square.
        """
        found = {"main": math.fsum(term.weight for term in self.main)}
        found["main, tempered"] = found["main"] / self.main[0].temperature ** 2
        if self.is_alone:
            return found
        calls = [call for call in self.batch.calls if call.path is not None]
        is_own = len(calls) == 1 and not calls[0].terms and calls[0].loss_name in calls[0].seeds
        # A model that is given the step's count of targets has no coefficients, but divides by that.
        if is_own and calls[0].inputs().get(COUNT) is None:
            found["returned"] = float(calls[0].seed(calls[0].loss_name or ""))
        if not is_own:
            found["one"] = self.main[0].weight
            found["all"] = math.fsum(term.weight for _, term in self.terms)
            found["all, tempered"] = math.fsum(term.weight / term.temperature**2 for _, term in self.terms)
        if self.batch.backward.joint_weight is not None:
            found["joint"] = self.batch.backward.joint_weight
        return found

    def _is_slight(self) -> bool:
        """Whether the main term has a small coefficient in the sum of all."""
        weights = self.weights()
        return weights["main"] < _SLIGHT * weights.get("returned", weights.get("joint", 0.0))

    def _find_main(self) -> None:
        def rank(term: Term) -> tuple:
            return _KINDS.index(term.kind), term.classes, term.targets, term.weight

        first, *others = sorted((term for _, term in self.terms), key=rank, reverse=True)
        each = first.weight / first.targets
        # Chunks of one loss, or the two halves of a span's.
        alike = (term for term in others if rank(term)[:2] == rank(first)[:2])
        self.main = [first, *(t for t in alike if math.isclose(t.weight / t.targets, each, rel_tol=first.precision))]
        self.targets = math.fsum(term.targets for term in self.main)
        if first.weight <= 0:
            self.obstacle = "its target tokens have negative weights, as a policy gradient's do"
        elif first.kind != "labels" and self.has_other_terms and self._is_slight():
            self.obstacle = "its only recognised term is a small one, such as a regulariser"
        elif not all(term.is_even for term in self.main):
            self.targets = _rows_with_equal_weight(first, self.rows) if len(self.main) == 1 else 0
            if not self.targets:
                self.obstacle = "its target tokens are weighted unequally"


def losses_of(batches: list[MicroBatch], inside: dict[WatchedCall, CallLoss]) -> list[Loss]:
    return [loss for batch in batches if not (loss := Loss.of(batch, inside)).is_empty]


def separated(batches: list[MicroBatch]) -> list[MicroBatch]:
    """One micro-batch for each call, where the script adds up like calls' losses before one backward; or none."""
    if all(len(batch.calls) == 1 for batch in batches):
        return []
    found, numbers = [], collections.Counter[int]()
    for batch in batches:
        kinds = {(call.model, call.path, call.is_fed) for call in batch.calls}
        if not batch.backward.is_separable or len(kinds) > 1 or batch.calls[0].is_fed:
            return []
        for call in batch.calls:
            own = {"calls": [call], "number": numbers[batch.data_rank], "backward": Backward()}
            found.append(dataclasses.replace(batch, **own))  # type: ignore[arg-type]
            numbers[batch.data_rank] += 1
    return found


def rows_in(call: WatchedCall) -> int:
    shapes = [each.shape for each in call.inputs.tensors if each.shape]
    return shapes[0][0] if shapes else 1


def _rows_with_equal_weight(term: Term, rows: int) -> int:
    """How many rows have targets, if the term is a mean over rows of each row's own mean. Otherwise 0."""
    if term.weights is None or term.weights.numel() % rows:
        return 0
    by_row = [row[row != 0] for row in term.weights.reshape(rows, -1) if row.any()]
    sums = torch.stack([row.sum() for row in by_row])
    is_even = all(each.max() - each.min() <= term.precision * each.max() for each in [*by_row, sums])
    return len(by_row) if is_even else 0
