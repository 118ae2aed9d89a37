"""A method prepares a model for training and saves what was trained."""

from lexp.methods.base import Method

__all__ = ["Method"]
