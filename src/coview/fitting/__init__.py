"""The path that every fit takes: split, preprocess per fold, accumulate moments, solve, fit the heads."""
