"""Fisher scoring on the likelihood of a network whose nodes are all Gaussian. Start at `choice.py`."""
