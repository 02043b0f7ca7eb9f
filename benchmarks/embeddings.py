"""Sentence embeddings of a table's prompts."""

import os

import numpy as np

_AT_ONCE, _MOST_TOKENS = 64, 128


def embed(prompts, name):
    """Return a unit vector for each prompt, from the model of that name. An opening that all share is left out."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).eval()
    shared = len(os.path.commonprefix(prompts))  # noqa: RUF071
    order = np.argsort([len(prompt) for prompt in prompts])
    vectors = np.zeros((len(prompts), model.config.hidden_size), np.float32)
    for rows in np.array_split(order, len(prompts) // _AT_ONCE + 1):
        texts = [prompts[row][shared:] for row in rows]
        tokens = tokenizer(texts, padding=True, truncation=True, max_length=_MOST_TOKENS, return_tensors="pt")
        with torch.inference_mode():
            summed = (model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(dim=1)
        vectors[rows] = torch.nn.functional.normalize(summed).numpy()
    return vectors
