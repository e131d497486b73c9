"""Generation by models that do more than fill an ordinary cache, one of each kind."""

import pytest

from tests.helpers import passed, plan

SHORT = "task=generate task.max_new_tokens=4"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.sample("@minimax *", "@rwkv *", "@xlnet *", "@cpmant *")
@pytest.mark.parametrize(
    "overrides",
    [
        # A cache of its own class.
        "@minimax parallel=pp2",
        # A state that is sized by the config, whatever heads a rank has.
        "@rwkv parallel=tp2",
        slow("@xlstm parallel=tp2"),
        # It rescales the weights of other stages in place.
        slow("@rwkv parallel=pp2"),
        # Inputs that only `generate` makes, with which it calls other modules and reads another parameter.
        "@xlnet parallel=pp2",
        # It caches more positions than it is given tokens.
        slow("@cpmant parallel=pp2"),
        # Only decoding reads the positions that its embedding returns.
        slow("@prophetnet parallel=pp2"),
        # Block-diagonal gates that look like experts, and a kernel that is as wide as there are heads.
        slow("@recurrent_gemma parallel=tp2"),
        # Both stages run the same mixture of experts, in turn.
        slow("@inkling2_loop_text parallel=pp2"),
        # It builds new attention modules for a short input.
        slow("@bigbird_pegasus parallel=tp2"),
    ],
)
def test_a_twin_generates_as_the_plain_model_does(tiny, overrides):
    passed(tiny(f"{overrides} {SHORT}"))


@pytest.mark.slow
def test_attention_that_picks_keys_only_beyond_the_prompt_is_not_split_by_head(tiny):
    result = passed(tiny(f"@kolibri1_1 parallel=tp2 {SHORT}"))
    assert any("selects keys" in reason for reason in plan(result)["tensor"]["unpaired"])


@pytest.mark.slow
def test_a_generate_that_regroups_the_cache_finds_every_layer(tiny):
    passed(tiny(f"@whisper model.architecture=WhisperForConditionalGeneration parallel=pp2 {SHORT}"))


@pytest.mark.breadth
def test_the_real_whisper_generates_under_a_pipeline(job):
    passed(job(f"model=auto model.name_or_path=openai/whisper-tiny parallel=pp2 {SHORT}"))
