"""The language model, as an actor. Run this module to download it into the Hugging Face cache."""

from collections.abc import Iterator

import asyncdag

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKENS = 64
MAX_SENTENCES = 2

Messages = list[dict[str, str]]


def load():
    from transformers import AutoModelForCausalLM, AutoTokenizer  # slow, so only the model's own process imports it

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32").requires_grad_(False)
    return AutoTokenizer.from_pretrained(MODEL), model


class Model(asyncdag.Actor, max_restarts=-1):
    """It remembers nothing between calls, so a run can go on with another process's model."""

    def __init__(self) -> None:
        self.tokenizer, self.model = load()

    def _prompt(self, messages: Messages) -> list[int]:
        return self.tokenizer.encode(
            self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        )

    def _next(self, tokens: list[int], cache=None):
        import torch

        output = self.model(torch.tensor([tokens]), cache=cache, logits_to_keep=1)
        return output.logits[0, -1], output.cache

    def choose(self, messages: Messages, options: list[str]) -> str:
        """Return the option whose first token the model likes best. A model this small cannot write a tool call."""
        scores, _ = self._next(self._prompt(messages))
        return max(options, key=lambda option: scores[self.tokenizer.encode(option)[0]])

    def write(self, messages: Messages, written: list[int]) -> Iterator[tuple[int, str]]:
        """Yield each further token of a reply that begins with the tokens `written`, and the token's text."""
        print(f"writing from token {len(written)}", flush=True)
        unseen, cache, text = self._prompt(messages) + written, None, self._text(written)
        while len(written) < MAX_TOKENS and sum(map(text.count, ".!?")) < MAX_SENTENCES:
            scores, cache = self._next(unseen, cache)
            if (token := int(scores.argmax())) == self.tokenizer.eos_token_id:
                return
            unseen, written, before = [token], [*written, token], text
            text = self._text(written)
            yield token, text[len(before) :]

    def _text(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens).rstrip("\ufffd")  # A character can span several tokens.


if __name__ == "__main__":
    load()
    print(f"{MODEL} is ready.")
