"""Reads the usual losses, and what each target counts for, from the autograd graph.

A loss is a weighted sum of terms. From its root, the graph leads through linear operations to the nodes that make those
terms, and the gradient that reaches such a node is their weights. That holds however the sum was written: as a mean or
a sum, with a mask, in chunks, or with other terms added.
"""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from parallelx.check.pickling import is_from
from parallelx.data.batch import IGNORED_LABEL
from parallelx.utils.hooks import nodes_from

_LINEAR = {
    *("Add", "Sub", "Rsub", "Neg", "Sum", "Mean", "Nansum", "NanToNum", "ToCopy", "Copy", "Clone", "Alias"),
    *("View", "UnsafeView", "Reshape", "ReshapeAlias", "Squeeze", "Unsqueeze", "Expand", "Permute", "Transpose", "T"),
    *("Select", "Slice", "Index", "IndexSelect", "Gather", "MaskedSelect", "MaskedFill", "MaskedScatter", "Where"),
    *("Stack", "Cat", "Unbind", "Split", "SplitWithSizes", "ConstantPadNd", "Diagonal", "NllLoss", "NllLoss2D"),
}
# These reduce their terms by themselves.
_OF_VALUES = {"MseLoss", "SmoothL1Loss", "HuberLoss", "BinaryCrossEntropy", "BinaryCrossEntropyWithLogits"}
_MEAN = 1
# Engines put nodes of their own on a model's outputs, which pass the gradient on as it is.
_ENGINES = ("torch.nn", "torch.distributed", "deepspeed", "parallelx")
# Soft labels that were rounded to 16 bits do not quite add up to one.
_SOFT_PRECISION = 2e-2

# A cross-entropy with one label for each target or with a distribution, or a distance between values.
Kind = Literal["labels", "soft labels", "values"]


@dataclass
class Term:
    """The targets of one loss function in one call."""

    kind: Kind
    # How many there are. Under class weights, each counts as its class's weight.
    targets: float
    # The sum of their weights in the loss, and whether all have the same.
    weight: float
    is_even: bool
    # The relative difference between two weights that rounding explains.
    precision: float
    classes: int = 0
    temperature: float = 1.0
    # Of a cross-entropy: each position's weight, and its label if that is known.
    weights: torch.Tensor | None = None
    labels: torch.Tensor | None = None


@dataclass
class LossGraph:
    """The nodes at which the linear part of a loss ends."""

    # Each node that makes usual terms, with the function that reads them from the gradient at its output.
    terms: dict[Any, Callable[[torch.Tensor], Term]] = field(default_factory=dict)
    # Those of any other term; and those at which the search was told to stop.
    others: list[Any] = field(default_factory=list)
    stops: list[Any] = field(default_factory=list)
    # Whether another term is made of log-probabilities, as a preference loss or a policy gradient is.
    has_other_likelihood: bool = False

    @classmethod
    def behind(cls, roots: Iterable[Any], is_stop: Callable[[Any], bool] = lambda _: False) -> "LossGraph":
        graph, class_weights = cls(), {}
        for node in nodes_from(roots, lambda each: is_stop(each) or not _is_linear(each)):
            if is_stop(node):
                graph.stops.append(node)
            elif _operation(node).startswith("NllLoss"):
                class_weights[_inputs(node)[0]] = node._saved_weight
            elif read := _reader(node, class_weights.get(node)):
                graph.terms[node] = read
            elif not _is_linear(node):
                graph.others.append(node)
        # A term's own inputs may come from any function, so the search ends at them.
        ends = {each for node in graph.terms for each in _inputs(node)}
        behind_others = list(nodes_from(graph.others, lambda each: is_stop(each) or each in ends))
        graph.has_other_likelihood = any(_operation(node) == "LogSoftmax" for node in behind_others)
        return graph


def join_of(root: Any) -> Any:
    """The node at which a loss that is a sum of several is put together. None if it has one part."""
    while root is not None and _is_linear(root) and not hasattr(root, "_forward_cls"):
        if len(inputs := _inputs(root)) != 1:
            return root if _operation(root) in ("Add", "Sub") else None
        root = inputs[0]
    return None


def _operation(node: Any) -> str:
    return re.sub(r".*::|Backward\w*$", "", node.name())


def _inputs(node: Any) -> list[Any]:
    return [each for each, _ in node.next_functions if each is not None]


def _is_linear(node: Any) -> bool:
    if hasattr(node, "_forward_cls"):
        return is_from(node._forward_cls, _ENGINES) and "Checkpoint" not in node.name()
    if (operation := _operation(node)) == "Mul":
        return len(_inputs(node)) == 1
    if operation == "Div":
        return _inputs(node) == [node.next_functions[0][0]]
    return operation in _LINEAR


