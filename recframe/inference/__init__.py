"""Inference with a saved model: from ids and list options to ranked lists."""
