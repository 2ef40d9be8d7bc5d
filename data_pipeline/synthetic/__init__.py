"""Model-written domains for training the base model: `scripts` reads the files, and `sampling` makes labelled data."""
