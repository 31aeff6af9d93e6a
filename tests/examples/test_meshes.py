import re

import pytest

from .programs import output_of

MODEL = "distilbert/distilgpt2"


def test_data_parallel_training_ends_with_the_weights_that_one_process_gets(cluster):
    pytest.importorskip("torch")
    output = output_of("examples/data_parallel.py", "--ranks", "3", env=cluster)
    first, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first / 10
    assert float(re.search(r"one process's weights: (\S+)", output)[1]) < 1e-5


def test_distilgpt2_on_two_ranks_generates_the_tokens_that_the_whole_model_does(cluster):
    transformers, hub = pytest.importorskip("transformers"), pytest.importorskip("huggingface_hub")
    if not hub.try_to_load_from_cache(MODEL, "model.safetensors"):
        pytest.skip(f"{MODEL} has not been downloaded: make models")
    prompt = "A mesh runs one model on several ranks, and"
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, local_files_only=True)
    whole = transformers.AutoModelForCausalLM.from_pretrained(MODEL, local_files_only=True)
    (expected,) = whole.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=25, do_sample=False)
    assert len(expected) == len(tokenizer.encode(prompt)) + 25

    offline = {**cluster, "HF_HUB_OFFLINE": "1"}
    assert tokenizer.decode(expected) + "\n" in output_of(
        "examples/tensor_parallel.py", prompt, "--tokens", 25, env=offline
    )
