"""The parts of `tiny_models.py`."""
