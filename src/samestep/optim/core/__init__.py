"""What all of our optimizers are built on: their base, their state, and the running of a rule."""
