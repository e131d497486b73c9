"""A cost model for one step. Its rates are nominal: it serves to put layouts in order, not to foretell a time."""

from dataclasses import dataclass

import numpy

from parallelx.config.schema import Config
from parallelx.estimating.division import Division
from parallelx.estimating.holdings import Held


@dataclass(frozen=True)
class Rates:
    """One device's throughput per second: FLOP in float32 and in 16 bits, and bytes from memory and to a peer."""

    flops: float
    half_flops: float
    memory: float
    link: float
    operator_seconds: float
    message_seconds: float


# One core of a server, and a data-centre GPU with a fast link.
RATES = {"cpu": Rates(6e10, 6e10, 1.2e10, 2e9, 1e-5, 1e-4), "gpu": Rates(4e13, 4e14, 2e12, 1e11, 8e-6, 2e-5)}
# Clipping reads a gradient twice and writes it once; AdamW reads four tensors and writes three.
_CLIP_PASSES, _UPDATE_PASSES = 3, 7


def step_seconds(config: Config, device_type: str, held: list[list[Held]], divisions: list[Division]) -> float:
    """The estimated time of one step. `held` lists the parameters of each pipeline rank."""
    rates = RATES["cpu" if device_type == "cpu" else "gpu"]
    flops = config.measure.peak_flops or (rates.half_flops if "16" in config.dtype else rates.flops)
    return sum(_Step(config, rates, flops, held, division).seconds() for division in divisions)


@dataclass
class _Step:
    config: Config
    rates: Rates
    flops: float
    held: list[list[Held]]
    division: Division

    def seconds(self) -> float:
        run, division, layout = self.division.run, self.division, self.config.parallel
        forward = self._forward(1)
        if run.new_tokens:
            # Each token passes through all the stages before the next can start.
            return float(forward.sum() + (run.new_tokens - 1) * self._forward(1 / run.length).sum())
        stages = forward * (3 + self.config.task.activation_checkpointing if run.trains else 1)
        # The slowest rank sets the pace, and the others add the time that it takes to fill and drain the pipeline.
        filling = (stages.sum() - stages.max()) * layout.pipeline / layout.stages
        passes = division.parts * (division.microbatches * stages.max() + filling)
        return float(passes + (max(map(self._update, self.held)) if run.trains else 0))

    def _forward(self, tokens: float) -> numpy.ndarray:
        """Each pipeline rank's time for one call on the share `tokens` of the traced tokens."""
        division, trace, rates, layout = self.division, self.division.trace, self.rates, self.config.parallel
        written = numpy.bincount(trace.tensors.born, division.sizes, trace.end) * tokens
        products = trace.flops * division.rows * tokens / self.flops + trace.weight_bytes / rates.memory
        operators = products * division.work[:-1] + 2 * written / rates.memory + rates.operator_seconds
        for exchange in division.exchanges:
            size = exchange.nbytes * division.rows * tokens
            operators[exchange.time] += self._collective(size * (1 if exchange.gathers else 2), exchange.ranks)
        seconds = numpy.bincount(division.rank_at[:-1], operators, layout.pipeline)
        for sender, _, size in division.cuts:
            seconds[sender] += self._collective(2 * size * tokens, 2)
        if layout.zero >= 2:
            # A training step makes three such passes: it gathers once or twice, and reduces once.
            share = 2 / 3 if layout.zero == 2 and division.run.trains else 1
            return seconds + share * numpy.array([self._sharded_pass(held) for held in self.held])
        return seconds

    def _sharded_pass(self, held: list[Held]) -> float:
        size = sum(each.gathered_bytes for each in held if each.spread < self.config.parallel.shards)
        messages = len({each.block for each in held})
        return self._collective(size, self.config.parallel.shards, messages) + 2 * size / self.rates.memory

    def _update(self, held: list[Held]) -> float:
        held = [each for each in held if each.is_trained]
        layout, size = self.config.parallel, sum(each.nbytes for each in held)
        clipped, updated = (
            size / (layout.shards if layout.zero >= 2 else 1),
            size / (layout.shards if layout.zero else 1),
        )
        seconds = (_CLIP_PASSES * clipped + _UPDATE_PASSES * updated) / self.rates.memory
        if layout.zero < 2:
            # Gradients are summed, and under ZeRO 1 each rank then hands out the weights that it updated.
            for spread in {each.spread for each in held}:
                alike = sum(each.nbytes for each in held if each.spread == spread)
                seconds += self._collective(alike * (2 + layout.zero), layout.token_ranks // spread)
        seconds += self._collective(2 * clipped, layout.replicas)
        return seconds + self._collective(2 * sum(each.nbytes for each in held if each.is_tied_across_stages), 2)

    def _collective(self, size: float, ranks: int, messages: int = 1) -> float:
        """The time of a ring all-gather of `size` bytes. An all-reduce is two of those."""
        return (ranks - 1) * (messages * self.rates.message_seconds + size / ranks / self.rates.link)
