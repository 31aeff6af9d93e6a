"""The service's three models. Run this module to download them into the Hugging Face cache.

The libraries take seconds to import, so each is imported only by the process that loads a model.
"""

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
GENERATOR = "distilbert/distilgpt2"


def load_embedder():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(EMBEDDER, device="cpu")


def load_reranker(name=RERANKER):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(name, device="cpu")


def load_generator():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoTokenizer.from_pretrained(GENERATOR), AutoModelForCausalLM.from_pretrained(GENERATOR)


if __name__ == "__main__":
    # Loading a model fetches just the files that it needs; its repository holds the weights in several formats.
    for name, load in {EMBEDDER: load_embedder, RERANKER: load_reranker, GENERATOR: load_generator}.items():
        load()
        print(f"{name} is ready.")
