"""The gRPC face of the server. Nothing below this package knows of gRPC or protobuf."""
