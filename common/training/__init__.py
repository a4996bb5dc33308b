"""The one training loop and its parts. Clients run it, and so does a server with labels."""
