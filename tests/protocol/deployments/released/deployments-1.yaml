version: 1
models:
  chat:
    model: Qwen/Qwen3-VL-2B-Instruct
    replicas: 2
    revision: '0123456'
    lora: /models/adapter
    processor: acme/processor
    task: chat
    backend: vllm
    dtype: bfloat16
    quantize: int8
    devices: cuda:0,cuda:1
    context: 8192
    kv_cache: 4GiB
    gpu_fraction: 0.9
    max_running: 8
    max_image_tokens: 1024
    speculate: 'off'
    max_queue: 64
    idle_timeout: 600.0
    aliases: [gpt-4o, 'no']
    system: |-
      Be brief.
      用中文回答。
    temperature: 0.0
    top_p: 0.9
    top_k: -1
    min_p: 1.0e-05
    repetition_penalty: 1.1
    presence_penalty: -0.5
    frequency_penalty: 0.5
    max_tokens: 512
    min_pixels: 100
    max_pixels: 1000000
    fps: 2.0
    nframes: 16
    max_images: 4
    max_videos: 0
    chat_template: '{{ messages }}'
    trust_remote_code: true
    pins: [vllm==0.11.0]
    remote_python: '3.10'
    tp: 2
    engine_args: [--enforce-eager, --hf-token=<hidden>]
  mapped:
    model: /models/m
    replicas: 1
    device_map:
      vision: 0
      layers.0: cpu
    engine_python: /opt/vllm/bin/python
  猫:
    model: modelscope:acme/m:Q8_0
    replicas: 1
    cpu_spill: true
