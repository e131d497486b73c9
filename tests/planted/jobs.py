"""Faults to plant with `patch=tests.planted.jobs.NAME`. Unless they say otherwise they are for GPT-2."""

import itertools
import os
import resource
import signal
import time

import torch
import torch.distributed as dist

from parallelx.backends.torch import TorchBackend, TorchEngine
from parallelx.checkpoint import reader, state
from parallelx.config.schema import Layout
from parallelx.parallel.mesh import Mesh
from parallelx.parallel.model import ParallelModel
from parallelx.parallel.passes import SplitPasses
from parallelx.parallel.placement import Placement
from parallelx.parallel.tensor import collectives, gradients
from parallelx.planning.plan import Plan
from tests.planted.tools import after_step, on_output


def harmless(model):
    on_output(model.transformer.h[1].mlp, torch.clone)


def bias_twice(model):
    row = model.transformer.h[1].mlp.c_proj
    on_output(row, lambda output: output + row.bias)


def dropped_all_reduce(model):
    row = model.transformer.h[2].attn.c_proj
    row.forward = lambda input: input @ row.weight + row.bias


def qkv_cut_wrongly(model):
    weight = model.transformer.h[1].attn.c_attn.weight
    query, key, value = weight.data.chunk(3, dim=1)
    weight.data = torch.cat([key, query, value], dim=1)


def off_by_a_thousandth(model):
    on_output(model.transformer.h[2].mlp, lambda output: output * 1.001)


def nan(model):
    on_output(model.transformer.h[1].ln_2, lambda output: output.index_fill(-1, torch.tensor(3), torch.nan))


def one_rank_wrong(model):
    if dist.get_rank() == 1:
        on_output(model.transformer.h[3].ln_1, lambda output: output * 1.01)


def last_rank_alone_wrong(model):
    """After the last collective, so that rank 0's own result stays right."""
    if dist.get_rank() == 1:
        on_output(model.lm_head, lambda output: output * 1.001)


def mean_instead_of_sum(model):
    row = model.transformer.h[0].mlp.c_proj
    on_output(row, lambda output: (output - row.bias) / 2 + row.bias)


def vocabulary_out_of_order(model):
    on_output(model.lm_head, lambda output: output.roll(50, -1))


def embedding_shifted(model):
    model.transformer.wte.weight.data = model.transformer.wte.weight.data.roll(1, 0)


def one_position_wrong(model):
    def change(output):
        output = output.clone()
        output[0, -1] *= 1.01
        return output

    on_output(model.transformer.ln_f, change)


def wrong_only_when_decoding(model):
    on_output(model.transformer.h[1].mlp, lambda output: output * (1.01 if output.shape[1] == 1 else 1))


def rounded_to_bfloat16(model):
    on_output(model.transformer.h[0].mlp, lambda output: output.bfloat16().to(output.dtype))


def other_decoding_rule(model):
    model.generation_config.suppress_tokens = list(range(0, 101, 2))


class UnshardedBackend(TorchBackend):
    """Computes the right result, by running the whole model on every rank."""

    def plan(self, config, meta_model, example):
        return Plan()

    def build(self, job, mesh):
        return TorchEngine(job, Mesh(Layout(), mesh.device))


def tied_gradient_not_summed(model):
    Placement.sum_tied_gradients = lambda self: None


def mean_of_means(model):
    """Only in the gradient: the reported loss stays right."""
    train = SplitPasses.train

    def train_equally(self, pieces, loss):
        def mean_of_pieces(index, output):
            loss(index, output)
            return output.loss / self.mesh.data.size

        train(self, pieces, mean_of_pieces)

    SplitPasses.train = train_equally


def clip_norm_per_stage(model):
    """The reported norm stays right."""
    clip = ParallelModel.clip_grad_norm_

    def clip_own(self, max_norm, *, loss_scale=1.0):
        norm = clip(self, None, loss_scale=loss_scale)
        torch.nn.utils.clip_grad_norm_(self.parameters(), max_norm)
        return norm

    ParallelModel.clip_grad_norm_ = clip_own