def _reader(node: Any, class_weights: torch.Tensor | None) -> Callable[[torch.Tensor], Term] | None:
    operation = _operation(node)
    if operation == "LogSoftmax":
        # The graph has a negative dim as an unsigned number.
        dim, temperature = (node._saved_dim + 2**63) % 2**64 - 2**63, _temperature(_inputs(node)[0])
        return lambda gradient: _cross_entropy(gradient, dim, class_weights, temperature)
    if operation == "Logsumexp":
        # A cross-entropy that is written as the log-sum-exp, less the label's logit.
        source, at = node.next_functions[0]
        size = math.prod(source._input_metadata[at].shape)
        return lambda gradient: _with_weights("labels", gradient, classes=size // max(1, gradient.numel()))
    if operation in _OF_VALUES:
        source, at = next(edge for edge in node.next_functions if edge[0] is not None)
        size, is_mean = math.prod(source._input_metadata[at].shape), node._saved_reduction == _MEAN
        return lambda gradient: _reduced(gradient, size, is_mean=is_mean)
    if operation == "CtcLoss":
        lengths = torch.as_tensor(node._saved_target_lengths).cpu()
        return lambda gradient: _of_rows(gradient, lengths)
    is_distance = operation == "Abs" or (node.name() == "PowBackward0" and node._saved_exponent == 2)
    if is_distance and _operation(_inputs(node)[0]) in ("Sub", "Rsub"):
        return lambda gradient: _with_weights("values", gradient)
    return None


def _temperature(source: Any) -> float:
    """The number by which the logits were divided."""
    is_divided = source.name() == "DivBackward0" and _is_linear(source)
    return float(source._saved_other) if is_divided and source._saved_other.numel() == 1 else 1.0


def _cross_entropy(gradient: torch.Tensor, dim: int, class_weights: torch.Tensor | None, temperature: float) -> Term:
    """The gradient at a position's log-probabilities is its weight times its label's distribution, negated."""
    weights = -gradient.sum(dim, dtype=torch.promote_types(gradient.dtype, torch.float32)).cpu()
    (least, first), (most, last) = gradient.min(dim), gradient.max(dim)
    labels = torch.where(weights < 0, last.cpu(), first.cpu())
    peak, lowest = torch.maximum(-least, most).cpu(), torch.minimum(least.abs(), most.abs()).cpu()
    # All but the label's share is spread evenly, as label smoothing does, or there is none.
    spread = peak + lowest.to(weights) * (gradient.shape[dim] - 1)
    is_hard = bool(((2 * peak >= weights.abs()) & torch.isclose(spread, weights.abs(), _SOFT_PRECISION, 0)).all())
    counts = None if class_weights is None else class_weights.detach().cpu()[labels]
    term = _with_weights("labels" if is_hard else "soft labels", weights, counts, gradient.dtype, gradient.shape[dim])
    term.temperature = temperature
    term.labels = labels.masked_fill(weights == 0, IGNORED_LABEL) if is_hard else None
    return term


def _reduced(gradient: torch.Tensor, size: int, *, is_mean: bool) -> Term:
    term = _with_weights("values", gradient)
    if not gradient.ndim:
        term.targets, term.weight = size * term.targets, term.weight * (1 if is_mean else size)
    return term


def _of_rows(gradient: torch.Tensor, lengths: torch.Tensor) -> Term:
    """CTC's mean divides each row's loss by the length of its label, and then averages the rows."""
    as_sum = _with_weights("values", gradient)
    return as_sum if as_sum.is_even else _with_weights("values", gradient.cpu() * lengths.clamp(min=1))


def _with_weights(
    kind: Kind,
    weights: torch.Tensor,
    counts: torch.Tensor | None = None,
    dtype: torch.dtype | None = None,
    classes: int = 0,
) -> Term:
    """`dtype` is the one in which the weights were rounded, if that is not their own."""
    precision = max(_SOFT_PRECISION if kind == "soft labels" else 1e-5, 4 * torch.finfo(dtype or weights.dtype).eps)
    weights = weights.detach().cpu().double()
    is_target = weights != 0
    counted = torch.ones(()).expand_as(weights)[is_target] if counts is None else counts.double()[is_target]
    each = weights[is_target] / counted
    is_even = not len(each) or bool(each.max() - each.min() <= precision * each.abs().max())
    kept = weights if classes else None
    return Term(kind, float(counted.double().sum()), float(weights.sum()), is_even, precision, classes, weights=kept)
