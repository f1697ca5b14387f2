# Makes the clients of docker-compose.yml run survivor.py. See docs/tutorial/surviving-a-failure.md.
#
#     docker compose -f docker-compose.yml -f examples/survivor.compose.yml up --detach

x-client: &client
  command: python /opt/hcomm/examples/survivor.py

services:
  client0: *client
  client1: *client
  client2: *client
  client3: *client
