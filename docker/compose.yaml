# A master, two workers, and a driver that runs the demo on them. They share no disk.
#   docker compose -f docker/compose.yaml up --build --exit-code-from demo
x-node: &node
  build: { context: .., dockerfile: docker/Dockerfile, target: cpu }

services:
  master:
    <<: *node
    command: [master, master]
    ports: ["127.0.0.1:8080:8080"]
  worker:
    <<: *node
    command: [worker, "spark://master:7077", --cores, "1", --memory, 2g]
    depends_on: [master]
    deploy: { replicas: 2 }
  demo:
    <<: *node
    command: [demo, "spark://master:7077", sparkdl-demo]
    depends_on: [worker]
