import copy

import pytest
import torch
import transformers
from transformers import CONFIG_MAPPING, AutoConfig

from parallelx.models.structure import language_model_classes
from parallelx.models.twin import shrink

SAMPLE = [
    *("albert", "bamba", "bart", "bloom", "deepseek_v3", "falcon", "gemma3", "gemma4_text", "gpt_neo", "jamba"),
    *("llama4", "mamba2", "mixtral", "modernbert", "opt", "phi3", "qwen3", "qwen3_next", "t5", "zamba2"),
]


def twin(model_type, **fields):
    return shrink(AutoConfig.for_model(model_type, **fields))


def assert_trains(config, class_name=None):
    model_class = getattr(transformers, class_name or language_model_classes()[config.model_type])
    with torch.device("meta"):
        assert model_class(config).num_parameters() < 2_000_000
    torch.manual_seed(0)
    model = model_class._from_config(config, experts_implementation="eager", dtype=torch.float64)
    tokens = torch.randint(5, 90, (2, 16))
    loss = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), labels=tokens).loss
    loss.backward()
    assert loss.isfinite()


@pytest.mark.parametrize("model_type", SAMPLE)
def test_a_twin_trains_and_leaves_its_original_alone(model_type, tmp_path):
    if model_type not in CONFIG_MAPPING:
        pytest.skip("this transformers lacks the model type")
    config = AutoConfig.for_model(model_type)
    before = copy.deepcopy(config.to_dict())
    tiny = shrink(config)
    assert config.to_dict() == before
    tiny.save_pretrained(tmp_path)
    assert type(tiny).from_pretrained(tmp_path).to_json_string() == tiny.to_json_string()
    assert_trains(tiny)


@pytest.mark.parametrize(("heads", "groups", "expected"), [(32, 32, 4), (32, 8, 2), (16, 4, 2), (32, 1, 1)])
def test_key_value_heads_keep_their_relation(heads, groups, expected):
    config = twin("llama", num_attention_heads=heads, num_key_value_heads=groups)
    assert (config.num_attention_heads, config.num_key_value_heads) == (4, expected)


def test_a_head_size_of_its_own_stays_so():
    assert twin("qwen3", hidden_size=4096, num_attention_heads=32, head_dim=128).head_dim == 16
    assert twin("qwen3", hidden_size=1024, num_attention_heads=32, head_dim=128).head_dim == 24


def test_a_factorised_embedding_stays_so():
    assert twin("albert").embedding_size < twin("albert").hidden_size
    assert twin("electra", embedding_size=768, hidden_size=768).embedding_size == 64


@pytest.mark.parametrize("tied", [True, False])
def test_tying_is_kept(tied):
    assert twin("llama", tie_word_embeddings=tied).tie_word_embeddings is tied


def test_special_tokens_move_inside_and_stay_distinct():
    config = twin("llama", bos_token_id=31000, eos_token_id=[31001, 31000], pad_token_id=100)
    assert (config.bos_token_id, config.eos_token_id, config.pad_token_id) == (98, [99, 98], 100)


def test_every_kind_of_layer_is_kept():
    gemma = twin("gemma3_text")
    assert gemma.layer_types == ["sliding_attention", "full_attention"] * 2
    assert gemma.sliding_window < 16
    jamba = twin("jamba")
    assert len(set(jamba.layers_block_type)) == len(set(jamba.layers_num_experts)) == 2
    assert twin("deepseek_v3").first_k_dense_replace == 1
    assert twin("gpt_neo").attention_layers == ["global", "local"] * 2


def test_a_shallow_model_gets_enough_layers_for_four_stages():
    config = twin("qwen3", num_hidden_layers=2)
    assert config.num_hidden_layers == len(config.layer_types) == 4


def test_rotary_lists_follow_the_head_size():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
    assert_trains(twin("phi3", max_position_embeddings=131072, rope_parameters=rope))


def test_a_checkpoints_multimodal_class_keeps_its_tower():
    config = twin("llama4", architectures=["Llama4ForConditionalGeneration"])
    assert config.vision_config.hidden_size == config.text_config.hidden_size == 64


def test_the_catalogue_prefers_seq2seq_then_masked():
    classes = language_model_classes()
    assert [classes[name] for name in ("bart", "bert", "gpt2")] == [
        "BartForConditionalGeneration",
        "BertForMaskedLM",
        "GPT2LMHeadModel",
    ]
