# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
services:
  demur:
    image: demur:cuda
    build:
      target: cuda
    environment:
      - DEMUR_DEVICE=cuda # Refuses to start rather than take the CPU.
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
