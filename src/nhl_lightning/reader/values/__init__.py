"""Stage 4: a plan and a tape in, a checked ladder out."""
