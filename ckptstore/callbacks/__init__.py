"""What the recorders for Keras, Lightning and the Hugging Face `Trainer` have in common."""
