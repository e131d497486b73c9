"""Two models from top to bottom: settings, tokenizer, weights, modules and tokens."""

from parallelx.diff.findings import Differences
from parallelx.diff.model import NamedModel
from parallelx.diff.models.inputs import Text, batch_for, texts_for
from parallelx.diff.models.outputs import OutputComparison
from parallelx.diff.models.settings import compare_settings
from parallelx.diff.models.tokenizers import compare_tokenizers
from parallelx.diff.models.weights import compare_weights
from parallelx.errors import UserError, cause_of


def compare_models(a: NamedModel, b: NamedModel, text: Text, found: Differences) -> None:
    _refuse_unrelated(a, b)
    reader = b if a.tokenizer is None and b.tokenizer is not None else a
    texts, left_out = texts_for(reader, text)
    batch, cut = batch_for(reader, texts, text.length)
    found.note(*left_out, *cut)
    compare_settings(a, b, found)
    compare_tokenizers(a, b, texts, found)
    outputs = OutputComparison(a, b, batch, compare_weights(a, b, found), found)
    try:
        outputs.judge_modules()
        outputs.measure()
        outputs.show_continuations()
    except Exception as error:
        # With another vocabulary, for one, B may not take A's batch at all.
        if found.passed:
            raise
        found.note(f"Their outputs could not all be compared ({cause_of(error)}).")


def _refuse_unrelated(a: NamedModel, b: NamedModel) -> None:
    types = [each.spec.config.model_type for each in (a, b)]
    names = [set(each.base.meta.state_dict()) for each in (a, b)]
    if types[0] != types[1] and 4 * len(names[0] & names[1]) < min(map(len, names)):
        raise UserError(
            f"A is a {types[0]} model and B a {types[1]} one, with hardly a weight of the same name. They cannot be "
            "compared: give two copies of one model."
        )
