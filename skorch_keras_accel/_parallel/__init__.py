"""The processes of one fit, and starting them."""
