"""The language models that the installed transformers offers."""

from transformers.models.auto import modeling_auto


def language_model_classes() -> dict[str, str]:
    """Each model type's class name: sequence-to-sequence if it has one, else masked, else causal."""
    classes = {
        **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        **modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        **modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    }
    return dict(sorted(classes.items()))
