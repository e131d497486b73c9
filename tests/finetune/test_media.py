"""Labels, images and sounds, from files as people keep them."""

import csv

import numpy
import peft
import pytest
import soundfile
import torch
import transformers
from PIL import Image

from tests.finetune.samples import SIZES, chat_tokenizer, save_model, write_rows
from tests.helpers import passed

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("layout", ["tp2", "pp2"])]


def learned(job, overrides):
    result = passed(job(f"task=finetune data=dataset task.lr=3e-3 task.dropout=false {overrides}"))
    assert result.output["eval_losses"][-1] < 0.8 * result.output["eval_losses"][0]
    return result


@pytest.mark.sample("tp2")
def test_vit_learns_from_a_folder_of_images(job, tmp_path, layout):
    folder = save_model(
        tmp_path / "vit", "ViTForImageClassification", **SIZES, image_size=16, patch_size=8, num_labels=7
    )
    (folder / "preprocessor_config.json").write_text(
        '{"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}'
    )
    for colour in ("red", "green", "blue"):
        (tmp_path / "images" / colour).mkdir(parents=True)
        for number, suffix in enumerate(["png", "JPG", "png"]):
            Image.new("RGB", (20 + number, 30), colour).save(tmp_path / "images" / colour / f"{number}.{suffix}")
    images = tmp_path / "images"
    result = learned(job, f"model={folder} parallel={layout} data.path={images} data.eval_path={images} task.steps=20")
    classify = transformers.pipeline("image-classification", result.folder / "model")
    assert classify(Image.new("RGB", (9, 9), "green"))[0]["label"] == "green"


@pytest.mark.breadth
@pytest.mark.sample("pp2")
def test_whisper_learns_from_sounds(job, tmp_path, layout):
    sizes = {f"{side}coder_{key}": size for side in ("en", "de") for key, size in [("layers", 2), ("ffn_dim", 64)]}
    sizes |= {"d_model": 32, "encoder_attention_heads": 4, "decoder_attention_heads": 4, "max_source_positions": 50}
    tokens = {"vocab_size": 260, "pad_token_id": 257, "bos_token_id": 257, "eos_token_id": 256}
    folder = save_model(
        tmp_path / "whisper", "WhisperForConditionalGeneration", **sizes, **tokens, decoder_start_token_id=257
    )
    transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained(folder)
    chat_tokenizer().save_pretrained(folder)
    sounds, words = tmp_path / "sounds", {"low": 200, "middle": 900, "high": 3000}
    sounds.mkdir()
    for (word, pitch), rate in zip(words.items(), (16000, 44100, 8000), strict=True):
        soundfile.write(sounds / f"{word}.wav", numpy.sin(numpy.arange(rate // 2) * 6.28 * pitch / rate) / 2, rate)
    write_rows(sounds / "metadata.jsonl", [{"file_name": f"{word}.wav", "transcription": word} for word in words])
    learned(job, f"model={folder} parallel={layout} data.path={sounds} data.eval_path={sounds} task.steps=20")


@pytest.mark.sample("pp2")
def test_bert_learns_from_a_table_of_labels(job, tmp_path, layout):
    folder = save_model(tmp_path / "bert", "BertForMaskedLM", **SIZES, vocab_size=260, initializer_range=0.2)
    chat_tokenizer().save_pretrained(folder)
    table, rows = tmp_path / "rows.csv", [(word * n, word) for word in ("no", "yes", "hm") for n in range(2, 6)]
    with table.open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    adapter = "adapter=lora" * (layout == "pp2")
    result = learned(
        job, f"model={folder} parallel={layout} data.path={table} data.eval_path={table} task.steps=40 {adapter}"
    )
    saved = result.folder / "model"
    if adapter:
        model = peft.AutoPeftModelForSequenceClassification.from_pretrained(saved, num_labels=3)
        passed(job(f"model={saved} task=forward"))
    else:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(saved)
        assert model.config.id2label == {0: "hm", 1: "no", 2: "yes"}
    assert model(torch.tensor([list(b"yesyesyes")])).logits.argmax() == 2
