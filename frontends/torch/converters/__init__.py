"""A converter for each of torch's operators. operators.py collects them."""
