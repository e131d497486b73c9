"""What any model is made of, read from its modules and never from its name."""

import contextlib
import copy
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn

from parallelx.models.cut import Cut, Ranges, spans
from parallelx.utils.internals import ADAPTER_STATE, collected_outputs


def output_dim(module: nn.Module) -> int | None:
    """Which dim of a linear layer's weight runs over its outputs; None if the module is not a linear layer."""
    from transformers.pytorch_utils import Conv1D

    if type(module).forward is Conv1D.forward:
        return 1
    if type(module).forward is nn.Linear.forward:
        return 0
    return 0 if isinstance(module, nn.Linear) and _acts_as_linear(module) else None


def is_plain_linear(module: nn.Module) -> bool:
    """Whether the layer is just a matmul, which another may replace: no own `forward`, no computed weight."""
    return output_dim(module) is not None and "forward" not in vars(module) and "weight" in module._parameters


def _acts_as_linear(module: nn.Linear) -> bool:
    """Whether a subclass of Linear computes a plain linear map, found by running it on a small input.

    Subclasses range from a matmul written another way to a whole router.
    """
    probe = copy.copy(module)
    weight, bias, inputs = torch.arange(6.0).view(3, 2), torch.arange(3.0), torch.arange(8.0).view(1, 4, 2)
    probe._parameters = {"weight": nn.Parameter(weight), "bias": nn.Parameter(bias)}
    try:
        return torch.equal(type(module).forward(probe, inputs), nn.functional.linear(inputs, weight, bias))
    except Exception:
        return False


def is_built_in(model: nn.Module) -> bool:
    """Whether the model's class ships with transformers, and is not remote code or a user's own."""
    return type(model).__module__.startswith("transformers.models.")


def transformers_model(model: Any) -> Any:
    """The model itself, or the one inside a PEFT model."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def config_of(model: nn.Module) -> Any:
    """The config of the first transformers model in it. None for a module that has none, as a checked script's may."""
    configs = (vars(module).get("config") for module in model.modules())
    return next((config for config in configs if hasattr(config, "get_text_config")), None)


def text_config_of(model: nn.Module) -> Any:
    return None if (config := config_of(model)) is None else config.get_text_config()


def is_causal(model: Any) -> bool:
    """Whether it is a transformers model that predicts each next token of its own input."""
    return hasattr(model, "can_generate") and model.can_generate() and not model.config.is_encoder_decoder


def is_adapter_layer(module: nn.Module) -> bool:
    """Whether PEFT has put this in the place of one of the model's modules."""
    return hasattr(type(module), "adapter_layer_names")


def adapter_state(model: nn.Module) -> dict[str, dict[str, Any]]:
    """What PEFT keeps on each of its layers about which adapters run, and how strongly."""
    if not hasattr(model, "peft_config"):
        return {}
    own = ((name, vars(layer)) for name, layer in model.named_modules() if type(layer).__module__.startswith("peft."))
    return {name: {key: copy.copy(values[key]) for key in ADAPTER_STATE if key in values} for name, values in own}


def set_adapter_state(model: nn.Module, state: dict[str, dict[str, Any]]) -> None:
    layers = dict(model.named_modules()) if state else {}
    for name in state.keys() & layers.keys():
        vars(layers[name]).update(state[name])


@contextlib.contextmanager
def adapter_switched_off(model: nn.Module) -> Iterator[None]:
    """The model computes what its base does. Unlike peft's own switch, this leaves `requires_grad` alone."""
    state = adapter_state(model)
    set_adapter_state(model, {name: {"_disable_adapters": True} for name in state})
    try:
        yield
    finally:
        set_adapter_state(model, {name: {"_disable_adapters": False} | own for name, own in state.items()})


def restore_modes_by(undo: contextlib.ExitStack, model: nn.Module) -> None:
    """Have `undo` put back which adapters are on, which modules are in training mode, and which parameters train."""
    undo.callback(set_adapter_state, model, adapter_state(model))
    for module in model.modules():
        undo.callback(setattr, module, "training", module.training)
    for parameter in model.parameters():
        undo.callback(setattr, parameter, "requires_grad", parameter.requires_grad)


def most_positions(model: Any) -> int | None:
    """The longest row that the model was made for, if its config says."""
    config = model.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)
    if not isinstance(limit, int) or limit <= 0:
        return None
    for name, module in model.named_modules():
        # RoBERTa and its kin number positions from after the padding token.
        if "position" in name and getattr(module, "num_embeddings", 0) == limit and module.padding_idx is not None:
            limit -= module.padding_idx + 1
    return limit


