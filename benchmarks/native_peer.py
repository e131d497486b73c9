"""A native engine's greedy decoding, for speed.py. Both run in float32, in one process on all cores.

Arguments: engine, model folder, inputs file, dtype, threads, repeats and new tokens.
They need `pip install ctranslate2 gguf`, and llama.cpp's llama-bench on PATH.
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from safetensors.numpy import load_file

ENGINE, FOLDER, INPUTS = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
THREADS, REPEATS, NEW_TOKENS = map(int, sys.argv[5:8])
CONFIG = json.loads((FOLDER / "config.json").read_text())
PROMPT = load_file(INPUTS)["input.input_ids"][0].tolist()


def ctranslate2_seconds():
    import ctranslate2

    class Converter(ctranslate2.converters.TransformersConverter):
        def load_tokenizer(self, *_, **__):
            """A random model has none, so each token is its id."""
            vocabulary = {str(token): token for token in range(CONFIG["vocab_size"])}
            return SimpleNamespace(get_vocab=lambda: vocabulary, bos_token="0", eos_token="0", unk_token="0")

    if not (converted := FOLDER.with_suffix(".ct2")).exists():
        Converter(str(FOLDER)).convert(str(converted))
    generator = ctranslate2.Generator(str(converted), compute_type="float32", intra_threads=THREADS)
    lengths = {"min_length": NEW_TOKENS, "max_length": NEW_TOKENS, "include_prompt_in_result": False}
    seconds = []
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        (output,) = generator.generate_batch([list(map(str, PROMPT))], **lengths)
        seconds.append(time.perf_counter() - start)
        assert len(output.sequences_ids[0]) == NEW_TOKENS
    return seconds[1:]


def write_gguf(path):
    """For timing only: a Llama's rotary halves are not put in llama.cpp's order."""
    import gguf

    kind = CONFIG["model_type"]
    sizes = ["num_hidden_layers", "hidden_size", "num_attention_heads", "max_position_embeddings"]
    layers, width, heads, positions = map(
        CONFIG.get, ["n_layer", "n_embd", "n_head", "n_positions"] if kind == "gpt2" else sizes
    )
    writer = gguf.GGUFWriter(path, kind)
    writer.add_block_count(layers)
    writer.add_embedding_length(width)
    writer.add_head_count(heads)
    writer.add_context_length(positions)
    writer.add_feed_forward_length(CONFIG.get("intermediate_size", 4 * width))
    (writer.add_layer_norm_eps if kind == "gpt2" else writer.add_layer_norm_rms_eps)(1e-5)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(CONFIG["vocab_size"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], layers)
    for name, weight in load_file(FOLDER / "model.safetensors").items():
        stored = weight.T.copy() if ".c_" in name else weight
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp_seconds():
    if not (converted := FOLDER.with_suffix(".gguf")).exists():
        write_gguf(converted)
    # The prompt gives the first token.
    work = f"-p 0 -n 0 -pg {len(PROMPT)},{NEW_TOKENS - 1} -t {THREADS} -r {REPEATS} -mmp 0 -o json"
    printed = subprocess.run(["llama-bench", "-m", converted, *work.split()], stdout=subprocess.PIPE, check=True).stdout
    return [nanoseconds / 1e9 for nanoseconds in json.loads(printed)[0]["samples_ns"]]


if __name__ == "__main__":
    print("seconds", json.dumps(ctranslate2_seconds() if ENGINE == "ctranslate2" else llama_cpp_seconds()))
