"""Random variants of attention: `generate.py` makes them from `templates.py`, and `compare.py` judges them."""
