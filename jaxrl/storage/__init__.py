"""Runs on disk: their folders, checkpoints and exports, and opening any of them as a model."""
