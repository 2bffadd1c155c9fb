"""How a net is stored: as a pickle, as a training state in a file, and the hash that names that."""
