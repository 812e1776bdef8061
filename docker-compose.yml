# PostgreSQL, the proxy, a worker and a nightly export. docs/operations.md lists the variables.
name: tokentape

x-environment: &environment
  TOKENTAPE_DB: postgresql://tokentape@postgres:5432/tokentape
  # Apart from the URL, a password needs no escaping.
  PGPASSWORD: ${POSTGRES_PASSWORD:?choose a password for PostgreSQL}
  TOKENTAPE_TOKENIZER: ${TOKENTAPE_TOKENIZER:-}
  TOKENTAPE_CHAT_TEMPLATE_KWARGS: ${TOKENTAPE_CHAT_TEMPLATE_KWARGS:-}
  HF_TOKEN: ${HF_TOKEN:-}

x-container: &container
  build: .
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment: *environment
  volumes: ["data:/data"]

x-service: &service
  <<: *container
  restart: unless-stopped
  depends_on:
    migrate:
      condition: service_completed_successfully

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    shm_size: 256m
    environment:
      POSTGRES_USER: tokentape
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for PostgreSQL}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, since the server that runs during the first set-up listens only on its socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=tokentape]
      interval: 5s
      start_period: 60s

  migrate:
    <<: *container
    command: [migrate]
    depends_on:
      postgres:
        condition: service_healthy

  proxy:
    <<: *service
    command: [serve, --no-worker, --log-format=json]
    environment:
      <<: *environment
      TOKENTAPE_UPSTREAM: ${TOKENTAPE_UPSTREAM:-http://vllm:8000}
      TOKENTAPE_UPSTREAM_KEY: ${TOKENTAPE_UPSTREAM_KEY:-}
      TOKENTAPE_API_KEY: ${TOKENTAPE_API_KEY:?choose a key for agents}
      TOKENTAPE_ADMIN_KEY: ${TOKENTAPE_ADMIN_KEY:?choose another key for REST and the viewer}
      TOKENTAPE_WORKERS: ${TOKENTAPE_WORKERS:-1}
    ports: ["${TOKENTAPE_PUBLISH:-127.0.0.1:8400}:8400"]
    extra_hosts: ["host.docker.internal:host-gateway"]
    ulimits:
      nofile: 65536
    # Running calls get 30 s, and then the journal is drained.
    stop_grace_period: 60s
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request as r; r.build_opener(r.ProxyHandler({})).open("http://127.0.0.1:8400/readyz")
      interval: 10s
      timeout: 5s
      start_period: 30s

  worker:
    <<: *service
    command: [worker, --log-format=json, --heartbeat-file=/tmp/heartbeat]
    healthcheck:
      test: [CMD-SHELL, "find /tmp/heartbeat -mmin -5 | grep -q ."]
      start_period: 60s

  export:
    <<: *service
    volumes: ["data:/data", "exports:/exports"]
    entrypoint: [sh, -ec]
    # Once at start, then at each midnight UTC. A failure ends the container, which is restarted.
    command:
      - |
        while true; do
          tokentape export /exports --cursor nightly
          touch /tmp/exported
          sleep $$((86400 - $$(date +%s) % 86400))
        done
    healthcheck:
      test: [CMD-SHELL, "find /tmp/exported -mmin -1560 | grep -q ."]
      start_period: 1h

  vllm:
    profiles: [vllm]
    image: vllm/vllm-openai:${VLLM_VERSION:-v0.35.0}
    restart: unless-stopped
    command: ${VLLM_ARGUMENTS:-Qwen/Qwen3-0.6B --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3}
    environment:
      HF_TOKEN: ${HF_TOKEN:-}
    ipc: host
    volumes: ["models:/root/.cache/huggingface"]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
    healthcheck:
      test: [CMD, python3, -c, 'import urllib.request as r; r.urlopen("http://127.0.0.1:8000/health")']
      start_period: 20m

volumes:
  # The journal, which holds answered calls until PostgreSQL has them.
  data:
  exports:
  postgres:
  models:
