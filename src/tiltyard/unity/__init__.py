"""Unity's protocol: messages, side channels, the gRPC link and player processes."""
