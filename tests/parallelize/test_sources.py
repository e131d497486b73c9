"""`parallelize` on a hub id, a folder or a meta model, of which each rank reads only its share."""

import json
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import init_empty_weights
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

import parallelx
from parallelx.models import stored
from parallelx.models.spec import ModelSpec
from parallelx.models.structure import aliases
from tests.parallelize.scripts import SIZES, assert_same, assert_same_step, on_ranks, refused, rows, small, split

pytestmark = pytest.mark.slow
TIED = {"tie_word_embeddings": True}


def saved(plain, folder="source", **options):
    if not dist.is_initialized() or dist.get_rank() == 0:
        plain.generation_config.repetition_penalty = 1.5
        plain.save_pretrained(folder, **options)
    if dist.is_initialized():
        dist.barrier()
    return folder


def load(source, layout="single", **options):
    return parallelx.parallelize(source, layout, rows(), device="cpu", **options)


def on_meta(config):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


def assert_is(model, plain):
    torch.testing.assert_close(dict(model.whole_parameters()), dict(plain.named_parameters()), rtol=0, atol=0)
    torch.testing.assert_close(dict(model.module.named_buffers()), dict(plain.named_buffers()), rtol=0, atol=0)
    assert [place.names for place in model.placement.places.values()] == list(aliases(plain).values())
    assert isinstance(model.module, type(plain))
    assert not plain.can_generate() or model.generation_config.to_dict() == plain.generation_config.to_dict()


@on_ranks("fsdp2_tp2")
def test_a_folder_gives_what_from_pretrained_does(layout):
    stored._SLAB = 100
    # Only what cannot be read one tensor at a time may be loaded whole.
    del ModelSpec.from_pretrained
    for kind, settings, each in [("mixtral", {}, layout), ("phi3", TIED, "tp2_pp2")]:
        folder = saved(small(kind, **settings), kind, max_shard_size="20KB")
        model, plain = load(Path(folder), each), AutoModelForCausalLM.from_pretrained(folder)
        assert_is(model, plain)
        assert not model.training
        assert_same_step(model, plain, rows())
    model.verify(rows()).raise_unless_passed()

    read, fill_chunk = [], stored.StoredWeights.fill_chunk
    stored.StoredWeights.fill_chunk = lambda *call: (read.append(call[-1].values.numel()), fill_chunk(*call))
    load(folder, "fsdp4")
    assert sum(read) == pytest.approx(plain.num_parameters() / 4, rel=0.02)


@on_ranks("fsdp2")
def test_meta_models(layout):
    for case in (gets_its_checkpoint, starts_alike_under_any_layout, takes_lora, is_the_same_on_every_rank):
        case(layout)


def gets_its_checkpoint(layout):
    folder = saved(small(**TIED))
    plain = AutoModelForCausalLM.from_pretrained(folder)
    with init_empty_weights():
        untied = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    metas = [
        on_meta(AutoConfig.from_pretrained(folder)),
        untied,
        type(plain).from_pretrained(folder, device_map="meta", use_kernels=False),
    ]
    for meta, each in zip(metas, [layout, "pp2", "tp2"], strict=True):
        with refused("weights='source' or weights='random'"):
            load(meta, each)
        model = load(meta, each, weights="source")
        assert model.module is meta
        assert_is(model, plain)
    model.verify(rows()).raise_unless_passed()


def starts_alike_under_any_layout(layout):
    config, found = AutoConfig.for_model("llama", **SIZES | TIED), []
    for each in ("single", "tp2", "pp2", layout):
        # Rank 0's generator decides.
        torch.manual_seed(0 if each == "single" else dist.get_rank())
        model = load(on_meta(config), each)
        found.append(dict(model.whole_parameters()))
        torch.testing.assert_close(found[-1], found[0], rtol=0, atol=0)
    weights = found[0]
    assert weights["model.layers.0.mlp.up_proj.weight"].std().item() == pytest.approx(0.2, rel=0.1)
    assert not weights["model.layers.0.mlp.up_proj.weight"].equal(weights["model.layers.1.mlp.up_proj.weight"])
    assert (weights["model.norm.weight"] == 1).all()
    assert not weights["model.embed_tokens.weight"][config.pad_token_id].any()
    model.verify(rows()).raise_unless_passed()
    parallelx.load_checkpoint(model, "source")
    assert_same_step(model, small(**TIED), rows())

    parallelx.start_checkpoint(model, "shards").wait()
    assert_same_step(load("shards", "tp2"), small(**TIED), rows())


def takes_lora(layout):
    import peft

    def adapted(**settings):
        settings |= {"target_modules": ["q_proj", "down_proj"], "modules_to_save": ["norm"], "task_type": "CAUSAL_LM"}
        return peft.get_peft_model(on_meta(AutoConfig.from_pretrained("source")), peft.LoraConfig(r=4, **settings))

    with torch.device("meta"):
        built_on_meta = adapted()
    load(built_on_meta, layout, weights="source")
    model = load(adapted(), layout, weights="source")
    assert_same(model(**rows(), gather=True).logits, small(**TIED)(**rows()).logits)
    before = model.step(rows())
    torch.optim.AdamW(model.parameters(), lr=0.01).step()
    assert all(value.any() for name, value in model.whole_parameters() if "lora_" in name)
    assert model.step(rows()) < before
    model.verify(rows()).raise_unless_passed()
    model.save_pretrained("adapter")
    plain = peft.PeftModel.from_pretrained(small(**TIED), "adapter")
    assert_same(model(**rows(), gather=True).logits, plain(**rows()).logits)
    loaded = [
        peft.PeftModel.from_pretrained(on_meta(AutoConfig.from_pretrained("source")), "adapter", **options)
        for options in ({}, {"is_trainable": True}, {"is_trainable": True, "low_cpu_mem_usage": True})
    ]
    peft.set_peft_model_state_dict(filled := adapted(), peft.load_peft_weights("adapter"))
    for lost in (*loaded, filled, adapted(use_rslora=True, init_lora_weights=False)):
        with refused("lost its values"):
            load(lost, layout, weights="source")


