"""Tables as people save them, and their encoding as model inputs."""
