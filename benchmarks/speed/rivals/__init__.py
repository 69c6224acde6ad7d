"""Other servers, each giving Demur's answer from its graph, its decoding and its policy."""
