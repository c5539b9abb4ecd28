"""The data sets that Keras, torchvision and scikit-learn provide."""
