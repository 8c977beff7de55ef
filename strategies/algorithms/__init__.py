"""One `Algorithm` per module. `strategies.registry` gives them their names."""
