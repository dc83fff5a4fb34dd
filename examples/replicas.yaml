# Two replicas behind one address, each on a GPU of its own:
#
#   pip install ".[serve,ray]"
#   serve run examples/replicas.yaml
http_options:
  host: 127.0.0.1 # in a config, Ray's default is every interface
  port: 8000

applications:
  - name: ds_ops
    route_prefix: /
    import_path: ds_ops.server.replicas:build
    args: # the options of `python -m ds_ops serve`, with underscores
      model: HuggingFaceTB/SmolLM2-135M-Instruct
    deployments:
      - name: Replica
        num_replicas: 2
        ray_actor_options:
          num_gpus: 1 # 0 runs it on a CPU
        max_queued_requests: 1024 # those that wait in Ray, while every replica is full
        health_check_period_s: 2
        graceful_shutdown_timeout_s: 20
        logging_config:
          enable_access_log: false
