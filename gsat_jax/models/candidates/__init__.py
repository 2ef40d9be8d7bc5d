"""The candidate-set tracker: tracks open slots and many domains from raw text.

Each slot scores the candidates that the host lists, the spans that a tagger proposes, and its listed schema values.

The stages of a turn, which `predictor` runs:
    1. `candidate_generation` lists the host candidates, with the lookups of `schema_index`.
    2. `features` packs each frame (a group of slots) into one array, with the word vectors of `vocabulary`.
    3. `network` encodes the turn and computes a context vector for each slot.
    4. `heads` tags the spans and scores all candidates.
    5. `state_update` converts the probabilities to the next state, its changes and its unmatched values.

For training, `model` passes each of `examples` through `augmentation` and stages 1 to 4. `config` has the flags.

A saved model holds its vocabulary, vectors and parameters. Its predictions also depend on this code: how values are
normalized and words embedded, the source indices in `candidate_generation`, the columns in `features`, and the order
and scale of every feature in `network` and `heads`. Changing any of these breaks saved models.
"""
