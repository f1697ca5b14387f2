"""Tests of the image and of docker-compose.yml, on a real Docker engine. See docs/howto/containers.md."""
