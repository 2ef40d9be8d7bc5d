"""The candidate-set model of Rastogi, Hakkani-Tür and Heck (2017, arXiv 1712.10224). It gets no new features.

The paper's concepts and equations:
    initial candidate set C_s^0 = ∅                         scorer.create_empty_belief
    a turn's new candidates, in priority order              features.ActFeatureBuilder.build_candidates
    update of C_s^(t-1) to C_s^t, of size at most K         scorer.update_candidate_set
    state: a distribution over C_s^t, dontcare and null     scorer.Belief, scorer.get_distribution
    delexicalization, value of s → delex(s)                 vocabulary.VocabularyIndex.delexicalize_text
    dialogue act features                                   features.ActFeatureBuilder.add_acts
    2-layer bidirectional RNN; the three feature groups     network.Encoder
    utterance features: the RNN's final states              network._gather_final_states
    candidate features: its states at the value's tokens    network._sum_mention_states
    g = utterance features ⊕ slot features                  scorer.Scorer.project_features
    l_c = W2 σ(W1 (g ⊕ r_c) + b1) + b2                      scorer.Scorer.__call__
    l_dontcare = W4 σ(W3 g + b3) + b4, and l_null           scorer.Scorer.__call__
    p_o = exp(l_o) / Σ exp(l)                               scorer.compute_belief
    recurrence over a dialogue's turns                      network.Network.run_pack, network.Network.step
    parameter sharing across slots                          config.PublishedConfig.share_slots, in network.Network
    cross-entropy loss                                      model.compute_pack_loss

A turn passes through `features` (strings to padded arrays, by way of `vocabulary`), then `network` (all turns are
encoded at once, then `scorer` runs on each in order), then `predictor` (beliefs to a `State`). In training, the loss
in `model` replaces the last stage.

A saved model stores its words, acts and parameters. The rest of each feature's definition is in this code: the order
of the reserved words in `vocabulary`, of the columns in `features` and of the concatenated groups in `network`, and
every scaling constant. Changing any of these, or the name of a Flax submodule or parameter, breaks saved models.
"""