def is_the_same_on_every_rank(layout):
    rank = dist.get_rank()
    saved(small(initializer_range=0.1, **TIED), "other")
    with refused("different weights"):
        load(["source", "other"][rank], layout)
    with refused("1 of 2 ranks cannot read.*no folder"):
        load(["source", "./absent"][rank], layout)
    with refused("Only some ranks"):
        load([small(), on_meta(small().config)][rank], layout)


def test_the_options_of_from_pretrained(tmp_path):
    folder = saved(small().bfloat16(), tmp_path)
    assert_is(load(str(folder)), AutoModelForCausalLM.from_pretrained(folder))
    options = {"dtype": "float16", "attn_implementation": "eager", "rms_norm_eps": 0.5}
    model = load(folder, model_class=transformers.LlamaModel, **options)
    assert_is(model, transformers.LlamaModel.from_pretrained(folder, **options))
    assert (model.config._attn_implementation, model.norm.variance_epsilon) == ("eager", 0.5)
    with pytest.warns(UserWarning, match=r"lacks score\.weight"):
        model = load(folder, model_class=AutoModelForSequenceClassification, num_labels=3)
    assert model.score.weight.shape == (3, 32)
    assert model.score.weight.std().item() == pytest.approx(0.2, rel=0.3)

    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"dtype": None}))
    assert load(folder).dtype == torch.bfloat16
    for options, cause in [
        ({"hidden_sizes": 8}, r"^hidden_sizes is not a key of LlamaConfig\. Did you mean hidden_size"),
        ({"intermediate_size": 8}, "do not have the shapes"),
        ({"dtype": "int8"}, "not allowed"),
        ({"model_class": "llama"}, "not a transformers class"),
        ({"model_class": transformers.AutoModelForCTC}, "no class for this checkpoint"),
        ({"weights": "random"}, "no argument weights"),
    ]:
        with refused(cause):
            load(folder, **options)
    with refused("no argument dtype for a model that has its weights"):
        split(small(), "single", dtype=torch.bfloat16)

    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with refused("weights. If it has pickled weights .* pass allow_pickle=True"):
        load(folder)
    assert_is(load(folder, allow_pickle=True), AutoModelForCausalLM.from_pretrained(folder))
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "fp8"}}))
    with refused("quantised"):
        load(folder)


def test_a_hub_id():
    name = "HuggingFaceTB/SmolLM2-135M"
    model = load(name, revision="main")
    assert_is(model, AutoModelForCausalLM.from_pretrained(name))
    assert model.name_or_path == name


def test_what_a_script_did_to_a_meta_model_is_kept_or_refused(tmp_path):
    folder = saved(small(**TIED), tmp_path)
    tensors = load_file(folder / "model.safetensors")
    head = tensors["model.embed_tokens.weight"].flip(0)
    save_file(tensors | {"lm_head.weight": head}, folder / "model.safetensors", {"format": "pt"})
    config = AutoConfig.from_pretrained(folder)
    assert_is(load(on_meta(config), weights=folder), AutoModelForCausalLM.from_pretrained(folder))

    meta = on_meta(config)
    meta.model.layers[0].requires_grad_(False)
    meta.model.norm.weight = torch.nn.Parameter(torch.full((32,), 3.0))
    early = torch.optim.SGD(meta.parameters())
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = load(meta, weights="random")
    assert (meta.model.norm.weight == 3).all()
    assert [any(each.requires_grad for each in layer.parameters()) for layer in meta.model.layers] == [False, True]
    model.step(rows())
    with refused("from the meta device"):
        early.step()

    added, shared, hooked = (on_meta(config) for _ in range(3))
    added.extra = torch.nn.Linear(2, 2, device="meta")
    shared.model.layers[1].mlp = shared.model.layers[0].mlp
    hooked.model.norm.weight.register_hook(torch.neg)
    for meta, cause in [(added, r"extra\.weight"), (shared, r"layers\.0\.mlp"), (hooked, "has a hook")]:
        with refused(cause):
            load(meta, weights=folder)
    with refused("no folder"):
        load(on_meta(config), weights=tmp_path / "absent")


def test_a_value_that_only_the_constructor_gives():
    plain, name = small("apertus"), "model.layers.1.mlp.act_fn.alpha_p"
    assert load(on_meta(plain.config), weights="random").module.get_parameter(name).equal(plain.get_parameter(name))


def test_a_parameter_that_the_meta_device_misses_is_still_loaded(tmp_path):
    class WithScale(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.scale = torch.nn.Parameter(torch.FloatTensor(8, 8))

    plain = WithScale(small().config)
    plain.scale.data.uniform_()
    saved(plain, tmp_path)
    for weights in (tmp_path, "random"):
        with torch.device("meta"):
            meta = WithScale(plain.config)
        if weights == "random":
            with refused("does not initialise scale"):
                load(meta, weights=weights)
        else:
            assert load(meta, weights=weights).scale.equal(plain.scale)
