"""An endpoint's data as batches, and how a model is called on them."""
