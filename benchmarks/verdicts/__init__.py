"""The verdicts and the causes, on situations whose truth is known."""
