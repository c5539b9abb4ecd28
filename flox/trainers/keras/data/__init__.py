"""An endpoint's data, as the batches that a Keras model takes."""