def rescaled_past(model: Any) -> float:
    """The length past which the model's rotary frequencies depend on the largest position in the batch."""
    config = model.config.get_text_config()
    settings = getattr(config, "rope_parameters", None) or {}
    # Each kind of layer may have settings of its own.
    kinds = [each for each in settings.values() if isinstance(each, dict)] or [settings]
    lengths = [
        min(each.get("original_max_position_embeddings") or math.inf, config.max_position_embeddings)
        for each in kinds
        if each.get("rope_type") in ("dynamic", "longrope")
    ]
    return min(lengths, default=math.inf)


def recorded_outputs() -> dict[str, list[Any]]:
    """The lists in which transformers' hooks are collecting hidden states or router logits, during a forward."""
    return {kind: values for kind, values in collected_outputs().items() if isinstance(values, list)}


def has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def block_names(model: nn.Module) -> list[str]:
    """The model's repeated layers: the members of its outermost module lists."""
    return list(_blocks(model, "", nn.ModuleList)) or list(_blocks(model, "", nn.Sequential))


def _blocks(module: nn.Module, path: str, container: type[nn.Module]) -> Iterator[str]:
    for name, child in module.named_children():
        if not isinstance(module, container) or isinstance(child, container):
            yield from _blocks(child, join(path, name), container)
        elif inner := _sole_stack(child):
            yield from (join(path, name, inner, member) for member, _ in child.get_submodule(inner).named_children())
        elif has_parameters(child):
            yield join(path, name)


def _sole_stack(block: nn.Module) -> str | None:
    """The name of a block's only child if that is a stack of like layers, as in a ResNet stage."""
    children = dict(block.named_children())
    if len(children) != 1 or next(block.parameters(recurse=False), None) is not None:
        return None
    name, stack = children.popitem()
    is_stack = isinstance(stack, nn.ModuleList | nn.Sequential) and len(stack) > 1
    return name if is_stack and len({type(layer) for layer in stack.children()}) == 1 else None


def join(*parts: str) -> str:
    return ".".join(part for part in parts if part)


def relative(name: str, ancestor: str) -> str:
    return name[len(ancestor) :].lstrip(".")


def ancestors(name: str) -> Iterator[str]:
    """`name` itself, then each module that holds it, innermost first."""
    while name:
        yield name
        name = name.rpartition(".")[0]


def common_ancestor(names: list[str]) -> str:
    return next((a for a in ancestors(names[0]) if all(a in ancestors(name) for name in names[1:])), "")


def aliases(model: nn.Module) -> dict[str, list[str]]:
    """Each parameter's first name, with every name it goes by: tied weights have several."""
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    return {group[0]: group for group in names.values()}


