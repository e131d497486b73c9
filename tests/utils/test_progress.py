"""Slow work that is getting somewhere is not stopped by `timeout`."""

import mmap
import time

import pytest
import torch
import transformers

from parallelx.utils import progress
from tests.models.loading import folder_spec, saved_twin


@pytest.mark.slow
def test_loading_counts_only_while_it_takes_memory(tmp_path, monkeypatch):
    saved_twin("llama", tmp_path)
    spec, heard, load = folder_spec(tmp_path), [], transformers.LlamaForCausalLM.from_pretrained
    monkeypatch.setattr(progress, "_listener", heard.append)

    def slowly(*arguments, **options):
        blocks = []
        for _ in range(2):
            heard.clear()
            while not heard:
                assert time.monotonic() < deadline, "no progress was reported"
                # New pages, again and again: the heap may have room, and garbage may be freed meanwhile.
                blocks.append(mmap.mmap(-1, 2**22))
                blocks[-1].write(bytes(2**22))
                time.sleep(0.05)
        blocks.clear()
        heard.clear()
        time.sleep(1.5)
        assert not heard
        return load(*arguments, **options)

    deadline = time.monotonic() + 30
    monkeypatch.setattr(transformers.LlamaForCausalLM, "from_pretrained", slowly)
    spec.from_pretrained(torch.float32)


def slow_tokens(model):
    model.lm_head.register_forward_hook(lambda *_: time.sleep(0.5))


def no_weight_is_gathered(model):
    from parallelx.parallel.placement import Placement

    del Placement.whole


@pytest.mark.breadth
def test_a_text_may_take_longer_than_the_timeout(tiny):
    result = tiny(f"gpt2 verify=false task.max_new_tokens=24 timeout=10 patch={__name__}.slow_tokens")
    assert result.verdict == "unverified", result.reason


def test_without_a_verdict_no_weight_is_gathered(tiny):
    result = tiny(
        f"gpt2 parallel=fsdp2 task=train task.dropout=true verify=false patch={__name__}.no_weight_is_gathered"
    )
    assert result.verdict == "unverified", result.reason
