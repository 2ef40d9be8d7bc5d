"""Hyperparameters of the published candidate-set model."""

from typing import Annotated

from msgspec import Meta

from gsat_jax.models.base import Settings


class PublishedConfig(Settings, frozen=True):
    """Each field is a flag of `launch.train`."""

    embedding_dim: Annotated[int, Meta(ge=1, description="Size of a word embedding.")] = 32
    hidden_dim: Annotated[int, Meta(ge=1, description="Size of the LSTM's state in each direction.")] = 32
    scorer_dim: Annotated[int, Meta(ge=1, description="Size of the candidate scorer's hidden layer.")] = 64
    dropout: Annotated[float, Meta(ge=0, lt=1, description="Dropout rate of activations in training.")] = 0.25
    word_dropout: Annotated[
        float, Meta(ge=0, lt=1, description="Probability that training replaces a word with the unknown token.")
    ] = 0.15
    act_dropout: Annotated[float, Meta(ge=0, lt=1, description="Probability that training masks a system act.")] = 0.0
    max_candidates: Annotated[int, Meta(ge=2, description="K, the maximum size of a slot's candidate set.")] = 7
    share_slots: Annotated[
        bool, Meta(description="Share one scorer among all slots, so that slots can be added without retraining.")
    ] = True
    hypotheses: Annotated[int, Meta(ge=1, description="Number of top ASR hypotheses that the LSTM encodes.")] = 3
    system_text: Annotated[bool, Meta(description="Encode the system's text as well as its acts.")] = True
    ensemble: Annotated[
        int, Meta(ge=1, description="Number of independently trained networks whose logits are averaged.")
    ] = 1
    extended: Annotated[
        bool, Meta(description="Extend the paper's model: match the schema's values in the text, and add features.")
    ] = True