def owner(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The module that holds the parameter or buffer `name`, and the attribute it holds it under."""
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def lookup(model: nn.Module, name: str) -> torch.Tensor:
    return functools.reduce(getattr, name.split("."), model)  # type: ignore[return-value]


def assign(model: nn.Module, names: list[str], value: torch.Tensor) -> None:
    """Make `value` the parameter behind all of `names`, which keeps tied weights tied."""
    parameter = nn.Parameter(value, requires_grad=lookup(model, names[0]).requires_grad)
    for name in names:
        setattr(*owner(model, name), parameter)


def stored_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    """The buffers that belong in a checkpoint."""
    stored = model.state_dict(keep_vars=True).keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in stored}


@contextlib.contextmanager
def statistics_restored(model: nn.Module) -> Iterator[None]:
    """Restore batch norm's running statistics after the block, so that an extra training forward does not count."""
    norms = [module for module in model.modules() if module.training and vars(module).get("track_running_stats")]
    saved = [(buffer, buffer.clone()) for module in norms for buffer in module.buffers()]
    yield
    for buffer, values in saved:
        buffer.copy_(values)


# The values of `experts_implementation` under which transformers may call `grouped_mm`.
GROUPED_EXPERTS = ("grouped_mm", "auto")
# The value that selects parallelx's form of that kernel, which follows autocast.
AUTOCAST_EXPERTS = "parallelx_autocast"
# torch's `grouped_mm` takes only rows of a multiple of this many bytes.
ROW_ALIGNMENT = 16


@dataclass(frozen=True)
class ExpertStack:
    """A module that holds, for every expert, matrices into an inner width and one back out of it."""

    width: int
    # For each parameter that has the inner width: its dim, and how many projections are fused along it.
    dims: dict[str, tuple[int, int]]

    # Experts are this wide in a sketch, where their real width would take too long.
    narrow_width: ClassVar[int] = 17

    @classmethod
    def of(cls, module: nn.Module) -> "ExpertStack | None":
        """The module's stack of experts, or None if its parameters do not have those shapes."""
        shapes = {name: parameter.shape for name, parameter in module.named_parameters(recurse=False)}
        stacks = [name for name, shape in shapes.items() if len(shape) == 3 and min(shape) > 1]
        if len(stacks) < 2 or any(has_parameters(child) for child in module.children()):
            return None
        # Like squares are the blocks of block-diagonal matrices, unless the module says that they are experts.
        if len({size for name in stacks for size in shapes[name][1:]}) == 1 and not hasattr(module, "num_experts"):
            return None
        # The last stack leads back out, so its inner width is on the other dim than that of the rest.
        for inward in (1, 2):
            width, outer = shapes[stacks[-1]][3 - inward], shapes[stacks[-1]][inward]
            if all(shapes[name][3 - inward] == outer and shapes[name][inward] % width == 0 for name in stacks[:-1]):
                hidden = getattr(module, "hidden_dim", getattr(module, "hidden_size", outer))
                if outer != hidden:
                    continue
                dims = {name: (inward, shapes[name][inward] // width) for name in stacks[:-1]}
                biases = {f"{name}_bias": (1, parts) for name, (_, parts) in dims.items() if f"{name}_bias" in shapes}
                return cls(width, dims | biases | {stacks[-1]: (3 - inward, 1)})
        return None

    def narrowed(self, name: str, shape: torch.Size) -> torch.Size:
        """The shape of the parameter `name` with its inner width reduced to `narrow_width`."""
        if name not in self.dims:
            return shape
        dim, parts = self.dims[name]
        return torch.Size(parts * self.narrow_width if at == dim else size for at, size in enumerate(shape))

    @property
    def unit(self) -> int:
        """The granularity of a shard, in features, which keeps it aligned in every dtype in which the whole is."""
        return math.gcd(self.width, ROW_ALIGNMENT // torch.bfloat16.itemsize)

    def cuts(self, width: int, ranks: int, *, interleaved: bool, unit: int = 1) -> dict[str, Cut]:
        """Each rank's shard of experts that are `width` wide, in whole units."""
        shards = tuple(((start * unit, stop * unit),) for start, stop in spans(width // unit, ranks))
        return self.following(Cut(0, width, shards), interleaved=interleaved)

    def following(self, features: Cut, *, interleaved: bool) -> dict[str, Cut]:
        """The cuts that leave each rank these inner features. Fused projections lie in a row, or alternate."""
        width = features.size

        def ranges(parts: int, held: Ranges) -> Ranges:
            if interleaved:
                return tuple((start * parts, stop * parts) for start, stop in held)
            return tuple((part * width + start, part * width + stop) for part in range(parts) for start, stop in held)

        return {
            name: Cut(dim, parts * width, tuple(ranges(parts, held) for held in features.ranges))
            for name, (dim, parts) in self.dims.items()
        }


def language_model_classes() -> dict[str, str]:
    """Each model type's class name: sequence-to-sequence if it has one, else masked, else causal."""
    from transformers.models.auto import modeling_auto

    classes = {
        **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        **modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        **modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    }
    return dict(sorted(classes.items()))


def cast_by_autocast(model: Any) -> set[str]:
    """The names of the weights that autocast turns into 16 bits whenever they are used.

    These are the matrices of linear layers and experts, unless they serve as something else too or are kept in float32.
    """
    kept = getattr(transformers_model(model), "_keep_in_fp32_modules_strict", None) or ()
    # DoRA takes the norms of its layer's weights, in the dtype that it finds them in.
    with_dora = {path for path, layer in model.named_modules() if layer._modules.get("lora_magnitude_vector")}

    def is_cast(name: str) -> bool:
        is_kept = any(part in name for part in kept) or not with_dora.isdisjoint(ancestors(name))
        return _is_multiplied(*owner(model, name)) and not is_kept

    return {name for name, names in aliases(model).items() if all(map(is_cast, names))}


def _is_multiplied(module: nn.Module, attribute: str) -> bool:
    if output_dim(module) is not None:
        return attribute == "weight"
    # Under transformers' other kernels, float32 experts may compute in float32.
    kernel = getattr(getattr(module, "config", None), "_experts_implementation", None)
    is_cast = kernel in (None, "eager", AUTOCAST_EXPERTS)
    return is_cast and module.get_parameter(attribute).ndim == 3 and ExpertStack.of(module) is not None
