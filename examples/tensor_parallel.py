"""Generate text with distilgpt2, each of whose layers is split over the ranks of a mesh.

A rank keeps its share of each block's attention heads and hidden units, and two all-reduces a block add up their
results. To stay short, it keeps no cache of keys and values, and so reads the whole text again for each token.
"""

import argparse

import torch
from torch.nn import functional

import asyncdag

MODEL = "distilbert/distilgpt2"


class Block:
    """One rank's part of a transformer block. GPT-2 stores its matrices as inputs by outputs."""

    def __init__(self, whole, rank, size):
        def share(tensor, dimension):
            return tensor.detach().chunk(size, dimension)[rank].clone()

        attention, mlp = whole.attn, whole.mlp
        self.norms = whole.ln_1, whole.ln_2
        self.head_size = attention.head_dim
        thirds = zip(attention.c_attn.weight.chunk(3, 1), attention.c_attn.bias.chunk(3), strict=True)
        self.projections = [(share(weight, 1), share(bias, 0)) for weight, bias in thirds]  # queries, keys and values
        self.merge = share(attention.c_proj.weight, 0), attention.c_proj.bias
        self.up = share(mlp.c_fc.weight, 1), share(mlp.c_fc.bias, 0)
        self.down = share(mlp.c_proj.weight, 0), mlp.c_proj.bias

    def __call__(self, x):
        normed = self.norms[0](x)
        heads = [(normed @ w + b).unflatten(1, (-1, self.head_size)).transpose(0, 1) for w, b in self.projections]
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + summed(attended.transpose(0, 1).flatten(1), *self.merge)
        hidden = functional.gelu(self.norms[1](x) @ self.up[0] + self.up[1], approximate="tanh")
        return x + summed(hidden, *self.down)


def summed(x, weight, bias):
    part = x @ weight
    torch.distributed.all_reduce(part)
    return part + bias


class Shard(asyncdag.Actor):
    def __init__(self):
        from transformers import AutoModelForCausalLM

        whole, mesh = AutoModelForCausalLM.from_pretrained(MODEL).transformer, asyncdag.current_mesh()
        self.words, self.places, self.norm = whole.wte, whole.wpe, whole.ln_f
        self.blocks = [Block(block, mesh.rank, mesh.size) for block in whole.h]

    def next_token(self, tokens):
        with torch.no_grad():
            x = self.words(torch.tensor(tokens)) + self.places.weight[: len(tokens)]
            for block in self.blocks:
                x = block(x)
            return int((self.words.weight @ self.norm(x[-1])).argmax())


async def main(prompt, tokenizer, count, ranks):
    async def generate(tokens):
        for _ in range(count):
            token = await model.next_token.bind(tokens)[0]  # every rank has the same, so take rank 0's
            if token == tokenizer.eos_token_id:
                return
            tokens = [*tokens, token]
            yield token

    async with asyncdag.mesh(Shard, ranks, process_group="gloo").remote() as model, asyncdag.compile(generate) as graph:
        tokens = [token async for token in graph.stream(prompt)]
    print(tokenizer.decode(prompt + tokens))


if __name__ == "__main__":
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The history of the bicycle begins")
    parser.add_argument("--tokens", type=int, default=30, help="how many to generate")
    parser.add_argument("--ranks", type=int, default=2, choices=[1, 2, 3, 4, 6, 12], help="they share 12 heads equally")
    options, tokenizer = parser.parse_args(), AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer.encode(options.prompt) or [tokenizer.bos_token_id]
    if len(prompt) + options.tokens > tokenizer.model_max_length:
        parser.error(f"the prompt and the new tokens must fit in {tokenizer.model_max_length} tokens")
    asyncdag.run(main(prompt, tokenizer, options.tokens, options.ranks))
