"""Caches and states under a pipeline, as a user's script passes them, against the plain model."""

import copy
import inspect

import pytest
import torch
from torch.testing import assert_close
from transformers import CONFIG_MAPPING, DynamicCache, StaticCache

import parallelx
from parallelx.errors import UserError
from parallelx.jobs.ranks.launcher import get_launcher
from parallelx.models.whole import whole_model
from parallelx.parallel.mesh import start_process_group
from parallelx.parallel.pipeline.cache import empty
from tests.helpers import twin_spec

TOKENS = torch.randint(5, 90, (2, 12), generator=torch.Generator().manual_seed(0))
# A prompt, then single tokens and a few at once, up to beyond a twin's window.
PIECES = TOKENS.split([6, 1, 1, 3, 1], dim=1)
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


class CountingCache(DynamicCache):
    """A user's own kind, with a count that only the first layer keeps."""

    seen = 0

    def update(self, key_states, value_states, layer_idx, *args, **kwargs):
        self.seen += key_states.shape[2] * (layer_idx == 0)
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)

    def get_seq_length(self, layer_idx=0):
        return self.seen


def models(model_type, schedule, **config):
    plain = whole_model(twin_spec(model_type, **config), torch.float32).eval()
    layout = {"pipeline": 2, "schedule": schedule}
    return plain, parallelx.parallelize(copy.deepcopy(plain), layout, {"input_ids": TOKENS}, device="cpu")


def cache_name(plain):
    """Newer transformers calls the second and third by the first name."""
    names = ("cache", "past_key_values", "cache_params", "state")
    return next(name for name in names if name in inspect.signature(plain.forward).parameters)


def same_in_pieces(plain, model, make_cache):
    """Each call is given the cache or state that the one before returned."""
    theirs, ours, name = make_cache(), make_cache(), cache_name(plain)
    for piece in PIECES:
        expected = plain(input_ids=piece, use_cache=True, **{name: theirs})
        output = model(input_ids=piece, use_cache=True, gather=True, **{name: ours})
        assert_close(output.logits, expected.logits, **CLOSE)
        theirs, ours = expected[name], output[name]


def same_text(plain, model, make_cache=lambda: None, tokens=TOKENS[:, :7], **options):
    options |= {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
    expected, output = (
        each.generate(tokens, **options, **({} if (cache := make_cache()) is None else {cache_name(plain): cache}))
        for each in (plain, model)
    )
    assert_close((output.sequences, output.logits), (expected.sequences, expected.logits), **CLOSE)


def callers_caches(schedule):
    plain, model = models("gemma2", schedule)
    for make_cache in (
        DynamicCache,
        CountingCache,
        lambda: DynamicCache(config=plain.config),
        lambda: StaticCache(plain.config, 16),
    ):
        same_in_pieces(plain, model, make_cache)
        same_text(plain, model, make_cache)
    same_in_pieces(plain, model, lambda: None)
    same_text(plain, model, DynamicCache, num_beams=3)
    same_text(plain, model, tokens=TOKENS[:1, :4].repeat(1, 2), prompt_lookup_num_tokens=2)
    assistant = whole_model(twin_spec("gemma2", num_hidden_layers=2), torch.float32).eval()
    same_text(plain, model, tokens=TOKENS[:1, :4], assistant_model=assistant)

    # Without `gather` only the last stage has an output, and the caller's own cache carries on.
    cache, expected = DynamicCache(), plain(TOKENS).logits
    for _ in range(2):
        outputs = [model(input_ids=piece, past_key_values=cache) for piece in PIECES]
        if outputs[0] is not None:
            assert_close(torch.cat([output.logits for output in outputs], 1), expected, **CLOSE)
        assert cache.get_seq_length() == TOKENS.shape[1]
        empty(cache)

    # A prefix is cached once, and each use gets a copy.
    name = cache_name(plain)
    model(input_ids=TOKENS[:, :5], **{name: cache})
    text = plain.generate(TOKENS, max_new_tokens=3)
    for _ in range(2):
        assert torch.equal(model.generate(TOKENS, **{name: copy.deepcopy(cache)}, max_new_tokens=3), text)

    foreign = plain(TOKENS[:, :5], use_cache=True)[name]
    for split, filled in ((model, foreign), (models("gemma2", schedule)[1], cache)):
        with pytest.raises(UserError, match="Pass an empty cache"):
            split(input_ids=TOKENS[:, 5:], past_key_values=filled)
        with pytest.raises(UserError, match="Pass an empty cache"):
            split.generate(TOKENS, past_key_values=filled, max_new_tokens=2)


def own_caches(schedule):
    for model_type, config in (
        ("minimax", {}),
        ("rwkv", {"rescale_every": 2}),
        ("xlstm", {}),
        # Its first layer counts steps and holds no keys.
        ("qwen3_next", {}),
    ):
        plain, model = models(model_type, schedule, **config)
        same_text(plain, model)
        same_in_pieces(plain, model, lambda: None)
        if model_type == "qwen3_next":
            same_in_pieces(plain, model, lambda config=plain.config: DynamicCache(config=config))
        if model_type in ("minimax", "qwen3_next"):
            same_text(plain, model, num_beams=2)
    same_text(*models("xlnet", schedule), num_beams=2)
    # Older transformers lacks these two model types.
    if "kolibri1_1" in CONFIG_MAPPING:
        # Its masks read the first layer of each type in its config, which a cache without a config cannot tell apart.
        same_in_pieces(*models("kolibri1_1", schedule), DynamicCache)
    if "dory" in CONFIG_MAPPING:
        # It adds layers to the cache which read those of later calls.
        same_text(*models("dory", schedule, recurrent_kv_cache_mode="last_loop"))


def on_rank(rank, scenario, schedule):
    torch.set_num_threads(1)
    place = {"init_method": rank.init_method, "rank": rank.rank, "world_size": 2}
    start_process_group("cpu", **place)
    with torch.no_grad():
        globals()[scenario](schedule)


@pytest.mark.sample("*-1f1b")
@pytest.mark.parametrize(
    ("scenario", "schedule"),
    [
        ("callers_caches", "1f1b"),
        pytest.param("callers_caches", "interleaved", marks=pytest.mark.slow),
        pytest.param("own_caches", "1f1b", marks=pytest.mark.slow),
        pytest.param("own_caches", "zbv", marks=pytest.mark.slow),
    ],
)
def test_a_cache_under_a_pipeline_gives_the_plain_models_results(tmp_path, scenario, schedule):
    target = "tests.parallel.test_caches:on_rank"
    get_launcher().run_ranks(target, scenario, schedule, world_size=2, logs=tmp_path, timeout=120)
