"""The layers of neural networks, made of the operators in the folder above."""
