"""The trackers, the protocol that they implement, and the model directory. Importing this package imports no JAX."""
