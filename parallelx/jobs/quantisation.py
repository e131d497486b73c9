"""What a job can do with a quantised model. The layouts that cannot take one are refused by the planner."""

from typing import Any

from parallelx.backends.torch import TorchBackend
from parallelx.config.schema import Config
from parallelx.errors import ConfigError, Unsupported
from parallelx.jobs.components import backend_of, task_of
from parallelx.models import lora
from parallelx.models.four_bit import four_bit_weights, import_bitsandbytes
from parallelx.models.spec import ModelSpec


def check_quantised_settings(config: Config, spec: ModelSpec) -> None:
    name, stored = spec.settings.name_or_path, spec.stored_quantisation
    if stored and config.model.quantization not in (None, stored):
        raise ConfigError([f"model.quantization is set, but {name} is stored in {stored} already. Drop it."])
    if stored == "int8":
        raise Unsupported(f"{name} is stored in int8; use the unquantised model, with model.quantization=nf4.")
    if not spec.is_4_bit:
        return
    if not isinstance(backend_of(config), TorchBackend):
        raise Unsupported(f"backend={config.backend.name} cannot hold 4-bit weights; set backend=torch.")
    if config.compile.name != "none":
        raise Unsupported("A model with 4-bit weights cannot be compiled; set compile=none.")
    if not spec.adapter and task_of(config).trains:
        raise Unsupported("4-bit weights cannot be trained; set adapter=lora to train an adapter on them.")
    if not spec.adapter and config.saves_model:
        raise Unsupported("A job cannot save 4-bit weights, only an adapter; set adapter=lora, or use save_pretrained.")
    if not config.dry_run:
        import_bitsandbytes()


def check_quantised_layers(meta_model: Any, spec: ModelSpec) -> str:
    """Refuse a model with no layer in 4 bits, or with one that is to train. Returns a note on how many there are."""
    weights = {name: meta_model.get_parameter(name) for name in sorted(four_bit_weights(meta_model))}
    if not weights:
        model = type(meta_model).__name__
        raise Unsupported(f"{model} has no linear layer that bitsandbytes can quantise; drop model.quantization.")
    for name, weight in weights.items():
        if spec.adapter and weight.requires_grad:
            layer = lora.base_name(name).removesuffix(".weight")
            raise Unsupported(
                f"{layer} is in 4 bits, so it cannot be trained in full; take it out of adapter.modules_to_save, "
                "or use the model without quantisation."
            )
    share = sum(weight.numel() for weight in weights.values()) / meta_model.num_parameters()
    return (
        f"{len(weights)} linear layers, {share:.0%} of the parameters, are in {spec.quantisation}. The reference has "
        "their dequantised weights, so the verdict does not cover the quantisation error."
    )
