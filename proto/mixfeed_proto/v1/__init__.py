"""Version 1 of the protocol. mixfeed.proto is the reference; `make stubs` writes the rest."""
