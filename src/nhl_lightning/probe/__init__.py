"""The calls on which a model is measured, and how to make them without leaving a trace."""