def replica_drifts(model):
    weight = model.transformer.ln_f.bias
    after_step(lambda _: weight.data.add_(1e-5 * dist.get_rank()))


def input_gradient_not_summed(model):
    collectives.Collectives.copy_to_tensor_ranks = lambda self, whole: whole


def shared_gradient_not_summed(model):
    """For Qwen3."""
    gradients._sum = lambda group, cut, gradient: gradient


def no_weight_decay(model):
    TorchEngine.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, eps=1e-6, weight_decay=0)


def dropout_out_of_step(model):
    ParallelModel.seed_dropout = lambda self, seed: torch.manual_seed(dist.get_rank())


def scrambled_save(model):
    write = state.write_tensors

    def write_scrambled(folder, stem, tensors):
        write(
            folder, stem, ((name, t.roll(32, 1) if name.endswith("1.attn.c_attn.weight") else t) for name, t in tensors)
        )

    state.write_tensors = write_scrambled


def head_count_changed(model):
    model.config.n_head = 1


def saved_as_another_type(model):
    write = state.write_description

    def write_then_rename(folder, *args):
        write(folder, *args)
        config = folder / "config.json"
        config.write_text(config.read_text().replace('"model_type": "gpt2"', '"model_type": "gpt_bigcode"'))

    state.write_description = write_then_rename


def saves_nothing(model):
    TorchEngine.save = lambda *_: None


def buffer_saved_wrongly(model):
    """For BART. Adding the same to every logit leaves the loss alone."""
    save = TorchEngine.save

    def shift_then_save(*args):
        model.final_logits_bias += 1
        save(*args)

    TorchEngine.save = shift_then_save


def right_only_once(model):
    calls = itertools.count()
    on_output(model.transformer.ln_f, lambda output: output * (1.01 if next(calls) else 1))


def generates_rightly_only_once(model):
    prompts = []

    def change(output):
        if output.shape[1] > 1:
            prompts.append(output)
        return output if len(prompts) == 1 else -output

    on_output(model.transformer.ln_f, change)


def one_rank_reports_another_loss(model):
    step = ParallelModel.step
    ParallelModel.step = lambda *args, **kwargs: step(*args, **kwargs) * (1 + dist.get_rank())


def nan_with_dropout(model):
    on_output(model.transformer.ln_f, lambda output: output * torch.nan if model.transformer.drop.p else output)


def optimizer_not_restored(model):
    reader.load_optimizer = lambda *_: None


def step_restored_wrongly(model):
    load = reader.load_optimizer

    def load_one_ahead(model, optimizer, stored, saved):
        counters = {name: {"step": counter["step"] + 1} for name, counter in saved["counters"].items()}
        load(model, optimizer, stored, saved | {"counters": counters})

    reader.load_optimizer = load_one_ahead


def bart_layer_off(model):
    on_output(model.model.decoder.layers[1].fc2, lambda output: output * 1.001)


def _on_rank_1(model, action):
    if dist.get_rank() == 1:
        model.transformer.h[2].register_forward_pre_hook(lambda *_: action())


def rank_raises(model):
    _on_rank_1(model, lambda: 1 / 0)


def rank_is_killed(model):
    _on_rank_1(model, lambda: os.kill(os.getpid(), signal.SIGKILL))


def rank_runs_out_of_memory(model):
    _on_rank_1(model, lambda: torch.empty(2**60, dtype=torch.uint8))


def rank_hangs(model):
    _on_rank_1(model, lambda: time.sleep(600))


def killed_while_saving(model):
    write = state.write_description

    def write_then_die(*args):
        write(*args)
        os.kill(os.getpid(), signal.SIGKILL)

    state.write_description = write_then_die


def disk_fills_while_saving(model):
    """The kernel refuses writes past this size, as it would on a full disk."""
    write = state.write_tensors

    def write_limited(*args):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
        write(*args)

    state.write_tensors = write_limited


def rank_shows_token(model):
    def fail():
        print("sending", os.environ["HF_TOKEN"])
        raise ValueError(f"refused: Bearer {os.environ['HF_TOKEN']}")

    _on_rank_1(model, fail)
