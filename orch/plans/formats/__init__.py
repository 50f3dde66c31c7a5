"""Plan files: their readers, the v2 writer, the digest and the limits."""
