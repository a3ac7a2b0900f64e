"""Models fitted on out-of-fold embeddings: pair scorer, cross-view regressor, intervals and outcome."""
