"""How callbacks are called in a fit, and what is known of each one."""
