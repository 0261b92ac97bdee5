"""The same training step on one worker or many and across a crash."""
