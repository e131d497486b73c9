"""Which of a model's weights autocast turns into 16 bits whenever they are used."""

from typing import Any

from torch import nn

from parallelx.models.structure import ExpertStack, aliases, output_dim, owner, transformers_model


def cast_by_autocast(model: Any) -> set[str]:
    """The names of the matrices of linear layers and experts, unless they also serve as something else.

    Layers that the model asks to be kept in float32 are left out.
    """
    kept = getattr(transformers_model(model), "_keep_in_fp32_modules_strict", None) or ()
    return {
        name
        for name, names in aliases(model).items()
        if all(_is_multiplied(*owner(model, alias)) and not any(part in alias for part in kept) for alias in names)
    }


def _is_multiplied(module: nn.Module, attribute: str) -> bool:
    if output_dim(module) is not None:
        return attribute == "weight"
    # Autocast does not cover `grouped_mm`, so there float32 experts compute in float32.
    is_eager = getattr(getattr(module, "config", None), "_experts_implementation", None) in (None, "eager")
    return is_eager and module.get_parameter(attribute).ndim == 3 and ExpertStack.of(module) is not None
