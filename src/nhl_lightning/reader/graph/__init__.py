"""Stage 2: what each op of a tape does to the features and to the rows."""
