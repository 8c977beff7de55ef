"""Federations across machines: credentials, the server and site services, and their apps."""
