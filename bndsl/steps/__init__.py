"""Each kind of step, with the result that it gives to Python, to JSON and to the eye."""
