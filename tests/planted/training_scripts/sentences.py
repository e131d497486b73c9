"""sentence-transformers learns from pairs: by `ranking` each against the others, or from their `cosine` scores."""

import random
import tempfile

import torch
from common import VOCABULARY, options, small_model
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import CosineSimilarityLoss, MultipleNegativesRankingLoss
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import BertModel, PreTrainedTokenizerFast


def sentence():
    return " ".join(f"w{random.randrange(2, VOCABULARY)}" for _ in range(random.randint(4, 16)))


settings = options()
random.seed(0)
words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, "w0"))
words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
with tempfile.TemporaryDirectory() as folder:
    BertModel(small_model("bert").config).save_pretrained(folder)
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0").save_pretrained(folder)
    model = SentenceTransformer(folder, device="cpu")
pairs = [{"first": sentence(), "second": sentence()} for _ in range(48)]
if settings.variant == "cosine":
    pairs, loss = [pair | {"score": random.random()} for pair in pairs], CosineSimilarityLoss(model)
else:
    loss = MultipleNegativesRankingLoss(model)
arguments = SentenceTransformerTrainingArguments(
    "checkpoints",
    per_device_train_batch_size=8,
    num_train_epochs=1,
    learning_rate=1e-3,
    bf16=settings.dtype == torch.bfloat16,
    use_cpu=True,
    report_to="none",
)
SentenceTransformerTrainer(model, arguments, Dataset.from_list(pairs), loss=loss).train()
