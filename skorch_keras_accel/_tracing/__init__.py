"""Records a step once, guards the recording, and replays it."""
