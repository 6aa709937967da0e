"""Names for MODEL, as in `scripts/architectures.py:convnext`."""

from models.architectures import convnext, efficientnet, unet, wide_mlp

__all__ = ["convnext", "efficientnet", "unet", "wide_mlp"]
