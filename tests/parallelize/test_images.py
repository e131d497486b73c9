"""Vision-language models split with their images, wherever in the batch those are."""

import pytest
import torch
import transformers

from tests.parallelize import losses
from tests.parallelize.scripts import EACH_AXIS, SIZES, assert_same, assert_same_step, on_ranks, split

IMAGE, START = 66, 65
# As many images as rows, but not one in each; and a data rank whose rows have none.
IMAGES_BY_ROW = ([2, 0, 1, 1], [0, 0, 2, 1])


def llava():
    vision = {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4, "num_hidden_layers": 2}
    vision |= {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=vision, text_config={"model_type": "llama", **SIZES}, image_token_index=IMAGE
    )
    return transformers.LlavaForConditionalGeneration(config)


def qwen2_vl():
    vision = {"depth": 2, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
    text = SIZES | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
    tokens = {"image_token_id": IMAGE, "video_token_id": 64, "vision_start_token_id": START}
    return transformers.Qwen2VLForConditionalGeneration(
        transformers.Qwen2VLConfig(text_config=text, vision_config=vision, **tokens)
    )


def with_images(build, counts, first=0):
    """Each row depends only on its number, so that local batches are parts of the global one."""
    rows, pixels, grids = [], [], []
    for number, count in enumerate(counts, first):
        generator = torch.Generator().manual_seed(number)
        row = torch.randint(3, 60, (16,), generator=generator)
        for image in range(count):
            grid = [1, 4, 4 if build is llava or (number + image) % 2 else 2]
            row[1 + 6 * image], row[2 + 6 * image :][: grid[2]] = START, IMAGE
            pixels.append(torch.randn((1, 3, 8, 8) if build is llava else (4 * grid[2], 24), generator=generator))
            grids.append(grid)
        rows.append(row)
    tokens = torch.stack(rows)
    batch = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens.where(tokens < 60, -100)}
    batch |= {"pixel_values": torch.cat(pixels)} if pixels else {}
    if build is qwen2_vl:
        batch["mm_token_type_ids"] = (tokens == IMAGE).int()
        batch |= {"image_grid_thw": torch.tensor(grids)} if grids else {}
    return batch


@pytest.mark.slow
@pytest.mark.sample("tp2-llava", "pp2-qwen2_vl", "fsdp2-qwen2_vl")
@on_ranks(*EACH_AXIS, "fsdp2_tp2_pp2", build=[llava, qwen2_vl])
def test_a_vision_language_model(layout, build):
    torch.manual_seed(0)
    plain = build().eval()
    model = split(plain, layout, with_images(build, IMAGES_BY_ROW[1]))
    for counts in IMAGES_BY_ROW:
        batch = with_images(build, counts)
        assert_same_step(model, plain, batch, accumulate=2)
        assert_same(model(**batch, gather=True).logits, plain(**batch).logits)
        prompts = {name: value for name, value in batch.items() if name != "labels"}
        assert_same(*(each.generate(**prompts, max_new_tokens=3) for each in (model, plain)))
    assert_same_step(model, plain, batch, losses.dpo)
    assert_same_step(model, plain, with_images(build, [0, 0]))
    # Only what lies between the towers trains, so rows without images have no gradient at all.
    for each in (model, plain):
        for name, parameter in each.named_parameters():
            parameter.requires_grad_("projector" in name or "merger" in name)
    assert_same_step(model, plain, batch)


@pytest.mark.sample("dp2-qwen2_vl", "fsdp2-llava", "dp2_pp2-llava")
@on_ranks("dp2", "fsdp2", "dp2_pp2", build=[llava, qwen2_vl])
def test_local_batches_where_one_rank_has_no_image(layout, build):
    torch.manual_seed(0)
    plain, counts = build().eval(), IMAGES_BY_ROW[1]
    first = 2 * (torch.distributed.get_rank() % 2)
    own = with_images(build, counts[first : first + 2], first)
    model = split(plain, layout, own, batches="local")
    for loss_fn in (None, losses.dpo):
        assert_same_step(model, plain, with_images(build, counts), loss_fn, own=own)
