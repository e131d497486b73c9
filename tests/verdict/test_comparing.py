"""The comparisons, on tensors made here."""

import pytest
import torch
from torch import nn

from parallelx.verdict.compare.distance import distance_between, explain
from parallelx.verdict.compare.gradients import judge_gradients
from parallelx.verdict.compare.outputs import first_false_tie
from parallelx.verdict.compare.tolerance import Tolerance
from parallelx.verdict.record.history import ReplaySchedule
from parallelx.verdict.record.observation import Observation
from parallelx.verdict.record.tensor_file import TensorFile
from parallelx.verdict.reference.coverage import unread_parameters, without_gradient
from parallelx.verdict.reference.model import exact_cross_entropy
from parallelx.verdict.reference.relu_flips import NearZero, ReluFlips

COARSE, FINE = Tolerance.of(torch.bfloat16), Tolerance.of(torch.float32)


def random(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    ("index", "measure"),
    [((7,), "the worst position"), ((slice(None), 7), "the worst column"), ((7, 7), "the worst value")],
)
def test_one_wrong_position_column_or_value_is_not_averaged_away(index, measure):
    truth = random(1000, 1000) + 3
    noisy, ours = (truth + 0.01 * random(1000, 1000, seed=seed) for seed in (1, 2))
    assert distance_between(ours, truth, noisy, COARSE).passed
    ours[index] += 0.2 if measure != "the worst value" else 1
    distance = distance_between(ours, truth, noisy, COARSE)
    assert (distance.passed, distance.measure) == (False, measure)


def test_padding_is_left_out_and_nan_fails():
    truth, mask = random(2, 4, 8), torch.tensor([[True] * 4, [True, True, False, False]])
    ours = truth.clone()
    ours[1, 3] = torch.nan
    assert distance_between(ours, truth, truth, FINE, mask=mask).passed
    assert not distance_between(ours, truth, truth, FINE).passed


TRUTH, BIAS = random(64, 32), random(32, seed=1)
PART = random(64, 32, seed=2) / 2


@pytest.mark.parametrize(
    ("ours", "words"),
    [
        (TRUTH * 2, "multiplied by the number of ranks, 2"),
        (TRUTH / 2, "divided by the number of ranks, 2"),
        (TRUTH * 1.03, "1.03 times"),
        (TRUTH + BIAS, "bias was added twice"),
        (TRUTH.flip(0), "rows are in another order"),
        (TRUTH.roll(3, 1), "columns are in another order"),
        (TRUTH / 2 + PART, "one rank's part"),
        (TRUTH * 0, "all zeros"),
        (TRUTH + PART / 10, None),
    ],
)
def test_a_difference_is_explained_only_when_it_is_plain(ours, words):
    found = explain(ours, TRUTH, bias=BIAS, ranks=(2,))
    assert words in found if words else found is None


@pytest.mark.parametrize(
    ("factor", "outcome"),
    [(1 + 1e-5, "pass"), (1.005 + 1e-5, "pass"), (1.0025, "undecided"), (1.02, "undecided"), (1.06, "fail")],
)
def test_noisy_float32_gradients_are_decided_only_if_close_to_one_of_the_two_runs(factor, outcome):
    truth = {str(number): random(100, seed=number) for number in range(9)}
    noisy = {name: value * 1.005 for name, value in truth.items()}
    check = judge_gradients({name: (value * factor).clone for name, value in truth.items()}, truth, noisy, FINE).check
    assert ("fail" if not check.passed else "pass" if check.decided else "undecided") == outcome


def test_one_noisy_gradient_says_so_and_widens_no_other_limit():
    truth = {str(number): random(100, seed=number) for number in range(9)}
    noisy = {name: value * (1.1 if name == "0" else 1 + 1e-6) for name, value in truth.items()}
    ours = {name: value.clone for name, value in truth.items()}
    verdict = judge_gradients(ours, truth, noisy, FINE)
    assert (verdict.check.passed, verdict.too_noisy) == (True, ["0"])
    # The line shows a parameter that was decided, although the noisy one is nearer to its limit.
    ours["0"] = noisy["0"].clone
    assert judge_gradients(ours, truth, noisy, FINE).check.limit < FINE.too_noisy
    ours["5"] = (truth["5"] * 1.001).clone
    assert judge_gradients(ours, truth, noisy, FINE).check.where == "5"


