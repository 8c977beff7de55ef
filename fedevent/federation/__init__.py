"""The protocol between server and clients, `Algorithm` and differential privacy."""
