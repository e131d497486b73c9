"""The tiny models, the rows and the settings that the scripts share."""

import collections
import tempfile

import tokenizers
import torch
import transformers

WORDS = ["<pad>", "<s>", "</s>", "<unk>", "user", "assistant", *(f"w{number}" for number in range(95))]
PAD, START, STOP, FIRST_WORD = 0, 1, 2, 6
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {**SIZES, "vocab_size": len(WORDS), "pad_token_id": PAD, "bos_token_id": START, "eos_token_id": STOP}
VISION = {**SIZES, "image_size": 8, "patch_size": 4}

torch.manual_seed(0)


def llama(**changes):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT | changes, use_cache=False))


def classifier():
    return transformers.BertForSequenceClassification(transformers.BertConfig(**TEXT, num_labels=3))


def document(length):
    return torch.tensor([START, *torch.randint(FIRST_WORD, len(WORDS), (length - 2,)), STOP])


def answered(prompt, length=16):
    """A row whose first `prompt` tokens are no targets. With at least one, Trainer before 5.10 counts them right."""
    ids = document(length)
    return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(length) < prompt, -100)}


def classified(rows):
    return [{"input_ids": document(12), "labels": number % 3} for number in range(rows)]


def sentence(length):
    return " ".join(WORDS[word] for word in document(length + 2)[1:-1])


def tokenizer(pad_token="<pad>"):
    """Like Llama's, it puts a start token before each text."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", START)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": pad_token}
    inputs = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, model_input_names=inputs, **special)


def arguments(kind=None, *, rows=2, accumulation=1, **changes):
    """For one epoch in float32, with nothing saved or reported. `rows` is the size of a micro-batch."""
    batches = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": accumulation, "num_train_epochs": 1}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": [], "save_strategy": "no"}
    return (kind or transformers.TrainingArguments)(tempfile.mkdtemp(), **batches | plain | changes)


def start_deepspeed():
    import deepspeed

    # Otherwise it compiles its own all-reduce first, for over a minute.
    deepspeed.ops.__compatible_ops__ = collections.defaultdict(bool)
    deepspeed.init_distributed("gloo")


def train_with_deepspeed(accumulation, **config):
    """Four steps of DeepSpeed's usual loop, on micro-batches that have equally many targets."""
    import deepspeed

    start_deepspeed()
    model = llama()
    config |= {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": accumulation}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    rows = [answered(4) for _ in range(4 * engine.train_batch_size())]
    for batch in torch.utils.data.DataLoader(rows[engine.global_rank :: engine.world_size], batch_size=2):
        engine.backward(engine(**batch).loss)
        engine.step()
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
