"""The verdict on `learn`, which starts in `verify.py`. The checks of `score` and of intervals use its parts."""
