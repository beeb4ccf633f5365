"""How pixels are normalised when neither the user nor a pretrained encoder says."""

# Of H&E tissue, for pixel values from 0 to 1. In a model's settings, an empty list stands for "not given".
USUAL_NORMALISATION = {"mean": [0.75, 0.62, 0.75], "std": [0.2, 0.2, 0.2]}
