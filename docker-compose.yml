# Four rank daemons, and four clients that all-reduce through them and check the result. See docs/howto/containers.md.

x-container: &container
  image: ${HCOMM_IMAGE:-hcomm}
  pull_policy: never # The token service builds it.
  init: true
  read_only: true
  cap_drop: [ALL]
  healthcheck: {disable: true}

x-daemon: &daemon
  <<: *container
  command: hcomm daemon --socket /run/hcomm/rank.sock --listen 0.0.0.0:7700 --token-file /run/hcomm-token/token
  networks: [ranks]
  healthcheck: {interval: 5s, timeout: 20s, start_period: 60s}
  depends_on: {token: {condition: service_completed_successfully}}

x-client: &client
  <<: *container
  command: python /opt/hcomm/examples/all_reduce.py

x-job: &job
  HCOMM_SIZE: 4
  HCOMM_ROOT: daemon0:7700

services:
  # Makes the secret, unless an earlier run did: daemons that are still up hold that one.
  token:
    <<: *container
    build:
      context: .
      args: [HCOMM_BASE, HCOMM_BUILD_BASE, HCOMM_WHEELS]
    pull_policy: build
    command:
      - sh
      - -c
      - cd /run/hcomm-token && test -s token || python -c "import secrets; print(secrets.token_hex())" > token
    network_mode: none
    volumes: ["token:/run/hcomm-token"]

  daemon0:
    <<: *daemon
    volumes: ["token:/run/hcomm-token:ro", "socket0:/run/hcomm"]
  daemon1:
    <<: *daemon
    volumes: ["token:/run/hcomm-token:ro", "socket1:/run/hcomm"]
  daemon2:
    <<: *daemon
    volumes: ["token:/run/hcomm-token:ro", "socket2:/run/hcomm"]
  daemon3:
    <<: *daemon
    volumes: ["token:/run/hcomm-token:ro", "socket3:/run/hcomm"]

  # Sidecars share their daemon's socket volume, and need neither a network nor the token.
  client0:
    <<: *client
    environment: {<<: *job, HCOMM_RANK: 0, HCOMM_DAEMON: "unix:/run/hcomm/rank.sock"}
    network_mode: none
    volumes: ["socket0:/run/hcomm"]
    depends_on: {daemon0: {condition: service_healthy}}
  client1:
    <<: *client
    environment: {<<: *job, HCOMM_RANK: 1, HCOMM_DAEMON: "unix:/run/hcomm/rank.sock"}
    network_mode: none
    volumes: ["socket1:/run/hcomm"]
    depends_on: {daemon1: {condition: service_healthy}}

  # These reach their daemon over TCP, with the token.
  client2:
    <<: *client
    environment: {<<: *job, HCOMM_RANK: 2, HCOMM_DAEMON: "daemon2:7700", HCOMM_TOKEN_FILE: /run/hcomm-token/token}
    networks: [ranks]
    volumes: ["token:/run/hcomm-token:ro"]
    depends_on: {daemon2: {condition: service_healthy}}
  client3:
    <<: *client
    environment: {<<: *job, HCOMM_RANK: 3, HCOMM_DAEMON: "daemon3:7700", HCOMM_TOKEN_FILE: /run/hcomm-token/token}
    networks: [ranks]
    volumes: ["token:/run/hcomm-token:ro"]
    depends_on: {daemon3: {condition: service_healthy}}

networks:
  ranks: {internal: true}

volumes:
  token:
  socket0:
  socket1:
  socket2:
  socket3:
