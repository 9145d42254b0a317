# Llama-3.1-70B on competition maths, for a v5p-128 (64 chips). The model is gated. Set `out` to a bucket.
# Its 141 GB do not fit a host's 100 GB disk, so launch it with --env HF_HOME=/dev/shm/hf.
model: meta-llama/Llama-3.1-70B-Instruct
out: runs/llama-3.1-70b-v5p-128
steps: 500
reward: math
data:
  train: hf:open-r1/DAPO-Math-17k-Processed:en@train[256:]
  eval: hf:open-r1/DAPO-Math-17k-Processed:en@train[:256]
  answer: solution
  system: Solve the problem step by step, and put the final answer in \boxed{}.
  max_prompt_tokens: 1024
  overlong: drop
rollout:
  prompts: 128
  group_size: 8
  max_tokens: 4096
eval:
  every: 50
  samples: 4
optimizer:
  lr: 1e-6
  warmup: 10
checkpoint:
  every: 10
