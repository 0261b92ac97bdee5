"""The run's record: a line of JSON for each step, in the run's directory."""
