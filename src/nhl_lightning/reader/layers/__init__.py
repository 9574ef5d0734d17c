"""Stage 3: a plan of where the feature sets and the weight layers are."""
