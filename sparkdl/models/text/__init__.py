"""Text models from transformers: classifiers, sentence encoders and generators."""
