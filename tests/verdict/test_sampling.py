"""Samples and sketches are small, and lose no row, position, token or block."""

import pytest
import torch
import transformers

from parallelx.verdict.compare.distance import distance_between
from parallelx.verdict.compare.tolerance import Tolerance
from parallelx.verdict.record.sampling import ROOM_FOR_A_STEP, LogitSketch, ModuleSampler
from parallelx.verdict.record.tensor_file import sketch_of
from parallelx.verdict.reference.budget import ReferenceBudget, best_of
from parallelx.verdict.reference.matmuls import _multiply
from parallelx.verdict.reference.spool import Spool


@pytest.mark.parametrize(("rows", "length", "vocabulary"), [(4, 128, 49152), (2, 37, 50257), (32, 2048, 128256)])
def test_any_wrong_logit_changes_the_sketch_even_beside_banned_tokens(rows, length, vocabulary):
    config = transformers.LlamaConfig(vocab_size=vocabulary)
    sketch = LogitSketch.for_batch({"input_ids": torch.zeros(rows, length)}, config)
    logits = torch.randn(vocabulary, generator=torch.Generator().manual_seed(0)).repeat(1, 4, 1)
    logits[..., 3::3] = -torch.inf
    for position, token in enumerate([0, 7777, vocabulary - 1]):
        logits[0, position, token] = 9
    sums = sketch.of(logits)
    assert ((sums[0, :3] - sums[0, 3]).abs() > 0.1).sum(1).tolist() == [1, 1, 1]
    assert rows * length * sums.shape[-1] < 2**24 and sketch.of(sums) is sums


def test_every_block_of_a_7b_is_recorded_at_all_positions_and_every_module_at_some():
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig())
    sampler, hidden = ModuleSampler(model, ROOM_FOR_A_STEP), torch.empty(1, 1024, 4096, device="meta")
    sample = sampler.for_call({"input_ids": torch.zeros(1, 1024)}, "a step")
    assert all(sampler.positions(sample, f"model.layers.{block}", hidden) is None for block in range(32))
    assert sampler.positions(sample, "model.layers.31.mlp", hidden).of(hidden).shape == (1, 8, 4096)
    assert sampler.for_call({"input_ids": torch.zeros(1, 1024)}, "another step").positions != sample.positions


@pytest.mark.parametrize("kind", ["one element", "one row", "one column", "constant", "rank one", "all"])
def test_sketches_lie_as_far_apart_as_their_tensors(kind):
    generator = torch.Generator().manual_seed(0)
    gradient, error = torch.randn(2, 576, 192, generator=generator)
    error = {
        "one element": error * (torch.arange(error.numel()).view_as(error) == 777),
        "one row": error * (torch.arange(576) == 5)[:, None],
        "one column": error * (torch.arange(192) == 5),
        "constant": torch.ones_like(error),
        "rank one": error[:, :1] * error[:1],
        "all": error,
    }[kind]
    found = (sketch_of(gradient + error) - sketch_of(gradient)).square().mean().sqrt()
    assert float(found) == pytest.approx(float(error.square().mean().sqrt()), rel=0.2)


def test_a_widened_matmul_rounds_the_exact_product_once():
    left, right = torch.randn(2, 128, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
    found = _multiply(torch.ops.aten.mm.out, {torch.bfloat16}, left, right)
    assert found.dtype == torch.bfloat16
    assert (found != (left.double() @ right.double()).bfloat16()).float().mean() < 0.001


def test_a_spool_writes_only_what_has_no_room_and_frees_it(tmp_path):
    spool, values = Spool(ReferenceBudget("cpu", "float32", limit_bytes=1e4), tmp_path), torch.arange(1000.0)
    first = spool.keep(values)
    assert not any(tmp_path.iterdir())
    second = spool.keep(values + 1)
    assert len(list(tmp_path.iterdir())) == 1 and first().equal(values) and second().equal(values + 1)
    del first, second
    kept = spool.keep(values)
    assert not any(tmp_path.iterdir()) and kept().equal(values)


def test_judges_that_share_a_host_take_fewer_rows_at_once():
    def best(judges):
        ways = [ReferenceBudget("cuda", "float32", True, rows, 2e10, rows * 8e10, on_host=judges) for rows in (4, 2, 1)]
        return best_of(ways, {"cuda": 7e10, "cpu": 5e11}).rows_at_once

    assert (best(1), best(8)) == (4, 1)


def test_a_gradient_that_two_ranks_round_in_terms_passes_and_a_wrong_row_or_column_does_not():
    generator = torch.Generator().manual_seed(0)
    first, second, gate = torch.randn(3, 60, 1536, generator=generator)
    first[7, 8], second[7, 8], gate[7, 8] = 1.003, -1, 200
    truth, plain = (first + second) * gate, (first + second).bfloat16() * gate
    actual = (first.bfloat16() + second.bfloat16()) * gate
    tolerance = Tolerance.of(torch.bfloat16)
    assert not distance_between(actual, truth, plain, tolerance.for_one_backward(1)).passed
    assert distance_between(actual, truth, plain, tolerance.for_one_backward(2)).passed
    for wrong in (actual.index_fill(0, torch.tensor(3), 0), actual.index_fill(1, torch.tensor(3), 0)):
        assert not distance_between(wrong, truth, plain, tolerance.for_one_backward(2)).passed
