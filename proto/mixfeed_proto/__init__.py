"""The mixfeed wire protocol: the .proto file and its generated stubs."""
