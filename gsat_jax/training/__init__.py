"""The training loop of all trackers. Serving never imports this package, so it loads neither optax nor orbax."""
