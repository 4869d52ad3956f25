# HTTPS on port 443 of every interface, from a gateway of its own. TLS_FOLDER holds tls.crt and tls.key, which
# the user 10001 must be able to read.
services:
  gateway:
    extends: {file: compose.yaml, service: supervisor}
    image: vlplat:gateway # the CPU build, also beside workers with GPUs
    command: [gateway, --join, "http://supervisor:9997", --host, 0.0.0.0, --tls-cert, /tls/tls.crt, --tls-key, /tls/tls.key]
    depends_on:
      supervisor: {condition: service_healthy}
    ports: !override ["443:9997"]
    volumes: ["gateway:/data", "${TLS_FOLDER:?name the folder of tls.crt and tls.key in .env}:/tls:ro"]

volumes:
  gateway:
