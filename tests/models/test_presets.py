from pathlib import Path

import pytest
import torch
import transformers
from omegaconf import OmegaConf

from parallelx.config.schema import ModelConfig
from parallelx.models.twin import shrink

ROOT = Path(__file__).parents[2]
PRESETS = sorted(path.stem for path in (ROOT / "conf/model").glob("*.yaml") if path.stem != "auto")


def load(name):
    preset = ModelConfig(**OmegaConf.to_container(OmegaConf.load(ROOT / f"conf/model/{name}.yaml")))
    config = transformers.AutoConfig.for_model(**preset.dimensions | preset.config)
    return preset, config, getattr(transformers, preset.architecture)


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_matches_its_row_in_the_docs(name):
    preset, config, model_class = load(name)
    with torch.device("meta"):
        parameters = model_class(config).num_parameters()
    assert preset.name == name
    assert (preset.benchmark.seq_len or 0) <= getattr(config, "max_position_embeddings", float("inf"))
    row = f"| `{name}` | {preset.name_or_path} | `{preset.architecture}` | {parameters / 1e6:,.0f}M |"
    assert row in (ROOT / "docs/models.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", PRESETS)
def test_a_presets_twin_trains(name):
    preset, config, model_class = load(name)
    torch.manual_seed(0)
    model = model_class(shrink(config))
    tokens = torch.randint(5, 90, (2, 16))
    inputs = tokens if model.main_input_name == "input_ids" else torch.randn(2, 3, 32, 32)
    labels = torch.tensor([0, 1]) if preset.architecture.endswith("Classification") else tokens
    loss = model(inputs, labels=labels).loss
    loss.backward()
    assert loss.isfinite()
    assert model.num_parameters() < 1_000_000


def test_bigbirds_twin_stays_sparse_at_16_tokens():
    _, config, model_class = load("bigbird")
    model = model_class(shrink(config))
    model(torch.randint(5, 90, (1, 16)))
    assert model.bert.attention_type == "block_sparse"
