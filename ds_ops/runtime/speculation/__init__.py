"""Steps that propose several tokens, and keep those that the model agrees with."""
