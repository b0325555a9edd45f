"""The model, its data and its loss."""

import jax
import numpy as np
import optax
from flax import linen as nn

TEXT = "one two three four five six seven eight nine ten eleven twelve "
ALPHABET = sorted(set(TEXT))
CONTEXT = 8


class Model(nn.Module):
    """Predicts the next letter from the last few."""

    width: int = 64

    @nn.compact
    def __call__(self, letters: jax.Array) -> jax.Array:
        embedded = nn.Embed(len(ALPHABET), self.width // CONTEXT)(letters)
        hidden = nn.gelu(nn.Dense(self.width)(embedded.reshape(len(letters), -1)))
        return nn.Dense(len(ALPHABET))(hidden)


def windows(starts: np.ndarray) -> np.ndarray:
    """For each start, that context of the text and the letter after it."""
    letters = np.array([ALPHABET.index(letter) for letter in TEXT], np.int32)
    return letters[(starts[:, None] + np.arange(CONTEXT + 1)) % len(TEXT)]


def initial_params() -> dict:
    return Model().init(jax.random.key(0), np.zeros((1, CONTEXT), np.int32))


def loss(params: dict, batch: jax.Array) -> jax.Array:
    logits = Model().apply(params, batch[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, -1]).mean()
