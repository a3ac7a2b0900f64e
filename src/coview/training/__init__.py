"""The training loop that all deep methods share."""
