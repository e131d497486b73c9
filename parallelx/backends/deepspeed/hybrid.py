"""DeepSpeed's hybrid engine, which swaps inference kernels in for the model's blocks to generate."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from parallelx.backends.deepspeed.settings import DeepSpeedSettings
from parallelx.backends.deepspeed.training import TrainingEngine
from parallelx.backends.engine import refusing
from parallelx.data.batch import ModelInputs
from parallelx.data.splitting import MicroBatch
from parallelx.errors import Unsupported
from parallelx.jobs.job import Job
from parallelx.parallel.mesh import Mesh
from parallelx.parallel.training.step import OnOutput
from parallelx.utils import progress


def check_kernels(model: nn.Module) -> None:
    """Refuse a Llama that differs from the first one in a way that DeepSpeed's kernels ignore or cannot run.

    The engine injects them into every `LlamaDecoderLayer`, and has no setting that keeps it from doing so.
    """
    block: Any = next((each for each in model.modules() if type(each).__name__ == "LlamaDecoderLayer"), None)
    if block is None:
        return
    config = block.self_attn.config
    rope_type = config.rope_parameters.get("rope_type", "default")
    features = {
        "grouped-query attention": config.num_key_value_heads != config.num_attention_heads,
        f"rope_type={rope_type}": rope_type != "default",
        "a head_dim of its own": block.self_attn.head_dim * config.num_attention_heads != config.hidden_size,
        "biases": config.attention_bias or config.mlp_bias,
        f"hidden_act={config.hidden_act}": config.hidden_act not in ("silu", "swish"),
    }
    if lacking := [feature for feature, is_used in features.items() if is_used]:
        raise Unsupported(
            f"The kernels that {HybridEngine.title} injects compute the first Llama, and not Llama 3 or other later "
            f"ones: this model has {' and '.join(lacking)}; {HybridEngine.advice}."
        )


class HybridEngine(TrainingEngine):
    """One rank of DeepSpeed's hybrid engine. Its notes say whether any kernels were injected.

    The kernels serve only `generate`, the one call for which the engine gathers their ZeRO-3 weights.
    """

    title = "DeepSpeed's hybrid engine"
    advice = "backend=deepspeed runs the same loop without kernel injection"

    def __init__(self, deepspeed: Any, job: Job, mesh: Mesh, settings: DeepSpeedSettings, model: Any) -> None:
        # While the kernels are in place: what each module ran before.
        self._own_forwards: dict[nn.Module, Callable] = {}
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        with progress.waiting("building DeepSpeed's inference kernels", at_most=job.config.compile.timeout):
            super().__init__(deepspeed, job, mesh, settings, model)
        self._blocks: list[nn.Module] = self.wrapper._orig_modules
        self._mask: torch.Tensor | None = None
        if not self._blocks:
            self.notes.append(
                f"{self.title} injected no kernels, as it has none for {type(model).__name__}: "
                "it used the model's own generate."
            )
            return
        if job.config.task.cache == "static":
            raise Unsupported(f"The kernels that {self.title} injects keep their own cache; set task.cache=dynamic.")
        model.register_forward_pre_hook(self._note_mask, with_kwargs=True)
        self._returns_tuples = self._blocks_return_tuples()
        # Injection freezes the linear layers outside the blocks, such as the head.
        for parameter in trained:
            parameter.requires_grad_()
        # Under ZeRO-3 this buffer is added as the bias of a model that has none, and DeepSpeed never fills it.
        self.wrapper._inference_containers[0].module.attention._qkv_buffers[1].zero_()
        with refusing(f"The kernels that {self.title} injects cannot run {type(model).__name__}", self.advice):
            self.generate(job.workload.prompts or {}, max_new_tokens=2, pad_token_id=job.workload.pad_token_id)
        self._swap_kernels_out()
        self.notes.append(
            f"{self.title} injected its kernels into {len(self._blocks)} layers. parallelx adapted their masks and "
            "outputs to this transformers, cleared a bias that they leave unset, and unfroze the weights that "
            "injection froze."
        )

    def generate(self, batch: ModelInputs, **options: Any) -> Any:
        if self._blocks and not self._own_forwards:
            self._swap_kernels_in()
        return super().generate(batch, **options)

    def run_forward(self, microbatches: list[MicroBatch], keep: OnOutput) -> list[Any]:
        self._swap_kernels_out()
        return super().run_forward(microbatches, keep)

    def set_training(self, training: bool) -> None:
        if training:
            self._swap_kernels_out()
        super().set_training(training)

    def _swap_kernels_in(self) -> None:
        self._own_forwards = {module: module.forward for module in self.model.modules()}
        self._release()
        # Only `eval` does it; `train(False)` does not.
        self.wrapper.eval()
        for block in self._blocks:
            block.forward = self._adapted(block.forward)

    def _swap_kernels_out(self) -> None:
        if not self._own_forwards:
            return
        self.wrapper.train()
        # The engine puts back the forwards that it started with, which drops those of a patch or the compiler.
        for module, forward in self._own_forwards.items():
            if module.forward != forward:
                module.forward = forward
        self._own_forwards = {}
        super().set_training(False)

    def _note_mask(self, _model: nn.Module, _args: tuple, kwargs: dict[str, Any]) -> None:
        self._mask = kwargs.get("attention_mask")

    def _adapted(self, kernel: Callable) -> Callable:
        """An injected block that takes and returns what the model's own does.

        transformers hands a block a mask of booleans, sized by a cache that the kernels never fill, and they would read
        its bytes as real numbers. They do understand the mask that `generate` keeps, of ones and zeros for each row.
        """

        def forward(hidden_states: torch.Tensor, *_: Any, **kwargs: Any) -> Any:
            mask = None if self._mask is None else self._mask.long()
            output = kernel(hidden_states, attention_mask=mask, alibi=kwargs.get("alibi"))
            output = output[0] if isinstance(output, tuple) else output
            return (output, None) if self._returns_tuples else output

        return forward

    def _blocks_return_tuples(self) -> bool:
        outputs: list[Any] = []
        with self._blocks[0].register_forward_hook(lambda _block, _inputs, output: outputs.append(output)):
            self.try_forward(self.title)
        return isinstance(outputs[0], tuple)
