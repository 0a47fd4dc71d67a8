"""Scoring checkpoints and recipes on labelled data, predicting nothing twice."""