def test_a_scalar_whose_plain_error_is_small_by_luck_is_judged_by_its_like_in_other_layers():
    truth = {f"matrix{letter}": random(100) for letter in "abcdefg"}
    truth |= {f"layers.{number}.scale": torch.ones(1) for number in range(3)}
    noisy = {name: value * (1 + {"layers.1.scale": 1e-5}.get(name, 2e-7)) for name, value in truth.items()}
    ours = {name: value.clone for name, value in truth.items()}
    for error, passes in ((2e-5, True), (1e-2, False)):
        ours["layers.0.scale"] = (torch.ones(1) + error).clone
        assert judge_gradients(ours, truth, noisy, FINE).check.passed == passes


def test_tokens_tie_only_if_their_scores_were_within_the_noise():
    truth = random(1, 1, 5000)
    truth[0, 0, :3] = torch.tensor([6.0, 5.99, 5.0])

    def false_tie(token):
        ours = truth.clone()
        ours[0, 0, token] = 6.01
        noisy = truth + 0.01 * random(1, 1, 5000, seed=1)
        return first_false_tie((ours.clone, truth.clone, noisy.clone), COARSE, [[token]], [[0]])

    assert (false_tie(1), false_tie(2)) == (None, (0, 0))


def test_a_long_run_replays_its_first_steps_its_last_and_a_seeded_sample():
    one, same, other = (ReplaySchedule.of(range(1, 201), 10**9, seed).replayed for seed in (0, 0, 1))
    assert (one[:2], one[-1], len(one)) == ((1, 2), 200, 4)
    assert one == same != other


def test_parameters_that_nothing_reads_or_that_get_no_gradient_are_found():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.borrowed, self.idle, self.detached = (nn.Linear(2, 2, bias=False) for _ in range(4))

        def forward(self, x):
            return self.used(x.to(self.idle.weight.dtype)) @ self.borrowed.weight + self.detached(x).detach()

    model = Model()
    with unread_parameters(model) as unread:
        model(torch.ones(1, 2)).sum().backward()
    gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    assert (unread, without_gradient(model, gradients)) == (["idle.weight"], ["idle.weight", "detached.weight"])


def test_a_tensor_file_gives_back_its_tensors_here_and_on_another_machine(tmp_path):
    file, tensors = TensorFile(tmp_path / "file"), [random(3, 4).bfloat16().T, torch.tensor(7), torch.empty(0, 2)]
    stored = [file.keep(tensor) for tensor in tensors]
    assert stored[0].rows(slice(2, 99)).equal(tensors[0][2:])
    assert all(read().equal(tensor) for read, tensor in zip(stored, tensors, strict=True))
    file.take_along()
    assert all(read().equal(tensor) for read, tensor in zip(stored, tensors, strict=True))


def test_tensors_that_come_a_few_rows_at_a_time_do_not_overlap(tmp_path):
    observation, outputs = Observation(tmp_path), {"wide": random(5, 7), "narrow": random(5, 2, seed=1).half()}
    for first in (0, 2, 4):
        for name, output in outputs.items():
            observation.store_rows(name, output[first : first + 2], first=first, total=5)
    assert all(observation[name].equal(output) for name, output in outputs.items())


@pytest.mark.parametrize("rounded", [1e-8, -1e-8])
def test_a_relu_near_zero_ends_opposite_to_the_truth_whichever_way_it_rounded(rounded):
    def gradient(mode, first, dtype=torch.float32):
        values = torch.tensor([first, 1.0, -1.0], dtype=dtype, requires_grad=True)
        with mode:
            values.relu().sum().backward()
        return values.grad.tolist()

    truth = NearZero(torch.float32)
    assert gradient(truth, 1e-8, torch.float64) == [1, 1, 0]
    assert gradient(ReluFlips(torch.float32, truth), rounded) == [0, 1, 0]


def test_the_truths_loss_keeps_the_tiny_terms_beside_a_confident_prediction():
    logits = 2 * torch.randn(8, 49152, generator=torch.Generator().manual_seed(0))
    logits[:, 5], labels = 18, torch.tensor([5, 5, 5, 5, 5, 5, 9, -100])
    wide = logits.double().requires_grad_()
    (expected := torch.nn.CrossEntropyLoss()(wide, labels)).backward()
    with exact_cross_entropy():
        (loss := torch.nn.CrossEntropyLoss()(logits.requires_grad_(), labels)).backward()
    assert loss.item() == pytest.approx(expected.item(), rel=5e-7)
    assert (logits.grad - wide.grad).norm() < 1e-6 * wide.grad.norm()


def test_a_factor_near_one_is_shown_with_enough_digits():
    truth = torch.arange(1.0, 13.0).view(3, 4)
    assert explain(truth * 1.00005, truth) == "it is 1.00005 times the reference's"
