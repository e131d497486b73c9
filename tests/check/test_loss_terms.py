"""What each target counts for is read from the graph, however the loss is written."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from parallelx.check.loss_terms import LossGraph

CLASSES = 7


def read(loss):
    graph, terms = LossGraph.behind([loss.grad_fn]), []
    for node, reader in graph.terms.items():
        node.register_prehook(lambda gradients, reader=reader: terms.append(reader(gradients[0])))
    loss.backward()
    return graph, terms


def logits_for(rows):
    values = torch.randn(rows, CLASSES, generator=torch.Generator().manual_seed(rows), requires_grad=True)
    return values.tanh()


def _gathered(logits, labels):
    own = logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[:, None])[:, 0]
    return -(own * (labels != -100)).sum() / (labels != -100).sum()


def _by_logsumexp(logits, labels):
    kept = labels != -100
    return (logits.logsumexp(-1) - logits.gather(-1, labels.clamp(min=0)[:, None])[:, 0])[kept].mean()


MEANS = {
    "mean": F.cross_entropy,
    "sum": lambda z, y: F.cross_entropy(z, y, reduction="sum") / (y != -100).sum(),
    "none": lambda z, y: F.cross_entropy(z, y, reduction="none")[y != -100].mean(),
    "smoothed": lambda z, y: F.cross_entropy(z, y, label_smoothing=0.1),
    "classes in the middle": lambda z, y: F.cross_entropy(z.T[None], y[None]),
    "gathered": _gathered,
    "log-sum-exp": _by_logsumexp,
    "with a z-loss": lambda z, y: F.cross_entropy(z, y) + 0.1 * z.logsumexp(-1).square().mean(),
}


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.sampled_from(sorted(MEANS)),
    st.lists(st.sampled_from([-100, *range(CLASSES)]), min_size=1, max_size=12),
    st.sampled_from([1.0, 0.25, 3.0]),
)
def test_a_mean_is_read_with_its_targets_and_its_weight(form, labels, factor):
    labels = torch.tensor([1, *labels])
    graph, (term,) = read(factor * MEANS[form](logits_for(len(labels)), labels))
    assert (term.kind, term.targets, term.is_even) == ("labels", int((labels != -100).sum()), True)
    assert term.weight == pytest.approx(factor, rel=1e-5) and not graph.has_other_likelihood
    assert term.labels is None if form == "log-sum-exp" else term.labels.flatten().equal(labels)


def test_a_class_counts_as_its_weight():
    _, (term,) = read(F.cross_entropy(logits_for(3), torch.tensor([0, 1, 1]), torch.arange(1.0, 8.0)))
    assert (term.targets, term.weight, term.is_even) == (5, pytest.approx(1), True)


def test_a_distillation_is_read_with_its_temperature():
    wanted = torch.linspace(0, 1, 4 * CLASSES).view(4, -1).softmax(-1)
    _, (term,) = read(9 * F.kl_div((logits_for(4) / 3).log_softmax(-1), wanted, reduction="batchmean"))
    assert (term.kind, term.targets, term.temperature, term.weight) == ("soft labels", 4, 3, pytest.approx(9))


@pytest.mark.parametrize(
    "loss",
    [F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.binary_cross_entropy_with_logits, lambda z, y: (z - y).pow(2).mean()],
)
def test_a_distance_has_a_target_for_each_value(loss):
    _, (term,) = read(loss(logits_for(3), torch.ones(3, CLASSES)) / 2)
    assert (term.kind, term.targets, term.weight) == ("values", 3 * CLASSES, pytest.approx(0.5))


def test_a_preference_loss_is_no_usual_one_even_beside_one():
    logits, labels = logits_for(4), torch.tensor([1, 2, 3, 4])
    scores = F.cross_entropy(logits * 1, labels, reduction="none")
    graph, _ = read(F.cross_entropy(logits, labels) - F.logsigmoid(scores[2:] - scores[:2]).mean())
    assert graph.has_other_likelihood


def test_weights_of_the_scripts_own_are_uneven():
    each = F.cross_entropy(logits_for(3), torch.tensor([1, 2, 3]), reduction="none")
    assert not read((each * torch.tensor([1.0, 2.0, 1.0])).mean())[1][0].is_even
