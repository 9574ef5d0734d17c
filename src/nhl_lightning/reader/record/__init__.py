"""Stage 1: the ops of one forward pass, in one vocabulary, on a tape."""
