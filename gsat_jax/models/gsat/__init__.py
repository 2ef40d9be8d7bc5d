"""G-SAT (Balaraman and Magnini 2019, arXiv 1910.09942): one BiLSTM encoder, and a decoder vmapped over the slots.

Where the paper's equations are implemented:
    the input X                            features.Featurizer.tokenize_turn
    the embedding E                        network.Embedder
    eq. 2-4, the LSTM states               gsat_jax.nn.lstm.run_bidirectional_lstm
    eq. 5, the summary of the turn         gsat_jax.nn.lstm._compute_summary
    eq. 6, the value representations Z     network.SlotDecoder
    eq. 7-9, the query and attention       decoder.compute_attention_weights
    eq. 10, 11 and 13, context and logits  decoder.compute_slot_logits
    eq. 12 and 14, softmax and sigmoid     decoder.compute_probabilities
    the training loss                      model.compute_slot_loss

A saved model stores its vocabulary, vectors and parameters. Its predictions also depend on this code: how words are
tokenized, hashed and matched, the columns of a feature row, and the constants in `features` and `network`. Changing
any of these breaks saved models.
"""
