"""A mistake in a model's settings or files gets a sentence that names it, and never passes silently."""

import pytest

from parallelx.errors import UserError
from tests.helpers import twin_spec


def test_overrides_of_an_inner_config_are_checked_and_followed_like_the_outer_ones():
    with pytest.raises(UserError, match=r"Did you mean model\.config\.text_config\.hidden_size"):
        twin_spec("gemma3", text_config={"hiden_size": 32}).meta_model()
    assert len(twin_spec("gemma3", text_config={"num_hidden_layers": 2}).config.text_config.layer_types) == 2


def test_a_section_of_the_config_is_not_replaced_by_a_word():
    with pytest.raises(UserError, match="rope_parameters has keys of its own"):
        twin_spec("llama", rope_parameters="yarn").meta_model()
